"""How often the diagnosis is right, on graphs with planted faults and on their sound controls.

python -m tests.benchmarks.diagnosis [SEEDS [FIRST]]
"""

import sys
from collections import Counter

from bisect_prec import analyze
from tests.analysis.diagnose.families import FAMILIES, NOISY, draw
from tests.benchmarks.measure import show


def said_of(example):
    """The verdict, the faults or else the leader of the noise, and whether they are faults."""
    report = analyze(example.model, example.feeds, **example.options)
    return report.verdict, report.faults or tuple(filter(None, [report.culprit])), bool(report.faults)


def is_right(example, verdict, said, are_faults):
    if not example.planted:
        return verdict == "pass" and not said
    found = [any(each.cause == p.cause and each.node in p.nodes for each in said) for p in example.planted]
    return verdict == "fail" and all(found) and len(said) == len(found) and are_faults != example.is_noise


def miss(example, verdict, said, are_faults):
    expected = [f"{p.cause} at {'/'.join(sorted(p.nodes)) if len(p.nodes) < 5 else 'any'}" for p in example.planted]
    got = [f"{each.cause} at {each.node}" for each in said]
    noise = " as noise" if said and not are_faults else ""
    return f"expected {', '.join(expected) or 'pass'}; said {', '.join(got) or verdict}{noise}"


def main(seeds=7, first=0):
    planted, named, right, tallies, misses = Counter(), Counter(), Counter(), {}, []

    def count(what, holds):
        tallies.setdefault(what, []).append(holds)

    for name, each in {**dict.fromkeys([*FAMILIES, *NOISY], 1), "several": 6}.items():
        for seed in range(each * first, each * (first + seeds)):
            for example in draw(name, seed):
                _, said, are_faults = result = said_of(example)
                if not (is_exact := is_right(example, *result)):
                    misses.append(f"{name} {seed}: {miss(example, *result)}")
                if not example.planted:
                    count("False alarms on controls", not is_exact)
                elif name == "several":
                    count("Several faults, all right and no others", is_exact)
                else:
                    (truth,) = example.planted
                    planted[truth.cause] += 1
                    named.update(each.cause for each in said)
                    right[truth.cause] += any(each.cause == truth.cause for each in said)
                    if example.is_noise:
                        count("Noise called a fault", are_faults)
                    else:
                        count("Right node", bool(said) and said[0].node in truth.nodes)
                        count("One fault, right and no others", is_exact)

    print(f"{'Cause':16}{'Graphs':>7}{'Precision':>11}{'Recall':>8}")
    for cause in planted:
        precision, recall = right[cause] / max(named[cause], 1), right[cause] / planted[cause]
        print(f"{cause:16}{planted[cause]:7}{precision:11.0%}{recall:8.0%}")
    for what, results in tallies.items():
        show(what, f"{sum(results)} of {len(results)} ({sum(results) / len(results):.0%})")
    print(*misses, sep="\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
