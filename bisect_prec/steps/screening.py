"""From the walk through every step to the case that is searched for the cause, and back to the report."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from math import prod

import numpy as np

from ..data.dataset import Batch, Dataset
from ..errors import InputError
from ..experiment import Bench, Case
from ..judge.metrics import COUNT
from ..locate.screen import Placed, Screening
from ..locate.undefined import has_unexplained_nan
from ..numerics.error import deviation
from ..phrases import counted, listed, relative
from ..progress import Progress
from ..report import Report, StepResult
from ..settings import Settings
from .cache import TOKENS, Decoder
from .courses import OnePass, Stepped
from .datasets import Prompts, SteppedData
from .walk import walk

# The searches hold this many elements of all outputs, and the trace measures nodes at this many steps.
_KEPT_ELEMENTS, _TRACED_STEPS = 1 << 21, 200
# Float64 in steps and in one pass differ by far less, and so does a float32 kernel that stands in for it.
_SAME = 1e-4


def for_one_step(settings: Settings, data: Dataset) -> Settings:
    judged = [data.decoder.logits] if isinstance(data, Prompts) else settings.judge
    if settings.judge and list(np.atleast_1d(settings.judge)) != list(np.atleast_1d(judged)):
        raise InputError(f"--decode judges {judged[0]}. Leave out --judge.")
    return replace(settings, state=(), steps=None, decode=None, prompt=(), judge=judged)


class Steps:
    def __init__(self, bench: Bench, data: SteppedData, settings: Settings, progress: Progress) -> None:
        fed = {output for course in data.courses() for output in course.schedule.states.values()}
        if lacking := sorted(fed.difference(bench.subject.model.graph.outputs)):
            raise InputError(f"The reference model has no output {listed(lacking)}. Pass one with the same state.")
        self._data, self._progress, self._notes = data, progress, list[str]()
        ignored = [name for name in bench.subject.model.graph.outputs if name not in bench.judge.outputs]
        if ignored := [name for name in ignored if not (settings.decode and name in fed)]:
            self._notes.append(f"Not judged: {listed(ignored)}.")
        self._walk = found = walk(bench, data.courses(), progress)
        self.bench, self._failing = found.bench, next((step for step in found.steps if step.ratio > 1), None)
        self.courses = [self._searched(course, settings.strict) for course in found.courses]
        self.batches: list[Batch] = list(self.courses)
        """The courses in the form that is searched."""
        worst = max(range(len(self.courses)), key=lambda i: (found.outcomes[i].ratio, found.outcomes[i].l2))
        if len(self.courses) > 1:
            self._notes.append(f"The nodes' figures are of the worst of {len(self.courses)} prompts: prompt {worst}.")
        case = self._in_one_pass(worst, data.decoder) if isinstance(data, Prompts) else None
        if case and isinstance(data, Prompts):
            self.batches = [OnePass.of(course, data.decoder) for course in self.courses]
        case = case or Case(self.bench, self.courses[worst], progress)
        self.screening = Screening(self.bench, self.batches.__iter__, progress, [Placed(case.batch)], found.outcome)
        self.screening.case = case
        # Only a reference with values that are not finite leaves some uncompared.
        if any(j.compared < j.sums[COUNT] for j in found.outcome.judgements.values()):
            cases = (case if i == worst else Case(self.bench, b, progress) for i, b in enumerate(self.batches))
            self.screening.undefined = next((each.batch for each in cases if has_unexplained_nan(each)), None)

    def _searched(self, course: Stepped, strict: bool) -> Stepped:
        """A long stream keeps its outputs, and has its nodes measured, only at some steps."""
        names, steps, shapes = list(self.bench.judge.outputs), self._walk.steps, self._walk.shapes
        if isinstance(self._data, Prompts):
            return course.keeping_all(names)
        worst = max(steps, key=lambda step: (step.ratio, step.l2)).step
        needed, kept = {worst, *([self._failing.step] if self._failing else [])}, {}
        for name in names:
            alike = [step for step, shape in enumerate(shapes) if shape[name] == shapes[worst][name]]
            most = _KEPT_ELEMENTS // len(names) // (prod(shapes[worst][name]) or 1)
            chosen = sorted({*_spread(alike, most), *needed.intersection(alike)})
            kept[name] = {step: row for row, step in enumerate(chosen)}
        if partial := [f"{name} at {len(rows):,}" for name, rows in kept.items() if len(rows) < len(steps)]:
            self._notes.append(f"Of {counted(len(steps), 'step')}, the searches saw {listed(partial, 3)}.")
        if strict or course.schedule.count <= _TRACED_STEPS:
            return replace(course, kept=kept)
        traced = frozenset({*_spread(list(range(course.schedule.count)), _TRACED_STEPS), *needed})
        self._notes.append(f"Every step was judged. The nodes' figures are from {len(traced):,} of them.")
        return replace(course, kept=kept, traced=traced)

    def _in_one_pass(self, sample: int, decoder: Decoder) -> Case | None:
        """A search costs one call of the model for each probe, and not one for each token, if that errs alike."""
        case = Case(self.bench, OnePass.of(self.courses[sample], decoder), self._progress)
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
        names = list(self.bench.judge.outputs)
        return (Case(self.bench, course.keeping_all(names), self._progress) for course in self.courses)

    @property
    def limits(self) -> list[str]:
        """What `fix` cannot vouch for."""
        return [note for note in self._notes if "the searches saw" in note]

    def added_to(self, report: Report) -> Report:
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
            notes=(*self._notes, *report.notes),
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
