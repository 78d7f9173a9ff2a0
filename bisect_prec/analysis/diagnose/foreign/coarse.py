"""How far rounding can move a result, whatever the order of a kernel's operations.

Exact operators run on values that are rounded to a grid several times coarser than the format's. Shifting
the grid gives other errors of the same size. Unlike random noise, a grid keeps equal values equal.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ....base import thresholds
from ....base.numerics.formats import is_float
from ....graph.evaluate import Engine, Iteration
from ....graph.model import Node, Value
from ....graph.roles import is_size_input
from ....reference.registry import has_trait, terms_of
from ...locate.replay import is_exact

# In pairs half a step apart, which move each value in opposite directions.
_SHIFTS = tuple(sixteenths / 16 for sixteenths in (1, 9, 5, 13, 3, 11, 7, 15))
_ABSOLUTELY_ACCURATE = frozenset("Sigmoid Tanh Erf Sin Cos Softplus Gelu".split())


class Steps(NamedTuple):
    """Relative steps of the grid."""

    usual: float
    per_term: float
    """The rounding of a sum's running total."""
    allows_shortcuts: bool = False
    """Whether to allow for fast approximations, and for algebra that is exact only in real numbers."""


class Coarse:
    def __init__(self, reference: Engine, steps: Steps, shift: float, terms: dict[Node, int]) -> None:
        """`terms` holds the length of each sum, as the first trial finds it."""
        self._reference, self._steps, self._shift, self._terms = reference, steps, shift, terms

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        if is_exact(node):
            return self._reference.run(node, inputs, iteration)
        step, per_term, allows_shortcuts = self._steps
        if has_trait(node, "sums") and node not in self._terms:
            self._terms[node] = terms_of(node, inputs, self._reference.run(node, inputs, iteration)[0])
        # The errors of n additions grow as sqrt(n), or as a share of n where the terms are alike.
        terms = self._terms.get(node, 0)
        read_step = max(step, per_term * terms**0.5)
        write_step = max(step, min(per_term * terms * thresholds.ALIKE_TERMS, thresholds.COARSEST_STEP))
        # Once (a - b) * c has become a * c - b * c, near-equal operands no longer round together.
        apart = 0.25 if allows_shortcuts and has_trait(node, "adds") else 0.0
        read = [
            value if is_size_input(node, slot) else _rounded(value, read_step, self._shift + slot * apart)
            for slot, value in enumerate(inputs)
        ]
        outputs = self._reference.run(node, read, iteration)
        if allows_shortcuts and node.op in _ABSOLUTELY_ACCURATE:
            outputs = [np.asarray(outputs[0] + per_term * (2 * self._shift - 1))]
        return [_rounded(value, write_step, self._shift) for value in outputs]


def _rounded(value: Value, step: float, shift: float) -> Value:
    """To the nearest float64 whose last bits, as many as the step is worth, are `shift` of their range."""
    if not is_float(value):
        return value
    unit = 1 << (53 + math.ceil(math.log2(step)))
    offset = int(shift % 1 * unit)
    moved = np.array(value, np.float64)
    bits = moved.view(np.int64)
    bits += unit // 2 - offset
    bits &= -unit
    bits += offset
    is_whole = (np.rint(value) == value) & (np.abs(value) <= thresholds.EXACT_UP_TO)
    np.copyto(moved, value, where=is_whole | ~np.isfinite(value))
    return moved


def coarse_engines(reference: Engine, steps: Steps) -> Iterator[Coarse]:
    terms: dict[Node, int] = {}
    return (Coarse(reference, steps, shift, terms) for shift in _SHIFTS)
