"""A product with a stored matrix that must first be widened, rounded or unpacked.

That is done one tile at a time, so that the tile is still in the cache when it is multiplied, and no changed copy of
the whole matrix is ever held. The tiles depend on shapes alone.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from .formats import Array
from .parallel import on_all_cores

Tile = Callable[[slice, slice], Array]
"""These rows and columns of a matrix, as they are to be multiplied."""

Lying = Literal["by columns", "by rows", "in whole rows"]
"""A matrix is read fast only in long runs, and one that is packed only a whole row at a time."""

LEAST_TILED = 1 << 16
"""A smaller matrix is one tile."""

# From this many rows on, the arithmetic costs more than reading the matrix.
_MANY_ROWS = 128
_WIDEST, _BROAD = 2048, 512
# In elements. Threads wait for Python's lock between tiles, and take a share of several at a time.
_TILE, _SHARE = 1 << 18, 1 << 19
# In multiplications: waking a thread takes about as long.
_WORTH_A_THREAD = 1 << 22


def multiplied(left: Array, matrix: Array, convert: Callable[[Array], Array] | None = None) -> Array:
    """left @ convert(matrix), in the type of `left`. `convert` must work element by element."""
    if matrix.ndim != 2 or matrix.size < LEAST_TILED:
        return np.asarray(left @ (convert(matrix) if convert else matrix))
    lying: Lying = "by rows" if abs(matrix.strides[1]) <= abs(matrix.strides[0]) else "by columns"
    if convert:
        return by_tiles(left, matrix.shape, lambda rows, columns: convert(matrix[rows, columns]), lying)
    is_brief = left.size * matrix.shape[1] < _WORTH_A_THREAD
    return by_tiles(left, matrix.shape, lambda rows, columns: matrix[rows, columns], lying, is_brief)


def by_tiles(left: Array, shape: tuple[int, ...], tile: Tile, lying: Lying, is_brief: bool = False) -> Array:
    depth, width = shape
    if left.shape[-1] != depth:
        raise ValueError(f"shapes {left.shape} and {shape} cannot be multiplied")
    # One product for all the samples reads the matrix once.
    rows = np.ascontiguousarray(left.reshape(math.prod(left.shape[:-1]), depth))
    product = np.empty((len(rows), width), left.dtype)

    def partial_sum(share: _Share) -> Array | None:
        """The first for its columns goes straight into the product."""
        first, *others = share.layers
        total: Array = rows[:, first] @ tile(first, share.columns)
        for layer in others:
            total += rows[:, layer] @ tile(layer, share.columns)
        if first.start:
            return total
        product[:, share.columns] = total
        return None

    shares = _shares(len(rows), depth, width, lying)
    totals = list(map(partial_sum, shares)) if is_brief else on_all_cores(partial_sum, shares)
    for share, total in zip(shares, totals, strict=True):
        if total is not None:
            product[:, share.columns] += total
    return product.reshape(*left.shape[:-1], width)


class _Share(NamedTuple):
    """The tiles that one thread sums."""

    layers: list[slice]
    columns: slice


@lru_cache(256)
def _shares(rows: int, depth: int, width: int, lying: Lying) -> list[_Share]:
    if lying == "by columns" or (lying == "by rows" and rows >= _MANY_ROWS):
        # Each tile packs the left side again, which must cost little beside the product.
        least = max(_TILE // depth, 64, min(4 * rows, _BROAD))
        return [_Share([slice(0, depth)], cut) for cut in _cuts(0, width, 2 * math.ceil(width / least / 2))]
    columns = _cuts(0, width, math.ceil(width / _WIDEST) if lying == "by rows" else 1)
    # Each share holds a partial sum until the end, which must be small beside the share itself.
    count = 2 * math.ceil(depth * width / max(_SHARE, 16 * rows * width // len(columns)) / 2)
    height = max(_TILE // math.ceil(width / len(columns)), 64)
    bands = _cuts(0, depth, math.ceil(count / len(columns)))
    layers = [_cuts(band.start, band.stop, math.ceil((band.stop - band.start) / height)) for band in bands]
    return [_Share(each, cut) for each in layers for cut in columns]


def _cuts(start: int, stop: int, count: int) -> list[slice]:
    """Even ones, and none that is empty."""
    length = stop - start
    count = min(count, length)
    return [slice(start + length * i // count, start + length * (i + 1) // count) for i in range(count)]
