"""PyTorch's kernels take float32 beside a 16-bit format, and its exporter passes that on. ONNX needs one type."""

from dataclasses import replace

from onnx import TensorProto, helper

from ...graph.build import UniqueNames
from ...graph.export import export
from ...graph.load import load_exported
from ...graph.model import Graph, Model, Node
from ...graph.schemas import signature_of
from ...graph.types import element_type, output_type

_NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def promoted(model: Model) -> Model:
    """Such a node computes in float32, and its result is rounded to the type that PyTorch declared for it."""
    types, nodes = dict(model.types), list[Node]()
    names = UniqueNames([*types, *model.by_name])

    def cast(like: Node, source: str, result: str, to: int) -> str:
        proto = helper.make_node("Cast", [], [], to=to)
        proto.metadata_props.extend(like.proto.metadata_props)
        nodes.append(Node(names.claim(f"{like.name}_cast"), "Cast", "", model.opsets[""], [source], [result], proto))
        types[result] = to
        return result

    for node in model.graph.nodes:
        mixed, new = _mixed_slots(node, types), replace(node, inputs=list(node.inputs), outputs=list(node.outputs))
        for slot in mixed:
            source = node.inputs[slot]
            new.inputs[slot] = cast(node, source, names.claim(f"{source}_float32"), TensorProto.FLOAT)
        nodes.append(new)
        for slot, name in enumerate(node.outputs):
            declared = element_type(model.declared.get(name))
            types[name] = output_type(new, slot, types, declared)
            if mixed and declared in _NARROW and types[name] == TensorProto.FLOAT:
                new.outputs[slot] = names.claim(f"{name}_float32")
                cast(node, new.outputs[slot], name, declared)
    graph = Graph(nodes, model.graph.inputs, model.graph.outputs)
    return load_exported(export(replace(model, graph=graph)), model.limits)


def _mixed_slots(node: Node, types: dict[str, int]) -> list[int]:
    """The 16-bit inputs that must have the type of a float32 one."""
    signature = signature_of(node)
    if signature is None or node.bodies:
        return []
    given = [(signature.input(slot).variable, types[name] if name else 0) for slot, name in enumerate(node.inputs)]
    return [
        slot
        for slot, (variable, elem_type) in enumerate(given)
        if elem_type in _NARROW and (variable, TensorProto.FLOAT) in given
    ]
