"""Some of the failing rows with their truth, for counterfactual runs in float64."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...base.numerics.error import as_tensor
from ...base.numerics.formats import Array
from ...base.search.budget import Budget
from ...data.dataset import Batch, Dataset
from ...errors import NodeError
from ...graph.declared import rounding_formats
from ...graph.model import Model, Values, declared_shape
from ..case import IN_FLOAT64, Case
from ..locate.screen import Batches
from .screening import Compared

_MOST_ROWS, _MOST_ELEMENTS, _MOST_BATCHES = 1000, 1 << 21, 100
# A wider input is a signal, not a table, and is rounded as a whole.
_MOST_COLUMNS = 512

Change = Callable[[Values], Values]
Results = list[Values | None]
"""The judged outputs of each piece, or None where the model stopped."""


class _Piece(NamedTuple):
    case: Case
    truth: Values
    rows: Array


class Sample:
    def __init__(self, compared: Compared, dataset: Dataset, batches: Batches, budget: Budget) -> None:
        self.model, self._compared, self.budget = compared.study.backend.model, compared, budget
        self.ranges: dict[str, tuple[Array, Array]] = {}
        """Each column's least and greatest finite value, in all the data."""
        self._pieces, chosen, can_join = list[_Piece](), None, compared.has_rows and is_one_table(self.model)
        for position, batch in enumerate(batches()):
            chosen = _chosen(compared, batch, can_join) if chosen is None else chosen
            start, stop = compared.starts[position : position + 2]
            if (rows := chosen[(chosen >= start) & (chosen < stop)]).size:
                truth = compared.truths[position]
                if compared.has_rows:
                    truth = {name: x[rows - start] for name, x in truth.items()}
                piece = _cut(batch, stop - start, rows - start, dataset) if compared.has_rows else batch
                self._pieces.append(_Piece(Case(compared.study, piece), truth, rows))
            self._widen_ranges(batch.feeds)
        self.rows = np.concatenate([piece.rows for piece in self._pieces])
        if can_join and all(
            len(p.case.batch.inputs_with(len(p.rows))) == len(p.case.batch.feeds) for p in self._pieces
        ):
            feeds, truth = joined([p.case.batch.feeds for p in self._pieces]), joined([p.truth for p in self._pieces])
            self._pieces = [_Piece(Case(compared.study, Batch(feeds)), truth, self.rows)]
        self.truth: Results = [piece.truth for piece in self._pieces]
        self.exact: Results = [_real(piece.case, piece.case.judged) for piece in self._pieces]

    def columns(self) -> Iterator[tuple[str, int | None]]:
        """Of the inputs that are rounded. None stands for all of an input."""
        for name in rounding_formats(self._pieces[0].case.batch.feeds, self.model):
            shapes = {piece.case.batch.feeds[name].shape[1:] for piece in self._pieces}
            shape = shapes.pop()
            is_table = not shapes and len(shape) == 1 and 1 < shape[0] <= _MOST_COLUMNS
            yield from ((name, index) for index in (range(shape[0]) if is_table else [None]))

    def missing_in(self, rows: Array) -> Iterator[tuple[str, int | None]]:
        """The columns that have no value in nearly all of these rows."""
        for name, place in self.columns() if self._compared.has_rows else ():
            values = [(piece.case.batch.feeds[name], len(piece.rows)) for piece in self._pieces]
            if all(x.ndim and len(x) >= count for x, count in values):
                cells = [x[:count].reshape(count, -1) if place is None else x[:count, [place]] for x, count in values]
                if np.concatenate([np.isnan(x).any(1) for x in cells])[rows].mean() > 0.9:
                    yield name, place

    def run(self, change: Change) -> Results:
        self.budget.spend()
        return [_in_float64(piece.case, change(piece.case.batch.feeds)) for piece in self._pieces]

    def fails(self, results: Results, against: Results | None = None) -> Array:
        """For each row, against the truth unless other results are given."""
        parts = []
        for (case, _, rows), got, wanted in zip(self._pieces, results, against or self.truth, strict=True):
            if got is None or wanted is None:
                parts.append(np.ones(len(rows), bool))
                continue
            outcome = case.assess(got, wanted)
            parts.append(outcome.row_ratios(len(rows)) > 1 if self._compared.has_rows else np.array([outcome.fails]))
        return np.concatenate(parts)

    def _widen_ranges(self, feeds: Values) -> None:
        for name in rounding_formats(feeds, self.model):
            values, is_finite = feeds[name], np.isfinite(feeds[name])
            axis = 0 if values.ndim == 2 and values.shape[1] <= _MOST_COLUMNS else None
            low = np.min(values, axis, where=is_finite, initial=np.inf)
            high = np.max(values, axis, where=is_finite, initial=-np.inf)
            was_low, was_high = self.ranges.get(name, (low, high))
            if np.shape(was_low) != np.shape(low):
                low, high, was_low, was_high = np.min(low), np.max(high), was_low.min(), was_high.max()
            self.ranges[name] = np.asarray(np.minimum(low, was_low)), np.asarray(np.maximum(high, was_high))


def _chosen(compared: Compared, first: Batch, can_join: bool) -> Array:
    """Evenly spread over the failing rows. If only all rows together fail, the worst ones."""
    size = sum(x.size for x in first.feeds.values() if isinstance(x, np.ndarray)) // compared.starts[1]
    most = int(np.clip(_MOST_ELEMENTS // max(size, 1), 4, _MOST_ROWS))
    rows = compared.failing if compared.failing.size else np.sort(np.argsort(-compared.ratios)[:most])
    if not can_join and len(np.unique(np.searchsorted(compared.starts, rows, "right"))) > _MOST_BATCHES:
        most = min(most, _MOST_BATCHES)
    return np.asarray(rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).round().astype(int)])


def is_one_table(model: Model) -> bool:
    """Whether any rows can be run together: every input has one free axis, the first, and all have the same."""
    shapes = [declared_shape(model.declared.get(name)) for name in model.graph.inputs]
    is_table = all(s and not isinstance(s[0], int) and all(isinstance(size, int) for size in s[1:]) for s in shapes)
    return is_table and len({shape[0] for shape in shapes if shape}) == 1


def joined(parts: Sequence[Values]) -> Values:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _cut(batch: Batch, real: int, rows: Array, dataset: Dataset) -> Batch:
    """A fixed batch size is filled up with the same rows."""
    size = _length(batch, real)
    names = batch.inputs_with(size)
    is_fixed = any(dataset.fixed_rows(name) for name in names)
    taken = np.resize(rows, size) if is_fixed else rows
    feeds = batch.feeds | {name: batch.feeds[name][taken] for name in names}
    return replace(batch, feeds=feeds, real_rows=len(rows) if len(rows) < len(taken) else None)


def _length(batch: Batch, real: int) -> int:
    """With the rows that fill it up."""
    lengths: Sequence[int] = [len(x) for x in batch.feeds.values() if isinstance(x, np.ndarray) and x.ndim]
    return real if batch.real_rows is None else min(length for length in lengths if length > real)


def _in_float64(case: Case, feeds: Values) -> Values | None:
    try:
        return _real(case, case.start(feeds).finish(case.rule(IN_FLOAT64)))
    except NodeError:
        return None


def _real(case: Case, outputs: Values) -> Values:
    return {name: as_tensor(case.target.real(outputs[name])) for name in case.study.judge.outputs}
