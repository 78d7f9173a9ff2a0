import numpy as np
import pytest

from bisect_prec.base.numerics import products
from bisect_prec.base.numerics.formats import FLOAT16, as_wider


@pytest.mark.parametrize("seed", range(40))
def test_any_cut_into_tiles_gives_the_product(seed, monkeypatch):
    for name, small in {"LEAST_TILED": 1, "_TILE": 64, "_SHARE": 200, "_WIDEST": 16, "_MANY_ROWS": 6}.items():
        monkeypatch.setattr(products, name, small)
    monkeypatch.setattr(products, "_shares", products._shares.__wrapped__)
    rng = np.random.default_rng(seed)
    depth, width = rng.integers(1, 150, 2)
    left = rng.integers(-9, 9, (*rng.integers(0, 5, rng.integers(3)), depth))
    matrix = np.asarray(rng.integers(-9, 9, (depth, width)), np.float16, order="CF"[seed % 2])
    got = products.multiplied(left.astype(np.float64), matrix, as_wider)
    np.testing.assert_array_equal(got, (left @ matrix.astype(int)).astype(np.float64), strict=True)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("rows", [1, 20, 200])
def test_a_rounded_copy_gives_the_bits_of_rounding_each_tile(rows, order):
    """A weight is kept from its second use on, and two runs must not differ by that."""
    rng = np.random.default_rng(0)
    left, matrix = rng.normal(size=(rows, 700)).astype("f4"), rng.normal(size=(700, 2500)).astype("f4", order=order)
    kept = products.multiplied(left, FLOAT16.round(matrix))
    assert np.array_equal(products.multiplied(left, matrix, FLOAT16.round), kept)


def test_shapes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="cannot be multiplied"):
        products.multiplied(np.ones((2, 600)), np.ones((300, 300)))
