"""How an existing model was quantised, and whether it comes from a given original."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from onnx import TensorProto

from ...base.numerics.formats import Array
from ...errors import InputError
from ...graph.model import Model, Node
from ...graph.roles import PACKED_WEIGHTS, is_quantized
from .layers import layers_of
from .recipe import Recipe

_BYTES = (TensorProto.INT8, TensorProto.UINT8)
_DYNAMIC = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")
_COMPARED_LAYERS, _SAMPLE = 8, 1 << 16


def has_grids(model: Model) -> bool:
    return any(is_quantized(node) or node.op in (*PACKED_WEIGHTS, *_DYNAMIC) for node in model.nodes)


def recipe_of(model: Model) -> Recipe:
    """Its scheme and its kinds of grid, which a runtime may depend on. The rest is for the search to choose."""
    operators = Counter(node.op for node in model.nodes)
    tables = any(_is_table(node, model) for node in model.nodes)
    if packed := [node for node in model.nodes if node.op == "MatMulNBits"]:
        lowest = min(packed, key=lambda node: node.attributes.get("bits", 4))
        return Recipe(
            "blocks",
            bits=lowest.attributes.get("bits", 4),
            symmetric=not any(node.inputs[3:4] not in ([], [""]) for node in packed),
            tables=tables,
            block_size=lowest.attributes["block_size"],
            int8_activations=lowest.attributes.get("accuracy_level") == 4,
        )
    if any(operators[op] for op in _DYNAMIC):
        return Recipe("dynamic", tables=tables)
    grids = [node for node in model.nodes if node.op == "QuantizeLinear" and node.inputs[0] not in model.weights]
    types = {model.types[node.outputs[0]] for node in grids}
    if not grids or not types.issubset(_BYTES):
        raise InputError(
            "fix repairs int8 that is static or dynamic, and MatMulNBits, and this model is none of them. "
            "Pass the original as MODEL, with --precision int8 or int4."
        )
    signed = types == {TensorProto.INT8}
    zero_points = (model.weights.get(name) for node in grids for name in node.inputs[2:])
    return Recipe(
        "static",
        symmetric=signed and not any(point.read().any() for point in zero_points if point),
        tables=tables,
        as_operators=any(op == "QGemm" or op.startswith("QLinear") for op in operators),
        signed=signed,
    )


def _is_table(node: Node, model: Model) -> bool:
    if node.op != "Gather":
        return node.op == "GatherBlockQuantized"
    source = model.producer.get(node.inputs[0])
    weight = model.weights.get(source.inputs[0] if source and source.op == "DequantizeLinear" else node.inputs[0])
    return weight is not None and weight.elem_type in _BYTES


def shares_weights(model: Model, original: Model) -> bool:
    """Whether some large layer of the original has a counterpart. A ruined model's outputs cannot tell."""
    layers = sorted(layers_of(original, Recipe("static")), key=lambda layer: -layer.elements)
    for layer in layers[:_COMPARED_LAYERS]:
        weight = original.weights[layer.weight].read()
        forms = [weight, weight.T] if weight.ndim == 2 else [weight]
        for stored in _shaped_like(weight, model):
            if any(form.shape == stored.shape and _correlation(form, stored) > 0.5 for form in forms):
                return True
    return not layers


def _shaped_like(weight: Array, model: Model) -> Iterator[Array]:
    for stored in model.weights.values():
        if sorted(stored.shape) == sorted(weight.shape):
            yield stored.read()
    for node in model.nodes:
        if node.op == "MatMulNBits" and node.inputs[1] in model.weights and node.inputs[2] in model.weights:
            rows, columns, bits = node.attributes["N"], node.attributes["K"], node.attributes.get("bits", 4)
            if sorted((rows, columns)) == sorted(weight.shape):
                codes = (model.weights[node.inputs[1]].read()[..., None] >> np.arange(0, 8, bits)) % 2**bits
                # A symmetric block's scale can be negative.
                signs = np.sign(model.weights[node.inputs[2]].read()).reshape(rows, -1, 1)
                centred = codes.reshape(rows, signs.shape[1], -1) - 2 ** (bits - 1)
                yield (centred * signs).reshape(rows, -1)[:, :columns]


@np.errstate(all="ignore")
def _correlation(weight: Array, codes: Array) -> float:
    """Of the values or of their signs, which a scale for each channel does not change."""
    ours, theirs = (np.asarray(x.flat[:_SAMPLE], np.float64) for x in (weight, codes))
    return float(np.fmax(np.corrcoef(np.sign(ours), theirs)[0, 1], np.corrcoef(ours, theirs)[0, 1]))
