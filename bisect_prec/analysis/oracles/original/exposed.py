"""A QOperator model with its real values in sight, so that they can be matched with the original's.

Between two operators on codes go a DequantizeLinear and a QuantizeLinear on the same grid, which change no code.
"""

from dataclasses import replace

from onnx import NodeProto, TensorProto

from ....backends.emulated.codes import grid_inputs
from ....graph.build import UniqueNames
from ....graph.cut import with_nodes
from ....graph.model import Model, Node
from ....graph.roles import writes_codes


def with_real_values(model: Model) -> Model:
    types, nodes, renamed = dict(model.types), list[Node](), dict[str, str]()
    tensors, names = UniqueNames(model.types), UniqueNames(model.by_name)

    def add(op: str, inputs: list[str], wanted: str, elem_type: int) -> str:
        output = tensors.claim(wanted)
        node = Node(names.claim(f"{output}_{op}"), op, "", model.opsets.get("", 13), inputs, [output], NodeProto())
        nodes.append(replace(node, rounds_in_reference=op != "QuantizeLinear"))
        types[output] = elem_type
        return output

    for node in model.graph.nodes:
        is_plain = node.op != "DequantizeLinear" and not node.bodies
        nodes.append(replace(node, inputs=[renamed.get(name, name) for name in node.inputs]) if is_plain else node)
        if grid := _hidden_grid(node, model):
            # onnxruntime's quantiser names the codes after the tensor.
            codes = node.outputs[0]
            real = add("DequantizeLinear", [codes, *grid], codes.removesuffix("_quantized"), TensorProto.FLOAT)
            renamed[codes] = add("QuantizeLinear", [real, *grid], f"{codes}/again", types[codes])
    return with_nodes(replace(model, types=types), nodes, model.graph.outputs) if renamed else model


def _hidden_grid(node: Node, model: Model) -> list[str] | None:
    """The scale and the zero point of an operator's codes, unless they are dequantised anyway."""
    if not writes_codes(node) or "QuantizeLinear" in node.op or node.rounds_in_reference:
        return None
    grid, readers = grid_inputs(node), model.consumers.get(node.outputs[0], ())
    is_scalar = len(grid) == 2 and all(
        name in model.weights and model.weights[name].shape in ((), (1,)) for name in grid
    )
    return grid if is_scalar and any(reader.op != "DequantizeLinear" for reader in readers) else None
