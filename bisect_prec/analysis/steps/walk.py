"""Both sides through all the steps, side by side. Steps are judged as rows of data are, a few at a time."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ...base.frozen import with_fields
from ...base.numerics.error import are_real, distances, finite_magnitudes, relative_norm
from ...base.numerics.formats import Array, is_float, widen
from ...base.progress import Progress
from ...data.dataset import Batch
from ...errors import InputError, NodeError, blaming_the_data
from ...graph.model import Value, Values
from ...judge.expected import Expected
from ...judge.judgement import Outcome, pooled
from ...judge.ledger import Ledger, scaled_by_head
from ...judge.scales import Scales, scaling_the_outputs, tail_of
from ...programs.decoding import Generating
from ...programs.stepped import Stepped
from ...programs.stream import Stream
from ...report import StepResult
from ..case import Study
from .draft import Drafter
from .side import backend_steps
from .tokens import with_tokens

# Steps are judged together up to the first size, and the judge takes its scale from those up to the second.
_CHUNK_ELEMENTS, _CHUNK_STEPS, _HEAD_ELEMENTS = 1 << 18, 1024, 1 << 21
_KEPT_ELEMENTS = 1 << 21


class _Right(NamedTuple):
    """The reference at one step."""

    values: Values
    floors: Values
    scales: Scales
    states: tuple[Values, ...] = ()
    """Before the step, and after it."""


class _Pair(NamedTuple):
    """One step's judged outputs."""

    result: StepResult
    reference: Values
    floors: Values
    scales: Scales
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
    reference: list[Expected] = field(default_factory=list)
    """Of a short stream, all its steps in chunks."""
    cancelled: set[str] = field(default_factory=set)
    """As in Scales, at any step."""
    in_one_pass: dict[int, Expected] = field(default_factory=dict)
    """The reference on all the tokens of the last course that was drafted."""

    def expected(self, course: Batch) -> Expected | None:
        """What a run of the reference would give for this stream, if the walk still has it."""
        program, mask = course.program, self.study.mask
        if not (self.reference and isinstance(program, Stream)):
            return None
        values, scales = Values(), Scales()
        scales.terms, scales.cancelled = self.reference[-1].scales.terms, self.cancelled
        for name, steps in program.kept.items():
            rows = [row for chunk in self.reference for row in chunk.values[name]]
            values[name] = np.stack([rows[step] for step in steps])
            if any(name in chunk.scales.floors for chunk in self.reference):
                floors = [row for chunk in self.reference for row in _floors_or_zeros(chunk, name)]
                scales.floors[name] = np.stack([floors[step] for step in steps])
        return Expected(values, scales, program.counted(course.feeds, mask))


def walk(study: Study, courses: Iterable[Batch], progress: Progress) -> Walk:
    found = Walk(study, courses=list(courses))
    with closing(Drafter(study, progress)) as drafter:
        samples = range(len(found.courses))
        _judge(found, (chunk for sample in samples for chunk in _chunks(_pairs(found, sample, drafter, progress))))
    return found


def _judge(found: Walk, chunks: Iterator[list[_Pair]]) -> None:
    study = found.study
    judge, chunks = scaled_by_head(study.judge, chunks, _expected, _room_of)
    ledgers = [Ledger(judge) for _ in found.courses]
    room = _KEPT_ELEMENTS if isinstance(found.courses[0].program, Stream) and len(found.courses) == 1 else 0
    for chunk in chunks:
        expected = _expected(chunk)
        room -= sum(x.size for x in (*expected.values.values(), *expected.scales.floors.values()))
        found.reference = [*found.reference, expected] if room > 0 else []
        found.cancelled.update(*(pair.scales.cancelled for pair in chunk))
        outcome = ledgers[chunk[0].result.sample].add(_got(chunk), expected)
        found.shapes += [{name: x.shape for name, x in chunk[0].reference.items()}] * len(chunk)
        found.steps += _measured(chunk, outcome, expected)
    found.study, found.outcomes = replace(study, judge=judge), [ledger.whole() for ledger in ledgers]
    found.outcome = pooled([part for ledger in ledgers for part in ledger.parts])
    ratios = iter(replace(found.outcome, raised=None).row_ratios(0).tolist() if found.outcome.judgements else ())
    found.steps = [step if step.ratio else with_fields(step, ratio=next(ratios)) for step in found.steps]


def _in_float64(found: Walk, sample: int) -> Iterator[_Right]:
    """The reference in steps. It chooses the tokens, and may end the course early."""
    course, names, model = found.courses[sample], list(found.study.judge.outputs), found.study.backend.model
    program, tail, reference = course.program, tail_of(model), found.study.oracle.engine
    assert isinstance(program, Stepped)
    run, watched = program.start(model, course.feeds), scaling_the_outputs(model, tail)
    while run.step < found.courses[sample].program.count:
        step, scales, before = run.step, Scales(), run.values
        try:
            with blaming_the_data():
                for each in run.call(lambda node: reference):
                    if each.node in watched:
                        scales.see(each, model, reference, tail)
        except InputError as error:
            raise InputError(f"At step {step:,} of {course.label}: {error}") from error
        if not program.follow(course.feeds, step, run.last):
            feeds, ended = program.ended(course.feeds, step + 1)
            found.courses[sample] = replace(course, feeds=feeds, program=ended)
        floors = {name: run.row_of(scales.floors[name]) for name in names if name in scales.floors}
        scales.floors = {}
        yield _Right({name: widen(run.row_of(run.last[name])) for name in names}, floors, scales, (before, run.values))


def _from_rows(expected: Expected) -> Iterator[_Right]:
    values, scales = expected.values, expected.scales
    for step in range(len(next(iter(values.values())))):
        rows, floors = ({name: x[step] for name, x in each.items()} for each in (values, scales.floors))
        yield _Right(rows, floors, scales)


def _pairs(found: Walk, sample: int, drafter: Drafter, progress: Progress) -> Iterator[_Pair]:
    if draft := drafter.drafted(found.courses[sample]):
        found.courses[sample], found.in_one_pass = draft.course, {sample: draft.in_one_pass}
    rights = _from_rows(draft.by_step) if draft else _in_float64(found, sample)
    gots = iter(draft.got) if draft and draft.got else backend_steps(found.study, found.courses[sample])
    course, backend, mask = found.courses[sample], found.study.backend, found.study.mask
    program = course.program
    assert isinstance(program, Stepped)
    for step, right in enumerate(rights):
        if not draft:
            progress("Running the steps", sample * program.count + step, len(found.courses) * program.count)
        if (taken := next(gots, None)) is None:
            continue
        result, got = StepResult(step, sample), taken.values
        if isinstance(program, Generating):
            allowed = program.generation.allowed
            logits = None if isinstance(got, NodeError) else allowed(got[program.logits], step)
            result = with_tokens(
                result, logits, allowed(right.values[program.logits], step), backend.facts.usual_format
            )
        elif step and step + 1 == program.count and taken.states:
            sides = *right.states, *taken.states
            found.stalled = {name: _stalled(*(side[name] for side in sides)) for name in program.states}
        counted = program.mask_at(course.feeds, mask, [step]) if mask else None
        yield _Pair(result, right.values, right.floors, right.scales, got, counted)
    found.last_rows.append(right.values)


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


def _room_of(chunk: list[_Pair]) -> float:
    return sum(max(x.size, 32) for pair in chunk for x in pair.reference.values()) / _HEAD_ELEMENTS


def _got(chunk: list[_Pair]) -> Values | NodeError:
    """A step that raised is a chunk by itself."""
    if isinstance(chunk[0].got, NodeError):
        return chunk[0].got
    got = [pair.got for pair in chunk if not isinstance(pair.got, NodeError)]
    return {name: np.stack([x[name] for x in got]) for name in got[0]}


def _expected(chunk: list[_Pair]) -> Expected:
    values = {name: np.stack([pair.reference[name] for pair in chunk]) for name in chunk[0].reference}
    scales = Scales()
    scales.terms = chunk[-1].scales.terms
    for name in {name for pair in chunk for name in pair.floors}:
        blank = np.zeros(values[name].shape[1:])
        scales.floors[name] = np.stack([pair.floors.get(name, blank) for pair in chunk])
    masks = [pair.mask for pair in chunk if pair.mask is not None]
    return Expected(values, scales, np.concatenate(masks) if masks else None)


def _floors_or_zeros(chunk: Expected, name: str) -> Array:
    floors: Array | None = chunk.scales.floors.get(name)
    return np.zeros(chunk.values[name].shape) if floors is None else floors


def _measured(chunk: list[_Pair], outcome: Outcome, expected: Expected) -> Iterator[StepResult]:
    """Each step with its worst output's relative L2 error."""
    if outcome.outputs is None:
        yield replace(chunk[0].result, l2=np.inf, ratio=np.inf)
        return
    errors = {name: _row_errors(widen(got), expected, name) for name, got in outcome.outputs.items()}
    for row, pair in enumerate(chunk):
        l2, name = max((column[row], name) for name, column in errors.items())
        yield with_fields(pair.result, l2=l2, output=name)


@np.errstate(all="ignore")
def _row_errors(got: Array, expected: Expected, name: str) -> list[float]:
    reference = expected.values[name]
    if got.shape != reference.shape:
        return [np.inf] * len(reference)
    if are_real(got, reference):
        sides = distances(got, reference) ** 2, finite_magnitudes(reference) ** 2
    else:
        sides = np.asarray(got != reference), np.ones(got.shape)
    live = expected.counted(reference.shape)
    noise, signal = (np.where(live, x, 0).reshape(len(x), x[0].size).sum(1).tolist() for x in sides)
    return list(map(relative_norm, noise, signal))
