"""The default verdict on arrays whose damage is known."""

import numpy as np
import pytest

from bisect_prec.base.numerics.formats import BFLOAT16, FLOAT16, FLOAT32
from tests.judge.arrays import damaged, judged

# About the noise of the noisiest sound models in docs/tolerances.md.
NOISE = {FLOAT32: 3e-5, FLOAT16: 0.01, BFLOAT16: 0.06}
SHAPES = [(1, 1000), (4000, 1), (5000,), (1, 40, 64), (30, 10), (2, 8, 7, 7), (1, 1, 9000)]


def noisy(reference, fmt, rng, size=1.0):
    return reference + rng.normal(size=reference.shape) * NOISE[fmt] * size


@pytest.mark.parametrize("fmt", NOISE, ids=lambda fmt: fmt.name)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_noise_passes_however_near_zero_some_values_are(fmt, shape):
    for rng in map(np.random.default_rng, range(10)):
        reference = rng.normal(size=shape)
        assert judged(noisy(reference, fmt, rng), reference, fmt=fmt).ratio < 1
        assert judged(np.maximum(noisy(reference, fmt, rng), 0), np.maximum(reference, 0), fmt=fmt).ratio < 1


def test_rows_that_are_nearly_the_same_are_no_evidence_of_a_small_column():
    rng = np.random.default_rng(0)
    reference = rng.normal(size=1000) + rng.normal(size=(50, 1000)) * 1e-3
    assert judged(noisy(reference, FLOAT16, rng), reference, fmt=FLOAT16).ratio < 1


@pytest.mark.parametrize("fmt", NOISE, ids=lambda fmt: fmt.name)
@pytest.mark.parametrize("size", [1, 1e-2, 1e-6, 1e-12])
@pytest.mark.parametrize("kind", ["row", "column"])
def test_a_ruined_row_or_column_fails_however_large_its_neighbours(fmt, size, kind):
    reference = np.random.default_rng(0).normal(size=(3, 200, 150))
    part = np.s_[1, 17] if kind == "row" else np.s_[..., 17]
    reference[part] *= size
    got = reference.copy()
    got[part] = 0
    judgement = judged(got, reference, fmt=fmt)
    assert judgement.ratio > 1 and judgement.tally.part.kind == kind
    assert np.flatnonzero(judgement.by_row() > 1).tolist() == ([1] if kind == "row" else [0, 1, 2])


@pytest.mark.parametrize(("columns", "fails"), [(8, True), (384, False)])
def test_a_dead_channel_of_a_wide_vector_may_be_coarse(columns, fails):
    reference = np.random.default_rng(0).normal(size=(2, 20, columns))
    reference[..., 5] *= 1e-6
    got = reference.copy()
    got[..., 5] *= 1.3
    assert (judged(got, reference, fmt=FLOAT16).ratio > 1) == fails


@pytest.mark.parametrize("rows", [1, 2, 64, 20_000])
@pytest.mark.parametrize("columns", [(1e9, 3e8, 1), (1e6, 2e6, 1e-4), (20, 30, 1e-4), (0.5, 0.5, 1e-6)])
def test_huge_columns_do_not_hide_one_ruined_value_of_a_small_one(rows, columns):
    reference = np.random.default_rng(rows).uniform(0.5, 2, (rows, 1)) * columns
    got = reference.copy()
    got[-1, 2] = 0
    assert np.flatnonzero(judged(got, reference, fmt=FLOAT16).by_row() > 1).tolist() == [rows - 1]


@pytest.mark.parametrize("mask", [-1e4, -65504.0, -1e9, -3.4e38, -np.inf])
def test_a_mask_constant_hides_no_damage_and_makes_none(mask):
    rng = np.random.default_rng(0)
    scores, masks = rng.normal(size=(2, 32, 32)), np.triu(np.full((32, 32), mask), 1)
    assert judged(noisy(scores, FLOAT16, rng) + masks * 1.001, scores + masks, fmt=FLOAT16).ratio < 1
    assert judged(scores * 0.7 + masks, scores + masks, fmt=FLOAT16).ratio > 1


def test_a_small_error_everywhere_fails_although_no_part_does():
    reference = np.random.default_rng(0).uniform(1, 2, (500, 1))
    judgement = judged(reference * 1.1, reference, fmt=FLOAT16)
    assert judgement.tally.part.ratio < 1 < judgement.ratio == pytest.approx(0.1 / 0.03)
    assert (judgement.by_row() > 1).all()


@pytest.mark.parametrize("size", [1e-9, 1e-200])
def test_an_output_that_underflows_as_a_whole_is_ruined(size):
    reference = np.random.default_rng(0).uniform(1, 2, (4, 4)) * size
    assert judged(0 * reference, reference, fmt=FLOAT16).tally.error == pytest.approx(1)


@pytest.mark.parametrize("seed", range(60))
def test_scaling_and_repeating_change_no_ratio(seed):
    got, reference = damaged(seed)
    ratio, power = judged(got, reference, fmt=FLOAT16).ratio, 2.0 ** np.random.default_rng(seed).integers(-60, 60)
    for change in (lambda x: x * power), (lambda x: np.repeat(x, 7, 0)), (lambda x: np.concatenate([x] * 16)):
        assert judged(change(got), change(reference), fmt=FLOAT16).ratio == pytest.approx(ratio)


def test_the_damaged_arrays_both_pass_and_fail():
    assert 30 < sum(judged(*damaged(seed), fmt=FLOAT16).ratio > 1 for seed in range(150)) < 120
