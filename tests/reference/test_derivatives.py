"""The derivatives of the reference's operators, against central differences of those operators."""

import tracemalloc
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from bisect_prec import InputError, register_operator
from bisect_prec.base.numerics import products
from bisect_prec.base.numerics.formats import is_float, widen
from bisect_prec.graph.load import load_model
from bisect_prec.graph.roles import is_quantized, is_size_input
from bisect_prec.graph.runtime.kernels import Kernels
from bisect_prec.reference.derivatives import constant, pullback_of
from bisect_prec.reference.derivatives.pullback import rule_of
from bisect_prec.reference.engine import Reference
from bisect_prec.reference.registry import OPERATORS

from .derivative_calls import CALLS
from .differential import Case, ms, normal
from .quantized_inputs import grid, scales, unsigned
from .single_node import Call

WITHOUT_DERIVATIVE = {
    *("CastMap", "DictVectorizer", "ZipMap", "ConcatFromSequence", "SplitToSequence"),
    *("Optional", "OptionalGetElement", "OptionalHasElement"),
    *(f"Sequence{name}" for name in ("At", "Construct", "Empty", "Erase", "Insert", "Length")),
    *("CumProd", "DeformConv", "MaxRoiPool", "MelWeightMatrix", "RoiAlign"),
    *("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss", "SVMClassifier", "SVMRegressor", "Unique"),
}
REFUSED_SLOTS = {"GatherBlockQuantized": 0, "GroupQueryAttention": 11, "LSTM": 7, "MatMulNBits": 1, "Resize": 1}
LOWEST = float(np.finfo(np.float32).min)


def awkward(x):
    """The least convenient array that a rule can get: unaligned and not writable."""
    return (
        x if x is None or x.dtype == object else np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    )


class OneStep:
    def __init__(self, call):
        proto, feeds = (call.model(), call.feeds(np.float64)) if isinstance(call, Call) else (call.model, call.feeds)
        model = load_model(proto)
        self.reference, (self.node,) = Reference(Kernels(model)), model.nodes
        self.inputs = [feeds[x] if x in feeds else model.weights[x].read() if x else None for x in self.node.inputs]
        self.rule = rule_of(self.node.domain, self.node.op, self.reference.operator(self.node))

    def run(self, inputs, rounding=False):
        with np.errstate(all="ignore"):
            return self.reference.compute(self.node, inputs, (), rounding)

    def pullback(self, wanted, dtype=np.float64, rounding=False):
        inputs = list(map(awkward, self.inputs))
        return pullback_of(self.reference, self.node, inputs, self.run(self.inputs, rounding), wanted, dtype=dtype)

    def pull(self, *cotangents, wanted=(0,), **options):
        return self.pullback(wanted, **options)([None if g is None else awkward(np.asarray(g)) for g in cotangents])

    def varying_slots(self):
        """Floats other than sizes. In a quantised operator, codes and biases, and not the grids."""
        if is_quantized(self.node) or self.node.op in ("MatMulNBits", "GatherBlockQuantized", "QMoE"):
            return [slot for slot, x in enumerate(self.inputs) if x is not None and slot in self.rule.slots]
        return [
            slot for slot, x in enumerate(self.inputs) if is_float(x) and x.size and not is_size_input(self.node, slot)
        ]


def can_be_checked(step, slots):
    is_finite = step.node.op == "Imputer" or all(np.isfinite(step.inputs[slot]).all() for slot in slots)
    return is_finite and step.node.attributes.get("reduction") != "mul"


def check(call):
    """Compares <u, J v> for each input, and returns the step if some derivative was not zero."""
    step, rng = OneStep(call), np.random.default_rng(0)
    slots = [slot for slot in step.varying_slots() if slot != REFUSED_SLOTS.get(step.node.op)]
    if not can_be_checked(step, slots):
        return None
    for slot in slots:
        # Off the ties and the kinks, and exact in float32, so that both dtypes see the same point.
        x = step.inputs[slot].astype(np.float64)
        step.inputs[slot] = np.asarray(x + 0.01 * rng.uniform(0.1, 1, x.shape), np.float32).astype(np.float64)
    outputs = step.run(step.inputs)
    u = [rng.standard_normal(y.shape) * np.isfinite(y) if is_float(y) else None for y in outputs]
    if step.node.op == "DynamicQuantizeLinear":
        u[1] = None
    together, narrow = step.pull(*u, wanted=slots), step.pull(*u, wanted=slots, dtype=np.float32)
    assert [slot for slot, g in enumerate(together) if g is not None and slot not in slots] == []
    stacked = step.pull(*(None if w is None else np.stack([w, 0 * w, -2 * w]) for w in u), wanted=slots)
    assert [g is None for g in stacked] == [g is None for g in together], call
    for slot in slots:
        x, g = step.inputs[slot], together[slot]
        v = rng.standard_normal(x.shape)
        if step.node.op == "DynamicQuantizeLinear":
            v *= (x.min() < x) & (x < x.max())  # The extremes set the grid, which counts as a constant.

        def moved(distance, slot=slot, x=x, v=v):
            return step.run([*step.inputs[:slot], np.asarray(x + distance * v), *step.inputs[slot + 1 :]])

        h = 1e-7 * (100 if is_quantized(step.node) and np.abs(np.nan_to_num(x)).max() > 50 else 1)
        changes = zip(u, moved(h), moved(-h), strict=True)
        terms = np.concatenate(
            [[0], *(np.ravel(w * np.nan_to_num((a - b) / (2 * h))) for w, a, b in changes if w is not None)]
        )
        noise = 1e-15 / h * sum(np.abs(y[np.isfinite(y)]).sum() for y in outputs if is_float(y))
        got = 0 if g is None else (g * v).sum()
        assert got == pytest.approx(terms.sum(), abs=1e-6 * np.linalg.norm(terms) + noise), (call, slot)
        if g is not None:
            each, tiny = np.stack([g, 0 * g, -2 * g]), 1e-12 * np.abs(g).max()
            np.testing.assert_allclose(stacked[slot], each, 0, tiny, strict=True, err_msg=f"{call} {slot}")
            assert (g.shape, g.dtype, narrow[slot].dtype) == (x.shape, np.float64, np.float32), (call, slot)
            np.testing.assert_allclose(narrow[slot], g, 0, 1e-3 * np.abs(g).max() + 1e-5, err_msg=f"{call} {slot}")
            np.testing.assert_array_equal(step.pull(*u, wanted=[slot])[slot], g, err_msg=f"{call} {slot}")
    return step if any(g is not None and g.any() for g in together) else None


@cache
def checked_versions(op):
    steps = filter(None, map(check, CALLS.get(op, ())))
    return {(step.node.domain, step.reference.operator(step.node).since) for step in steps}


@pytest.mark.parametrize("op", [op for op in CALLS if op not in WITHOUT_DERIVATIVE])
def test_agrees_with_central_differences_in_both_dtypes(op):
    checked_versions(op)


def test_every_operator_has_a_checked_rule_or_is_known_to_have_none():
    # Its only slope would be by its packed codes.
    flat = {*constant.STANDARD, *constant.CLASSICAL, "GatherBlockQuantized"}
    built_in = [(domain, op, v) for (domain, op), versions in OPERATORS.items() for v in versions if v.since]
    assert {op for domain, op, v in built_in if rule_of(domain, op, v) is None} == WITHOUT_DERIVATIVE
    with_slopes = [(domain, op, v.since) for domain, op, v in built_in if op not in flat | WITHOUT_DERIVATIVE]
    assert [
        (domain, op, since) for domain, op, since in with_slopes if (domain, since) not in checked_versions(op)
    ] == []


@pytest.mark.parametrize("op", ["Floor", "Round", "Sign", "ArgMax", "Shape", "IsNaN", "Bernoulli", "RandomNormalLike"])
def test_a_decision_or_a_draw_has_a_derivative_of_zero(op):
    step = OneStep(Call(op, [0.3, 0.6]))
    assert step.pull(np.ones(step.run(step.inputs)[0].shape)) == [None]


def test_indices_and_zero_cotangents_give_none():
    step = OneStep(Call("Gather", [1.0, 2.0], [1]))
    assert step.pull([1.0], wanted=[1]) == step.pull(None, wanted=[0, 1]) == [None, None]


@pytest.mark.parametrize(
    ("call", "slot"),
    [
        (Call("CumProd", [1.0, 2.0], 0, opset=26), 0),
        (Call("SequenceConstruct", [1.0]), 0),
        (Call("Einsum", np.eye(2), equation="ii->i"), 0),
        (Call("Det", np.ones((2, 2))), 0),
        (Call("ScatterND", [1.0, 2.0], [[0]], [3.0], reduction="mul"), 0),
        (Call("BatchNormalization", normal(3, 2), *np.ones((4, 2)), training_mode=1, outputs=3), 0),
        *((CALLS[op][-1], REFUSED_SLOTS[op]) for op in ("GatherBlockQuantized", "MatMulNBits")),
        (next(call for call in CALLS["LSTM"] if isinstance(call, Call) and call.inputs[7] is not None), 7),
    ],
)
def test_no_derivative(call, slot):
    assert OneStep(call).pullback([slot]) is None


def test_a_node_that_the_reference_cannot_run_has_no_derivative():
    step, x = OneStep(Call("Relu", [1.0], unheard_of=1)), [np.ones(1)]
    assert pullback_of(step.reference, step.node, x, x, [0]) is None


def test_an_identity_of_a_sequence_has_no_derivative():
    step, sequence = OneStep(Call("Identity", [1.0])), [[np.ones(1)]]
    assert pullback_of(step.reference, step.node, sequence, sequence, [0]) is None


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("mask", [-np.inf, LOWEST])
@pytest.mark.parametrize("op", "Softmax LogSoftmax Add Sub Mul Div Max Min Where Exp Sigmoid Gelu Tanh Erf".split())
def test_a_masked_element_passes_on_zero(op, mask, dtype):
    # The second row is all mask.
    x, g = np.array([[0.5, 1.0, mask], [mask] * 3]), np.array([[1.0, 2, 0], [0, 0, 0]])
    inputs = [x > mask, x, x] if op == "Where" else [x, x] if op in ("Add", "Sub", "Mul", "Div", "Max", "Min") else [x]
    step = OneStep(Call(op, *inputs))
    for h in (step.pull(g, wanted=step.varying_slots(), dtype=dtype)[slot] for slot in step.varying_slots()):
        assert np.isfinite(h).all()
        assert not h[x == mask].any()


@pytest.mark.parametrize(
    "call",
    [
        *(Call(op, [0.0, 0.0]) for op in ("Sqrt", "Log", "Reciprocal", "ReduceL2", "LpNormalization")),
        *(Call("Pow", [0.0, 0.0], exponent) for exponent in (0.5, 0.0, [-1.0, 0.3])),
        Call("ReduceLogSumExp", [-np.inf, -np.inf]),
        Call("LayerNormalization", [1.0, np.inf], [1.0, 1.0]),
        Call("Attention", *normal(3, 1, 1, 2, 2), np.full((2, 2), -np.inf), opset=23),
    ],
    ids=lambda call: call.op,
)
def test_a_slope_that_is_not_finite_counts_as_zero(call):
    step = OneStep(call)
    shape, slots = step.run(step.inputs)[0].shape, step.varying_slots()
    for g in (np.zeros(shape), np.ones(shape)):
        assert all(np.isfinite(h).all() for h in step.pull(g, wanted=slots))
        assert not step.pull(g)[0].any()


def test_ties_pass_on_the_cotangent_once():
    assert OneStep(Call("ReduceMax", [2.0, 2.0, 1.0])).pull([1.0])[0].tolist() == [0.5, 0.5, 0]
    assert OneStep(Call("MaxPool", [[[2.0, 2.0]]], kernel_shape=[2])).pull([[[1.0]]])[0].tolist() == [[[1, 0]]]


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (Case("QuantizeLinear", np.float32([-65, -64.2, 0, 63.7, 64]), *grid(0.5, 0, np.int8)), [0, 2, 2, 2, 0]),
        (Case("QuantizeLinear", np.float32([-0.1, 0.1, 127.5, 128]), np.float32(0.5)), [0, 2, 2, 0]),
        (Case("QuantizeLinear", np.float32([-300, 0, 200]), *grid(0.5, 0, ml_dtypes.float8_e4m3fn)), [0, 2, 2]),
        (Case("QuantizeLinear", np.float32([-5, 0, 3.6]), *grid(0.5, 0, ml_dtypes.int4)), [0, 2, 2]),
        (
            ms("QLinearAdd", np.uint8([0, 1, 128, 255]), *grid(1, 0), np.uint8(0), *grid(1, 1), *grid(0.5, 1)),
            [0, 2, 2, 0],
        ),
        # The first code is 0 because it was rounded, not because it was clamped.
        (ms("QLinearLeakyRelu", np.uint8([11, 9]), *grid(1, 10), *grid(4, 0)), [0.25, 0]),
    ],
)
def test_a_saturated_code_has_slope_zero(case, expected):
    assert OneStep(case).pull(np.ones(len(expected)), rounding=True)[0].tolist() == expected


def test_codes_pass_through_moves_and_casts_as_real_numbers():
    codes, g = np.int8([[[1, 7, 3, 2]]]), np.float32([[[0.25, 0.5]]])
    assert OneStep(Call("MaxPool", codes, kernel_shape=[2], strides=[2])).pull(g)[0].tolist() == [[[0, 0.25, 0.5, 0]]]
    assert OneStep(Call("Slice", codes, [1], [3], [2])).pull(g)[0].tolist() == [[[0, 0.25, 0.5, 0]]]
    assert OneStep(Call("Cast", np.int32([7]), to=TensorProto.FLOAT)).pull([0.25])[0].tolist() == [0.25]


@pytest.mark.parametrize("name", "MatMulInteger ConvInteger QLinearConv QGemm QAttention DequantizeLinear".split())
def test_integer_codes_give_what_the_same_numbers_in_floats_do(name):
    step = OneStep(CALLS[name][0])
    slots, g = step.varying_slots(), [normal(*y.shape) for y in step.run(step.inputs)]
    got = step.pull(*g, wanted=slots, dtype=np.float32)
    step.inputs = [x.astype(np.float64) if slot in slots else x for slot, x in enumerate(step.inputs)]
    for slot in slots:
        np.testing.assert_array_equal(got[slot], step.pull(*g, wanted=slots, dtype=np.float32)[slot], strict=True)


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("stored", ["float32", "unaligned", "float16", "bfloat16"])
def test_a_large_weight_is_never_copied_whole(stored, transposed, monkeypatch):
    a, g, w = normal(2, 2048), normal(2, 2048, seed=1), normal(2048, 2048)
    w = awkward(w) if stored == "unaligned" else w.astype(stored)
    step = OneStep(Call("Gemm", a, [[0.0]], transB=transposed))
    tracemalloc.start()
    got, _ = pullback_of(step.reference, step.node, [a, w], [g], [0], dtype=np.float32)([g])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < w.nbytes / 2
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, g @ widen(w if transposed else w.T), atol=1e-3)


def test_large_packed_weights_go_a_block_at_a_time(monkeypatch):
    monkeypatch.setattr(products, "_TILE", 64)
    monkeypatch.setattr(products, "_shares", products._shares.__wrapped__)
    assert check(ms("MatMulNBits", normal(3, 32), unsigned(7, 2, 8), scales(7, 2), K=32, N=7, block_size=16))


@pytest.fixture
def plugin(monkeypatch):
    """Registers an operator until the test ends."""

    def register(op, function, derivative=None):
        monkeypatch.setitem(OPERATORS, ("", op), OPERATORS["", op])
        register_operator(op, derivative=derivative)(function)

    return register


@pytest.mark.parametrize("op", ["Relu", "Transpose", "Floor"])
def test_an_overridden_operator_loses_its_derivative(op, plugin):
    plugin(op, np.sin)
    assert OneStep(Call(op, [1.0])).pullback([0]) is None


def test_a_plugin_gives_the_cotangent_of_its_first_input(plugin):
    plugin("Elu", lambda x, *, alpha: np.sin(alpha * x), lambda g, x, *, alpha: g * alpha * np.cos(alpha * x))
    assert check(Call("Elu", normal(3), alpha=2.0))


def test_a_plugin_with_several_inputs_and_outputs(plugin):
    def derivative(cotangents, a, b):
        product, total = cotangents
        assert product.dtype == total.dtype == a.dtype == np.float64
        return product * b + total, product * a + total

    plugin("Mul", lambda a, b: (a * b, a + b), derivative)
    call = Call("Mul", normal(2, 3), normal(3), outputs=2)
    assert check(call)
    assert OneStep(call).pull(np.zeros((2, 3)), None, wanted=[1])[1].tolist() == [0, 0, 0]


@pytest.mark.parametrize("derivative", [lambda g, x: 1 / 0, lambda g, x: np.ones(5)])
def test_a_broken_plugin_is_named(derivative, plugin):
    plugin("Relu", np.sin, derivative)
    with pytest.raises(InputError, match="derivative of Relu failed"):
        OneStep(Call("Relu", [1.0, 2.0])).pull([1.0, 1.0])
