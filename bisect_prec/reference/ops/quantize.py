"""Quantisation, and the standard operators on quantised tensors.

A quantised value is in units of its grid: real = (value - zero_point) * scale. It arrives in its stored
type, or as float64 if its producer was told to skip the rounding. Products of 8-bit integers are summed
in float64, which is exact up to 2^53 and runs on BLAS.
"""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike
from onnx.helper import tensor_dtype_to_np_dtype

from bisect_prec.base.numerics.grid import Unrounded, centred
from bisect_prec.reference.ops.conv import conv
from bisect_prec.reference.ops.linalg import matmul
from bisect_prec.reference.registry import Array, operator


def from_grid(quantised: Array, scale: Array, zero_point: Array | None) -> Array:
    return centred(quantised, zero_point) * np.asarray(scale, np.float64)


def to_grid(real: Array, scale: Array, zero_point: Array, rounding: bool, saturate: bool = True) -> Array:
    """Quantise to the type of the zero point or, without rounding, only change the units."""
    steps = np.asarray(real, np.float64) / np.asarray(scale, np.float64)
    offset, dtype = np.asarray(zero_point, np.float64), zero_point.dtype
    if "int" not in dtype.name:
        if not rounding:
            return Unrounded.of(steps, offset)
        largest = float(ml_dtypes.finfo(dtype).max) if saturate else np.inf
        return np.clip(steps + offset, -largest, largest).astype(dtype)
    limits = ml_dtypes.iinfo(dtype)
    lowest, highest = int(limits.min), int(limits.max)
    if rounding:
        # fmax sends NaN to the lowest value, as onnxruntime does.
        return np.minimum(np.fmax(np.rint(steps) + offset, lowest), highest).astype(dtype)
    # A grid that begins at real zero may stand for a Relu that the quantiser removed, so that end is kept.
    return Unrounded.of(np.maximum(steps, np.where(offset == lowest, 0.0, -np.inf)), offset)


def along_axis(parameter: Array, shape: tuple[int, ...], axis: int, block_size: int = 0) -> Array:
    """A scale or zero point, given per tensor, per axis or per block, shaped to broadcast to `shape`."""
    if parameter.size == 1:
        return parameter.reshape(())
    if block_size:
        return np.take(parameter, np.arange(shape[axis]) // block_size, axis=axis)
    aligned = [1] * len(shape)
    aligned[axis] = shape[axis]
    return parameter.reshape(aligned)


def per_row(parameter: Array) -> Array:
    """A vector given for the left side of a matrix product has one entry per row."""
    return parameter[:, None] if parameter.ndim == 1 and parameter.size > 1 else parameter


def _zero_if_absent(zero_point: Array | None, dtype: DTypeLike) -> Array:
    return np.zeros((), dtype) if zero_point is None else zero_point


@operator("QuantizeLinear", widen=False)
def quantize_linear(
    x: Array,
    y_scale: Array,
    y_zero_point: Array | None = None,
    *,
    rounding: bool = True,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,  # The type of the division, which is float64 here like everything else.
    saturate: int = 1,
) -> Array:
    dtype = tensor_dtype_to_np_dtype(output_dtype) if output_dtype else np.uint8
    scale = along_axis(y_scale, x.shape, axis, block_size)
    zero_point = along_axis(_zero_if_absent(y_zero_point, dtype), x.shape, axis, block_size)
    return to_grid(x, scale, zero_point, rounding, bool(saturate))


@operator("DequantizeLinear")
def dequantize_linear(
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,  # Always a float type, so only a rounding.
) -> Array:
    zero_point = None if x_zero_point is None else along_axis(x_zero_point, x.shape, axis, block_size)
    return from_grid(x, along_axis(x_scale, x.shape, axis, block_size), zero_point)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Array, *, rounding: bool = True) -> tuple[Array, Array, Array]:
    lowest, highest = x.min(initial=0.0), x.max(initial=0.0)
    scale = np.array(1.0 if lowest == highest else (highest - lowest) / 255)
    zero_point = np.asarray(to_grid(-lowest, scale, np.zeros((), np.uint8), rounding=True))
    y = to_grid(x, scale, zero_point, rounding=True) if rounding else Unrounded.of(x / scale, zero_point)
    return y, scale, zero_point


def _as_accumulator(sums: Array, *factors: Array) -> Array:
    if any(factor.dtype.kind == "f" for factor in factors):
        return sums
    # Through int64, so that an overflow wraps as it does in a kernel.
    return sums.astype(np.int64).astype(np.int32)


@operator("MatMulInteger")
def matmul_integer(a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None) -> Array:
    left = centred(a, None if a_zero_point is None else per_row(a_zero_point))
    return _as_accumulator(matmul(left, centred(b, b_zero_point)), a, b)


@operator("QLinearMatMul", widen=False)
def qlinear_matmul(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    *,
    rounding: bool = True,
) -> Array:
    real = matmul(from_grid(a, per_row(a_scale), per_row(a_zero_point)), from_grid(b, b_scale, b_zero_point))
    return to_grid(real, per_row(y_scale), per_row(y_zero_point), rounding)


def _convolve_centred(
    x: Array, w: Array, x_zero_point: Array | None, w_zero_point: Array | None, **geometry: Any
) -> Array:
    # Centring comes first, so that the padding is the real zero.
    filters = centred(w, None if w_zero_point is None else along_axis(w_zero_point, w.shape, 0))
    return conv(centred(x, x_zero_point), filters, **geometry)


@operator("ConvInteger")
def conv_integer(
    x: Array, w: Array, x_zero_point: Array | None = None, w_zero_point: Array | None = None, **geometry: Any
) -> Array:
    return _as_accumulator(_convolve_centred(x, w, x_zero_point, w_zero_point, **geometry), x, w)


@operator("QLinearConv")
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    w: Array,
    w_scale: Array,
    w_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    bias: Array | None = None,
    *,
    rounding: bool = True,
    **geometry: Any,
) -> Array:
    sums = _convolve_centred(x, w, x_zero_point, w_zero_point, **geometry)
    if bias is not None:
        sums = sums + along_axis(bias, sums.shape, 1)
    return to_grid(sums * (x_scale * along_axis(w_scale, sums.shape, 1)), y_scale, y_zero_point, rounding)
