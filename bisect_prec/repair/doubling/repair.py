"""Choosing which nodes and inputs of a pipeline become float64, and saying what that changes."""

import math
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...analysis.case import Case
from ...analysis.truth.sample import is_one_table, joined
from ...backends.backend import Backend
from ...base.numerics.error import as_tensor
from ...base.numerics.formats import Array, is_float
from ...base.phrases import counted
from ...base.search.budget import Budget, OutOfBudget
from ...data.dataset import Batch
from ...graph.export import export
from ...judge.judgement import Outcome
from ...report.fix import Doubled, Fix
from ..converted import Written
from ..draws import Division, Draw, Trial
from .digits import Search
from .pipeline import Constants, Pipeline

# The digits are fitted on about this many rows, and on as many of those that are wrong.
_FITTED_ROWS = 5000


class Choice(NamedTuple):
    nodes: frozenset[str]
    inputs: tuple[str, ...]
    constants: Constants


class Doubling:
    def __init__(self, case: Case, rows: int | None, seconds: float) -> None:
        """`rows` is how many the data has, if they are independent."""
        self._case, self._rows, self._pipeline = case, rows, Pipeline(case.model)
        self._budget = Budget("Restoring digits", seconds, case.progress)
        self._constants: Constants = self._pipeline.stored
        self._given: Draw | None = None
        self._held_out: tuple[int, int, int] | None = None
        self._fewest_wrong, self._refusal, self._finished = math.inf, "", True

    def choose(self, data: Division) -> Choice | None:
        self._given, seen = data.given, [data.given] if data.given in data.seen else data.seen

        def passes(choice: Choice) -> bool:
            return not any(draw.outcome(self._trial(choice)).fails for draw in seen)

        for nodes in self._pipeline.extents():
            choice = Choice(nodes, tuple(self._pipeline.float_inputs), self._constants)
            if not self._loads(choice):
                continue
            choice = choice if passes(choice) else self._refined(choice, seen)
            if not passes(choice):
                self._fewest_wrong = min(self._fewest_wrong, _wrong(self._trial(choice), data.given.cases()))
                continue
            for name in choice.inputs:
                fewer = choice._replace(inputs=tuple(other for other in choice.inputs if other != name))
                choice = fewer if passes(fewer) else choice
            self._constants = choice.constants
            if data.held_out:
                self._count_held_out(choice, data.held_out.draws[0])
            return choice
        return None

    def write(self, choice: Choice, path: Path) -> Written:
        export(self._pipeline.doubled(*choice)).save(path)
        return Written.opened(path, self._case.backend)

    def margin(self, choice: Choice, ratio: float) -> float:
        return 1

    def nothing(self, why: str | None = None) -> Fix:
        return replace(self._bare_result(), notes=(why or self._why_nothing(),))

    def _bare_result(self) -> Fix:
        return Fix(precision="float32", wide="float64", evaluations=self._budget.evaluations, finished=self._finished)

    def result(self, choice: Choice, written: Written) -> Fix:
        assert self._given
        stored = self._pipeline.stored
        changes = [_changed_labels(_as_it_is(case), written.trial(case)) for case in self._given.cases()]
        doubled = Doubled(
            inputs=choice.inputs,
            digits=sum(int((choice.constants[name] != values).sum()) for name, values in stored.items()),
            rows=self._rows,
            wrong_before=_wrong(_as_it_is, self._given.cases()),
            wrong_after=_wrong(written.trial, self._given.cases()),
            labels_changed=None if None in changes else sum(filter(None, changes)),
            held_out=self._held_out,
        )
        keep = tuple(node.name for node in self._pipeline.model.nodes if node.name in choice.nodes)
        return replace(self._bare_result(), keep=keep, doubled=doubled)

    def _trial(self, choice: Choice) -> Trial:
        return _trial_of(self._case.backend.node_by_node.for_file(self._pipeline.doubled(*choice)))

    def _loads(self, choice: Choice) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            reason = self.write(choice, Path(folder, "model.onnx")).failure(self._case, checker=False)
        self._refusal = self._refusal or reason or ""
        return reason is None

    def _refined(self, choice: Choice, seen: list[Draw]) -> Choice:
        if not (self._rows and self._pipeline.steps and is_one_table(self._case.model)):
            return choice
        table = self._table(self._trial(choice), [case for draw in seen for case in draw.cases()])
        search = Search(self._pipeline, choice.nodes, table, self._budget)
        try:
            return choice._replace(constants=search.refined(choice.constants, table.shapes()))
        except OutOfBudget:
            self._finished = False
            return choice

    def _table(self, trial: Trial, cases: list[Case]) -> Case:
        """One batch, with rows that are wrong and rows from all over the data."""
        stride, feeds, truths, taken = math.ceil((self._rows or 1) / _FITTED_ROWS), [], [], 0
        for case in cases:
            is_wrong = _wrong_rows(trial(case))
            rows = np.arange(0, len(is_wrong), stride)
            if taken < _FITTED_ROWS:
                rows, taken = np.union1d(rows, np.flatnonzero(is_wrong)[:_FITTED_ROWS]), taken + int(is_wrong.sum())
            feeds.append({name: x[rows] for name, x in case.batch.feeds.items()})
            truths.append({name: x[rows] for name, x in case.judged.items()})
        return Case(replace(cases[0].study, judge=cases[0].judge), Batch(joined(feeds), truth=joined(truths)))

    def _count_held_out(self, choice: Choice, held: Draw) -> None:
        rows = sum(len(_wrong_rows(_as_it_is(case))) for case in held.cases())
        self._held_out = rows, _wrong(_as_it_is, held.cases()), _wrong(self._trial(choice), held.cases())

    def _why_nothing(self) -> str:
        if not self._finished:
            return "Time ran out while the constants' lost digits were sought. Raise --budget."
        if self._given and self._fewest_wrong < math.inf:
            before = counted(_wrong(_as_it_is, self._given.cases()), "row" if self._rows else "batch")
            return (
                f"It fails on {before} as it is, and on {self._fewest_wrong:,} at best with float64 inputs and "
                "preprocessing. The export may have lost more, such as the digits of a tree's thresholds, or compute "
                "something else. Subtract an offset from any column of large values and train again, or loosen the "
                "tolerance."
            )
        if self._refusal:
            return f"onnxruntime cannot run its preprocessing in float64: {self._refusal}"
        return "None of its nodes has a float64 form."


def _trial_of(backend: Backend) -> Trial:
    return lambda case: case.as_deployed(backend.model, backend.rule(lambda node: backend.emulation))


def _as_it_is(case: Case) -> Outcome:
    return _trial_of(case.backend)(case)


def _wrong_rows(outcome: Outcome) -> Array:
    """One entry for a batch that stopped, or whose outputs do not share their rows."""
    ratios = [judgement.row_ratios for judgement in outcome.judgements.values()]
    return np.max(ratios, axis=0) > 1 if len(set(map(len, ratios))) == 1 else np.array([outcome.fails])


def _wrong(trial: Trial, cases: Iterable[Case]) -> int:
    return sum(int(_wrong_rows(trial(case)).sum()) for case in cases)


def _changed_labels(before: Outcome, after: Outcome) -> int | None:
    """Of the first output that holds labels, whether it is judged or not. None if there is none."""
    for name, value in (before.outputs or {}).items():
        if after.outputs and not is_float(labels := as_tensor(value)):
            rows = max(len(judgement.row_ratios) for judgement in after.judgements.values())
            return int((labels != as_tensor(after.outputs[name]))[:rows].sum())
    return None
