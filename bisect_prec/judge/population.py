"""Which rows and columns of an output have a scale of their own, and which are small only by chance.

Only ratios of values enter, and only distinct values count as evidence. So scaling an output by a power
of two, or repeating its rows, changes nothing. A line is a row or a column, and values that are not live are zero.
"""

from typing import NamedTuple

import numpy as np

from ..base import thresholds
from ..base.numerics.formats import Array


class Lines(NamedTuple):
    """The rows of a matrix."""

    values: Array
    live: Array
    sizes: Array
    spreads: Array
    """The root mean square and the standard deviation of each."""

    @classmethod
    def of(cls, values: Array, live: Array) -> "Lines":
        means = values.sum(1, keepdims=True) / np.maximum(count_live(live, 1), 1)
        spreads = rms(zeroed(values - means, live), live, 1).ravel()
        varies = spreads > thresholds.CONSTANT_LINE * abs(means.ravel())
        return cls(values, live, rms(values, live, 1).ravel(), np.where(varies, spreads, 0))

    @np.errstate(all="ignore")
    def chances(self, size: float, spread: float) -> Array:
        """How likely each line is to be so small, if it were drawn like one of that size and spread.

        Its mean is that near zero with a chance of sizes / size. Each of its other n - 1 values is that near
        the mean with a chance of about spreads / spread.
        """
        chances = np.where(self.sizes > thresholds.ZERO_ON_PAPER * size, self.sizes / size, 1.0)
        small = np.flatnonzero((chances < 1) & (self.spreads < spread))
        count = _evidence(self.values[small], self.live[small])
        margin = 1 + thresholds.SPREAD_ERROR / np.sqrt(count)
        near_the_mean = np.minimum(self.spreads[small] / spread * margin, 1)
        chances[small] *= near_the_mean ** (count - 1)
        return chances


class Population(NamedTuple):
    """What all the rows of an output say of each one."""

    ceiling: float
    """Larger values are mask constants."""
    size: float
    spread: float
    """Those of a large row."""
    chance: float
    """A row that is less likely than this has a scale of its own."""
    columns: Array
    """The size that each column is measured against."""
    is_few: bool

    @classmethod
    def of(cls, values: Array, live: Array, slack: float = 1.0) -> "Population":
        """From a matrix, and the elements of it that count. A dead channel may be off by `slack` times more."""
        magnitudes = np.abs(zeroed(values, live))
        ceiling = _ceiling(magnitudes)
        live = live & (magnitudes < ceiling)
        values = zeroed(values, live)
        rows, columns = Lines.of(values, live), Lines.of(values.T, live.T)
        distinct_rows = count_distinct(rows.sizes[rows.sizes > 0])
        is_few = distinct_rows * len(columns.sizes) < thresholds.FEW_FOR_A_SCALE
        false_scale = thresholds.FALSE_SCALE_AMONG_FEW if is_few else thresholds.FALSE_SCALE
        size = _large(rows.sizes)
        return cls(
            ceiling,
            size,
            _large(rows.spreads),
            chance=false_scale / max(distinct_rows, 1),
            columns=_with_slack_for_dead_channels(_column_scales(columns, size, false_scale), columns.sizes, slack),
            is_few=is_few,
        )

    def row_scales(self, values: Array, live: Array) -> Array:
        """The size that each row of a matrix is measured against."""
        rows = Lines.of(values, live)
        has_own_scale = rows.chances(self.size, self.spread) < self.chance
        return np.where(has_own_scale, rows.sizes, np.maximum(rows.sizes, self.size))


def rms(values: Array, live: Array, axis: int | tuple[int, ...]) -> Array:
    return np.asarray(np.sqrt(sum_of_squares(values, axis) / np.maximum(count_live(live, axis), 1)))


def sum_of_squares(values: Array, axis: int | tuple[int, ...]) -> Array:
    """With the summed axes kept. It makes no array of the squares."""
    axes, summed = list(range(values.ndim)), np.atleast_1d(axis).tolist()
    sums = np.einsum(values, axes, values, axes, [each for each in axes if each not in summed])
    return np.expand_dims(sums, summed)


def zeroed(values: Array, live: Array) -> Array:
    """Where they are not live. It is no copy if all are."""
    return values if live.all() else np.where(live, values, 0)


def count_live(live: Array, axis: int | tuple[int, ...]) -> Array:
    """Summing booleans is slow, and mostly they are all true."""
    if live.all():
        return np.asarray(np.prod(np.take(live.shape, axis)))
    return np.asarray(live.sum(axis, keepdims=True))


def count_distinct(values: Array) -> int:
    """Sorting is many times quicker than the hashing of np.unique."""
    ordered = np.sort(_coarse(values))
    return int(np.count_nonzero(ordered[1:] != ordered[:-1])) + min(ordered.size, 1)


def _column_scales(columns: Lines, size: float, false_scale: float) -> Array:
    sizes = columns.sizes
    has_own_scale = columns.chances(size, _large(columns.spreads)) * len(sizes) < false_scale
    is_clipped = columns.values.min(initial=0) == 0 and (columns.values[columns.live] == 0).any()
    if is_clipped:
        # After a Relu, a column may be the tip of an ordinary one, and such tips come in every size.
        has_own_scale &= sizes <= _below_a_gap(sizes)
    return np.where(has_own_scale, sizes, np.maximum(sizes, size))


def _with_slack_for_dead_channels(scales: Array, sizes: Array, slack: float) -> Array:
    if len(sizes) < thresholds.WIDE_VECTOR:
        return scales
    median = np.sort(sizes)[[(len(sizes) - 1) // 2, len(sizes) // 2]].mean()  # np.median would import numpy.ma
    is_dead = scales < thresholds.DEAD_CHANNEL * median
    return np.where(is_dead, slack * scales, scales)


def _evidence(lines: Array, live: Array) -> Array:
    """How many independent values each line is worth. Those clipped to zero make the others likelier."""
    nonzero = np.count_nonzero(lines, 1)
    ordered = np.sort(_coarse(lines), 1)
    changes = np.count_nonzero(ordered[:, 1:] != ordered[:, :-1], 1)
    distinct = np.minimum(1 + changes, nonzero)
    unclipped = nonzero / count_live(live, 1).ravel()
    return np.asarray(np.maximum(distinct * unclipped**thresholds.CLIPPED_EVIDENCE, 1))


def _large(sizes: Array) -> float:
    positive = sizes[sizes > 0]
    return float(np.quantile(positive, thresholds.LARGE_ROW, method="inverted_cdf")) if positive.size else 0.0


def _coarse(values: Array) -> Array:
    """To 24 bits, since BLAS gives a repeated row other last digits."""
    dropped = 53 - 24
    bits = np.asarray(values, np.float64).view(np.int64) + (1 << dropped - 1)
    bits &= -1 << dropped
    return np.asarray(bits.view(np.float64))


def _below_a_gap(sizes: Array) -> float:
    """The largest size that has no other for a long way above it."""
    ordered = np.sort(sizes)
    lower, upper = ordered[:-1], ordered[1:]
    return float(lower[lower * thresholds.COLUMN_GAP < upper].max(initial=0))


def _ceiling(magnitudes: Array) -> float:
    """Under a cluster of nearly equal values that stand far above all the others, if there is one."""
    top = magnitudes.max(initial=0)
    ceiling = float(top / thresholds.MASK_CLUSTER)
    is_under = magnitudes < ceiling
    if (is_under & (magnitudes * thresholds.MASK_GAP > top)).any():
        return np.inf
    others = magnitudes[is_under & (magnitudes > 0)]
    if not others.size:
        return np.inf
    others_are_noise = thresholds.MASK_BEYOND_NOISE < others.max() / top < thresholds.ZERO_ON_PAPER
    if others_are_noise or count_distinct(others) < thresholds.FEW_FOR_A_SCALE:
        return np.inf
    return ceiling
