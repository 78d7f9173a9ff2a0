"""Activation functions. Their parameters are in the order in which fused operators list them."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..ops import activations as forward
from ..ops.activations import sigmoid
from ..ops.error_function import erf
from ..registry import Array
from .elementwise import SLOPES, slope
from .rules import Backward, Linear, Point, derivative, finite

Axes = int | tuple[int, ...]

# Only fused and recurrent operators have these.
SLOPES["Affine"] = lambda x, alpha, beta: alpha
SLOPES["Clip"] = lambda x, low, high: (low <= x) & (x <= high)
SLOPES["ParametricSoftplus"] = lambda x, alpha, beta: alpha * beta * sigmoid(beta * x)
SLOPES["ScaledTanh"] = lambda x, alpha, beta: alpha * beta * SLOPES["Tanh"](beta * x)


@slope("Relu")
def relu(x: Array) -> Array:
    return x > 0


@slope("LeakyRelu")
def leaky_relu(x: Array, alpha: float) -> Array:
    return np.where(x < 0, x.dtype.type(alpha), x.dtype.type(1))


@derivative("PRelu", slots=(0, 1))
def prelu(at: Point, x: Array, slope: Array) -> Backward:
    return at.slopes(lambda: np.where(x < 0, slope, 1), lambda: np.minimum(x, 0))


@slope("ThresholdedRelu")
def thresholded_relu(x: Array, alpha: float) -> Array:
    return x > alpha


@slope("Elu")
def elu(x: Array, alpha: float) -> Array:
    return np.where(x < 0, alpha * np.exp(x), 1)


@slope("Selu")
def selu(x: Array, alpha: float, gamma: float) -> Array:
    return gamma * elu(x, alpha)


@slope("Celu")
def celu(x: Array, alpha: float) -> Array:
    return elu(x / alpha, 1)


@slope("Shrink")
def shrink(x: Array, bias: float, lambd: float) -> Array:
    return np.abs(x) > lambd


@slope("Sigmoid")
def logistic(x: Array) -> Array:
    # s (1 - s) cancels for x >> 0.
    return 0.25 / np.cosh(x / 2) ** 2


@slope("HardSigmoid")
def hard_sigmoid(x: Array, alpha: float, beta: float) -> Array:
    return (np.abs(alpha * x + (beta - 0.5)) < 0.5) * x.dtype.type(alpha)


@slope("HardSwish")
def hard_swish(x: Array, *ignored: float) -> Array:
    return np.where(np.abs(x) < 3, x / 3 + 0.5, x > 0)


@slope("Swish")
def swish(x: Array, alpha: float) -> Array:
    u = alpha * x
    return sigmoid(u) + finite(u * logistic(u))


@derivative("SwiGLU", slots=(0, 1))
def swiglu(at: Point, gate: Array, value: Array, *, alpha: float) -> Backward:
    return at.slopes(lambda: swish(gate, alpha) * value, lambda: forward.swish(gate, alpha=alpha))


slope("Softplus")(sigmoid)


@slope("Softsign")
def softsign(x: Array) -> Array:
    return 1 / (1 + np.abs(x)) ** 2


@slope("Mish")
def mish(x: Array) -> Array:
    u = forward.softplus(x)
    return np.tanh(u) + x * sigmoid(x) / np.cosh(u) ** 2


@slope("Gelu")
def gelu(x: Array, approximate: str) -> Array:
    # (x P)' = P + x P', where P is the normal distribution, or sigmoid(c (x + 0.044715 x^3)).
    if approximate == "tanh":
        linear = 2 * math.sqrt(2 / math.pi) * x
        cubic = 0.044715 * linear * x * x
        return sigmoid(linear + cubic) + finite((linear + 3 * cubic) * logistic(linear + cubic))
    u = x * math.sqrt(0.5)
    return 0.5 + 0.5 * erf(u).astype(x.dtype, copy=False) + u * np.exp(-u * u) / math.sqrt(math.pi)


def probabilities(x: Array, axes: Axes) -> Array:
    """The softmax, with zeros for a row that is all -inf. A run's own output may be too coarse to sum to 1."""
    return finite(forward.softmax(x, axis=axes))  # type: ignore[arg-type]


def through_softmax(g: Array, p: Array, axes: Axes = -1) -> Array:
    # p (g - <g, p>)
    if axes in (-1, p.ndim - 1, (p.ndim - 1,)):
        result = g - np.vecdot(g, p)[..., None]
    else:
        result = g - (g * p).sum(axes, keepdims=True)
    result *= p
    return result


@derivative("Softmax", since=13)
def softmax(at: Point, x: Array, *, axis: Axes) -> Linear:
    p = probabilities(x, axis)
    return lambda g: through_softmax(g, p, axis)


@derivative("LogSoftmax", since=13)
def log_softmax(at: Point, x: Array, *, axis: Axes) -> Linear:
    p = probabilities(x, axis)
    return lambda g: g - p * g.sum(axis, keepdims=True)


def axes_from(axis: int, x: Array) -> tuple[int, ...]:
    return tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))


# Before opset 13, `axis` and all the axes after it count as one.
derivative("Softmax")(lambda at, x, axis: softmax(at, x, axis=axes_from(axis, x)))
derivative("LogSoftmax")(lambda at, x, axis: log_softmax(at, x, axis=axes_from(axis, x)))
