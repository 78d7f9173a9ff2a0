"""A product with a huge matrix, a few columns at a time, so that no changed copy of all of it is ever held."""

from collections.abc import Callable

import numpy as np

from ..base.numerics.parallel import on_all_cores
from .model import Node, Value

HUGE = 1 << 22
_TILE = 1 << 20


def has_huge_matrix(node: Node, inputs: list[Value]) -> bool:
    return (node.domain, node.op) == ("", "MatMul") and inputs[1].ndim == 2 and inputs[1].size > HUGE


def by_columns(run: Callable[[list[Value]], list[Value]], inputs: list[Value]) -> list[Value]:
    """No column of a product depends on another, so the bits are those of one call."""
    left, matrix = inputs
    width = max(_TILE // len(matrix) // 64, 4) * 64
    tiles = on_all_cores(lambda at: run([left, matrix[:, at : at + width]])[0], range(0, matrix.shape[1], width))
    return [np.concatenate(tiles, -1)]
