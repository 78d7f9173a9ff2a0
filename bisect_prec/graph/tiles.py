"""A product with a huge matrix, a few columns at a time, so that no changed copy of all of it is ever held."""

import math
from collections.abc import Callable

import numpy as np

from ..base.numerics.formats import Array
from ..base.numerics.parallel import on_all_cores
from .model import Node, Value

HUGE = 1 << 22
_TILE = 1 << 20
# A smaller matrix is not worth a second thread.
_SHARED = 1 << 18


def has_huge_matrix(node: Node, inputs: list[Value]) -> bool:
    return (node.domain, node.op) == ("", "MatMul") and inputs[1].ndim == 2 and inputs[1].size > HUGE


def by_columns(run: Callable[[list[Value]], list[Value]], inputs: list[Value]) -> list[Value]:
    """No column of a product depends on another, so the bits are those of one call."""
    left, matrix = inputs
    width = max(_TILE // len(matrix) // 64, 4) * 64
    tiles = on_all_cores(lambda at: run([left, matrix[:, at : at + width]])[0], range(0, matrix.shape[1], width))
    return [np.concatenate(tiles, -1)]


def multiplied(left: Array, right: Array) -> Array:
    """In their own type, and on all cores if that pays."""
    if left.ndim < 2 or right.ndim != 2 or right.size < _SHARED:
        return np.asarray(left @ right)
    rows = left.reshape(math.prod(left.shape[:-1]), left.shape[-1])
    product = np.empty((len(rows), right.shape[1]), np.result_type(left, right))
    width = -(-right.shape[1] // max(2 * (right.size // (2 * _TILE)), 2))
    cuts = [slice(at, at + width) for at in range(0, right.shape[1], width)]
    on_all_cores(lambda cut: np.matmul(rows, right[:, cut], out=product[:, cut]), cuts)
    return product.reshape(*left.shape[:-1], right.shape[1])
