"""The default verdict: is this output broken, or only noisy?

1. An output is a table, whose columns are its last axis. An error is a relative L2 error.
2. The whole output may be off by the format's limit, and one row or column of a sample by a wider one.
3. A row or a column is measured against its own size, however large its neighbours are.
4. If it can be that small by chance, as one logit near zero is, it is measured against theirs.
5. Chance turns only a few values of a positive output into zero: see `losses`.
6. A probability is measured against at least 0.01, and a mask constant only against itself.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ..base import thresholds
from ..base.numerics.error import ratios, unravel
from ..base.numerics.formats import FORMATS, Array
from .population import Population, count_live, rms, sum_of_squares, zeroed

# The population is that of the first rows that hold this many elements.
BASIS_ELEMENTS = 1 << 23


class Limits(NamedTuple):
    whole: float
    part: float


# docs/tolerances.md has the sound and the broken models that these lie between. A part that is lost is off by 1.
LIMITS = {
    "float64": Limits(1e-9, 5e-9),
    "float32": Limits(5e-4, 2.5e-3),
    **dict.fromkeys(("tf32", "float16"), Limits(0.03, 0.15)),
    **dict.fromkeys(("bfloat16", "int8"), Limits(0.15, 0.75)),
    **{name: Limits(fmt.rtol, 0.75) for name, fmt in FORMATS.items() if name.startswith("float8")},
}


class Table(NamedTuple):
    """A reference output as [samples, rows, columns], without its axes of length 1."""

    values: Array
    live: Array
    """The elements that count and are finite. The others are zero."""
    floors: Array | None

    @property
    def floored(self) -> Array:
        return np.asarray(self.live & (self.floors is not None and self.floors > 0))


class Yardsticks(NamedTuple):
    """The sizes that the errors of some elements are measured against. All broadcast against the table."""

    live: Array
    samples: Array
    rows: Array
    columns: Array


class Part(NamedTuple):
    kind: Literal["row", "column"]
    position: tuple[int, ...]
    """Of its worst element, in the output."""
    error: float
    ratio: float


class Tally(NamedTuple):
    """It adds up over batches."""

    limits: Limits
    noise: Array
    signal: Array
    """Sums of squares, as [samples, kinds of element]."""
    part: Part
    """The worst."""
    by_step: bool = False
    """The samples are steps, and the worst of them counts."""

    @property
    def error(self) -> float:
        if self.by_step:
            return float(self._sample_errors().max(initial=0))
        # numpy sums a tall, thin array down its columns three times slower than column by column.
        noise, signal = (np.array([column.sum() for column in x.T]) for x in (self.noise, self.signal))
        return float(np.sqrt(ratios(noise, signal).max()))

    @property
    def ratio(self) -> float:
        return self.error / self.limits.whole

    def _sample_errors(self) -> Array:
        """A sample near zero is not blamed: its size is blended with the usual one, and a step's is at least half."""
        usual = self.signal.mean(0)
        signal = np.maximum(self.signal, usual / 4) if self.by_step else (self.signal + usual) / 2
        return np.asarray(np.sqrt(ratios(self.noise, signal).max(1)))

    def by_row(self) -> Array:
        """Each sample's part in a failure of the whole."""
        return self._sample_errors() / self.limits.whole if self.ratio > 1 else np.zeros(len(self.noise))

    def from_row(self, row: int) -> "Tally":
        position = self.part.position
        return self._replace(part=self.part._replace(position=(position[0] + row, *position[1:]))) if position else self

    @staticmethod
    def joined(tallies: Sequence["Tally"]) -> "Tally":
        limits, noise, signal, parts, by_step = zip(*tallies, strict=True)
        return Tally(
            limits[0],
            np.concatenate(noise),
            np.concatenate(signal),
            max(parts, key=lambda part: part.ratio),
            by_step[0],
        )


class Assessment(NamedTuple):
    tally: Tally
    by_row: Array
    """The ratio of each sample's worst part."""
    ratios: list[Array]
    """Those of all the parts."""


def table_of(values: Array, counted: Array, floors: Array | None) -> Table:
    inner = [length for length in values.shape[1:] if length != 1] or [1]
    shape = len(values) if values.ndim else 1, math.prod(inner[:-1]), inner[-1]
    live = np.reshape(counted & np.isfinite(values), shape)
    fits = floors is not None and floors.shape == values.shape
    return Table(zeroed(values.reshape(shape), live), live, np.reshape(floors, shape) if fits else None)  # type: ignore[arg-type]


def as_matrix(tables: Sequence[Table]) -> tuple[Array, Array]:
    """The first rows of the batches that have as many columns as the first, and which elements have no floor."""
    columns = tables[0].live.shape[2]
    alike = [table for table in tables if table.live.shape[2] == columns]

    def stacked(parts: list[Array]) -> Array:
        rows = np.concatenate([x.reshape(x.shape[0] * x.shape[1], columns) for x in parts])
        return rows[: BASIS_ELEMENTS // (columns or 1) + 1]

    return stacked([table.values for table in alike]), stacked([table.live & ~table.floored for table in alike])


@np.errstate(all="ignore")
def population_of(tables: Sequence[Table], limits: Limits | None = None) -> Population:
    values, live = as_matrix(tables)
    slack = min(thresholds.NO_DIGIT_LEFT / limits.part, thresholds.DEAD_CHANNEL_SLACK) if limits else 1
    return Population.of(values, live, slack)


def yardsticks_of(table: Table, population: Population | None) -> list[Yardsticks | None]:
    """For the ordinary elements, the mask constants, and the elements with a floor."""
    if population is None or len(population.columns) != table.live.shape[2]:
        population = population_of([table])
    floored = table.floored
    masks = table.live & ~floored & (np.abs(table.values) >= population.ceiling)
    ordinary = table.live & ~floored & ~masks
    return [
        _ordinary(zeroed(table.values, ordinary), ordinary, population) if ordinary.any() else None,
        _at_least(table.values, table.values, masks) if masks.any() else None,
        _at_least(table.values, table.floors, floored) if table.floors is not None and floored.any() else None,
    ]


def _ordinary(values: Array, live: Array, population: Population) -> Yardsticks:
    samples, flat = rms(values, live, (1, 2)), (-1, values.shape[2])
    rows = population.row_scales(values.reshape(flat), live.reshape(flat)).reshape(*values.shape[:2], 1)
    # A large sample has large errors in its small elements too.
    larger = np.maximum(samples / (population.size or np.inf), 1)
    return Yardsticks(live, samples, rows, np.maximum(rms(values, live, 1), larger * population.columns))


def _at_least(values: Array, floors: Array, live: Array) -> Yardsticks:
    values = np.where(live, np.maximum(np.abs(values), floors), 0)
    samples, rows, columns = (rms(values, live, axis) for axis in ((1, 2), 2, 1))
    return Yardsticks(live, samples, np.maximum(samples, rows), np.maximum(samples, columns))


def assess(distance: Array, table: Table, kinds: Sequence[Yardsticks | None], limits: Limits) -> Assessment:
    errors = distance.reshape(table.live.shape)
    noise, signal = np.zeros((2, len(errors), len(kinds)))
    # An infinity or a NaN that only one side has is wrong at any scale.
    wrong = np.where(np.isinf(errors), np.inf, 0) if np.isinf(errors.max(initial=0)) else np.zeros((len(errors), 1, 1))
    measured: list[tuple[Array, Array]] = [(wrong, errors)]
    for kind, sticks in enumerate(kinds):
        if sticks:
            own = zeroed(errors, sticks.live)
            noise[:, kind] = sum_of_squares(own, (1, 2)).ravel()
            signal[:, kind] = np.ravel(sticks.samples**2 * count_live(sticks.live, (1, 2)))
            measured += [
                (ratios(rms(own, sticks.live, axis), size), own)
                for axis, size in ((2, sticks.rows), (1, sticks.columns))
            ]
    parts, own = max(measured, key=lambda pair: pair[0].max(initial=0))
    error = float(parts.max(initial=0))
    is_row = parts.shape[2] == 1
    worst = np.where(parts == error, own, -1).argmax() if errors.size else 0
    part = Part("row" if is_row else "column", unravel(int(worst), distance.shape), error, error / limits.part)
    all_ratios = [parts / limits.part for parts, _ in measured]
    by_row = np.max([x.max((1, 2), initial=0) for x in all_ratios], 0)
    return Assessment(Tally(limits, noise, signal, part), by_row, all_ratios)
