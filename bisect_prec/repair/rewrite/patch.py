"""A rule's change to a few nodes, and the model that has it."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper

from ...base.numerics.formats import Array, widen
from ...graph.build import number_and_name
from ...graph.model import Graph, Model, Node, Weight
from ...graph.roles import mark_roles
from ...graph.types import infer_types
from ...report.fix import Constant
from .view import View

# A changed weight with more elements is computed for each read, as a stored one is mapped for each.
_KEPT_ELEMENTS = 1 << 14
DEFAULT_EPSILON = 1e-5


class Patch:
    """Nodes that only served a replaced one go away by themselves."""

    def __init__(self, view: View, cures: Iterable[Node], description: str, opset: int = 0) -> None:
        self.view, self.cures, self.description, self.opset = view, frozenset(cures), description, opset
        self.replaced: dict[str, list[Node]] = {}
        self.weights: dict[str, Weight] = {}
        self.entries: set[str] = set()
        """The tensors that it promises headroom for."""
        self._copies: dict[str, str] = {}
        self._changed: list[Constant] = []

    def note_change(self, name: str, before: Any, after: Any) -> None:
        self._changed += _change(name, np.asarray(before), np.asarray(after))

    def constants(self) -> Iterator[Constant]:
        """Those of the model that it gives other values."""
        for copy, name in self._copies.items():
            yield from _change(name, self.view.model.weights[name].read(), self.weights[copy].read())
        yield from self._changed

    def at(self, node: Node) -> "Writer":
        return Writer(self, node)

    def weight(self, wanted: str, weight: Weight) -> str:
        name = self.view.tensor_names.claim(wanted)
        self.weights[name] = weight
        return name

    def changed_weight(self, name: str, change: Callable[[Array], Array]) -> str:
        """A copy, since the weight may have other readers."""
        stored = self.view.model.weights[name]
        dtype = helper.tensor_dtype_to_np_dtype(stored.elem_type)
        # onnxruntime's sessions are only reused for the very same array.
        held: weakref.WeakValueDictionary[None, Array] = weakref.WeakValueDictionary()

        def read() -> Array:
            array = held.get(None)
            return held.setdefault(None, np.array(change(widen(stored.read())), dtype)) if array is None else array

        is_large = math.prod(stored.shape) > _KEPT_ELEMENTS
        copy = self.weight(f"{name}/rewritten", replace(stored, read=read) if is_large else Weight.of(read()))
        self._copies[copy] = name
        return copy

    def change_constants(self, node: Node, slots: Iterable[int], change: Callable[[Array], Array]) -> None:
        """The slots are those of `constants_of`."""
        if node.op == "ConstantOfShape":
            value = numpy_helper.to_array(node.proto.attribute[0].t)
            changed = change(widen(value)).astype(value.dtype)
            self.note_change(node.outputs[0], value, changed)
            self.at(node).keep(value=numpy_helper.from_array(changed))
        else:
            self.at(node).keep({slot: self.changed_weight(node.inputs[slot], change) for slot in slots})


def _change(name: str, before: Array, after: Array) -> list[Constant]:
    """By the largest of the entries that changed, if any did."""
    differs = (before != after) & np.isfinite(before)
    if not differs.any():
        return []
    old, new = widen(before[differs]), widen(after[differs])
    largest = np.argmax(np.abs(old))
    return [Constant(name, float(old[largest]), float(new[largest]), old.size)]


def constants_of(view: View, node: Node) -> dict[int, Array]:
    """By slot, the float constants that a node reads or holds."""
    if node.op == "ConstantOfShape":
        return {0: node.attributes["value"]} if node.attributes and view.is_float(node.outputs[0]) else {}
    stored = {slot: name for slot, name in enumerate(node.inputs) if view.is_weight(name) and view.is_float(name)}
    return {slot: view.model.weights[name].read() for slot, name in stored.items()}


class Writer:
    """The nodes that take the place of one. They compute in the type of its result, and have its metadata."""

    def __init__(self, patch: Patch, node: Node) -> None:
        self._patch, self._node, self._view = patch, node, patch.view
        self._elem_type = self._view.model.types[node.outputs[0]]
        self._nodes = patch.replaced[node.name] = []
        self._casts: dict[str, str] = {}

    def constant(self, value: Any, elem_type: int | None = None) -> str:
        array = np.array(value, helper.tensor_dtype_to_np_dtype(elem_type or self._elem_type))
        return self._patch.weight(f"{self._node.name}/constant", Weight.of(array))

    def add(self, op: str, *inputs: str | float, **attributes: Any) -> str:
        names = [self._typed(x) if isinstance(x, str) else self.constant(x) for x in inputs]
        return self._append(op, names, attributes)

    def reduce(self, op: str, tensor: str, axes: Sequence[int] | None, keepdims: bool = True) -> str:
        if axes and self._view.opset >= (13 if op == "ReduceSum" else 18):
            stored = self._patch.weight(f"{self._node.name}/axes", Weight.of(np.array(axes, np.int64)))
            return self.add(op, tensor, stored, keepdims=int(keepdims))
        return self.add(op, tensor, axes=axes, keepdims=int(keepdims))

    def times(self, tensor: str, factor: float, elem_type: int, result: str | None = None) -> str:
        """In the tensor's own type. A weight takes the factor in."""
        if self._view.is_weight(tensor):
            least, scalar = self._view.format.smallest_subnormal, self._view.scalar(tensor)
            if scalar and abs(scalar * factor) < least <= abs(scalar):  # a guard must not become zero
                return self._patch.changed_weight(tensor, lambda value: np.copysign(least, value))
            return self._patch.changed_weight(tensor, lambda values: values * factor)
        return self._append("Mul", [tensor, self.constant(factor, elem_type)], {}, result)

    def copy(self, other: Node, inputs: Sequence[str]) -> str:
        """Another node's operator on these inputs."""
        return self.add(other.op, *inputs, **other.attributes)

    def keep(self, inputs: Mapping[int, str] | None = None, outputs: Sequence[str] = (), **attributes: Any) -> None:
        """The node itself, with these inputs, outputs and attributes changed."""
        node, proto = self._node, NodeProto()
        proto.CopyFrom(node.proto)
        del proto.attribute[:]
        proto.attribute.extend(attribute for attribute in node.proto.attribute if attribute.name not in attributes)
        proto.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
        for name, value in attributes.items():
            if isinstance(value, float):
                before = node.attributes.get(name, DEFAULT_EPSILON)
                self._patch.note_change(f"{name} of {node.name}", before, value)
        read = [(inputs or {}).get(slot, name) for slot, name in enumerate(node.inputs)]
        self._nodes.append(replace(node, inputs=read, outputs=list(outputs or node.outputs), proto=proto))

    def finish(self) -> Patch:
        """The last node takes over the result of the one that it replaces and, unless that is kept, its name."""
        self._nodes[-1].outputs = self._node.outputs[:1]
        if all(node.name != self._node.name for node in self._nodes):
            self._nodes[-1].name = self._node.name
        return self._patch

    def stand_in_for(self, other: Node) -> None:
        """The last node so far is `other` in a new place, with its name and metadata."""
        self._nodes[-1].name, self._nodes[-1].proto = other.name, other.proto

    def _typed(self, tensor: str) -> str:
        if not self._view.is_float(tensor) or self._view.model.types[tensor] == self._elem_type:
            return tensor
        if tensor not in self._casts:
            self._casts[tensor] = self._append("Cast", [tensor], {"to": self._elem_type})
        return self._casts[tensor]

    def _append(self, op: str, inputs: list[str], attributes: dict[str, Any], result: str | None = None) -> str:
        name = self._view.node_names.claim(f"{self._node.name}/{op}")
        result = result or self._view.tensor_names.claim(f"{name}_output")
        proto = helper.make_node(op, [], [], doc_string=self._node.proto.doc_string, **attributes)
        proto.metadata_props.extend(self._node.proto.metadata_props)
        self._nodes.append(Node(name, op, "", self._view.opset, inputs, [result], proto))
        return result


def patched(model: Model, patches: Sequence[Patch]) -> Model:
    """No two of the patches may replace the same node."""
    replaced = {name: nodes for patch in patches for name, nodes in patch.replaced.items()}
    # What nothing read in the first place is none of a rule's business.
    idle = {node.name for node in model.nodes if not any(_is_read(name, model) for name in node.outputs)}
    opset = model.opsets.get("", 13)

    def rebuilt(graph: Graph) -> Graph:
        needed, nodes = set(graph.outputs), []
        for node in reversed([new for old in graph.nodes for new in replaced.get(old.name, [old])]):
            if node.name in idle or not needed.isdisjoint(node.outputs):
                bodies = {key: rebuilt(body) for key, body in node.bodies.items()}
                own_opset = node.opset if node.domain else opset
                nodes.append(replace(node, bodies=bodies, opset=own_opset, is_size=False, parent=None))
                needed.update(nodes[-1].reads)
        return Graph(nodes[::-1], graph.inputs, graph.outputs)

    weights = model.weights | {name: weight for patch in patches for name, weight in patch.weights.items()}
    result = replace(model, graph=rebuilt(model.graph), weights=weights, path=None)
    number_and_name(result.nodes)
    result.types = infer_types(result)
    result.declared = {name: declared for name, declared in model.declared.items() if name in result.types}
    mark_roles(result)
    return result


def _is_read(tensor: str, model: Model) -> bool:
    return bool(tensor) and (tensor in model.results or bool(model.consumers.get(tensor)))
