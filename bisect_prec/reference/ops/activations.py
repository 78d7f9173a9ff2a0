"""Activation functions, in forms that keep their relative accuracy in the tails."""

import math
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from bisect_prec.base.numerics.parallel import by_parts
from bisect_prec.reference.ops.common import stored
from bisect_prec.reference.ops.error_function import erfc
from bisect_prec.reference.registry import Array, operator

LEAKY_RELU_ALPHA = stored(0.01)
HARD_SIGMOID_ALPHA = stored(0.2)
SELU_ALPHA = stored(1.6732632423543772)
SELU_GAMMA = stored(1.0507009873554805)


@operator("Relu", traits=["picks"])
def relu(x: Array) -> Array:
    return np.maximum(x, 0)


@operator("LeakyRelu", traits=["picks"])
def leaky_relu(x: Array, *, alpha: float = LEAKY_RELU_ALPHA) -> Array:
    if 0 < alpha <= 1:
        # Several times faster than a choice that the processor cannot predict.
        return np.maximum(x, alpha * x)
    return np.where(x < 0, alpha * x, x)


@operator("PRelu", traits=["picks"])
def prelu(x: Array, slope: Array) -> Array:
    return np.where(x < 0, slope * x, x)


@operator("ThresholdedRelu", traits=["jumps"])
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x > alpha, x, 0.0)


@operator("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x), x)


@operator("Selu")
def selu(x: Array, *, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Array:
    return gamma * elu(x, alpha=alpha)


@operator("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return np.where(x < 0, alpha * np.expm1(x / alpha), x)


@operator("Shrink", traits=["jumps"])
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)).astype(x.dtype)


@operator("Sigmoid", traits=["probabilities"])
def sigmoid(x: Array) -> Array:
    # Nothing cancels here, and exp overflows only where the result is below float64's normal range.
    return 1 / (1 + np.exp(-x))


@operator("HardSigmoid", traits=["probabilities"])
def hard_sigmoid(x: Array, *, alpha: float = HARD_SIGMOID_ALPHA, beta: float = 0.5) -> Array:
    return np.clip(alpha * x + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Array) -> Array:
    return x * np.clip((x + 3) / 6, 0, 1)


@operator("Swish")
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * sigmoid(alpha * x)


@operator("SwiGLU")
def swiglu(gate: Array, value: Array, *, alpha: float = 1.0) -> Array:
    return swish(gate, alpha=alpha) * value


@operator("Softplus")
def softplus(x: Array) -> Array:
    return np.logaddexp(x, 0)


@operator("Softsign")
def softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


@operator("Mish")
def mish(x: Array) -> Array:
    return x * np.tanh(softplus(x))


@operator("Gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    # 1 + erf(u) = erfc(-u) and 1 + tanh(u) = 2 sigmoid(2u). The right sides do not cancel for u << 0.
    if approximate == "tanh":
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    if approximate != "none":
        raise ValueError(f"unknown approximation {approximate!r}")
    return 0.5 * x * erfc(x * -math.sqrt(0.5))


@operator("Softmax", since=13)
def softmax(x: Array, *, axis: int = -1) -> Array:
    def of_part(part: Array) -> Array:
        weights = part - part.max(axis, keepdims=True, initial=-np.inf)
        np.exp(weights, out=weights)
        weights /= weights.sum(axis, keepdims=True)
        return weights

    return by_parts(of_part, x, whole=x.ndim - min(normalize_axis_tuple(axis, x.ndim), default=0))


@operator("LogSoftmax", since=13)
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    # The largest term of the sum is exactly 1. Leaving it to log1p keeps the digits of a tiny remainder.
    largest = shifted == 0
    others = np.where(largest, 0, np.exp(shifted)).sum(axis, keepdims=True)
    return shifted - np.log1p(others + (largest.sum(axis, keepdims=True) - 1))


@operator("Hardmax", since=13, traits=["steps"])
def hardmax(x: Array, *, axis: int = -1) -> Array:
    result = np.zeros(x.shape)
    if x.size:
        np.put_along_axis(result, x.argmax(axis, keepdims=True), 1, axis)
    return result


def _over_trailing_axes(function: Callable[..., Array]) -> Callable[..., Array]:
    """Before opset 13, `axis` and all the axes after it count as one."""

    def flattened(x: Array, *, axis: int = 1) -> Array:
        axis = normalize_axis_index(axis, x.ndim)
        rows = x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))
        return function(rows).reshape(x.shape)

    return flattened


operator("Softmax")(_over_trailing_axes(softmax))
operator("LogSoftmax")(_over_trailing_axes(log_softmax))
operator("Hardmax", traits=["steps"])(_over_trailing_axes(hardmax))
