"""A backward pass: from cotangents of the outputs to those of every step, through control flow too.

Cotangents go with the arrays themselves and not with their names, so a loop's carried values need no wiring.
Only one stretch of steps is held at a time. The others are run again from checkpoints.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...base.numerics.casts import FEW
from ...base.numerics.formats import Array
from ...graph.evaluate import Rule, Run, Step
from ...graph.export import bytes_of
from ...graph.model import Graph, Node, Value, Values
from ...programs.stepped import SteppedRun
from ...reference.derivatives import Pullback, pullback_of
from ..case import Case
from ..oracles.original.engine import start_of

_STRETCH_BYTES, _STEP_BYTES = 128 << 20, 1 << 10
# A loop with more steps than this counts as having no derivative.
_MOST_STEPS = 20_000
# Stacked directions make larger temporaries, which are held to this many elements.
_MOST_STACKED = 1 << 22

Cotangents = list[Array | None]


class Backward:
    """Runs forward when it is made. Only what depends on the `sources` gets a cotangent."""

    def __init__(self, case: Case, start: Run, rule: Rule, sources: Collection[Node]) -> None:
        fed_back = start.program.states if isinstance(start, SteppedRun) else ()
        self._case, self._rule, self._active = case, rule, _downstream(case.model.graph, sources, fed_back)
        self._checkpoints, self._run, self._steps = [start.copy()], start.copy(), list[Step]()
        self._results: dict[int, Values] = {}
        """In a run of several calls, the outputs of each that is held."""
        self._held: list[dict[int, Array]] = []
        is_large = sum(map(bytes_of, case.model.weights.values())) > _STRETCH_BYTES
        self.dtype: DTypeLike = np.float32 if is_large else np.float64
        self.lacking: dict[str, None] = {}
        """The operators without a derivative that stopped a cotangent."""
        self._stack: tuple[int, ...] = ()
        self._largest, size = 0, 0
        while self._run.position < len(case.model.graph.nodes):
            # The last nodes are not worth running all the others again.
            is_nearly_over = self._run.position > 0.95 * len(case.model.graph.nodes)
            if size > _STRETCH_BYTES * (2 if is_nearly_over else 1):
                self._checkpoints.append(self._run.copy())
                self._steps, self._results, size, self.dtype = [], {}, 0, np.float32
            steps = self._advance(self._run)
            self._steps += steps
            for step in steps:
                self._note_size(step)
                size += (_STEP_BYTES if fed_back else 0) + sum(map(_own_bytes, step.outputs))
        self.outputs: Values = self._run.outputs

    def _note_size(self, step: Step) -> None:
        for name, x in zip(step.node.outputs, step.outputs, strict=True):
            if isinstance(x, np.ndarray) and name in self._active and name not in self._case.model.results:
                self._largest = max(self._largest, x.size)

    def _advance(self, run: Run) -> list[Step]:
        self._case.progress("Following the error back", run.position, len(self._case.model.graph.nodes))
        if isinstance(run, SteppedRun):
            call = list(map(self._without_weights, run.call(self._rule)))
            self._results[run.step - 1] = run.last
            return call
        steps: list[Step] = []
        for step in run.steps(self._rule, run.position + 1):
            if len(steps) < _MOST_STEPS:
                steps.append(self._without_weights(step))
        return steps if steps[-1].key == step.key else [step._replace(path=None)]

    def _without_weights(self, step: Step) -> Step:
        """A large one stays in its file until the step is visited, so that a stretch can be long."""
        weights = self._case.model.weights
        for slot, (name, x) in enumerate(zip(step.node.inputs, step.inputs, strict=True)):
            if name in weights and x.size > FEW and not step.node.bodies and x is weights[name].read():
                step = step._replace(inputs=[*step.inputs[:slot], None, *step.inputs[slot + 1 :]])
        return step

    def _with_weights(self, step: Step) -> Step:
        weights, pairs = self._case.model.weights, zip(step.node.inputs, step.inputs, strict=True)
        return step._replace(inputs=[weights[name].read() if x is None and name in weights else x for name, x in pairs])

    def seed(self, direction: int, value: Array, cotangent: Array) -> None:
        """Add to the cotangent of an output, or of an input of the step that is being visited."""
        self._held += ({} for _ in range(direction + 1 - len(self._held)))
        held = self._held[direction]
        held[id(value)] = held[id(value)] + cotangent if id(value) in held else np.asarray(cotangent, self.dtype)

    def seed_together(self, value: Array, cotangents: Iterable[Array], count: int) -> None:
        """One for each direction. Where memory allows they go back as one, stacked along a first axis."""
        if self._largest * count > _MOST_STACKED:
            for direction, cotangent in enumerate(cotangents):
                self.seed(direction, value, cotangent)
            return
        self._stack, stacked = (count,), np.empty((count, *value.shape), self.dtype)
        for direction, cotangent in enumerate(cotangents):
            stacked[direction] = cotangent
        self.seed(0, value, stacked)

    def _at(self, index: Any) -> tuple[Any, ...]:
        """An index into a tensor, as one into its cotangent."""
        return (*[slice(None)] * len(self._stack), *np.index_exp[index])

    def visits(self) -> Iterator["Visit"]:
        """The steps from last to first, each before its cotangents move on to its inputs."""
        stacked = self._take_stacked()
        while start := self._checkpoints and self._checkpoints.pop():
            loops: list[tuple[Step, list[Step]]] = []
            while self._steps:
                step = self._steps.pop()
                while loops and step.key[: len(loops[-1][0].key) - 1] != loops[-1][0].key[:-1]:
                    self._leave(*loops.pop())
                if self._results and step.iteration[0] in self._results:
                    self._seed_call(step.iteration[0], stacked)
                if self._active.isdisjoint(step.node.outputs):
                    continue
                if step.node.bodies:
                    loops.append((step, self._enter(step)))
                    continue
                cotangents = [[held.pop(id(x), None) for x in step.outputs] for held in self._held]
                visit = Visit(self._with_weights(step), cotangents, self)
                yield visit
                self._pull(visit)
            for loop in reversed(loops):
                self._leave(*loop)
            self._go_back_from(start)

    def _take_stacked(self) -> list[Values]:
        """In a run of several calls, the cotangents of its outputs, which have a row for each."""
        outputs = self.outputs.items() if isinstance(self._run, SteppedRun) else ()
        return [{name: held.pop(id(x)) for name, x in outputs if id(x) in held} for held in self._held]

    def _seed_call(self, call: int, stacked: list[Values]) -> None:
        run, results = self._run, self._results.pop(call)
        assert isinstance(run, SteppedRun)
        for direction, cotangents in enumerate(stacked):
            for name in (name for name in cotangents if call in run.program.kept[name]):
                whole = np.zeros(self._stack + np.shape(results[name]), self.dtype)
                whole[self._at(run.program.part)] = cotangents[name][self._at(run.program.kept[name][call])]
                self.seed(direction, results[name], whole)

    def _go_back_from(self, start: Run) -> None:
        """Run the stretch before again, and hand the cotangents over to its arrays."""
        named = [{name: held.pop(id(x)) for name, x in start.values.items() if id(x) in held} for held in self._held]
        self._held = [{} for _ in named]
        if self._checkpoints:
            self._run = run = self._checkpoints[-1].copy()
            self._steps = [step for _ in range(_place(run), _place(start)) for step in self._advance(run)]
            for direction, cotangents in enumerate(named):
                for name, cotangent in cotangents.items():
                    self.seed(direction, run.values[name], cotangent)

    @np.errstate(all="ignore")
    def _pull(self, visit: "Visit") -> None:
        for direction, cotangents in enumerate(visit.cotangents):
            if all(g is None for g in cotangents):
                continue
            if visit.pullback is None:
                self.lacking[visit.step.node.op] = None
                return
            for value, cotangent in zip(visit.step.inputs, visit.pulled(direction), strict=True):
                if cotangent is not None:
                    self.seed(direction, value, cotangent)
            cotangents.clear()

    def _enter(self, loop: Step) -> list[Step]:
        """Split the cotangents of stacked outputs among the iterations. Returns the steps of the body."""
        node, prefix = loop.node, loop.key[:-1]
        inner = [step for step in self._steps[-_MOST_STEPS:] if step.key[: len(prefix)] == prefix]
        made = {id(x) for x in (*loop.inputs, *(x for step in inner for x in step.outputs))}
        names = node.bodies[loop.path[0]].outputs[-len(node.outputs) :] if loop.path and loop.path[0] else node.outputs
        for name, value in zip(names, loop.outputs, strict=True):
            if (
                id(value) in made
                or (node.op == "If" and loop.path)
                or not any(id(value) in held for held in self._held)
            ):
                continue
            rows = [s.outputs[s.node.outputs.index(name)] for s in inner if name in s.node.outputs]
            if not (_is_plain(node) and isinstance(value, np.ndarray) and value.shape[:1] == (len(rows),)):
                self.lacking[node.op] = None
                continue
            for direction, held in enumerate(self._held):
                for trip, row in enumerate(rows if id(value) in held else ()):
                    self.seed(direction, row, held[id(value)][self._at((trip, ...))])
        return inner

    def _leave(self, loop: Step, inner: list[Step]) -> None:
        """Join the cotangents of the slices that a Scan read."""
        node, count = loop.node, loop.node.attributes.get("num_scan_inputs", 0)
        for slot in range(-count, 0):
            name = node.bodies["body"].inputs[slot]
            rows = {
                s.iteration[len(loop.iteration)]: s.inputs[s.node.inputs.index(name)]
                for s in inner
                if name in s.node.inputs
            }
            for direction, held in enumerate(self._held if node.inputs[slot] in self._active else ()):
                joined = np.zeros(self._stack + loop.inputs[slot].shape)
                for trip, row in rows.items() if _is_plain(node) else ():
                    joined[self._at(trip)] = held.pop(id(row), 0)
                self.lacking.update({} if _is_plain(node) else {node.op: None})
                self.seed(direction, loop.inputs[slot], joined)

    def pullback(
        self, step: Step, wanted: Collection[int] | None = None, active: set[str] | None = None
    ) -> Pullback | None:
        node, emulation = step.node, self._case.emulation
        if wanted is None:
            wanted = [slot for slot, name in enumerate(node.inputs) if name in (active or self._active)]
        inside = self._case.oracle.inside(node)
        if inside is None:
            return pullback_of(emulation.reference, node, step.inputs, step.outputs, wanted, step.iteration, self.dtype)
        varying = _downstream(inside.graph, (), {node.inputs[slot] for slot in wanted})
        steps = [s for s in start_of(inside, step.inputs).steps(lambda _: emulation) if varying & set(s.node.outputs)]
        pulls = [(s.node, pull) for s in steps if not s.node.bodies and (pull := self.pullback(s, active=varying))]
        return _chained(pulls[::-1], node) if len(pulls) == len(steps) else None


class Visit:
    def __init__(self, step: Step, cotangents: list[Cotangents], backward: Backward) -> None:
        self.step, self.cotangents, self._backward = step, cotangents, backward
        """For each direction, by output slot."""
        self._pulled: tuple[int, Cotangents] | None = None

    @cached_property
    def pullback(self) -> Pullback | None:
        return self._backward.pullback(self.step)

    def pulled(self, direction: int) -> Cotangents:
        """The cotangents of its inputs."""
        assert self.pullback
        if self._pulled is None or self._pulled[0] != direction:
            self._pulled = direction, self.pullback(self.cotangents[direction])
        return self._pulled[1]


def _own_bytes(value: Value) -> int:
    return value.nbytes if isinstance(value, np.ndarray) else 0


def _place(run: Run) -> int:
    return run.step if isinstance(run, SteppedRun) else run.position


def _chained(pulls: list[tuple[Node, Pullback]], whole: Node) -> Callable[[Sequence[Value]], Cotangents]:
    def pullback(cotangents: Sequence[Value]) -> Cotangents:
        held = dict(zip(whole.outputs, cotangents, strict=True))
        for node, pull in pulls:
            for name, g in zip(node.inputs, pull([held.get(name) for name in node.outputs]), strict=True):
                if g is not None:
                    held[name] = g if held.get(name) is None else held[name] + g
        return [held.get(name) for name in whole.inputs]

    return pullback


def _is_plain(loop: Node) -> bool:
    """Whether its rows lie along the first axis, in order."""
    layouts = (value for name, value in loop.attributes.items() if name.endswith(("axes", "directions")))
    return loop.op == "Loop" or (loop.op == "Scan" and loop.opset >= 9 and not any(map(any, layouts)))


def _downstream(graph: Graph, sources: Collection[Node], tensors: Collection[str] = ()) -> set[str]:
    """A loop's body can read what it wrote later, so all of it counts."""
    reached = set(tensors)
    for top in graph.nodes:
        if any(node in sources for node in top.walk()) or (not reached.isdisjoint(top.reads) and top.op != "Shape"):
            for node in top.walk():
                reached.update(node.outputs, *(body.inputs for body in node.bodies.values()))
    return reached - {""}
