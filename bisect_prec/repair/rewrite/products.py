"""A product that overflows just before it is scaled down."""

from ...base.phrases import number
from ...graph.model import Node
from .patch import Patch
from .view import View


def scale_first(view: View, node: Node) -> Patch | None:
    """(a b) c = (a c) b, for c a single number."""
    is_product = node.op in ("MatMul", "Einsum", "Mul", "Gemm", "Conv") and len([*filter(None, node.inputs)]) == 2
    scaling = view.only_reader(node, "Mul", "Div") if is_product else None
    if scaling is None:
        return None
    others = [name for name in scaling.inputs if view.source(name) != node.outputs[0]]
    if len(others) != 1 or (scaling.op == "Div" and others[0] != scaling.inputs[1]):
        return None
    scale, value = others[0], view.scalar(others[0])
    if value is None:
        # Attention often divides by the root of a size that it reads from a shape.
        if scaling.op != "Div" or not view.made_by(scale, "Sqrt", "Pow") or view.shape(scale) not in ((), (1,)):
            return None
    elif not 0 < (abs(value) if scaling.op == "Mul" else 1 / abs(value or 1)) < 1:
        return None
    by = "" if value is None else f" by {number(value)}"
    text = f"Moved the {'multiplication' if scaling.op == 'Mul' else 'division'}{by} before the {node.op}."
    patch = Patch(view, [node], text)
    # The scale may only be known after the product's old place, so the two nodes swap places and keep their names.
    patch.replaced[node.name] = []
    write = patch.at(scaling)
    slot = int(view.is_weight(node.inputs[0]))
    inputs = [name for name in node.inputs if name]
    inputs[slot] = write.add(scaling.op, inputs[slot], scale)
    write.stand_in_for(scaling)
    write.copy(node, inputs)
    write.stand_in_for(node)
    return write.finish()
