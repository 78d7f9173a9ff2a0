"""A merged decoder is one If, with a branch for the first token and one for the later ones."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onnx import GraphProto, ModelProto, NodeProto, helper

from ..errors import InputError
from ..graph.build import UniqueNames
from ..graph.limits import Limits
from ..graph.load import load_proto, proto_of
from ..graph.model import Graph, Model, Node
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
    branches = {}
    for role, key in _BODIES.items():
        model = _with_computed_outputs(load_proto(_inlined(proto, choice, bodies[key]), path, limits))
        # Beside the If, there may be nodes that only the other branch needs.
        needed = set(model.ancestors(model.graph.outputs))
        nodes = [node for node in model.graph.nodes if node in needed]
        read = {*model.graph.outputs, *(name for node in nodes for name in node.reads)}
        inputs = [name for name in model.graph.inputs if name in read]
        branches[role] = replace(model, graph=Graph(nodes, inputs, model.graph.outputs))
    return branches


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


def _with_computed_outputs(model: Model) -> Model:
    """The later branch gives some constant dummies. A converter keeps an output's name only if a node writes it."""
    nodes, weights, types = list[Node](), dict(model.weights), dict(model.types)
    for name in (name for name in model.graph.outputs if name in model.weights):
        stored = UniqueNames(types).claim(f"{name}/value")
        weights[stored], types[stored] = weights.pop(name), types[name]
        nodes.append(Node(name, "Identity", "", model.opsets[""], [stored], [name], NodeProto()))
    return replace(model, graph=replace(model.graph, nodes=[*nodes, *model.graph.nodes]), weights=weights, types=types)


def merged(branches: Mapping[str, Model], like: Path) -> Model:
    """With the inputs of the file `like`. The branches have the same outputs, and one name for each weight."""
    first, later, stored = branches[FIRST], branches[LATER], proto_of(like).graph
    weights = {tensor.name for tensor in stored.initializer}
    inputs = {value.name: value.type for value in stored.input if value.name not in weights}
    outputs = [value.name for value in stored.output]
    bodies = {key: Graph(branches[role].graph.nodes, [], outputs) for role, key in _BODIES.items()}
    choice = Node("choice", "If", "", first.opsets[""], [BRANCH], outputs, NodeProto(), bodies)
    declared = inputs | {name: x.declared[name] for x in (later, first) for name in (*x.graph.inputs, *outputs)}
    graph = Graph([choice], list(inputs), outputs)
    return replace(first, graph=graph, weights=first.weights | later.weights, declared=declared)
