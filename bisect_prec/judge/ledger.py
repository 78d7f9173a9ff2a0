"""Judging data that comes in parts, be they batches or stretches of steps. The first parts give the scale."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from ..base.numerics.formats import Array
from ..errors import NodeError
from ..graph.model import Values
from .expected import Expected
from .judge import Judge
from .judgement import Outcome, pooled

_Part = TypeVar("_Part")


def scaled_by_head(
    judge: Judge, parts: Iterator[_Part], expected_of: Callable[[_Part], Expected], room: Callable[[_Part], float]
) -> tuple[Judge, Iterator[_Part]]:
    """The judge at the scale of the first parts, and all the parts again, each freed once it is used.

    `room` is the fraction that a part takes of what may be held at once.
    """
    head, taken = deque[_Part](), 0.0
    for part in parts:
        head.append(part)
        taken += room(part)
        if taken > 1:
            break
    judge = judge.based_on([expected_of(part) for part in head])
    return judge, itertools.chain((head.popleft() for _ in range(len(head))), parts)


@dataclass
class Ledger:
    judge: Judge
    parts: list[Outcome] = field(default_factory=list)
    """Without their outputs."""

    def add(self, outputs: Values | NodeError, expected: Expected) -> Outcome:
        if isinstance(outputs, NodeError):
            outcome = Outcome({}, raised=outputs)
        else:
            outcome = self.judge.outcome(outputs, expected)
        self.parts.append(replace(outcome, outputs=None))
        return outcome

    def whole(self) -> Outcome:
        return pooled(self.parts)

    def row_ratios(self, whole: Outcome, rows: list[int]) -> Array:
        """`rows` counts those of each part."""
        if not whole.raised:
            return whole.row_ratios(sum(rows))
        # A part that raised has no judgement, so the whole lacks its rows.
        return np.concatenate([part.row_ratios(count) for part, count in zip(self.parts, rows, strict=True)])
