"""The formulas against their operators, and their roundings against plain loops."""

import ml_dtypes
import numpy as np
import pytest

from bisect_prec.backends.emulated.inside import Rounded
from bisect_prec.backends.emulated.products import noisy_product
from bisect_prec.base.numerics.formats import FLOAT16, FLOAT64, widen
from bisect_prec.graph.load import load_model
from bisect_prec.reference import run_reference
from bisect_prec.reference.formulas import Order, Term
from bisect_prec.reference.formulas.arithmetic import FORMULAS
from tests.models import normal

from .nodes import CHANNELS, LAST, X, emulated, single

DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def plain_sum(terms):
    total = terms[0]
    for term in terms[1:]:
        total = total + term
    return total


@pytest.mark.parametrize("name", DTYPES)
def test_sums_agree_with_a_plain_loop(name):
    x = (normal(3, 700) + 1).astype(DTYPES[name])
    got = emulated(
        *single("ReduceSum<keepdims = 0>(x, axes)", x.astype("f4"), axes=np.array([1])), name, accumulate=name
    )
    assert got.tolist() == [float(plain_sum(row)) for row in x]
    got = emulated(
        *single("CumSum<reverse = 1>(x, axis)", x[:, :60].astype("f4"), axis=np.array(1)), name, accumulate=name
    )
    assert got[0].tolist() == [float(plain_sum(x[0, k:60][::-1])) for k in range(60)]


@pytest.mark.parametrize("name", DTYPES)
def test_a_product_agrees_with_a_plain_loop_over_blocks_of_16(name):
    dtype = DTYPES[name]
    x, w = np.rint(normal(2, 200) * 8).astype(dtype), np.rint(normal(200, 3, seed=1) * 8).astype(dtype)
    blocks = [(x[:, k : k + 16].astype("f8") @ w[k : k + 16].astype("f8")).astype(dtype) for k in range(0, 200, 16)]
    got = emulated(*single("MatMul(x, w)", x.astype("f4"), w=w.astype("f4")), name, accumulate=name)
    assert got.tolist() == plain_sum(blocks).astype("f4").tolist()


def test_a_norm_agrees_with_its_steps_in_numpy_s_float16():
    x, h = normal(1, 64).astype("f2")[0], np.float16
    centred = x - plain_sum(x) / h(64)
    wanted = centred / np.sqrt(plain_sum(centred * centred) / h(64) + h(1e-5))
    got = emulated(*single("LayerNormalization(x, g)", x[None].astype("f4"), g=np.ones(64, "f4")), accumulate="float16")
    assert got[0].tolist() == wanted.tolist()


def test_lanes_keep_their_own_totals_and_are_added_in_pairs():
    x = (normal(1, 256) + 1).astype("f2")
    lanes = plain_sum(x.reshape(4, 64))
    while len(lanes) > 1:
        lanes = lanes[: len(lanes) // 2] + lanes[len(lanes) // 2 :]
    assert emulated(*single("ReduceSum(x)", x.astype("f4")), target="webgpu").item() == lanes.item()


def test_a_mean_of_65536_terms_is_divided_by_infinity():
    assert emulated(*single("ReduceMean(x)", np.full((1, 65536), 0.25, "f4")), target="cuda").item() == 0


def test_int8_activations_share_a_step_with_the_outlier_of_their_block():
    x, ones = np.full((4, 256), 0.25, "f4"), np.full((1, 8, 16), 0x99, "u1")
    x[:, 0] = 127
    step = "com.microsoft.MatMulNBits<K = 256, N = 1, block_size = 32, accuracy_level = 4>(x, ones, scales)"
    got = emulated(*single(step, x, ones=ones, scales=np.ones((1, 8), "f4")), target="webgpu")
    assert got.ravel().tolist() == [127 + 128 * 0.25] * 4


def product_errors(a, b):
    """Of the emulation and of a plain loop, for a product that is too large to be emulated term by term."""
    a, b = a.astype("f2"), b.astype("f2")
    with np.errstate(all="ignore"):
        got = Rounded(FLOAT16, Order()).product(Term("", a.astype("f4")), Term("", b.astype("f4"))).values
        looped = plain_sum(a.T[:, :, None] * b[:, None, :])
    exact = a.astype("f8") @ b.astype("f8")
    return got - exact, looped - exact


@pytest.mark.parametrize(
    "shaped",
    [
        lambda a: a,
        lambda a: np.maximum(a - 1, 0),
        lambda a: a**3,
        lambda a: a * np.where(np.arange(1024) == 100, 300, 1),
    ],
    ids=["noise", "sparse", "heavy tails", "an outlier"],
)
def test_the_noise_of_a_large_product_is_that_of_a_plain_loop(shaped):
    a, b = shaped(normal(32, 1024)), normal(1024, 48, seed=1)
    got, looped = map(np.linalg.norm, product_errors(a, b))
    assert 0.7 < got / looped < 1.4
    assert noisy_product(np.float32(a), b, FLOAT16, Order())[1].mean() < 0.1


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (normal(16, 4096, scale=0.02) + 0.9, np.ones((4096, 24))),
        (np.where(np.arange(4096) == 0, 1, 1e-4) * np.ones((16, 1)), normal(4096, 24, scale=0.1) + 1),
        (np.full((16, 4096), 40), np.repeat([[1.0], [-1.0]], 2048, 0) * np.ones(24)),
        (normal(16, 4096, scale=1e-4), normal(4096, 24, scale=1e-4)),
        (np.eye(16, 4096), np.arange(4096 * 24).reshape(4096, 24)[:, :24] % 2000),
    ],
    ids=["a stall", "one large term first", "an overflow on the way", "underflow", "a lookup"],
)
def test_sums_that_are_no_noise_are_those_of_a_plain_loop(a, b):
    np.testing.assert_array_equal(*product_errors(a, b))


AXES = {"axes": np.array([1, -1])}
TOKENS = {"a": X[0], "k": normal(4, 6, 20, seed=3), "mask": np.int32([[1] * 5 + [0]] * 4)}
PAST = {"past": normal(4, 2, 3, 10, seed=4), "ends": np.int32([8] * 4), "length": np.array(9, "i4")}
TURNS = {"cos": np.cos(normal(9, 5)), "sin": np.sin(normal(9, 5))}
CODES = {"codes": np.arange(3 * 16, dtype="u1").reshape(3, 2, 8) * 5, "scales": normal(3, 2), "bias": normal(3)}
STEPS = {
    **{f"Reduce{op}(x, axes)": AXES for op in ("Sum", "Mean", "L1", "L2", "SumSquare", "LogSumExp")},
    "ReduceLogSum<keepdims = 0>(x)": {},
    "CumSum<exclusive = 1, reverse = 1>(x, axis)": {"axis": np.array(-2)},
    "Sum(x, g, b)": LAST,
    "Mean(x, g, b)": LAST,
    "GlobalAveragePool(x)": {},
    "AveragePool<kernel_shape = [2, 3], pads = [1, 1, 1, 1]>(x)": {},
    "MatMul(x, w)": {"w": normal(20, 3)},
    "MatMul(g, w)": {"g": normal(20), "w": normal(2, 20, 3)},
    "MatMul(x, g)": LAST,
    'Einsum<equation = "bhqd, kbd -> qkhb">(x, w)': {"w": normal(3, 2, 20)},
    'Einsum<equation = "...qd,...kd->...qk">(x, w)': {"w": normal(2, 4, 3, 20)},
    "Gemm<transB = 1, alpha = 2.0, beta = 0.5>(a, a, c)": {"a": normal(3, 40), "c": normal(3)},
    "Conv<strides = [1, 2]>(image, w, b)": {"image": normal(1, 20, 5, 5), "w": normal(4, 20, 2, 2), "b": normal(4)},
    "LayerNormalization(x, g, b)": LAST,
    "RMSNormalization(x, g)": LAST,
    "SimplifiedLayerNormalization(x, g)": LAST,
    "com.microsoft.SkipLayerNormalization(a, a, g, b, b)": LAST | {"a": X[0]},
    "com.microsoft.SkipSimplifiedLayerNormalization(a, a, g, b)": LAST | {"a": X[0]},
    "InstanceNormalization(x, g, b)": CHANNELS,
    "GroupNormalization<num_groups = 2>(x, g, b)": CHANNELS,
    "LpNormalization<axis = 1>(x)": {},
    "Softplus(x)": {},
    "Softmax<axis = 2>(x)": {},
    "LogSoftmax(x)": {},
    "Attention<is_causal = 1>(x, k, k, mask)": {"k": normal(2, 2, 6, 20, seed=3), "mask": normal(6, 6)},
    "Attention(x, k, k, , k, k)": {"k": normal(2, 2, 6, 20, seed=3)},
    "AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, count_include_pad = 1>(x)": {},
    "Conv<group = 2, pads = [1, 0, 2, 1], dilations = [2, 1]>(x, w)": {"w": normal(6, 2, 3, 2)},
    "ConvTranspose<group = 2, strides = [2, 3], pads = [1, 0, 0, 1]>(x, w, b)": CHANNELS | {"w": normal(4, 2, 3, 2)},
    "com.microsoft.MatMulNBits<K = 20, N = 3, block_size = 16>(x, codes, scales, , , bias)": CODES,
    "com.microsoft.MultiHeadAttention<num_heads = 2>(a, k, k, bias, mask)": TOKENS | {"bias": normal(60)},
    "com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(a, k, k, , , , past, past)": TOKENS | PAST,
    "com.microsoft.Attention<num_heads = 2>(a, w, bias, mask)": TOKENS | {"w": normal(20, 24), "bias": normal(24)},
    "com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 2, do_rotary = 1, local_window_size = 4>"
    "(a, k, k, past, past, ends, length, cos, sin)": TOKENS | PAST | TURNS,
}


class Exact(Rounded):
    def running(self, terms, means):
        return terms._replace(values=np.cumsum(terms.values, 0))

    def product(self, a, b):
        return Term("", a.values @ b.values)


@pytest.mark.parametrize("step", STEPS)
def test_without_rounding_a_formula_is_its_operator_in_any_order(step):
    model, x = single(step, np.abs(X) if "LogSum<" in step else X, **STEPS[step])
    loaded, wanted = load_model(model), run_reference(model, {"x": x}).outputs["y"]
    values = {"": None, "x": x} | {name: weight.read() for name, weight in loaded.weights.items()}
    (node,) = loaded.nodes
    for order in Order(), Order(2, 3, ("statistics", "products")), Order(None, 1, ("variance", "scores")):
        got = Exact(FLOAT64, order).run(node, [widen(values[name]) for name in node.inputs])[0]
        np.testing.assert_allclose(got, wanted, atol=1e-9)


def test_every_formula_is_compared_with_its_operator():
    compared = {step.split("(")[0].split("<")[0] for step in STEPS} | {"NonMaxSuppression"}
    assert {f"{domain}.{op}".strip(".") for domain, op in FORMULAS} == compared


def test_the_formula_of_suppression_keeps_the_same_boxes():
    corners = np.abs(normal(1, 30, 2))
    boxes = np.concatenate([corners, corners + np.abs(normal(1, 30, 2, seed=1))], 2)
    given = {"scores": normal(1, 2, 30), "most": np.array([30]), "overlap": np.float32([0.2])}
    model, x = single("NonMaxSuppression(x, scores, most, overlap)", boxes, **given)
    model.graph.output[0].type.tensor_type.elem_type = 7
    got = Exact(FLOAT64, Order()).run(load_model(model).nodes[0], widen([x, *given.values()]))[0]
    assert 10 < len(got) < 60 and got.tolist() == run_reference(model, {"x": x}).outputs["y"].tolist()
