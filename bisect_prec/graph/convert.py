"""Writing a precision into a model, so that the file itself rounds as the emulation did."""

from collections import ChainMap
from collections.abc import Mapping, MutableMapping
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from onnx import NodeProto, TensorProto, TypeProto, helper, numpy_helper

from ..base.numerics.casts import as_stored
from ..base.numerics.formats import BFLOAT16, FLOAT32, FLOAT64, TF32, Array, Format, Rounder
from ..base.numerics.grid import Grid
from .build import UniqueNames
from .model import Graph, Model, Node, Weight
from .types import FLOAT_TYPES, TYPE_ATTRIBUTES, TYPE_OF_FORMAT, output_type


class Precision(Protocol):
    """Which format each node reads and writes. It is asked only about slots that hold floats."""

    def reads(self, node: Node, slot: int) -> Rounder: ...

    def writes(self, node: Node, slot: int) -> Rounder: ...


class _Held(NamedTuple):
    """Where an original tensor's value is in the new graph, and what it is known to be rounded to."""

    name: str
    rounder: Rounder | None


class _Scope(NamedTuple):
    nodes: list[Node]
    copies: MutableMapping[tuple[str, Rounder], str]
    """Each tensor is converted to each format once."""


def rounding_opset(rounder: Rounder) -> int:
    """The first opset with the operators that round to it."""
    return 19 if rounder.name.startswith("float8") else 13 if rounder is BFLOAT16 or isinstance(rounder, Grid) else 7


def handles_containers(node: Node) -> bool:
    return "Sequence" in node.op or "Optional" in node.op


def convert(
    model: Model,
    precision: Precision,
    for_deployment: bool,
    narrow_io: Mapping[str, Format] | None = None,
    saturated: Mapping[str, float] | None = None,
) -> Model:
    """For deployment, nodes and weights get the narrow types. Inputs and outputs keep theirs, but for `narrow_io`.

    Otherwise every tensor is float32, weights are unrounded, and each rounding is a pair of nodes there
    and back. onnxruntime's CPU provider shows those, where it would compute a 16-bit graph in float32.

    Where a `saturated` tensor is narrowed, it gets the given value in place of the infinity of that sign.
    """
    return _Converter(model, precision, for_deployment, narrow_io or {}, saturated or {}).converted()


class _Converter:
    def __init__(
        self,
        model: Model,
        precision: Precision,
        for_deployment: bool,
        narrow_io: Mapping[str, Format],
        saturated: Mapping[str, float],
    ) -> None:
        self._narrow_io, self._saturated = narrow_io, saturated
        self._model, self._precision, self._deploying = model, precision, for_deployment
        self._tensor_names, self._node_names = UniqueNames(model.types), UniqueNames(model.by_name)
        self._types, self._weights = dict(model.types), dict(model.weights)
        self._declared: dict[str, TypeProto] = {}
        self._held: dict[str, _Held] = {}
        self._weight_copies: dict[tuple[str, Any], str] = {}
        written = (
            precision.writes(node, slot)
            for node in model.nodes
            for slot, name in enumerate(node.outputs)
            if self._is_float(name)
        )
        self._keeps_double = FLOAT64 in written
        self._containers = {name for name, declared in model.declared.items() if not declared.HasField("tensor_type")}

    def converted(self) -> Model:
        for name in self._model.defaults:
            if name in self._narrow_io:
                self._weights[name] = _stored_as(self._weights[name], self._carrier(self._narrow_io[name]))
                self._types[name] = self._weights[name].elem_type
            self._declare(name, name)
        graph = self._graph(self._model.graph, ChainMap())
        return replace(self._model, graph=graph, weights=self._weights, types=self._types, declared=self._declared)

    def _carrier(self, rounder: Rounder) -> int:
        """The element type of a tensor that holds values of this format."""
        native = TYPE_OF_FORMAT.get(rounder) if isinstance(rounder, Format) else None
        return native if native in FLOAT_TYPES and (self._deploying or rounder is FLOAT64) else TensorProto.FLOAT

    def _boundary_format(self, tensor: str) -> Format:
        """Of the inputs and outputs of graphs."""
        stored = self._narrow_io.get(tensor) or FLOAT_TYPES[self._model.types[tensor]]
        return stored if self._deploying or (stored is FLOAT64 and self._keeps_double) else FLOAT32

    def _is_float(self, tensor: str) -> bool:
        return bool(tensor) and self._model.types[tensor] in FLOAT_TYPES

    def _graph(self, graph: Graph, outer: MutableMapping[tuple[str, Rounder], str]) -> Graph:
        scope = _Scope([], ChainMap({}, outer))
        for name in graph.inputs:
            if self._is_float(name):
                self._types[name] = self._carrier(self._boundary_format(name))
            self._declare(name, name)
        for node in graph.nodes:
            self._node(node, scope)
        return Graph(scope.nodes, graph.inputs, [self._result(name, graph, scope) for name in graph.outputs])

    def _result(self, tensor: str, graph: Graph, scope: _Scope) -> str:
        name = self._held[tensor].name if tensor in self._held else tensor
        if self._is_float(tensor) and tensor not in self._containers:
            wanted = self._carrier(self._boundary_format(tensor))
            keeps_name = graph is self._model.graph and name != tensor
            if self._types[name] != wanted or keeps_name:
                op, attributes = ("Identity", {}) if self._types[name] == wanted else ("Cast", {"to": wanted})
                name = self._add(scope, op, [name], tensor, wanted, exact_name=keeps_name, **attributes)
        self._declare(name, tensor)
        return name

    def _declare(self, name: str, original: str) -> None:
        if original in self._model.declared:
            declared = self._declared[name] = TypeProto()
            declared.CopyFrom(self._model.declared[original])
            inner = declared.sequence_type.elem_type if declared.HasField("sequence_type") else declared
            if inner.HasField("tensor_type"):
                inner.tensor_type.elem_type = self._types[name]

    def _node(self, node: Node, scope: _Scope) -> None:
        if handles_containers(node) or not self._containers.isdisjoint(node.inputs):
            self._containers.update(name for name in node.outputs if node.op not in _UNPACKING)
        casts_floats = node.op in ("Cast", "CastLike") and self._is_float(node.outputs[0])
        if casts_floats and self._is_float(node.inputs[0]) and self._skip_cast(node, scope):
            return
        inputs = [self._read(node, slot, scope) for slot in range(len(node.inputs))]
        proto = NodeProto()
        proto.CopyFrom(node.proto)
        bodies = {key: self._graph(body, scope.copies) for key, body in node.bodies.items()}
        new = Node(node.name, node.op, node.domain, node.opset, inputs, list(node.outputs), proto, bodies)
        if not node.bodies and self._is_float(node.outputs[0]):
            rounder = self._written(node, 0)
            _set_type(new, self._carrier(rounder), self._limit(node.outputs[0], rounder))
        scope.nodes.append(new)
        for slot, name in enumerate(node.outputs):
            if self._is_float(name):
                self._write(node, new, slot, scope)

    def _skip_cast(self, node: Node, scope: _Scope) -> bool:
        """A cast between floats has nothing to do once both sides have the same format."""
        rounder = self._written(node, 0)
        if not self._deploying or self._wanted(node, 0) is not rounder:
            return False
        self._held[node.outputs[0]] = _Held(self._read(node, 0, scope), rounder)
        return True

    def _wanted(self, node: Node, slot: int) -> Rounder:
        return self._fixed_format(node, node.inputs[slot]) or self._precision.reads(node, slot)

    def _written(self, node: Node, slot: int) -> Rounder:
        return self._fixed_format(node, node.outputs[slot]) or self._precision.writes(node, slot)

    def _fixed_format(self, node: Node, tensor: str) -> Format | None:
        """Sizes stay as stored. Control flow and sequences keep one type, as their other ends do."""
        if node.bodies or handles_containers(node):
            return self._boundary_format(tensor)
        return FLOAT_TYPES[self._model.types[tensor]] if node.is_size else None

    def _read(self, node: Node, slot: int, scope: _Scope) -> str:
        tensor = node.inputs[slot]
        if not self._is_float(tensor) or tensor in self._containers:
            return tensor
        name, rounded_to = self._held.get(tensor, _Held(tensor, None))
        if node.op in ("Shape", "Size") and tensor not in self._model.weights:
            return name
        rounder = self._wanted(node, slot)
        if rounder is rounded_to:
            return name
        if (name, rounder) not in scope.copies:
            is_weight = name in self._weights and name not in self._model.defaults
            narrowed = self._weight if is_weight else self._rounded
            scope.copies[name, rounder] = narrowed(name, rounder, scope, self._limit(tensor, rounder))
        return scope.copies[name, rounder]

    def _limit(self, tensor: str, rounder: Rounder) -> float | None:
        limit = self._saturated.get(tensor)
        return limit if limit and isinstance(rounder, Format) and rounder.largest == abs(limit) else None

    def _write(self, node: Node, new: Node, slot: int, scope: _Scope) -> None:
        tensor = node.outputs[slot]
        rounder = self._written(node, slot)
        elem_type = output_type(new, slot, self._types, self._carrier(rounder))
        needs_pair = self._needs_pair(rounder) and tensor not in self._containers
        is_output = tensor in self._model.graph.outputs and tensor not in self._containers
        needs_cast = is_output and elem_type != self._carrier(self._boundary_format(tensor))
        name = (
            self._tensor_names.claim(f"{tensor}/unrounded" if needs_pair else f"{tensor}/narrow")
            if needs_pair or needs_cast
            else tensor
        )
        new.outputs[slot], self._types[name] = name, elem_type
        if needs_pair:
            name = self._pair(name, rounder, scope, None if needs_cast else tensor)
        self._held[tensor] = _Held(name, rounder if self._types[name] == self._carrier(rounder) else None)

    def _needs_pair(self, rounder: Rounder) -> bool:
        return FLOAT_TYPES[self._carrier(rounder)] is not rounder

    def _rounded(self, name: str, rounder: Rounder, scope: _Scope, limit: float | None) -> str:
        carrier = self._carrier(rounder)
        if self._types[name] != carrier:
            name = self._add(scope, "Cast", [name], f"{name}/{FLOAT_TYPES[carrier].name}", carrier, to=carrier)
            if limit and self._model.opsets.get("", 13) >= 8:  # Max and Min broadcast from then on
                bound = self._constant(f"{name}/limit", np.array(limit, helper.tensor_dtype_to_np_dtype(carrier)))
                name = self._add(scope, "Max" if limit < 0 else "Min", [name, bound], f"{name}/finite", carrier)
        return self._pair(name, rounder, scope) if self._needs_pair(rounder) else name

    def _weight(self, name: str, rounder: Rounder, scope: _Scope, limit: float | None) -> str:
        weight = self._weights[name]
        if self._deploying and isinstance(rounder, Grid):
            codes = self._copy_weight(name, rounder, TensorProto.INT8, lambda: rounder.codes(weight.read()))
            return self._add(scope, "DequantizeLinear", [codes, *self._grid_inputs(name, rounder)], f"{name}/float32")
        carrier = self._carrier(rounder)
        if carrier != weight.elem_type:
            name = self._copy_weight(name, carrier, carrier, lambda: _narrowed(weight.read(), carrier, limit))
        return self._pair(name, rounder, scope) if self._needs_pair(rounder) else name

    def _copy_weight(self, name: str, key: Any, elem_type: int, values: Any) -> str:
        if (name, key) not in self._weight_copies:
            # A weight that is only read in one new form keeps its name, so that --reference can match it.
            readers = self._model.consumers.get(name, [])
            alone = name not in self._model.results and len(readers) == 1 and readers[0].inputs.count(name) == 1
            copy = name if alone else self._tensor_names.claim(f"{name}/{TensorProto.DataType.Name(elem_type).lower()}")
            dtype = helper.tensor_dtype_to_np_dtype(elem_type)
            self._weights[copy] = Weight(elem_type, self._weights[name].shape, lambda: as_stored(values(), dtype))
            self._weight_copies[name, key], self._types[copy] = copy, elem_type
        return self._weight_copies[name, key]

    def _pair(self, name: str, rounder: Rounder, scope: _Scope, result: str | None = None) -> str:
        """Round a float32 tensor, and give it back as float32."""
        middle, last = f"{result or name}/{rounder.name}", result or f"{name}/rounded"
        exact = result is not None
        if isinstance(rounder, Grid):
            grid = self._grid_inputs(name, rounder)
            codes = self._add(scope, "QuantizeLinear", [name, *grid], middle, TensorProto.INT8)
            return self._add(scope, "DequantizeLinear", [codes, *grid], last, exact_name=exact)
        if rounder is TF32:
            # ONNX has no such type. Veltkamp's split, c - (c - x) with c = (2^13 + 1) x, drops 13 bits.
            c = self._add(scope, "Mul", [name, self._constant(middle, np.array(2**13 + 1, np.float32))], middle)
            return self._add(scope, "Sub", [c, self._add(scope, "Sub", [c, name], middle)], last, exact_name=exact)
        assert isinstance(rounder, Format)
        narrow = self._add(scope, "Cast", [name], middle, TYPE_OF_FORMAT[rounder], to=TYPE_OF_FORMAT[rounder])
        return self._add(scope, "Cast", [narrow], last, exact_name=exact, to=TensorProto.FLOAT)

    def _grid_inputs(self, name: str, grid: Grid) -> list[str]:
        return [
            self._constant(f"{name}/scale", np.array(grid.step, np.float32)),
            self._constant(f"{name}/zero_point", np.array(grid.zero_point, np.int8)),
        ]

    def _constant(self, wanted: str, value: Array) -> str:
        name = self._tensor_names.claim(wanted)
        self._weights[name] = Weight.of(value)
        self._types[name] = self._weights[name].elem_type
        return name

    def _add(
        self,
        scope: _Scope,
        op: str,
        inputs: list[str],
        wanted: str,
        elem_type: int = TensorProto.FLOAT,
        exact_name: bool = False,
        **attributes: Any,
    ) -> str:
        name = wanted if exact_name else self._tensor_names.claim(wanted)
        proto = helper.make_node(op, [], [], **attributes)
        node_name = self._node_names.claim(f"{name}/{op}")
        scope.nodes.append(Node(node_name, op, "", self._model.opsets.get("", 13), inputs, [name], proto))
        self._types[name] = elem_type
        return name


def _narrowed(values: Array, elem_type: int, limit: float | None) -> Array:
    rounded = FLOAT_TYPES[elem_type].round(values)
    return rounded if limit is None else np.where(np.isinf(rounded) & np.isfinite(values), limit, rounded)


def _stored_as(weight: Weight, elem_type: int) -> Weight:
    dtype = helper.tensor_dtype_to_np_dtype(elem_type)
    return Weight(elem_type, weight.shape, lambda: as_stored(FLOAT_TYPES[elem_type].round(weight.read()), dtype))


_UNPACKING = ("SequenceAt", "ConcatFromSequence", "SequenceLength", "OptionalHasElement", "OptionalGetElement", "Loop")
# Operators that need the attribute even if the original node left it out.
_TYPE_ATTRIBUTE = {
    "Cast": "to",
    **dict.fromkeys(("RandomNormal", "RandomUniform", "SequenceEmpty"), "dtype"),
    **dict.fromkeys(("HannWindow", "HammingWindow", "BlackmanWindow", "MelWeightMatrix"), "output_datatype"),
}


def _set_type(node: Node, elem_type: int, limit: float | None) -> None:
    """Change the attribute that gives a node's float output its type, if it has one."""
    present = {attribute.name: attribute for attribute in node.proto.attribute}
    if node.op == "CastLike":
        node.op, node.inputs = "Cast", node.inputs[:1]
    if node.op == "ConstantOfShape":
        value = numpy_helper.to_array(present["value"].t) if present else np.zeros(1)
        narrow = _narrowed(value, elem_type, limit).astype(helper.tensor_dtype_to_np_dtype(elem_type))
        changes: dict[str, Any] = {"value": numpy_helper.from_array(narrow)}
    else:
        changes = {
            name: elem_type for name in TYPE_ATTRIBUTES if name in present or name == _TYPE_ATTRIBUTE.get(node.op)
        }
    kept = [attribute for name, attribute in present.items() if name not in changes]
    node.proto = NodeProto(attribute=kept, doc_string=node.proto.doc_string, metadata_props=node.proto.metadata_props)
    node.proto.attribute.extend(helper.make_attribute(name, value) for name, value in changes.items())
