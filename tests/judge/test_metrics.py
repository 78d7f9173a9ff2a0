import itertools

import numpy as np
import pytest
from scipy import special, stats

from bisect_prec.base.numerics.error import deviation
from bisect_prec.base.numerics.formats import FLOAT16, FORMATS
from bisect_prec.base.numerics.sizes import typical_size
from bisect_prec.judge.judgement import joined
from tests.judge.arrays import judged


def judge(got, reference, *metrics, **options):
    return judged(got, reference, *metrics or ["elementwise"], **options)


@pytest.mark.parametrize("seed", range(30))
def test_an_explicit_tolerance_is_numpy_s_rule(seed):
    rng = np.random.default_rng(seed)
    reference = rng.normal(size=(rng.integers(1, 9), 9000))
    got = reference + rng.normal(size=reference.shape) * 10.0 ** rng.integers(-7, -2)
    odd = [np.inf, -np.inf, np.nan, 0.0]
    for array in (got, reference)[: seed % 3]:
        array[0, :4] = odd
    rtol, atol = rng.choice([0, 1e-4, 1e-2], 2)
    close = np.isclose(got, reference, rtol, atol, equal_nan=True)
    judgement = judge(got, reference, rtol=rtol, atol=atol)
    assert judgement.outside == np.count_nonzero(~close)
    assert ((judgement.row_ratios <= 1) == close.all(1)).all()
    assert deviation(got, reference, 1.0, (rtol, atol)).ratio == pytest.approx(judgement.ratio)


def test_the_three_errors_of_one_pass_equal_their_formulas():
    rng = np.random.default_rng(0)
    reference = rng.normal(size=100_000)
    middle = reference + rng.normal(size=reference.size) * 1e-3
    got = (middle + rng.normal(size=reference.size) * 1e-4).astype(np.float32)
    scale = np.abs(reference) + 0.5
    found = deviation(got, reference, 0.5, (0.1, 0.05), middle)
    errors = np.abs(got - reference) / scale
    assert (found.error, found.position, found.ratio) == (errors.max(), errors.argmax(), errors.max() / 0.1)
    assert (found.near, found.far) == ((abs(got - middle) / scale).max(), (abs(middle - reference) / scale).max())
    assert found.l2 == pytest.approx(np.linalg.norm(got - reference) / np.linalg.norm(reference))


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_one_correct_rounding_always_passes(fmt):
    rng = np.random.default_rng(0)
    for centre in 1, fmt.smallest_normal, fmt.smallest_subnormal * 4, fmt.largest / 1e3:
        reference = rng.uniform(-1, 1, 5000) * centre * 10.0 ** rng.uniform(-3, 2, 5000)
        assert judge(fmt.round(reference), reference, fmt=fmt).ratio <= 1


@pytest.mark.parametrize("mask_value", [-1e4, -65504.0, -1e9, -3.4e38, -np.inf])
def test_mask_constants_do_not_inflate_the_typical_size(mask_value):
    scores = np.random.default_rng(0).normal(size=(8, 64))
    scores[:, 8:] += mask_value
    assert 0.3 < typical_size(scores) <= 1


@pytest.mark.parametrize("rows", [1, 2, 64, 100_000])
@pytest.mark.parametrize("columns", [(1e9, 3e8, 1), (1e6, 2e6, 1e-4), (20, 30, 1e-4)])
def test_huge_columns_do_not_hide_a_small_one_at_any_batch_size(rows, columns):
    reference = np.random.default_rng(rows).uniform(0.5, 2, (rows, 1)) * columns
    assert judge(reference * [1, 1, 0], reference).ratio > 1


@pytest.mark.parametrize("scale", [1e-6, 1, 1e3, 1e9])
@pytest.mark.parametrize("rows", [1, 100, 10_000])
def test_ordinary_noise_passes_at_any_scale_and_batch_size(scale, rows):
    rng = np.random.default_rng(rows)
    reference = rng.normal(size=(rows, 20)) * scale
    assert judge(reference + rng.normal(size=reference.shape) * scale * 1e-3, reference, fmt=FLOAT16).ratio < 1


def test_integers_strings_and_shapes_must_be_equal():
    assert judge([1, 2], [1, 2]).ratio == 0
    assert judge([10**9, 2], [10**9 + 1, 2], rtol=1).row_ratios.tolist() == [np.inf, 0]
    assert judge(np.array(["a"], object), np.array(["b"], object)).ratio == np.inf
    assert judge(np.zeros((2, 1)), np.zeros(2)).ratio == np.inf


def test_pooled_metrics_equal_their_formulas_whole_and_in_batches():
    rng = np.random.default_rng(0)
    reference = rng.normal(size=(40, 3, 7))
    got = reference + rng.normal(size=reference.shape) * 0.3
    l2 = np.linalg.norm(got - reference) / np.linalg.norm(reference)
    expected = {
        "l2": l2,
        "sqnr": -20 * np.log10(l2),
        "cosine": np.vdot(got, reference) / np.linalg.norm(got) / np.linalg.norm(reference),
        "top1": np.mean(got.argmax(-1) == reference.argmax(-1)),
        "kl": stats.entropy(special.softmax(reference, -1), special.softmax(got, -1), axis=-1).mean(),
    }
    for name, value in expected.items():
        whole = judge(got, reference, name)
        parts = joined([judge(got[:9], reference[:9], name), judge(got[9:], reference[9:], name)], [0, 9])
        for judgement in whole, parts:
            assert judgement.value(judgement.metrics[0]) == pytest.approx(value)
            assert judgement.ratio > 1
        assert parts.shapes == whole.shapes


def test_a_mask_leaves_out_padded_positions():
    reference = np.ones((2, 3, 4))
    got = reference.copy()
    got[1, 2] = np.nan
    assert judge(got, reference).ratio == np.inf
    assert judge(got, reference, mask=np.array([[1, 1, 1], [1, 1, 0]])).ratio == 0


def test_the_quantile_metric_is_the_move_in_percentile_rank():
    reference = np.random.default_rng(0).normal(size=(5000, 1))
    got = reference.copy()
    got[7] += 0.1
    moved = abs(np.diff(stats.percentileofscore(reference[:, 0], [reference[7, 0], got[7, 0]]))[0]) / 100
    judgement = judge(got, reference, "quantile")
    assert judgement.value(judgement.metrics[0]) == pytest.approx(moved, abs=1 / 5000)
    assert np.flatnonzero(judgement.row_ratios > 1).tolist() == [7]


def test_a_row_fails_only_if_it_fails_every_metric():
    reference = np.concatenate([np.linspace(0, 1e-4, 2000), np.linspace(1, 9, 2000), [100.0]])[:, None]
    got = reference.copy()
    got[[10, 3000, 4000], 0] += [5e-5, 0.5, 0.5]  # many ranks, both, and far but past nobody

    def failing(*metrics):
        return np.flatnonzero(judge(got, reference, *metrics).row_ratios > 1).tolist()

    assert (failing("quantile"), failing("absolute")) == ([10, 3000], [3000, 4000])
    assert failing("absolute:1e-3", "quantile:1e-3") == [3000]


def test_classes_are_judged_through_masks_and_infinities():
    reference = np.array([[-np.inf, -2, -1], [-1e9, 3, 1], [7e4, 1, 0]])
    got = np.array([[-np.inf, -2, -1], [-np.inf, 3, 1], [np.inf, 1, 0]])
    assert (judge(got, reference, "top1").ratio, judge(got[:2], reference[:2], "kl").ratio) == (0, 0)
    got[0], got[2] = [-np.inf, -1, -2], [np.inf, np.inf, 0]
    assert judge(got, reference, "top1").by_row().round().tolist() == [100, 0, 100]


def test_a_share_of_classes_just_at_the_limit_passes():
    reference = np.tile([1.0, 0.0], (100, 1))
    got = np.concatenate([reference[2:], reference[:2, ::-1]])
    assert judge(got, reference, "top1:0.98").ratio <= 1 < judge(got, reference, "top1:0.981").ratio


@pytest.mark.parametrize("metrics", [[], ["elementwise"], ["l2"], ["top1"]])
def test_the_size_grows_with_the_damage_where_the_worst_element_saturates(metrics):
    reference = np.random.default_rng(0).uniform(1, 2, (4, 64, 64))
    sizes = [judged(reference * (np.arange(64) >= lost)[:, None], reference, *metrics).size for lost in (0, 1, 8, 64)]
    assert sizes[0] == 0 and all(later > 2 * earlier for earlier, later in itertools.pairwise(sizes))
