"""Where one rounding grows on its path to the outputs, and whether it grows by cancellation."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..graph.model import Node
from ..numerics.formats import Format
from .ripple import SUMS, Change, Operands

# A sum of ordinary roundings stays under this many times one of them, and one node's gain under _JUMP.
_ORDINARY = 16
_JUMP = 8
ADDITIONS = frozenset("Add Sub Sum".split())
# These turn a small value's relative error into a large absolute one, without adding to it.
_EXPOSING = frozenset("Div Reciprocal Log Sqrt Pow Mul".split())
# These pick or shrink elements. That can change a tensor's typical size, but magnifies nothing.
_SELECTING = frozenset(
    "Relu LeakyRelu PRelu Clip Min Max Where Gather GatherElements GatherND Slice Split Concat Pad ScatterND "
    "MaxPool ReduceMin ReduceMax Loop Scan If".split()
)


class Gain(NamedTuple):
    factor: float
    change: Change


class Cancellation(NamedTuple):
    node: Node
    operands: Operands
    factor: float


class Gains:
    def __init__(self, path: list[Change], fmt: Format, is_significant: bool) -> None:
        """`is_significant` says whether this rounding is a fair share of its probe's error."""
        self._path, self._rounding, self._is_significant = path, fmt.unit_roundoff, is_significant
        # The culprit's own gain is over one rounding of its inputs.
        self._gains = [
            Gain(change.error / (change.incoming if change.source else max(change.incoming, self._rounding)), change)
            for change in path
            if np.isfinite(change.incoming) and (change.incoming or not change.source)
        ]
        self.overall = path[-1].error / self._rounding if path else 0.0

    @cached_property
    def largest(self) -> Gain | None:
        """None if no node stands out."""
        gains = (gain for gain in self._gains if gain.change.node.op not in _SELECTING)
        gain = max(gains, key=lambda gain: gain.factor, default=None)
        return gain if gain and gain.factor >= _JUMP else None

    @property
    def is_magnified(self) -> bool:
        if self.overall < _ORDINARY:
            return False
        if self.largest:
            return self._is_significant or self.largest.factor >= _JUMP**2
        return self._is_significant and self.overall >= _JUMP * _ORDINARY

    def cancellation(self) -> Cancellation | None:
        top = self.largest
        if not (self.is_magnified and top):
            return None
        # In a long chain of modest gains, a subtraction is only one of many.
        peak = max((change.error for change in self._path if change.error < np.inf), default=0.0) / self._rounding
        least = max(_JUMP, min(64, top.factor / 8), min(peak, 1e9) ** (1 / 3))
        sums = [
            Cancellation(change.node, change.operands, factor)
            for factor, change in self._gains
            if change.node.op in SUMS and factor >= least and _may_cancel(change.node, change.operands)
        ]
        if sums:
            return max(sums, key=lambda found: found.factor)
        # A difference near zero looks harmless beside its tensor's other elements, until it is divided by.
        if top.change.node.op in _EXPOSING and top.change.operands:
            carried = max(abs(new - old) / abs(old) if old else 0.0 for new, old in top.change.operands)
            return self.source_of(carried, before=top.change)
        return None

    def source_of(self, relative_error: float, before: Change | None = None) -> Cancellation | None:
        """The addition whose cancelling terms can explain this error of one element, relative to itself."""
        if not relative_error >= _ORDINARY * self._rounding:
            return None
        earlier = self._path[: self._path.index(before) if before else None]
        candidates = [
            gain
            for gain in self._gains
            if gain.change in earlier
            and gain.change.node.op in ADDITIONS
            and gain.change.relative >= relative_error / 8
            and _may_cancel(gain.change.node, gain.change.relative_operands)
        ]
        if not candidates:
            return None
        # Any large sum has an element that cancels by chance, but only a real cancellation has much gain.
        change = max(candidates, key=lambda gain: gain.factor).change
        return Cancellation(change.node, change.relative_operands, change.relative / self._rounding)


def _may_cancel(node: Node, operands: Operands) -> bool:
    """Whether the terms are far larger than their sum. A reduction's terms are not known."""
    terms = [old for _, old in operands]
    total = terms[0] - terms[1] if node.op == "Sub" and len(terms) == 2 else sum(terms)
    return node.op not in ADDITIONS or max(map(abs, terms), default=0) > 4 * abs(total)
