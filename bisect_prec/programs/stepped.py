"""A model that is called again and again, with some outputs fed back. Each call is one trip of the evaluation loop."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np

from ..base.numerics.error import as_tensor
from ..base.numerics.formats import Array
from ..errors import InputError
from ..graph.evaluate import Iteration, Rule, Run, Step
from ..graph.model import Model, Value, Values
from ..graph.program import Program, Rounding


@dataclass(frozen=True, eq=False, kw_only=True)
class Stepped(Program):
    kept: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    """For each output, its rows by step."""
    traced: frozenset[int] | None = None
    """The steps at which nodes are measured, if not at all of them."""
    whole: "Stepped | None" = None
    """If these are only the first steps, all of them."""

    is_stepped: ClassVar[bool] = True
    part: ClassVar[Any] = ...
    """The index of what counts in an output."""

    def inputs(self, feeds: Values, step: int) -> Values:
        """Those that are not fed back."""
        raise NotImplementedError

    def parts(self, model: Model, step: int) -> list[Model]:
        """What this step runs, in order."""
        return [model]

    def handed_on(self, outputs: Values) -> Values:
        """The inputs that these outputs of a part become."""
        return {name: outputs[output] for name, output in self.states.items()}

    def results(self, outputs: Values) -> Values:
        """A step's outputs by the names that they are judged under."""
        return outputs

    def whole_call(self, run: "SteppedRun", rule: Rule) -> Values:
        """A value for every input of the model, at the step that is next."""
        return run.values | self.inputs(run.feeds, run.step)

    def follow(self, feeds: Values, step: int, outputs: Values) -> bool:
        """Hears what a first run gave, and may write the inputs of the next step. False if there is to be none."""
        return True

    def ended(self, feeds: Values, count: int) -> tuple[Values, Self]:
        """The feeds and the program, if a first run stopped after so many steps."""
        return feeds, replace(self, count=count)

    def first(self, count: int) -> Self:
        """With fewer steps, on the same feeds."""
        return replace(self, count=count, traced=None, whole=self)

    def only_at(self, output: str, row: int) -> Self:
        """Up to the step of this row of an output, which is all that it keeps."""
        step = next(step for step, place in self.kept[output].items() if place == row)
        return replace(self.first(step + 1), kept={name: {step: 0} for name in self.kept}, whole=None)

    def keeping_all(self, outputs: Iterable[str]) -> Self:
        rows = {step: step for step in range(self.count)}
        return replace(self, kept=dict.fromkeys(outputs, rows))

    @property
    def has_rows(self) -> bool:
        return False

    @property
    def in_full(self) -> Program:
        return self.whole or self

    def start(self, model: Model, feeds: Values) -> "SteppedRun":
        return SteppedRun(model, self.state_in(feeds), feeds=feeds, program=self)

    def state_in(self, values: Values) -> Values:
        return {name: values[name] for name in self.states if name in values}

    def mask_at(self, feeds: Values, mask: str, steps: Iterable[int]) -> Array | None:
        """With a row for each of these steps, if it keeps its shape."""
        rows = [inputs[mask] for step in steps if mask in (inputs := self.inputs(feeds, step))]
        return np.stack(rows) if len({row.shape for row in rows}) == 1 else None

    def counted(self, feeds: Values, mask: str | None) -> Array | None:
        return self.mask_at(feeds, mask, next(iter(self.kept.values()), ())) if mask else None

    def is_traced(self, step: Step) -> bool:
        return self.traced is None or step.iteration[0] in self.traced

    def calls(self, model: Model, feeds: Values, rule: Rule) -> Iterator[Values]:
        run = replace(self, kept={}).start(model, feeds)
        for step in range(self.count):
            if step:
                run.call_unwatched(rule)
            yield self.whole_call(run, rule)

    def as_deployed(self, model: Model, feeds: Values, rule: Rule, declared: Rounding) -> Values:
        return declared(replace(self.start(model, declared(feeds)), carry=declared).finish(rule))


@dataclass(kw_only=True)
class SteppedRun(Run):
    """`values` holds the state. An output has one row for each of its kept steps.

    A later node feeds an earlier one in the next step, so there is no cut between nodes: `position` is
    0 until the last step has run, and a node's first iteration is its step.
    """

    program: Stepped
    feeds: Values
    carry: Rounding | None = None
    """What happens to the state between two calls."""
    step: int = 0
    last: Values = field(default_factory=dict)
    """The outputs of the latest step."""
    _rows: dict[tuple[str, bool], Any] = field(default_factory=dict)
    """Linked lists, the latest row first, so that a copy shares them."""

    def copy(self) -> "SteppedRun":
        return replace(self, values=dict(self.values), companions={}, _rows=dict(self._rows))

    def call(self, rule: Rule) -> Iterator[Step]:
        """The nodes of one step."""
        for run in self._parts():
            yield from run.steps(rule, call=(self.step,))

    def call_unwatched(self, rule: Rule) -> None:
        for run in self._parts():
            run.advance(rule, call=(self.step,))

    def _parts(self) -> Iterator[Run]:
        """The caller runs each before it asks for the next. After the last, the step is done."""
        program, step, outputs = self.program, self.step, Values()
        known = self.values | program.inputs(self.feeds, step)
        self.companions.clear()
        for part in program.parts(self.model, step):
            run = Run(part, {name: known[name] for name in part.fed if name in known}, 0, self.usual_trips)
            yield run
            outputs |= (made := run.outputs)
            known |= program.handed_on(self.carry(made) if self.carry else made)
        self.last, self.values = program.results(outputs), program.state_in(known)
        for name, rows in program.kept.items():
            if step in rows:
                self._keep(name, False, self.last[name])
                if name in self.companions:
                    self._keep(name, True, self.companions[name])
        self.step += 1
        self.position = len(self.model.graph.nodes) if self.step == self.program.count else 0

    def row_of(self, output: Value) -> Array:
        whole = as_tensor(output)
        return whole if self.program.part is ... else np.array(whole[self.program.part])

    def _keep(self, name: str, is_companion: bool, value: Value) -> None:
        key = name, is_companion
        self._rows[key] = self.program.kept[name][self.step], self.row_of(value), self._rows.get(key)

    def steps(self, rule: Rule, stop: int | None = None, call: Iteration = ()) -> Iterator[Step]:
        while self.step < self.program.count:
            yield from self.call(rule)

    def advance(self, rule: Rule, stop: int | None = None, call: Iteration = ()) -> Run:
        while stop in (None, len(self.model.graph.nodes)) and self.step < self.program.count:
            self.call_unwatched(rule)
        return self

    @property
    def outputs(self) -> Values:
        return self._stacked(companions=False)

    @property
    def kept_companions(self) -> Values:
        return self._stacked(companions=True)

    def _stacked(self, companions: bool) -> Values:
        found = {}
        for name, link in ((name, link) for (name, kind), link in self._rows.items() if kind == companions):
            rows = {}
            while link:
                place, rows[place], link = link
            if len({row.shape for row in rows.values()}) > 1:
                raise InputError(f"{name} changes its shape between steps. Leave it out with --judge.")
            blank = np.zeros_like(rows[place])
            found[name] = np.stack([rows.get(place, blank) for place in range(len(self.program.kept[name]))])
        return found
