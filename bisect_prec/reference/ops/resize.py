"""Resize and Upsample, one axis at a time.

The output's shape and the choice of a nearest neighbour are sizes, not numerics: they are worked out in
float32, as runtimes do, so that a stored scale of 0.7 turns 10 into 7. Interpolation is in float64.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from bisect_prec.errors import Unsupported
from bisect_prec.reference.ops.common import along, ints, is_float
from bisect_prec.reference.ops.interpolation import cubic_weight, linear_weight
from bisect_prec.reference.registry import Array, operator

CROP = "tf_crop_and_resize"
# onnxruntime takes a coordinate this close to halfway between two pixels as a tie.
TIE = 1e-6


@dataclass(frozen=True)
class Stretch:
    """How one axis goes from `size` to `length` elements."""

    axis: int
    size: int
    length: int
    scale: float
    transform: str
    region: tuple[float, float]

    def sources(self, real: type[np.floating]) -> Array:
        """Where each output element lies in the input, computed in the given float type."""
        i = np.arange(self.length, dtype=real)
        scale, last = real(self.scale), self.length - 1
        match self.transform:
            case "asymmetric":
                return i / scale
            case "tf_half_pixel_for_nn":
                return (i + 0.5) / scale
            case "half_pixel":
                return (i + 0.5) / scale - 0.5
            case "pytorch_half_pixel":
                return (i + 0.5) / scale - 0.5 if last else i
            case "half_pixel_symmetric":
                offset = real(self.size / 2) * (1 - self.length / (scale * self.size))
                return (offset + (i.astype(np.float64) + 0.5) / scale - 0.5).astype(real)
            case "align_corners":
                return i * (self.size - 1) / max(last, 1)
            case "tf_crop_and_resize":
                start, end = map(real, self.region)
                if not last:
                    return i + (start + end) / 2 * (self.size - 1)
                places = start * (self.size - 1) + i * (end - start) * (self.size - 1) / last
                # Rounding must not push the last element over the edge of the region.
                return np.clip(places, *sorted([start * (self.size - 1), end * (self.size - 1)]))
        raise ValueError(f"unknown coordinate transformation {self.transform!r}")

    def outside(self, mode: str) -> Array:
        places = self.sources(np.float32 if mode == "nearest" else np.float64)
        return (places < 0) | (places > self.size - 1)


@operator("Resize", since=11, traits=["picks"])
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    transform = coordinate_transformation_mode
    stretches = plan_stretches(x, roi, scales, sizes, antialias, axes, transform, keep_aspect_ratio_policy)
    if stretches and mode != "nearest" and not is_float(x):
        raise Unsupported("the specification does not say how to round interpolated integers")
    for stretch in stretches:
        if mode == "nearest":
            x = x.take(nearest_sources(stretch, nearest_mode), stretch.axis)
        else:
            taps = stretch_taps(stretch, mode, cubic_coeff_a, antialias, exclude_outside)
            x = _weighted_sum(x, stretch.axis, *taps)
    if transform == CROP:
        for stretch in stretches:
            outside = along(stretch.outside(mode), stretch.axis, x.ndim)
            x = np.where(outside, np.asarray(extrapolation_value).astype(x.dtype), x)
    return x


@operator("Resize", "Upsample", traits=["picks"])
def resize_by_scales(x: Array, scales: Array | list[float], *, mode: str = "nearest") -> Array:
    return resize(
        x,
        scales=np.asarray(scales),
        mode="linear" if mode == "bilinear" else mode,
        coordinate_transformation_mode="asymmetric",
        nearest_mode="ceil_if_shrinking",
    )


def plan_stretches(
    x: Array,
    roi: Array | None,
    scales: Array | None,
    sizes: Array | None,
    antialias: int,
    axes: list[int] | None,
    transform: str,
    policy: str,
) -> list[Stretch]:
    chosen = normalize_axis_tuple(axes, x.ndim) if axes else range(x.ndim)
    old = [x.shape[axis] for axis in chosen]
    new, factors = _lengths_and_scales(old, scales, sizes, policy)
    regions = [(0.0, 1.0)] * len(old)
    if transform == CROP and roi is not None and roi.size:
        regions = [(start, end) for start, end in roi.reshape(2, -1).T.tolist()]
    elif new == old:
        return []  # Runtimes do the same, even where a scale is a little above 1.
    stretches = [
        Stretch(axis, size, length, scale, transform, region)
        for axis, size, length, scale, region in zip(chosen, old, new, factors, regions, strict=True)
        if region != (0, 1) or (length != size if antialias else scale != 1)
    ]
    # Shrinking first leaves less to do for the other axes.
    return sorted(stretches, key=lambda stretch: stretch.scale)


def _lengths_and_scales(
    old: Sequence[int], scales: Array | None, sizes: Array | None, policy: str
) -> tuple[list[int], list[float]]:
    stored_sizes = np.array(old, np.float32)
    if sizes is None or not sizes.size:
        if scales is None or scales.shape != (len(old),) or not (np.isfinite(scales) & (scales > 0)).all():
            raise ValueError(f"{len(old)} positive scales or sizes are needed")
        return ints(scales.astype(np.float32) * stored_sizes), scales.tolist()
    ratios = [length / size if size else 1.0 for length, size in zip(ints(sizes), old, strict=True)]
    if policy == "stretch":
        return ints(sizes), ratios
    ratio = {"not_larger": min, "not_smaller": max}[policy](ratios)
    return [math.floor(length + 0.5) for length in (ratio * stored_sizes).tolist()], [ratio] * len(old)


def nearest_sources(stretch: Stretch, rule: str) -> Array:
    places = stretch.sources(np.float32)
    below = np.floor(places)
    fraction = places - below
    go_up = {
        "floor": False,
        "ceil": fraction > 0,
        "round_prefer_floor": fraction - 0.5 > TIE,
        "round_prefer_ceil": fraction - 0.5 >= -TIE,
        # Before opset 11 the rule was not an attribute.
        "ceil_if_shrinking": (fraction > 0) & (stretch.scale < 1),
    }[rule]
    return np.clip(below + go_up, 0, stretch.size - 1).astype(np.intp)


def stretch_taps(
    stretch: Stretch, mode: str, cubic_a: float, antialias: int, exclude_outside: int
) -> tuple[Array, Array]:
    """The indices and weights of the inputs of each output element, as [length, taps]."""
    squeeze = min(stretch.scale, 1) if antialias and stretch.length else 1
    radius = math.ceil({"linear": 1, "cubic": 2}[mode] / squeeze)
    places = stretch.sources(np.float64)[:, None]
    indices = np.floor(places) + np.arange(1 - radius, radius + 1)
    distances = (indices - places) * squeeze
    weights = linear_weight(distances) if mode == "linear" else cubic_weight(distances, cubic_a)
    if exclude_outside:
        weights = np.where((indices < 0) | (indices >= stretch.size), 0, weights)
    return np.clip(indices, 0, stretch.size - 1).astype(np.intp), weights / weights.sum(1, keepdims=True)


def _weighted_sum(x: Array, axis: int, indices: Array, weights: Array) -> Array:
    total = np.zeros((*x.shape[:axis], len(indices), *x.shape[axis:][1:]))
    for index, weight in zip(indices.T, weights.T, strict=True):
        term = x.take(index, axis)
        term *= along(weight, axis, x.ndim)
        # An element of weight 0 is not read, even if it is infinite.
        np.moveaxis(term, axis, 0)[weight == 0] = 0
        total += term
    return total
