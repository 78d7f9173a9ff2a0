"""Calls whose results are known from the specification's formulas, in 60-digit arithmetic or by hand."""

import itertools

import mpmath
import numpy as np
import onnx

from .single_node import Call

mp = mpmath.MPContext()
mp.dps = 60
rng = np.random.default_rng(0)

FORMULAS: list[tuple[Call, np.ndarray]] = []

# A difference that float32 cannot hold next to 1.
TINY = 1e-11
NEAR_ONE = [1.0, 1 + TINY]
POINTS = np.array([-25, -9.3, -2.7, -0.6, -1e-9, 1e-13, 0.3, 1.1, 4.2, 30]) * (1 + TINY)


def expect(call, result):
    result = np.asarray(result)
    FORMULAS.append((call, result.astype(np.float64) if result.dtype == object else result))


def exact(values):
    return np.vectorize(mp.mpf, [object])(values)


def stored(value):
    return mp.mpf(float(np.float32(value)))


def each(function, *arrays):
    return np.vectorize(function, [object])(*map(exact, arrays))


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def gelu_tanh(x):
    with mp.workdps(600):  # 1 + tanh(u) is 1e-500 at the far end.
        return x / 2 * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3)))


UNARY = {
    "Abs": abs,
    "Asinh": mp.asinh,
    "Atan": mp.atan,
    "Celu": lambda x: max(0, x) + min(0, mp.exp(x) - 1),
    "Cos": mp.cos,
    "Cosh": mp.cosh,
    "Elu": lambda x: x if x > 0 else mp.exp(x) - 1,
    "Erf": mp.erf,
    "Exp": mp.exp,
    "Gelu": lambda x: x * mp.ncdf(x),
    "HardSigmoid": lambda x: max(0, min(1, stored(0.2) * x + 0.5)),
    "HardSwish": lambda x: x * max(0, min(1, x / 6 + 0.5)),
    "LeakyRelu": lambda x: x if x > 0 else stored(0.01) * x,
    "Mish": lambda x: x * mp.tanh(mp.log(1 + mp.exp(x))),
    "Neg": lambda x: -x,
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: max(x, 0),
    "Selu": lambda x: stored(1.05070102) * (x if x > 0 else stored(1.67326319) * (mp.exp(x) - 1)),
    "Shrink": lambda x: x if abs(x) > 0.5 else 0,
    "Sigmoid": sigmoid,
    "Sin": mp.sin,
    "Sinh": mp.sinh,
    "Softplus": lambda x: mp.log(1 + mp.exp(x)),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Swish": lambda x: x * sigmoid(x),
    "Tan": mp.tan,
    "Tanh": mp.tanh,
    "ThresholdedRelu": lambda x: x if x > 1 else 0,
}
for op, formula in UNARY.items():
    expect(Call(op, POINTS, opset=24), each(formula, POINTS))
for op, formula in {"Acos": mp.acos, "Asin": mp.asin, "Atanh": mp.atanh}.items():
    expect(Call(op, POINTS / 31), each(formula, POINTS / 31))
for op, formula in {"Acosh": mp.acosh, "Log": mp.log, "Sqrt": mp.sqrt}.items():
    expect(Call(op, 1 + abs(POINTS)), each(formula, 1 + abs(POINTS)))
expect(Call("Gelu", POINTS / 2, approximate="tanh"), each(gelu_tanh, POINTS / 2))
expect(Call("Softplus", [800.0]), [800.0])

OTHERS = rng.uniform(0.5, 2, len(POINTS))
BINARY = {
    "Add": lambda a, b: a + b,
    "Div": lambda a, b: a / b,
    "Max": max,
    "Mean": lambda a, b: (a + b) / 2,
    "Min": min,
    "Mod": lambda a, b: a - b * mp.floor(a / b),
    "Mul": lambda a, b: a * b,
    "PRelu": lambda a, b: a if a > 0 else a * b,
    "Sub": lambda a, b: a - b,
    "Sum": lambda a, b: a + b,
    "SwiGLU": lambda a, b: a * sigmoid(a) * b,
}
for op, formula in BINARY.items():
    expect(Call(op, POINTS, OTHERS, opset=28), each(formula, POINTS, OTHERS))
for exponent in (2.0, 3.0, 0.5, POINTS):
    expect(Call("Pow", OTHERS, exponent), each(mp.power, OTHERS, exponent))

REDUCTIONS = {
    "ReduceL1": lambda v: mp.norm(v, 1),
    "ReduceL2": mp.norm,
    "ReduceLogSum": lambda v: mp.log(sum(v)),
    "ReduceLogSumExp": lambda v: mp.log(sum(map(mp.exp, v))),
    "ReduceMax": max,
    "ReduceMean": lambda v: sum(v) / len(v),
    "ReduceMin": min,
    "ReduceProd": mp.fprod,
    "ReduceSum": sum,
    "ReduceSumSquare": lambda v: mp.fdot(v, v),
}
for op, formula in REDUCTIONS.items():
    expect(Call(op, OTHERS), [formula(list(exact(OTHERS)))])
expect(Call("CumSum", OTHERS, 0), np.cumsum(exact(OTHERS)))
expect(Call("CumProd", OTHERS, 0, opset=26), np.cumprod(exact(OTHERS)))

# The largest logit leads by 26, so its log-probability is -6e-12 and any cancellation shows.
probabilities = each(mp.exp, POINTS) / each(mp.exp, POINTS).sum()
for opset in (11, 13):
    expect(Call("Softmax", [POINTS], opset=opset), [probabilities])
    expect(Call("LogSoftmax", [POINTS], opset=opset), [each(mp.log, probabilities)])
    expect(Call("Hardmax", [NEAR_ONE], opset=opset), [[0.0, 1.0]])
expect(Call("SoftmaxCrossEntropyLoss", [POINTS], [9]), -mp.log(probabilities[9]))

# With a mean of 100, a variance taken as E[x^2] - E[x]^2 would miss the tolerance.
row, scale, bias = np.arange(10) ** 2 / 81 + 100 + TINY, OTHERS, POINTS + 50
centred = exact(row) - exact(row).sum() / 10
variance = (centred * centred).sum() / 10
standard = centred / mp.sqrt(variance + stored(1e-5))
expect(Call("LayerNormalization", row, scale, bias), standard * scale + bias)
expect(Call("InstanceNormalization", [[row]], scale[:1], bias[:1]), [[standard * scale[0] + bias[0]]])
expect(Call("GroupNormalization", [row], scale, bias, num_groups=1), [standard * scale + bias])
expect(Call("MeanVarianceNormalization", row, axes=[0]), centred / (mp.sqrt(variance) + stored(1e-9)))
expect(Call("LpNormalization", row), exact(row) / mp.norm(list(row)))
root_mean_square = mp.sqrt(mp.fdot(scale, scale) / 10 + stored(1e-5))
expect(Call("RMSNormalization", scale, row, opset=23), exact(scale) / root_mean_square * row)
expect(
    Call("BatchNormalization", [row], scale, bias, POINTS, OTHERS),
    [(exact(row) - POINTS) / each(lambda v: mp.sqrt(v + stored(1e-5)), OTHERS) * scale + bias],
)
expect(
    Call("LRN", row.reshape(1, 10, 1), size=4),
    [[[row[c] / (1 + stored(1e-4) / 4 * (exact(row)[max(c - 1, 0) : c + 3] ** 2).sum()) ** 0.75] for c in range(10)]],
)

a, b, c = rng.uniform(0.5, 2, (3, 4, 4))
expect(Call("MatMul", [a, c], b), [exact(a).dot(b), exact(c).dot(b)])
expect(Call("Einsum", a, b, equation="ij,jk->ik"), exact(a).dot(b))
expect(Call("Gemm", a, b, c, alpha=0.3, transA=1), exact(a.T).dot(b) * stored(0.3) + c)
expect(Call("Det", a), mp.det(mp.matrix(a.tolist())))

maps, filters = rng.uniform(0.5, 2, (1, 4, 9)), rng.uniform(0.5, 2, (4, 2, 3))
convolved, spread = exact(np.zeros((1, 4, 3))), exact(np.zeros((1, 4, 21)))
for m, k, tap in itertools.product(range(4), range(2), range(3)):
    partner = m // 2 * 2 + k
    convolved[0, m] += exact(maps[0, partner, 2 * tap : 2 * tap + 5 : 2]) * filters[m, k, tap]
    spread[0, partner, 2 * tap : 2 * tap + 17 : 2] += exact(maps[0, m]) * filters[m, k, tap]
expect(Call("Conv", maps, filters, group=2, strides=[2], dilations=[2]), convolved)
expect(Call("ConvTranspose", maps, filters, group=2, strides=[2], dilations=[2]), spread)
thirds = exact(maps).reshape(1, 4, 3, 3)
expect(Call("AveragePool", maps, kernel_shape=[3], strides=[3]), thirds.sum(3) / 3)
expect(Call("LpPool", maps, kernel_shape=[3], strides=[3], p=3), each(mp.cbrt, (thirds**3).sum(3)))
expect(
    Call("MaxPool", [[np.arange(5.0)]], kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER"),
    [[[2.0, 3, 4, 3, 4]]],
)

# Linear interpolation reproduces a line, and the cubic one with a = -1/2 a parabola.
places = exact(np.arange(22)) * 7 / 21
line = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
expect(Call("Resize", np.arange(8.0), None, None, [22], **line), places)
crop = {"mode": "cubic", "cubic_coeff_a": -0.5, "coordinate_transformation_mode": "tf_crop_and_resize"}
expect(Call("Resize", np.arange(9.0) ** 2, [0.25, 0.75], None, [22], **crop), (2 + places * 4 / 7) ** 2)
expect(Call("Resize", [1, -np.inf, 3], None, None, [5], **line), [1, -np.inf, -np.inf, -np.inf, 3])
expect(Call("Upsample", [0.0, 1.0], [3.0], opset=9, mode="linear"), [0, 1 / 3, 2 / 3, 1, 1, 1])
expect(Call("GridSample", [[np.arange(8.0)]], [OTHERS[:, None] / 3]), [[(exact(OTHERS / 3) * 8 + 7) / 2]])


def spectrum(signal, sign=-1):
    n = len(signal)
    bins = [sum(x * mp.expjpi(mp.mpf(sign * 2 * k * i) / n) for i, x in enumerate(signal)) for k in range(n)]
    return np.array([[z.real, z.imag] for z in bins], object)


signal = OTHERS[:7]
expect(Call("DFT", [signal[:, None]]), [spectrum(signal)])
expect(Call("DFT", [signal[:, None]], inverse=1), [spectrum(signal, sign=1) / 7])
expect(Call("STFT", [OTHERS[:, None]], 3, signal), [[spectrum(OTHERS[t : t + 7] * signal)[:4] for t in (0, 3)]])
WINDOWS = {
    "HannWindow": lambda t: (1 - mp.cos(t)) / 2,
    "HammingWindow": lambda t: (25 - 21 * mp.cos(t)) / 46,
    "BlackmanWindow": lambda t: (42 - 50 * mp.cos(t) + 8 * mp.cos(2 * t)) / 100,
}
for op, formula in WINDOWS.items():
    expect(Call(op, 401), each(formula, exact(np.arange(401)) * 2 * mp.pi / 401))
expect(
    Call("HammingWindow", 5, opset=29, alpha=0.75, beta=0.25),
    0.75 - each(mp.cospi, exact(np.arange(5)) * 2 / 5) / 4,
)
# The three edges are at 0, 700 and 2100 Hz, which are bins 0, 1 and 4.
expect(Call("MelWeightMatrix", 1, 15, 8000, 0.0, 4900.0), np.array([[0, 3, 2, 1, 0, 0, 0, 0]]).T / 3)
expect(Call("Range", 0.1, 1000.0, 0.7), 0.1 + exact(np.arange(1429)) * 0.7)
tfidf = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "ngram_counts": [0]}
expect(
    Call("TfIdfVectorizer", [4] * 7, mode="TFIDF", pool_int64s=[4], ngram_indexes=[0], weights=[0.1], **tfidf),
    [7 * stored(0.1)],
)
expect(Call("ConstantOfShape", [2], value=onnx.numpy_helper.from_array(np.array([1 + TINY]))), [1 + TINY] * 2)

# Decisions that float32 would get wrong.
expect(Call("ArgMax", NEAR_ONE), [1])
expect(Call("ArgMin", NEAR_ONE[::-1]), [1])
expect(Call("Cast", [1 - TINY], to=onnx.TensorProto.INT64), [0])
expect(Call("Ceil", NEAR_ONE), [1.0, 2.0])
expect(Call("Floor", [1 - TINY]), [0.0])
expect(Call("Round", [0.5, 0.5 + TINY]), [0.0, 1.0])
expect(Call("Sign", [1e-60]), [1.0])
expect(Call("IsInf", [1e60, np.inf]), [False, True])
expect(Call("NonZero", [0.0, 1e-60]), [[1]])
expect(Call("Unique", NEAR_ONE), NEAR_ONE)
expect(Call("Equal", NEAR_ONE, 1.0), [True, False])
expect(Call("Greater", NEAR_ONE, 1.0), [False, True])
expect(Call("GreaterOrEqual", 1.0, NEAR_ONE), [True, False])
expect(Call("Less", 1.0, NEAR_ONE), [False, True])
expect(Call("LessOrEqual", NEAR_ONE, 1.0), [True, False])
expect(Call("NonMaxSuppression", [[[0.0, 0, 1, 1]] * 2], [[NEAR_ONE]], [2], [0.5]), [[0, 0, 1]])
code, zero = np.uint8([[[1]]]), np.uint8(0)
expect(Call("QuantizeLinear", [0.5, 0.5 + TINY], 1.0), np.uint8([0, 1]))
for op in ("QLinearMatMul", "QLinearConv"):
    expect(Call(op, code, 0.5 + TINY, zero, code, 1.0, zero, 1.0, zero), code)
