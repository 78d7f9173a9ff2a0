"""`fix` across steps. Each trial runs them all, and the file is the model of one step."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from weakref import WeakKeyDictionary

from ..analysis.case import IN_FLOAT64, Case
from ..backends.emulated.engine import Emulated
from ..base.numerics.formats import Format
from ..base.search.keep import Kept, Unit
from ..graph.evaluate import Rule
from ..graph.model import Model, Values
from ..graph.runtime.precision import AsStored
from ..judge.judgement import Outcome
from ..programs.courses import OnePass, Stepped
from ..programs.engines import RoomyKernels
from ..reference.engine import Reference
from . import wording as fixes
from .converted import Written
from .draws import Trial
from .fixing import Fixer
from .widen import Widening, as_declared

_WHOLE: WeakKeyDictionary[Case, Case] = WeakKeyDictionary()


def in_full(case: Case) -> Case:
    """With every step, where a search saw only the first. Its reference is kept between trials."""
    if not (isinstance(case.batch, Stepped) and case.batch.whole):
        return case
    if case not in _WHOLE:
        _WHOLE[case] = Case(case.study, replace(case.batch.whole, feeds=case.batch.feeds), case.progress)
    return _WHOLE[case]


def _course_of(case: Case) -> Stepped:
    course = replace(case.batch.steps, feeds=case.batch.feeds) if isinstance(case.batch, OnePass) else case.batch
    assert isinstance(course, Stepped)
    return course


def _in_steps(case: Case, model: Model, rule: Rule, narrow: Mapping[str, Format]) -> Outcome:
    """All that goes into the model or comes out of it has the declared type, the state too."""
    case, declared = in_full(case), partial(as_declared, model=model, narrow=narrow)

    def outputs() -> Values:
        run = _course_of(case).start(model, declared(case.batch.feeds))
        run.carry = declared
        while run.step < run.schedule.count:
            case.progress("Running the steps", run.step, run.schedule.count)
            for _ in run.call(rule):
                pass
        got = declared(run.outputs)
        for name, rows in got.items() if isinstance(case.batch, OnePass) else ():
            got[name] = case.expected[name].copy()
            got[name][0, -len(rows) :] = rows
        return got

    return case.attempt(outputs)


class SteppedWidening(Widening):
    def __init__(self, case: Case, narrow_io: Mapping[str, Format]) -> None:
        """Both ends of a state take the narrow type, or a session could not feed it back."""
        narrow = dict(narrow_io)
        for ends in _course_of(case).schedule.states.items():
            if fmt := next(filter(None, map(narrow_io.get, ends)), None):
                narrow.update(dict.fromkeys(ends, fmt))
        super().__init__(case, narrow)

    def trial(self, keep: Collection[str]) -> Trial:
        return partial(_in_steps, model=self.case.model, rule=self.case.rule(self.plan(keep)), narrow=self.narrow_io)


class _SteppedFile(Written):
    @cached_property
    def _engine(self) -> Emulated:
        original = self.source.emulation.reference
        kernels = RoomyKernels(self.model, original.kernels.libraries)
        return Emulated(Reference(kernels, original.seed), AsStored(self.model), target=self.source.emulation.target)

    def trial(self, case: Case) -> Outcome:
        return _in_steps(case, self.model, lambda node: self._engine, {})


class SteppedFixer(Fixer):
    def _loadable(self, nodes: Unit, path: Path, checker: bool = True) -> Written:
        """A real session is tried on the first step."""
        case = self._widening.case
        self._widening.case = Case(self._case.study, _course_of(self._case).first_step(), case.progress)
        try:
            written = super()._loadable(nodes, path, checker)
        finally:
            self._widening.case = case
        return _SteppedFile(written.path, written.model, written.source)

    def _why_nothing_passes(self, kept: Kept) -> str:
        if kept.nodes is not None or not kept.finished:
            return super()._why_nothing_passes(kept)
        case, narrow = in_full(self._case), self._widening.narrow_io
        by_outputs = case.assess(as_declared(case.expected, case.model, narrow)).fails
        by_inputs = not by_outputs and _in_steps(case, case.model, case.rule(IN_FLOAT64), narrow).fails
        return fixes.on_nothing_passing(self._widening, kept.curve[-1][1], by_inputs=by_inputs, by_outputs=by_outputs)
