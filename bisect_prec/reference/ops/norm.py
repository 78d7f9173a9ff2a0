"""Normalisations. `stash_type` only picks a working precision, so it is ignored."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from bisect_prec.errors import Unsupported
from bisect_prec.reference.ops.common import along, stored
from bisect_prec.reference.registry import Array, operator

EPSILON = stored(1e-5)
MOMENTUM = stored(0.9)
LRN_ALPHA = stored(1e-4)


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The centred values, mean and variance. Two passes, because E[x^2] - E[x]^2 cancels."""
    mean = x.mean(axes, keepdims=True)
    centred = x - mean
    return centred, mean, np.mean(centred * centred, axes, keepdims=True)


def _axes_from(axis: int, x: Array) -> tuple[int, ...]:
    return tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))


@operator("LayerNormalization", traits=["sums", "squares"])
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: int = 1,
    outputs: int = 3,
) -> tuple[Array, ...]:
    centred, mean, variance = _moments(x, _axes_from(axis, x))
    inverse_deviation = 1 / np.sqrt(variance + epsilon)
    y = centred * inverse_deviation * scale
    return (y if bias is None else y + bias, mean, inverse_deviation)[:outputs]


@operator("RMSNormalization", traits=["squares"])
def rms_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1
) -> Array:
    return x / np.sqrt(np.mean(x * x, _axes_from(axis, x), keepdims=True) + epsilon) * scale


@operator("BatchNormalization", since=14, traits=["sums"])
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = EPSILON,
    momentum: float = MOMENTUM,
    training_mode: int = 0,
    outputs: int = 1,
) -> tuple[Array, ...]:
    running: tuple[Array, ...] = ()
    if training_mode:
        _, batch_mean, batch_variance = _moments(x, (0, *range(2, x.ndim)))
        running = (
            momentum * mean + (1 - momentum) * batch_mean.ravel(),
            momentum * variance + (1 - momentum) * batch_variance.ravel(),
        )
        mean, variance = batch_mean.ravel(), batch_variance.ravel()

    def per_channel(values: Array) -> Array:
        return values.reshape(values.shape + (1,) * (x.ndim - 1 - values.ndim))

    y = x - per_channel(mean)
    y *= per_channel(scale / np.sqrt(variance + epsilon))
    y += per_channel(bias)
    return (y, *running)[:outputs]


@operator("BatchNormalization", traits=["sums"])
def batch_normalization_by_outputs(
    *inputs: Array, epsilon: float = EPSILON, momentum: float = MOMENTUM, spatial: int = 1, outputs: int = 1
) -> tuple[Array, ...]:
    # With spatial = 0 the statistics have a sample's whole shape, and broadcast as they are.
    if outputs > 1:
        raise Unsupported("before opset 14, the saved statistics of training mode are not specified")
    return batch_normalization(*inputs, epsilon=epsilon)


def _standardize_groups(x: Array, groups: int, epsilon: float) -> Array:
    if x.shape[1] % groups:
        raise ValueError(f"{x.shape[1]} channels do not form {groups} groups")
    if not x.size:
        return x
    centred, _, variance = _moments(x.reshape(len(x), groups, -1), (2,))
    centred /= np.sqrt(variance + epsilon)
    return centred.reshape(x.shape)


@operator("InstanceNormalization", traits=["sums", "squares"])
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = EPSILON) -> Array:
    return group_normalization(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@operator("GroupNormalization", since=21, traits=["sums", "squares"])
def group_normalization(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = EPSILON, stash_type: int = 1
) -> Array:
    return _standardize_groups(x, num_groups, epsilon) * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)


@operator("GroupNormalization", traits=["sums", "squares"])
def group_normalization_scaled_by_group(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = EPSILON
) -> Array:
    width = x.shape[1] // num_groups
    return group_normalization(x, scale.repeat(width), bias.repeat(width), num_groups=num_groups, epsilon=epsilon)


@operator("MeanVarianceNormalization", traits=["sums"])
def mean_variance_normalization(x: Array, *, axes: list[int] | None = None) -> Array:
    centred, _, variance = _moments(x, (0, 2, 3) if axes is None else tuple(axes))
    return centred / (np.sqrt(variance) + stored(1e-9))


@operator("LpNormalization", traits=["squares"])
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    norm = np.linalg.norm(x, p, axis, keepdims=True)
    return np.where(norm == 0, 0.0, x / norm)


@operator("LRN")
def local_response_normalization(
    x: Array, *, size: int, alpha: float = LRN_ALPHA, beta: float = 0.75, bias: float = 1.0
) -> Array:
    squares = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    total = sum(squares[:, start : start + x.shape[1]] for start in range(size))
    return x / (bias + alpha / size * total) ** beta
