"""What a rule may ask about a model. Casts between floats are looked through, since a conversion removes them."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from ...base.numerics.formats import Array, Format, widen
from ...graph.build import UniqueNames
from ...graph.model import Model, Node, Values
from ...graph.shapes import Shapes
from ...graph.types import FLOAT_TYPES
from ..beyond.flow import Flow
from ..beyond.masks import Mask, find_masks

HEADROOM = 8
"""Other data may be this many times larger than the largest value seen."""
MEANS = ("ReduceMean", "GlobalAveragePool")


class Ranges(NamedTuple):
    """What a float64 run on the data shows."""

    peaks: Mapping[str, float]
    """The largest finite magnitude of each tensor."""
    terms: Mapping[str, int]
    """For the result of a reduction, the most elements in one of its sums."""

    def inside(self, node: Node) -> float:
        """The largest value that its kernel holds. Real kernels keep the sum of a mean in the narrow format."""
        result = node.outputs[0]
        peak = self.peaks.get(result, 0.0)
        return peak * self.terms.get(result, 1) if node.op in MEANS else peak


class Reduction(NamedTuple):
    node: Node
    source: str
    axes: tuple[int, ...] | None
    """None for all of them."""
    keepdims: bool
    nodes: tuple[Node, ...]


class Guard(NamedTuple):
    """A small constant that keeps `source` from zero."""

    node: Node
    source: str
    op: str
    """Add or Max."""
    value: float


class View:
    def __init__(
        self, model: Model, fmt: Format, feeds: Values | None = None, measure: Callable[[Model], Ranges] | None = None
    ) -> None:
        self.model, self.format, self.opset = model, fmt, model.opsets.get("", 13)
        self.tensor_names, self.node_names = UniqueNames(model.types), UniqueNames(model.by_name)
        self.shape, self._measure = Shapes(model).of, measure
        self.flow, self.has_data = Flow(model, feeds), feeds is not None
        # The largest power of ten of which four fit in a sum.
        self.mask_size = 10.0 ** math.floor(math.log10(fmt.largest / 4))
        # Before IR 4 every weight had to be listed as an input.
        self._overridable = frozenset(model.overridable if model.header.ir_version >= 4 else ())

    @cached_property
    def ranges(self) -> Ranges | None:
        """None where nothing may run."""
        return self._measure(self.model) if self._measure else None

    @cached_property
    def masks(self) -> list[Mask]:
        """Those whose constants can be changed, and are so large that a sum of them may not fit."""
        found = find_masks(self.flow, 2 * self.mask_size)
        return [mask for mask in found if mask.holder.inputs[mask.slot] not in self._overridable]

    def is_float(self, tensor: str) -> bool:
        return self.model.types.get(tensor) in FLOAT_TYPES

    def is_weight(self, tensor: str) -> bool:
        return tensor in self.model.weights and tensor not in self._overridable

    def _is_copy(self, node: Node) -> bool:
        is_cast = node.op in ("Cast", "CastLike", "Identity") and not node.domain
        return is_cast and self.is_float(node.inputs[0]) and self.is_float(node.outputs[0])

    def source(self, tensor: str) -> str:
        while (node := self.model.producer.get(tensor)) and self._is_copy(node):
            tensor = node.inputs[0]
        return tensor

    def made_by(self, tensor: str, *ops: str) -> Node | None:
        node = self.model.producer.get(self.source(tensor))
        return node if node and node.op in ops and not node.domain else None

    def readers(self, tensor: str) -> Iterator[Node | None]:
        """None stands for being the output of a graph."""
        if tensor in self.model.results:
            yield None
        for node in self.model.consumers.get(tensor, ()):
            if not self._is_copy(node):
                yield node
            elif node.inputs[0] == tensor:
                yield from self.readers(node.outputs[0])

    def only_reader(self, node: Node, *ops: str) -> Node | None:
        first, *others = [*self.readers(node.outputs[0])] or [None]
        return first if first and not others and first.op in ops and not first.domain else None

    def is_private(self, inner: Collection[Node], last: Node) -> bool:
        """Whether these nodes serve `last` alone, and so go away with it."""
        readers = (reader for node in inner for reader in self.readers(node.outputs[0]))
        return all(reader is last or reader in inner for reader in readers)

    def is_same(self, first: str, second: str, depth: int = 3) -> bool:
        """Exporters often compute one value twice."""
        if self.source(first) == self.source(second):
            return True
        ops = ("Sub", "Add", "Mul", "Div", "Neg", "Exp", "ReduceMean", "ReduceMax")
        a, b = self.made_by(first, *ops), self.made_by(second, *ops)
        if not (a and b and depth):
            return self.scalar(first) is not None and self.scalar(first) == self.scalar(second)
        alike = (a.op, a.attributes, len(a.inputs)) == (b.op, b.attributes, len(b.inputs))
        return alike and all(self.is_same(x, y, depth - 1) for x, y in zip(a.inputs, b.inputs, strict=True))

    def constant(self, tensor: str) -> Array | None:
        name = self.source(tensor)
        return widen(self.model.weights[name].read()) if self.is_weight(name) else None

    def scalar(self, tensor: str) -> float | None:
        name = self.source(tensor)
        is_single = self.is_weight(name) and math.prod(self.model.weights[name].shape) == 1
        return float(self.model.weights[name].read().item()) if is_single else None

    def with_scalar(self, node: Node) -> tuple[str, float] | None:
        """The other operand and the constant, of an operator whose two operands commute."""
        pairs = (node.inputs, node.inputs[::-1]) if len(node.inputs) == 2 else ()
        return next(((x, value) for x, name in pairs if (value := self.scalar(name)) is not None), None)

    def power(self, tensor: str, exponent: float) -> Node | None:
        """The node that makes this tensor as that power of its first input."""
        node = self.made_by(tensor, "Pow", "Mul", "Sqrt", "Reciprocal")
        if node and node.op == "Mul":
            return node if exponent == 2 and self.is_same(node.inputs[0], node.inputs[1]) else None
        found = node and (self.scalar(node.inputs[1]) if node.op == "Pow" else 0.5 if node.op == "Sqrt" else -1)
        return node if found == exponent else None

    def unscaled(self, tensor: str) -> tuple[str, float, tuple[Node, ...]]:
        """The tensor as a constant multiple of another, with the nodes in between."""
        node = self.made_by(tensor, "Mul", "Div")
        if node and node.op == "Div" and (divisor := self.scalar(node.inputs[1])):
            return node.inputs[0], 1 / divisor, (node,)
        if node and node.op == "Mul" and (found := self.with_scalar(node)):
            return *found, (node,)
        return tensor, 1.0, ()

    def quotient(self, node: Node) -> Iterator[tuple[str, str, tuple[Node, ...]]]:
        """The ways to read a node as a numerator over a denominator, with the nodes that invert it."""
        if node.op == "Div":
            yield node.inputs[0], node.inputs[1], ()
        for x, inverse in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
            if inverted := self.power(inverse, -1):
                yield x, inverted.inputs[0], (inverted,)
            elif (divided := self.made_by(inverse, "Div")) and self.scalar(divided.inputs[0]) == 1:
                yield x, divided.inputs[1], (divided,)

    def guard(self, tensor: str) -> Guard | None:
        node = self.made_by(tensor, "Add", "Max", "Clip")
        if node is None:
            return None
        found = self.with_scalar(node)
        if node.op == "Clip":
            low, high = (*node.inputs[1:], "", "")[:2]
            ceiling = self.scalar(high) if high else node.attributes.get("max", math.inf)
            floor = self.scalar(low) if low else node.attributes.get("min")
            found = (node.inputs[0], floor) if floor and ceiling and ceiling > 1e38 else None
        return Guard(node, found[0], node.op.replace("Clip", "Max"), found[1]) if found and found[1] > 0 else None

    def reduction(self, tensor: str, *ops: str) -> Reduction | None:
        """An Unsqueeze that puts the axes back counts as `keepdims`."""
        restored = self.made_by(tensor, "Unsqueeze")
        node = self.made_by(restored.inputs[0] if restored else tensor, *ops)
        if node is None or (axes := self._axes(node)) is None or node.attributes.get("noop_with_empty_axes"):
            return None
        keepdims, source = bool(node.attributes.get("keepdims", 1)), node.inputs[0]
        if restored and (keepdims or not self.are_same_axes(source, axes, self._axes(restored))):
            return None
        nodes = (node, restored) if restored else (node,)
        return Reduction(node, source, axes or None, keepdims or bool(restored), nodes)

    def _axes(self, node: Node) -> tuple[int, ...] | None:
        """None if they are computed."""
        axes = self.constant(node.inputs[1]) if any(node.inputs[1:]) else node.attributes.get("axes", ())
        return None if axes is None else tuple(map(int, getattr(axes, "flat", axes)))

    def from_the_end(self, tensor: str, axes: tuple[int, ...] | None) -> tuple[int, ...] | None:
        """The axes as sorted negative numbers, or None if that needs a rank that is not known."""
        if axes and max(axes) < 0:
            return tuple(sorted(axes))
        rank = len(self.shape(tensor) or ())
        return tuple(sorted(axis % rank - rank for axis in axes or range(rank))) if rank else None

    def are_same_axes(self, tensor: str, first: tuple[int, ...] | None, second: tuple[int, ...] | None) -> bool:
        return first == second or (self.from_the_end(tensor, first) or 0) == self.from_the_end(tensor, second)

    def extent(self, reduction: Reduction) -> tuple[int, ...] | None:
        """The sizes of the reduced axes, if they are the same for all data."""
        shape, axes = self.shape(reduction.source), self.from_the_end(reduction.source, reduction.axes)
        sizes = [shape[axis] for axis in axes] if shape and axes else [None]
        fixed = tuple(size for size in sizes if isinstance(size, int))
        return fixed if len(fixed) == len(sizes) else None

    def terms(self, reduction: Reduction) -> int:
        """How many elements it adds up: for all data if the shapes tell, and else at most on this data."""
        if extent := self.extent(reduction):
            return math.prod(extent)
        return self.ranges.terms.get(reduction.node.outputs[0], 1) if self.ranges else 1
