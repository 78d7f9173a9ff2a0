"""One model with its data and its analysis, kept open for the questions that follow the first."""

import itertools
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from . import __version__
from .analysis.blame import Investigation
from .analysis.case import Case, Study
from .analysis.investigate import investigate
from .analysis.locate.outputs import describe_outputs
from .analysis.locate.screen import Runner, Screening, batches_of, run_here, screen
from .analysis.prepare import prepare, reference_of
from .analysis.steps.screening import Steps, for_one_step
from .analysis.truth.analysis import TruthAnalysis, check_settings
from .analysis.truth.forms import path_of
from .backends.provider.loadable import refusal_of
from .base.files import check_writable, digest_of
from .base.jsonform import to_json
from .base.numerics.error import as_tensor
from .base.numerics.formats import Array, Format
from .base.progress import Progress, silent
from .data.dataset import Batch, DataSource
from .errors import InputError
from .graph.cut import find_node, span
from .graph.export import check_replaceable, data_file_of
from .graph.limits import Limits
from .graph.load import ModelSource, load_model
from .graph.model import Model, Values
from .graph.runtime.kernels import Kernels
from .programs.courses import Stepped
from .programs.datasets import SteppedData, open_data
from .programs.engines import RoomyKernels
from .repair.beyond.reach import unreached
from .repair.converted import narrow_interface, raised_for
from .repair.draws import PARTS, Draw
from .repair.fixing import Fixer
from .repair.repro.folder import Saved, save_cut, save_repro, save_selection
from .repair.repro.looped import as_one_loop
from .repair.rewrite import rewritten
from .repair.saving import arrays
from .repair.stepped import SteppedFixer, SteppedWidening
from .repair.widen import Widening
from .report import OutputResult, Report, Setup, Source
from .report.fix import Fix, Rewrite
from .settings import Limit, Settings

# A report identifies at most this many of its input files.
_MAX_SOURCES = 64
_REWRITE_ROUNDS = 4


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
        self,
        model: ModelSource | Model,
        data: DataSource,
        settings: Settings,
        progress: Progress = silent,
        in_detail: bool = True,
    ) -> None:
        self.settings, self.progress, self._data = settings, progress, data
        self._source = model
        progress("Loading", 0, None)
        if settings.truth is not None:
            check_settings(settings)
        # Freeing one large block makes glibc keep such blocks from then on. Otherwise it returns every
        # tensor's pages to the system, and faulting them in again takes a quarter of the run.
        np.empty(31 << 20, np.uint8)
        limits = Limits(settings.max_elements, settings.max_iterations, settings.max_depth)
        self.model = model if isinstance(model, Model) else load_model(model, limits)
        reference = reference_of(self.model, settings, RoomyKernels if settings.is_stepped else Kernels)
        self.dataset = open_data(data, reference, settings)
        study = prepare(self.model, self.dataset, for_one_step(settings, self.dataset), reference)
        self.study = replace(study, in_detail=in_detail)
        if settings.against:
            self.study = self._against(str(settings.against))

    def _tell(self, stage: str, done: int, total: int | None) -> None:
        self.progress(stage, done, total)

    def changed(self, settings: Settings, model: Model | None = None) -> "Session":
        """A new session on the same data."""
        session = Session(model or self.model, self._data, settings, self.progress)
        session._source = model or self._source
        return session

    def with_tolerance(self, rtol: Limit, atol: Limit) -> "Session":
        return self.changed(replace(self.settings, rtol=rtol, atol=atol))

    def _against(self, source: str) -> Study:
        from .backends.foreign import open_source
        from .backends.foreign.implementation import Implementation
        from .backends.foreign.subject import Foreign

        first = Case(self.study, next(self.batches()), self._tell)
        if source.endswith(".txt"):
            from .extras.acetone.reader import read_acetone

            other: Implementation = read_acetone(Path(source), self.model, first.shapes())
        else:
            other = open_source(source, self.model, first.batch.feeds, first.shapes, self.settings.budget)
        if other.is_recorded and self.dataset.arguments == () and self.model.graph.inputs:
            raise InputError(f"{source} is a recording. Pass the inputs that it was recorded on as DATA.")
        subject, judge = Foreign.of(self.study.backend, other, list(self.study.judge.outputs)), self.study.judge
        judge = judge if subject.model is self.model else judge.on(subject.model.graph.outputs)
        return replace(self.study, backend=subject, judge=judge)

    @property
    def input_files(self) -> list[Path]:
        against = str(self.settings.against or "")
        names = dict.fromkeys(against.rsplit(":", suffixes)[0] for suffixes in range(3))
        other = [Path(name) for name in names if os.path.isfile(name)]
        other += Path(against).glob("**/output_*.pb") if os.path.isdir(against) else ()
        truth = filter(None, [path_of(self.settings.truth)])
        return [*self.model.files, *truth, *self.dataset.files, *self.study.files, *other]

    @cached_property
    def _steps(self) -> Steps | None:
        dataset = self.dataset
        return Steps(self.study, dataset, self.settings, self._tell) if isinstance(dataset, SteppedData) else None

    def batches(self) -> Iterator[Batch]:
        if self._steps:
            return iter(self._steps.batches)
        return batches_of(self.dataset, self.study, self.settings.batch_size)

    @cached_property
    def screening(self) -> Screening:
        if self._steps:
            return self._steps.screening
        if self._truth:
            return self._truth.screening
        return screen(self.study, self.batches, self._tell, self._runner(), self.settings.strict)

    def _runner(self) -> Runner:
        if not self.settings.scheduler:
            return run_here
        from .extras.cluster import run_on_cluster

        return partial(run_on_cluster, self.settings.scheduler, self.settings.plugins)

    @cached_property
    def _truth(self) -> TruthAnalysis | None:
        if self.settings.truth is None:
            return None
        return TruthAnalysis(self.study, self.dataset, self.batches, self.settings, self._runner(), self._tell)

    @cached_property
    def investigation(self) -> Investigation:
        return self._truth.investigation() if self._truth else investigate(self.screening, self.settings)

    @cached_property
    def report(self) -> Report:
        report = self._steps.added_to(self.investigation.report) if self._steps else self.investigation.report
        notes = [*self.dataset.notes, *report.notes]
        if "nodes" in self.study.backend.can and not isinstance(self._source, Model):
            reason = refusal_of(self._source, self.study.backend.deployment.libraries)
            notes += [f"onnxruntime's CPU provider cannot load this model as stored: {reason}"] * bool(reason)
        return replace(report, notes=tuple(notes), setup=self._setup())

    @cached_property
    def _without_shares(self) -> Investigation:
        """For `fix`, which measures them itself if it needs them."""
        return investigate(self.screening, self.settings, with_shares=False)

    @cached_property
    def case(self) -> Case:
        """The only batch or the worst, for our own run of it. Its nodes are those of the report."""
        if "tensors" in self.study.backend.can:
            return screen(self.study.node_by_node(), self.batches, self._tell).case
        return self._case_of(self.report) if self.settings.reference else self.screening.case

    def _case_of(self, report: Report) -> Case:
        case = self.screening.case
        for node in [node for node in case.model.nodes if case.oracle.inside(node) and node.name in report.opened]:
            case = case.on(case.study.on(case.oracle.opened(case.model, node), case.judge))
        return case

    def cases(self) -> Iterator[Case]:
        """One for each batch, all judged as `case` is."""
        return self._cases_like(self.case)

    def _cases_like(self, case: Case) -> Iterator[Case]:
        """A lone batch is the case itself, which has already run."""
        if not self._truth and len(list(itertools.islice(self.batches(), 2))) == 1:
            return iter([case])
        return (Case(case.study, batch, self._tell) for batch in self.batches())

    def _setup(self) -> Setup:
        tolerance, facts = self.study.judge.tolerance, self.study.backend.facts
        files = [path for path in self.input_files[:_MAX_SOURCES] if path.is_file()]
        return Setup(
            subject=facts.name,
            precision=facts.precision,
            on_grids=facts.on_grids,
            format=tolerance.format.name,
            rtol=tolerance.rtol,
            atol=tolerance.atol,
            model=str(self.model.path) if self.model.path else None,
            data=None if self.settings.has_truth_in_memory else self.dataset.arguments,
            folder=os.getcwd(),
            options=to_json(self.settings.changed()),
            sources=tuple(Source(str(path), path.stat().st_size, digest_of(path)) for path in files),
            version=__version__,
        )

    def _require_nodes(self) -> None:
        if "nodes" not in self.study.backend.can:
            flag = "--against" if self.settings.against else "--deployed"
            raise InputError(f"This subject cannot run single nodes. Run it again without {flag}.")

    def _require_one_call(self, what: str) -> None:
        if isinstance(self.case.batch, Stepped):
            raise InputError(f"{what} does not work across steps, and this analysis needs them. Leave it out.")

    def _widening(self, case: Case, narrow_io: Mapping[str, Format] | None = None) -> Widening:
        return (SteppedWidening if self._steps else Widening)(case, narrow_io or {})

    def _fixer(self, widening: Widening, report: Report, given: Draw) -> Fixer:
        return (SteppedFixer if self._steps else Fixer)(widening, report, given)

    def what_if(self, wide: Collection[str]) -> WhatIf:
        """The outputs of the traced batch when these nodes run in the next wider format."""
        self._require_nodes()
        outcome = self._widening(self.case).trial(wide)(self.case)
        raised = str(outcome.raised) if outcome.raised else None
        return WhatIf(outcome.ratio, describe_outputs(outcome, self.case), raised, self.case.emulation.wide.name)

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
        if nodes:
            self._require_one_call("Saving nodes as they are")
            return save_selection(self.case, [find_node(self.case.model, name) for name in nodes], folder)
        report = self.report
        case = as_one_loop(self.case, self.settings) if isinstance(self.case.batch, Stepped) else self.case
        return save_repro(case, report, folder, self.settings.budget)

    def save_span(self, folder: Path, first: str | None, last: str | None) -> Saved:
        ends = [find_node(self.model, name) if name else None for name in (first, last)]
        return save_cut(self.case, span(self.model, *ends), folder)

    def save_converted(self, path: Path, keep: Collection[str]) -> Fix:
        """The model in the subject's precision, with these nodes wide. The result says if it passes."""
        session, notes = self._convertible(path)
        fix = self._fixer(self._widening(session.case), self.report, Draw(session.cases)).save(keep, path)
        return self._completed(fix, self.report, notes)

    def fix(self, path: Path, rewrite: bool = False, narrow_io: Sequence[str] = ()) -> Fix:
        original, notes = self._convertible(path)
        if rewrite and self.settings.reference:
            raise InputError("--rewrite changes the original. Pass that as MODEL, and leave out --reference.")
        narrow = narrow_interface(original.model, original.study.backend.facts, narrow_io)
        report = original._without_shares.report
        unchecked = [node.name for node in report.nodes if node.unchecked]
        if report.undefined or unchecked:
            why = report.undefined or f"{unchecked[0]} has no float64 reference."
            raise InputError(f"No model can be verified: {why} Run bisect-prec without `fix` for the details.")
        session, rewrites, declined = original._rewritten() if rewrite else (original, (), ())
        found = session._without_shares.report
        fixer = self._fixer(self._widening(session._case_of(found), narrow), found, original._in_parts(report))
        fix = fixer.fix(path, self.settings.budget)
        constants = (*(constant for each in rewrites for constant in each.constants), *fix.constants)
        untried = unreached(original.cases()) if fix.path and not self._steps else ()
        fix = replace(fix, rewrites=rewrites, declined=declined, constants=constants, unreached=untried)
        notes += ["`fix` judges the outputs alone, so strict was not applied."] * self.settings.strict
        notes += original._steps.limits if original._steps else ()
        return self._completed(fix, report, [*original.dataset.notes, *original.study.backend.facts.caveats, *notes])

    def _rewritten(self) -> tuple["Session", tuple[Rewrite, ...], tuple[Rewrite, ...]]:
        """One fault can hide another, so the rewritten model is examined again."""
        session, rewrites, declined = self, list[Rewrite](), tuple[Rewrite, ...]()
        self._require_one_call("--rewrite")
        for _ in range(_REWRITE_ROUNDS):
            if isinstance(session.case.batch, Stepped):
                break
            model, more, declined = rewritten(session.case, session._without_shares.faults, session.cases)
            if not more:
                break
            session, rewrites = session.changed(self.settings, model), [*rewrites, *more]
        return session, tuple(rewrites), declined

    def _in_parts(self, report: Report) -> Draw:
        """A lone batch of many independent rows is cut up, so that a part can be held out."""
        case, rows = self._case_of(report), report.rows or 0
        if self.screening.batches > 1 or rows < 2 * PARTS:
            return Draw(partial(self._cases_like, case))
        study = replace(case.study, judge=case.judge)
        return Draw(lambda: (Case(study, part, self._tell) for part in self.dataset.split(case.batch, rows // PARTS)))

    def _completed(self, fix: Fix, before: Report, notes: Sequence[str]) -> Fix:
        ratio = np.inf if before.raised else max((output.ratio for output in before.outputs), default=0.0)
        size = sum(path.stat().st_size for path in self.model.files) or None
        notes = (*notes, *fix.notes) if fix.path else (*fix.notes, *notes)
        return replace(fix, ratio_before=ratio, doubt=before.doubt, bytes_before=size, notes=notes)

    def _convertible(self, path: Path) -> tuple["Session", list[str]]:
        """This session, at an opset that has the precision."""
        self._require_nodes()
        check_writable([path, data_file_of(path)], self.input_files)
        check_replaceable(path)
        model, notes = raised_for(self.model, self.study.backend.facts)
        return (self if model is self.model else self.changed(self.settings, model)), notes

    def save_reference(self, path: Path) -> None:
        arrays.save_npz(path, arrays.reference_outputs(self._steps.whole_cases() if self._steps else self.cases()))

    def save_tensors(self, path: Path, patterns: Sequence[str]) -> int:
        return arrays.save_npz(
            path, arrays.intermediates(self.case, arrays.matching_tensors(self.case.model, patterns))
        )

    def save_symptoms(self, path: Path) -> int | None:
        """Data that fails again: the failing rows, with more of the others where those alone would pass.

        Where the model has no independent rows, it is the worst batch. Their truth, if there is one, is saved with
        them. Returns the number of rows.
        """
        report, feeds, rows = self.report, self.case.batch.feeds, None
        if report.failing_rows and report.rows:
            names = self.case.batch.inputs_with(self.case.batch.rows_of(self.case.judged) or 0)
            stretching = [fault.row for fault in report.faults if fault.row is not None]
            rows, company = np.union1d(report.failing_rows, np.array(stretching, int)), 16
            feeds = arrays.failing_inputs(self.batches(), names, rows)
            while len(rows) < report.rows and not (self.settings.against or self._truth or self._fails_on(feeds)):
                rows, company = np.union1d(rows, np.arange(min(company, report.rows))), 8 * company
                feeds = arrays.failing_inputs(self.batches(), names, rows)
        truth = self._truth.truth_of(rows) if self._truth else {}
        arrays.save_npz(path, (feeds | truth).items(), self.dataset.columns)
        return None if rows is None else len(rows)

    def _fails_on(self, feeds: Values) -> bool:
        settings = replace(self.settings, input_shapes={}, val_range={}, scheduler=None)
        screening = Session(self.model, feeds, settings, self.progress).screening
        return (screening.outcome or screening.case.whole()).fails
