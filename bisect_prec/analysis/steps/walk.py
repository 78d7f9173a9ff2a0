"""Both sides through all the steps, side by side. Steps are judged as rows of data are, a few at a time."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...base.numerics.error import are_real, distances, finite_magnitudes, relative_norm
from ...base.numerics.formats import Array, is_float, widen
from ...base.progress import Progress
from ...data.dataset import Batch
from ...errors import InputError, NodeError, blaming_the_data, having_to_load
from ...graph.evaluate import Engine
from ...graph.model import Value, Values
from ...judge.judge import Expected
from ...judge.judgement import Outcome, pooled
from ...judge.scales import Scales, tail_of
from ...programs.decoding import Generating
from ...programs.engines import Widened
from ...programs.stepped import Stepped
from ...report import StepResult
from ..case import Study
from .tokens import with_tokens

# Steps are judged together up to the first size, and the judge takes its scale from those up to the second.
_CHUNK_ELEMENTS, _CHUNK_STEPS, _HEAD_ELEMENTS = 1 << 18, 1024, 1 << 21


class _Pair(NamedTuple):
    """One step's judged outputs."""

    result: StepResult
    reference: Values
    floors: Values
    terms: dict[str, float]
    got: Values | NodeError
    mask: Array | None

    @property
    def shapes(self) -> tuple[object, ...]:
        got = {} if isinstance(self.got, NodeError) else self.got
        return tuple(x.shape for x in (*self.reference.values(), *got.values(), self.mask) if x is not None)


@dataclass
class Walk:
    study: Study
    """Its judge has the scale of the steps."""
    outcome: Outcome = field(default_factory=lambda: Outcome({}))
    steps: list[StepResult] = field(default_factory=list)
    courses: list[Batch] = field(default_factory=list)
    """With the tokens that the reference chose."""
    outcomes: list[Outcome] = field(default_factory=list)
    """Of each course."""
    shapes: list[dict[str, tuple[int, ...]]] = field(default_factory=list)
    """Of each step's judged outputs."""
    last_rows: list[Values] = field(default_factory=list)
    """The reference's at each course's last step."""
    stalled: dict[str, float] = field(default_factory=dict)
    """Of each state's elements that the reference moved in a stream's last step, the part that stood still."""


def walk(study: Study, courses: Iterable[Batch], progress: Progress) -> Walk:
    found = Walk(study, courses=list(courses))
    emulation = study.backend.emulation
    # An original's weights take the place of the model's own, so those are not worth widening.
    reference = study.oracle.engine
    if reference is emulation.reference:
        reference = Widened(reference, emulation.model)
    chunks = (
        chunk
        for sample, course in enumerate(found.courses)
        for chunk in _chunks(_pairs(found, course, sample, reference, progress))
    )
    head, held = deque[list[_Pair]](), 0
    while held < _HEAD_ELEMENTS and (first := next(chunks, None)):
        head.append(first)
        held += sum(max(x.size, 32) for pair in first for x in pair.reference.values())
    judge = study.judge.based_on([_expected(chunk) for chunk in head])
    parts: list[list[Outcome]] = [[] for _ in found.courses]
    for chunk in itertools.chain((head.popleft() for _ in range(len(head))), chunks):
        expected, got = _expected(chunk), [pair.got for pair in chunk if not isinstance(pair.got, NodeError)]
        if isinstance(raised := chunk[0].got, NodeError):
            outcome = Outcome({}, raised=raised)
        else:
            outcome = judge.outcome({name: np.stack([x[name] for x in got]) for name in got[0]}, expected)
        parts[chunk[0].result.sample].append(replace(outcome, outputs=None))
        found.shapes += [{name: x.shape for name, x in chunk[0].reference.items()}] * len(chunk)
        found.steps += _measured(chunk, outcome, expected)
    found.study, found.outcomes = replace(study, judge=judge), list(map(pooled, parts))
    found.outcome = pooled([outcome for part in parts for outcome in part])
    ratios = iter(replace(found.outcome, raised=None).row_ratios(0).tolist() if found.outcome.judgements else ())
    found.steps = [step if step.ratio else replace(step, ratio=next(ratios)) for step in found.steps]
    return found


def _pairs(found: Walk, course: Batch, sample: int, reference: Engine, progress: Progress) -> Iterator[_Pair]:
    backend, names, program, mask = (
        found.study.backend,
        list(found.study.judge.outputs),
        course.program,
        found.study.mask,
    )
    assert isinstance(program, Stepped)
    model, tail, is_running = backend.model, tail_of(backend.model), True
    exact, rounded = program.start(model, course.feeds), program.start(model, course.feeds)
    rule = backend.rule(lambda node: backend.emulation)
    for step in itertools.takewhile(lambda step: step < found.courses[sample].program.count, itertools.count()):
        progress("Running the steps", sample * program.count + step, len(found.courses) * program.count)
        scales, result, before = Scales(), StepResult(step, sample), (exact.values, rounded.values)
        try:
            with blaming_the_data():
                for each in exact.call(lambda node: reference):
                    scales.see(each, model, reference, tail)
        except InputError as error:
            raise InputError(f"At step {step:,} of {course.label}: {error}") from error
        if not program.follow(course.feeds, step, exact.last):
            feeds, ended = program.ended(course.feeds, step + 1)
            found.courses[sample] = replace(course, feeds=feeds, program=ended)
        if not is_running:
            continue
        wanted = {name: widen(exact.row_of(exact.last[name])) for name in names}
        floors = {name: exact.row_of(scales.floors[name]) for name in names if name in scales.floors}
        try:
            with having_to_load():
                rounded.call_unwatched(rule)
            got: Values | NodeError = {name: rounded.row_of(rounded.last[name]) for name in names}
        except NodeError as error:
            got, is_running = error, False
        if isinstance(program, Generating):
            allowed = program.generation.allowed
            logits = None if isinstance(got, NodeError) else allowed(got[names[0]], step)
            result = with_tokens(result, logits, allowed(wanted[names[0]], step), backend.facts.usual_format)
        elif step and step + 1 == program.count and is_running:
            sides = before[0], exact.values, before[1], rounded.values
            found.stalled = {name: _stalled(*(side[name] for side in sides)) for name in program.states}
        yield _Pair(
            result, wanted, floors, scales.terms, got, program.mask_at(course.feeds, mask, [step]) if mask else None
        )
    found.last_rows.append({name: exact.row_of(exact.last[name]) for name in names})


def _stalled(old: Value, new: Value, subject_old: Value, subject_new: Value) -> float:
    if not all(is_float(x) and x.shape == new.shape for x in (new, old, subject_old, subject_new)):
        return 0.0
    moves = np.isfinite(new) & (new != old)
    stays = moves & np.isfinite(subject_new) & (subject_new == subject_old)
    return float(stays.sum() / max(moves.sum(), 1))


def _chunks(pairs: Iterator[_Pair]) -> Iterator[list[_Pair]]:
    for _, alike in itertools.groupby(pairs, lambda pair: pair.shapes):
        for first in alike:
            size = sum(x.size for x in first.reference.values())
            yield [first, *itertools.islice(alike, min(_CHUNK_ELEMENTS // (size or 1), _CHUNK_STEPS))]  # noqa: B031


def _expected(chunk: list[_Pair]) -> Expected:
    values = {name: np.stack([pair.reference[name] for pair in chunk]) for name in chunk[0].reference}
    scales = Scales()
    scales.terms = chunk[-1].terms
    for name in {name for pair in chunk for name in pair.floors}:
        blank = np.zeros(values[name].shape[1:])
        scales.floors[name] = np.stack([pair.floors.get(name, blank) for pair in chunk])
    masks = [pair.mask for pair in chunk if pair.mask is not None]
    return Expected(values, scales, np.concatenate(masks) if masks else None)


def _measured(chunk: list[_Pair], outcome: Outcome, expected: Expected) -> Iterator[StepResult]:
    """Each step with its worst output's relative L2 error."""
    if outcome.outputs is None:
        yield replace(chunk[0].result, l2=np.inf, ratio=np.inf)
        return
    errors = {name: _row_errors(widen(got), expected, name) for name, got in outcome.outputs.items()}
    for row, pair in enumerate(chunk):
        l2, name = max((column[row], name) for name, column in errors.items())
        yield replace(pair.result, l2=l2, output=name)


@np.errstate(all="ignore")
def _row_errors(got: Array, expected: Expected, name: str) -> list[float]:
    reference = expected.values[name]
    if got.shape != reference.shape:
        return [np.inf] * len(reference)
    if are_real(got, reference):
        sides = distances(got, reference) ** 2, finite_magnitudes(reference) ** 2
    else:
        sides = np.asarray(got != reference), np.ones(got.shape)
    rows = zip(*sides, expected.counted(reference.shape), strict=True)
    return [float(relative_norm(noise[live].sum(), signal[live].sum())) for noise, signal, live in rows]
