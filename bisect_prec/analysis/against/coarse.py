"""How far rounding can move a result, whatever the order of a kernel's operations.

Exact operators run on values that are rounded to a grid several times coarser than the format's. Shifting
the grid gives other errors of the same size. Unlike random noise, a grid keeps equal values equal.
"""

from collections.abc import Iterator

import numpy as np

from ...graph.evaluate import Engine, Iteration
from ...graph.model import Node, Value
from ...graph.roles import is_random, is_size_input
from ...numerics.formats import is_float
from ...reference.registry import find_operator
from ..cause import _LONG_SUMS, _terms_per_element

# In pairs half a step apart, which move each value in opposite directions.
_SHIFTS = tuple(sixteenths / 16 for sixteenths in (1, 9, 5, 13, 3, 11, 7, 15))
# Small whole numbers are exact in every format, and may be exponents or masks.
_EXACT_UP_TO = 256


def is_exact(node: Node) -> bool:
    operator = find_operator(node.domain, node.op, node.opset)
    if node.op == "Dropout":
        return not is_random(node)
    return node.is_size or node.op in ("Shape", "Size") or (operator is not None and operator.moves)


class Coarse:
    def __init__(self, reference: Engine, step: float, sum_step: float, shift: float) -> None:
        """Steps are relative. Adding n terms one by one is worth a step of sqrt(n) * sum_step."""
        self._reference, self._step, self._sum_step, self._shift = reference, step, sum_step, shift

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        if is_exact(node):
            return self._reference.run(node, inputs, iteration)
        step = self._step
        outputs = self._reference.run(node, self._read(node, inputs, step), iteration)
        if node.op in _LONG_SUMS and is_float(outputs[0]):
            step = max(step, self._sum_step * _terms_per_element(node, inputs, outputs[0]) ** 0.5)
        if step > self._step:
            outputs = self._reference.run(node, self._read(node, inputs, step), iteration)
        return [self._rounded(value, step) for value in outputs]

    def _read(self, node: Node, inputs: list[Value], step: float) -> list[Value]:
        return [x if is_size_input(node, slot) else self._rounded(x, step) for slot, x in enumerate(inputs)]

    def _rounded(self, value: Value, step: float) -> Value:
        if not is_float(value):
            return value
        step = 2.0 ** np.ceil(np.log2(step))
        wide = value.astype(np.float64)
        mantissa, exponent = np.frexp(wide)
        moved = np.ldexp((np.rint(mantissa / step - self._shift) + self._shift) * step, exponent)
        return np.where((np.abs(wide) <= _EXACT_UP_TO) & (wide == np.rint(wide)), wide, moved)


def coarse_engines(reference: Engine, step: float, sum_step: float) -> Iterator[Coarse]:
    return (Coarse(reference, step, sum_step, shift) for shift in _SHIFTS)
