"""One study with its data, from the files to the report. It stays open for the questions that follow."""

import itertools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .. import __version__
from ..backends.backend import Facts
from ..backends.provider.loadable import refusal_of
from ..base.files import digest_of
from ..base.jsonform import to_json
from ..base.progress import Progress, silent
from ..data.dataset import DataSource
from ..folders.layout import folder_of
from ..folders.load import open_model
from ..graph.limits import Limits
from ..graph.load import ModelSource
from ..graph.model import Model
from ..programs.datasets import SteppedData, open_data
from ..report import Report, Setup, Source
from ..settings import Settings
from .case import Case
from .categories import check_categories
from .investigation import Investigation
from .locate.screen import Runner, run_here, screen
from .prepare import OpenOther, against, prepare, reference_of
from .refusals import refuse_the_meaningless
from .survey import Survey
from .truth.forms import check_path, path_of

if TYPE_CHECKING:
    from .diagnose.finding import Finding


# A report identifies at most this many of its input files.
_MAX_SOURCES = 64


class Lent(NamedTuple):
    """What the layers above may add."""

    runner: Runner = run_here
    open_other: OpenOther | None = None
    """Reads another implementation of a kind that `backends/foreign` does not know."""
    can_rewrite: Callable[["Finding", Model], bool] = lambda finding, model: False
    facts: Facts | None = None
    """Of a model that runs as stored, if more is known of it than its types show."""


NOTHING_LENT = Lent()


class Analysis:
    """`progress` can be replaced at any time. Work that it cancels leaves the analysis usable."""

    def __init__(
        self,
        model: ModelSource | Model,
        data: DataSource,
        settings: Settings,
        progress: Progress = silent,
        in_detail: bool = True,
        lent: Lent = NOTHING_LENT,
        origin: Path | None = None,
    ) -> None:
        """`origin` is the file that a model in memory was made from."""
        self.settings, self.progress, self._data, self._lent, self._source = settings, progress, data, lent, model
        progress("Loading", 0, None)
        refuse_the_meaningless(settings)
        if settings.truth is not None:
            check_path(settings.truth)
        # Freeing one large block makes glibc keep such blocks from then on. Otherwise it returns every
        # tensor's pages to the system, and faulting them in again takes a quarter of the run.
        np.empty(31 << 20, np.uint8)
        limits = Limits(settings.max_elements, settings.max_iterations, settings.max_depth)
        decodes = bool(settings.decode)
        self.folder = None if isinstance(model, Model) else folder_of(model, decodes)
        self.model = model if isinstance(model, Model) else open_model(model, limits, decodes)
        self._origin = origin or (self.folder.first_file if self.folder else self.model.path)
        reference = reference_of(self.model, settings)
        self.dataset = open_data(data, reference, settings, self._origin)
        check_categories(self.dataset, reference)
        self.study = replace(prepare(self.model, self.dataset, settings, reference, lent.facts), in_detail=in_detail)
        if settings.against:
            self.study = against(self.study, self.dataset, settings, lent.open_other, self.tell)

    def tell(self, stage: str, done: int, total: int | None) -> None:
        self.progress(stage, done, total)

    def changed(self, settings: Settings, model: Model | None = None, data: DataSource = None) -> "Analysis":
        """By default on the same model and data."""
        given = self._data if data is None else data
        other = Analysis(
            model or self.model, given, settings, self.progress, self.study.in_detail, self._lent, origin=self._origin
        )
        other._source, other.folder = model or self._source, self.folder
        return other

    @property
    def input_files(self) -> list[Path]:
        source = str(self.settings.against or "")
        names = dict.fromkeys(source.rsplit(":", suffixes)[0] for suffixes in range(3))
        other = [Path(name) for name in names if os.path.isfile(name)]
        other += Path(source).glob("**/output_*.pb") if os.path.isdir(source) else ()
        truth = filter(None, [path_of(self.settings.truth)])
        return [*self.model.files, *truth, *self.dataset.files, *self.study.files, *other]

    @property
    def notes(self) -> list[str]:
        """On how the model and the data were read."""
        return [*(self.folder.notes if self.folder else ()), *self.dataset.notes]

    @cached_property
    def survey(self) -> Survey:
        kind = Survey
        if isinstance(self.dataset, SteppedData):
            from .steps.survey import StepSurvey

            kind = StepSurvey
        survey = kind(self.study, self.dataset, self.settings, self._lent.runner, self.tell)
        if self.settings.truth is None:
            return survey
        from .truth.survey import TruthSurvey

        return TruthSurvey(survey)

    @cached_property
    def investigation(self) -> Investigation:
        return self.survey.investigation(with_shares=True)

    @cached_property
    def without_shares(self) -> Investigation:
        """For `fix`, which measures them itself if it needs them."""
        return self.survey.investigation(with_shares=False)

    @cached_property
    def report(self) -> Report:
        with ThreadPoolExecutor(1) as beside:
            refusal = self._begin_refusal(beside)
            report = self._with_rewrites(self.survey.described(self.investigation.report))
        if self.settings.reference and self.study.backend.facts.on_grids:
            report = self._with_stored_weights(report)
        report = replace(report, notes=(*self.notes, *report.notes), setup=self._setup())
        return self._as_unloadable(report, reason) if (reason := refusal()) else report

    def _with_stored_weights(self, report: Report) -> Report:
        """It costs a few passes over the weights, so it waits for a view that has room for them."""
        if not (self.study.in_detail or self.settings.rank):
            return report
        from .oracles.original.fits import with_stored_weights

        return replace(report, nodes=with_stored_weights(report.nodes, self.survey.screening.case))

    def _with_rewrites(self, report: Report) -> Report:
        """A rule that fits the first fault of a kind fits its repeats."""
        findings, fits = self.investigation.faults, dict[int | None, bool]()
        if not findings:
            return report
        model = self.case_of(report).model
        for fault, finding in zip(report.faults, findings, strict=True):
            if fault.kind not in fits:
                fits[fault.kind] = self._lent.can_rewrite(finding, model)
        faults = tuple(replace(fault, can_rewrite=fits[fault.kind]) for fault in report.faults)
        culprit = report.culprit and replace(report.culprit, can_rewrite=faults[0].can_rewrite)
        return replace(report, culprit=culprit, faults=faults)

    def _begin_refusal(self, beside: ThreadPoolExecutor) -> Callable[[], str | None]:
        """onnxruntime loads a model without Python's lock, and for many small nodes that takes several passes' time."""
        if not self.study.backend.deployment.libraries:  # their code may not expect a second thread
            with suppress(RuntimeError):  # the system may allow no more threads
                return beside.submit(self._refusal).result
        return self._refusal

    def _refusal(self) -> str | None:
        """Running node by node cannot show that onnxruntime refuses the file. A simulated format is no file yet."""
        settings, libraries = self.settings, self.study.backend.deployment.libraries
        if settings.is_deployed or settings.against or isinstance(self._source, Model):
            return None
        stored = list(self.folder.files.values()) if self.folder else [self._source]
        return next(filter(None, (refusal_of(each, libraries) for each in stored)), None)

    def _as_unloadable(self, report: Report, reason: str) -> Report:
        note = f"onnxruntime's CPU provider cannot load this model as stored: {reason}"
        is_open = report.verdict == "pass" and not self.settings.precision
        verdict = "inconclusive" if is_open else report.verdict
        return replace(report, notes=(*report.notes, note), verdict=verdict, unloadable=reason)

    @cached_property
    def case(self) -> Case:
        """The only batch or the worst, for our own run of it. Its nodes are those of the report."""
        if self.study.backend.implementation:
            return screen(self.study.node_by_node(), self.survey.screening.all_batches, self.tell).case
        return self.case_of(self.report) if self.settings.reference else self.survey.screening.case

    def case_of(self, report: Report) -> Case:
        case = self.survey.screening.case
        for node in [node for node in case.model.nodes if case.oracle.inside(node) and node.name in report.opened]:
            case = case.on(case.study.on(case.oracle.opened(case.model, node), case.judge))
        return case

    def cases(self, like: Case | None = None) -> Iterator[Case]:
        """One for each batch, all judged as `case` is. A lone batch is that case itself, which has already run."""
        case = like or self.case
        if self.settings.truth is None and len(list(itertools.islice(self.survey.batches(), 2))) == 1:
            return iter([case])
        return (Case(case.study, batch, self.tell) for batch in self.survey.batches())

    def cases_to_pass(self, like: Case) -> Iterator[Case]:
        """Those that a written model is verified on: against the truth, if there is one."""
        if self.settings.truth is None:
            return self.cases(like)
        return (Case(like.study, batch, self.tell) for batch in self.survey.batches_to_pass())

    def _setup(self) -> Setup:
        tolerance, facts = self.study.judge.tolerance, self.study.backend.facts
        files = [path for path in self.input_files[:_MAX_SOURCES] if path.is_file()]
        named = self.folder.given if self.folder else self.model.path
        return Setup(
            subject=facts.name,
            precision=facts.precision,
            on_grids=facts.on_grids,
            format=tolerance.format.name,
            rtol=tolerance.rtol,
            atol=tolerance.atol,
            inner_l2_limit=self.study.judge.inner_l2_limit,
            model=str(named) if named else None,
            is_folder=self.folder is not None,
            data=None if self.settings.has_truth_in_memory else self.dataset.arguments,
            folder=os.getcwd(),
            options=to_json(self.settings.changed()),
            sources=tuple(Source(str(path), path.stat().st_size, digest_of(path)) for path in files),
            version=__version__,
        )
