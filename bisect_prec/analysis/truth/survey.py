"""An analysis against the truth: who is to blame for each failing row, and which batch is worth bisecting."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...base.numerics.formats import Array
from ...base.phrases import number
from ...base.search.budget import Budget, OutOfBudget
from ...data.dataset import Batch
from ...graph.declared import as_declared
from ...graph.model import Values
from ...judge.judgement import Outcome
from ...report import ColumnHarm, Gap, Truth
from ..case import Case
from ..investigate import investigate
from ..investigation import Investigation
from ..locate.screen import Placed, Screening
from ..survey import Survey
from ..wording.notes import MIXED_ROWS
from .columns import Column
from .forms import path_of
from .sample import Sample
from .screening import compare

# A column that explains less of the failing rows is not named.
_LEAST_SHARE = 0.05


class _Blame(NamedTuple):
    """Which of the examined rows each part is to blame for."""

    sample: Sample
    arithmetic: Array
    inputs: Array
    export: Array


class TruthSurvey(Survey):
    def __init__(self, inner: Survey) -> None:
        """The inner survey only hands out the batches."""
        super().__init__(inner.study, inner.dataset, inner.settings, inner.runner, inner.progress)
        self._inner = inner
        self._compared = compare(
            self.study, self.dataset, self.batches, self.settings.truth, self.runner, self.progress
        )
        self._budget = Budget("Testing columns", self.settings.budget, self.progress)
        self._blame = self._blamed() if self._compared.verdict.fails else None

    def batches(self) -> Iterator[Batch]:
        return self._inner.whole_batches()

    def batches_to_pass(self) -> Iterator[Batch]:
        return (replace(batch, truth=truth) for batch, truth in zip(self.batches(), self._compared.truths, strict=True))

    def _blamed(self) -> _Blame:
        sample = Sample(self._compared, self.dataset, self.batches, Budget("Testing rows", progress=self.progress))
        wrong_as_received = sample.fails(sample.run(lambda feeds: as_declared(feeds, sample.model)))
        wrong_as_given = sample.fails(sample.exact)
        sample.budget = self._budget
        return _Blame(
            sample, ~wrong_as_received, wrong_as_received & ~wrong_as_given, wrong_as_received & wrong_as_given
        )

    @property
    def _is_arithmetic(self) -> bool:
        return bool(self._blame and self._blame.arithmetic.any())

    @cached_property
    def screening(self) -> Screening:
        """The batch with the worst row that arithmetic breaks, or else with the worst row of all."""
        compared, blame = self._compared, self._blame
        rows = blame.sample.rows[blame.arithmetic] if blame and self._is_arithmetic else np.arange(compared.starts[-1])
        position = int(np.searchsorted(compared.starts, rows[compared.ratios[rows].argmax()], "right")) - 1
        start = compared.starts[position]
        batch = replace(next(itertools.islice(self.batches(), position, None)), first_row=start)
        batch = self._for_arithmetic(batch, position) if self._is_arithmetic else batch
        return Screening(
            compared.study,
            self.batches,
            self.progress,
            [Placed(batch, start)],
            compared.verdict,
            padded=compared.padded,
        )

    def _for_arithmetic(self, batch: Batch, position: int) -> Batch:
        """With its inputs rounded beforehand, so that no node is blamed for that.

        Where the library rounds as the subject does, a row differs from float64 and is right. A harmless row
        takes its place, which leaves the others their numbers.
        """
        compared = self._compared
        batch = replace(batch, feeds=as_declared(batch.feeds, compared.study.backend.model))
        if not compared.has_rows:
            return batch
        case, (start, stop) = Case(compared.study, batch, self.progress), compared.starts[position : position + 2]
        differs = case.whole().row_ratios(stop - start) > 1
        is_right = differs & (compared.ratios[start:stop] <= 1)
        if not is_right.any():
            return batch
        rows = np.arange(batch.rows_of(case.judged) or 0)
        rows[np.flatnonzero(is_right)] = np.argmin(differs + is_right.astype(int))
        return replace(
            batch, feeds=batch.feeds | {name: batch.feeds[name][rows] for name in batch.inputs_with(len(rows))}
        )

    def investigation(self, with_shares: bool) -> Investigation:
        compared = self._compared
        found = investigate(self.screening, self.settings, with_shares, with_blame=self._is_arithmetic)
        report = found.report
        truth, is_complete = self._truth()
        report = replace(
            report,
            # A node without a float64 function leaves no gap in this verdict.
            verdict="inconclusive" if report.undefined else "fail" if compared.verdict.fails else "pass",
            rows=compared.starts[-1] if compared.has_rows else None,
            failing_rows=tuple(compared.failing.tolist()) if compared.has_rows else None,
            first_crossing=report.first_crossing if report.culprit else None,
            only_order_differs=False,
            truth=truth,
            steps_were_searched=self.screening.case.program.is_stepped,
            notes=(*self._notes(is_complete), *report.notes),
        )
        return found._replace(report=report)

    def _truth(self) -> tuple[Truth, bool]:
        compared, blame, path = self._compared, self._blame, path_of(self.settings.truth)
        truth = Truth(str(path) if path else None, self._gap(compared.export), self._gap(compared.run))
        if blame is None:
            return truth, True
        by_export, by_inputs, by_arithmetic = (int(x.sum()) for x in (blame.export, blame.inputs, blame.arithmetic))
        truth = replace(truth, by_export=by_export, by_inputs=by_inputs, by_arithmetic=by_arithmetic)
        try:
            columns, explained = self._columns(blame, blame.export)
            if 0 < 2 * (explained & blame.export).sum() < blame.export.sum():
                # Any wrong result may lie between two leaves of a tree, so a minority proves nothing.
                columns, explained = self._columns(blame, np.zeros_like(blame.export))
        except OutOfBudget:
            return truth, False
        unexplained = blame.export & ~explained
        gaps = (
            [self.dataset.column_name(*column) for column in blame.sample.missing_in(unexplained)]
            if unexplained.any()
            else []
        )
        return replace(truth, columns=columns, unexplained=int(unexplained.sum()), missing=tuple(gaps)), True

    def _columns(self, blame: _Blame, by_export: Array) -> tuple[tuple[ColumnHarm, ...], Array]:
        """The most harmful first, with the rows that they explain."""
        columns, explained, suspects = list[ColumnHarm](), np.zeros_like(by_export), (blame.inputs | by_export).sum()
        for name, place in blame.sample.columns() if suspects else ():
            harm, rows = Column(blame.sample, name, place).harm(
                self.dataset.column_name(name, place), blame.inputs, by_export
            )
            if rows.sum() >= _LEAST_SHARE * suspects:
                columns, explained = [*columns, harm], explained | rows
        return tuple(sorted(columns, key=lambda column: -column.rounded - column.within_steps)), explained

    def _gap(self, outcome: Outcome) -> Gap:
        if outcome.raised:
            return Gap(None, np.inf, np.inf)
        name, has_rows = outcome.worst_output, self._compared.has_rows
        rows = int((outcome.row_ratios(self._compared.starts[-1]) > 1).sum()) if has_rows else None
        return Gap(name, outcome.judgements[name].l2 if name else np.inf, outcome.ratio, rows)

    def _notes(self, is_complete: bool) -> Iterator[str]:
        compared, step = self._compared, self._compared.stream.step
        if compared.within_digits:
            yield (
                f"The truth seems rounded to {number(step)}, which alone could explain {compared.within_digits:,} of "
                f"the failures. Save more digits, or pass --atol {step:g}."
            )
        if not is_complete:
            yield "Time ran out before every column was tested, so none is named. Raise --budget."
        if not compared.has_rows and compared.truths[1:]:
            yield MIXED_ROWS
        start = self.screening.worst[0].first_row
        place = f"from row {start:,}" if compared.has_rows else f"number {start:,}"
        batch = f", on the batch {place}" if compared.truths[1:] else ""
        yield f"The library gives only its outputs, so the tree compares each node with float64{batch}."

    def truth_of(self, rows: Array | None) -> Values:
        compared = self._compared
        if rows is None:
            values = compared.truths[self.screening.worst[0].first_row]
        else:
            spans = list(zip(compared.truths, compared.starts, compared.starts[1:], strict=False))
            values = {
                name: np.concatenate([part[name][rows[(rows >= a) & (rows < b)] - a] for part, a, b in spans])
                for name in compared.stream.names
            }
        return {name: compared.stream.as_given(name, x) for name, x in values.items()}
