"""Which nodes of a model have a form in a narrow float format."""

from ..base.numerics.formats import Format
from .convert import handles_containers
from .model import SEGMENT, Model, Node
from .roles import is_size_input
from .schemas import signature_of
from .types import FLOAT_TYPES, TYPE_OF_FORMAT


def float_nodes(model: Model) -> list[Node]:
    """Those whose floats can have one format or another."""
    return [n for n in model.nodes if not n.bodies and has_floats(n, model) and n.op not in ("Shape", "Size")]


def formless_nodes(model: Model, fmt: Format) -> list[Node]:
    """Those that stay wide in any conversion: they compute sizes, or their operator lacks the format."""
    if fmt.fraction_bits >= 23:
        return []
    return [node for node in float_nodes(model) if node.is_size or handles_containers(node) or lacks(node, model, fmt)]


def has_floats(node: Node, model: Model) -> bool:
    return any(model.types[name] in FLOAT_TYPES for name in (*node.inputs, *node.outputs) if name)


def lacks(node: Node, model: Model, fmt: Format, opset: int | None = None) -> bool:
    """Whether the operator's schema has no such type for a float input, or for its first output."""
    signature = signature_of(node, opset)
    floats = [slot for slot, name in enumerate(node.inputs) if name and model.types[name] in FLOAT_TYPES]
    if node.bodies or signature is None:
        return not node.bodies and node.domain != SEGMENT
    slots = [signature.input(slot) for slot in floats if not is_size_input(node, slot)]
    slots += [signature.output(0)] if node.outputs[0] and model.types[node.outputs[0]] in FLOAT_TYPES else []
    return any(TYPE_OF_FORMAT[fmt] not in slot.types for slot in slots)
