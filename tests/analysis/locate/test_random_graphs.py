"""Reports on random graphs, against an interpreter of a dozen lines.

Its operators are correctly rounded in IEEE arithmetic, so numpy and onnxruntime must agree bit for bit.
"""

import math

import numpy as np
import pytest

from bisect_prec import analyze
from tests.models import parse

OPERATORS = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Max": np.maximum,
    "Neg": np.negative,
    "Abs": np.abs,
}
TOLERANCE = 1e-3


def random_graph(seed):
    rng = np.random.default_rng(seed)
    values = {"x": rng.normal(size=(3, 4)).astype(np.float32)}
    values |= {f"w{i}": np.array(rng.normal() * 10.0 ** rng.integers(-2, 3), np.float32) for i in range(4)}
    nodes, tensors = [], ["x"]
    for index in range(rng.integers(2, 40)):
        op = str(rng.choice(list(OPERATORS)))
        other = str(rng.choice([*tensors[-6:], *values]))
        nodes.append((f"t{index}", op, [str(rng.choice(tensors[-2:])), other][: OPERATORS[op].nin]))
        tensors.append(f"t{index}")
    body = " ".join(f"{name} = {op}({', '.join(inputs)})" for name, op, inputs in nodes)
    weights = {name: value for name, value in values.items() if name != "x"}
    return parse(f"g (float[3, 4] x) => (float[3, 4] {tensors[-1]}) {{ {body} }}", **weights), nodes, values


@np.errstate(all="ignore")
def interpret(nodes, values, last_rounded):
    values, results = dict(values), []
    for index, (name, op, inputs) in enumerate(nodes):
        if index <= last_rounded:
            values[name] = OPERATORS[op](*(values[i].astype("f2").astype("f4") for i in inputs)).astype("f2")
        else:
            values[name] = OPERATORS[op](*(values[i].astype("f8") for i in inputs))
        results.append(values[name].astype("f8"))
    return results


def outside(got, reference):
    return ~np.isclose(got, reference, TOLERANCE, TOLERANCE, equal_nan=True)


@pytest.mark.parametrize("seed", range(80))
def test_the_crossing_is_a_linear_scan_s_and_the_culprit_s_probes_are_real(seed):
    model, nodes, values = random_graph(seed)
    options = {"precision": "float16", "rtol": TOLERANCE, "atol": TOLERANCE}
    report = analyze(model, values["x"], **options)
    reference, subject = interpret(nodes, values, -1), interpret(nodes, values, len(nodes))
    crossings = [name for (name, *_), a, b in zip(nodes, subject, reference, strict=True) if outside(a, b).any()]
    assert (report.first_crossing and report.first_crossing.node) == next(iter(crossings), None)
    assert report.failing_rows == tuple(np.flatnonzero(outside(subject[-1], reference[-1]).any(1)))

    fails = [outside(interpret(nodes, values, k)[-1], reference[-1]).any() for k in range(len(nodes))]
    assert report.verdict == ("fail" if fails[-1] else "pass")
    assert all((probe.verdict == "fail") == fails[probe.index] for probe in report.probes)
    if not fails[-1]:
        assert report.culprit is None
        return
    k = int((report.culprit.first_straw or report.culprit.node)[1:])
    assert fails[k] and not (k and fails[k - 1])
    assert {k, max(k - 1, 0)} <= {probe.index for probe in report.probes}
    assert report.culprit.first_straw or len(report.probes) <= math.ceil(math.log2(len(nodes))) + 3
    first = analyze(model, values["x"], exhaustive=True, **options).culprit
    assert (first.first_straw or first.node) == f"t{fails.index(True)}"


def test_the_random_graphs_both_pass_and_fail():
    def fails(seed):
        _, nodes, values = random_graph(seed)
        return outside(interpret(nodes, values, len(nodes))[-1], interpret(nodes, values, -1)[-1]).any()

    assert 15 < sum(map(fails, range(80))) < 65
