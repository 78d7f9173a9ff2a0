"""Each layer's effect on the outputs, when it alone is quantised.

One backward pass gives <u, J d> for every layer's own error d, as in locate/shares.py. The errors come from a
plain model of the quantiser's grids, which is close enough to put the layers in order.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ...analysis.case import Case
from ...analysis.locate.backward import Backward
from ...base.numerics.formats import Array, is_float
from ...graph.evaluate import Step
from ...graph.model import Node
from .grids import Grid, in_blocks, spanning
from .layers import Layer, rounds_output, weight_slot
from .recipe import Recipe
from .rounding import Rounding

_DIRECTIONS = 4
# Every size of block is a multiple of this.
_FINEST = 16

Effects = dict[tuple[str, Grid], float]
"""Squared, by the layer's weight and its grid."""


def effects_of(case: Case, layers: Sequence[Layer], recipe: Recipe) -> Effects:
    """For int8. A layer behind an operator that has no derivative counts with its own relative error."""
    effects: Effects = defaultdict(float)
    for layer, step, cotangents in _visits(case, layers):
        with np.errstate(all="ignore"):
            error = np.nan_to_num(_own_error(case, step, recipe), posinf=0, neginf=0)
            effects[layer.weight, layer.grids[0]] += _squared_effect(error, cotangents, step.outputs[0])
    return effects


@np.errstate(all="ignore")
def effects_in_blocks(cases: Iterable[Case], layers: Sequence[Layer], rounding: Rounding) -> Effects:
    """Each weight's error has the variance step^2 / 12, and reaches the outputs through its gradient."""
    squares: dict[Layer, dict[str, Array]] = defaultdict(dict)
    for case in cases:
        for layer, step, cotangents in _visits(case, layers):
            by_operator, op = squares[layer], step.node.op
            by_operator[op] = by_operator.get(op, 0) + _squared_gradients(layer, step, cotangents)
    effects: Effects = {}
    for layer, by_operator in squares.items():
        as_table, as_product = by_operator.get("Gather", 0), by_operator.get("MatMul", 0)
        finest = in_blocks(layer.matrix(rounding.model), _FINEST)
        low, high = finest.min(1, initial=0), finest.max(1, initial=0)
        for grid in layer.grids[:-1]:
            count = grid.block // _FINEST
            steps, _ = spanning(in_blocks(low, count).min(1), in_blocks(high, count).max(1), grid)
            gains = in_blocks(np.add(as_table, rounding.share_left(layer, grid) * as_product), count).sum(1)
            effects[layer.weight, grid] = float(np.nan_to_num(np.vdot(gains, steps**2) / 12, posinf=1e30))
    return effects


def _squared_gradients(layer: Layer, step: Step, cotangents: Sequence[Array]) -> Array:
    """Summed over each of the finest blocks. Without a derivative, those of the layer's own relative error."""
    (inputs, outputs), result = layer.shape, step.outputs[0]
    if not cotangents:
        cotangents = [np.random.default_rng(0).choice([-1, 1], result.shape) / (np.linalg.norm(result) or np.inf)]
    total = np.zeros((-(-inputs // _FINEST), outputs))
    columns: Array | slice = slice(None)
    for cotangent in cotangents:
        if step.node.op == "MatMul":
            rows = step.inputs[0].reshape(-1, inputs).astype(np.float32)
            gradient = rows.T @ cotangent.reshape(-1, outputs).astype(np.float32)
        else:
            columns, places = np.unique(np.ravel(step.inputs[1]) % outputs, return_inverse=True)
            gradient = np.zeros((inputs, len(columns)))
            np.add.at(gradient.T, places, cotangent.reshape(-1, inputs))
        if gradient.size:
            total[:, columns] += in_blocks(np.square(gradient, out=gradient), _FINEST).sum(1)
    return np.nan_to_num(total / len(cotangents), posinf=1e30)


def _visits(case: Case, layers: Sequence[Layer]) -> Iterator[tuple[Layer, Step, list[Array]]]:
    """Each run of a layer's node, with the cotangents of its output."""
    layer_of = {node: layer for layer in layers for node in layer.nodes}
    backward = Backward(case, case.start(), lambda node: case.reference, layer_of)
    rng = np.random.default_rng(0)
    for name in case.judge.outputs:
        if is_float(got := backward.outputs[name]):
            for direction in range(_DIRECTIONS):
                backward.seed(direction, got, _seed(case, name, rng.choice([-1, 1], got.shape)))
    for visit in backward.visits():
        if layer := layer_of.get(visit.step.node):
            yield layer, visit.step, [g[0] for g in visit.cotangents if g[0] is not None]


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


def _own_error(case: Case, step: Step, recipe: Recipe) -> Array:
    node, inputs, slot = step.node, list(step.inputs), weight_slot(step.node)
    inputs[slot] = _rounded_weight(node, np.asarray(inputs[slot], np.float32), recipe)
    if slot:
        inputs[0] = _rounded(inputs[0], 8, None, recipe.symmetric)
    output = case.reference.run(node, inputs, step.iteration)[0]
    error = np.asarray(output - step.outputs[0])
    if slot and rounds_output(node, recipe):
        # The grid comes after a Relu, which then has all its steps.
        is_folded = [reader.op for reader in case.model.consumers.get(node.outputs[0], ())] == ["Relu"]
        kept = np.maximum(output, 0) if is_folded else output
        error = error + _rounded(kept, 8, None, recipe.symmetric) - kept
    return error


def _rounded_weight(node: Node, weight: Array, recipe: Recipe) -> Array:
    if node.op == "Gather":
        return _rounded(weight, 8, None, recipe.symmetric)
    channels = 0 if node.op == "Conv" or node.attributes.get("transB") else 1
    is_per_channel = recipe.per_channel and (node.op, recipe.scheme) != ("Conv", "dynamic")
    axes = tuple(axis for axis in range(weight.ndim) if axis != channels) if is_per_channel else None
    return _rounded(weight, 7 if recipe.reduce_range else 8, axes, True)


def _rounded(values: Array, bits: int, axes: tuple[int, ...] | None, symmetric: bool) -> Array:
    """On a grid that spans the values along these axes."""
    low, high = values.min(axes, keepdims=True, initial=0), values.max(axes, keepdims=True, initial=0)
    step = (2 * np.maximum(-low, high) if symmetric else high - low) / (2**bits - 1)
    return np.asarray(np.rint(values / np.where(step > 0, step, 1)) * step)
