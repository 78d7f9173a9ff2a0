"""Small values that are lost, although each alone would be excused.

A value near zero is measured against its neighbours, since it may be that small by chance. But chance puts few
values there. If many values of a positive output become zero, they were small by nature, and the output fails.

A probability is measured against a floor. What that excuses is no failure, but the report says what it is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..base import thresholds
from ..base.numerics.error import ratios
from ..base.numerics.formats import Array
from .population import count_distinct, rms, zeroed
from .soundness import Limits, Table, as_matrix


class Quantities(NamedTuple):
    """Each of a few columns is a quantity, and many columns are one. The arrays have an entry for each."""

    sizes: Array
    """Zero for one that has both signs, and so passes through zero."""
    limits: Array
    """The share of its values that may become zero."""

    @staticmethod
    def of(tables: Sequence[Table], limits: Limits) -> "Quantities | None":
        values, live = as_matrix(tables)
        limit = limits.whole
        if values.shape[1] >= thresholds.FEW_COLUMNS:
            # Features and maps have many values under one step of a coarse format.
            values, live, limit = values.reshape(-1, 1), live.reshape(-1, 1), limits.part
        values = zeroed(values, live)
        has_one_sign = (values > 0).any(0) != (values < 0).any(0)
        if not has_one_sign.any():
            return None
        with np.errstate(over="ignore"):
            sizes = np.where(has_one_sign, rms(values, live, 0).ravel(), 0)
        distinct = np.array([count_distinct(column) for column in values.T])
        return Quantities(sizes, max(limit, thresholds.LOST_SHARE) + thresholds.LOST_BY_CHANCE / distinct)

    def fits(self, table: Table) -> bool:
        """Another batch, or a slice for a repro, may have other columns."""
        return len(self.sizes) in (1, table.live.shape[2])

    def watched(self, table: Table) -> tuple[Array, Array]:
        """With a column for each quantity: which values must not become zero, and how many of them may."""
        count = len(self.sizes)
        magnitudes, live = np.abs(table.values).reshape(-1, count), (table.live & ~table.floored).reshape(-1, count)
        is_small = (magnitudes > thresholds.LOST_FROM * self.sizes) & (magnitudes < thresholds.LOST_UP_TO * self.sizes)
        return live & is_small, self.limits * live.sum(0)


class Zeros(NamedTuple):
    """The watched values that became zero. It adds up over batches."""

    counts: Array
    allowed: Array
    limits: Array
    """For each quantity."""
    in_sample: Array

    @staticmethod
    def of(got: Array, table: Table, quantities: Quantities) -> tuple["Zeros", Array]:
        """With the elements themselves."""
        watched, allowed = quantities.watched(table)
        lost = watched & (got.reshape(watched.shape) == 0)
        in_sample = lost.reshape(table.live.shape).any((1, 2))
        return Zeros(lost.sum(0), allowed, quantities.limits, in_sample), lost.reshape(got.shape)

    @staticmethod
    def joined(parts: Sequence["Zeros"]) -> "Zeros":
        counts, allowed, limits, in_sample = zip(*parts, strict=True)
        return Zeros(np.sum(counts, 0), np.sum(allowed, 0), limits[0], np.concatenate(in_sample))

    @property
    def ratio(self) -> float:
        """Zero within the limit: the few that chance explains say nothing of how near the output is to failing."""
        ratio = float(ratios(self.counts, self.allowed).max())
        return ratio if ratio > 1 else 0.0

    @property
    def worst(self) -> int:
        return int(ratios(self.counts, self.allowed).argmax())


def ruined_probabilities(distance: Array, table: Table) -> Array:
    """Those under their floor that have no digit left."""
    assert table.floors is not None
    magnitudes = np.abs(table.values)
    is_small = table.floored & (magnitudes > 0) & (magnitudes < table.floors)
    is_ruined = distance.reshape(magnitudes.shape) > thresholds.NO_DIGIT_LEFT * magnitudes
    return np.asarray(is_small & is_ruined).reshape(distance.shape)
