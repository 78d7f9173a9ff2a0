import numpy as np
import pytest

from bisect_prec.base.numerics.error import deviation, finite_range, same_memory, ulps, ulps_apart
from bisect_prec.base.numerics.formats import BLOCK, FORMATS
from bisect_prec.base.numerics.sizes import typical_size

EDGES = [0.0, 1e-300, 3e-8, 1.0, -2047.0, 65504.0, 1e39, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("count", [1, 256, 8193, BLOCK, 2 * BLOCK + 5])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_deviation_equals_its_formula_and_changes_no_input(count, dtype):
    rng = np.random.default_rng(count)
    right = rng.normal(size=count)
    got = (right + 1e-3 * rng.normal(size=count)).astype(dtype)
    before, distance = (got.copy(), right.copy()), abs(got - right)
    found, errors = deviation(got, right, 0.5, (0.1, 0.2)), distance / (abs(right) + 0.5)
    assert found[:3] == (errors.max(), errors.argmax(), (distance / (0.1 * abs(right) + 0.2)).max())
    assert found.l2 == pytest.approx(np.linalg.norm(distance) / np.linalg.norm(right), rel=1e-13)
    np.testing.assert_array_equal((got, right), before)


def test_equal_infinities_and_nans_are_no_error_and_others_are_infinite():
    right = np.array([1, np.inf, np.nan, 3])
    assert deviation(np.float32([1, np.inf, np.nan, 4]), right, 1.0)[:2] == (0.25, 3)
    assert deviation(np.float32([1, np.inf, 2, 4]), right, 1.0)[:2] == (np.inf, 2)


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=list(FORMATS))
def test_the_ulps_of_one_element_are_those_in_an_array(fmt):
    for got in EDGES:
        assert [ulps_apart(got, right, fmt) for right in EDGES] == ulps(got, np.array(EDGES), fmt).tolist()


@pytest.mark.parametrize("repeats", [1, 1000])
def test_ranges_and_sizes_leave_out_what_is_not_an_ordinary_number(repeats):
    values = np.tile([0, np.nan, -np.inf, -3e38, -2, 3, 3, 3, 5], repeats)
    assert (finite_range(values), typical_size(values)) == ((-3e38, 5), 3)


def test_only_the_same_view_is_the_same_memory():
    x = np.zeros((4, 4))
    assert same_memory(x.T, x.T) and same_memory(x[:0], x[:0])
    assert not (same_memory(x, x.T) or same_memory(x[:2], x[1:3]) or same_memory(x, x.copy()))
