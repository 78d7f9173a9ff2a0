"""Judging a whole data set on its outputs, batch by batch, and keeping the batches worth bisecting."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..data.dataset import Batch, Dataset
from ..errors import InputError, NodeError
from ..experiment import Bench, Case
from ..graph.model import Values
from ..judge.judge import Judge
from ..judge.judgement import Outcome, pooled
from ..judge.scales import Scales
from ..judge.soundness import BASIS_ELEMENTS
from ..numerics.error import as_tensor
from ..numerics.formats import Array
from ..progress import Progress
from ..settings import Settings
from .rows import independent_rows, shared_rows
from .undefined import has_unexplained_nan

KEPT_BATCHES = 12
# Without --batch-size, data is streamed once it has this many rows, or its widest tensor this many elements.
_MANY_ROWS, _MANY_ELEMENTS = 1 << 16, 1 << 25
_BATCH_ELEMENTS = 1 << 19
_TRIAL_ROWS = 7


class BatchResult(NamedTuple):
    expected: Values
    outputs: Values | None
    raised: NodeError | None
    unchecked: dict[str, str]
    scales: Scales


Runner = tuple[Executor, Callable[[Batch], BatchResult], int]
"""An executor, the function to submit to it, and how many batches it works on at once."""


class Placed(NamedTuple):
    batch: Batch
    first_row: int
    ratio: float


@dataclass
class Screening:
    judge: Judge
    outcome: Outcome = field(default_factory=lambda: Outcome({}))
    row_ratios: Array | None = None
    """None if some batch has no rows."""
    batches: int = 0
    samples: dict[str, bool] = field(default_factory=dict)
    """Whether each file or sample fails."""
    worst: list[Placed] = field(default_factory=list)
    """The worst batch, then a few other failing ones."""
    undefined: Batch | None = None
    padded: Batch | None = None


def run_batch(bench: Bench, batch: Batch) -> BatchResult:
    case = Case(bench, batch)
    try:
        expected = case.expected
    except InputError as error:
        raise InputError(f"{batch.label}: {error}") from error
    try:
        outputs = bench.subject.run_prefix(case.start(), len(bench.model.graph.nodes)).outputs
    except NodeError as error:
        return BatchResult(expected, None, error, dict(bench.unchecked), case.scales)
    return BatchResult(expected, outputs, None, dict(bench.unchecked), case.scales)


@contextmanager
def local_runner(bench: Bench) -> Iterator[Runner]:
    workers = min(os.cpu_count() or 1, 4)
    executor = ThreadPoolExecutor(workers)
    try:
        yield executor, partial(run_batch, bench), workers
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def results_of(batches: Iterable[Batch], runner: Runner) -> Iterator[tuple[Batch, BatchResult]]:
    """In order, with only a few batches in memory at a time."""
    executor, work, workers = runner
    pending: deque[tuple[Batch, Future[BatchResult]]] = deque()
    for batch in itertools.chain(batches, [None]):
        if batch:
            pending.append((batch, executor.submit(work, batch)))
        while len(pending) > (2 * workers if batch else 0):
            done, future = pending.popleft()
            yield done, future.result()


def batches_of(dataset: Dataset, bench: Bench, settings: Settings) -> Iterator[Batch]:
    for sample in dataset.samples():
        size = settings.batch_size or _streaming_size(sample, dataset, bench)
        yield from dataset.split(sample, size)


def _streaming_size(sample: Batch, dataset: Dataset, bench: Bench) -> int | None:
    """A batch size for data too large to trace at once, if a trial shows that its rows are independent."""
    free = [x for name, x in sample.feeds.items() if np.ndim(x) and dataset.fixed_rows(name) is None]
    rows = max(map(len, free), default=0)
    if rows <= 4 * _TRIAL_ROWS:
        return None
    trial = Case(bench, next(dataset.split(sample, _TRIAL_ROWS)))
    try:
        shapes = [np.shape(x) for step in trial.reference_steps() for x in step.outputs if isinstance(x, np.ndarray)]
    except InputError:
        return None
    per_row = max((np.prod(s) for s in shapes if s and s[0] % _TRIAL_ROWS == 0), default=0) // _TRIAL_ROWS or 1
    if (rows <= _MANY_ROWS and rows * per_row <= _MANY_ELEMENTS) or independent_rows(trial) != _TRIAL_ROWS:
        return None
    return max(int(_BATCH_ELEMENTS // per_row), 4)


def screen(bench: Bench, batches: Iterable[Batch], runner: Runner, progress: Progress) -> Screening:
    results = _with_progress(results_of(batches, runner), progress)
    head: deque[tuple[Batch, BatchResult]] = deque()
    held = 0
    for batch, result in results:
        head.append((batch, result))
        # Mapped inputs cost nothing to hold, but inputs read from many small files do.
        owned = [x for x in batch.feeds.values() if isinstance(x, np.ndarray) and x.flags.owndata]
        held += sum(as_tensor(value).size for value in (*result.expected.values(), *owned))
        if held > BASIS_ELEMENTS:
            break
    judge = bench.judge.based_on([_case_of(bench, *pair).target for pair in head])
    bench, screening = replace(bench, judge=judge), Screening(judge)
    outcomes: list[Outcome] = []
    ratios: list[Array | None] = []
    row = 0
    for batch, result in itertools.chain((head.popleft() for _ in range(len(head))), results):
        case = _case_of(bench, batch, result)
        bench.unchecked.update(result.unchecked)
        outcome = case.assess(result.outputs) if result.outputs else Outcome({}, raised=result.raised)
        outcomes.append(replace(outcome, outputs=None))
        rows = shared_rows(batch.feeds, case.judged)
        rows = rows and (batch.real_rows or rows)
        ratios.append(None if rows is None else outcome.row_ratios(rows))
        _remember(screening, Placed(batch, row, outcome.ratio), case)
        row += 1 if rows is None else rows
    screening.outcome = pooled(outcomes)
    raised = screening.outcome.raised
    if all(part is not None for part in ratios):
        # A batch that raised has no judgement, so the joined outcome lacks its rows.
        by_batch = [part for part in ratios if part is not None]
        screening.row_ratios = np.concatenate(by_batch) if raised else screening.outcome.row_ratios(row)
    return screening


def _case_of(bench: Bench, batch: Batch, result: BatchResult) -> Case:
    case = Case(bench, batch, expected=result.expected)
    case.scales = result.scales
    return case


def _with_progress(
    results: Iterator[tuple[Batch, BatchResult]], progress: Progress
) -> Iterator[tuple[Batch, BatchResult]]:
    for count, pair in enumerate(results):
        progress("Screening batches", count, None)
        yield pair


def _remember(screening: Screening, placed: Placed, case: Case) -> None:
    screening.batches += 1
    screening.samples[placed.batch.label] = screening.samples.get(placed.batch.label) or placed.ratio > 1
    if placed.batch.real_rows is not None:
        screening.padded = placed.batch
    if screening.undefined is None and has_unexplained_nan(case):
        screening.undefined = placed.batch
    worst, *others = sorted([*screening.worst, placed], key=lambda candidate: -candidate.ratio)
    # Both ends of the range of failures, since a different fault usually has a different size.
    others = [other for other in others if other.ratio > 1]
    if len(others) >= KEPT_BATCHES:
        del others[len(others) // 2]
    screening.worst = [worst, *others]
