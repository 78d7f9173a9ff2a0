"""Resizing and sampling. Each result is a weighted sum of a few pixels, so the map is a sparse matrix."""

import itertools
import math
from typing import Any

import numpy as np

from ..ops import resize as forward
from ..ops.interpolation import Taps, interpolate
from ..ops.sampling import affine_grid, grid_taps
from ..registry import Array
from .rules import Backward, Linear, Point, derivative


def _transposed(at: Point, indices: Array, weights: Array, size: int) -> Any:
    """The matrix [size, points] that undoes reading these pixels with these weights, both [points, taps]."""
    from scipy.sparse import csc_array

    starts = np.arange(len(indices) + 1) * indices.shape[1]
    matrix = csc_array((at.real(np.nan_to_num(weights)).ravel(), indices.ravel(), starts), (size, len(indices)))
    return matrix.tocsr()


def _along(matrix: Any, g: Array, axis: int) -> Array:
    moved = np.moveaxis(g, axis, 0)
    return np.moveaxis((matrix @ moved.reshape(len(moved), -1)).reshape(-1, *moved.shape[1:]), 0, axis)


@derivative("Resize", since=11, slots=(0, 1), convert=False)
def resize(
    at: Point,
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str,
    cubic_coeff_a: float = 0.0,
    exclude_outside: int = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str,
    nearest_mode: str,
) -> Linear:
    transform = coordinate_transformation_mode
    if transform == forward.CROP and mode != "nearest":
        at.refuse(1)
    matrices = {}
    for stretch in forward.plan_stretches(x, roi, scales, sizes, antialias, axes, transform, keep_aspect_ratio_policy):
        if mode == "nearest":
            indices, weights = forward.nearest_sources(stretch, nearest_mode)[:, None], np.ones((stretch.length, 1))
        else:
            indices, weights = forward.stretch_taps(stretch, mode, cubic_coeff_a, antialias, exclude_outside)
        if transform == forward.CROP:
            weights[stretch.outside(mode)] = 0
        matrices[stretch.axis] = _transposed(at, indices, weights, stretch.size)

    def backward(g: Array) -> Array:
        for axis, matrix in reversed(matrices.items()):
            g = _along(matrix, g, axis)
        return g

    return backward


@derivative("Resize", "Upsample", convert=False)
def resize_by_scales(at: Point, x: Array, scales: Array | list[float], *, mode: str) -> Linear:
    return resize(
        at,
        x,
        scales=np.asarray(scales),
        mode=mode.removeprefix("bi"),
        coordinate_transformation_mode="asymmetric",
        nearest_mode="ceil_if_shrinking",
    )


@derivative("AffineGrid")
def affine(at: Point, theta: Array, size: Array, *, align_corners: int) -> Linear:
    # The identity maps each point to itself: (x, y, 1).
    rank = theta.shape[1]
    points = at.real(affine_grid(np.eye(rank + 1)[None], size, align_corners=align_corners)).reshape(-1, rank + 1)
    return lambda g: g.reshape(len(g), -1, rank).swapaxes(1, 2) @ points


def _by_maps(at: Point, taps_by_axis: list[Taps], sizes: tuple[int, ...]) -> Any:
    indices, weights = [], []
    for corner in itertools.product(*taps_by_axis):
        places = [index for index, _ in corner]
        inside = np.all([(index >= 0) & (index < size) for index, size in zip(places, sizes, strict=True)], 0)
        indices.append(np.ravel_multi_index(places, sizes, mode="clip"))
        weights.append(inside * math.prod(weight for _, weight in corner))
    return _transposed(at, np.stack(indices, 1), np.stack(weights, 1), math.prod(sizes))


def _weight_slopes(coordinate: Array, size: int, mode: str, align_corners: int) -> list[Any]:
    """The derivative of each tap's weight by a coordinate of the grid."""
    pixels = (size - 1 if align_corners else size) / 2
    if mode != "cubic":
        return [-pixels, pixels] if mode == "linear" else [0.0]
    # Keys' kernel with a = -3/4, at the distances 1 + t, t, 1 - t and 2 - t.
    t = (coordinate * pixels + (size - 1) / 2) % 1
    slopes = (1 - t) * (3 * t - 1), t * (5 * t - 6), (1 - t) * (5 * t + 1), t * (3 * t - 2)
    return [0.75 * pixels * slope for slope in slopes]


@derivative("GridSample", slots=(0, 1), convert=False)
def grid_sample(at: Point, x: Array, grid: Array, *, align_corners: int, mode: str, padding_mode: str) -> Backward:
    mode, sizes = mode.removeprefix("bi"), x.shape[2:]
    # A point lists its coordinates from the last axis to the first.
    coordinates = grid.astype(np.float64).reshape(len(grid), -1, len(sizes)).swapaxes(1, 2)[:, ::-1]
    taps = [
        [grid_taps(places, size, mode, padding_mode, align_corners) for places, size in zip(each, sizes, strict=True)]
        for each in coordinates
    ]

    def by_maps() -> Linear:
        matrices = [_by_maps(at, each, sizes) for each in taps]
        return lambda g: np.stack(
            [_along(matrix, h.reshape(len(h), -1), 1) for matrix, h in zip(matrices, g, strict=True)]
        ).reshape(x.shape)

    def slope(sample: int, axis: int) -> Array:
        rates = _weight_slopes(coordinates[sample, axis], sizes[axis], mode, align_corners)
        changed = list(taps[sample])
        changed[axis] = [(index, rate) for (index, _), rate in zip(changed[axis], rates, strict=True)]
        return interpolate(at.real(x[sample]), changed)

    def by_grid() -> Linear:
        scale = at.times([[slope(sample, axis) for axis in reversed(range(len(sizes)))] for sample in range(len(x))])
        return lambda g: scale(g.reshape(len(g), 1, g.shape[1], -1)).sum(2).swapaxes(1, 2).reshape(grid.shape)

    return at.each(by_maps, by_grid)
