"""How often halving or doubling one threshold changes an answer. Only the examples that read it are run again.

python -m tests.benchmarks.sweep [NAME ...]
"""

import contextlib
import logging
import sys
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np

from bisect_prec import analyze
from bisect_prec.base import thresholds
from tests.analysis.diagnose import conversions
from tests.analysis.diagnose.families import FAMILIES, NOISY, draw
from tests.backends import test_foreign as foreign
from tests.models import normal, parse, save
from tests.quantized import attention, cnn, loud_channel, one_pass_norm, quantized

NAMES = [name for name in vars(thresholds) if name.isupper()]


def other_values(value):
    """Half and double. A share or a factor means nothing beyond 1, so one that would reach it goes halfway there."""
    if isinstance(value, int):
        return value // 2 if value > 1 else 0.5, 2 * value
    return tuple(other if (other - 1) * (value - 1) > 0 else (value + 1) / 2 for other in (value / 2, 2 * value))


def answer_of(run):
    """Which of many ordinary roundings leads is no part of it."""
    report = run()
    found = report.comparison
    return (
        report.verdict,
        sorted((fault.node, fault.cause) for fault in report.faults),
        report.culprit and report.culprit.cause,
        report.doubt and report.doubt.kind,
        found and (found.node, found.explanation),
    )


@contextlib.contextmanager
def reads():
    """The names of the thresholds that are read meanwhile."""
    names = set()

    class Watched(ModuleType):
        def __getattribute__(self, name):
            names.add(name)
            return super().__getattribute__(name)

    thresholds.__class__ = Watched
    try:
        yield names
    finally:
        thresholds.__class__ = ModuleType


def sweep(examples, names=NAMES):
    """For each threshold that is read: by how many examples, and the answers that another value changes."""
    answers, readers = {}, defaultdict(list)
    for example, run in examples.items():
        with reads() as read:
            answers[example] = answer_of(run)
        for name in read:
            readers[name].append(example)
    for name in filter(readers.__contains__, names):
        changes = []
        for value in other_values(getattr(thresholds, name)):
            with mock.patch.object(thresholds, name, value):
                again = {example: answer_of(examples[example]) for example in readers[name]}
            changes += [(value, each, answers[each], new) for each, new in again.items() if new != answers[each]]
        yield name, len(readers[name]), changes


def planted(draws):
    for name, seed in draws:
        for label, example in zip(("", " (control)"), draw(name, seed), strict=True):
            yield f"{name} {seed}{label}", partial(analyze, example.model, example.feeds, **example.options)


def converted(root):
    def folder():
        return Path(tempfile.mkdtemp(dir=root))

    right, data = save(folder(), conversions.network(), conversions.FEEDS)
    for place, (mistake, (wrong, _)) in enumerate(conversions.MISTAKES.items()):
        form = conversions.FORMS[place % len(conversions.FORMS)]
        model = conversions.converted(form, wrong, folder())
        yield f"{form} {mistake}", partial(analyze, model, data, reference=str(right))
    for form in conversions.FORMS:
        model = conversions.converted(form, conversions.network(), folder())
        yield (
            f"{form} under a tight tolerance",
            partial(analyze, model, data, reference=str(right), rtol=1e-5, atol=1e-5),
        )
    for name, (model, feeds) in {"mask": attention(-3.4e38), "loud channel": loud_channel(), "cnn": cnn()}.items():
        path, data, original = quantized(folder(), model, feeds)
        yield f"int8 {name}", partial(analyze, path, data, reference=original)
        yield f"int8 {name} on larger data", partial(analyze, path, {key: 6 * x for key, x in feeds.items()})
    yield "int8 one-pass variance", partial(analyze, one_pass_norm(), normal(64, 32) + np.float32(20), precision="int8")
    gate = parse("g (float[2] x) => (float[2] y) { y = ThresholdedRelu(x) }")
    yield "float16 gate", partial(analyze, gate, np.float32([1.0001, 2]), precision="float16")


def recorded(root):
    changes = {
        "a wrong factor": {"active": lambda x: x * 1.005},
        "an offset": {"logits": lambda x: x + np.arange(6)},
        "another order": {"hidden": lambda x: x[:, ::-1]},
        "bfloat16": dict.fromkeys(("hidden", "active", "logits", "y"), foreign.bfloat16),
        "bfloat16 inside": {"hidden": lambda _: foreign.bfloat16(foreign.X) @ foreign.bfloat16(foreign.W)},
        "nothing": {},
    }
    for name, change in changes.items():
        np.savez(path := Path(root) / f"{name}.npz", **foreign.in_numpy(**change))
        tight = {} if change else {"rtol": 1e-9, "atol": 1e-9}
        yield f"recorded with {name}", partial(analyze, foreign.network(), foreign.X, against=str(path), **tight)


def main(*names):
    logging.disable(logging.WARNING)
    draws = [(name, 14 + place % 7) for place, name in enumerate([*FAMILIES, *NOISY])] + [
        ("several", 84),
        ("several", 85),
    ]
    with tempfile.TemporaryDirectory() as root:
        examples = dict([*planted(draws), *converted(root), *recorded(root)])
        unread, runs, changed = list(names or NAMES), 0, 0
        for name, readers, changes in sweep(examples, names or NAMES):
            unread.remove(name)
            runs, changed = runs + 2 * readers, changed + len(changes)
            print(f"{name:28}{len(changes):3} of {2 * readers:3}", flush=True)
            for value, example, before, after in changes:
                print(f"    at {value:g}, {example}: {before} becomes {after}")
    print(
        f"{changed} of {runs:,} answers changed, on {len(examples)} examples. None of them reads: {', '.join(unread)}"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
