"""Operators that read shapes, or rearrange elements without looking at them.

Where a later opset turned an attribute into an input, one parameter serves for both.
"""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from bisect_prec.reference.ops.common import Ints, at, ints
from bisect_prec.reference.registry import Array, operator

# onnxruntime reads these ends of a slice as "all the way", going backward too.
TO_THE_END = (2**31 - 1, 2**63 - 1)


@operator("Identity", moves=True)
def identity(x: Array) -> Array:
    return x


@operator("Shape", moves=True)
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size", moves=True)
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@operator("Reshape", moves=True)
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    sizes = ints(shape)
    if min(sizes, default=0) < -1:
        raise ValueError(f"cannot reshape to {sizes}")
    if allowzero:
        return x.reshape(sizes)
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(sizes)])


@operator("Flatten", moves=True)
def flatten(x: Array, *, axis: int = 1) -> Array:
    if abs(axis) > x.ndim:
        raise ValueError(f"axis {axis} is out of range for rank {x.ndim}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", moves=True)
def squeeze(x: Array, axes: Ints | None = None) -> Array:
    return x.squeeze() if axes is None or not np.size(axes) else x.squeeze(tuple(set(ints(axes))))


@operator("Unsqueeze", moves=True)
def unsqueeze(x: Array, axes: Ints) -> Array:
    return np.expand_dims(x, ints(axes))


@operator("Transpose", moves=True)
def transpose(x: Array, *, perm: list[int] | None = None) -> Array:
    return x.transpose(perm)


@operator("Expand", moves=True)
def expand(x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(ints(shape))))


@operator("Tile", moves=True)
def tile(x: Array, repeats: Array) -> Array:
    if repeats.size != x.ndim:
        raise ValueError(f"{repeats.size} repeats for a tensor of rank {x.ndim}")
    return np.tile(x, ints(repeats))


@operator("Concat", traits=["picks"])
def concat(*parts: Array, axis: int) -> Array:
    # Exporters start a cache as an empty tensor whose other sizes are arbitrary, and runtimes accept it.
    return np.concatenate([part for part in parts if part.size] or parts, axis)


@operator("Split", moves=True)
def split_tensor(
    x: Array, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Array, ...]:
    length = x.shape[axis]
    if split is not None and np.size(split):
        return tuple(split_by_sizes(x, ints(split), axis))
    if num_outputs is None and length % outputs:
        raise ValueError(f"cannot split {length} into {outputs} equal parts")
    chunk = -(-length // outputs)
    return tuple(np.split(x, chunk * np.arange(1, outputs), axis))


def split_by_sizes(x: Array, sizes: list[int], axis: int) -> list[Array]:
    if sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ValueError(f"cannot split {x.shape[axis]} into {sizes}")
    return np.split(x, np.cumsum(sizes[:-1], dtype=np.int64), axis)


@operator("Slice", moves=True)
def slice_tensor(x: Array, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Array:
    count = np.size(starts)
    chosen = range(count) if axes is None else ints(axes)
    strides = [1] * count if steps is None else ints(steps)
    index = [slice(None)] * x.ndim
    for axis, start, end, step in zip(chosen, ints(starts), ints(ends), strides, strict=True):
        axis = normalize_axis_index(axis, x.ndim)
        # Going backward from before the first element, ONNX starts at that element and Python is empty.
        index[axis] = slice(max(start, -x.shape[axis]), None if end in TO_THE_END else end, step)
    return x[at(*index, ...)]


@operator("Pad", traits=["picks"])
def pad_by_attributes(x: Array, *, pads: list[int], mode: str = "constant", value: float = 0.0) -> Array:
    return pad(x, pads, np.asarray(value), mode=mode)


@operator("Pad", since=11, traits=["picks"])
def pad(x: Array, pads: Ints, value: Array | None = None, axes: Ints | None = None, *, mode: str = "constant") -> Array:
    chosen = range(x.ndim) if axes is None else normalize_axis_tuple(ints(axes), x.ndim)
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[list(chosen)] = np.reshape(pads, (2, len(chosen))).T
    if mode == "constant":
        blank = "" if x.dtype == object else 0
        return _pad_constant(x, widths, blank if value is None or not value.size else value.item())
    if mode not in ("edge", "reflect", "wrap"):
        raise ValueError(f"unknown mode {mode!r}")
    # Negative pads crop first, so that what they remove is never mirrored.
    cropped = _pad_constant(x, np.minimum(widths, 0), 0)
    return np.pad(cropped, np.maximum(widths, 0), mode)  # type: ignore[call-overload]


def _pad_constant(x: Array, widths: Array, value: object) -> Array:
    result = np.full(np.array(x.shape, np.int64) + widths.sum(1), value, x.dtype)
    source, target = [], []
    for size, (before, after) in zip(x.shape, widths.tolist(), strict=True):
        kept = max(size + min(before, 0) + min(after, 0), 0)
        source.append(slice(max(-before, 0), max(-before, 0) + kept))
        target.append(slice(max(before, 0), max(before, 0) + kept))
    result[tuple(target)] = x[tuple(source)]
    return result


@operator("CenterCropPad")
def center_crop_pad(x: Array, shape: Array, *, axes: list[int] | None = None) -> Array:
    chosen = range(x.ndim) if axes is None else axes
    growth = shape - np.array([x.shape[axis] for axis in chosen])
    before = np.sign(growth) * (np.abs(growth) // 2)
    return pad(x, np.concatenate([before, growth - before]), None, chosen)


@operator("DepthToSpace", moves=True)
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    n, c, h, w = x.shape
    depth = c // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(n, blocksize, blocksize, depth, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, depth, blocksize, blocksize, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, depth, h * blocksize, w * blocksize)


@operator("SpaceToDepth", moves=True)
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    n, c, h, w = x.shape
    blocks = x.reshape(n, c, h // blocksize, blocksize, w // blocksize, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(n, c * blocksize**2, h // blocksize, w // blocksize)


@operator("ReverseSequence", moves=True)
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    steps = np.moveaxis(x, (time_axis, batch_axis), (0, 1))
    if lengths.shape != steps.shape[1:2] or ((lengths < 0) | (lengths > len(steps))).any():
        raise ValueError(f"sequence lengths do not fit {len(steps)} steps of {steps.shape[1]} samples")
    time = np.arange(len(steps))[:, None]
    source = np.where(time < lengths, lengths - 1 - time, time)
    return np.moveaxis(steps[source, np.arange(len(lengths))], (0, 1), (time_axis, batch_axis))


@operator("Trilu")
def trilu(x: Array, k: Array | None = None, *, upper: int = 1) -> Array:
    above_diagonal = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    offset = 0 if k is None else k.item()
    return np.where(above_diagonal >= offset if upper else above_diagonal <= offset, x, np.zeros((), x.dtype))
