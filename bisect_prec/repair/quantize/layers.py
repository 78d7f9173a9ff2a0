"""What a recipe quantises: layers, which hold the weights, and the nodes between them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from ...base.numerics.formats import Array
from ...graph.model import Model, Node
from ...graph.types import FLOAT_TYPES
from .grids import FLOAT, Grid
from .recipe import Recipe

OPERATORS = {
    "static": ("Conv", "ConvTranspose", "Gemm", "MatMul", "Gather"),
    "dynamic": ("Conv", "Gemm", "MatMul", "Attention", "LSTM", "Gather"),
    "blocks": ("MatMul", "Gather"),
}
# Between two quantised layers these work on the codes, which saves a trip through float.
BETWEEN = ("Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool", "Add", "Concat", "Flatten")
_BLOCK_SIZES = (16, 32, 64, 128)


@dataclass(frozen=True, eq=False)
class Layer:
    """The nodes that read one weight. Its bytes are only saved if all of them are quantised."""

    weight: str
    nodes: tuple[Node, ...]
    shape: tuple[int, int]
    """As a matrix. In blocks that is [inputs, outputs], and a table's rows are its outputs."""
    grids: tuple[Grid, ...]
    """Those that it can have. The first is the plain one."""
    is_tied: bool = False
    """Its nodes are a product, and a table that holds the same values."""

    @property
    def elements(self) -> int:
        """In the float model, where a tied table is a copy."""
        return math.prod(self.shape) * (2 if self.is_tied else 1)

    def bytes_on(self, grid: Grid) -> int:
        return grid.bytes_for(*self.shape)

    def grid_in(self, recipe: Recipe) -> Grid:
        return recipe.own_grids.get(self.weight, self.grids[0])

    def matrix(self, model: Model) -> Array:
        values = model.weights[self.weight].read()
        return values.T if self.nodes[0].op == "Gather" else values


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
        if name in fed or (is_table and len(nodes) < len(model.consumers[name])):
            continue
        if recipe.scheme == "blocks" and len({node.op for node in nodes}) > 1:  # their blocks would cross
            continue
        first, *rest = model.weights[name].shape
        shape = (math.prod(rest), first) if is_table else (first, math.prod(rest))
        layers.append(Layer(name, tuple(nodes), shape, _grids(recipe, is_table)))
    return _with_ties(layers, model) if recipe.scheme == "blocks" else layers


def _with_ties(layers: list[Layer], model: Model) -> list[Layer]:
    """By their values, since many exporters store a tied weight twice."""
    products = [layer for layer in layers if layer.nodes[0].op == "MatMul"]
    tables = []
    # An encoder may hold the same table as its decoder, which comes later and shares a file with the product.
    for table in (layer for layer in reversed(layers) if layer.nodes[0].op == "Gather"):
        for place, product in enumerate(products):
            may_tie = product.shape == table.shape and not product.is_tied
            if may_tie and np.array_equal(product.matrix(model), table.matrix(model)):
                products[place] = replace(table, weight=product.weight, nodes=product.nodes + table.nodes, is_tied=True)
                break
        else:
            tables.append(table)
    return tables + products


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


def _grids(recipe: Recipe, is_table: bool) -> tuple[Grid, ...]:
    if recipe.scheme != "blocks":
        return Grid(8), FLOAT
    plain = Grid(max(recipe.bits, 4) if is_table else recipe.bits, recipe.block_size, not recipe.symmetric)
    widths = sorted({plain.bits, max(plain.bits, 4), 8})
    others = itertools.product(widths, _BLOCK_SIZES, sorted({False, plain.zero_point}))
    return tuple(dict.fromkeys((plain, *itertools.starmap(Grid, others), FLOAT)))


def quantized_nodes(model: Model, layers: Sequence[Layer], recipe: Recipe) -> set[Node]:
    """A node that reads anything not on a grid, such as a mask, is left alone."""
    chosen = {node for layer in layers if layer.grid_in(recipe) != FLOAT for node in layer.nodes}
    if recipe.scheme != "static":
        return chosen
    on_grids = {node.inputs[0] for node in chosen}
    on_grids |= {node.outputs[0] for node in chosen if node.op != "Gather" and rounds_output(node, recipe)}
    for node in model.graph.nodes:
        reads = node.inputs if node.op in ("Add", "Concat") else node.inputs[:1]
        if node.op in BETWEEN and not node.domain and on_grids.issuperset(reads) and _feeds_layer(node, model, chosen):
            chosen.add(node)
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
