"""A decoder's data without a float64 run for every token, which would take most of the time of quantising it."""

from dataclasses import replace

from ...analysis.analysis import Analysis
from ...analysis.case import Case
from ...backends.provider.host import close_sessions
from ...base.numerics.error import deviation
from ...base.numerics.formats import Array
from ...data.dataset import Batch
from ...errors import CannotProbe, InputError, NodeError
from ...folders.merged import BRANCH
from ...programs.cache import TOKENS
from ...programs.datasets import SteppedData
from ...programs.decoding import Decoding, OnePass

# The float session in steps and float64 in one pass differ by less, or one pass is no stand-in.
_SAME = 1e-4


def in_one_pass(analysis: Analysis) -> list[Batch] | None:
    """Each prompt with the tokens that the float session writes, to be read at once. None if that is no stand-in."""
    if not isinstance(analysis.dataset, SteppedData) or BRANCH in analysis.model.graph.inputs:
        return None
    courses, batches = list(analysis.dataset.courses()), list[Batch]()
    for course in courses:
        if not isinstance(program := course.program, Decoding):
            return None
        analysis.progress("Generating", len(batches), len(courses))
        try:
            batch, last = _generated(analysis, course, program)
            if not batches:
                logits = Case(analysis.study, batch, analysis.tell).expected[program.logits]
                if logits.shape[:2] != batch.feeds[TOKENS].shape:
                    return None
                if not deviation(last, logits[0, -1], 1.0, (1.0, 1.0)).l2 <= _SAME:
                    return None
        except (CannotProbe, InputError, NodeError):  # the run in steps says what is wrong
            return None
        batches.append(batch)
    close_sessions(analysis.study.backend.child)
    return batches


def _generated(analysis: Analysis, course: Batch, program: Decoding) -> tuple[Batch, Array]:
    """Also gives the logits of the last step."""
    backend = analysis.study.backend
    run, rule = program.start(backend.model, course.feeds), backend.rule(lambda node: backend.emulation)
    for step in range(program.count):
        run.call_unwatched(rule)
        if not program.follow(course.feeds, step, run.last):
            break
    feeds, ended = program.ended(course.feeds, run.step)
    once = OnePass(steps=ended.keeping_all(analysis.study.judge.outputs))
    return replace(course, feeds=feeds, program=once), run.last[program.logits][0, -1]
