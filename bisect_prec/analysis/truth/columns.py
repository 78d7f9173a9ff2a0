"""Which input column's rounding does the harm, and whether an offset would end it. All by runs in float64."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...base.numerics.formats import Array, is_float
from ...graph.model import Values
from ...graph.types import FORMAT_OF_TYPE
from ...report import ColumnHarm
from .sample import Results, Sample

# A threshold, a mean or a weight that meets a value was rounded at about that value's size. Each of the three
# moves the result as half a step of the value would, or a little more.
_STEPS = (-2.0, -1.0, 1.0, 2.0)
# An offset is offered if it gains this factor of resolution, and leaves at most this share of the harm.
_LEAST_GAIN, _MOST_LEFT = 8, 0.25


class Column(NamedTuple):
    sample: Sample
    input: str
    place: int | None

    def harm(self, name: str, by_inputs: Array, by_export: Array) -> tuple[ColumnHarm, Array]:
        """With the rows that it explains: among those that rounded inputs break, and those wrong in float64."""
        rounded = by_inputs & self.sample.fails(self._run(self._rounded)) if by_inputs.any() else by_inputs
        within = by_export
        if by_export.any():
            within = by_export & ~self.sample.fails(_nearest(self.sample.truth, [self.sample.exact, *self._moved(0)]))
        (low, high), rows = self._range(), rounded | within
        step = float(FORMAT_OF_TYPE[self.sample.model.types[self.input]].spacing(max(abs(low), abs(high))))
        offset, left = self._offset(rows) if rows.any() else (None, None)
        fmt = FORMAT_OF_TYPE[self.sample.model.types[self.input]].name
        counts = int(rounded.sum()), int(within.sum())
        return ColumnHarm(name, self.input, self.place, fmt, low, high, step, *counts, offset, left), rows

    def _offset(self, rows: Array) -> tuple[float | None, int | None]:
        """A round number below the values, and how many of these rows would still be at risk without it."""
        low, high = self._range()
        if not 0 < _LEAST_GAIN * (high - low) < max(abs(low), abs(high)) < math.inf:
            return None, None
        unit = 10.0 ** math.floor(math.log10(high - low))
        offset = float(f"{math.floor(low / unit) * unit:.15g}")
        runs = [self._run(lambda x: self._rounded(x - offset) + offset), *self._moved(offset)]
        left = int((rows & np.any([self.sample.fails(run, self.sample.exact) for run in runs], axis=0)).sum())
        return (offset, left) if left <= _MOST_LEFT * rows.sum() else (None, None)

    def _range(self) -> tuple[float, float]:
        low, high = self.sample.ranges[self.input]
        if self.place is None or not low.ndim:
            return float(low.min(initial=np.inf)), float(high.max(initial=-np.inf))
        return float(low[self.place]), float(high[self.place])

    def _rounded(self, values: Array) -> Array:
        return FORMAT_OF_TYPE[self.sample.model.types[self.input]].round(values).astype(np.float64)

    def _moved(self, offset: float) -> list[Results]:
        """By steps of the format. A zero is exact in any format, and a sparse model takes it as missing."""
        spacing = FORMAT_OF_TYPE[self.sample.model.types[self.input]].spacing
        return [
            self._run(lambda x, steps=steps: x + steps * spacing(x - offset) * (x != 0))  # type: ignore[misc]
            for steps in _STEPS
        ]

    def _run(self, move: Callable[[Array], Array]) -> Results:
        @np.errstate(all="ignore")
        def change(feeds: Values) -> Values:
            values, where = np.array(feeds[self.input], np.float64), (...,) if self.place is None else (..., self.place)
            values[where] = move(values[where])
            return feeds | {self.input: values}

        return self.sample.run(change)


def _nearest(truths: Results, runs: list[Results]) -> Results:
    """As near to the truth as the runs' range comes, element by element."""
    nearest: Results = []
    for truth, *results in zip(truths, *runs, strict=True):
        assert truth is not None
        alike = [got for got in results if got and all(got[name].shape == x.shape for name, x in truth.items())]
        nearest.append({name: _within(x, np.stack([got[name] for got in alike])) for name, x in truth.items()})
    return nearest


def _within(truth: Array, runs: Array) -> Array:
    if is_float(truth):
        return np.where(np.isnan(truth), runs[0], np.clip(truth, runs.min(0), runs.max(0)))
    return np.where((runs == truth).any(0), truth, runs[0])
