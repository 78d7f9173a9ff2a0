"""The backend's side of a walk through the steps."""

from collections.abc import Iterator
from typing import NamedTuple

from ...data.dataset import Batch
from ...errors import NodeError, having_to_load
from ...graph.model import Values
from ...programs.stepped import Stepped
from ..case import Study


class Got(NamedTuple):
    """The backend at one step."""

    values: Values | NodeError
    """Its judged outputs."""
    states: tuple[Values, ...] = ()
    """Before the step, and after it."""


def backend_steps(study: Study, course: Batch) -> Iterator[Got]:
    """Each runs only when it is asked for, so its token need not be known before. None follows one that raises."""
    backend, program = study.backend, course.program
    assert isinstance(program, Stepped)
    run, rule = program.start(backend.model, course.feeds), backend.rule(lambda node: backend.emulation)
    while True:
        before = run.values
        try:
            with having_to_load():
                run.call_unwatched(rule)
        except NodeError as error:
            yield Got(error)
            return
        yield Got({name: run.row_of(run.last[name]) for name in study.judge.outputs}, (before, run.values))
