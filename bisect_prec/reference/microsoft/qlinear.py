"""Operators on 8-bit tensors. Each is its float operator between a dequantise and a quantise."""

from typing import Any

import numpy as np

from bisect_prec.errors import Unsupported
from bisect_prec.reference.ops.activations import LEAKY_RELU_ALPHA, leaky_relu, sigmoid, softmax
from bisect_prec.reference.ops.linalg import matmul
from bisect_prec.reference.ops.pool import average_pool
from bisect_prec.reference.ops.quantize import (
    centred,
    dequantize_linear,
    from_grid,
    per_row,
    qlinear_conv,
    quantize_linear,
    to_grid,
)
from bisect_prec.reference.registry import MICROSOFT, Array, operator

operator("QuantizeLinear", domain=MICROSOFT, widen=False)(quantize_linear)
operator("DequantizeLinear", domain=MICROSOFT)(dequantize_linear)


def _output_zero_point(given: Array | None, *same_type: Array | None) -> Array:
    """The zero point, or a zero whose type is read from inputs that must share it."""
    if given is not None:
        return given
    for tensor in same_type:
        if tensor is not None and tensor.dtype.kind in "iu":
            return np.zeros((), tensor.dtype)
    raise Unsupported("unrounded inputs without any zero point, which leaves the output's type unknown")


def _register_binary(name: str, function: np.ufunc) -> None:
    @operator(name, domain=MICROSOFT)
    def binary(
        a: Array,
        a_scale: Array,
        a_zero_point: Array | None,
        b: Array,
        b_scale: Array,
        b_zero_point: Array | None,
        c_scale: Array,
        c_zero_point: Array | None = None,
        *,
        rounding: bool = True,
    ) -> Array:
        real = function(from_grid(a, a_scale, a_zero_point), from_grid(b, b_scale, b_zero_point))
        zero_point = _output_zero_point(c_zero_point, a, b, a_zero_point, b_zero_point)
        return to_grid(real, c_scale, zero_point, rounding)


_register_binary("QLinearAdd", np.add)
_register_binary("QLinearMul", np.multiply)


@operator("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None,
    y_scale: Array,
    y_zero_point: Array | None = None,
    *,
    rounding: bool = True,
) -> Array:
    real = sigmoid(from_grid(x, x_scale, x_zero_point))
    return to_grid(real, y_scale, _output_zero_point(y_zero_point, x, x_zero_point), rounding)


@operator("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None,
    y_scale: Array,
    y_zero_point: Array | None = None,
    *,
    rounding: bool = True,
    alpha: float = LEAKY_RELU_ALPHA,
) -> Array:
    real = leaky_relu(from_grid(x, x_scale, x_zero_point), alpha=alpha)
    return to_grid(real, y_scale, _output_zero_point(y_zero_point, x, x_zero_point), rounding)


@operator("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None,
    y_scale: Array,
    y_zero_point: Array,
    *,
    rounding: bool = True,
    axis: int = -1,
    **attributes: int,
) -> Array:
    # The attribute is the opset of the Softmax that was replaced. As a named keyword, `opset` would ask
    # for the version of this domain.
    real = from_grid(x, x_scale, x_zero_point)
    if attributes["opset"] < 13:
        real, axis = real.reshape(*x.shape[:axis], -1), -1
    return to_grid(softmax(real, axis=axis).reshape(x.shape), y_scale, y_zero_point, rounding)


@operator("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(y_scale: Array, y_zero_point: Array, *triples: Array, rounding: bool = True, axis: int) -> Array:
    parts = [from_grid(*triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return to_grid(np.concatenate(parts, axis), y_scale, y_zero_point, rounding)


@operator("QLinearWhere", domain=MICROSOFT)
def qlinear_where(
    condition: Array,
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    y: Array,
    y_scale: Array,
    y_zero_point: Array,
    z_scale: Array,
    z_zero_point: Array,
    *,
    rounding: bool = True,
) -> Array:
    real = np.where(condition, from_grid(x, x_scale, x_zero_point), from_grid(y, y_scale, y_zero_point))
    return to_grid(real, z_scale, z_zero_point, rounding)


@operator("QLinearAveragePool", domain=MICROSOFT)
def qlinear_average_pool(
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None,
    y_scale: Array,
    y_zero_point: Array | None = None,
    *,
    rounding: bool = True,
    channels_last: int = 0,
    **geometry: Any,
) -> Array:
    channels = -1 if channels_last else 1
    real = average_pool(np.moveaxis(from_grid(x, x_scale, x_zero_point), channels, 1), **geometry)
    zero_point = _output_zero_point(y_zero_point, x, x_zero_point)
    return to_grid(np.moveaxis(real, 1, channels), y_scale, zero_point, rounding)


@operator("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    *,
    rounding: bool = True,
    channels_last: int = 0,
) -> Array:
    spatial = tuple(range(1, x.ndim - 1) if channels_last else range(2, x.ndim))
    real = from_grid(x, x_scale, x_zero_point).mean(axis=spatial, keepdims=True)
    return to_grid(real, y_scale, y_zero_point, rounding)


@operator("QLinearConv", domain=MICROSOFT)
def qlinear_conv_any_layout(
    x: Array, *inputs: Array, rounding: bool = True, channels_last: int = 0, **geometry: Any
) -> Array:
    channels = -1 if channels_last else 1
    y = qlinear_conv(np.moveaxis(x, channels, 1), *inputs, rounding=rounding, **geometry)
    return np.moveaxis(y, 1, channels)


@operator("QGemm", domain=MICROSOFT)
def qgemm(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero_point: Array | None = None,
    *,
    rounding: bool = True,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    sums = centred(a.T if transA else a, a_zero_point) @ centred(b.T if transB else b, b_zero_point)
    # The bias is on the grid of the sums, so alpha scales it too.
    real = (sums if c is None else sums + c) * (alpha * a_scale * b_scale)
    if y_scale is None:
        return real
    return to_grid(real, y_scale, _output_zero_point(y_zero_point, a, a_zero_point), rounding)


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero_point: Array | None = None,
    b_zero_point: Array | None = None,
    bias: Array | None = None,
) -> Array:
    left = centred(a, None if a_zero_point is None else per_row(a_zero_point))
    # The fusion that makes this node may hand over the two scales in either order, so each multiplies
    # the product, as it did before the fusion.
    real = matmul(left, centred(b, b_zero_point)) * (a_scale * b_scale)
    return real if bias is None else real + bias


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero_point: Array | None = None, bias: Array | None = None
) -> Array:
    """The kernel quantises `a` on the way in. That is rounding, so it is skipped."""
    real = matmul(a, centred(b, b_zero_point)) * b_scale
    return real if bias is None else real + bias
