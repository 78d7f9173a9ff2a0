"""The searches, against fake probes."""

import math

import numpy as np
import pytest

from bisect_prec.analysis.locate.leaders import search_effects
from bisect_prec.base.search.boundary import find_boundary, find_first
from bisect_prec.base.search.budget import OutOfBudget
from bisect_prec.base.search.keep import NOISE_MARGIN, Level, search_keep
from bisect_prec.base.search.subset import minimize
from bisect_prec.repair.repro.shrink import slice_values
from bisect_prec.report import NodeResult
from bisect_prec.report.grouping import group_nodes


class Counted:
    def __init__(self, function):
        self.function, self.calls = function, []

    def __call__(self, argument):
        self.calls.append(argument)
        return self.function(argument)


@pytest.mark.parametrize("seed", range(100))
def test_a_boundary_is_found_in_log_probes_even_if_they_are_not_monotone(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(1, 3000))
    fails = [*(rng.random(count - 1) < rng.random()), True]
    probe, hint = Counted(lambda k: bool(fails[k])), int(rng.integers(count))
    passing, failing = find_boundary(probe, -1, count - 1, (hint, hint - 1))
    assert failing == passing + 1 and fails[failing] and not (passing >= 0 and fails[passing])
    assert {passing, failing} <= {-1, count - 1, *probe.calls}
    # With the whole graph's probe, that is ceil(log2 N) + 3.
    assert len(probe.calls) <= math.ceil(math.log2(count)) + 2
    assert find_first(probe, -1, count - 1)[1] == fails.index(True)


def test_a_right_hint_takes_two_probes():
    probe = Counted(lambda k: k >= 412)
    assert find_boundary(probe, -1, 999, (412, 411)) == (411, 412)
    assert probe.calls == [412, 411]


@pytest.mark.parametrize("search", [find_boundary, find_first])
def test_a_skipped_probe_is_never_a_failure(search):
    assert search(lambda k: None if 40 <= k < 60 else k >= 70, -1, 99) == (69, 70)
    assert search(lambda k: None if 40 <= k < 60 else k >= 50, -1, 99) == (39, 60)


@pytest.mark.parametrize("needed", [0, 1, 3, 10, 400])
def test_minimize_finds_the_exact_set_within_its_ceiling(needed):
    wanted = set(np.random.default_rng(needed).choice(500, needed, replace=False).tolist())
    accepts = Counted(wanted.issubset)
    assert set(minimize(range(500), accepts)) == wanted
    assert len(accepts.calls) <= min(1 + needed * (2 * math.log2(500 / max(needed, 1)) + 6), 1100)


@pytest.mark.parametrize("seed", range(30))
def test_minimize_is_one_minimal_for_any_test(seed):
    def accepts(items):
        return len(items) == 12 or np.random.default_rng([seed, *items]).random() < 0.04 * len(items)

    kept = minimize(range(12), accepts)
    assert accepts(kept)
    assert not any(accepts([other for other in kept if other != item]) for item in kept)


def units(*names):
    return [frozenset(name.split()) for name in names]


def no_levels(cured):
    raise AssertionError("there is no noise to buy down")


def test_keep_drops_the_cures_that_are_not_needed_and_whole_kinds_at_once():
    ratio = Counted(lambda nodes: 0.1 if {"a", "c1", "c2"} <= nodes else math.inf)
    kept = search_keep(units("a", "b", "c1 c2 c3", "d1 d2"), no_levels, lambda nodes, _: ratio(nodes))
    assert (kept.nodes, kept.finished) == ({"a", "c1", "c2", "c3"}, True) and len(set(ratio.calls)) <= 10


def noise(total):
    """Node k has a share of the squared error that falls as 1 / k, and each level keeps 20 more."""
    shares = 1 / np.arange(1, 201) / (1 / np.arange(1, 201)).sum()
    levels = [
        Level(tuple(frozenset([k]) for k in range(i, i + 20)), shares[i + 20 :].sum() ** 0.5) for i in range(0, 200, 20)
    ]
    return lambda cured: levels, lambda nodes, _: total * sum(x for k, x in enumerate(shares) if k not in nodes) ** 0.5


@pytest.mark.parametrize("total", [0.9, 1.5, 2, 4])
def test_noise_is_bought_down_to_the_first_level_with_a_margin(total):
    levels, ratio = noise(total)
    kept = search_keep([], levels, ratio)
    assert ratio(kept.nodes, 1) <= NOISE_MARGIN < ratio(range(len(kept.nodes) - 20), 1)
    errors = [error for _, error in kept.curve]
    assert errors == sorted(errors, reverse=True) and errors[0] == pytest.approx(total)


def test_without_room_for_a_margin_a_set_that_passes_is_still_found():
    levels, ratio = noise(2)
    assert search_keep([], levels, lambda nodes, _: max(ratio(nodes, 1), 0.95)).nodes == set(range(60))
    assert search_keep([], levels, lambda nodes, _: max(ratio(nodes, 1), 1.05)).nodes is None


@pytest.mark.parametrize("stop", [OutOfBudget, KeyboardInterrupt])
def test_a_stopped_keep_search_returns_its_best_tried_set(stop):
    def ratio(nodes, _):
        if len(nodes) < 3:
            raise stop
        return 0.1

    kept = search_keep(units("a", "b", "c"), no_levels, ratio)
    assert (kept.nodes, kept.finished) == ({"a", "b", "c"}, False)


@pytest.mark.parametrize(("error", "expected"), [(0.8, {"a"}), (1.2, None)])
def test_at_the_end_of_the_budget_a_set_that_passes_without_room_is_kept(error, expected):
    def ratio(nodes, _):
        if "b" in nodes:
            raise OutOfBudget
        return error if nodes else 2

    kept = search_keep([], lambda cured: [Level(tuple(units(name)), 0) for name in "ab"], ratio)
    assert (kept.nodes, kept.finished) == (expected, False)


def test_ranking_finds_the_leaders_from_modules_down():
    nodes = [NodeResult(f"n{i}", "Add", (f"layer{i // 100}", f"part{i // 10}")) for i in range(1200)]
    effects = np.full(1200, 1e-4)
    effects[[777, 31, 1100]] = 0.5, 0.2, 0.1
    effect = Counted(lambda members: float(np.linalg.norm(effects[members])))
    measured, finished = search_effects(group_nodes(nodes), range(1200), effect, 3, 100)
    leaders = sorted((item for item in measured if isinstance(item, int)), key=measured.get, reverse=True)
    assert (leaders[:3], finished) == ([777, 31, 1100], True)
    assert len(effect.calls) <= 60

    effect = Counted(effect.function)
    assert not search_effects(group_nodes(nodes), range(1200), effect, 3, 10)[1]
    assert len(effect.calls) == 10


def test_slicing_reaches_the_one_element_and_keeps_shared_axes_equal():
    x, w = np.zeros((64, 512)), np.ones((512, 32))
    x[41, 300] = 1
    accepts = Counted(lambda values: values["x"].shape[1] == len(values["w"]) and values["x"].any())
    sliced = slice_values({"x": x, "w": w}, accepts)
    assert (sliced["x"].tolist(), sliced["w"].shape) == ([[1]], (1, 1))
    assert len(accepts.calls) <= 2 * (6 + 9 + 5)


def test_a_settled_range_is_not_narrowed():
    tried = []

    def fails(position):
        tried.append(position)
        return position >= 700

    assert find_boundary(fails, 0, 1024, is_settled=lambda low, high: high - low <= 256) == (512, 768)
    assert tried == [512, 768]
