"""The kinds of shape for which a device may choose another kernel."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from ...graph.model import Node, Value

Shapes = Literal[
    "short sums", "many short sums", "leading axes", "one row", "several samples", "many tokens", "int8 activations"
]


def _summed_axes(node: Node, inputs: list[Value]) -> set[int]:
    rank = np.ndim(inputs[0])
    if not node.op.startswith("Reduce"):
        return set(range(2, rank))
    given = inputs[1] if len(inputs) > 1 and inputs[1] is not None else node.attributes.get("axes") or []
    return {int(axis) % rank for axis in np.ravel(given) if rank} or set(range(rank))


def _terms(node: Node, inputs: list[Value]) -> int:
    if "kernel_shape" in node.attributes:
        return math.prod(node.attributes["kernel_shape"])
    return math.prod(np.shape(inputs[0])[axis] for axis in _summed_axes(node, inputs))


def _are_many_and_short(node: Node, inputs: list[Value]) -> bool:
    terms = _terms(node, inputs)
    return terms < 32 and np.size(inputs[0]) > 1024 * terms


def _rows(x: Value) -> int:
    return math.prod(np.shape(x)[:-1])


def _asks_for_int8(node: Node, inputs: list[Value]) -> bool:
    """Kernels for int8 products take whole tiles only."""
    how = node.attributes
    return how.get("accuracy_level") == 4 and how.get("K", 1) % 128 == 0 and _rows(inputs[0]) >= 4


SHAPES: dict[Shapes, Callable[[Node, list[Value]], bool]] = {
    "short sums": lambda node, inputs: _terms(node, inputs) < 128,
    "many short sums": _are_many_and_short,
    "leading axes": lambda node, inputs: np.ndim(inputs[0]) - 1 not in _summed_axes(node, inputs),
    "one row": lambda node, inputs: _rows(inputs[0]) == 1,
    "several samples": lambda node, inputs: np.ndim(inputs[0]) > 0 and len(inputs[0]) > 1,
    "many tokens": lambda node, inputs: np.ndim(inputs[0]) > 1 and np.shape(inputs[0])[-2] >= 32,
    "int8 activations": _asks_for_int8,
}
