"""How one output fared, and one run. The tallies of batches add up to those of all the data."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..base.numerics.error import relative_norm
from ..base.numerics.formats import Array
from ..errors import NodeError
from ..graph.model import Values
from .losses import Zeros
from .metrics.metric import Metric
from .soundness import Tally

# What one non-finite value adds to a size: more than any finite error, and two are worse than one.
BEYOND = 1e30


class Worst(NamedTuple):
    ratio: float
    position: tuple[int, ...]
    got: Any
    reference: Any


class Excused(NamedTuple):
    """The probabilities that are ruined, which their floor excuses."""

    ruined: int
    beyond_the_tail: int
    """Those among them that are not tiny."""
    largest: Worst | None


class Totals(NamedTuple):
    """Of labels, the noise is how many are wrong and the signal how many there are."""

    counted: int
    compared: int
    """The elements that count, and have a finite reference."""
    noise: float
    signal: float
    """The sums of squares of the error and of the reference."""


@dataclass(frozen=True)
class Judgement:
    metrics: tuple[Metric, ...]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    """The backend's and the reference's."""
    is_real: bool
    row_ratios: Array
    """A row fails only if it fails every metric, so this is the least of their ratios."""
    totals: Totals
    outside: int
    worst: Worst | None
    excess: float
    """The sum of (ratio - 1)^2 over all that is outside."""
    figures: dict[Metric, Any] = field(default_factory=dict)
    tally: Tally | None = None
    """Under the default verdict, which has no metrics."""
    needed_atol: float = 0.0
    zeros: Zeros | None = None
    """If the default verdict watches values of one sign."""
    excused: Excused | None = None
    """If it measures probabilities against their floor."""

    @cached_property
    def ratio(self) -> float:
        """Over 1 is a failure."""
        if not self.is_real:
            return np.inf if self.outside else 0.0
        by_row = float(self.row_ratios.max(initial=0))
        if self.tally:
            return max(by_row, self._ratio_of_the_whole)
        pooled = [self.ratio_of(metric) for metric in self.metrics if metric.is_pooled]
        return min(pooled if len(pooled) == len(self.metrics) else [by_row, *pooled])

    @property
    def _ratio_of_the_whole(self) -> float:
        return max(part.ratio for part in (self.tally, self.zeros) if part)

    @property
    def size(self) -> float:
        """For searches to steer by. It is the ratio up to 1, and then grows with all that is outside.

        The worst element's ratio saturates once it is all wrong, and a share of right classes jumps.
        """
        if self.is_real and any(metric.jumps for metric in self.metrics):
            return min(self.l2, BEYOND)
        if self.tally:
            excess, whole = self.excess, self._ratio_of_the_whole
        elif self.is_real and all(metric.is_pooled for metric in self.metrics):
            excess, whole = 0.0, self.ratio
        else:
            excess, whole = self.excess, 0.0
        return min(self.ratio, 1) + float(excess + (min(max(whole, 1), BEYOND) - 1) ** 2) ** 0.5

    @property
    def l2(self) -> float:
        return relative_norm(self.totals.noise, self.totals.signal)

    @property
    def compared(self) -> int:
        return self.totals.compared

    @property
    def counted(self) -> int:
        return self.totals.counted

    def value(self, metric: Metric) -> float:
        return metric.value_of(self.figures[metric])

    def ratio_of(self, metric: Metric) -> float:
        return float(metric.ratios(np.float64(self.value(metric))))

    def by_row(self) -> Array:
        """Only the rows of an output that fails are over 1."""
        ratios = np.maximum(self.row_ratios, self.tally.by_row()) if self.tally else self.row_ratios
        if self.zeros:
            ratios = np.maximum(ratios, np.where(self.zeros.in_sample, self.zeros.ratio, 0))
        return ratios if self.ratio > 1 else np.minimum(ratios, 1)


def joined(parts: list[Judgement], first_rows: list[int]) -> Judgement:
    """The batches of one output as one. `first_rows` places each batch in the whole."""
    placed = list(zip(parts, first_rows, strict=True))
    worsts = (_moved(part.worst, row) for part, row in placed if part.worst)
    row_ratios = np.concatenate([part.row_ratios for part in parts])
    shapes = max(parts, key=lambda part: part.shapes[0] != part.shapes[1]).shapes
    if shapes[0] == shapes[1] and shapes[0]:
        shapes = ((len(row_ratios), *shapes[0][1:]),) * 2
    tallies = [part.tally.from_row(row) for part, row in placed if part.tally]
    zeros = [part.zeros for part in parts if part.zeros]
    is_real = all(part.is_real for part in parts)
    measured = parts[0].metrics if is_real else ()
    return replace(
        parts[0],
        shapes=shapes,
        is_real=is_real,
        row_ratios=row_ratios,
        totals=Totals(*map(sum, zip(*(part.totals for part in parts), strict=True))),
        figures={metric: metric.joined([part.figures[metric] for part in parts]) for metric in measured},
        outside=sum(part.outside for part in parts),
        worst=max(worsts, key=lambda worst: worst.ratio, default=None),
        excess=sum(part.excess for part in parts),
        tally=Tally.joined(tallies) if len(tallies) == len(parts) else None,
        needed_atol=max(part.needed_atol for part in parts),
        zeros=Zeros.joined(zeros) if len(zeros) == len(parts) else None,
        excused=_all_excused([(part.excused, row) for part, row in placed if part.excused]),
    )


def _all_excused(placed: list[tuple[Excused, int]]) -> Excused | None:
    if not placed:
        return None
    largest = (_moved(part.largest, row) for part, row in placed if part.largest)
    ruined = sum(part.ruined for part, _ in placed)
    beyond_the_tail = sum(part.beyond_the_tail for part, _ in placed)
    return Excused(ruined, beyond_the_tail, max(largest, key=lambda element: abs(element.reference), default=None))


def _moved(element: Worst, rows: int) -> Worst:
    position = element.position
    return element._replace(position=(position[0] + rows, *position[1:])) if position else element


@dataclass(frozen=True)
class Outcome:
    """How one run ended."""

    judgements: dict[str, Judgement]
    outputs: Values | None = None
    raised: NodeError | None = None

    @cached_property
    def ratio(self) -> float:
        """The worst error over its limit."""
        return np.inf if self.raised else float(max((j.ratio for j in self.judgements.values()), default=0.0))

    @property
    def fails(self) -> bool:
        return self.ratio > 1

    @property
    def fails_in_any_company(self) -> bool:
        """Whether no other batch can make up for this one, as it can under a pooled metric."""
        by_row = (j for j in self.judgements.values() if not (j.is_real and any(m.is_pooled for m in j.metrics)))
        return bool(self.raised) or any(j.row_ratios.max(initial=0) > 1 for j in by_row)

    @property
    def worst_output(self) -> str | None:
        """A changed label says nothing more once the scores fail too."""
        judged = self.judgements
        return max(judged, key=lambda n: (judged[n].ratio > 1, judged[n].is_real, judged[n].size), default=None)

    @property
    def size(self) -> float:
        if self.raised:
            return BEYOND**2
        return 0.0 if self.worst_output is None else self.judgements[self.worst_output].size

    @property
    def l2(self) -> float:
        return np.inf if self.raised else float(max((j.l2 for j in self.judgements.values()), default=0.0))

    def row_ratios(self, rows: int) -> Array:
        """For outputs that all have this many rows."""
        return np.full(rows, np.inf) if self.raised else np.max([j.by_row() for j in self.judgements.values()], 0)


def pooled(outcomes: list[Outcome]) -> Outcome:
    """Batches in order, as one run on all the data."""
    judged = [outcome.judgements for outcome in outcomes if outcome.judgements]
    rows = [max(len(j.row_ratios) for j in batch.values()) for batch in judged]
    starts = np.cumsum([0, *rows[:-1]]).tolist()
    whole = {name: joined([batch[name] for batch in judged], starts) for name in (judged[0] if judged else ())}
    return Outcome(whole, raised=next((outcome.raised for outcome in outcomes if outcome.raised), None))
