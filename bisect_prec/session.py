"""One model with its data and its analysis, kept open for the questions that follow the first."""

import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import __version__
from .data.dataset import Batch, Dataset, DataSource
from .errors import InputError
from .experiment import Case
from .export import arrays
from .export.fix import Fix, Fixer, raised_for
from .export.repro import Saved, save_cut, save_repro, save_selection
from .files import check_writable, digest_of
from .graph.cut import find_node, span
from .graph.export import check_replaceable, data_file_of
from .graph.limits import Limits
from .graph.load import ModelSource, load_model
from .graph.model import Model, Values
from .investigate import Investigation, investigate, worst_case
from .jsonform import to_json
from .locate.outputs import describe_outputs
from .locate.rows import batched_inputs, shared_rows
from .locate.screen import batches_of
from .numerics.error import as_tensor
from .numerics.formats import Array
from .prepare import prepare
from .progress import Progress, silent
from .repair.widen import Widening
from .report import OutputResult, Report, Setup, Source
from .runtime.loadable import refusal_of
from .settings import Limit, Settings

# A report identifies at most this many of its input files.
_MAX_SOURCES = 64


class WhatIf(NamedTuple):
    ratio: float
    """The worst error over its tolerance. Above 1 is a failure."""
    outputs: tuple[OutputResult, ...]
    raised: str | None
    wide: str
    """The format that the chosen nodes ran in."""


class Session:
    """`progress` can be replaced at any time. Work that it cancels leaves the session usable."""

    def __init__(
        self, model: ModelSource | Model, data: DataSource, settings: Settings, progress: Progress = silent
    ) -> None:
        self.settings, self.progress, self._data = settings, progress, data
        self._source = model
        progress("Loading", 0, None)
        # Freeing one large block makes glibc keep such blocks from then on. Otherwise it returns every
        # tensor's pages to the system, and faulting them in again takes a quarter of the run.
        np.empty(31 << 20, np.uint8)
        limits = Limits(settings.max_elements, settings.max_iterations, settings.max_depth)
        self.model = model if isinstance(model, Model) else load_model(model, limits)
        self.dataset = Dataset(data, self.model, settings)
        self.bench = prepare(self.model, self.dataset, settings)

    def _tell(self, stage: str, done: int, total: int | None) -> None:
        self.progress(stage, done, total)

    def changed(self, settings: Settings, model: Model | None = None) -> "Session":
        """A new session on the same data."""
        session = Session(model or self.model, self._data, settings, self.progress)
        session._source = model or self._source
        return session

    def with_tolerance(self, rtol: Limit, atol: Limit) -> "Session":
        return self.changed(replace(self.settings, rtol=rtol, atol=atol))

    @property
    def input_files(self) -> list[Path]:
        against = self.settings.against or ""
        names = dict.fromkeys(against.rsplit(":", suffixes)[0] for suffixes in range(3))
        other = [Path(name) for name in names if os.path.isfile(name)]
        other += Path(against).glob("**/output_*.pb") if os.path.isdir(against) else ()
        return [*self.model.files, *self.dataset.files, *self.bench.files, *other]

    @cached_property
    def _investigation(self) -> Investigation:
        if self.settings.against:
            from .compare import compare

            return compare(self.bench, self.dataset, self.settings, self._tell)
        return investigate(self.bench, self.dataset, self.settings, self._tell)

    @cached_property
    def report(self) -> Report:
        report = self._investigation.report
        return replace(report, notes=(*report.notes, *self._refusal()), setup=self._setup())

    def _refusal(self) -> list[str]:
        if isinstance(self._source, Model) or self.settings.is_deployed or self.settings.against:
            return []
        reason = refusal_of(self._source, list(map(Path, self.settings.custom_ops)))
        return [f"onnxruntime's CPU provider cannot load this model as stored: {reason}"] if reason else []

    @cached_property
    def case(self) -> Case:
        """The only batch, or the worst."""
        if "_investigation" in vars(self):
            return self._investigation.case
        return worst_case(self.bench, self.dataset, self.settings, self._tell)[0]

    def batches(self) -> Iterator[Batch]:
        return batches_of(self.dataset, self.bench, self.settings)

    def cases(self) -> Iterator[Case]:
        """One for each batch, all judged as `case` is. A lone batch is `case` itself, which has already run."""
        batches = self.batches()
        first = list(itertools.islice(batches, 2))
        if len(first) == 1:
            return iter([self.case])
        bench = replace(self.bench, judge=self.case.judge)
        return (Case(bench, batch, self._tell) for batch in itertools.chain(first, batches))

    def _setup(self) -> Setup:
        tolerance = self.bench.judge.tolerance
        files = [path for path in self.input_files[:_MAX_SOURCES] if path.is_file()]
        return Setup(
            subject=self.bench.description,
            format=tolerance.format.name,
            rtol=tolerance.rtol,
            atol=tolerance.atol,
            model=str(self.model.path) if self.model.path else None,
            data=self.dataset.arguments,
            folder=os.getcwd(),
            options=to_json(self.settings.changed()),
            sources=tuple(Source(str(path), path.stat().st_size, digest_of(path)) for path in files),
            version=__version__,
        )

    @cached_property
    def _widening(self) -> Widening:
        if self.settings.against:
            raise InputError("Another implementation cannot run single nodes wide. Run it again without --against.")
        if self.bench.subject is not self.bench.emulation:
            raise InputError("A deployed session cannot run single nodes wide. Run it again without --deployed.")
        return Widening(self.case)

    def what_if(self, wide: Collection[str]) -> WhatIf:
        """The outputs of the traced batch when these nodes run in the next wider format."""
        self._tell("Running the what-if", 0, None)
        outcome = self._widening.outcome(self.case, wide, self._tell)
        raised = str(outcome.raised) if outcome.raised else None
        return WhatIf(outcome.ratio, describe_outputs(outcome, self.case), raised, self._widening.format.name)

    def tensors(self, node: str) -> tuple[Array, Array]:
        """The subject's and the reference's value of the output, and iteration, that the report shows."""
        if self.settings.against:
            raise InputError("Another implementation's tensors are not kept. Open its recording to see them.")
        result = self.report.by_name[node]
        if result.tensor is None:
            raise InputError(f"The subject shows no value for {node}.")
        key = result.tensor + "".join(f"@{trip}" for trip in result.iteration)
        found = {
            name: x for name, x in arrays.intermediates(self.case, {result.tensor}) if name.partition("/")[2] == key
        }
        if len(found) < 2:
            raise InputError(f"The subject shows no value for {node}.")
        return as_tensor(found[f"subject/{key}"]), as_tensor(found[f"reference/{key}"])

    def save_repro(self, folder: Path, nodes: Sequence[str] = ()) -> Saved:
        """A minimal repro of the failure or, given nodes, those nodes as they are."""
        if self.settings.reference:  # paired nodes exist in neither file
            alone = self.changed(replace(self.settings, reference=None, rank=False))
            if nodes or not alone.report.culprit:
                raise InputError("This failure needs both models, so one subgraph cannot show it. See --rank instead.")
            return alone.save_repro(folder)
        if nodes:
            return save_selection(self.case, [find_node(self.model, name) for name in nodes], folder)
        report = self.report
        return save_repro(self.case, report, folder, self.settings.budget)

    def save_span(self, folder: Path, first: str | None, last: str | None) -> Saved:
        ends = [find_node(self.model, name) if name else None for name in (first, last)]
        return save_cut(self.case, span(self.model, *ends), folder)

    def save_converted(self, path: Path, keep: Collection[str]) -> Fix:
        """The model in the subject's precision, with these nodes wide. The result says if it passes."""
        session, notes = self._convertible(path)
        fix = Fixer(session.case, self.report, session.cases).save(keep, path)
        return replace(fix, bytes_before=self._model_bytes(), notes=(*notes, *fix.notes))

    def fix(self, path: Path) -> Fix:
        session, notes = self._convertible(path)
        report = session.report
        if report.undefined or session.bench.unchecked:
            why = report.undefined or f"{next(iter(session.bench.unchecked))} has no float64 reference."
            raise InputError(f"No model can be verified: {why} Run bisect-prec without `fix` for the details.")
        fix = Fixer(session.case, report, session.cases).fix(path, self.settings.budget)
        return replace(
            fix,
            bytes_before=self._model_bytes(),
            notes=(*session.dataset.notes, *session.bench.notes, *notes, *fix.notes),
        )

    def _convertible(self, path: Path) -> tuple["Session", list[str]]:
        """This session, at an opset that has the precision."""
        check_writable([path, data_file_of(path)], self.input_files)
        check_replaceable(path)
        model, notes = raised_for(self.model, self.bench.description)
        return (self if model is self.model else self.changed(self.settings, model)), notes

    def _model_bytes(self) -> int | None:
        return sum(path.stat().st_size for path in self.model.files) or None

    def save_reference(self, path: Path) -> None:
        arrays.save_npz(path, arrays.reference_outputs(self.cases()))

    def save_tensors(self, path: Path, patterns: Sequence[str]) -> int:
        return arrays.save_npz(
            path, arrays.intermediates(self.case, arrays.matching_tensors(self.bench.model, patterns))
        )

    def save_symptoms(self, path: Path) -> int | None:
        """Data that fails again: the failing rows, with more of the others where those alone would pass.

        Where the model has no independent rows, it is the worst batch. Returns the number of rows.
        """
        report, feeds, rows = self.report, self.case.batch.feeds, None
        if report.failing_rows and report.rows:
            names = batched_inputs(feeds, shared_rows(feeds, self.case.judged) or 0)
            rows, company = np.array(report.failing_rows), 16
            feeds = arrays.failing_inputs(self.batches(), names, rows)
            while len(rows) < report.rows and not self.settings.against and not self._fails_on(feeds):
                rows, company = np.union1d(rows, np.arange(min(company, report.rows))), 8 * company
                feeds = arrays.failing_inputs(self.batches(), names, rows)
        arrays.save_npz(path, feeds.items())
        return None if rows is None else len(rows)

    def _fails_on(self, feeds: Values) -> bool:
        settings = replace(self.settings, input_shapes={}, val_range={}, scheduler=None)
        other = Session(self.model, feeds, settings, self.progress)
        case, screening = worst_case(other.bench, other.dataset, settings, self._tell)
        return (screening.outcome if screening else case.whole()).fails
