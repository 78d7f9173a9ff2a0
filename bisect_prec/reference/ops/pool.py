"""Pooling over sliding windows, and over whole feature maps."""

import math
from functools import reduce

import numpy as np

from bisect_prec.reference.ops.common import along, ints, is_float, reduced_terms
from bisect_prec.reference.ops.window import Axis, plan_axes, taps, windows
from bisect_prec.reference.registry import Array, operator


def _pool(combine: np.ufunc, x: Array, axes: list[Axis], fill: float) -> Array:
    if math.prod(axis.kernel for axis in axes) > math.prod(axis.count for axis in axes):
        return combine.reduce(windows(x, axes, fill), tuple(range(-len(axes), 0)))
    # numpy reduces short axes slowly, so a small kernel goes one tap at a time.
    views = taps(x, axes, fill)
    result = next(views).copy()
    for view in views:
        combine(result, view, out=result)
    return result


@operator("MaxPool", traits=["picks"])
def max_pool(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    storage_order: int = 0,
    strides: list[int] | None = None,
    outputs: int = 1,
) -> Array | tuple[Array, Array]:
    axes = plan_axes(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    lowest = -np.inf if is_float(x) else np.iinfo(x.dtype).min
    y = _pool(np.maximum, x, axes, lowest)
    if outputs == 1:
        return y
    within_map = np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:], order="F" if storage_order else "C")
    map_starts = np.arange(math.prod(x.shape[:2])).reshape(x.shape[:2] + (1,) * len(axes)) * within_map.size
    found = np.full(y.shape, -1, np.int64)
    for values, places in zip(taps(x, axes, lowest), taps(within_map, axes, -1), strict=True):
        # Padding has the place -1, so it never ends the search for the first maximum.
        found = np.where((found < 0) & ((values == y) | np.isnan(values)), places, found)
    return y, found + map_starts


def _window_terms(*_: Array, kernel_shape: list[int], **__: object) -> int:
    return int(np.prod(kernel_shape))


@operator("AveragePool", traits=["picks"], terms=_window_terms)
def average_pool(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Array:
    axes = plan_axes(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    counts = []
    for i, axis in enumerate(axes):
        # What ceil_mode adds beyond the declared padding is never counted.
        low, high = (-axis.before, axis.size + axis.after) if count_include_pad else (0, axis.size)
        counts.append(along(((axis.positions >= low) & (axis.positions < high)).sum(1), 2 + i, x.ndim))
    return _pool(np.add, x, axes, 0) / np.maximum(reduce(np.multiply, counts), 1)


@operator("LpPool")
def lp_pool(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: list[int] | None = None,
    p: int = 2,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Array:
    axes = plan_axes(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return _pool(np.add, np.abs(x) ** p, axes, 0) ** (1 / p)


@operator("GlobalAveragePool", traits=["picks"], terms=reduced_terms)
def global_average_pool(x: Array) -> Array:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool", traits=["picks"])
def global_max_pool(x: Array) -> Array:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Array, *, p: int = 2) -> Array:
    return (np.abs(x) ** p).sum(tuple(range(2, x.ndim)), keepdims=True) ** (1 / p)


@operator("MaxUnpool")
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: list[int],
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Array:
    if output_shape is None:
        padding = np.reshape(pads, (2, -1)).sum(0) if pads else 0
        sizes = (np.array(x.shape[2:]) - 1) * (strides or 1) + kernel_shape - padding
        output_shape = np.concatenate([x.shape[:2], sizes])
    if (indices < 0).any():
        raise IndexError("an index is negative")
    y = np.zeros(ints(output_shape))
    y.reshape(-1)[indices] = x
    return y
