"""Nodes whose place in the graph changes how they run: size arithmetic, and quantisers in a pair."""

from onnx import TensorProto

from .model import Model, Node
from .types import FLOAT_TYPES

# The inputs that are sizes although they may be floats.
_SIZE_INPUTS = {"Resize": (1, 2), "Upsample": (1,), "OneHot": (1,)}

_RANDOM = frozenset("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial".split())
PACKED_WEIGHTS = frozenset({"MatMulNBits", "GatherBlockQuantized"})
INTEGER_PRODUCTS = frozenset({"MatMulInteger", "ConvInteger"})
_READS_CODES = INTEGER_PRODUCTS | {"DequantizeLinear", "MatMulIntegerToFloat", "QAttention"}
# Operators that work on codes as they would on the real values.
_PASSES_CODES = frozenset(
    "Identity Reshape Transpose Squeeze Unsqueeze Flatten Expand Slice Split Tile Gather GatherElements "
    "GatherND DepthToSpace SpaceToDepth MaxPool ReduceMax ReduceMin Concat Pad Resize Relu Clip".split()
)


def is_random(node: Node) -> bool:
    return node.op in _RANDOM or (node.op == "Dropout" and len(node.inputs) > 2 and bool(node.inputs[2]))


def holds_random(node: Node) -> bool:
    """Itself, or in a body."""
    return any(map(is_random, node.walk()))


def is_size_input(node: Node, slot: int) -> bool:
    return slot in _SIZE_INPUTS.get(node.op, ())


def writes_codes(node: Node) -> bool:
    return node.op in ("QuantizeLinear", "DynamicQuantizeLinear", "QGemm") or node.op.startswith("QLinear")


def reads_codes(node: Node) -> bool:
    return node.op in _READS_CODES or node.op == "QGemm" or node.op.startswith("QLinear")


def keeps_steps(node: Node) -> bool:
    """Whether it does to codes what it does to their distances from the zero point."""
    return node.op in _PASSES_CODES and node.op not in ("Concat", "Pad", "Relu", "Clip", "Resize")


def quantizes_inside(node: Node) -> bool:
    """Whether its kernel puts its first input on a grid of its own."""
    return node.op == "DynamicQuantizeMatMul" or (
        node.op == "MatMulNBits" and node.attributes.get("accuracy_level") == 4
    )


def is_quantized(node: Node) -> bool:
    return writes_codes(node) or reads_codes(node) or node.op == "DynamicQuantizeMatMul"


def place_of(node: Node, model: Model) -> int:
    """A DequantizeLinear goes with the node that wrote its codes, so that no cut parts them."""
    source = model.producer.get(node.inputs[0]) if node.op == "DequantizeLinear" and node.inputs else None
    return source.index if source and writes_codes(source) else node.index


def mark_roles(model: Model) -> None:
    _mark_sizes(model)
    for node in model.nodes:
        if writes_codes(node):
            node.rounds_in_reference = not _only_dequantized(node.outputs[0], model)


def _mark_sizes(model: Model) -> None:
    """Mark the float nodes between shapes or constants and a size or an index."""
    static = set(model.weights)
    static_nodes = []
    for node in model.nodes:
        from_constants = all(name in static for name in node.reads) and not is_random(node)
        if node.op in ("Shape", "Size"):
            static.update(node.outputs)
        elif from_constants and not node.bodies and not is_quantized(node):
            static.update(node.outputs)
            static_nodes.append(node)
    sizes = {name for node in model.nodes for slot, name in enumerate(node.inputs) if is_size_input(node, slot)}
    for node in reversed(static_nodes):
        # A comparison gives a mask, which is a size only if something makes a size of it.
        ends_here = any(model.types[name] not in (*FLOAT_TYPES, TensorProto.BOOL) for name in node.outputs if name)
        if ends_here or sizes.intersection(filter(None, node.outputs)):
            node.is_size = True
            sizes.update(node.inputs)


def _only_dequantized(codes: str, model: Model) -> bool:
    pending, seen = [codes], {codes}
    while pending:
        name = pending.pop()
        if name in model.results:
            return False
        for reader in model.consumers.get(name, ()):
            if reader.op in _PASSES_CODES and (reader.op == "Concat" or reader.inputs[0] == name):
                pending += set(reader.outputs[: None if reader.op == "Split" else 1]) - seen
                seen.update(pending)
            elif not (reads_codes(reader) or reader.op in ("Shape", "Size")):
                return False
    return True
