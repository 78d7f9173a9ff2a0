"""Reading a feature map between its pixels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from bisect_prec.reference.registry import Array

# The pixels that some points read along one axis, as (index, weight) pairs of arrays over the points.
Taps = list[tuple[Array, Array]]


def linear_weight(distance: Array) -> Array:
    return np.maximum(1 - np.abs(distance), 0)


def cubic_weight(distance: Array, a: float = -0.75) -> Array:
    """Keys' cubic convolution kernel, factored so that it is exactly 0 at distances 1 and 2."""
    d = np.minimum(np.abs(distance), 2)
    return (d - 1) * np.where(d <= 1, ((a + 2) * d - 1) * d - 1, a * (d - 2) ** 2)


def taps_at(places: Array, mode: str) -> Taps:
    """A place that is not finite reads pixel 0 with a weight of NaN."""
    finite = np.isfinite(places)
    nearby = np.where(finite, np.rint(places) if mode == "nearest" else np.floor(places), 0)
    fraction = np.where(finite, places - nearby, np.nan)
    index = nearby.astype(np.int64)
    if mode == "nearest":
        return [(index, np.where(finite, 1.0, np.nan))]
    if mode == "linear":
        return [(index, 1 - fraction), (index + 1, fraction)]
    if mode == "cubic":
        return [(index + step, cubic_weight(fraction - step)) for step in (-1, 0, 1, 2)]
    raise ValueError(f"unknown interpolation mode {mode!r}")


def weighted_corners(maps: Array, taps_by_axis: Sequence[Taps]) -> Iterator[Array]:
    """The terms of an interpolation in [C, *sizes], each [C, *points]. Pixels outside the map are 0."""
    flat = np.ascontiguousarray(maps).reshape(len(maps), math.prod(maps.shape[1:]))
    for corner in itertools.product(*taps_by_axis):
        indices, weights = zip(*corner, strict=True)
        inside = np.True_
        for index, size in zip(indices, maps.shape[1:], strict=True):
            inside = inside & (index >= 0) & (index < size)
        values = flat.take(np.ravel_multi_index(indices, maps.shape[1:], mode="clip"), 1)
        yield np.where(inside, values, 0) * math.prod(weights)


def interpolate(maps: Array, taps_by_axis: Sequence[Taps]) -> Array:
    return reduce(np.add, weighted_corners(maps, taps_by_axis))
