"""Operators that sample a feature map at places given by another tensor."""

import math

import numpy as np

from bisect_prec.errors import Unsupported
from bisect_prec.reference.ops.common import along, ints, is_float
from bisect_prec.reference.ops.interpolation import Taps, interpolate, taps_at
from bisect_prec.reference.ops.window import plan_axes
from bisect_prec.reference.registry import Array, operator


@operator("AffineGrid")
def affine_grid(theta: Array, size: Array, *, align_corners: int = 0) -> Array:
    # A single pixel cannot lie on both corners. onnxruntime puts it at 1.
    centres = [
        np.linspace(1, -1, length)[::-1] if align_corners else (2 * np.arange(length) + 1) / length - 1
        for length in ints(size)[2:]
    ]
    # A point lists its coordinates from the last axis to the first: (x, y, z, 1).
    mesh = np.meshgrid(*centres, indexing="ij")
    points = np.stack([*mesh[::-1], np.ones_like(mesh[0])], -1)
    return np.einsum("nij,...j->n...i", theta, points)


@operator("GridSample", traits=["jumps"])
def grid_sample(
    x: Array, grid: Array, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Array:
    mode = mode.removeprefix("bi")  # Before opset 20: bilinear and bicubic.
    if not is_float(x):
        raise Unsupported("the specification does not say how to round interpolated integers")
    y = np.empty((*x.shape[:2], *grid.shape[1:-1]))
    for sample, (maps, points) in enumerate(zip(x, grid, strict=True)):
        coordinates = np.moveaxis(points, -1, 0)[::-1]
        taps = [
            grid_taps(coordinate, size, mode, padding_mode, align_corners)
            for coordinate, size in zip(coordinates, maps.shape[1:], strict=True)
        ]
        y[sample] = interpolate(maps, taps)
    return y


def grid_taps(coordinate: Array, size: int, mode: str, padding: str, align_corners: int) -> Taps:
    places = (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
    if padding == "reflection":
        # The mirrors stand on the centres of the edge pixels, or else on their outer sides.
        period = max(2 * size - 2, 1) if align_corners else 2 * size
        mirror = period if align_corners else period - 1
        return [(np.minimum(i % period, mirror - i % period), w) for i, w in taps_at(places, mode)]
    # No kernel reaches further than 2 pixels, so this changes nothing but lets infinite places work.
    taps = taps_at(np.clip(places, -3, size + 2), mode)
    if padding == "border":
        return [(np.clip(index, 0, size - 1), weight) for index, weight in taps]
    if padding != "zeros":
        raise ValueError(f"unknown padding mode {padding!r}")
    return taps


@operator("DeformConv")
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    b: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    offset_group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Array:
    kernel, rank = w.shape[2:], x.ndim - 2
    axes = plan_axes(x.shape[2:], kernel, pads=pads, strides=strides, dilations=dilations)
    counts = [axis.count for axis in axes]
    offsets = offset.reshape(len(x), offset_group, *kernel, rank, *counts)
    masks = None if mask is None else mask.reshape(len(x), offset_group, *kernel, *counts)
    y = np.zeros((len(x), len(w), *counts))
    for sample, tap in ((sample, tap) for sample in range(len(x)) for tap in np.ndindex(*kernel)):
        regular = [along(axis.positions[:, tap[i]], i, rank) for i, axis in enumerate(axes)]
        sampled = []
        for part, maps in enumerate(np.split(x[sample], offset_group)):
            shifts = offsets[(sample, part, *tap)]
            values = interpolate(maps, [taps_at(regular[i] + shifts[i], "linear") for i in range(rank)])
            sampled.append(values if masks is None else values * masks[(sample, part, *tap)])
        columns = np.concatenate(sampled).reshape(group, w.shape[1], math.prod(counts))
        filters = np.ascontiguousarray(w[(..., *tap)]).reshape(group, -1, w.shape[1])
        y[sample] += (filters @ columns).reshape(y.shape[1:])
    return y if b is None else y + along(b, 1, y.ndim)
