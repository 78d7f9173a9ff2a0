"""The float model in the form that the quantisers need."""

from dataclasses import replace
from functools import partial

import numpy as np
from onnx import TensorProto

from ...graph.cut import at_opset, with_nodes
from ...graph.load import proto_of
from ...graph.model import Model, Weight
from .recipe import Recipe


def opset_for(model: Model, recipe: Recipe) -> int:
    """A scale for each channel needs 13."""
    return max(model.opsets.get("", 13), 13 if recipe.scheme == "static" else 11)


def source_of(model: Model, opset: int) -> Model:
    model = unshared(model)
    return model if opset == model.opsets.get("", 13) else at_opset(model, opset)


def unshared(model: Model) -> Model:
    """A quantiser sees no weight behind a Transpose, as in an output layer that is tied to its embedding."""
    folded = {
        node: model.weights[node.inputs[0]]
        for node in model.graph.nodes
        if (node.op, node.domain, node.attributes.get("perm", [1, 0])) == ("Transpose", "", [1, 0])
        and node.inputs[0] in model.weights
        and node.inputs[0] not in model.defaults
        and len(model.weights[node.inputs[0]].shape) == 2
        and node.outputs[0] not in model.results
    }
    if not folded:
        return model
    copies = {
        node.outputs[0]: Weight(weight.elem_type, weight.shape[::-1], partial(_transposed, weight))
        for node, weight in folded.items()
    }
    rest = (node for node in model.graph.nodes if node not in folded)
    plain = with_nodes(replace(model, weights=model.weights | copies), rest, model.graph.outputs)
    read = {*plain.graph.captures, *model.overridable}
    return replace(plain, weights={name: w for name, w in plain.weights.items() if name in read}, path=None)


def _transposed(weight: Weight) -> np.ndarray:
    return np.ascontiguousarray(weight.read().T)


def is_as_stored(source: Model) -> bool:
    """Whether a quantiser finds the same nodes and weights in the user's own file."""
    if source.path is None or any(node.bodies for node in source.nodes):
        return False
    graph = proto_of(source.path).graph
    stored = {tensor.name for tensor in graph.initializer}
    names = [node.name for node in graph.node if node.op_type != "Constant"]
    has_weights = all(
        name in stored
        for name, weight in source.weights.items()
        if weight.shape and weight.elem_type == TensorProto.FLOAT
    )
    return has_weights and names == [node.name for node in source.nodes]
