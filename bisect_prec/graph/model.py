"""A loaded model: ordered nodes with unique names, lazy weights, and every tensor's element type."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, NodeProto, TypeProto

from ..base.numerics.formats import Array, widen
from .limits import Limits

Value = Any
"""A tensor, a sequence (list), a map (dict) or an empty optional (None)."""
Values = dict[str, Value]

SEGMENT = "bisect_prec.segment"
"""The domain of a node that stands for several, which a converter put in the place of others."""


@dataclass(frozen=True)
class Weight:
    """An initializer or a Constant. A large one is mapped for each read and unmapped after it."""

    elem_type: int
    shape: tuple[int, ...]
    read: Callable[[], Array]
    file: Path | None = None

    @classmethod
    def of(cls, array: Array) -> "Weight":
        return cls(onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, lambda: array)


@dataclass(eq=False, repr=False)
class Node:
    name: str
    op: str
    domain: str
    opset: int
    inputs: list[str]
    """Tensor names, unique across all scopes. An omitted optional input or output is ''."""
    outputs: list[str]
    proto: NodeProto
    """Holds the attributes other than graphs, and the metadata."""
    bodies: dict[str, "Graph"] = field(default_factory=dict)
    index: int = -1
    """Place in the order of the whole model. A body's nodes come just before their parent."""
    parent: "Node | None" = None
    is_size: bool = False
    """Computes a size or an index from shapes and constants, so it runs as stored on both sides."""
    rounds_in_reference: bool = True
    """False for a quantiser whose codes are only turned back into real values."""

    def __repr__(self) -> str:
        return f"Node({self.name!r}, {self.op})"

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return {attribute.name: _decode(attribute) for attribute in self.proto.attribute}

    @cached_property
    def reads(self) -> list[str]:
        """The inputs, then the outer tensors that the bodies use."""
        captured = (name for body in self.bodies.values() for name in body.captures)
        return list(dict.fromkeys(name for name in (*self.inputs, *captured) if name))

    @property
    def top(self) -> "Node":
        """The node of the main graph that is, or holds, this one."""
        return self.parent.top if self.parent else self

    def walk(self) -> Iterator["Node"]:
        """The nodes of the bodies, then this one."""
        for body in self.bodies.values():
            for node in body.nodes:
                yield from node.walk()
        yield self


@dataclass(eq=False)
class Graph:
    nodes: list[Node]
    inputs: list[str]
    outputs: list[str]

    @cached_property
    def captures(self) -> list[str]:
        """Tensors used here and defined elsewhere, weights included."""
        defined = {*self.inputs, *(name for node in self.nodes for name in node.outputs)}
        used = (*(name for node in self.nodes for name in node.reads), *self.outputs)
        return list(dict.fromkeys(name for name in used if name not in defined))

    @cached_property
    def dead_after(self) -> list[list[str]]:
        """For each node, this graph's own tensors that nothing needs once it has run."""
        last_use = dict.fromkeys(self.inputs, 0)
        for position, node in enumerate(self.nodes):
            last_use.update((name, position) for name in node.reads if name in last_use)
            last_use.update((name, position) for name in node.outputs if name)
        dead: list[list[str]] = [[] for _ in range(len(self.nodes) or 1)]
        outputs = set(self.outputs)
        for name, position in last_use.items():
            if name not in outputs:
                dead[position].append(name)
        return dead


@dataclass(eq=False)
class Model:
    graph: Graph
    weights: dict[str, Weight]
    opsets: dict[str, int]
    declared: dict[str, TypeProto]
    """Types as the file gives them: always for the inputs and outputs of graphs, sometimes for others."""
    header: onnx.ModelProto
    """The file's IR version, producer and metadata, without the graph."""
    limits: Limits
    path: Path | None = None
    types: dict[str, int] = field(default_factory=dict)
    """The element type of every tensor, or of a sequence's tensors."""
    overridable: tuple[str, ...] = ()
    """Weights that the file also lists as inputs."""
    joined: tuple[Path, ...] = ()
    """The files of a model that is made of several."""

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node, in order."""
        return [inner for node in self.graph.nodes for inner in node.walk()]

    @cached_property
    def position(self) -> dict[Node, int]:
        """For every node, where it or the node that holds it stands in the main graph."""
        return {inner: position for position, node in enumerate(self.graph.nodes) for inner in node.walk()}

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def producer(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @cached_property
    def consumers(self) -> dict[str, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.inputs):
                readers[name].append(node)
        return readers

    @cached_property
    def results(self) -> frozenset[str]:
        """The outputs of the main graph and of every body."""
        bodies = (body for node in self.nodes for body in node.bodies.values())
        return frozenset(name for graph in (self.graph, *bodies) for name in graph.outputs)

    @property
    def fed(self) -> tuple[str, ...]:
        """All that a caller can give it."""
        return (*self.graph.inputs, *self.overridable)

    @property
    def defaults(self) -> tuple[str, ...]:
        """The inputs that have a default. Before IR 4, every weight had to be listed as an input."""
        return self.overridable if self.header.ir_version >= 4 else ()

    @property
    def files(self) -> list[Path]:
        """The model's file and its external data."""
        external = (weight.file for weight in self.weights.values())
        return [path for path in dict.fromkeys((self.path, *self.joined, *external)) if path]

    def ancestors(self, tensors: Iterable[str], stop_at: Callable[[str], bool] | None = None) -> list[Node]:
        """The nodes of the main graph that these tensors need, in order."""
        found: set[Node] = set()
        pending = list(tensors)
        while pending:
            node = self.producer.get(pending.pop())
            if node and node.top not in found:
                found.add(node.top)
                pending += (name for name in node.top.reads if not (stop_at and stop_at(name)))
        return sorted(found, key=lambda node: node.index)


def declared_shape(declared: TypeProto | None) -> tuple[int | str | None, ...] | None:
    """Each dimension as a number, a name or None. None if even the rank is unknown."""
    if declared is None or not declared.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in declared.tensor_type.shape.dim
    )


def _decode(attribute: AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRING:
        return value.decode(errors="replace")
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode(errors="replace") for item in value]
    if attribute.type == AttributeProto.TENSOR:
        return widen(onnx.numpy_helper.to_array(value))
    return value
