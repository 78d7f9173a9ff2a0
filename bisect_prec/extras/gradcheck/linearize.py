"""A graph's derivatives at one point, twice over: as its gradient output claims them, and by differences."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...analysis.case import IN_FLOAT64, Case
from ...base.numerics.error import unravel
from ...base.numerics.formats import FLOAT32, FLOAT64, Array, Format, is_float, widen
from ...base.numerics.sizes import typical_size
from ...errors import NodeError
from ...graph.evaluate import Engine, Iteration
from ...graph.model import Graph, Model, Node, Value, Values
from ...graph.types import FORMAT_OF_TYPE
from .differences import Table, central_difference, tabulate
from .roles import Gradient, Roles

# The most elements, of the input or of the forward outputs, that are taken one at a time.
SMALL = 256
_NOISY_RUNS = 2
# Operators whose results are rounded. Those that select, such as Max, must stay exact for Equal to find them.
_ROUNDING = frozenset(
    "Add Sub Sum Mean Mul Div MatMul Gemm Einsum Conv ConvTranspose ReduceSum ReduceMean ReduceSumSquare ReduceL2 "
    "ReduceProd ReduceLogSumExp CumSum Pow Sqrt Reciprocal Exp Log Sin Cos Tan Sinh Cosh Tanh Erf Sigmoid Softplus "
    "Softmax LogSoftmax LayerNormalization Det".split()
)


class Direction(NamedTuple):
    """A move of the input: these flat positions, by these amounts."""

    positions: Array
    amounts: Array

    @classmethod
    def along(cls, position: int) -> "Direction":
        return cls(np.array([position]), np.ones(1))


class _Noisy:
    """The reference with other rounding errors of the same size, to show how far they move a result."""

    def __init__(self, reference: Engine, rng: np.random.Generator) -> None:
        self._reference, self._rng = reference, rng

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        outputs = self._reference.run(node, inputs, iteration)
        return [_shaken(x, 4 * FLOAT64.unit_roundoff, self._rng) if is_float(x) else x for x in outputs]


def _shaken(values: Array, relative: Array | float, rng: np.random.Generator) -> Array:
    return np.asarray(widen(values) * (1 + relative * rng.choice([-1.0, 1.0], values.shape)))


def part_for(model: Model, outputs: Sequence[str]) -> Model:
    return replace(model, graph=Graph(model.ancestors(outputs), model.graph.inputs, list(outputs)))


class Linearization:
    """Its rows are weighted sums of the forward outputs, then each of their elements if the graph can show those."""

    def __init__(self, case: Case, roles: Roles, gradient: Gradient, feeds: Values, seed: int) -> None:
        self._case, self._roles, self._gradient, self._seed = case, roles, gradient, seed
        self._rng = np.random.default_rng(seed)
        self._forward, self._backward = part_for(case.model, roles.forward), part_for(case.model, [gradient.output])
        wrt = gradient.wrt
        self.x: Array = widen(feeds[wrt] if wrt in feeds else case.model.weights[wrt].read())
        self._feeds = feeds | {wrt: self.x}
        self._shapes = {name: case.expected[name].shape for name in roles.forward}
        self._ends = np.cumsum([0, *(case.expected[name].size for name in roles.forward)])
        self._size = int(self._ends[-1])
        self.by_element = gradient.kind == "jacobian" or (gradient.kind == "vjp" and self._size <= SMALL)
        self._sums = self._weights()
        flat = self.x.ravel()
        self.scale: Array = np.where(np.isfinite(flat), np.abs(flat), 0) + typical_size(flat)
        """For each element, the move that a step of 1 stands for."""

    def _weights(self) -> Array:
        if self._gradient.kind != "vjp":
            return np.ones((int(not self.by_element), self._size))
        given = np.concatenate([widen(self._feeds[name]).ravel() for name in self._roles.cotangents.values()])
        # The given cotangent may be zero or constant, and so hide a term.
        return np.array([given] if self.by_element else [given, self._rng.normal(size=self._size)])

    @property
    def sum_rows(self) -> int:
        return len(self._sums)

    @property
    def arithmetic(self) -> Format:
        """What the differences are good for: float32 if a forward node has no float64 reference."""
        return (
            FLOAT32
            if any(node.name in self._case.emulation.reference.unchecked for node in self._forward.nodes)
            else FLOAT64
        )

    def nearby(self) -> "Linearization":
        """The same a little way off, where no value sits on a kink any more."""
        shift = self._rng.uniform(0.5, 1, self.x.shape) * 2.0**-12
        x = np.asarray(self.x + shift * np.where(self.x == 0, typical_size(self.x), self.x))
        return Linearization(self._case, self._roles, self._gradient, self._feeds | {self._gradient.wrt: x}, self._seed)

    def element_of(self, row: int) -> tuple[str, tuple[int, ...]] | None:
        """The forward output and the index that a row stands for, or None for a weighted sum."""
        if row < self.sum_rows:
            return None
        slot = int(np.searchsorted(self._ends, row - self.sum_rows, "right")) - 1
        name = self._roles.forward[slot]
        return name, unravel(row - self.sum_rows - int(self._ends[slot]), self._shapes[name])

    def table(self, directions: Sequence[Direction], step: float, rtol: float, sizes: Array | None = None) -> Table:
        claimed, *noisy = (self._along(rows, directions) for rows in (self.claimed, *self._noisy_claims))
        with np.errstate(all="ignore"):
            doubt = np.nan_to_num(np.max(np.abs(np.array(noisy) - claimed), axis=0), nan=np.inf, posinf=np.inf)
        edges = [*range(self.sum_rows), *(self.sum_rows + self._ends if self.by_element else [self.sum_rows])]

        def measure(column: int, factor: float) -> tuple[Array, Array]:
            self._case.progress(f"Checking {self._gradient.output}", column, len(directions))
            direction = directions[column]
            length = 1 / np.sqrt(np.mean((direction.amounts / self.scale[direction.positions]) ** 2))
            return central_difference(lambda t: self._change(direction, t), step * factor * length, self._noise)

        return tabulate(claimed, doubt, measure, list(map(slice, edges, edges[1:])), rtol, sizes)

    @np.errstate(all="ignore")
    def _along(self, rows: Array, directions: Sequence[Direction]) -> Array:
        return np.stack([rows[:, direction.positions] @ direction.amounts for direction in directions], axis=1)

    def _run(self, part: Model, values: Values, noisy: bool = False) -> Array:
        """The outputs as one vector, which is NaN if the run raises or a shape changes."""
        case = self._case
        engine = _Noisy(case.reference, self._rng)
        rule: Callable[[Node], Engine] = (
            (lambda node: engine if node in self._rounding_nodes else case.reference)
            if noisy
            else case.rule(IN_FLOAT64)
        )
        expected = [case.expected[name] for name in part.graph.outputs]
        try:
            outputs = list(case.start(values, part).finish(rule).values())
        except NodeError:
            outputs = []
        if [x.shape for x in outputs] != [x.shape for x in expected]:
            return np.full(sum(x.size for x in expected), np.nan)
        return np.concatenate([widen(x).ravel() for x in outputs])

    @cached_property
    def _rounding_nodes(self) -> set[Node]:
        """Not those that read only constants and integers: they may compute an exponent or an index."""
        model = self._case.model
        varying = {name for name, value in self._feeds.items() if is_float(value)}
        for node in model.graph.nodes:
            if node.op not in ("Shape", "Size") and varying.intersection(node.reads):
                varying.update(name for name in node.outputs if name)
        return {node for node in model.nodes if node.op in _ROUNDING and varying.intersection(node.top.outputs)}

    @cached_property
    def _centre(self) -> Array:
        return self._run(self._forward, self._feeds)

    def _change(self, direction: Direction, distance: float) -> Array:
        x = self.x.flatten()
        x[direction.positions] += distance * direction.amounts
        # Subtracting before the sums keeps the outputs that did not move out of the rounding error.
        change = self._run(self._forward, self._feeds | {self._gradient.wrt: x.reshape(self.x.shape)}) - self._centre
        return np.concatenate([self._sums @ change, change if self.by_element else []])

    @cached_property
    @np.errstate(all="ignore")
    def _noise(self) -> Array:
        runs = [self._run(self._forward, self._feeds, noisy=True) - self._centre for _ in range(_NOISY_RUNS)]
        noise = np.max(np.abs(runs), axis=0) + self.arithmetic.unit_roundoff * np.abs(self._centre)
        return np.concatenate(
            [np.hypot.reduce(self._sums * noise, axis=1, initial=0), noise if self.by_element else []]
        )

    @cached_property
    def claimed(self) -> Array:
        """A row of derivatives for each row, and a column for each element of the input."""
        return self._claims(self._feeds, noisy=False)

    @cached_property
    def _noisy_claims(self) -> list[Array]:
        return [self._claims(self._other_constants() | self._feeds, noisy=True) for _ in range(_NOISY_RUNS)]

    def _claims(self, feeds: Values, noisy: bool) -> Array:
        if self._gradient.kind != "vjp":
            return self._run(self._backward, feeds, noisy).reshape(-1, self.x.size)
        rows = []
        all_weights = [*self._sums, *(np.eye(self._size) if self.by_element else ())]
        for done, weights in enumerate(all_weights):
            self._case.progress(f"Running {self._gradient.output}", done, len(all_weights))
            pieces = zip(self._roles.cotangents.values(), np.split(weights, self._ends[1:-1]), strict=True)
            cotangents = {name: piece.reshape(feeds[name].shape) for name, piece in pieces}
            rows.append(self._run(self._backward, feeds | cotangents, noisy))
        return np.array(rows)

    def _other_constants(self) -> Values:
        """The gradient's own constants, as they may have been before they were stored. 1/3 moves, and 2 does not."""
        shared = set(self._forward.graph.captures)
        constants = {}
        for name in self._backward.graph.captures:
            weight = self._case.model.weights.get(name)
            if weight and name not in shared and is_float(values := weight.read()):
                fmt = FORMAT_OF_TYPE[weight.elem_type]
                with np.errstate(all="ignore"):
                    is_short = np.frexp(widen(values))[0] * 2.0 ** (fmt.fraction_bits // 2) % 1 == 0
                is_exact = is_short | (widen(values) == np.rint(widen(values)))
                constants[name] = _shaken(values, np.where(is_exact, 0, fmt.unit_roundoff), self._rng)
        return constants
