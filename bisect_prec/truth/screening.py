"""One pass over the data, which judges the subject against the truth and measures both halves of that gap."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.dataset import Batch, Dataset
from ..errors import NodeError
from ..experiment import Bench, Case
from ..graph.model import Values
from ..judge.judge import Expected
from ..judge.judgement import Outcome, pooled
from ..judge.soundness import BASIS_ELEMENTS
from ..locate.rows import independent_rows
from ..locate.screen import Batches, BatchResult, Runner
from ..numerics.error import as_tensor, distances
from ..numerics.formats import Array, is_float
from ..progress import Progress
from .forms import parts_of, path_of
from .stream import TruthStream


@dataclass(frozen=True)
class Compared:
    bench: Bench
    """It judges only the outputs that the truth has, at their scale."""
    stream: TruthStream
    truths: list[Values]
    """For each batch."""
    verdict: Outcome
    """The subject against the truth."""
    export: Outcome
    """The reference against the truth."""
    run: Outcome
    """The subject against the reference."""
    starts: list[int]
    """Each batch's first row, and then the count of all. Where rows are not independent, a batch is one row."""
    ratios: Array
    """Of the verdict, for each such row."""
    has_rows: bool
    farthest: float
    """The subject's largest distance from the truth."""
    padded: Batch | None

    @property
    def failing(self) -> Array:
        return np.flatnonzero(self.ratios > 1)


def compare(
    bench: Bench, dataset: Dataset, batches: Batches, truth: Any, runner: Runner, progress: Progress
) -> Compared:
    results = runner(bench, batches())
    first, result = next(results)
    outputs, label = {name: result.target.values[name] for name in bench.judge.outputs}, path_of(truth) or "The truth"
    stream = TruthStream(str(label), parts_of(truth, dataset, outputs, dataset.note), outputs, dataset.note)
    judge = replace(bench.judge, outputs={name: bench.judge.outputs[name] for name in stream.names})
    joined = _with_truth(itertools.chain([(first, result)], results), stream)
    head = _head(joined)
    bench = replace(bench, judge=judge.based_on([target for _, _, target in head]))
    has_rows = independent_rows(Case(bench, first).knowing(head[0][1].target)) is not None
    verdicts, exports, runs, truths = [], [], [], []
    counts, farthest, padded = list[int](), 0.0, None
    for batch, result, target in itertools.chain((head.pop(0) for _ in range(len(head))), joined):
        progress("Screening batches", len(counts), None)
        bench.subject.emulation.reference.unchecked.update(result.unchecked)
        rows = batch.rows_of(result.target.values)
        has_rows, padded = has_rows and bool(rows), batch if batch.real_rows else padded
        counts.append(batch.real_rows or rows or 1)
        truths.append(target.values)
        verdicts.append(_judged(bench, result.outputs, target))
        exports.append(_judged(bench, result.target.values, target))
        runs.append(_judged(bench, result.outputs, result.target))
        farthest = max(farthest, _farthest(result.outputs, target))
    stream.finish()
    verdict, counts = pooled(verdicts), counts if has_rows else [1] * len(counts)
    if not has_rows:
        ratios = np.array([each.ratio if verdict.fails else min(each.ratio, 1) for each in verdicts])
    elif verdict.raised:  # a batch that raised has no judgement, so the joined outcome lacks its rows
        ratios = np.concatenate([each.row_ratios(rows) for each, rows in zip(verdicts, counts, strict=True)])
    else:
        ratios = verdict.row_ratios(sum(counts))
    starts = [0, *itertools.accumulate(counts)]
    return Compared(
        bench, stream, truths, verdict, pooled(exports), pooled(runs), starts, ratios, has_rows, farthest, padded
    )


def _with_truth(
    results: Iterator[tuple[Batch, BatchResult]], stream: TruthStream
) -> Iterator[tuple[Batch, BatchResult, Expected]]:
    """A ZipMap becomes a matrix once, for all three comparisons."""
    for batch, (target, outputs, unchecked) in results:
        target = target._replace(values={name: as_tensor(target.values[name]) for name in stream.names})
        if not isinstance(outputs, NodeError):
            outputs = {name: as_tensor(outputs[name]) for name in stream.names}
        yield batch, BatchResult(target, outputs, unchecked), target._replace(values=stream.take(target))


def _head(joined: Iterator[tuple[Batch, BatchResult, Expected]]) -> list[tuple[Batch, BatchResult, Expected]]:
    """The first results, from which the judge takes its scale."""
    head, held = [], 0
    for batch, result, target in joined:
        head.append((batch, result, target))
        held += sum(np.size(x) for x in (*target.values.values(), *batch.feeds.values()) if isinstance(x, np.ndarray))
        if held > BASIS_ELEMENTS:
            break
    return head


def _judged(bench: Bench, outputs: Values | NodeError, target: Expected) -> Outcome:
    if isinstance(outputs, NodeError):
        return Outcome({}, raised=outputs)
    return replace(bench.judge.outcome(outputs, target), outputs=None)


def _farthest(outputs: Values | NodeError, target: Expected) -> float:
    if isinstance(outputs, NodeError):
        return np.inf
    pairs = [(target.real(outputs[name]), truth) for name, truth in target.values.items()]
    if any(got.shape != truth.shape or (not is_float(truth) and (got != truth).any()) for got, truth in pairs):
        return np.inf
    return max((float(distances(got, truth).max(initial=0)) for got, truth in pairs if is_float(truth)), default=0.0)
