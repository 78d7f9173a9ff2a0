"""Which nodes each ACETONE layer stands for. Layers have no names, so order, type and size must settle it."""

from typing import NamedTuple

import numpy as np

from ...backends.foreign.implementation import Shape
from ...base.numerics.formats import Array
from ...base.phrases import counted
from ...errors import InputError
from ...graph.model import Model, Node
from ...graph.types import FLOAT_TYPES

# The operators that a layer can begin with. Any other layer is named as its operator.
_OPERATORS = {
    "Conv2D": ("Conv",),
    "Dense": ("Gemm", "MatMul"),
    "Dot": ("MatMul",),
    "AddBias": ("Add",),
    "MaxPooling2D": ("MaxPool",),
    "AveragePooling2D": ("AveragePool", "GlobalAveragePool"),
    "Flatten": ("Flatten", "Reshape"),
    "Concatenate": ("Concat",),
    "Multiply": ("Mul",),
    "Divide": ("Div",),
    "Subtract": ("Sub",),
    "Maximum": ("Max",),
    "Minimum": ("Min",),
    "Average": ("Mean",),
    **dict.fromkeys(("ConstantPad", "EdgePad", "ReflectPad", "WrapPad"), ("Pad",)),
    **dict.fromkeys(("ResizeNearest", "ResizeLinear", "ResizeCubic"), ("Resize",)),
}
_ACTIVATIONS = frozenset("Relu LeakyRelu Tanh Sigmoid Clip Exp Log".split())
# ACETONE passes over LRN as if it were Dropout. The comparison shows that at the next layer.
_SKIPPED = frozenset("Dropout Identity Reshape Flatten Squeeze Unsqueeze Transpose Cast LRN".split())
_FOLDED = {"Conv2D": ("Add", "BatchNormalization"), "Dense": ("Add",)}


class Layer(NamedTuple):
    kind: str
    number: int
    values: Array
    planes: Shape | None
    """(channels, height, width), given if the network has its channels last."""

    def __str__(self) -> str:
        return f"{self.kind} {self.number}"


class _Way(NamedTuple):
    """The best alignment of the layers so far that ends at some node, and another that is as good."""

    matched: int
    heads: tuple[Node, ...]
    rival: tuple[Node, ...] | None = None


def align(layers: list[Layer], model: Model, shapes: dict[str, Shape]) -> list[Node]:
    """The first node of each layer.

    A node that needs a layer can go without one only where the layers' numbers have a gap, or after the
    last. Of the alignments left, the one that gives a layer to most such nodes wins, and a tie is refused.
    """
    nodes = _computing_nodes(model)
    needs_layer = [not _can_lack_layer(node, model) for node in nodes]
    needed_before = np.cumsum([0, *needs_layer])
    ways, number = {-1: _Way(0, ())}, 0
    for layer in layers:
        gap, number, extended = layer.number - number - 1, layer.number, {}
        for at, node in enumerate(nodes):
            if _fits(layer, node, shapes) and (
                before := [
                    w for end, w in ways.items() if end < at and needed_before[at] - needed_before[end + 1] <= gap
                ]
            ):
                way = _best(before)
                extended[at] = _Way(way.matched + needs_layer[at], (*way.heads, node), way.rival and (*way.rival, node))
        if not extended:
            raise InputError(
                f"ACETONE's layer {layer}, with {counted(layer.values.size, 'value')}, matches no node at that place "
                "in the model. Pass the model that the code was generated from, and the one sample that it ran."
            )
        ways = extended
    way = _best(list(ways.values()))
    for layer, head, rival in zip(layers, way.heads, way.rival or way.heads, strict=True):
        if rival is not head:
            raise _ambiguity(layer, head, rival)
    if any(layer.planes or layer.kind == "Dense" for layer in layers):
        _refuse_twins(layers, way.heads, model, shapes)
    return list(way.heads)


def _best(ways: list[_Way]) -> _Way:
    best, *others = sorted(ways, key=lambda way: -way.matched)
    return best._replace(rival=others[0].heads) if others and others[0].matched == best.matched else best


def _fits(layer: Layer, node: Node, shapes: dict[str, Shape]) -> bool:
    if node.op not in _OPERATORS.get(layer.kind, (layer.kind,)):
        return False
    return np.prod(shapes.get(node.outputs[0], (0,))) == layer.values.size


def _refuse_twins(layers: list[Layer], heads: tuple[Node, ...], model: Model, shapes: dict[str, Shape]) -> None:
    """Code from Keras numbers parallel branches in Keras's order, which a converter need not keep."""
    for position, (layer, head) in enumerate(zip(layers, heads, strict=True)):
        earlier = set(model.ancestors(head.inputs))
        for twin in heads[:position]:
            if twin not in earlier and _fits(layer, twin, shapes):
                raise _ambiguity(layer, twin, head)


def _ambiguity(layer: Layer, first: Node, second: Node) -> InputError:
    return InputError(
        f"ACETONE's layer {layer} could be {first.name} or {second.name}. Generate the code from this ONNX file "
        "with every layer recorded, or save the values in an .npz file by tensor name."
    )


def _computing_nodes(model: Model) -> list[Node]:
    """Those that make floats from the inputs' values."""
    varying, nodes = set(model.graph.inputs), []
    for node in model.graph.nodes:
        if varying.intersection(node.reads) and node.op not in ("Shape", "Size"):
            varying.update(node.outputs)
            if model.types.get(node.outputs[0]) in FLOAT_TYPES:
                nodes.append(node)
    return nodes


def data_input(node: Node, model: Model) -> str:
    return next((name for name in node.inputs if name and name not in model.weights), "")


def _can_lack_layer(node: Node, model: Model) -> bool:
    if node.op in _ACTIVATIONS or node.op in _SKIPPED:
        return True
    source = model.producer.get(data_input(node, model))
    while source and source.op in _SKIPPED:
        source = model.producer.get(source.inputs[0])
    return bool(source and source.op in ("Conv", "MatMul") and _is_foldable(node, _FOLDED["Conv2D"], model))


def _is_foldable(node: Node, operators: tuple[str, ...], model: Model) -> bool:
    return node.op in operators and sum(name not in model.weights for name in node.inputs) == 1


def last_of_layer(layer: Layer, head: Node, heads: list[Node], model: Model) -> Node:
    """The last node that is fused into the layer: its bias, normalisation or activation."""
    last = node = head
    while True:
        readers = [reader for reader in model.consumers.get(node.outputs[0], ()) if reader.op not in ("Shape", "Size")]
        if len(readers) != 1 or (node := readers[0]) in heads:
            return last
        if node.op in _ACTIVATIONS or _is_foldable(node, _FOLDED.get(layer.kind, ()), model):
            last = node
        elif node.op not in _SKIPPED or (node.op == "Transpose" and not layer.planes):
            return last
