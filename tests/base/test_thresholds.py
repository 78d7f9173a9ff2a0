"""A quick part of `python -m tests.benchmarks.sweep`."""

import re
from pathlib import Path

import pytest

from bisect_prec.base import thresholds
from tests.benchmarks.sweep import NAMES, other_values, planted, sweep

PACKAGE = Path(thresholds.__file__).parents[1]


def test_every_threshold_is_used_and_none_is_copied_by_an_import():
    source = "".join(path.read_text("utf-8") for path in PACKAGE.rglob("*.py"))
    assert set(NAMES) <= set(re.findall(r"thresholds\.([A-Z]\w*)", source))
    assert "thresholds import" not in source


def test_a_share_stays_a_share():
    assert [other_values(value) for value in (16, 0.1, 0.5, 1.5)] == [(8, 32), (0.05, 0.2), (0.25, 0.75), (1.25, 3)]


@pytest.mark.slow
def test_half_and_double_of_the_main_thresholds_give_the_same_answers():
    names = ["CURED", "MAGNIFIER_GAIN", "MORE_THAN_NOISE", "SWAMPED", "KERNEL_ULPS"]
    draws = planted([("near_a_known_value", 14), ("log_of_one_plus", 15), ("sigmoid_tail", 16)])
    assert {name: changes for name, _, changes in sweep(dict(draws), names)} == {name: [] for name in names}
