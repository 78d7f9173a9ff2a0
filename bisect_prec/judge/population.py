"""Which rows and columns of an output have a scale of their own, and which are small only by chance.

Only ratios of values enter, and only distinct values count as evidence. So scaling an output by a power
of two, or repeating its rows, changes nothing.
"""

from typing import NamedTuple

import numpy as np

from ..base.numerics.formats import Array

# How often a sound output may have a part that seems to have a scale of its own. A few values show no
# scale, so there a large relative error fails more readily.
_CHANCE, _CHANCE_AMONG_FEW, _FEW = 1e-3, 0.02, 8
# A value this far below its neighbours is float64's own rounding of zero.
ZERO_ON_PAPER = 1e-14
_MASK_GAP, _COLUMN_GAP = 100, 30
# Training leaves a few channels of a wide vector this far below the others, where nothing reads them.
_CHANNELS, _DEAD = 64, 1e-4


class Population(NamedTuple):
    """What all the rows of an output say of each one."""

    ceiling: float
    """Larger values are mask constants."""
    size: float
    spread: float
    """The root mean square and the standard deviation of a large row."""
    chance: float
    """A row that is less likely than this has a scale of its own."""
    columns: Array
    """The size that each column is measured against."""
    is_few: bool

    @classmethod
    def of(cls, rows: Array, live: Array, slack: float = 1.0) -> "Population":
        """From a matrix, and the elements of it that count. A dead channel may be off by `slack` times more."""
        ceiling = _ceiling(np.abs(rows[live]))
        live = live & (np.abs(rows) < ceiling)
        rows = np.where(live, rows, 0)
        row_sizes, sizes = rms(rows, live, 1).ravel(), rms(rows, live, 0).ravel()
        size, distinct = _large(row_sizes), len(np.unique(_coarse(row_sizes[row_sizes > 0])))
        is_few = distinct * len(sizes) < _FEW
        chance, spreads = _CHANCE_AMONG_FEW if is_few else _CHANCE, _spreads(rows.T, live.T)
        apart = _chances(rows.T, live.T, sizes, spreads, size, _large(spreads)) * len(sizes) < chance
        if rows.min(initial=0) == 0 and (rows[live] == 0).any():
            # After a Relu, a column may be the tip of an ordinary one, and such tips come in every size.
            apart &= sizes <= _below_gap(sizes)
        columns = np.where(apart, sizes, np.maximum(sizes, size))
        if len(sizes) >= _CHANNELS:
            columns = np.where(columns < _DEAD * np.median(sizes), slack * columns, columns)
        return cls(ceiling, size, _large(_spreads(rows, live)), chance / max(distinct, 1), columns, is_few)

    def row_scales(self, rows: Array, live: Array) -> Array:
        """The size that each row of a matrix is measured against."""
        sizes = rms(rows, live, 1).ravel()
        apart = _chances(rows, live, sizes, _spreads(rows, live), self.size, self.spread) < self.chance
        return np.where(apart, sizes, np.maximum(sizes, self.size))


def rms(values: Array, live: Array, axis: int | tuple[int, ...]) -> Array:
    """Of values that are zero where they are not live."""
    squares = (values * values).sum(axis, keepdims=True)
    return np.asarray(np.sqrt(squares / np.maximum(live.sum(axis, keepdims=True), 1)))


@np.errstate(all="ignore")
def _chances(lines: Array, live: Array, sizes: Array, spreads: Array, size: float, spread: float) -> Array:
    """How likely each line is to be so small, if it were drawn like one of that size and spread.

    Its mean is that near zero with a chance of sizes / size, and its n values lie that close together with
    one of about (spreads / spread)^(n - 1). Values clipped to zero say nothing, and make the others likelier.
    """
    chances = np.where(sizes > ZERO_ON_PAPER * size, sizes / size, 1.0)
    small = np.flatnonzero((chances < 1) & (spreads < spread))
    nonzero, ordered = np.count_nonzero(lines[small], 1), np.sort(_coarse(lines[small]), 1)
    distinct = np.minimum(1 + np.count_nonzero(ordered[:, 1:] != ordered[:, :-1], 1), nonzero)
    count = np.maximum(distinct * (nonzero / live[small].sum(1)) ** 4, 1)
    chances[small] *= np.minimum(spreads[small] / spread * (1 + 4 / np.sqrt(count)), 1) ** (count - 1)
    return chances


def _spreads(lines: Array, live: Array) -> Array:
    means = lines.sum(1, keepdims=True) / np.maximum(live.sum(1, keepdims=True), 1)
    spreads = rms(np.where(live, lines - means, 0), live, 1).ravel()
    return np.where(spreads > 1e-12 * abs(means.ravel()), spreads, 0)


def _large(sizes: Array) -> float:
    """The 90th percentile of those that are not zero."""
    return float(np.quantile(sizes[sizes > 0], 0.9001, method="inverted_cdf")) if (sizes > 0).any() else 0.0


def _coarse(values: Array) -> Array:
    """To 24 bits, since BLAS gives a repeated row other last digits."""
    fractions, exponents = np.frexp(values)
    return np.asarray(np.ldexp(np.rint(fractions * 2.0**24), exponents))


def _below_gap(sizes: Array) -> float:
    """The largest size that has no other for a long way above it."""
    ordered = np.sort(sizes)
    return float(ordered[:-1][ordered[:-1] * _COLUMN_GAP < ordered[1:]].max(initial=0))


def _ceiling(magnitudes: Array) -> float:
    """Under a cluster of nearly equal values that stand far above all the others."""
    top = magnitudes.max(initial=0)
    others = magnitudes[(magnitudes < top / 4) & (magnitudes > 0)]
    if not others.size or others.max() * _MASK_GAP > top or len(np.unique(_coarse(others))) < _FEW:
        return np.inf
    # The ones of an identity matrix stand above float64's noise. Masks of -1e30 and more stand higher still.
    return np.inf if 1e-20 < others.max() / top < ZERO_ON_PAPER else float(top / 4)
