"""Small models with one known fault each. The culprit and the cause follow from how each was built."""

from functools import cache
from typing import NamedTuple

import numpy as np
import onnx

from bisect_prec import analyze
from tests.models import normal, parse, rms_norm

HALF = {"precision": "float16", "rtol": 0.01, "atol": 0.01}
BRAIN = HALF | {"precision": "bfloat16"}
SINGLE = {"precision": "float32", "rtol": 1e-4, "atol": 1e-4}


class Fault(NamedTuple):
    model: onnx.ModelProto
    feeds: dict
    options: dict
    culprit: str | None
    cause: str
    repro_nodes: int = 3


def unary(body, x, options, culprit, cause, repro_nodes=3, **weights):
    x = x if isinstance(x, np.ndarray) else np.float32(x)
    kind = "int64" if x.dtype.kind == "i" else "float"
    shape = ", ".join(map(str, x.shape))
    model = parse(f"g ({kind}[{shape}] x) => (float y) {{ {body} }}", **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return Fault(onnx.shape_inference.infer_shapes(model), {"x": x}, options, culprit, cause, repro_nodes)


def chain(op, count):
    names = ["x", *(f"t{i}" for i in range(count - 1)), "y"]
    return " ".join(f"{names[i + 1]} = {op}({names[i]}, w{i})" for i in range(count))


_FACTORS = {f"w{i}": np.float16(1 + 0.02 * value).item() for i, value in enumerate(normal(100))}
_DRIFT = HALF | {"rtol": 1.2e-3, "atol": 1.2e-3}
_ONE_TO_TWO = np.random.default_rng(0).uniform(1, 2, (4, 64)).astype(np.float32)
_LOGISTIC = " ".join(f"a{i} = Sub(one, t{i}) b{i} = Mul(t{i}, a{i}) t{i + 1} = Mul(b{i}, r)" for i in range(30))

FAULTS = {
    "square_overflows": Fault(*rms_norm(), HALF, "square", "overflow", 1),
    "mask_constant": unary(
        "off = Sub(one, x) mask = Mul(off, lowest) y = Softmax(mask)",
        [[1, 1, 0]], HALF, "mask", "overflow", 1, one=1, lowest=-3.4e38,
    ),
    "naive_softmax": unary(
        "e = Exp(x) total = ReduceSum(e) y = Div(e, total)", [1, 95, 3], SINGLE, "e", "overflow", 1
    ),
    "overflow_inside_a_kernel": unary(
        "length = ReduceL2(x) y = Div(x, length)", [3e20, 4e20], SINGLE, "length", "overflow", 1
    ),
    "guard_underflows": unary(
        "length = ReduceL2<axes = [1]>(x) guard = Max(length, tiny) y = Div(x, guard)",
        [[0, 0], [3, 4]], HALF, "guard", "underflow", tiny=1e-12,
    ),
    "log_of_softmax": unary("p = Softmax(x) y = Log(p)", [[0, -120, 1]], SINGLE, "p", "underflow"),
    "subnormal_gradient": unary(
        "small = Mul(x, down) y = Div(small, down)",
        _ONE_TO_TWO / 256, HALF | {"atol": 0}, "small", "underflow", down=2**-14
    ),
    "shared_scale": unary(
        "q = QuantizeLinear(x, step) y = DequantizeLinear(q, step)",
        [[640, 0.9]], {"rtol": 0.01, "atol": 0.01}, "q", "quantization", step=2.51,
    ),
    "sigmoid_tail": unary("p = Sigmoid(x) y = Log(p)", [-17, -15], SINGLE, "p", "kernel"),
    "sigmoid_flushes_what_float32_holds": unary("p = Sigmoid(x) y = Log(p)", [-25], SINGLE, "p", "kernel"),
    "argmax_tie": unary(
        "scores = Relu(x) best = ArgMax<keepdims = 0>(scores) y = Gather(table, best)",
        [8.001, 8.003], HALF, "scores", "discontinuity", table=[1, 2],
    ),
    "threshold_flips": unary(
        "above = Greater(x, limit) y = Where(above, limit, zero)",
        [1.0001], HALF, "above", "discontinuity", limit=1, zero=0
    ),
    "index_out_of_range": unary(
        "real = Cast<to = 1>(x) index = Cast<to = 7>(real) y = Gather(table, index)",
        np.array([7, 4095]), HALF, "real", "discontinuity", table=normal(4096),
    ),
    "shape_changes": unary(
        "scaled = Mul(x, one) count = Ceil(scaled) y = Range(zero, count, one)",
        np.array(3.0001, np.float32), HALF, "scaled", "discontinuity", one=1, zero=0,
    ),
    "one_pass_variance": unary(
        "square = Mul(x, x) second = ReduceMean(square) y = Sub(second, mean_squared)",
        [3001, 2999.1, 3000.7], SINGLE, "square", "cancellation", mean_squared=9001600,
    ),
    "odds_near_one": unary(
        "u = Div(x, three) rest = Sub(one, u) y = Div(u, rest)",
        [0.3, 1, 1.5, 2, 3 - 2**-16], SINGLE, "u", "cancellation", three=3, one=1,
    ),
    "timestamps": unary(
        "real = Cast<to = 1>(x) y = Sub(real, origin)",
        np.array([1700000030]), SINGLE, "real", "cancellation", origin=1.7e9
    ),
    "harmless_flip_beside_a_cancellation": unary(
        "up = Add(x, big) down = Sub(up, big) positive = Greater(down, zero) y = Where(positive, down, zero)",
        [1e-3, 0.3, 0.77], SINGLE | {"rtol": 2e-3, "atol": 2e-3}, "up", "cancellation", big=3e5, zero=0,
    ),
    "long_sum": unary(
        "y = ReduceSum(x, axes)",
        np.full((100_000, 2), 0.1, np.float32), SINGLE, "y", "absorption", 1, axes=np.array([0])
    ),
    "log_of_one_plus_tiny": unary(
        "near_one = Add(x, one) y = Log(near_one)", [1e-6, 3e-6], SINGLE | {"atol": 0}, "near_one", "absorption", one=1
    ),
    "counter_stalls": unary(
        chain("Add", 60), [2048], HALF, None, "absorption", 60, **{f"w{i}": 0.75 for i in range(60)}
    ),
    "rotary_positions": unary(
        "real = Cast<to = 1>(x) y = Cos(real)", np.arange(3990, 4006), BRAIN, "real", "representation"
    ),
    "steep_exponential": unary(
        "scaled = Mul(x, seven) y = Exp(scaled)",
        np.arange(128, 256, dtype="f4") / 32, BRAIN, "scaled", "amplification", seven=7
    ),
    "chaotic_map": unary(
        f"t0 = Mul(x, r) {_LOGISTIC} y = Identity(t30)",
        np.float32([3, 5, 7]) / 32, SINGLE, None, "amplification", 92, one=1, r=3.9,
    ),
    "slow_drift": unary(chain("Mul", 100), _ONE_TO_TWO, _DRIFT, None, "accumulation", 100, **_FACTORS),
    "drift_then_overflow": unary(
        chain("Mul", 100).replace("y =", "t99 =") + " grow = Mul(t99, huge) y = Div(grow, huge)",
        _ONE_TO_TWO, _DRIFT, "grow", "overflow", 1, huge=60000, **_FACTORS,
    ),
}  # fmt: skip


@cache
def report_on(name):
    """Several files ask something of each fault's plain report."""
    fault = FAULTS[name]
    return analyze(fault.model, fault.feeds, **fault.options)
