"""The reference's tokens and logits from one float64 pass, in the place of one pass for each token.

A float32 session drafts the tokens with the cache. If one pass over them chooses the same, they are the reference's.
The session has a process of its own, so the backend takes each step at the same time.
"""

from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from ...backends.provider.deployment import Deployment
from ...backends.provider.host import AsFile, Hosted, file_of
from ...base import thresholds
from ...base.child import Child
from ...base.numerics.error import deviation
from ...base.numerics.formats import Array
from ...base.numerics.parallel import in_background
from ...base.progress import Progress
from ...data.dataset import Batch
from ...errors import InputError, NodeError
from ...graph.export import bytes_of, export
from ...graph.model import Model
from ...graph.roles import PACKED_WEIGHTS, is_quantized, is_random
from ...graph.types import FLOAT_TYPES
from ...judge.expected import Expected
from ...programs.cache import BRANCH
from ...programs.decoding import Decoding, OnePass
from ..case import Case, Study
from .side import Got, backend_steps

# Below the first size, steps cost less than starting a session. Above the second, a session takes too much memory.
_LEAST_BYTES, _MOST_BYTES = 32 << 20, 2 << 30


class Draft(NamedTuple):
    course: Batch
    """With its tokens."""
    in_one_pass: Expected
    by_step: Expected
    got: list[Got]
    """Empty if the backend has not run yet."""


class Drafter:
    def __init__(self, study: Study, progress: Progress) -> None:
        self._study, self._progress, self._model, self._child = study, progress, study.oracle.model, Child()
        libraries = study.backend.deployment.libraries
        model, deployment = self._model, Deployment(libraries=libraries, is_light=True)
        session = Hosted(self._child, deployment, lambda: file_of(model) or export(model))
        self._session = AsFile(lambda part: session)

    def close(self) -> None:
        self._child.stop()

    def drafted(self, course: Batch) -> Draft | None:
        """None if the reference must run in steps."""
        if not (isinstance(course.program, Decoding) and _can_draft(self._model)):
            return None
        try:
            course, program, drafts, got = self._draft(course, course.program)
            once = OnePass(steps=program.keeping_all([program.logits]))
            case = Case(self._study, replace(course, program=once), self._progress)
            if case.expected[program.logits].shape[:2] != course.feeds[program.tokens].shape:
                return None
        except (NodeError, InputError):  # the steps will say what is wrong
            return None
        expected = case.in_full.target
        for step, (draft, row) in enumerate(zip(drafts, expected.values[program.logits], strict=True)):
            drafted, chosen = (program.choice(step, {program.logits: x[None, None]}) for x in (draft, row))
            if drafted != chosen or not deviation(draft, row, 1.0, (1.0, 1.0)).l2 <= thresholds.SAME_LOGITS:
                return None
        return Draft(course, case.target, expected, got)

    def _draft(self, course: Batch, program: Decoding) -> tuple[Batch, Decoding, list[Array], list[Got]]:
        feeds, rows = course.feeds | {program.tokens: course.feeds[program.tokens].copy()}, []
        run = program.start(self._model, feeds)
        steps, got = backend_steps(self._study, replace(course, feeds=feeds)), list[Got]()
        # Another implementation's steps cannot be taken again, as they must be if the draft is wrong.
        at_once = 0 if self._study.backend.implementation else 1
        for step in range(program.count):
            self._progress("Choosing the tokens", step, program.count)
            drafting = in_background(partial(run.call_unwatched, self._session))
            got += (Got(each.values) for each in islice(steps, at_once))
            drafting.result()
            goes_on = program.follow(feeds, step, run.last)
            rows.append(run.row_of(run.last[program.logits]))
            if not goes_on:
                feeds, program = program.ended(feeds, step + 1)
                break
        return replace(course, feeds=feeds, program=program), program, rows, got


def _can_draft(model: Model) -> bool:
    """A session comes near enough to float64 only in float32. With a cache branch, one pass runs other nodes."""
    formats = {
        FLOAT_TYPES[weight.elem_type].name for weight in model.weights.values() if weight.elem_type in FLOAT_TYPES
    }
    is_rough = any(is_quantized(node) or node.op in PACKED_WEIGHTS or is_random(node) for node in model.nodes)
    size = sum(map(bytes_of, model.weights.values()))
    return (
        formats == {"float32"}
        and not is_rough
        and BRANCH not in model.graph.inputs
        and _LEAST_BYTES <= size <= _MOST_BYTES
    )
