"""Normalisations, alone and fused with the sum that comes before them."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ...errors import Unsupported
from ..microsoft.norms import embed_layer_normalization
from ..ops.window import Axis, taps
from ..registry import MICROSOFT, Array
from .activations import axes_from
from .moves import gather
from .pool import over_windows
from .reduce import p_norm
from .rules import Backward, BySlot, Linear, Point, add, derivative, finite, renumber, sum_to

Axes = tuple[int, ...]


def _mean_product(a: Array, b: Array, axes: Axes) -> Array:
    if axes == (a.ndim - 1,):
        return np.vecdot(a, b)[..., None] / a.shape[-1]
    return (a * b).mean(axes, keepdims=True)


def _normalise(at: Point, x: Array, scale: Array, axes: Axes, epsilon: float, centre: bool) -> Callable[..., BySlot]:
    """For n scale + bias, where n = (x - mean) r and r = 1 / sqrt(variance + epsilon). It also takes the
    cotangents of the mean and of r."""
    centred = x - x.mean(axes, keepdims=True) if centre else x
    r = finite(1 / np.sqrt(_mean_product(centred, centred, axes) + epsilon))
    n, count = finite(centred * r), math.prod(x.shape[axis] for axis in axes)

    def by_input(g: Array, g_mean: Array | None, g_r: Array | None) -> Array:
        # r (h - mean(h) - n mean(h n)), with h = g scale. A change dx moves r by -r^2 mean(n dx).
        h = sum_to(g * scale, x.shape)
        result = n * -add(_mean_product(h, n, axes), None if g_r is None else g_r * r / count)
        result += h
        if centre:
            result -= h.mean(axes, keepdims=True)
        result *= r
        return result if g_mean is None else result + g_mean / count

    def backward(g: Array, g_mean: Array | None = None, g_r: Array | None = None) -> BySlot:
        found = {0: by_input(g, g_mean, g_r)} if 0 in at.wanted else {}
        return found | {slot: g * n if slot == 1 else g for slot in at.wanted - {0}}

    return backward


@derivative("LayerNormalization", slots=(0, 1, 2), several=True)
def layer_normalization(
    at: Point, x: Array, scale: Array, bias: Array | None = None, *, axis: int, epsilon: float
) -> Backward:
    return _normalise(at, x, scale, axes_from(axis, x), epsilon, centre=True)


@derivative("RMSNormalization", "SimplifiedLayerNormalization", slots=(0, 1), several=True)
def rms_normalization(at: Point, x: Array, scale: Array, *, axis: int, epsilon: float) -> Backward:
    backward = _normalise(at, x, scale, axes_from(axis, x), epsilon, centre=False)
    return lambda g, g_r=None: backward(g, None, g_r)


@derivative("GroupNormalization", "InstanceNormalization", slots=(0, 1, 2))
def group_normalization(
    at: Point, x: Array, scale: Array, bias: Array, *, num_groups: int | None = None, epsilon: float
) -> Backward:
    # As [sample, group, channel, place]. Before opset 21, the channels of a group share a scale.
    groups = num_groups or x.shape[1]
    grouped = x.reshape(len(x), groups, x.shape[1] // groups, -1)
    scales = scale.reshape(groups, -1, 1)
    inner = _normalise(at, grouped, scales, (3,) if groups == x.shape[1] else (2, 3), epsilon, centre=True)
    return lambda g: {
        slot: sum_to(h, scales.shape).ravel() if slot else h.reshape(x.shape)
        for slot, h in inner(g.reshape(grouped.shape)).items()
    }


@derivative("BatchNormalization", slots=range(5))
def batch_normalization(
    at: Point,
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float,
    training_mode: int = 0,
) -> Backward:
    if training_mode or len(at.outputs) > 1:
        raise Unsupported("training mode")
    # y = (x - mean) r scale + bias, with r = 1 / sqrt(variance + epsilon).
    stretched = scale.shape + (1,) * (x.ndim - 1 - scale.ndim)
    gain, centre, r = (v.reshape(stretched) for v in (scale, mean, 1 / np.sqrt(variance + epsilon)))
    inner = at.slopes(
        lambda: gain * r,
        lambda: (x - centre) * r,
        lambda: 1,
        lambda: -gain * r,
        lambda: (x - centre) * (-0.5 * gain * r**3),
    )
    return lambda g: {slot: sum_to(h, stretched).reshape(scale.shape) if slot else h for slot, h in inner(g).items()}


@derivative("MeanVarianceNormalization")
def mean_variance_normalization(at: Point, x: Array, *, axes: list[int] | None) -> Backward:
    # The operator adds 1e-9 to the deviation, which matters only where that is 0.
    return _normalise(at, x, at.real(1), (0, 2, 3) if axes is None else tuple(axes), 1e-18, centre=True)


def dividing(at: Point, x: Array, size: Array, slope: Array, axis: int) -> Linear:
    """For y = x / size, where the size has this slope by x: (g - slope <g, y>) / size."""
    y, slope, divide = finite(x / size), finite(slope), at.times(1 / size)
    return lambda g: divide(g - slope * (g * y).sum(axis, keepdims=True))


@derivative("LpNormalization")
def lp_normalization(at: Point, x: Array, *, axis: int, p: int) -> Linear:
    return dividing(at, x, np.linalg.norm(x, p, axis, keepdims=True), p_norm(x, (axis,), p), axis)


@derivative("LRN")
def local_response_normalization(at: Point, x: Array, *, size: int, alpha: float, beta: float, bias: float) -> Linear:
    # y = x d^-beta, with d = bias + alpha / size * (the sum of x^2 over nearby channels).
    last = np.moveaxis(x, 1, -1)
    window = [Axis(x.shape[1], size, 1, 1, (size - 1) // 2, size // 2, x.shape[1])]
    d = bias + alpha / size * add(*taps(last * last, window))
    direct, by_sum = at.times(d**-beta), at.times(-2 * alpha * beta / size * last * d ** (-beta - 1))

    def backward(g: Array) -> Array:
        h = np.moveaxis(g, 1, -1)
        return np.moveaxis(direct(h) + last * over_windows(by_sum(h), window), -1, 1)

    return backward


def _skip(
    centre: bool, at: Point, x: Array, skip: Array, gamma: Array, *biases: Array | None, epsilon: float
) -> Backward:
    # The sum's bias is the last input. Only the centred norm has a bias of its own before it.
    terms = (0, 1, 3 + centre)
    total = add(x, skip, *biases[centre:])
    norm = _normalise(at.inner(terms, 2, (3,) if centre else ()), total, gamma, (total.ndim - 1,), epsilon, centre)

    def backward(g: Array, g_mean: Array | None = None, g_r: Array | None = None, g_sum: Array | None = None) -> BySlot:
        found = renumber(norm(g, g_mean if centre else None, g_r), 0, 2, 3)
        return found | dict.fromkeys(terms, add(found.get(0), g_sum))

    return backward


derivative("SkipLayerNormalization", domain=MICROSOFT, slots=range(5), several=True)(partial(_skip, True))
derivative("SkipSimplifiedLayerNormalization", domain=MICROSOFT, slots=range(4), several=True)(partial(_skip, False))


@derivative("EmbedLayerNormalization", domain=MICROSOFT, slots=range(2, 7), convert=False, several=True)
def embed(at: Point, *inputs: Array, epsilon: float) -> Backward:
    total = at.real(embed_layer_normalization(*inputs, outputs=3, epsilon=epsilon)[2])
    norm = _normalise(at.inner((2, 3, 4), 5, 6), total, at.real(inputs[5]), (2,), epsilon, centre=True)
    positions = inputs[8] if len(inputs) > 8 else np.arange(total.shape[1])
    ids = {2: inputs[0], 3: positions, 4: inputs[1]}
    tables = {
        slot: gather(at, inputs[slot], np.broadcast_to(rows, total.shape[:2]))
        for slot, rows in ids.items()
        if slot in at.wanted and rows is not None
    }

    def backward(g: Array, g_lengths: Array | None = None, g_sum: Array | None = None) -> BySlot:
        found = renumber(norm(g), 0, 5, 6)
        return found | {slot: table(add(found[0], g_sum)) for slot, table in tables.items()}

    return backward
