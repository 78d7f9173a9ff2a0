"""A selection of a model's nodes as a model of its own."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import onnx

from ..base.phrases import listed
from ..errors import InputError
from .build import number_and_name
from .export import export, type_of
from .load import load_exported
from .model import Graph, Model, Node, Values
from .types import FLOAT_TYPES


def find_node(model: Model, name: str) -> Node:
    if name in model.by_name:
        return model.by_name[name]
    import difflib

    close = difflib.get_close_matches(name, list(model.by_name), n=3)
    hint = f"The closest names are {listed(close)}." if close else "--all lists the nodes."
    raise InputError(f"The model has no node {name}. {hint}")


def subgraph(model: Model, nodes: Iterable[Node], outputs: Sequence[str] | None = None) -> Graph:
    """By default its outputs are the model's own, and those of the nodes that nothing in it reads."""
    chosen = sorted({node.top for node in _with_dequantizers(model, nodes)}, key=lambda node: node.index)
    made = {name for node in chosen for name in node.outputs}
    read = dict.fromkeys(name for node in chosen for name in node.reads)
    if outputs is None:
        ends = {name for node in chosen if read.keys().isdisjoint(node.outputs) for name in node.outputs}
        ends.update(model.graph.outputs)
        outputs = [name for node in chosen for name in node.outputs if name and name in ends]
    return Graph(chosen, [name for name in read if name not in made and name not in model.weights], list(outputs))


def _with_dequantizers(model: Model, nodes: Iterable[Node]) -> set[Node]:
    """No cut falls between a quantiser and the nodes that turn its codes back into real values."""
    chosen = set(nodes)
    pending = [node.outputs[0] for node in chosen if not node.rounds_in_reference]
    while pending:
        for reader in set(model.consumers.get(pending.pop(), ())) - chosen:
            if reader.op not in ("Shape", "Size"):
                chosen.add(reader)
                pending += (name for name in reader.outputs if name and model.types[name] not in FLOAT_TYPES)
    return chosen


def span(model: Model, first: Node | None, last: Node | None) -> Graph:
    """The nodes from one to another in order. Its outputs are all that the rest of the model needs."""
    nodes = model.graph.nodes
    start, stop = model.position[first] if first else 0, model.position[last] + 1 if last else len(nodes)
    if start >= stop:
        raise InputError("There is no node from --from to --to. Swap them, as the nodes run in the other order.")
    needed = {*(name for node in nodes[stop:] for name in node.reads), *model.graph.outputs, *nodes[stop - 1].outputs}
    graph = subgraph(model, nodes[start:stop])
    made = [name for node in graph.nodes for name in node.outputs if name]
    is_codes = {node.outputs[0] for node in graph.nodes if not node.rounds_in_reference}
    outputs = [name for name in made if name in graph.outputs or (name in needed and name not in is_codes)]
    return replace(graph, outputs=outputs)


def with_nodes(model: Model, nodes: Iterable[Node], outputs: list[str]) -> Model:
    """Copies of these nodes, numbered anew, as the main graph."""

    def copied(node: Node) -> Node:
        bodies = {key: replace(body, nodes=list(map(copied, body.nodes))) for key, body in node.bodies.items()}
        return replace(node, bodies=bodies)

    graph = Graph(list(map(copied, nodes)), model.graph.inputs, outputs)
    number_and_name([inner for node in graph.nodes for inner in node.walk()])
    return replace(model, graph=graph)


def with_interface(model: Model, values: Values) -> Model:
    """Declare the inputs and outputs with the shapes of these values."""
    declared = dict(model.declared)
    for name in (*model.graph.inputs, *model.graph.outputs):
        is_container = name in declared and not declared[name].HasField("tensor_type")
        if not is_container:
            declared[name] = type_of(values[name], model.types[name])
    return replace(model, declared=declared, path=None, overridable=())


def at_opset(model: Model, opset: int) -> Model:
    """The model converted to a newer opset by onnx's own converter, which keeps the node names."""
    exported = export(model)
    try:
        exported.proto = onnx.version_converter.convert_version(exported.proto, opset)
    except Exception as error:
        raise InputError(
            f"The model cannot be raised from opset {model.opsets.get('')} to {opset}, which this format needs: "
            f"{' '.join(str(error).split())[-200:]} Export it with that opset."
        ) from error
    return load_exported(exported, model.limits)
