"""Stored statistics that do not fit the format, although the scale that they stand for does."""

import math

import numpy as np
from onnx import helper

from ...base.numerics.error import finite_range
from ...base.numerics.formats import Array
from ...base.phrases import number
from ...errors import Unsupported
from ...graph.model import Node, Weight
from ...graph.runtime.kernels import Kernels
from ...reference.engine import Reference
from .patch import DEFAULT_EPSILON, Patch
from .view import View

_FOLDED = frozenset("Add Sub Mul Div Pow Sqrt Reciprocal Neg Max Log Cast Identity Reshape Unsqueeze Squeeze".split())


def stored_variance(view: View, node: Node) -> Patch | None:
    """scale / sqrt(variance + epsilon) stays as it is, with the variance in range. Other channels are untouched."""
    if node.op != "BatchNormalization" or node.attributes.get("training_mode") or any(node.outputs[1:]):
        return None
    scale, variance = view.source(node.inputs[1]), view.source(node.inputs[4])
    stored, epsilon, fmt = view.constant(variance), node.attributes.get("epsilon", DEFAULT_EPSILON), view.format
    if stored is None or not view.is_weight(scale):
        return None
    is_tiny = (stored < fmt.smallest_normal) & (stored > epsilon * fmt.unit_roundoff)
    # As near to the old value as fits, so that the scale keeps its digits too.
    top = 2.0 ** math.floor(math.log2(fmt.largest / 2))
    fitted = np.where(stored > fmt.largest, top, np.where(is_tiny, fmt.smallest_normal, stored))
    if np.array_equal(fitted, stored):
        return None
    worst = float(stored.max() if stored.max() > fmt.largest else stored[is_tiny].min())
    patch = Patch(view, [node], f"Folded a stored variance of {number(worst)} into the batch norm's scale.")
    factor = np.sqrt((fitted + epsilon) / (stored + epsilon))
    changed = {
        1: patch.changed_weight(scale, lambda x: x * factor),
        4: patch.changed_weight(variance, lambda _: fitted),
    }
    write = patch.at(node)
    for slot, name in changed.items():
        if patch.weights[name].elem_type != view.model.types[node.inputs[slot]]:
            changed[slot] = write.constant(patch.weights[name].read(), view.model.types[node.inputs[slot]])
    patch.cures |= {cast for slot in changed if (cast := view.model.producer.get(node.inputs[slot]))}
    write.keep(changed)
    return patch


def folded_constants(view: View, node: Node) -> Patch | None:
    """Arithmetic on constants alone, such as sqrt(variance + epsilon), up to its first result that fits."""
    chain: list[Node] = []
    step: Node | None = node
    while step and (values := _computed(view, step.outputs[0])) is not None:
        chain.append(step)
        sizes, name = np.abs(values[values != 0]), step.outputs[0]
        fits = np.all((sizes >= view.format.smallest_normal) & (sizes <= view.format.largest))
        if fits and view.is_float(name) and name not in view.model.results:
            peak = number(max(finite_range(values), key=abs))
            patch = Patch(
                view, chain, f"Computed a {step.op} of constants ahead, and stored its result (up to {peak})."
            )
            patch.replaced[step.name] = []
            patch.weights[name] = Weight.of(values.astype(helper.tensor_dtype_to_np_dtype(view.model.types[name])))
            return patch
        step = view.only_reader(step, *_FOLDED)
    return None


@np.errstate(all="ignore")
def _computed(view: View, tensor: str, depth: int = 8) -> Array | None:
    node = view.made_by(tensor, *_FOLDED)
    if node is None or not depth:
        return view.constant(tensor)
    inputs = [_computed(view, name, depth - 1) for name in node.inputs]
    if any(value is None for value in inputs):
        return None
    try:
        return np.asarray(Reference(Kernels(view.model)).compute(node, inputs, ())[0])
    except Unsupported:
        return None
