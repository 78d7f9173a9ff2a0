"""A merged decoder is one If, with a branch for the first token and one for the later ones."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TypeProto, helper

from ..errors import InputError
from ..graph.build import UniqueNames
from ..graph.limits import Limits
from ..graph.load import load_proto, proto_of
from ..graph.model import Graph, Model, Node, Weight, declared_shape
from .layout import FIRST, LATER

BRANCH = "use_cache_branch"
_BODIES = {FIRST: "else_branch", LATER: "then_branch"}


def branches_of(path: Path, limits: Limits) -> dict[str, Model]:
    """Each as a model of its own, which takes only the inputs that it reads."""
    proto = proto_of(path)
    choice = next((node for node in proto.graph.node if node.op_type == "If" and node.input[:] == [BRANCH]), None)
    bodies = {attribute.name: attribute.g for attribute in choice.attribute} if choice else {}
    if choice is None or any(
        len(bodies.get(key, GraphProto()).output) != len(choice.output) for key in _BODIES.values()
    ):
        raise InputError(f"{path} has no If on {BRANCH}, as a merged decoder has. Export it again with Optimum.")
    return {
        role: _pruned(load_proto(_inlined(proto, choice, bodies[key]), path, limits)) for role, key in _BODIES.items()
    }


def _pruned(branch: Model) -> Model:
    """Without what only the other branch needs, and without the constants that stand in for the other's outputs."""
    varying = set(branch.graph.inputs)
    for node in branch.graph.nodes:
        if not varying.isdisjoint(node.reads):
            varying.update(node.outputs)
    outputs = [name for name in branch.graph.outputs if name in varying]
    nodes = branch.ancestors(outputs)
    read = {*outputs, *(name for node in nodes for name in node.reads)}
    return replace(branch, graph=Graph(nodes, [name for name in branch.graph.inputs if name in read], outputs))


def _inlined(merged: ModelProto, choice: NodeProto, body: GraphProto) -> ModelProto:
    proto = ModelProto()
    proto.CopyFrom(merged)
    del proto.graph.node[list(merged.graph.node).index(choice)]
    proto.graph.node.extend(body.node)
    proto.graph.initializer.extend(body.initializer)
    for inner, outer in zip(body.output, choice.output, strict=True):
        if inner.name != outer:
            proto.graph.node.append(helper.make_node("Identity", [inner.name], [outer], outer))
    return proto


def merged(branches: Mapping[str, Model], like: Path) -> Model:
    """With the inputs and outputs of the file `like`. The branches have one name for each weight."""
    first, later, stored = branches[FIRST], branches[LATER], proto_of(like).graph
    initialized = {tensor.name for tensor in stored.initializer}
    inputs = [value.name for value in stored.input if value.name not in initialized]
    outputs = [value.name for value in stored.output]
    declared = {value.name: value.type for value in (*stored.input, *stored.output)} | later.declared | first.declared
    weights, bodies = first.weights | later.weights, {}
    names = UniqueNames([*declared, *weights, *first.producer, *later.producer])
    for role, key in _BODIES.items():
        graph, results = branches[role].graph, list(outputs)
        for place, name in ((place, name) for place, name in enumerate(outputs) if name not in graph.outputs):
            results[place] = dummy = names.claim(f"{name}/dummy")
            weights[dummy] = _empty(declared[name])
            declared[dummy] = helper.make_tensor_type_proto(weights[dummy].elem_type, weights[dummy].shape)
        bodies[key] = Graph(graph.nodes, [], results)
    choice = Node("choice", "If", "", first.opsets[""], [BRANCH], outputs, NodeProto(), bodies)
    return replace(first, graph=Graph([choice], inputs, outputs), weights=weights, declared=declared)


def _empty(declared: TypeProto) -> Weight:
    """With no rows, which is how libraries know a dummy."""
    sizes = [dim if isinstance(dim, int) else 1 for dim in declared_shape(declared) or ()]
    return Weight.of(np.zeros([0, *sizes[1:]], helper.tensor_dtype_to_np_dtype(declared.tensor_type.elem_type)))
