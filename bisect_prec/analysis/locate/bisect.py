"""Prefix bisection: the node from which the outputs are wrong."""

import bisect
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from ...base import thresholds
from ...base.search.boundary import find_boundary, find_first
from ...errors import CannotProbe, NodeError
from ...graph.evaluate import Iteration, Run
from ...graph.model import Node, Values
from ...judge.judgement import Outcome
from ...report import Probe
from ..case import AS_SUBJECT, Case, Plan
from ..diagnose.ripple import Ripple, follow
from ..readings import worst_reading


class Prober:
    """Runs probes, and remembers them. Probe k follows `plan` up to the k-th node, and probe -1 is empty."""

    def __init__(self, case: Case, whole: Outcome, plan: Plan = AS_SUBJECT) -> None:
        self.case, self.whole, self.plan = case, whole, plan
        self._nodes = case.model.nodes
        self._outcomes: dict[int, Outcome | str] = {len(self._nodes) - 1: whole}
        self._ends = [place for place, node in enumerate(self._nodes) if not node.parent]
        self._checkpoints = [case.start()]
        self._foreseen: dict[int, Callable[[], Values]] = {}
        self._ripple: tuple[Node, Ripple] | None = None

    def outcome(self, place: int) -> Outcome | None:
        """None if the probe was skipped."""
        if place < 0:
            return Outcome({})
        if place not in self._outcomes:
            self.case.progress("Bisecting", len(self._outcomes), None)
            try:
                self._outcomes[place] = replace(self.case.attempt(lambda: self._probe(place)), outputs=None)
            except CannotProbe as reason:
                self._outcomes[place] = str(reason)
        known = self._outcomes[place]
        return None if isinstance(known, str) else known

    def ripple(self, node: Node, at: Iteration = ()) -> Ripple:
        """The probes before and at a node, run in step. Those two probes then cost nothing more."""
        if at or not (self._ripple and self._ripple[0] is node):
            place = self.place_of(node)
            before, after = (self.case.rule(self.plan.up_to(index)) for index in (node.index - 1, node.index))
            ripple = follow(self.run_to(place - 1), before, after, node, self.case.reference, at)
            self._foreseen = {place - 1: lambda: ripple.baseline, place: ripple.outputs_or_error}
            self._ripple = node, ripple
        return self._ripple[1]

    def begin_with(self, suspect: Node) -> None:
        """If it is to blame, finding its cause needs the very runs that show so."""
        if self.case.by_nodes is self.case:
            with suppress(NodeError, CannotProbe):  # the probes will tell
                self.ripple(suspect)

    def _probe(self, place: int) -> Values:
        if place in self._foreseen:
            return self._foreseen[place]()
        # A session that began at an earlier cut would be optimised differently.
        start = self.run_to(place) if self.case.by_nodes is self.case else self.case.start()
        return start.finish(self.case.rule(self.plan.up_to(self._nodes[place].index)))

    @cached_property
    def _by_nodes(self) -> "Prober":
        prober = Prober(self.case.by_nodes, self.whole, self.plan)
        prober._outcomes.clear()
        return prober

    @property
    def by_nodes(self) -> "Prober":
        """The same probes on single kernels, which can be looked into."""
        return self if self.case.by_nodes is self.case else self._by_nodes

    def place_of(self, node: Node) -> int:
        return self._nodes.index(node)

    def skip(self, first: Node, stop: Node, why: str) -> None:
        """No cut can be trusted from after one node to before the other."""
        self._outcomes.update(dict.fromkeys(range(self.place_of(first), self.place_of(stop)), why))

    def run_to(self, place: int) -> Run:
        """The backend, up to the last cut of the main graph that the prefix covers."""
        stop = bisect.bisect_right(self._ends, place)
        # A binary search next probes either after this cut, or between it and the one that it came from.
        base = max((run for run in self._checkpoints if run.position <= stop), key=lambda run: run.position)
        if base.position == stop:
            return base.copy()
        reached = base.copy().advance(self.case.rule(self.plan), stop)
        self._checkpoints = [self._checkpoints[0], base, reached]
        return reached.copy()

    def test(self, fails: Callable[[Outcome], bool]) -> Callable[[int], bool | None]:
        return lambda place: None if (outcome := self.outcome(place)) is None else fails(outcome)

    def boundary(self, least: float, exhaustive: bool, hints: Iterable[int] = ()) -> tuple[int, int]:
        """A passing place, and the next that fails by at least this size. Earlier probes narrow the search.

        Beyond the first failure, it looks only for a jump, and ends early between two probes that differ as noise does.
        """

        def is_settled(passing: int, failing: int) -> bool:
            low, high = self.outcome(passing), self.outcome(failing)
            return bool(least and low and high and high.size < thresholds.MORE_THAN_NOISE * low.size)

        probe = self.test(lambda outcome: outcome.fails and outcome.size >= least)
        if exhaustive:
            return find_first(probe, -1, len(self._nodes) - 1)
        failing = min(place for place in self._outcomes if probe(place))
        passing = max((place for place in self._outcomes if place < failing and probe(place) is False), default=-1)
        return find_boundary(probe, passing, failing, hints, is_settled)

    def probes(self) -> tuple[Probe, ...]:
        def probe(place: int, known: Outcome | str) -> Probe:
            name = self._nodes[place].name
            if isinstance(known, str):
                return Probe(name, place, "skipped", None, known)
            raised = str(known.raised) if known.raised else None
            return Probe(name, place, "fail" if known.fails else "pass", known.ratio, raised, worst_reading(known))

        return tuple(probe(*pair) for pair in self._outcomes.items())
