"""Convolutions of any rank, as matrix products."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from bisect_prec.base.numerics.parallel import on_all_cores
from bisect_prec.reference.ops.common import along, filter_terms, ints
from bisect_prec.reference.ops.linalg import for_blas, multiply_into
from bisect_prec.reference.ops.window import Axis, overlap_add, plan_axes, split_padding, windows
from bisect_prec.reference.registry import Array, operator

# The most elements in one unfolded block (16 MB), unless a single row of windows is larger.
BLOCK = 1 << 21
DEPTHWISE_BLOCK = 1 << 17


@operator("Conv", terms=filter_terms)
def conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Array:
    if x.shape[1] != w.shape[1] * group or len(w) % group:
        raise ValueError(f"weights {w.shape} in {group} groups do not fit an input of shape {x.shape}")
    axes = plan_axes(x.shape[2:], w.shape[2:], auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations)
    view = windows(x, axes)
    y = _depthwise(view, w) if len(w) == x.shape[1] == group > 1 else _unfold_and_multiply(view, w, group)
    if b is not None:
        y += along(b, 1, y.ndim)
    return y


def _depthwise(view: Array, w: Array) -> Array:
    """One filter per channel reads each unfolded value once, so unfold only what the cache holds."""
    at_once = max(DEPTHWISE_BLOCK // max(view[:, 0].size, 1), 1)
    parts = [slice(start, start + at_once) for start in range(0, len(w), at_once)]
    return np.concatenate(on_all_cores(lambda at: _unfold_and_multiply(view[:, at], w[at], len(w[at])), parts), 1)


def _unfold_and_multiply(view: Array, w: Array, group: int) -> Array:
    rank = w.ndim - 2
    batch, counts = len(view), view.shape[2 : 2 + rank]
    depth, row = math.prod(w.shape[1:]), math.prod(counts[1:])
    filters = w.reshape(group, len(w) // group, depth)
    # [N, C, *kernel, *counts]. For a 1x1 kernel at stride 1, the reshape below copies nothing.
    patches = view.transpose(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
    # Each block packs the filters again, so it is never much smaller than they are.
    rows_at_once = max(min(max(BLOCK // 8, 2 * w.size), BLOCK) // max(group * depth * row, 1), 1)
    samples_at_once = max(rows_at_once // max(counts[0], 1), 1)
    y = np.empty((batch, group, len(w) // group, counts[0] * row), np.result_type(view, w))

    def fill(corner: tuple[int, ...]) -> None:
        first, start = corner
        samples, stop = slice(first, first + samples_at_once), min(start + rows_at_once, counts[0])
        block = patches[(samples, *[slice(None)] * (1 + rank), slice(start, stop))]
        columns = np.ascontiguousarray(block).reshape(len(block), group, depth, (stop - start) * row)
        multiply = multiply_into if len(corners) == 1 and y.dtype == np.float64 else np.matmul
        multiply(filters, columns, out=y[samples, :, :, start * row : stop * row])

    corners = list(itertools.product(range(0, batch, samples_at_once), range(0, counts[0], rows_at_once)))
    on_all_cores(fill, corners)
    return y.reshape(batch, len(w), *counts)


@operator("ConvTranspose", traits=["sums"])
def conv_transpose(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    output_padding: list[int] | None = None,
    output_shape: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Array:
    if x.shape[1] != len(w) or len(w) % group:
        raise ValueError(f"weights {w.shape} in {group} groups do not fit an input of shape {x.shape}")
    axes = transposed_axes(x, w, auto_pad, dilations, output_padding, output_shape, pads, strides)
    y = spread(x, w, group, axes)
    return y if b is None else y + along(b, 1, y.ndim)


def transposed_axes(
    x: Array,
    w: Array,
    auto_pad: str,
    dilations: list[int] | None,
    output_padding: list[int] | None,
    output_shape: list[int] | None,
    pads: list[int] | None,
    strides: list[int] | None,
) -> list[Axis]:
    """The axes of the convolution that a ConvTranspose is the transpose of."""
    rank = x.ndim - 2
    axes = []
    for i, (count, kernel) in enumerate(zip(x.shape[2:], w.shape[2:], strict=True)):
        stride, dilation = strides[i] if strides else 1, dilations[i] if dilations else 1
        full = (count - 1) * stride + (kernel - 1) * dilation + 1 + (output_padding or [0] * rank)[i]
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[i - rank] if output_shape else min(count * stride, full)
            before, after = split_padding(max(full - size, 0), auto_pad)
        else:
            before, after = (pads[i], pads[i + rank]) if pads else (0, 0)
            size = full - before - after
        if size < 0:
            raise ValueError(f"pads {pads} exceed the output's length of {full}")
        axes.append(Axis(size, kernel, stride, dilation, before, after, count))
    return axes


def spread(x: Array, w: Array, group: int, axes: list[Axis]) -> Array:
    """The transpose of the convolution with these filters and axes."""
    return overlap_add(_products_by_tap(x, w, group), (len(x), w.shape[1] * group), axes, x.dtype)


def _products_by_tap(x: Array, w: Array, group: int) -> Iterator[Array]:
    """For each tap, what every input position adds to every output channel: [N, M, *positions]."""
    batch, depth, width = len(x), len(w) // group, w.shape[1]
    places, tap_count = math.prod(x.shape[2:]), math.prod(w.shape[2:])
    columns = for_blas(x.reshape(batch, group, depth, places))
    filters = w.reshape(group, depth, width, tap_count)
    at_once = max(BLOCK // max(batch * group * width * places, 1), 1)
    for start in range(0, tap_count, at_once):
        block = filters[..., start : start + at_once]
        products = for_blas(block.reshape(group, depth, -1).swapaxes(1, 2)) @ columns
        yield from np.moveaxis(products.reshape(batch, group * width, block.shape[-1], *x.shape[2:]), 2, 0)


@operator("Col2Im")
def col2im(
    x: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Array:
    axes = plan_axes(ints(image_shape), ints(block_shape), pads=pads, strides=strides, dilations=dilations)
    tap_count = math.prod(ints(block_shape))
    blocks = x.reshape(len(x), x.shape[1] // tap_count, tap_count, *(axis.count for axis in axes))
    return overlap_add(iter(np.moveaxis(blocks, 2, 0)), blocks.shape[:2], axes)
