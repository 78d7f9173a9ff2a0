"""The one evaluation loop. A rule says which engine runs each node, so that the reference, the subject,
a probe and a what-if are all the same code."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn, Protocol

import numpy as np

from ..errors import Cancelled, InputError, NodeError
from .control import CONTROL_FLOW, BodyCall, too_many_trips
from .limits import LimitError, check_tensor
from .model import Graph, Model, Node, Value, Values
from .sizes import elements_in, expected_elements, is_surely_small

# Smaller tensors are not worth adding up the others for.
_LARGE = 1 << 20

Iteration = tuple[int, ...]
"""The iteration of each loop around a node, outermost first."""


class Engine(Protocol):
    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]: ...


Rule = Callable[[Node], Engine]


class Fusing(ABC):
    """A rule that runs consecutive nodes of the main graph together, as a session does. Such a region has no steps."""

    @abstractmethod
    def __call__(self, node: Node) -> Engine:
        """For a node that runs alone."""

    @abstractmethod
    def takes(self, node: Node) -> bool: ...

    @abstractmethod
    def run(self, model: Model, region: Graph, values: Values, iteration: Iteration) -> Values:
        """From all the live values to the region's outputs."""


class Step(NamedTuple):
    """One execution of one node."""

    key: tuple[float, ...]
    """Increases along a run, and is equal in two runs for the same node in the same iteration."""
    node: Node
    iteration: Iteration
    inputs: list[Value]
    outputs: list[Value]
    path: tuple[str, int] | None = None
    """For control flow: the body that ran, and how many times."""


@dataclass
class Run:
    """A model part of the way through. `values` holds the live tensors only."""

    model: Model
    values: Values
    position: int = 0
    """How many nodes of the main graph have run."""
    usual_trips: Mapping[Node, int] = field(default_factory=dict)
    """The reference's trip counts. A loop that runs far longer has lost its exit to rounding."""
    companions: Values = field(default_factory=dict)
    """Arrays that a watcher puts beside the outputs of a call, to be kept as those are."""
    _iterations: int = 0

    def __post_init__(self) -> None:
        self._unchecked_size = min(_LARGE, self.model.limits.max_elements)

    def copy(self) -> "Run":
        return Run(self.model, dict(self.values), self.position, self.usual_trips)

    def steps(self, rule: Rule, stop: int | None = None, call: Iteration = ()) -> Iterator[Step]:
        """`call` numbers this run among those of a program."""
        stop = len(self.model.graph.nodes) if stop is None else stop
        graph, is_fusing = self.model.graph, isinstance(rule, Fusing)
        while (position := self.position) < stop:
            node = graph.nodes[position]
            if is_fusing or node.bodies:
                self.position = yield from self._next(position, stop, self.values, rule, call)
            else:
                inputs, outputs = self._compute_quietly(node, graph.dead_after[position], self.values, rule, call)
                yield Step((*call, node.index), node, call, inputs, outputs)
                self.position = position + 1

    def _next(
        self, start: int, stop: int, values: Values, rule: Rule, call: Iteration, is_watched: bool = True
    ) -> Generator[Step, None, int]:
        """Run the main graph's node at `start`, or the region that begins there. Gives the position after it."""
        graph = self.model.graph
        if not (isinstance(rule, Fusing) and rule.takes(graph.nodes[start])):
            yield from self._node(graph, start, values, rule, call, call, is_watched)
            return start + 1
        end = next((at for at in range(start, stop) if not rule.takes(graph.nodes[at])), stop)
        nodes, dead = graph.nodes[start:end], {name for names in graph.dead_after[start:end] for name in names}
        inputs = dict.fromkeys(name for node in nodes for name in node.reads if name in values)
        if outputs := [name for node in nodes for name in node.outputs if name and name not in dead]:
            values.update(rule.run(self.model, Graph(nodes, list(inputs), outputs), values, call))
        for name in dead:
            values.pop(name, None)
        return end

    def advance(self, rule: Rule, stop: int | None = None, call: Iteration = ()) -> "Run":
        stop = len(self.model.graph.nodes) if stop is None else stop
        if self.position < stop:
            self._run_unwatched(self.position, stop, self.values, rule, call)
            self.position = stop
        return self

    @np.errstate(all="ignore")
    def _run_unwatched(self, start: int, stop: int, values: Values, rule: Rule, call: Iteration) -> None:
        """Without making steps, which on small tensors cost as much as the arithmetic."""
        graph, position, is_fusing = self.model.graph, start, isinstance(rule, Fusing)
        while position < stop:
            node = graph.nodes[position]
            if is_fusing or node.bodies:
                position = _result_of(self._next(position, stop, values, rule, call, is_watched=False))
            else:
                self._compute(node, graph.dead_after[position], values, rule, call)
                position += 1

    def finish(self, rule: Rule) -> Values:
        return self.advance(rule).outputs

    @property
    def outputs(self) -> Values:
        return {name: self._read(name, self.values) for name in self.model.graph.outputs}

    @property
    def kept_companions(self) -> Values:
        return self.companions

    def _read(self, name: str, values: Mapping[str, Value]) -> Value:
        if name in values:
            return values[name]
        return self.model.weights[name].read() if name else None

    def _node(
        self,
        graph: Graph,
        position: int,
        values: Values,
        rule: Rule,
        key: tuple[float, ...],
        iteration: Iteration,
        is_watched: bool,
    ) -> Iterator[Step]:
        node, dead = graph.nodes[position], graph.dead_after[position]
        key = (*key, node.index)
        if not node.bodies:
            yield Step(key, node, iteration, *self._compute_quietly(node, dead, values, rule, iteration))
            return
        inputs = [self._read(name, values) for name in node.inputs]
        try:
            outputs, path = yield from self._control(node, inputs, values, rule, key, iteration, is_watched)
            self._store(node, dead, outputs, values)
        except Exception as error:
            _raise_for(node, error)
        yield Step((*key, np.inf), node, iteration, inputs, outputs, path)

    def _compute(
        self, node: Node, dead: list[str], values: Values, rule: Rule, iteration: Iteration
    ) -> tuple[list[Value], list[Value]]:
        """The inputs and the outputs of a node without a body."""
        inputs = []
        for name in node.inputs:
            inputs.append(values[name] if name in values else self.model.weights[name].read() if name else None)
        try:
            if not is_surely_small(node, inputs, self._unchecked_size):
                self._check_size(node, expected_elements(node, inputs, self.model), values)
            outputs = rule(node).run(node, inputs, iteration)
            self._store(node, dead, outputs, values)
        except Exception as error:
            _raise_for(node, error)
        return inputs, outputs

    # Between two steps the watcher's code runs, which must keep its own error state.
    _compute_quietly = np.errstate(all="ignore")(_compute)

    def _store(self, node: Node, dead: list[str], outputs: list[Value], values: Values) -> None:
        for slot, name in enumerate(node.outputs):
            if name:
                value = outputs[slot]
                if not (isinstance(value, np.ndarray) and value.size <= self._unchecked_size):
                    self._check_size(node, elements_in(value), values)
                values[name] = value
        for name in dead:
            values.pop(name, None)

    def _check_size(self, node: Node, size: int, values: Mapping[str, Value]) -> None:
        if size > self._unchecked_size:
            others = (x for name, x in values.items() if name in self.model.producer)
            check_tensor(size, self.model.limits, f"The output of {node.name}", sum(map(elements_in, others)))

    def _control(
        self,
        node: Node,
        inputs: list[Value],
        outer: Values,
        rule: Rule,
        key: tuple[float, ...],
        iteration: Iteration,
        is_watched: bool,
    ) -> Generator[Step, None, tuple[list[Value], tuple[str, int]]]:
        if node.op not in CONTROL_FLOW:
            raise InputError(f"Node {node.name} is a {node.op}, whose subgraphs cannot be looked into.")
        driver = CONTROL_FLOW[node.op](node, inputs, self.model)
        results: list[Value] | None = None
        call, trips = BodyCall("", []), 0
        gathered, carried = 0, _carried(node)
        while True:
            try:
                call = driver.send(results)  # type: ignore[arg-type]
            except StopIteration as finished:
                return finished.value, (call.body, trips)
            self._count_trip(node, trips)
            body = node.bodies[call.body]
            values = outer | dict(zip(body.inputs, call.inputs, strict=True))
            inner = iteration if node.op == "If" else (*iteration, trips)
            for position, each in enumerate(body.nodes):
                if is_watched or each.bodies:
                    yield from self._node(body, position, values, rule, (*key, trips), inner, is_watched)
                else:
                    self._compute(each, body.dead_after[position], values, rule, inner)
            results = [self._read(name, values) for name in body.outputs]
            trips += 1
            gathered += max(map(elements_in, results[carried:]), default=0)
            self._check_size(node, gathered, outer)

    def _count_trip(self, node: Node, trips: int) -> None:
        usual = self.usual_trips.get(node)
        if usual is not None and trips > 10 * usual + 1000:
            raise NodeError(node.name, node.op, f"still running after {trips:,} trips; float64 takes {usual:,}")
        self._iterations += node.op != "If"
        if self._iterations > self.model.limits.max_iterations:
            raise too_many_trips(node, self.model)


def _raise_for(node: Node, error: Exception) -> NoReturn:
    if isinstance(error, InputError | NodeError | Cancelled):
        raise error
    if isinstance(error, MemoryError):
        raise LimitError(
            f"Out of memory at {node.name}, within --max-elements. Try a smaller input or --batch-size."
        ) from error
    raise NodeError(node.name, node.op, str(error) or type(error).__name__) from error


def _result_of(steps: Generator[Step, None, int]) -> int:
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return int(end.value)


def _carried(node: Node) -> int:
    """How many of a body's results only go on to the next trip. The others are gathered."""
    if node.op == "Scan":
        return len(node.inputs) - node.attributes["num_scan_inputs"] - (node.opset < 9)
    return max(len(node.inputs) - 1, 1) if node.op == "Loop" else 0
