"""A product with a stored matrix that must first be widened, rounded or unpacked.

That is done one tile at a time, so that the tile is still in the cache when it is multiplied, and no changed copy of
the whole matrix is ever held. The tiles depend on shapes alone.
"""

import math
from collections.abc import Callable

import numpy as np

from .formats import Array
from .parallel import PART, on_all_cores

Tile = Callable[[slice, slice], Array]
"""These rows and columns of a matrix, as they are to be multiplied."""

LEAST_TILED = 1 << 16
"""A smaller matrix is one tile."""

# From this many rows on, the arithmetic costs more than reading the matrix.
_MANY_ROWS = 128
_WIDEST, _BROAD = 2048, 512
# A thread takes about this many elements at a time.
_SHARE = 1 << 19


def multiplied(left: Array, matrix: Array, convert: Callable[[Array], Array] = np.asarray) -> Array:
    """left @ convert(matrix), in the type of `left`. `convert` must work element by element."""
    if matrix.ndim != 2 or matrix.size < LEAST_TILED:
        return np.asarray(left @ convert(matrix))
    is_by_rows = abs(matrix.strides[1]) <= abs(matrix.strides[0])
    return by_tiles(left, matrix.shape, lambda rows, columns: convert(matrix[rows, columns]), is_by_rows)


def by_tiles(left: Array, shape: tuple[int, ...], tile: Tile, is_by_rows: bool) -> Array:
    """`is_by_rows` says how the matrix lies in memory, which is read fast only in long runs."""
    depth, width = shape
    if left.shape[-1] != depth:
        raise ValueError(f"shapes {left.shape} and {shape} cannot be multiplied")
    # One product for all the samples reads the matrix once.
    rows = np.ascontiguousarray(left.reshape(math.prod(left.shape[:-1]), depth))
    product = np.empty((len(rows), width), left.dtype)
    if is_by_rows and len(rows) < _MANY_ROWS:
        columns = _cuts(width, math.ceil(width / _WIDEST))
        shares = 2 * math.ceil(depth * width / _SHARE / 2)
        layers, height = _cuts(depth, math.ceil(shares / len(columns))), PART // math.ceil(width / len(columns))
    else:
        # Each tile packs the left side again, which must cost little beside the product.
        least = max(PART // depth, 64, min(4 * len(rows), _BROAD))
        columns, layers, height = _cuts(width, 2 * math.ceil(width / least / 2)), [slice(0, depth)], depth

    def partial_sum(part: tuple[slice, slice]) -> Array:
        layer, cut = part
        first, *others = _cuts(layer.stop, math.ceil((layer.stop - layer.start) / height), layer.start)
        total = rows[:, first] @ tile(first, cut)
        for each in others:
            total += rows[:, each] @ tile(each, cut)
        if layer.start == 0:
            product[:, cut] = total
            return product
        return np.asarray(total)

    parts = [(layer, cut) for layer in layers for cut in columns]
    for (layer, cut), total in zip(parts, on_all_cores(partial_sum, parts), strict=True):
        if layer.start:
            product[:, cut] += total
    return product.reshape(*left.shape[:-1], width)


def _cuts(stop: int, count: int, start: int = 0) -> list[slice]:
    """Even ones, and none that is empty."""
    length = stop - start
    count = min(count, length)
    return [slice(start + length * i // count, start + length * (i + 1) // count) for i in range(count)]
