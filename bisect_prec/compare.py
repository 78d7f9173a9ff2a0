"""--against: another implementation is the subject, beside onnxruntime and float64."""

import importlib
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from .data.dataset import Batch, Dataset
from .diagnose.foreign.layer import Located, describe, locate, three_ways
from .errors import InputError
from .experiment import Bench, Case
from .graph.model import Graph, Model
from .investigate import (
    Investigation,
    batch_notes,
    check_judge,
    investigate,
    rows_over_tolerance,
    undefined_output,
    verdict_of,
)
from .locate.measure import describe_crossing, outline
from .locate.outputs import describe_outputs, left_out
from .locate.replay import Replay, read_like
from .locate.rows import independent_rows, shared_rows
from .locate.screen import BatchResult, Placed, Screening, batches_of, screen
from .numerics.error import as_tensor, deviation
from .numerics.formats import FLOAT32, is_float
from .numerics.sizes import typical_size
from .phrases import counted, listed
from .progress import Progress
from .report import Comparison, Crossing, Report
from .settings import Settings
from .subjects.foreign import open_source
from .subjects.foreign.recording import Recording
from .subjects.foreign.source import Foreign, Shape, Shown


@dataclass(frozen=True, kw_only=True)
class _Answered(Batch):
    shown: Shown
    result: BatchResult


def compare(bench: Bench, dataset: Dataset, settings: Settings, progress: Progress) -> Investigation:
    assert settings.against
    for flag in "rank", "scheduler":
        if getattr(settings, flag):
            raise InputError(f"--{flag} works on our own run, not on another implementation. Leave it out.")
    batches = batches_of(dataset, bench, settings)
    first = Case(bench, next(batches), progress)
    if settings.against.endswith(".txt"):
        foreign: Foreign = importlib.import_module(".extras.acetone.reader", __package__).read_acetone(
            Path(settings.against), bench.model, _shapes(first)
        )
    else:
        foreign = open_source(
            settings.against, bench.model, first.batch.feeds, partial(_shapes, first), settings.budget
        )
    if isinstance(foreign, Recording) and dataset.arguments == () and bench.model.graph.inputs:
        raise InputError(f"{settings.against} is a recording. Pass the inputs that it was recorded on as DATA.")
    with closing(foreign):
        comparer = _Comparer(bench, foreign, settings, progress)
        report, batch = comparer.report(itertools.chain([first.batch], batches))
    report = replace(report, notes=(*dataset.notes, *report.notes))
    if report.verdict == "fail" and not comparer.inside:
        own = investigate(comparer.bench, dataset, replace(settings, strict=False), progress)
        report = _with_own_run(report, own.report)
        if report.culprit:
            return Investigation(report, own.case)
    return Investigation(report, Case(bench, Batch(batch.feeds, batch.label, batch.real_rows), progress))


def _shapes(case: Case) -> dict[str, Shape]:
    written = (pair for step in case.reference_steps() for pair in zip(step.node.outputs, step.outputs, strict=False))
    return {
        name: x.shape for name, x in itertools.chain(case.batch.feeds.items(), written) if isinstance(x, np.ndarray)
    }


class _Comparer:
    def __init__(self, bench: Bench, foreign: Foreign, settings: Settings, progress: Progress) -> None:
        self._foreign, self._settings, self._progress = foreign, settings, progress
        self._model, self._wanted = bench.model, list(bench.judge.outputs)
        model = bench.model
        shown = set(foreign.names)
        self._tensors = [name for node in model.graph.nodes for name in node.outputs if name and name in shown]
        if not self._tensors:
            raise InputError(
                f"None of the {counted(len(shown), 'tensor')} of {settings.against} ({listed(list(foreign.names))}) "
                f"has the name of a tensor that the model computes, such as {listed(model.graph.outputs)}. "
                "Names must be equal."
            )
        wanted = list(bench.judge.outputs)
        self._judged = _last_tensors(model, wanted, self._tensors)
        self.inside = not set(self._tensors) <= set(model.graph.outputs) or len(model.graph.nodes) == 1
        self.inside |= bool(foreign.layers)
        if self._judged != wanted:
            bench = replace(
                bench,
                model=replace(model, graph=Graph(model.graph.nodes, model.graph.inputs, self._judged)),
                judge=bench.judge.on(self._judged),
            )
        self.bench = bench

    def report(self, batches: Iterable[Batch]) -> tuple[Report, Batch]:
        """The report, and the batch that its nodes' figures are of."""
        with ThreadPoolExecutor(1) as executor:
            screening = screen(self.bench, self._answered(batches), (executor, _result_of, 1), self._progress)
        self._foreign.check_finished()
        placed, replay, located = self._examine(screening)
        case, outcome, model = replay.case, screening.outcome, self.bench.model
        check_judge(case)
        rows = independent_rows(case)
        if outcome.fails and rows is None and self._foreign.was_cut:
            raise InputError(
                f"The model mixes its rows, and {self._settings.against} saw them in other batches. "
                "Run both on the same batches."
            )
        results = replay.results if self.inside else {}
        nodes = [results.get(node) or outline(node, model) for node in model.nodes]
        crossing = self._first_crossing(replay)
        several = screening if screening.batches > 1 else None
        undefined = undefined_output(case, several, outcome)
        fails = outcome.fails or (self._settings.strict and crossing is not None)
        unchecked = self.bench.unchecked
        verdict = verdict_of(fails, undefined, self.bench)
        batching = batch_notes(case, several, rows)
        if placed is not screening.worst[0]:
            place = placed.batch.label if rows is None else f"from row {placed.first_row:,} of the data"
            batching[0] = (
                f"Rounding explains the worst of {screening.batches:,} batches, so the figures are of another "
                f"that fails ({place})."
            )
        if several and self._settings.strict and not fails:
            verdict = "inconclusive"
            batching.append("--strict saw the inner tensors of that batch alone. Give one batch at a time.")
        ratios = None if rows is None else screening.row_ratios
        report = Report(
            verdict=verdict,
            first_crossing=crossing,
            outputs=describe_outputs(outcome, case),
            undefined=undefined,
            rows=None if ratios is None else len(ratios),
            failing_rows=rows_over_tolerance(ratios),
            comparison=self._comparison(replay, None if undefined else located),
            notes=(*self._notes(replay), *self._foreign.notes, *batching, *left_out(outcome, case)),
            nodes=tuple(replace(node, unchecked=unchecked.get(node.name)) for node in nodes),
        )
        return report, case.batch

    def _answered(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """In order and on this thread: a recording is read in turn, and a function may not be thread-safe."""
        for batch in batches:
            case = Case(self.bench, batch)
            expected = case.judged
            shape = as_tensor(expected[self._judged[0]]).shape
            shown = self._foreign.show(batch, shared_rows(batch.feeds, expected), self._judged[0], shape)
            self._check_inputs(batch, shown)
            outputs = {name: read_like(shown, name, value) for name, value in expected.items()}
            result = BatchResult(case.expected, outputs, None, {}, case.scales)
            yield _Answered(batch.feeds, batch.label, batch.real_rows, shown=shown, result=result)

    def _check_inputs(self, batch: Batch, shown: Shown) -> None:
        for name in batch.feeds.keys() & self._foreign.names:
            ours = as_tensor(batch.feeds[name])
            theirs = read_like(shown, name, ours)
            rounding = max(self.bench.format.unit_roundoff, 2.0**-8 if theirs.itemsize == 2 else FLOAT32.unit_roundoff)
            if deviation(theirs, ours, typical_size(ours) if is_float(ours) else 1.0).error > 4 * rounding:
                raise InputError(
                    f"{self._settings.against} was run with another {name} than the data has. "
                    "Pass the data that it was recorded on."
                )

    def _examine(self, screening: Screening) -> tuple[Placed, Replay, Located | None]:
        """The worst batch, unless rounding explains it and not another failing one."""
        bench = replace(self.bench, judge=screening.judge)
        has_known_format = self._foreign.has_known_format or bool(self._settings.precision)

        def examine(placed: Placed) -> tuple[Placed, Replay, Located | None]:
            batch = placed.batch
            assert isinstance(batch, _Answered)
            case = Case(bench, batch, self._progress)
            replay = Replay(case, batch.shown, self._tensors, self._foreign.layers)
            replay.trace()
            return placed, replay, locate(replay, screening.outcome.fails and placed.ratio > 1, has_known_format)

        worst, *others = screening.worst
        first = examine(worst)
        # The mildest failure and a middling one, since another fault usually has another size.
        more = others[:: -max(len(others) // 2, 1)][:2] if screening.outcome.fails else []
        examined = itertools.chain([first], map(examine, more))
        return next((found for found in examined if found[2] and found[2].doubt), first)

    def _first_crossing(self, replay: Replay) -> Crossing | None:
        result = next((result for result in replay.results.values() if result.crosses), None)
        return Crossing(result.name, describe_crossing(result)) if result and self.inside else None

    def _comparison(self, replay: Replay, located: Located | None) -> Comparison:
        comparison = Comparison(str(self._settings.against), len(replay.measured))
        if located:
            return describe(replay, located, self._foreign, comparison, self.inside)
        worst = max(replay.measured, key=lambda measured: measured.total.error)
        return replace(three_ways(replay, worst, comparison), detail=f"Its largest error is in {worst.tensor}.")

    def _notes(self, replay: Replay) -> Iterator[str]:
        model, names = self._model, self._foreign.names
        given = [name for name in names if name not in model.graph.inputs and name not in model.weights]
        how = "by order, type and size" if self._foreign.layers else "by name"
        text = f"{counted(len(replay.measured), 'tensor')} matched {how}, of {len(given):,} that it shows."
        unmatched = [name for name in given if name not in replay.values]
        yield text + (f" Left out: {listed(unmatched, 3)}." if unmatched else "")
        if missing := [name for name in self._wanted if name not in self._judged]:
            yield (
                f"It does not show the output {listed(missing, 3)}, so the verdict is on the last tensors that it "
                f"does show: {listed(self._judged, 3)}."
            )


def _result_of(batch: Batch) -> BatchResult:
    assert isinstance(batch, _Answered)
    return batch.result


def _last_tensors(model: Model, wanted: list[str], shown: list[str]) -> list[str]:
    """The outputs that are shown and, on the way to the others, the tensors with none shown after them."""
    outputs = [name for name in wanted if name in shown]
    missing = [name for name in wanted if name not in shown]
    checked = {name for node in model.ancestors(shown) if node.op not in ("Shape", "Size") for name in node.reads}
    needed = {name for node in model.ancestors(missing) for name in node.reads}
    last = [name for name in shown if name not in checked and name not in outputs]
    return outputs + [name for name in last if name in needed] or last


def _with_own_run(report: Report, own: Report) -> Report:
    """Our run can be bisected, and stands in for the other if both fail alike."""
    assert report.comparison
    theirs, ours = set(report.failing_rows or ()), set(own.failing_rows or ())
    both = len(theirs & ours)
    if own.verdict != "fail":
        return replace(report, notes=("onnxruntime passes on this data, so there is nothing to bisect.", *report.notes))
    if report.failing_rows is None:
        alike, text = report.comparison.explanation != "logic", "onnxruntime fails on this data too"
    else:
        alike = 2 * both > max(len(theirs), len(ours))
        text = f"onnxruntime fails on {counted(len(ours), 'row')}, {both:,} of them the same"
    if not (alike and own.culprit):
        return replace(report, notes=(f"{text}. To bisect that failure, leave out --against.", *report.notes))
    return replace(
        report,
        culprit=own.culprit,
        probes=own.probes,
        row_groups=own.row_groups,
        notes=(f"{text}, so its run was bisected: the culprit and the cause are onnxruntime's.", *report.notes),
    )
