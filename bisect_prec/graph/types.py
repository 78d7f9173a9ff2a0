"""The element type of every tensor.

onnx's shape inference stops at the first operator of another domain and needs the whole model
serialised. Element types alone follow from the schemas' type variables.
"""

from onnx import TensorProto, TypeProto

from ..base.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FORMATS, Format
from .model import Graph, Model, Node
from .schemas import signature_of

FLOAT_TYPES: dict[int, Format] = {
    TensorProto.DOUBLE: FLOAT64,
    TensorProto.FLOAT: FLOAT32,
    TensorProto.FLOAT16: FLOAT16,
    TensorProto.BFLOAT16: BFLOAT16,
}
FORMAT_OF_TYPE = FLOAT_TYPES | {
    getattr(TensorProto, name.upper()): fmt for name, fmt in FORMATS.items() if name.startswith("float8")
}
TYPE_OF_FORMAT = {fmt: elem_type for elem_type, fmt in FORMAT_OF_TYPE.items()}

# Attributes that give the type of a node's first output.
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def element_type(declared: TypeProto | None) -> int:
    kind = declared.WhichOneof("value") if declared else None
    if declared is None or kind is None or kind == "opaque_type":
        return TensorProto.UNDEFINED
    if kind == "map_type":
        return element_type(declared.map_type.value_type)
    inner = getattr(declared, kind).elem_type
    return inner if isinstance(inner, int) else element_type(inner)


def infer_types(model: Model) -> dict[str, int]:
    types = {name: weight.elem_type for name, weight in model.weights.items()}

    def visit(graph: Graph, passed: list[str]) -> None:
        for position, name in enumerate(graph.inputs):
            source = passed[position] if position < len(passed) else ""
            types[name] = element_type(model.declared.get(name)) or types.get(source, 0)
        for node in graph.nodes:
            for body in node.bodies.values():
                visit(body, node.inputs)
            for position, name in enumerate(node.outputs):
                types[name] = output_type(node, position, types, element_type(model.declared.get(name)))
            types.pop("", None)

    visit(model.graph, [])
    return types


def output_type(node: Node, position: int, types: dict[str, int], declared: int) -> int:
    if node.bodies:
        return types[next(iter(node.bodies.values())).outputs[position + (node.op == "Loop")]]
    given = [types.get(name, 0) for name in node.inputs]
    floats = [elem_type for elem_type in given if elem_type in FLOAT_TYPES]
    signature = signature_of(node)
    if signature is None:
        return declared or (*floats, TensorProto.FLOAT)[0]
    if node.op == "QGemm" and len(given) > 8 and given[8]:
        return given[8]  # its schema does not tie the result to its zero point
    slot = signature.output(position)
    for index, elem_type in enumerate(given):
        if elem_type and signature.input(index).variable == slot.variable:
            return elem_type
    if len(slot.types) == 1:
        return next(iter(slot.types))
    for attribute in node.proto.attribute:
        if attribute.name in TYPE_ATTRIBUTES and attribute.i:
            return attribute.i
        if attribute.name in ("value", "values_tensor") and attribute.t.data_type:
            return attribute.t.data_type
        if attribute.name.startswith(("classlabels_", "values_", "cast_to")):
            kind = (attribute.name + attribute.s.decode()).lower()
            text, real = "string" in kind, "float" in kind
            return TensorProto.STRING if text else TensorProto.FLOAT if real else TensorProto.INT64
    if node.op in ("ConstantOfShape", "SequenceEmpty") or node.op.endswith("Window"):
        return TensorProto.FLOAT
    candidates = (declared, *floats, *given, TensorProto.FLOAT, TensorProto.UINT8, *sorted(slot.types))
    return next((elem_type for elem_type in candidates if elem_type in slot.types), 0)
