"""Each layer's effect on the outputs, when it alone is quantised.

One backward pass gives <u, J d> for every layer's own error d, as in locate/shares.py. The errors come from a
plain model of the quantiser's grids, which is close enough to put the layers in order.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...analysis.case import Case
from ...analysis.locate.backward import Backward
from ...base.numerics.formats import Array, is_float
from ...graph.evaluate import Step
from ...graph.model import Node
from .layers import Layer, rounds_output, weight_slot
from .recipe import Recipe

_DIRECTIONS = 4

Effects = dict[tuple[str, int], float]
"""Squared, by the layer's weight and its bits."""


def effects_of(case: Case, layers: Sequence[Layer], recipe: Recipe) -> Effects:
    """A layer behind an operator that has no derivative counts with its own relative error."""
    layer_of = {node: layer for layer in layers for node in layer.nodes}
    backward = Backward(case, case.start(), lambda node: case.reference, layer_of)
    rng = np.random.default_rng(0)
    for name in case.judge.outputs:
        if is_float(got := backward.outputs[name]):
            for direction in range(_DIRECTIONS):
                backward.seed(direction, got, _seed(case, name, rng.choice([-1, 1], got.shape)))
    effects: Effects = defaultdict(float)
    for visit in backward.visits():
        if layer := layer_of.get(visit.step.node):
            cotangents = [g[0] for g in visit.cotangents if g[0] is not None]
            for bits in layer.steps[:-1]:
                with np.errstate(all="ignore"):
                    error = np.nan_to_num(_own_error(case, visit.step, recipe, bits), posinf=0, neginf=0)
                    effects[layer.weight, bits] += _squared_effect(error, cotangents, visit.step.outputs[0])
    return effects


def _seed(case: Case, output: str, signs: Array) -> Array:
    """For the relative L2 error or, under a metric of classes, for the variance of the error among likely classes."""
    weights = case.target.norm_weights(output)
    if all(metric.ranks for metric in case.judge.needing_classes(output, signs.shape)):
        return np.asarray(weights * signs)
    logits = np.where(weights > 0, case.expected[output], -1e300)
    likely = np.exp(logits - logits.max(-1, keepdims=True))
    likely /= likely.sum(-1, keepdims=True)
    draws = np.sqrt(likely) * signs * (weights > 0)
    return np.asarray(draws - likely * draws.sum(-1, keepdims=True))


def _squared_effect(error: Array, cotangents: Sequence[Array], exact: Array) -> float:
    """Rounding errors are nearly independent, so each element gives a draw of its own."""
    if cotangents:
        effect = np.mean([np.vdot(g * error, g * error) for g in cotangents])
    else:
        effect = np.vdot(error, error) / np.vdot(exact, exact)
    return float(np.nan_to_num(effect, posinf=1e30))


def _own_error(case: Case, step: Step, recipe: Recipe, bits: int) -> Array:
    node, inputs, slot = step.node, list(step.inputs), weight_slot(step.node)
    inputs[slot] = _rounded_weight(node, np.asarray(inputs[slot], np.float32), recipe, bits)
    if slot and recipe.scheme != "blocks":
        inputs[0] = _rounded(inputs[0], 8, None, recipe.symmetric)
    output = case.reference.run(node, inputs, step.iteration)[0]
    error = np.asarray(output - step.outputs[0])
    if slot and rounds_output(node, recipe):
        # The grid comes after a Relu, which then has all its steps.
        is_folded = [reader.op for reader in case.model.consumers.get(node.outputs[0], ())] == ["Relu"]
        kept = np.maximum(output, 0) if is_folded else output
        error = error + _rounded(kept, 8, None, recipe.symmetric) - kept
    return error


def _rounded_weight(node: Node, weight: Array, recipe: Recipe, bits: int) -> Array:
    if node.op == "Gather" and bits == 8:
        return _rounded(weight, bits, None, recipe.symmetric)
    if recipe.scheme == "blocks":
        rows = weight if node.op == "Gather" else weight.T
        padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % recipe.block_size)])
        blocks = _rounded(padded.reshape(-1, recipe.block_size), bits, (1,), recipe.symmetric)
        rows = blocks.reshape(padded.shape)[:, : rows.shape[1]]
        return rows if node.op == "Gather" else rows.T
    channels = 0 if node.op == "Conv" or node.attributes.get("transB") else 1
    is_per_channel = recipe.per_channel and (node.op, recipe.scheme) != ("Conv", "dynamic")
    axes = tuple(axis for axis in range(weight.ndim) if axis != channels) if is_per_channel else None
    return _rounded(weight, bits - recipe.reduce_range, axes, True)


def _rounded(values: Array, bits: int, axes: tuple[int, ...] | None, symmetric: bool) -> Array:
    """On a grid that spans the values along these axes."""
    low, high = values.min(axes, keepdims=True, initial=0), values.max(axes, keepdims=True, initial=0)
    step = (2 * np.maximum(-low, high) if symmetric else high - low) / (2**bits - 1)
    return np.asarray(np.rint(values / np.where(step > 0, step, 1)) * step)
