"""From the walk through every step to the case that is searched for the cause, and back to the report."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod

import numpy as np

from ...base.numerics.error import deviation
from ...base.phrases import counted, listed, percent, relative
from ...base.progress import Progress
from ...data.dataset import Batch, Dataset
from ...errors import InputError
from ...programs.cache import BRANCH, TOKENS, Decoder
from ...programs.courses import OnePass, Stepped
from ...programs.datasets import Prompts, SteppedData
from ...repair.stepped import SteppedWidening, in_full
from ...report import Noise, Report, StepResult
from ...settings import Settings
from ..case import Case, Study
from ..investigate import investigate
from ..locate.screen import Placed, Screening
from ..locate.undefined import has_unexplained_nan
from .walk import walk

# The searches hold this many elements of all outputs.
_KEPT_ELEMENTS = 1 << 21
# The trace measures about this many runs of a node, at no fewer and no more than these steps.
_TRACED_NODES, _LEAST_TRACED, _MOST_TRACED = 12_000, 4, 200
# A course with more runs of a node is searched first in its early steps, up to this part of its worst error.
_LONG_STREAM, _ENOUGH_ERROR = 2_000, 0.2
# Float64 in steps and in one pass differ by far less, and so does a float32 kernel that stands in for it.
_SAME = 1e-4


def for_one_step(settings: Settings, data: Dataset) -> Settings:
    judged = [data.decoder.logits] if isinstance(data, Prompts) else settings.judge
    if settings.judge and list(np.atleast_1d(settings.judge)) != list(np.atleast_1d(judged)):
        raise InputError(f"--decode judges {judged[0]}. Leave out --judge.")
    return replace(settings, state=(), steps=None, decode=None, prompt=(), judge=judged)


class Steps:
    def __init__(self, study: Study, data: SteppedData, settings: Settings, progress: Progress) -> None:
        fed = {output for course in data.courses() for output in course.schedule.states.values()}
        if lacking := sorted(fed.difference(study.backend.model.graph.outputs)):
            raise InputError(f"The reference model has no output {listed(lacking)}. Pass one with the same state.")
        self._data, self._settings, self._progress, self._notes = data, settings, progress, list[str]()
        ignored = [name for name in study.backend.model.graph.outputs if name not in study.judge.outputs]
        if ignored := [name for name in ignored if not (settings.decode and name in fed)]:
            self._notes.append(f"Not judged: {listed(ignored)}.")
        self._walk = found = walk(study, data.courses(), progress)
        self.study, self._failing = found.study, next((step for step in found.steps if step.ratio > 1), None)
        self.courses = [self._searched(course, sample) for sample, course in enumerate(found.courses)]
        self.batches: list[Batch] = list(self.courses)
        """The courses in the form that is searched."""
        worst = max(range(len(self.courses)), key=lambda i: (found.outcomes[i].ratio, found.outcomes[i].l2))
        if len(self.courses) > 1:
            self._notes.append(f"The nodes' figures are of the worst of {len(self.courses)} prompts: prompt {worst}.")
        case = self._in_one_pass(worst, data.decoder) if isinstance(data, Prompts) else None
        if case and isinstance(data, Prompts):
            self.batches = [OnePass.of(course, data.decoder) for course in self.courses]
        case = case or Case(self.study, self._shortened(worst), progress)
        self.screening = Screening(self.study, self.batches.__iter__, progress, [Placed(case.batch)], found.outcome)
        self.screening.case = case
        # Only a reference with values that are not finite leaves some uncompared.
        if any(j.compared < j.counted for j in found.outcome.judgements.values()):
            cases = (in_full(case) if i == worst else Case(self.study, b, progress) for i, b in enumerate(self.batches))
            self.screening.undefined = next((each.batch for each in cases if has_unexplained_nan(each)), None)

    def _searched(self, course: Stepped, sample: int) -> Stepped:
        """A long course keeps its outputs, and has its nodes measured, only at some steps."""
        names, count = list(self.study.judge.outputs), course.schedule.count
        steps = [step for step in self._walk.steps if step.sample == sample and step.step < count]
        worst = max(steps, key=lambda step: (step.ratio, step.l2)).step
        needed = {worst, *[step.step for step in steps if step.ratio > 1][:1]}
        most = min(max(_TRACED_NODES // len(self.study.backend.model.nodes), _LEAST_TRACED), _MOST_TRACED)
        if count > most and not self._settings.strict:
            course = replace(course, traced=frozenset({*_spread(list(range(count)), most), *needed}))
        if isinstance(self._data, Prompts):
            return course.keeping_all(names)
        shapes, kept = self._walk.shapes[:count], {}
        for name in names:
            alike = [step for step, shape in enumerate(shapes) if shape[name] == shapes[worst][name]]
            most = _KEPT_ELEMENTS // len(names) // (prod(shapes[worst][name]) or 1)
            chosen = sorted({*_spread(alike, most), *needed.intersection(alike)})
            kept[name] = {step: row for row, step in enumerate(chosen)}
        return replace(course, kept=kept)

    def _shortened(self, sample: int) -> Stepped:
        """Every probe runs all the steps again, so it pays to stop where the failure is plain."""
        course, steps = self.courses[sample], [step for step in self._walk.steps if step.sample == sample]
        schedule = course.schedule
        is_long = schedule.count * len(self.study.backend.model.nodes) > _LONG_STREAM
        if not (self._failing and is_long):
            return course
        ratio, l2 = (_ENOUGH_ERROR * max(column) for column in zip(*((s.ratio, s.l2) for s in steps), strict=True))
        plain = next((step for step in steps if step.ratio >= max(ratio, 2) and step.l2 >= l2), steps[-1])
        # The second step is the first to read a state that the model wrote.
        if 2 * (count := max(plain.step + 1, 2)) > schedule.count:
            return course
        first = self._searched(replace(course, schedule=schedule.first(count), traced=None), sample)
        return replace(first, whole=course)

    def _confirmed(self, report: Report) -> Report:
        """What the first steps showed stands only if its cure makes all of them pass."""
        case = self.screening.case
        # A search that found no cure claims none, and a longer one would get no further.
        if in_full(case) is case or (report.faults and not report.noise):
            return report
        if report.faults:
            cured = SteppedWidening(case, {}).trial({name for fault in report.faults for name in fault.keep})(case)
            if not cured.fails and (name := cured.worst_output):
                return replace(report, noise=Noise(name, cured.judgements[name].l2, cured.ratio))
        self.screening.case = in_full(case)
        self.screening.worst = [Placed(self.screening.case.batch)]
        return investigate(self.screening, self._settings).report

    def _in_one_pass(self, sample: int, decoder: Decoder) -> Case | None:
        """A search costs one call of the model for each probe, and not one for each token, if that errs alike."""
        if BRANCH in decoder.model.graph.inputs:  # one pass would run other nodes than the steps
            return None
        case = Case(self.study, OnePass.of(self.courses[sample], decoder), self._progress)
        try:
            logits = case.expected[decoder.logits]
        except InputError:
            return None
        if logits.shape[:2] != case.batch.feeds[TOKENS].shape:
            return None
        apart = deviation(self._walk.last_rows[sample][decoder.logits], logits[0, -1], 1.0, (1.0, 1.0)).l2
        if apart > _SAME:
            self._notes.append(
                f"Even in float64, the last logits from the cache are {relative(apart)} away from those of the same "
                "tokens in one pass. Check how the export handles positions and the mask."
            )
            return None
        once, stepped = case.whole(), self._walk.outcomes[sample]
        if once.fails != stepped.fails or not (once.l2 <= 2 * stepped.l2 and stepped.l2 <= 2 * once.l2):
            return None
        self._notes.append("The nodes' figures are from one pass over the same tokens, which errs as the steps do.")
        return case

    def whole_cases(self) -> Iterator[Case]:
        """Their outputs have a row for every step."""
        names = list(self.study.judge.outputs)
        return (Case(self.study, course.keeping_all(names), self._progress) for course in self.courses)

    @property
    def limits(self) -> list[str]:
        """What `fix` cannot vouch for."""
        count, kept = len(self._walk.steps), self.courses[0].kept.items()
        partial = [f"{name} at {len(rows):,}" for name, rows in kept if len(rows) < count]
        if isinstance(self._data, Prompts) or not partial:
            return []
        return [f"Of {counted(count, 'step')}, the searches saw {listed(partial, 3)}."]

    def _on_the_steps(self, report: Report) -> Iterator[str]:
        stalled = {name: part for name, part in self._walk.stalled.items() if part >= 0.5}
        if stalled and report.verdict == "fail":
            parts = listed([f"{percent(part)} of {name}" for name, part in stalled.items()], 3)
            yield f"The state stalls: the last step leaves {parts} as it was, where float64 moves it."
        yield from self.limits
        course = self.screening.case.batch
        if isinstance(course, Stepped) and (course.whole or course.traced):
            count = course.schedule.count
            some = [f"{len(course.traced):,}"] if course.traced else []
            seen = " of ".join([*some, f"the first {count:,}" if course.whole else "them"])
            cure = ", and so was the cure" * bool(course.whole and report.noise)
            yield f"Every step was judged{cure}. The nodes' figures are from {seen}."

    def added_to(self, report: Report) -> Report:
        report, case = self._confirmed(report), self.screening.case
        if isinstance(case.batch, Stepped) and (culprit := report.culprit):
            case.batch = replace(case.batch, blamed=next(iter(culprit.iteration), 0))
            # A rewrite is checked on one call.
            faults = tuple(replace(fault, can_rewrite=False) for fault in report.faults)
            report = replace(report, culprit=replace(culprit, can_rewrite=False), faults=faults)
        steps, prompts = self._walk.steps, list[str]()
        first = self._failing
        if isinstance(self._data, Prompts):
            first = min((step for step in steps if step.change), key=lambda step: step.step, default=None)
            if self._data.tokenizer:
                steps = list(self._with_text(steps, self._data))
                prompts = [self._data.tokenizer.decode(self._tokens(i, 0)) for i in range(len(self.courses))]
        return replace(
            report,
            steps=tuple(steps),
            first_divergent_step=first.step if first else None,
            steps_were_searched=isinstance(self.batches[0], Stepped),
            prompts=tuple(prompts),
            notes=(*self._notes, *self._on_the_steps(report), *report.notes),
        )

    def _tokens(self, sample: int, step: int) -> list[int]:
        """All that this step has read."""
        course = self.courses[sample]
        tokens = course.feeds[TOKENS][0]
        return list(tokens[: len(tokens) - course.schedule.count + 1 + step].tolist())

    def _with_text(self, steps: Iterable[StepResult], data: Prompts) -> Iterator[StepResult]:
        assert data.tokenizer
        for step in steps:
            before, tokens = self._tokens(step.sample, step.step), (step.token, step.subject_token)
            text, other = (None if token is None else data.tokenizer.piece(before, token) for token in tokens)
            yield replace(step, text=text, subject_text=other)


def _spread(steps: list[int], most: int) -> list[int]:
    """Evenly, with the last."""
    return [steps[i] for i in np.linspace(len(steps) - 1, 0, min(max(most, 1), len(steps))).round().astype(int)]
