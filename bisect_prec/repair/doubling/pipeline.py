"""A model whose preprocessing is spelled out in operators that have float64, with constants that can be refined."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, helper

from ...base.numerics.formats import FLOAT64, Array
from ...graph.build import UniqueNames
from ...graph.convert import convert
from ...graph.cut import at_opset
from ...graph.forms import float_nodes, lacks
from ...graph.model import Graph, Model, Node, Weight
from ...graph.runtime.precision import AsStored, Mixed, Uniform
from ...graph.types import FLOAT_TYPES
from ...reference.registry import ML, has_trait

Constants = Mapping[str, Array]

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
# Equal takes floats from this opset on.
_LOWEST_OPSET, _RAISED_OPSET = 11, 13


class Step(NamedTuple):
    """The one or two constants that meet each column of a tensor, such as a mean and a scale."""

    tensor: str
    """As the original model names it."""
    constants: tuple[str, ...]


class Pipeline:
    def __init__(self, model: Model) -> None:
        self.original, self.steps, self.stored = model, list[Step](), dict[str, Array]()
        if all(node.domain for node in model.nodes):
            model = replace(model, opsets=model.opsets | {"": _RAISED_OPSET})
        elif model.opsets[""] < _LOWEST_OPSET:
            model = at_opset(model, _RAISED_OPSET)
        self._source, self._types, self._weights = model, dict(model.types), dict(model.weights)
        self._tensor_names, self._node_names = UniqueNames(model.types), UniqueNames(model.by_name)
        self._results: list[str] = []
        self._halves: dict[str, int] = {}
        """For the result of a step that has room for a second constant, that step's place."""
        front = _before_the_estimator(model)
        nodes = [new for node in model.graph.nodes for new in (self._spelled(node) if node in front else [node])]
        nodes = [replace(node, index=index) for index, node in enumerate(nodes)]
        graph = Graph(nodes, model.graph.inputs, model.graph.outputs)
        self.model = replace(model, graph=graph, weights=self._weights, types=self._types)

    @property
    def float_inputs(self) -> list[str]:
        return [name for name in self.model.graph.inputs if self.model.types[name] == TensorProto.FLOAT]

    def extents(self) -> list[frozenset[str]]:
        """Sets of nodes to run in float64: up to the last step, then all that can, then the trees as well."""
        model = self.model
        able = {node for node in float_nodes(model) if not lacks(node, model, FLOAT64)}
        trees = {node for node in model.nodes if _is_trees(node)}
        sets = able.intersection(model.ancestors(self._results)), able, able | trees
        return list(dict.fromkeys(frozenset(node.name for node in nodes) for nodes in sets if nodes))

    def doubled(self, nodes: Collection[str], inputs: Collection[str], constants: Constants) -> Model:
        """The nodes after these get their values rounded to float32."""
        weights = self.model.weights | {name: Weight.of(values) for name, values in constants.items()}
        model = replace(self.model, weights=weights)
        return convert(model, Mixed(AsStored(model), Uniform(FLOAT64), nodes), True, dict.fromkeys(inputs, FLOAT64))

    def _spelled(self, node: Node) -> Iterator[Node]:
        is_float = all(self._types[name] in FLOAT_TYPES for name in node.outputs)
        if is_float and (node.domain, node.op) == (ML, "Scaler"):
            yield from self._scaler(node)
        elif is_float and (node.domain, node.op) == (ML, "Imputer"):
            yield from self._imputer(node)
        elif is_float and not node.domain and node.op in _ARITHMETIC:
            yield self._arithmetic(node)
        else:
            yield node

    def _scaler(self, node: Node) -> Iterator[Node]:
        (x,), (y,) = node.inputs, node.outputs
        offset = self._constant(f"{node.name}/offset", node.attributes.get("offset", [0]))
        scale = self._constant(f"{node.name}/scale", node.attributes.get("scale", [1]))
        self._add_step(Step(x, (offset, scale)), y)
        if self._types[x] not in FLOAT_TYPES:
            yield (cast := self._node(node, "Cast", [x], to=TensorProto.FLOAT))
            x = cast.outputs[0]
        yield (centred := self._node(node, "Sub", [x, offset]))
        yield replace(self._node(node, "Mul", [centred.outputs[0], scale]), name=node.name, outputs=[y])

    def _imputer(self, node: Node) -> Iterator[Node]:
        (x,), (y,) = node.inputs, node.outputs
        values = self._constant(f"{node.name}/values", node.attributes["imputed_value_floats"])
        self._add_step(Step(x, (values,)), y)
        if np.isnan(replaced := node.attributes.get("replaced_value_float", 0.0)):
            missing = self._node(node, "IsNaN", [x], TensorProto.BOOL)
        else:
            marker = self._weight(f"{node.name}/missing", np.array(replaced))
            missing = self._node(node, "Equal", [x, marker], TensorProto.BOOL)
        yield missing
        yield replace(self._node(node, "Where", [missing.outputs[0], values, x]), name=node.name, outputs=[y])

    def _arithmetic(self, node: Node) -> Node:
        """With a float32 constant for each column, it is a step or the second half of one."""
        x, name = node.inputs
        weight = self._source.weights.get(name)
        is_row = weight and weight.elem_type == TensorProto.FLOAT and all(size == 1 for size in weight.shape[:-1])
        if not (weight and is_row) or x in self._source.weights or name in self._source.defaults:
            return node
        constant = self._constant(f"{node.name}/{name}", weight.read())
        before = self._halves.get(x)
        if before is not None and len(self.steps[before].constants) == 1:
            self.steps[before] = Step(self.steps[before].tensor, (*self.steps[before].constants, constant))
            self._results.append(node.outputs[0])
        else:
            self._halves[node.outputs[0]] = len(self.steps)
            self._add_step(Step(x, (constant,)), node.outputs[0])
        return replace(node, inputs=[x, constant])

    def _add_step(self, step: Step, result: str) -> None:
        self._results.append(result)
        self.steps.append(step)

    def _constant(self, wanted: str, values: Any) -> str:
        name = self._weight(wanted, np.array(values, np.float64))
        self.stored[name] = self._weights[name].read()
        return name

    def _weight(self, wanted: str, values: Array) -> str:
        name = self._tensor_names.claim(wanted)
        self._weights[name], self._types[name] = Weight.of(values), TensorProto.DOUBLE
        return name

    def _node(self, whole: Node, op: str, inputs: list[str], elem_type: int = TensorProto.FLOAT, **more: Any) -> Node:
        """A part of the node `whole`."""
        name, output = (names.claim(f"{whole.name}/{op}") for names in (self._node_names, self._tensor_names))
        self._types[output] = elem_type
        return Node(name, op, "", self._source.opsets[""], inputs, [output], helper.make_node(op, [], [], **more))


def _is_trees(node: Node) -> bool:
    return node.op.startswith("TreeEnsemble")


def _before_the_estimator(model: Model) -> set[Node]:
    """The nodes that no trees, matrix products or reductions lead to."""
    front, later = set[Node](), set[str]()
    for node in model.graph.nodes:
        mixes = _is_trees(node) or (has_trait(node, "sums") and node.op not in ("Scaler", *_ARITHMETIC))
        if mixes or node.bodies or not later.isdisjoint(node.inputs):
            later.update(node.outputs)
        elif not node.is_size:
            front.add(node)
    return front
