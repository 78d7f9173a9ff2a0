"""Whether different rows fail because of different nodes."""

from collections.abc import Sequence

import numpy as np

from ..experiment import Case
from ..graph.model import Model
from ..judge.judgement import Outcome
from ..numerics.formats import Array
from ..report import Culprit, NodeResult, RowGroup
from .bisect import Prober
from .screen import Placed

MAX_GROUPS = 4


def group_rows(
    prober: Prober, culprit: Culprit, nodes: Sequence[NodeResult], batches: Sequence[Placed]
) -> tuple[RowGroup, ...]:
    """The culprits of the failing rows of these batches, or nothing if they all have the same one.

    `prober` belongs to the first batch. Under drift each row has its own last straw, which says nothing.
    """
    if culprit.cause in ("accumulation", "quantization"):
        return ()
    case = prober.case
    found: dict[int, list[int]] = {case.model.by_name[culprit.node].index: []}
    for placed in batches:
        if placed.batch is not case.batch:
            other = Case(case.bench, placed.batch, case.progress)
            prober = Prober(other, other.whole())
        _assign(prober, placed.first_row, found)
    same_fault = _same_fault(case.model, culprit, nodes)
    rows_of: dict[str, list[int]] = {}
    for index, rows in found.items():
        rows_of.setdefault(culprit.node if index in same_fault else nodes[index].name, []).extend(rows)
    groups = [RowGroup(name, tuple(sorted(rows))) for name, rows in rows_of.items() if rows]
    return tuple(groups) if len(groups) > 1 else ()


def _same_fault(model: Model, culprit: Culprit, nodes: Sequence[NodeResult]) -> set[int]:
    """Ordinary roundings that meet the same magnifier are one fault, whichever comes first in a row."""
    if culprit.cause in ("overflow", "underflow", "kernel"):
        return set()
    magnifier = model.by_name[culprit.magnifier or culprit.node]
    feeding = (inner for node in model.ancestors(magnifier.top.outputs) for inner in node.walk())
    return {node.index for node in feeding if node is magnifier or not nodes[node.index].crosses}


def _assign(prober: Prober, first_row: int, found: dict[int, list[int]]) -> None:
    """A row belongs to the node whose probe first shows a tenth of its error, if that is a failure."""
    if prober.whole.raised or not prober.whole.fails:
        return
    rows = len(next(iter(prober.whole.judgements.values())).row_ratios)
    whole = prober.whole.row_ratios(rows)

    def shown(outcome: Outcome | None) -> Array:
        if outcome is None or not (outcome.judgements or outcome.raised):
            return np.zeros(rows, bool)
        return outcome.row_ratios(rows) >= whole / 10

    left = whole > 1
    known = iter(list(found))
    while left.any():
        index = next(known, None)
        if index is None:
            if len(found) >= MAX_GROUPS:
                return
            row = int(np.where(left, whole, 0).argmax())
            _, index = prober.boundary(lambda outcome, row=row: bool(shown(outcome)[row]))  # type: ignore[misc]
        explained = left & shown(prober.outcome(index)) & ~shown(prober.outcome(index - 1))
        found.setdefault(index, []).extend((first_row + np.flatnonzero(explained)).tolist())
        left &= ~explained
