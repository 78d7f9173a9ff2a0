"""From the walk through every step to the case that is searched for the cause, and back to the report."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from math import prod

import numpy as np

from ...base import thresholds
from ...base.numerics.error import deviation
from ...base.phrases import counted, listed, percent, relative
from ...base.progress import Progress
from ...data.dataset import Batch, Dataset
from ...data.media.tokenizer import Tokenizer
from ...errors import InputError, NodeError
from ...folders.merged import BRANCH
from ...graph.program import Program
from ...programs.cache import TOKENS
from ...programs.datasets import Prompts, SteppedData
from ...programs.decoding import Decoding, Generating, OnePass
from ...programs.stepped import Stepped
from ...report import Report, StepResult, Texts
from ...settings import Settings
from ..case import Case, Study
from ..investigation import Investigation
from ..locate.screen import Placed, Runner, Screening
from ..locate.trace import Trace, trace
from ..locate.undefined import has_unexplained_nan
from ..readings import noise_of
from ..survey import Survey
from ..wording import notes
from .walk import walk

# The searches hold this many elements of all outputs.
_KEPT_ELEMENTS = 1 << 21
# The trace measures about this many runs of a node, at no fewer and no more than these steps.
_TRACED_NODES, _LEAST_TRACED, _MOST_TRACED = 12_000, 4, 200
# A course with more runs of a node is searched first in its early steps, up to this part of its worst error.
_LONG_STREAM, _ENOUGH_ERROR = 2_000, 0.2
# The subject writes its own text for this many of the prompts on which a token changes.
_MOST_TEXTS = 3


class StepSurvey(Survey):
    def __init__(self, study: Study, dataset: Dataset, settings: Settings, runner: Runner, progress: Progress) -> None:
        assert isinstance(dataset, SteppedData)
        courses = list(dataset.courses())
        fed = {output for course in courses for _, output in course.program.links}
        needed = {output for course in courses for output in course.program.states.values()}
        if lacking := sorted(needed.difference(study.backend.model.graph.outputs)):
            if other := study.backend.implementation:
                raise InputError(f"{other.label} shows no {listed(lacking)}. Include the state among its outputs.")
            raise InputError(f"The reference model has no output {listed(lacking)}. Pass one with the same state.")
        self._notes = list[str]()
        ignored = [name for name in study.backend.model.graph.outputs if name not in study.judge.outputs]
        if ignored := [name for name in ignored if not (settings.decode and name in fed)]:
            self._notes.append(notes.on_unjudged(ignored))
        self._walk = found = walk(study, courses, progress)
        super().__init__(found.study, dataset, settings, runner, progress)
        self._failing = next((step for step in found.steps if step.ratio > 1), None)
        self._programs = [self._searched(_stepped(course), sample) for sample, course in enumerate(found.courses)]
        self._worst = max(range(len(found.courses)), key=lambda i: (found.outcomes[i].ratio, found.outcomes[i].l2))

    def _course(self, sample: int, program: Program) -> Batch:
        return replace(self._walk.courses[sample], program=program)

    def batches(self) -> Iterator[Batch]:
        for sample, program in enumerate(self._programs):
            if isinstance(program, Decoding) and self._in_one_pass:
                yield self._course(sample, OnePass(steps=program))
            else:
                yield self._course(sample, program)

    def whole_batches(self) -> Iterator[Batch]:
        """Their outputs have a row for every step."""
        names = self.study.judge.outputs
        return (self._course(sample, each.keeping_all(names)) for sample, each in enumerate(self._programs))

    @cached_property
    def screening(self) -> Screening:
        found, worst = self._walk, self._worst
        if calls := self.study.backend.calls_made():
            return self._of_the_first_wrong_call(calls)
        case, traced = self._in_one_pass or (
            Case(self.study, self._course(worst, self._shortened(worst)), self.progress),
            None,
        )
        screening = Screening(self.study, self.batches, self.progress, [Placed(case.batch)], found.outcome)
        screening.case, screening.traced = case, traced
        # Only a reference with values that are not finite leaves some uncompared.
        if any(j.compared < j.counted for j in found.outcome.judgements.values()):
            batches = enumerate(self.batches())
            cases = (case.in_full if i == worst else Case(self.study, batch, self.progress) for i, batch in batches)
            screening.undefined = next((each.batch for each in cases if has_unexplained_nan(each)), None)
        return screening

    def _of_the_first_wrong_call(self, calls: Sequence[Batch]) -> Screening:
        """Another implementation is compared on its own state, at the first step that fails or else the worst."""
        steps = self._walk.steps
        step = self._failing or max(steps, key=lambda step: step.ratio)
        study = replace(self.study, judge=self.study.judge.of_steps(False))
        self._notes.append(f"The tree shows step {step.step:,} alone, on the state that it gave itself.")
        call = calls[min(steps.index(step), len(calls) - 1)]
        return Screening(study, lambda: iter([call]), self.progress, [Placed(call)], self._walk.outcome)

    def _searched(self, program: Stepped, sample: int) -> Stepped:
        """A long course keeps its outputs, and has its nodes measured, only at some steps."""
        names, count = list(self.study.judge.outputs), program.count
        steps = [step for step in self._walk.steps if step.sample == sample and step.step < count]
        worst = max(steps, key=lambda step: (step.ratio, step.l2)).step
        needed = {worst, *[step.step for step in steps if step.ratio > 1][:1]}
        most = min(max(_TRACED_NODES // len(self.study.backend.model.nodes), _LEAST_TRACED), _MOST_TRACED)
        if count > most and not self.settings.strict:
            program = replace(program, traced=frozenset({*_spread(list(range(count)), most), *needed}))
        if isinstance(program, Generating):
            return program.keeping_all(names)
        shapes, kept = self._walk.shapes[:count], {}
        for name in names:
            alike = [step for step, shape in enumerate(shapes) if shape[name] == shapes[worst][name]]
            most = _KEPT_ELEMENTS // len(names) // (prod(shapes[worst][name]) or 1)
            chosen = sorted({*_spread(alike, most), *needed.intersection(alike)})
            kept[name] = {step: row for row, step in enumerate(chosen)}
        return replace(program, kept=kept)

    def _shortened(self, sample: int) -> Stepped:
        """Every probe runs all the steps again, so it pays to stop where the failure is plain."""
        program, steps = self._programs[sample], [step for step in self._walk.steps if step.sample == sample]
        is_long = program.count * len(self.study.backend.model.nodes) > _LONG_STREAM
        if not (self._failing and is_long):
            return program
        ratio, l2 = (_ENOUGH_ERROR * max(column) for column in zip(*((s.ratio, s.l2) for s in steps), strict=True))
        plain = next((step for step in steps if step.ratio >= max(ratio, 2) and step.l2 >= l2), steps[-1])
        # The second step is the first to read a state that the model wrote.
        if 2 * (count := max(plain.step + 1, 2)) > program.count:
            return program
        return self._searched(program.first(count), sample)

    def investigation(self, with_shares: bool) -> Investigation:
        """What the first steps showed stands only if its cure makes all of them pass."""
        screening, found = self.screening, super().investigation(with_shares)
        report, whole = found.report, screening.case.in_full
        # A search that found no cure claims none, and a longer one would get no further.
        if whole is screening.case or self._in_one_pass or (report.faults and not report.noise):
            return found
        if report.faults and not report.opened:
            # Only a run of the reference tells a case how many trips a loop should take.
            if not any(node.bodies for node in whole.model.nodes) and (expected := self._walk.expected(whole.batch)):
                whole.knowing(expected)
            cured = whole.run(found.cure)
            if not cured.fails and (noise := noise_of(cured)):
                return found._replace(report=replace(report, noise=noise))
        screening.case, screening.worst = whole, [Placed(whole.batch)]
        return super().investigation(with_shares)

    @cached_property
    def _in_one_pass(self) -> tuple[Case, Trace] | None:
        """A search costs one call of the model for each probe, and not one for each token, if that errs alike."""
        sample, program = self._worst, self._programs[self._worst]
        # With a branch for the cache, one pass would run other nodes than the steps.
        if not isinstance(program, Decoding) or BRANCH in program.decoder.model.graph.inputs:
            return None
        case, name = (
            Case(self.study, self._course(sample, OnePass(steps=program)), self.progress),
            program.decoder.logits,
        )
        if known := self._walk.in_one_pass.pop(sample, None):
            case.knowing(known)
        try:
            logits = case.expected[name]
        except InputError:
            return None
        if logits.shape[:2] != case.batch.feeds[TOKENS].shape:
            return None
        apart = deviation(self._walk.last_rows[sample][name], logits[0, -1], 1.0, (1.0, 1.0)).l2
        if apart > thresholds.SAME_LOGITS:
            self._notes.append(
                f"Even in float64, the last logits from the cache are {relative(apart)} away from those of the same "
                "tokens in one pass. Check how the export handles positions and the mask."
            )
            return None
        traced = trace(case)
        once, stepped = traced.outcome, self._walk.outcomes[sample]
        is_alike = once.l2 <= 2 * stepped.l2 and stepped.l2 <= 2 * once.l2
        if is_alike and once.fails == stepped.fails:
            self._notes.append(notes.IN_ONE_CALL)
            return case, traced
        if not is_alike and (once.fails or stepped.fails):
            self._notes.append(notes.on_one_pass(once, stepped, case.model))
        return None

    def limits(self) -> list[str]:
        count, program = len(self._walk.steps), self._programs[0]
        partial = {name: len(rows) for name, rows in program.kept.items() if len(rows) < count}
        if isinstance(program, Generating) or not partial:
            return []
        first, *others = partial
        rest = f", and skipped steps of {counted(len(others), 'other output')} too" if others else ""
        return [f"To save memory, the search compared {first} at only {partial[first]:,} of the {count:,} steps{rest}."]

    def _with_worst_value(self, report: Report) -> int | None:
        """The prompt that the headline of a failure points at."""
        element = report.worst_output.worst if report.worst_output and report.verdict == "fail" else None
        return self._walk.steps[element.index[0]].sample if element and element.index else None

    def _on_the_steps(self, report: Report) -> Iterator[str]:
        if self._programs[1:]:
            yield notes.on_worst_prompt(self._worst, len(self._programs), self._with_worst_value(report))
        stalled = {name: part for name, part in self._walk.stalled.items() if part >= 0.5}
        if stalled and report.verdict == "fail":
            parts = listed([f"{percent(part)} of {name}" for name, part in stalled.items()], 3)
            yield f"The state stalls: the last step leaves {parts} as it was, where float64 moves it."
        yield from self.limits()
        program = self.screening.case.program
        if isinstance(program, Stepped) and (program.whole or program.traced):
            some = [f"{len(program.traced):,}"] if program.traced else []
            seen = " of ".join([*some, f"the first {program.count:,}" if program.whole else "them"])
            cure = ", and so was the cure" if program.whole and report.noise else ""
            yield f"Every step was judged{cure}. The tree shows {seen}."

    def described(self, report: Report) -> Report:
        steps, prompts, texts = self._walk.steps, list[str](), list[Texts]()
        first = self._failing
        if isinstance(self.dataset, Prompts):
            first = min((step for step in steps if step.change), key=lambda step: step.step, default=None)
            if self.dataset.tokenizer:
                steps = list(self._with_text(steps, self.dataset))
                prompts = [self._prompt(sample, self.dataset.tokenizer) for sample in range(len(self._programs))]
                changed = list(dict.fromkeys(step.sample for step in steps if step.change))
                texts = [self._texts(sample, self.dataset.tokenizer) for sample in changed[:_MOST_TEXTS]]
        return replace(
            report,
            steps=tuple(steps),
            first_divergent_step=first.step if first else None,
            steps_were_searched=self.screening.case.program.is_stepped,
            prompts=tuple(prompts),
            texts=tuple(texts),
            notes=(*self._notes, *self._on_the_steps(report), *report.notes),
        )

    def _tokens(self, sample: int, step: int) -> list[int]:
        """All that this step has read."""
        course = self._walk.courses[sample]
        return list(_generating(course).read_by(course.feeds, step)[0].tolist())

    def _prompt(self, sample: int, tokenizer: Tokenizer) -> str:
        """An encoder's text comes before what its decoder starts with."""
        course, start = self._walk.courses[sample], tokenizer.decode(self._tokens(sample, 0))
        if _generating(course).tokens == TOKENS or TOKENS not in course.feeds:
            return start
        return f"{tokenizer.decode(course.feeds[TOKENS][0].tolist())} {start}"

    def _texts(self, sample: int, tokenizer: Tokenizer) -> Texts:
        course, backend, most = self._walk.courses[sample], self.study.backend, self.settings.decode or 1
        program, rule = _generating(course), backend.rule(lambda node: backend.emulation)
        own = list[int]()
        with suppress(NodeError):
            for token in program.generate(backend.model, course.feeds, rule, most):
                self.progress("Writing its own text", len(own), most)
                own.append(token)
        right = self._tokens(sample, program.count - 1)[program.prompt_length(course.feeds) :]
        right += [step.token or 0 for step in self._walk.steps if (step.sample, step.step) == (sample, len(right))]
        return Texts(sample, tokenizer.decode(right), tokenizer.decode(own))

    def _with_text(self, steps: Iterable[StepResult], data: Prompts) -> Iterator[StepResult]:
        assert data.tokenizer
        for step in steps:
            before, tokens = self._tokens(step.sample, step.step), (step.token, step.subject_token)
            text, other = (None if token is None else data.tokenizer.piece(before, token) for token in tokens)
            yield replace(step, text=text, subject_text=other)


def _stepped(course: Batch) -> Stepped:
    assert isinstance(course.program, Stepped)
    return course.program


def _generating(course: Batch) -> Generating:
    assert isinstance(course.program, Generating)
    return course.program


def _spread(steps: list[int], most: int) -> list[int]:
    """Evenly, with the last."""
    return [steps[i] for i in np.linspace(len(steps) - 1, 0, min(max(most, 1), len(steps))).round().astype(int)]
