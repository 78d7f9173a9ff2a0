"""Reading and writing elements by index. An index out of range raises."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from bisect_prec.reference.ops.common import at
from bisect_prec.reference.registry import Array, operator

SCATTER_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


@operator("Gather", moves=True)
def gather(data: Array, indices: Array, *, axis: int = 0) -> Array:
    # Unlike np.take, indexing never copies a whole table that is unaligned or not contiguous.
    leading = (slice(None),) * normalize_axis_index(axis, data.ndim)
    return data[at(*leading, indices, ...)]


def _element_index(data: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    if indices.ndim != data.ndim:
        raise ValueError(f"indices of rank {indices.ndim} for data of rank {data.ndim}")
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return tuple(index)


@operator("GatherElements", moves=True)
def gather_elements(data: Array, indices: Array, *, axis: int = 0) -> Array:
    return data[_element_index(data, indices, axis)]


@operator("GatherND", moves=True)
def gather_nd(data: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return data[(*batch, *np.moveaxis(indices, -1, 0), ...)]


def _scatter(data: Array, index: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    result = data.copy()
    if reduction == "none":
        result[at(*index, ...)] = updates
    else:
        SCATTER_REDUCTIONS[reduction].at(result, index, updates)
    return result


@operator("Scatter", "ScatterElements")
def scatter_elements(data: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none") -> Array:
    if updates.shape != indices.shape:
        raise ValueError(f"updates of shape {updates.shape} for indices of shape {indices.shape}")
    return _scatter(data, _element_index(data, indices, axis), updates, reduction)


@operator("ScatterND", traits=["picks"])
def scatter_nd(data: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    expected = indices.shape[:-1] + data.shape[indices.shape[-1] :]
    if updates.shape != expected:
        raise ValueError(f"updates of shape {updates.shape} where {expected} is needed")
    return _scatter(data, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


@operator("TensorScatter")
def tensor_scatter(
    past: Array, update: Array, write_indices: Array | None = None, *, axis: int = -2, mode: str = "linear"
) -> Array:
    starts = np.zeros(len(past), np.int64) if write_indices is None else write_indices
    if (starts < 0).any():
        raise IndexError("a write index is negative")
    positions = starts[:, None] + np.arange(update.shape[axis])
    if mode == "circular":
        positions %= past.shape[axis]
    present = past.copy()
    np.moveaxis(present, axis, 1)[np.arange(len(past))[:, None], positions] = np.moveaxis(update, axis, 1)
    return present


@operator("Compress", moves=True)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return np.compress(condition[: x.size if axis is None else x.shape[axis]], x, axis)


@operator("NonZero")
def non_zero(x: Array) -> Array:
    # A scalar counts as one element of a vector, as in onnxruntime.
    return np.array(np.nonzero(np.atleast_1d(x)), np.int64)


@operator("TopK", traits=["picks"])
def top_k(x: Array, k: Array | int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Array, Array]:
    count, length = int(np.asarray(k).item()), x.shape[axis]
    if not 0 <= count <= length:
        raise ValueError(f"k is {count} for an axis of length {length}")
    if largest:
        # Sorting the reversed axis and reversing again puts the lower index first among equals.
        order = length - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
    else:
        order = np.argsort(x, axis, kind="stable")
    indices = order.take(np.arange(count), axis).astype(np.int64)
    return np.take_along_axis(x, indices, axis), indices


@operator("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1, outputs: int = 4) -> tuple[Array, ...]:
    if axis is None:
        x, axis = x.ravel(), 0
    # Ranks stand in for the values, because numpy cannot compare slices of strings.
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    _, first, inverse, counts = np.unique(ranks, True, True, True, axis=axis)
    inverse = inverse.ravel()
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return (x.take(first, axis), *(v.astype(np.int64) for v in (first, inverse, counts)))[:outputs]
