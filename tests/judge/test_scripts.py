"""A repro's script gives the Judge's verdict, under every metric that there is."""

import itertools
from pathlib import Path

import numpy as np
import pytest

from bisect_prec.base.numerics.formats import FLOAT16
from bisect_prec.judge.metrics import METRICS
from bisect_prec.repair.repro.rules import as_script, rules_of
from tests.judge.arrays import damaged, judge_for, with_zeros


def hard_pair(seed):
    """A third of them have ties, infinities and NaNs, on one side or on both."""
    got, reference = with_zeros(seed) if seed % 5 == 0 else damaged(seed)
    rng = np.random.default_rng(seed)
    if seed % 3 == 0:
        sides = [[got], [reference], [got, reference], [got, reference]][rng.integers(4)]
        places, odd = rng.random(got.shape) < 0.3, rng.choice([np.inf, -np.inf, np.nan, 1e3])
        for side in sides:
            side[places] = odd
    return got, reference


def verdicts_of(names, seeds):
    """Of the Judge and of the script. The limits are those at which the pair before just passed."""
    script, limits = {"np": np}, {}
    for got, reference in map(hard_pair, seeds):
        if reference.shape[-1] == 1:
            continue
        judge, expected = judge_for(reference, *(name + limits.get(name, "") for name in names), fmt=FLOAT16)
        judgement = judge.outcome({"y": got}, expected).judgements["y"]
        rules = rules_of(judge, expected, "y")
        if "wrong_elements" not in script:
            exec("from __future__ import annotations\n" + as_script({"y": rules})[0], script)
        with np.errstate(all="ignore"):
            wrong = script["wrong_elements"](got, reference, [(script[rule.name], rule.limits) for rule in rules])
        yield judgement.ratio > 1, bool(wrong.any())
        for metric in judgement.metrics:
            if metric.name != "elementwise" and 0 <= judgement.value(metric) <= metric.highest_limit:
                limits[metric.name] = f":{judgement.value(metric)}"


@pytest.mark.parametrize("names", [[], *([name] for name in METRICS)], ids=str)
def test_one_rule(names):
    assert set(verdicts_of(names, range(90))) == {(True, True), (False, False)}


def test_a_row_fails_only_if_it_fails_both_of_two_rules():
    pairs = enumerate(itertools.combinations(METRICS, 2))
    verdicts = {verdict for start, names in pairs for verdict in verdicts_of(names, range(start, start + 12))}
    assert verdicts == {(True, True), (False, False)}


def test_the_help_and_the_docs_list_every_metric(cli):
    words = cli("--help").out.replace(",", " ").replace(".", " ").split()
    docs = (Path(__file__).parents[2] / "docs/tolerances.md").read_text("utf-8")
    assert [name for name in METRICS if name not in words or f"| `{name}` |" not in docs] == []
