"""Convolutions. By its input, each of Conv and ConvTranspose has the other as its derivative."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ops import conv as forward
from ..ops.common import at as index
from ..ops.common import ints
from ..ops.window import Axis, plan_axes, taps
from ..registry import Array
from .rules import Backward, BySlot, Linear, Point, derivative


def _convolving(w: Array, group: int, axes: list[Axis]) -> Linear:
    """The convolution with these filters and axes."""
    pads = [axis.before for axis in axes] + [max(axis.reach - axis.before - axis.size, 0) for axis in axes]
    strides, dilations = [axis.stride for axis in axes], [axis.dilation for axis in axes]
    windows = index(..., *(slice(axis.count) for axis in axes))
    return lambda x: forward.conv(x, w, group=group, pads=pads, strides=strides, dilations=dilations)[windows]


def _by_input(w: Array, group: int, axes: list[Axis], batch: int) -> Linear:
    if all(axis.kernel == axis.stride == 1 and axis.before == axis.after == 0 for axis in axes):
        matrices = w.reshape(group, -1, w.shape[1]).swapaxes(1, 2)
        return lambda g: (matrices @ g.reshape(batch, group, len(w) // group, -1)).reshape(batch, -1, *g.shape[2:])
    # Unfolding is faster than adding overlaps, but needs a mirrored copy of the filters. It pays for small ones.
    is_small = w.size <= batch * len(w) * math.prod(axis.count for axis in axes)
    if is_small and all(axis.stride == 1 and axis.before < axis.span for axis in axes):
        mirrored = np.flip(w, tuple(range(2, w.ndim))).reshape(group, -1, *w.shape[1:]).swapaxes(1, 2)
        filters = np.ascontiguousarray(mirrored).reshape(group * w.shape[1], -1, *w.shape[2:])
        undone = [Axis(a.count, a.kernel, 1, a.dilation, a.span - 1 - a.before, 0, a.size) for a in axes]
        return _convolving(filters, group, undone)
    return lambda g: forward.spread(g, w, group, axes)


def _by_filters(maps: Array, sums: Array, group: int, axes: list[Axis]) -> Array:
    """Each tap's product of a convolution's input with its output, over all samples and places."""

    def by_group(x: Array) -> Array:
        return x.swapaxes(0, 1).reshape(group, x.shape[1] // group, -1)

    rows = by_group(sums)
    products = np.stack([rows @ by_group(tap).swapaxes(1, 2) for tap in taps(maps, axes)], -1)
    return products.reshape(sums.shape[1], -1, *(axis.kernel for axis in axes))


def _by_bias(g: Array) -> Array:
    return g.sum((0, *range(2, g.ndim)))


@derivative("Conv", slots=(0, 1, 2), convert=False)
def conv(
    at: Point,
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    **geometry: Any,
) -> Callable[[Array], BySlot]:
    axes = plan_axes(x.shape[2:], w.shape[2:], **geometry)
    return at.each(
        lambda: _by_input(at.real(w), group, axes, len(x)),
        lambda: lambda g: _by_filters(at.real(x), g, group, axes),
        lambda: _by_bias,
    )


@derivative("ConvTranspose", slots=(0, 1, 2), convert=False)
def conv_transpose(
    at: Point, x: Array, w: Array, b: Array | None = None, *, group: int, kernel_shape: Any, **geometry: Any
) -> Backward:
    axes = forward.transposed_axes(x, w, **geometry)
    return at.each(
        lambda: _convolving(at.real(w), group, axes),
        lambda: lambda g: _by_filters(g, at.real(x), group, axes),
        lambda: _by_bias,
    )


@derivative("Col2Im", convert=False)
def col2im(at: Point, x: Array, image_shape: Array, block_shape: Array, **geometry: Any) -> Linear:
    axes = plan_axes(ints(image_shape), ints(block_shape), **geometry)
    return lambda g: np.stack(list(taps(g, axes)), 2).reshape(x.shape)
