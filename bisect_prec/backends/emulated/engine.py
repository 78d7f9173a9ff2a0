"""A format emulated node by node: round what is read, run the float32 kernel, round what is written."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Flag, auto
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from ...base.numerics.formats import FLOAT16, FLOAT32, FLOAT64, Array, Format, Rounder, is_float, widen
from ...base.numerics.grid import Grid
from ...errors import Unsupported
from ...graph.convert import Precision
from ...graph.evaluate import Engine, Iteration, Step
from ...graph.model import Node, Value
from ...graph.roles import is_quantized, is_random, quantizes_inside
from ...graph.runtime.precision import AsStored, Uniform
from ...graph.runtime.rounded import RoundedKernels, to_codes
from ...graph.types import FORMAT_OF_TYPE
from ...reference.engine import Reference
from .codes import inner_grid, written_grid

if TYPE_CHECKING:
    from ..targets.kernels import TargetKernels
    from ..targets.risks import Risks
    from ..targets.target import Target


class Variant(Flag):
    """Another way to run a node. Those from IDEAL on use the exact operator, and can be combined."""

    SUBJECT = 0
    EXACT = auto()
    """As the reference."""
    STORED = auto()
    """In float64 on the backend's own weights, which differs from that only beside an original model."""
    WIDE = auto()
    """On the kernel of the next wider format."""
    IDEAL = auto()
    NO_OVERFLOW = auto()
    NO_UNDERFLOW = auto()
    ALL_DIGITS = auto()
    """Only the format's range applies."""
    EXACT_WRITES = auto()


class Rounding(NamedTuple):
    """A tensor that a node rounds to a float format, before it does."""

    slot: int
    tensor: str
    role: Literal["weight", "input", "result"]
    values: Array
    format: Format
    stored: Array | None = None
    """What a converter made of a weight."""

    @property
    @np.errstate(all="ignore")
    def rounded(self) -> Array:
        return self.format.round(self.values) if self.stored is None else self.stored


class Gridded(NamedTuple):
    """A tensor that a node puts on an integer grid, before it does."""

    tensor: str
    values: Array
    grid: Grid
    node: Node
    slot: int
    is_output: bool
    role: Literal["weight", "input", "result"]

    @property
    def is_dynamic(self) -> bool:
        """Whether the scale comes from the batch itself."""
        return self.node.op.startswith("DynamicQuantize")

    @property
    def is_requested(self) -> bool:
        """Whether an attribute of a float operator asks for it."""
        return self.node.op == "MatMulNBits"


Way = Callable[[Any, Node, list[Value], Iteration], list[Value]]
"""A method that is not bound. A bound one would keep its engine, with all its sessions, alive until a collection."""


class Ideal:
    """Exact operators between the roundings of a precision: the best that any kernel could do."""

    def __init__(self, reference: Reference, precision: Precision) -> None:
        self.reference = reference
        self.precision = precision
        self._rounded = RoundedKernels(reference.kernels, precision)
        self._ways: dict[Node, Way] = {}

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        way = self._ways.get(node) or self._ways.setdefault(node, self._way_for(node))
        return way(self, node, inputs, iteration)

    def _way_for(self, node: Node) -> Way:
        if node.is_size or not (self.reference.touches_floats(node) or is_quantized(node)):
            return Ideal._exactly
        operator = self.reference.operator(node)
        return Ideal._move if operator and operator.moves else self._way_to_compute(node)

    def _way_to_compute(self, node: Node) -> Way:
        return Ideal._compute

    def _exactly(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        return self.reference.run(node, inputs, iteration)

    def _compute(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        read = [self._rounded.read(node, slot, value) for slot, value in enumerate(inputs)]
        try:
            outputs = self.reference.compute(node, read, iteration)
        except Unsupported:
            outputs = self.reference.run(node, read, iteration)
        return self._rounded.write_all(node, outputs)

    def _move(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        """Moving commutes with rounding, so only what comes out is rounded."""
        # All of it comes out here, as of an embedding that is tied to the output layer.
        if (
            node.op == "Transpose"
            and is_float(inputs[0])
            and (kept := self._rounded.kept(node, 0, inputs[0])) is not None
        ):
            inputs = [kept]
        outputs = self.reference.run(node, inputs, iteration)
        if self.only_moves(node, inputs):
            rounder = self._rounded.reads(node, 0)
            return [self._rounded.mark_rounded(x, rounder) if is_float(x) else x for x in outputs]
        return self._rounded.write_all(node, [self._rounded.read(node, 0, x) for x in outputs])

    def only_moves(self, node: Node, inputs: list[Value]) -> bool:
        """Whether the node is known to add no error of its own."""
        operator = self.reference.operator(node)
        if not (operator and operator.moves and is_float(inputs[0])):
            return False
        rounder = self._rounded.reads(node, 0)
        for slot, name in enumerate(node.outputs):
            if name and self._rounded.writes(node, slot) is not rounder:
                return False
        return self._rounded.is_rounded(inputs[0], rounder)


class Emulated(Ideal):
    def __init__(
        self, reference: Reference, precision: Precision, wide: Format = FLOAT32, target: "Target | None" = None
    ) -> None:
        super().__init__(reference, precision)
        self.model, self.wide = reference.model, wide
        self.target = target
        """Without one, every kernel works in float32 inside."""
        self.kernels: TargetKernels | None = None
        if target:
            from ..targets import kernels

            self.kernels = kernels.TargetKernels(target)
        self._risks: Risks | None = None
        self.without_kernel: dict[str, str] = {}
        """The nodes that onnxruntime cannot load, and why. They count as correctly rounded."""
        self._variants: dict[Variant, Engine] = {}

    def _way_to_compute(self, node: Node) -> Way:
        is_on_target = self.kernels and self._runs_in(node, self.kernels.target.format)
        return Emulated._on_the_target if is_on_target else Emulated._on_the_cpu

    def _on_the_target(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        assert self.kernels
        outputs = self.kernels.run(node, inputs, self.all_read, lambda given: self._on_the_cpu(node, given, iteration))
        return self._rounded.write_all(node, outputs)

    def _runs_in(self, node: Node, fmt: Format) -> bool:
        """NonMaxSuppression writes no floats. Its schema has only float32, and engines narrow it all the same."""
        if node.op == "NonMaxSuppression":
            return isinstance(self.precision, Uniform) and self.precision.format is fmt
        return self.model.types.get(node.outputs[0]) in FORMAT_OF_TYPE and self.written_format(node, 0) is fmt

    def _on_the_cpu(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        if not is_random(node):  # onnxruntime would draw other numbers than the reference
            try:
                return self._rounded.run(node, inputs, iteration)
            except Unsupported as missing:
                if not node.op.startswith(("Sequence", "Optional")):
                    self.without_kernel[node.name] = str(missing)
        return self._compute(node, inputs, iteration)

    def variant(self, variant: Variant) -> Engine:
        """Any but EXACT, which is the oracle's."""
        if variant is Variant.SUBJECT:
            return self
        if variant not in self._variants:
            self._variants[variant] = self._engine_for(variant)
        return self._variants[variant]

    def _engine_for(self, variant: Variant) -> Engine:
        if Variant.STORED in variant:
            return self.reference
        if Variant.WIDE in variant:
            return Emulated(self.reference, Uniform(self.wide))
        return Ideal(self.reference, _Relaxed(self.precision, variant))

    def as_read(self, node: Node, slot: int, value: Value) -> Value:
        return value if node.is_size else self._rounded.read(node, slot, value)

    def all_read(self, node: Node, inputs: list[Value]) -> list[Value]:
        return [self.as_read(node, slot, x) for slot, x in enumerate(inputs)]

    @property
    def risks(self) -> "Risks":
        """Only a model in float16 has any, and their code brings every kernel's formula with it."""
        if self._risks is None:
            from ..targets.risks import Risks

            self._risks = Risks(self.target)
        return self._risks

    @property
    def watches_risks(self) -> bool:
        return self.target is None or (self.target.is_device and self.target.format is FLOAT16)

    def note_risk(self, exact: Step) -> None:
        """From a step of the reference."""
        node = exact.node
        if self.watches_risks and not (node.is_size or node.bodies) and self._runs_in(node, FLOAT16):
            self.risks.see(exact, self.all_read, lambda: self._on_the_cpu(node, exact.inputs, exact.iteration))

    def caveats(self) -> Iterator[str]:
        if source := self.kernels or self._risks:
            yield from source.caveats()

    def as_written(self, node: Node, slot: int, value: Array) -> Array:
        """A float64 result as this backend would hold it, unless that would make it infinite."""
        if self.model.types[node.outputs[slot]] not in FORMAT_OF_TYPE:
            return to_codes(value, self.model.types[node.outputs[slot]])
        with np.errstate(all="ignore"):
            rounded = value if node.is_size else self.precision.writes(node, slot).round(value)
        return rounded if np.array_equal(np.isinf(rounded), np.isinf(value)) else value

    def written_format(self, node: Node, slot: int) -> Format | None:
        """None for an integer grid."""
        rounder = self._rounded.writes(node, slot)
        return rounder if isinstance(rounder, Format) and not is_quantized(node) else None

    def roundings(self, exact: Step) -> Iterator[Rounding]:
        """From a step of the reference, as for `grids`."""
        node = exact.node
        for slot, (name, value) in enumerate(zip(node.inputs, exact.inputs, strict=True)):
            if is_float(value) and isinstance(fmt := self.precision.reads(node, slot), Format):
                yield Rounding(slot, name, "weight" if name in self.model.weights else "input", value, fmt)
        for slot, value in enumerate(exact.outputs):
            if is_float(value) and isinstance(fmt := self.precision.writes(node, slot), Format):
                yield Rounding(slot, node.outputs[slot], "result", value, fmt)

    def grids(self, exact: Step) -> Iterator[Gridded]:
        node, operator = exact.node, self.reference.operator(exact.node)
        if node.is_size or node.bodies:
            return
        if stored := written_grid(exact, self.model):
            values, result = stored.real(exact.outputs[0]), node.outputs[0].removesuffix("_quantized")
            if "QuantizeLinear" in node.op:
                yield Gridded(node.inputs[0], values, stored, node, 0, True, "input")
            else:
                yield Gridded(result, values, stored, node, 0, True, "result")
        if quantizes_inside(node) and exact.inputs[0].size:
            yield Gridded(node.inputs[0], widen(exact.inputs[0]), inner_grid(exact), node, 0, False, "input")
        if isinstance(self.precision, (Uniform, AsStored)):  # they have only float formats
            return
        for slot, (name, value) in enumerate(zip(node.inputs, exact.inputs, strict=True)):
            is_source = name not in self.model.producer and is_float(value) and np.size(value) > 1
            if is_source and isinstance(grid := self._rounded.reads(node, slot), Grid):
                yield Gridded(name, value, grid, node, slot, False, "weight" if name in self.model.weights else "input")
        for slot, value in enumerate(() if operator and operator.moves else exact.outputs):
            if is_float(value) and isinstance(grid := self._rounded.writes(node, slot), Grid):
                yield Gridded(node.outputs[slot], value, grid, node, slot, True, "result")


@dataclass(frozen=True)
class _Relaxed:
    """A precision with some limits of its float formats lifted."""

    precision: Precision
    variant: Variant

    def reads(self, node: Node, slot: int) -> Rounder:
        return self._relaxed(self.precision.reads(node, slot))

    def writes(self, node: Node, slot: int) -> Rounder:
        return FLOAT64 if Variant.EXACT_WRITES in self.variant else self._relaxed(self.precision.writes(node, slot))

    def _relaxed(self, rounder: Rounder) -> Rounder:
        if not isinstance(rounder, Format) or rounder is FLOAT64:
            return rounder
        rounder = rounder.without_overflow() if Variant.NO_OVERFLOW in self.variant else rounder
        rounder = rounder.without_underflow() if Variant.NO_UNDERFLOW in self.variant else rounder
        return _RangeOf(rounder) if Variant.ALL_DIGITS in self.variant else rounder


class _RangeOf(NamedTuple):
    format: Format
    name: str = "float64"

    def round(self, values: Array) -> Array:
        rounded, magnitudes = self.format.round(values), np.abs(values := widen(values))
        is_normal = (magnitudes >= self.format.smallest_normal) & (magnitudes <= self.format.largest)
        return np.where(is_normal, values, rounded).astype(np.float64)
