"""How values travel through a graph, without running it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import TypeVar

import numpy as np
from onnx import TensorProto

from ...base.numerics.error import finite_range
from ...base.numerics.formats import Array
from ...graph.model import Model, Node, Values
from ...graph.types import FLOAT_TYPES

Fact = TypeVar("Fact")

COMPARISONS = frozenset("Equal Less LessOrEqual Greater GreaterOrEqual".split())
PICKING = frozenset("Gather GatherElements GatherND Compress Slice Where ScatterND ScatterElements".split())
"""They may leave out any of the elements that they are given."""
PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
_COPYING_FIRST = frozenset(
    "Identity Cast CastLike Dropout Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split Trilu "
    "Gather GatherElements GatherND Compress DepthToSpace SpaceToDepth ReverseSequence ConstantOfShape".split()
)
_COPYING = {"Where": (1, 2), "Pad": (0, 2), "ScatterND": (0, 2), "ScatterElements": (0, 2)}
# No flag is made in more steps, and the bound keeps the recursion off the stack's limit.
_DEEPEST = 40


def copied_slots(node: Node) -> list[int]:
    """The inputs whose elements become the result's. Slot 0 of a ConstantOfShape stands for its value."""
    if node.domain:
        return []
    if node.op == "Concat":
        return list(range(len(node.inputs)))
    slots = (0,) if node.op in _COPYING_FIRST else _COPYING.get(node.op, ())
    return [slot for slot in slots if slot < len(node.inputs) and node.inputs[slot]]


def copied_inputs(node: Node) -> list[str]:
    return [] if node.op == "ConstantOfShape" else [node.inputs[slot] for slot in copied_slots(node)]


def constant_name(node: Node, slot: int) -> str:
    return node.outputs[0] if node.op == "ConstantOfShape" else node.inputs[slot]


def reads_shape_only(node: Node, slot: int) -> bool:
    return node.op in ("Shape", "Size", "EyeLike") or (node.op == "CastLike" and slot == 1)


class Flow:
    def __init__(self, model: Model, feeds: Values | None = None) -> None:
        """An input that the data does not give may be a flag."""
        self.model, self._feeds = model, feeds or {}
        self._flags: dict[str, tuple[float, float] | None] = {}
        self._extremes: dict[str, float] = {}

    def is_float(self, tensor: str) -> bool:
        return self.model.types.get(tensor) in FLOAT_TYPES

    def stored(self, tensor: str) -> Array | None:
        """The weight that this tensor is, or is a cast of."""
        while (node := self.model.producer.get(tensor)) and node.op in ("Cast", "CastLike", "Identity"):
            tensor = node.inputs[0]
        return self.model.weights[tensor].read() if tensor in self.model.weights else None

    def scalar(self, tensor: str) -> float | None:
        values = self.stored(tensor)
        return float(values.item()) if values is not None and values.size == 1 else None

    def constant(self, node: Node, slot: int) -> Array | None:
        """What a node holds, or reads from a weight, in one of the slots that `copied_slots` counts."""
        if node.op == "ConstantOfShape":
            return node.attributes.get("value", np.zeros(1))
        name = node.inputs[slot]
        return self.model.weights[name].read() if name in self.model.weights else None

    def extreme(self, node: Node, slot: int) -> float:
        """The finite entry of that constant that is furthest from zero, or 0 if there is none."""
        name = constant_name(node, slot)
        if name not in self.model.weights and node.op != "ConstantOfShape":
            return 0.0
        if name not in self._extremes:
            is_number = self.is_float(name) or self.model.types.get(name) in (TensorProto.INT32, TensorProto.INT64)
            values = self.constant(node, slot) if is_number else None
            self._extremes[name] = 0.0 if values is None else max(finite_range(values), key=abs)
        return self._extremes[name]

    @cached_property
    def _links(self) -> dict[str, list[str]]:
        """The names under which a tensor enters or leaves a body."""
        links = defaultdict(list)
        for node in self.model.nodes:
            for body in node.bodies.values():
                entering = zip(node.inputs[::-1], body.inputs[::-1], strict=False)
                leaving = zip(body.outputs[node.op == "Loop" :], node.outputs, strict=False)
                for name, other in (*entering, *leaving):
                    links[name].append(other)
        return links

    def names_of(self, tensor: str) -> Iterator[str]:
        """The tensor, and what it is called on the other side of control flow."""
        if tensor:
            yield tensor
            for other in self._links.get(tensor, ()):
                yield from self.names_of(other)

    def spread(
        self, known: Mapping[str, Fact], infer: Callable[[Node, Mapping[str, Fact]], Fact | None]
    ) -> dict[str, Fact]:
        """Facts about tensors, in one pass. `infer` gives that of a node's results from those before it."""
        facts = {name: fact for tensor, fact in known.items() for name in self.names_of(tensor)}
        for node in self.model.nodes:
            if not node.bodies and (fact := infer(node, facts)) is not None:
                facts.update((name, fact) for tensor in node.outputs for name in self.names_of(tensor))
        return facts

    def leading_to(self, ends: Iterable[Node], among: Collection[Node]) -> set[Node]:
        """The ends, and those of the nodes `among` whose results reach one through others of them."""
        found = set(ends)
        for node in sorted(among, key=lambda node: -node.index):
            names = (name for tensor in node.outputs for name in self.names_of(tensor))
            if any(reader in found for name in names for reader in self.model.consumers.get(name, ())):
                found.add(node)
        return found

    @cached_property
    def fed(self) -> Collection[str]:
        """The tensors that depend on the inputs' values, and not only on their shapes."""

        def infer(node: Node, fed: Mapping[str, bool]) -> bool | None:
            slots = (slot for slot, name in enumerate(node.inputs) if name in fed)
            return any(not reads_shape_only(node, slot) for slot in slots) or None

        bodies = (body for node in self.model.nodes for body in node.bodies.values())
        return self.spread({name: True for graph in (self.model.graph, *bodies) for name in graph.inputs}, infer)

    def flag(self, tensor: str, depth: int = 0) -> tuple[float, float] | None:
        """The range of a tensor that is made of zeros and ones, such as `1 - mask`. None for any other."""
        if tensor not in self._flags:
            self._flags[tensor] = self._flag(tensor, depth + 1) if depth < _DEEPEST else None
        return self._flags[tensor]

    def _flag(self, tensor: str, depth: int) -> tuple[float, float] | None:
        if self.model.types.get(tensor) == TensorProto.BOOL:
            return 0, 1
        if tensor in self.model.graph.inputs:
            return (0, 1) if tensor not in self._feeds or _holds_only(self._feeds[tensor], (0, 1)) else None
        node = self.model.producer.get(tensor)
        if tensor in self.model.weights or (node and node.op == "ConstantOfShape"):
            values = self.constant(node, 0) if node else self.stored(tensor)
            return finite_range(values) if values is not None and _holds_only(values, (-1, 0, 1)) else None
        if node is None:
            return None
        operands = node.inputs if node.op in ("Add", "Sub", "Mul", "Neg", "Min", "Max") else copied_inputs(node)
        ranges = [found for name in operands if (found := self.flag(name, depth))]
        return _combined(node.op, ranges) if operands and len(ranges) == len(operands) else None


def _combined(op: str, ranges: list[tuple[float, float]]) -> tuple[float, float]:
    binary = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}.get(op)
    ends = binary.outer(*ranges) if binary else np.array(ranges)
    if op == "Neg":
        ends = -ends
    if op in ("Pad", "Trilu"):
        ends = np.append(ends, 0)
    return float(ends.min()), float(ends.max())


def _holds_only(values: object, allowed: tuple[int, ...]) -> bool:
    """The first few elements settle it for nearly every large weight."""
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "iuf" or not values.size:
        return False
    return bool(np.isin(values.flat[:64], allowed).all() and np.isin(values, allowed).all())
