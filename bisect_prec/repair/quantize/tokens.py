"""A decoder's data without a float64 run for every token, which would take most of the time of quantising it."""

import tempfile
from dataclasses import replace
from pathlib import Path

from ...analysis.analysis import Analysis
from ...analysis.case import Case
from ...backends.provider.host import AsFile, Hosted, close_sessions
from ...base.numerics.error import deviation
from ...base.numerics.formats import Array
from ...data.dataset import Batch
from ...errors import CannotProbe, InputError, NodeError
from ...folders.merged import BRANCH
from ...graph.export import export
from ...programs.cache import TOKENS
from ...programs.datasets import SteppedData
from ...programs.decoding import Decoding, OnePass

# The float session in steps and float64 in one pass differ by less, or one pass is no stand-in.
_SAME = 1e-4


def in_one_pass(analysis: Analysis) -> list[Batch] | None:
    """Each prompt with the tokens that the float session writes, to be read at once. None if that is no stand-in."""
    if not isinstance(analysis.dataset, SteppedData) or BRANCH in analysis.model.graph.inputs:
        return None
    courses = list(analysis.dataset.courses())
    if not all(isinstance(course.program, Decoding) for course in courses):
        return None
    try:
        batches, last = _generated(analysis, courses)
        logits = Case(analysis.study, batches[-1], analysis.tell).expected[_decoding(courses[-1]).logits]
    except (CannotProbe, InputError, NodeError):  # the run in steps says what is wrong
        return None
    has_all_tokens = logits.shape[:2] == batches[-1].feeds[TOKENS].shape
    return batches if has_all_tokens and deviation(last, logits[0, -1], 1.0, (1.0, 1.0)).l2 <= _SAME else None


def _generated(analysis: Analysis, courses: list[Batch]) -> tuple[list[Batch], Array]:
    """Also gives the logits of the very last step."""
    backend, batches = analysis.study.backend, list[Batch]()
    # From a file, the weights need not pass through this process.
    with tempfile.TemporaryDirectory(prefix="bisect-prec-") as folder:
        export(backend.model).save(path := Path(folder, "model.onnx"))
        session = Hosted(backend.child, backend.deployment, lambda: path)
        for course in courses:
            analysis.progress("Generating", len(batches), len(courses))
            program = _decoding(course)
            run = program.start(backend.model, course.feeds)
            for step in range(program.count):
                run.call_unwatched(AsFile(lambda part: session))
                if not program.follow(course.feeds, step, run.last):
                    break
            feeds, ended = program.ended(course.feeds, run.step)
            once = OnePass(steps=ended.keeping_all(analysis.study.judge.outputs))
            batches.append(replace(course, feeds=feeds, program=once))
        close_sessions(backend.child)
    return batches, run.last[program.logits][0, -1]


def _decoding(course: Batch) -> Decoding:
    assert isinstance(course.program, Decoding)
    return course.program
