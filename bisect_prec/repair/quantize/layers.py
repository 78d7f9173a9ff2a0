"""What a recipe quantises: layers, which hold the weights, and the nodes between them."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from onnx import TensorProto

from ...graph.model import Model, Node
from ...graph.types import FLOAT_TYPES
from .recipe import FLOAT, Recipe

OPERATORS = {
    "static": ("Conv", "ConvTranspose", "Gemm", "MatMul", "Gather"),
    "dynamic": ("Conv", "Gemm", "MatMul", "Attention", "LSTM", "Gather"),
    "blocks": ("MatMul", "Gather"),
}
# Between two quantised layers these work on the codes, which saves a trip through float.
BETWEEN = ("Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool", "Add", "Concat", "Flatten")
# GatherBlockQuantized needs the int4 type.
TABLE_OPSET = 21


@dataclass(frozen=True)
class Layer:
    """The nodes that read one weight. Its bytes are only saved if all of them are quantised."""

    weight: str
    nodes: tuple[Node, ...]
    elements: int
    steps: tuple[int, ...]
    """The bits that it can have, from the fewest up to FLOAT."""

    def bits_in(self, recipe: Recipe) -> int:
        return next(bits for bits in self.steps if bits >= recipe.bits_of(self.weight))


def weight_slot(node: Node) -> int:
    return 0 if node.op == "Gather" else 1


def layers_of(model: Model, recipe: Recipe, fed: Collection[str] = ()) -> list[Layer]:
    """`fed` names the weights that the data overrides."""
    readers = defaultdict(list)
    for node in model.nodes:
        if _can_quantize(node, model, recipe):
            readers[node.inputs[weight_slot(node)]].append(node)
    layers = []
    for name, nodes in readers.items():
        is_table = any(node.op == "Gather" for node in nodes)
        # Beside another reader, the float copy would stay in the file too.
        if name not in fed and not (is_table and len(nodes) < len(model.consumers[name])):
            steps = (*_steps(model, recipe, nodes, is_table), FLOAT)
            if len(steps) > 1:
                layers.append(Layer(name, tuple(nodes), math.prod(model.weights[name].shape), steps))
    return layers


def _can_quantize(node: Node, model: Model, recipe: Recipe) -> bool:
    if node.op not in OPERATORS[recipe.scheme] or node.is_size or len(node.inputs) < 2:
        return False
    weight = model.weights.get(node.inputs[weight_slot(node)])
    if weight is None or weight.elem_type != TensorProto.FLOAT or len(weight.shape) < 2 or 0 in weight.shape:
        return False
    if node.domain != ("com.microsoft" if node.op == "Attention" else ""):
        return False
    if node.op == "Gather":
        return recipe.tables and len(weight.shape) == 2 and not node.attributes.get("axis")
    if node.op == "Gemm" and recipe.scheme == "dynamic":  # it must first become a MatMul
        return (node.attributes.get("alpha", 1), node.attributes.get("beta", 1), node.attributes.get("transA", 0)) == (
            1,
            1,
            0,
        )
    if node.op == "ConvTranspose":
        return not recipe.as_operators
    return recipe.scheme != "blocks" or len(weight.shape) == 2


def _steps(model: Model, recipe: Recipe, nodes: list[Node], is_table: bool) -> list[int]:
    steps = sorted({recipe.bits, 8})
    if recipe.scheme != "blocks" or not is_table:
        return steps
    # A table has 8 bits from the dynamic quantiser, with a zero point.
    in_blocks = recipe.bits == 4 and model.opsets[""] >= TABLE_OPSET
    widths = [4] if in_blocks else []
    if not recipe.symmetric and all(node.op == "Gather" for node in nodes):
        widths.append(8)
    return widths


def quantized_nodes(model: Model, layers: Sequence[Layer], recipe: Recipe) -> dict[Node, int]:
    """Each with its bits. A node that reads anything not on a grid, such as a mask, is left alone."""
    chosen = {node: bits for layer in layers if (bits := layer.bits_in(recipe)) < FLOAT for node in layer.nodes}
    if recipe.scheme != "static":
        return chosen
    on_grids = {node.inputs[0] for node in chosen}
    on_grids |= {node.outputs[0] for node in chosen if node.op != "Gather" and rounds_output(node, recipe)}
    for node in model.graph.nodes:
        reads = node.inputs if node.op in ("Add", "Concat") else node.inputs[:1]
        if node.op in BETWEEN and not node.domain and on_grids.issuperset(reads) and _feeds_layer(node, model, chosen):
            chosen[node] = 8
            on_grids.add(node.outputs[0])
    return chosen


def rounds_output(node: Node, recipe: Recipe) -> bool:
    return recipe.scheme == "static" and not (recipe.float_products and node.op in ("MatMul", "Gemm"))


def _feeds_layer(node: Node, model: Model, chosen: Collection[Node]) -> bool:
    """A grid gains nothing on the way to a float node. An activation's only takes the place of its input's."""
    pending, seen = [node], {node}
    while pending:
        for reader in model.consumers.get(pending.pop().outputs[0], ()):
            if reader in chosen:
                return True
            if reader.op in BETWEEN and reader not in seen:
                seen.add(reader)
                pending.append(reader)
    return node.op in ("Relu", "Clip") and model.producer.get(node.inputs[0]) in chosen


def float_elements(model: Model) -> int:
    return sum(math.prod(w.shape) for w in model.weights.values() if w.elem_type in FLOAT_TYPES)
