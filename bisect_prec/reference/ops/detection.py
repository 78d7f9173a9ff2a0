"""Operators on boxes: pooling over regions of interest, and suppression of overlaps."""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from bisect_prec.reference.ops.interpolation import Taps, taps_at, weighted_corners
from bisect_prec.reference.registry import Array, operator


def _sample(x: Array, index: int) -> Array:
    if index < 0:
        raise IndexError(f"batch index {index} is negative")
    return x[index]


@operator("RoiAlign")
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Array:
    default = "half_pixel" if opset >= 16 else "output_half_pixel"
    half_pixel = (coordinate_transformation_mode or default) == "half_pixel"
    x = np.ascontiguousarray(x)
    y = np.zeros((len(rois), x.shape[1], output_height, output_width))
    for result, box, index in zip(y, rois * spatial_scale - 0.5 * half_pixel, batch_indices, strict=True):
        left, top = box[:2]
        width, height = box[2:] - box[:2] if half_pixel else np.maximum(box[2:] - box[:2], 1)
        rows = _bin_points(top, height, output_height, sampling_ratio)[:, :, None, None]
        columns = _bin_points(left, width, output_width, sampling_ratio)
        if not rows.size or not columns.size:
            continue
        terms = weighted_corners(_sample(x, index), [_roi_taps(rows, x.shape[2]), _roi_taps(columns, x.shape[3])])
        if mode == "max":
            # ONNX's own test data takes the largest weighted corner, not the largest interpolated value.
            result[...] = reduce(np.maximum, terms).max((2, 4))
        else:
            result[...] = reduce(np.add, terms).mean((2, 4))
    return y


def _bin_points(start: float, extent: float, bins: int, per_bin: int) -> Array:
    """The centres of equal parts of each bin, as [bins, points]."""
    count = per_bin or math.ceil(extent / bins)
    return start + extent / bins * (np.arange(bins)[:, None] + (np.arange(count) + 0.5) / count)


def _roi_taps(places: Array, size: int) -> Taps:
    """A point within one pixel of the map reads its edge. One further out reads 0."""
    far = (places < -1) | (places > size)
    return taps_at(np.where(far, -2, np.clip(places, 0, size - 1)), "linear")


@operator("MaxRoiPool")
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: list[int], spatial_scale: float = 1.0) -> Array:
    y = np.zeros((len(rois), x.shape[1], *pooled_shape))
    for result, roi in zip(y, rois, strict=True):
        maps, corners = _sample(x, int(roi[0])), roi[1:] * spatial_scale
        left, top, right, bottom = (int(corner + math.copysign(0.5, corner)) for corner in corners)
        for i, rows in enumerate(_bins(top, bottom, pooled_shape[0])):
            for j, columns in enumerate(_bins(left, right, pooled_shape[1])):
                if (region := maps[:, rows, columns]).size:
                    result[:, i, j] = region.max((1, 2))
    return y


def _bins(first: int, last: int, count: int) -> list[slice]:
    # The edges are indices made from integers, so they follow the runtime's float32 arithmetic.
    edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / count)
    return [slice(max(first + math.floor(edges[i]), 0), max(first + math.ceil(edges[i + 1]), 0)) for i in range(count)]


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    return suppress(_overlap_with_first, center_point_box, boxes, scores, max_per_class, iou_threshold, score_threshold)


def suppress(
    overlap_with_first: Callable[[Array, Array], Array],
    center_point_box: int,
    boxes: Array,
    scores: Array,
    max_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
) -> Array:
    limit = 0 if max_per_class is None else max_per_class.item()
    max_overlap = 0.0 if iou_threshold is None else iou_threshold.item()
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        lows, highs = first - second / 2, first + second / 2
    else:
        lows, highs = np.minimum(first, second), np.maximum(first, second)
    selected = []
    for sample, label in np.ndindex(*scores.shape[:2]):
        candidates = np.argsort(-scores[sample, label], kind="stable")
        if score_threshold is not None:
            candidates = candidates[scores[sample, label, candidates] > score_threshold.item()]
        kept = 0
        while candidates.size and kept < limit:
            selected.append((sample, label, candidates[0]))
            kept += 1
            overlaps = overlap_with_first(lows[sample, candidates], highs[sample, candidates])
            candidates = candidates[1:][~(overlaps > max_overlap)]
    return np.array(selected, np.int64).reshape(-1, 3)


def _overlap_with_first(lows: Array, highs: Array) -> Array:
    """Intersection over union. It is NaN for two empty boxes, which suppresses neither."""
    areas = (highs - lows).prod(1)
    shared = np.maximum(np.minimum(highs[0], highs[1:]) - np.maximum(lows[0], lows[1:]), 0).prod(1)
    return shared / (areas[0] + areas[1:] - shared)
