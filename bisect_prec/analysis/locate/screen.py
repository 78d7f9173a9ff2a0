"""Judging a whole data set on its outputs, batch by batch, and keeping the batches worth bisecting."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ...base.numerics.error import as_tensor
from ...base.numerics.formats import Array
from ...base.progress import Progress
from ...data.dataset import Batch, Dataset
from ...errors import InputError, NodeError, having_to_load
from ...graph.model import Values
from ...judge.expected import Expected
from ...judge.judgement import Outcome
from ...judge.ledger import Ledger, scaled_by_head
from ...judge.soundness import BASIS_ELEMENTS
from ..case import Case, Study
from .maps import is_maps, target_without_maps, without_maps
from .rows import independent_rows
from .trace import Trace, trace
from .undefined import has_unexplained_nan

KEPT_BATCHES = 12
# Without --batch-size, data is streamed once it has this many rows, or its widest tensor this many elements.
_MANY_ROWS, _MANY_ELEMENTS = 1 << 16, 1 << 25
_BATCH_ELEMENTS = 1 << 19
_BASIS_ROWS = 1 << 17
_TRIAL_ROWS = 7
# A ZipMap's row is a Python dict, which costs as much time and memory as this many elements.
_MAP_ELEMENTS = 256


class BatchResult(NamedTuple):
    target: Expected
    outputs: Values | NodeError
    unchecked: dict[str, str]


Results = Iterator[tuple[Batch, BatchResult]]
Runner = Callable[[Study, Iterable[Batch]], Results]
Batches = Callable[[], Iterator[Batch]]


class Placed(NamedTuple):
    batch: Batch
    first_row: int = 0
    ratio: float = 0.0


@dataclass
class Screening:
    study: Study
    """Its judge has the scale of all the data."""
    all_batches: Batches
    progress: Progress
    worst: list[Placed] = field(default_factory=list)
    """The worst batch, then a few other failing ones."""
    outcome: Outcome | None = None
    """None for a lone batch, which the trace runs."""
    row_ratios: Array | None = None
    """None if some batch has no rows."""
    batches: int = 1
    samples: dict[str, bool] = field(default_factory=dict)
    """Whether each file or sample fails."""
    undefined: Batch | None = None
    padded: Batch | None = None
    traced: Trace | None = None
    """Of `case`, if the survey needed that already."""

    @cached_property
    def case(self) -> Case:
        return Case(self.study, self.worst[0].batch, self.progress)

    def case_of(self, placed: Placed) -> Case:
        return self.case if placed is self.worst[0] else Case(self.study, placed.batch, self.progress)


def run_batch(study: Study, batch: Batch) -> BatchResult:
    case = Case(study, batch)
    try:
        target = target_without_maps(case)
    except InputError as error:
        raise InputError(f"{batch.label}: {error}") from error
    try:
        with having_to_load():
            outputs: Values | NodeError = without_maps(case.backend.outputs(case.start(), batch, case.judged))
    except NodeError as error:
        outputs = error
    return BatchResult(target, outputs, dict(case.emulation.reference.unchecked))


def run_here(study: Study, batches: Iterable[Batch]) -> Results:
    if study.backend.implementation:  # a recording is read in turn, and a function may not be thread-safe
        yield from ((batch, run_batch(study, batch)) for batch in batches)
        return
    workers = min(os.cpu_count() or 1, 4)
    executor = ThreadPoolExecutor(workers)
    try:
        yield from in_order(batches, executor, partial(run_batch, study), workers)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def in_order(
    batches: Iterable[Batch], executor: Executor, work: Callable[[Batch], BatchResult], workers: int
) -> Results:
    """With only a few batches in memory at a time."""
    pending: deque[tuple[Batch, Future[BatchResult]]] = deque()
    for batch in itertools.chain(batches, [None]):
        if batch:
            pending.append((batch, executor.submit(work, batch)))
        while len(pending) > (2 * workers if batch else 0):
            done, future = pending.popleft()
            yield done, future.result()


def batches_of(dataset: Dataset, study: Study, batch_size: int | None) -> Iterator[Batch]:
    for sample in dataset.samples():
        size = batch_size or _streaming_size(sample, dataset, study)
        yield from dataset.split(sample, size and dataset.in_whole_groups(size))


def _streaming_size(sample: Batch, dataset: Dataset, study: Study) -> int | None:
    """A batch size for data too large to trace at once, if a trial shows that its rows are independent."""
    free = [x for name, x in sample.feeds.items() if getattr(x, "ndim", 0) and dataset.fixed_rows(name) is None]
    rows = max(map(len, free), default=0)
    if rows <= 4 * _TRIAL_ROWS:
        return None
    trial = Case(study, next(dataset.split(sample, _TRIAL_ROWS)))
    try:
        shapes = [np.shape(x) for step in trial.reference_steps() for x in step.outputs if isinstance(x, np.ndarray)]
    except InputError:
        return None
    per_row = max((np.prod(s) for s in shapes if s and s[0] % _TRIAL_ROWS == 0), default=0) // _TRIAL_ROWS or 1
    has_maps = any(map(is_maps, trial.expected.values()))
    per_row, many_rows = (max(per_row, _MAP_ELEMENTS), _MANY_ROWS // 8) if has_maps else (per_row, _MANY_ROWS)
    if (rows <= many_rows and rows * per_row <= _MANY_ELEMENTS) or independent_rows(trial) != _TRIAL_ROWS:
        return None
    return max(int(_BATCH_ELEMENTS // per_row), 4)


def screen(
    study: Study, all_batches: Batches, progress: Progress, runner: Runner = run_here, strict: bool = False
) -> Screening:
    batches = all_batches()
    first = list(itertools.islice(batches, 2))
    if len(first) == 1 and runner is run_here:
        return Screening(
            study, all_batches, progress, [Placed(first[0])], padded=first[0] if first[0].real_rows else None
        )
    results = _with_progress(runner(study, itertools.chain(first, batches)), progress)
    judge, results = scaled_by_head(study.judge, results, lambda pair: pair[1].target, lambda pair: room_of(*pair))
    study, ledger = replace(study, judge=judge), Ledger(judge)
    screening = Screening(study, all_batches, progress, batches=0)
    counts, starts = list[int](), [0]
    for batch, result in results:
        case = Case(study, batch).knowing(result.target)
        case.emulation.reference.unchecked.update(result.unchecked)
        outcome = ledger.add(result.outputs, result.target)
        rows = batch.rows_of(case.judged)
        if rows is not None:
            counts.append(rows and (batch.real_rows or rows))
        # A recording knows the batches that it has served by their identity.
        placed = batch if study.backend.implementation else replace(batch, first_row=starts[-1])
        _remember(screening, Placed(placed, starts[-1], outcome.ratio), case)
        starts.append(starts[-1] + (1 if rows is None else counts[-1]))
    screening.outcome = whole = ledger.whole()
    if len(counts) == screening.batches:
        screening.row_ratios = ledger.row_ratios(whole, counts)
    if strict and not whole.fails and not study.backend.implementation:
        # A crossing that heals leaves no sign at the outputs, so every batch must be traced.
        crossing = (
            p for p in map(Placed, all_batches(), starts) if trace(Case(study, p.batch, progress)).first_crossing
        )
        screening.worst = [next(crossing, screening.worst[0])]
    return screening


def room_of(batch: Batch, result: BatchResult) -> float:
    """Of what is held until the judge has its scale."""
    # Mapped inputs cost nothing to hold, but inputs read from many small files do.
    owned = [x for x in batch.feeds.values() if isinstance(x, np.ndarray) and x.flags.owndata]
    elements = sum(as_tensor(value).size for value in (*result.target.values.values(), *owned))
    return max(elements / BASIS_ELEMENTS, (batch.rows_of(result.target.values) or 1) / _BASIS_ROWS)


def _with_progress(results: Results, progress: Progress) -> Results:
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
