"""What is decided once for a node gives the same values as deciding it at every run."""

import gc
import weakref

import numpy as np
import pytest

from bisect_prec.backends.emulated.engine import Emulated
from bisect_prec.base.numerics.formats import FORMATS
from bisect_prec.graph.evaluate import Run
from bisect_prec.graph.load import load_model
from bisect_prec.graph.runtime.kernels import Kernels
from bisect_prec.graph.runtime.precision import Uniform
from bisect_prec.graph.runtime.rounded import RoundedKernels
from bisect_prec.reference.engine import Reference
from tests.models import normal, parse

W, B, X = normal(16, 16, seed=1, scale=0.3), normal(16, seed=2), normal(2, 16)
LOOP = """g (float[2, 16] x) => (float[2, 16] y, float[5, 2, 16] all) {
    y, all = Loop(n, go, x) <body = f (int64 i, bool c, float[2, 16] s) => (bool on, float[2, 16] t, float[2, 16] e) {
        on = Identity(c)  p = MatMul(s, w)  q = Add(p, b)  e = Relu(q)  t = Sub(e, x)
    }>
}"""


def emulated(precision="float16"):
    model = load_model(parse(LOOP, n=np.array(5), go=np.array(True), w=W, b=B))
    return Emulated(Reference(Kernels(model)), Uniform(FORMATS[precision]))


@pytest.mark.parametrize("precision", ["float16", "bfloat16", "float8e4m3fn"])
def test_a_loop_equals_its_formula_whether_it_is_watched_or_not(precision):
    engine, r = emulated(precision), FORMATS[precision].round
    state = r(X)
    for _ in range(5):
        state = r(np.maximum(r(r(state @ r(W)) + r(B)), 0) - r(X))
    watched = Run(engine.model, {"x": X})
    assert len(list(watched.steps(lambda node: engine))) == 26
    for outputs in watched.outputs, Run(engine.model, {"x": X}).finish(lambda node: engine):
        np.testing.assert_array_equal(outputs["y"], state)
        assert outputs["all"].shape == (5, 2, 16)


def test_another_value_in_a_weight_s_place_is_not_taken_for_the_weight():
    engine, r = emulated(), FORMATS["float16"].round
    add = engine.model.producer["q"]
    for bias in engine.model.weights["b"].read(), 3 * B, engine.model.weights["b"].read():
        np.testing.assert_array_equal(engine.run(add, [X, bias], ())[0], r(r(X) + r(bias)))


def test_engines_free_their_sessions_without_a_collection():
    engine = emulated()
    Run(engine.model, {"x": X}).finish(lambda node, engine=engine: engine)
    kernels = weakref.ref(engine.reference.kernels)
    gc.disable()
    try:
        del engine
        assert kernels() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=list(FORMATS))
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_few_values_round_as_they_do_among_many(fmt, dtype):
    rng = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        values = (rng.normal(size=6000) * 2.0 ** rng.integers(-30, 20, 6000)).astype(dtype)
    values[:5] = 0, -0.0, np.inf, -np.inf, np.nan
    few = np.concatenate([fmt.round(part) for part in np.split(values, 10)])
    np.testing.assert_array_equal(few, fmt.round(values), strict=True)
    assert np.signbit(few[1])


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16", "float8e5m2"])
@pytest.mark.parametrize("body", ["Add(x, b)", "Sub(b, x)", "Mul(x, x)", "Div(b, x)", "Concat<axis = -1>(x, b, x)"])
@np.errstate(all="ignore")
def test_what_numpy_computes_has_the_bits_of_the_kernel(precision, body):
    x = np.float32([0, -0.0, np.inf, np.nan, 3e-8, 7e4, 300, *normal(9)])
    model = load_model(parse(f"g (float[16] x) => (float[N] y) {{ y = {body} }}", b=B))
    engine, (node,) = RoundedKernels(Kernels(model), Uniform(FORMATS[precision])), model.nodes
    inputs = [x if name == "x" else model.weights[name].read() for name in node.inputs]
    (got,), (wanted,) = engine.run(node, inputs, ()), engine._on_kernel(node, inputs)
    np.testing.assert_array_equal(got, wanted, strict=True)
    assert (np.signbit(got) == np.signbit(wanted))[~np.isnan(got)].all()
