"""A model that is called again and again, with some outputs fed back. Each call is one trip of the evaluation loop."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from ..base.numerics.error import as_tensor
from ..base.numerics.formats import Array
from ..errors import InputError
from ..graph.evaluate import Rule, Run, Step
from ..graph.model import Value, Values


class Schedule(Protocol):
    @property
    def states(self) -> Mapping[str, str]:
        """For each input that is fed back, the output that it takes."""

    @property
    def count(self) -> int: ...

    @property
    def part(self) -> Any:
        """The index of what counts in an output."""

    def inputs(self, feeds: Values, step: int) -> Values:
        """Those that are not fed back."""

    def first(self, count: int) -> "Schedule":
        """With fewer steps, on the same feeds."""


@dataclass(kw_only=True)
class SteppedRun(Run):
    """`values` holds the state. An output has one row for each of its kept steps.

    A later node feeds an earlier one in the next step, so there is no cut between nodes: `position` is
    0 until the last step has run, and a node's first iteration is its step.
    """

    schedule: Schedule
    kept: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    """For each output, its rows by step."""
    carry: Callable[[Values], Values] | None = None
    """What happens to the state between two calls."""
    step: int = 0
    last: Values = field(default_factory=dict)
    """The outputs of the latest step."""
    companions: Values = field(default_factory=dict)
    """Arrays that a watcher puts beside a step's outputs, to be stacked as those are."""
    _rows: dict[tuple[str, bool], Any] = field(default_factory=dict)
    """Linked lists, the latest row first, so that a copy shares them."""

    def copy(self) -> "SteppedRun":
        return replace(self, values=dict(self.values), companions={}, _rows=dict(self._rows))

    def call(self, rule: Rule) -> Iterator[Step]:
        """The nodes of one step."""
        graph, step = self.model.graph, self.step
        values = self.values | self.schedule.inputs(self.feeds, step)
        self._iterations = 0
        self.companions.clear()
        for position in range(len(graph.nodes)):
            yield from self._node(graph, position, values, rule, (step,), (step,))
        self.last = {name: self._read(name, values) for name in graph.outputs}
        fed = self.carry(self.last) if self.carry else self.last
        self.values = {name: fed[output] for name, output in self.schedule.states.items()}
        for name in (name for name, rows in self.kept.items() if step in rows):
            self._keep(name, False, self.last[name])
            if name in self.companions:
                self._keep(name, True, self.companions[name])
        self.step += 1
        self.position = len(graph.nodes) if self.step == self.schedule.count else 0

    def row_of(self, output: Value) -> Array:
        whole = as_tensor(output)
        return whole if self.schedule.part is ... else np.array(whole[self.schedule.part])

    def _keep(self, name: str, is_companion: bool, value: Value) -> None:
        key = name, is_companion
        self._rows[key] = self.kept[name][self.step], self.row_of(value), self._rows.get(key)

    def steps(self, rule: Rule, stop: int | None = None) -> Iterator[Step]:
        while self.step < self.schedule.count:
            yield from self.call(rule)

    def advance(self, rule: Rule, stop: int | None = None) -> Run:
        return super().advance(rule) if stop is None or stop == len(self.model.graph.nodes) else self

    @property
    def outputs(self) -> Values:
        return self.stacked(companions=False)

    def stacked(self, companions: bool) -> Values:
        found = {}
        for name, link in ((name, link) for (name, kind), link in self._rows.items() if kind == companions):
            rows = {}
            while link:
                place, rows[place], link = link
            if len({row.shape for row in rows.values()}) > 1:
                raise InputError(f"{name} changes its shape between steps. Leave it out with --judge.")
            blank = np.zeros_like(rows[place])
            found[name] = np.stack([rows.get(place, blank) for place in range(len(self.kept[name]))])
        return found
