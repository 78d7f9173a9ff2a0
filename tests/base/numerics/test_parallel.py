"""Work in parts gives what numpy gives for the whole."""

import numpy as np
import pytest
from scipy import special

from bisect_prec.api import open_analysis
from bisect_prec.base.numerics.error import deviation, finite_range
from bisect_prec.base.numerics.formats import FLOAT16, widen
from bisect_prec.base.numerics.parallel import by_parts, leading_parts, on_all_cores
from bisect_prec.graph import tiles
from bisect_prec.graph.runtime import kernels
from bisect_prec.graph.runtime.sessions import create_session, session_options
from bisect_prec.reference.ops.activations import softmax
from bisect_prec.reference.ops.linalg import matmul
from bisect_prec.settings import Settings
from tests.models import normal, parse


def test_nested_work_keeps_its_order_and_numpy_s_error_state():
    def row(i):
        return on_all_cores(lambda j: (i, j, np.geterr()["over"]), range(5))

    with np.errstate(over="ignore"):
        assert on_all_cores(row, range(40)) == [[(i, j, "ignore") for j in range(5)] for i in range(40)]


def test_the_first_error_is_raised():
    with pytest.raises(KeyError, match="3"):
        on_all_cores({0: 0, 1: 1, 2: 2}.__getitem__, range(50))


@pytest.mark.parametrize("seed", range(20))
def test_parts_cover_an_array_once(seed):
    rng = np.random.default_rng(seed)
    counts = np.zeros(rng.integers(1, 8, rng.integers(1, 5)))
    whole = rng.integers(counts.ndim + 1)
    for part in leading_parts(counts.shape, whole, rng.integers(1, 60)):
        counts[part] += 1
        assert len(part) == counts.ndim - whole
    assert (counts == 1).all()


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 700), (700, 2500)),
        ((1100, 90), (90, 70)),
        ((2, 1, 300, 64), (3, 64, 301)),
        ((40, 60, 64), (40, 64, 50)),
        ((200, 150), (2, 150, 190)),
    ],
)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_tiled_products(left, right, dtype):
    # Small whole numbers add up exactly in any order.
    a, b = np.rint(normal(*left, scale=3)), np.rint(normal(*right, seed=1, scale=3))
    for stored in b.astype(dtype), np.asfortranarray(b, dtype):
        assert np.array_equal(matmul(a, stored), a @ b)


def test_elementwise_work_and_softmax():
    x, column = normal(3, 300, 400).astype("f8"), normal(300, 1).astype("f8")
    assert np.array_equal(by_parts(np.greater, x, column), x > column)
    for axis in 0, 1, -1:
        np.testing.assert_allclose(softmax(x, axis=axis), special.softmax(x, axis), rtol=1e-13)
    assert finite_range(np.append(x, np.nan)) == (x.min(), x.max())


@np.errstate(invalid="ignore")
def test_every_float16_widens_exactly():
    halves = np.arange(1 << 16, dtype="u2").view("f2")
    for values in halves[np.isfinite(halves)], halves[~np.isnan(halves)]:
        assert widen(values).tobytes() == values.astype("f8").tobytes()
        assert FLOAT16.round(values).tobytes() == values.astype("f4").tobytes()
    assert np.array_equal(np.isnan(widen(halves)), np.isnan(halves))


def test_error_statistics_over_many_blocks():
    right = normal(300_000).astype("f8")
    middle, got = right + normal(300_000, seed=1, scale=1e-3), right + normal(300_000, seed=2, scale=1e-2)
    found, scale = deviation(got, right, 0.5, (0.1, 0.2), middle), abs(right) + 0.5
    assert found.position == np.argmax(abs(got - right) / scale)
    wanted = [max(abs(a - b) / scale) for a, b in ((got, right), (got, middle), (middle, right))]
    assert [found.error, found.near, found.far] == pytest.approx(wanted)
    assert found.ratio == pytest.approx(max(abs(got - right) / (0.2 + 0.1 * abs(right))))
    assert found.l2 == pytest.approx(np.linalg.norm(got - right) / np.linalg.norm(right))


@pytest.mark.parametrize("rows", [1, 7])
def test_a_weight_in_tiles_gives_the_bits_of_a_whole_session(rows, monkeypatch):
    monkeypatch.setattr(tiles, "HUGE", 1000)
    monkeypatch.setattr(tiles, "_TILE", 1000)
    monkeypatch.setattr(kernels.Kernels, "keeps", lambda *_: False)
    model = parse("g (float[N, 700] x) => (float[N, 769] y) { y = MatMul(x, w) }", w=normal(700, 769))
    feeds = {"x": normal(rows, 700, seed=1)}
    (wanted,) = create_session(model, session_options()).run(None, feeds)
    assert np.array_equal(open_analysis(model, feeds, Settings()).case.whole().outputs["y"], wanted)
