"""One pass over the data, which judges the backend against the truth and measures both halves of that gap."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...base.numerics.error import as_tensor, distances
from ...base.numerics.formats import Array, is_float
from ...base.progress import Progress
from ...data.dataset import Batch, Dataset
from ...errors import NodeError
from ...graph.model import Values
from ...judge.expected import Expected
from ...judge.judgement import Outcome
from ...judge.ledger import Ledger, scaled_by_head
from ..case import Case, Study
from ..locate.rows import independent_rows
from ..locate.screen import Batches, BatchResult, Runner, room_of
from .forms import parts_of, path_of
from .stream import TruthStream


class _Part(NamedTuple):
    batch: Batch
    result: BatchResult
    truth: Expected


@dataclass(frozen=True)
class Compared:
    study: Study
    """It judges only the outputs that the truth has, at their scale."""
    stream: TruthStream
    truths: list[Values]
    """For each batch."""
    verdict: Outcome
    """The backend against the truth."""
    export: Outcome
    """The reference against the truth."""
    run: Outcome
    """The backend against the reference."""
    starts: list[int]
    """Each batch's first row, and then the count of all. Where rows are not independent, a batch is one row."""
    ratios: Array
    """Of the verdict, for each such row."""
    has_rows: bool
    within_digits: int
    """If the truth was rounded to a few decimals, how many failing rows are no farther from it than that."""
    padded: Batch | None

    @property
    def failing(self) -> Array:
        return np.flatnonzero(self.ratios > 1)


def compare(
    study: Study, dataset: Dataset, batches: Batches, truth: Any, runner: Runner, progress: Progress
) -> Compared:
    results = runner(study, batches())
    first = next(results)
    case = Case(study, first[0], progress)
    outputs, label = case.judged, path_of(truth) or "The truth"
    stream = TruthStream(str(label), parts_of(truth, dataset, outputs, dataset.note), outputs, dataset.note)
    judge = replace(study.judge, outputs={name: study.judge.outputs[name] for name in stream.names})
    parts = _with_truth(itertools.chain([first], results), stream)
    judge, parts = scaled_by_head(judge, parts, lambda part: part.truth, lambda part: room_of(part.batch, part.result))
    study = replace(study, judge=judge)
    has_rows = independent_rows(case.on(study)) is not None
    verdicts, exports, runs, truths = Ledger(judge), Ledger(judge), Ledger(judge), []
    counts, near, padded = list[int](), list[Array](), None
    for batch, result, target in parts:
        progress("Screening batches", len(counts), None)
        study.backend.emulation.reference.unchecked.update(result.unchecked)
        rows = batch.rows_of(result.target.values)
        has_rows, padded = has_rows and bool(rows), batch if batch.real_rows else padded
        counts.append(batch.real_rows or rows or 1)
        truths.append(target.values)
        verdicts.add(result.outputs, target)
        exports.add(result.target.values, target)
        runs.add(result.outputs, result.target)
        near += [_within_digits(result.outputs, target, stream.step, counts[-1])] if stream.step else []
    stream.finish()
    verdict, counts = verdicts.whole(), counts if has_rows else [1] * len(counts)
    if has_rows:
        ratios = verdicts.row_ratios(verdict, counts)
    else:
        ratios = np.array([each.ratio if verdict.fails else min(each.ratio, 1) for each in verdicts.parts])
    starts = [0, *itertools.accumulate(counts)]
    near = near if has_rows else [np.array([each.all()]) for each in near]
    within = int((np.concatenate(near) & (ratios > 1)).sum()) if near else 0
    return Compared(
        study, stream, truths, verdict, exports.whole(), runs.whole(), starts, ratios, has_rows, within, padded
    )


def _with_truth(results: Iterator[tuple[Batch, BatchResult]], stream: TruthStream) -> Iterator[_Part]:
    """With only the outputs that the truth has, as tensors."""
    for batch, (target, outputs, unchecked) in results:
        target = target._replace(values={name: as_tensor(target.values[name]) for name in stream.names})
        if not isinstance(outputs, NodeError):
            outputs = {name: as_tensor(outputs[name]) for name in stream.names}
        yield _Part(batch, BatchResult(target, outputs, unchecked), target._replace(values=stream.take(target)))


def _within_digits(outputs: Values | NodeError, target: Expected, step: float, rows: int) -> Array:
    if isinstance(outputs, NodeError):
        return np.zeros(rows, bool)
    near = np.ones(rows, bool)
    for name, truth in target.values.items():
        got = target.real(outputs[name])
        close = got.shape == truth.shape and (distances(got, truth) <= 0.51 * step if is_float(truth) else got == truth)
        near &= np.broadcast_to(close, truth.shape).reshape(rows, -1).all(1)
    return near
