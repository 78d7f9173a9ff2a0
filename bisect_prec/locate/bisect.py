"""Prefix bisection: the node whose rounding first makes the outputs fail."""

import bisect
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from ..errors import NodeError
from ..experiment import Case
from ..graph.evaluate import Run
from ..graph.model import Node
from ..judge.judgement import BEYOND, Outcome
from ..report import Probe
from ..search.boundary import find_boundary, find_first
from ..subjects.subject import CannotProbe

# A failure this many times smaller than the whole graph's is only a last straw.
_STRAW = 10


class Boundary(NamedTuple):
    node: Node
    first_straw: Node | None = None


class Prober:
    """Runs probes, and remembers them. Probe k ends with the model's k-th node, and probe -1 is empty."""

    def __init__(self, case: Case, whole: Outcome) -> None:
        self.case = case
        self.last = len(case.model.nodes) - 1
        self._outcomes: dict[int, Outcome | str] = {self.last: replace(whole, outputs=None)}
        self._ends = [index for index, node in enumerate(case.model.nodes) if not node.parent]
        self._checkpoints = [case.start()]

    @property
    def whole(self) -> Outcome:
        outcome = self.outcome(self.last)
        assert outcome is not None
        return outcome

    def outcome(self, index: int) -> Outcome | None:
        """None if the probe was skipped."""
        if index < 0:
            return Outcome({})
        if index not in self._outcomes:
            self.case.progress("Bisecting", len(self._outcomes), None)
            try:
                outcome = self.case.attempt(
                    lambda: self.run_to(index).finish(self.case.up_to(self.case.model.nodes[index].index))
                )
                self._outcomes[index] = replace(outcome, outputs=None)
            except CannotProbe as reason:
                self._outcomes[index] = str(reason)
        known = self._outcomes[index]
        return None if isinstance(known, str) else known

    def run_to(self, index: int) -> Run:
        """The subject, up to the last cut of the main graph that the prefix covers."""
        stop = bisect.bisect_right(self._ends, index)
        subject = self.case.bench.subject
        if subject is not self.case.bench.emulation and (not stop or self._ends[stop - 1] != index) and index >= 0:
            raise CannotProbe("a session cannot be cut inside a subgraph")
        # A binary search next probes either after this cut, or between it and the one that it came from.
        base = max((run for run in self._checkpoints if run.position <= stop), key=lambda run: run.position)
        reached = base if base.position == stop else subject.run_prefix(base, stop)
        if reached is not base:
            self._checkpoints = [self._checkpoints[0], base, reached]
        return reached.copy()

    def boundary(
        self, fails: Callable[[Outcome], bool], exhaustive: bool = False, hints: Iterable[int] = ()
    ) -> tuple[int, int]:
        """The whole graph must fail. Probes that were already run narrow the search for free."""

        def probe(index: int) -> bool | None:
            outcome = self.outcome(index)
            return None if outcome is None else fails(outcome)

        if exhaustive:
            return find_first(probe, -1, self.last)
        failing = min(index for index in self._outcomes if probe(index))
        passing = max((index for index in self._outcomes if index < failing and probe(index) is False), default=-1)
        return find_boundary(probe, passing, failing, hints)

    def probes(self) -> tuple[Probe, ...]:
        nodes = self.case.model.nodes
        return tuple(
            Probe(nodes[index].name, index, "skipped", None, known)
            if isinstance(known, str)
            else Probe(nodes[index].name, index, "fail" if known.fails else "pass", known.ratio, _raised(known.raised))
            for index, known in self._outcomes.items()
        )


def _raised(error: NodeError | None) -> str | None:
    return str(error) if error else None


def find_culprit(prober: Prober, exhaustive: bool, suspect: Node | None) -> Boundary:
    """`suspect` is tried first, which costs two probes more if it is wrong, and saves the rest if not."""
    nodes = prober.case.model.nodes
    hints = (suspect.index, suspect.index - 1) if suspect else ()
    _, failing = prober.boundary(lambda outcome: outcome.fails, exhaustive, hints)
    whole = prober.whole.size
    level = whole / _STRAW if whole < BEYOND else BEYOND

    def fails_as_badly(outcome: Outcome) -> bool:
        return outcome.fails and outcome.size >= level

    found = prober.outcome(failing)
    if found is None or fails_as_badly(found):
        return Boundary(nodes[failing])
    _, worse = prober.boundary(fails_as_badly, exhaustive, hints)
    return Boundary(nodes[worse], nodes[failing])
