"""What onnxruntime's optimiser puts into a diffusion model. Their kernels are for GPUs only."""

from typing import Any

import numpy as np

from bisect_prec.reference.ops.activations import gelu, swish
from bisect_prec.reference.ops.conv import conv
from bisect_prec.reference.ops.norm import EPSILON, layer_normalization
from bisect_prec.reference.registry import MICROSOFT, Array, operator


def channels_first(x: Array, channels_last: int = 1) -> Array:
    return np.moveaxis(x, -1, 1) if channels_last else x


def as_given(x: Array, channels_last: int = 1) -> Array:
    return np.moveaxis(x, 1, -1) if channels_last else x


@operator("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Array,
    gamma: Array,
    beta: Array,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = EPSILON,
) -> Array:
    x = channels_first(x, channels_last)
    unit, *_ = layer_normalization(x.reshape(len(x), groups, -1), np.ones(1), epsilon=epsilon)
    by_channel = (-1,) + (1,) * (x.ndim - 2)
    y = unit.reshape(x.shape) * gamma.reshape(by_channel) + beta.reshape(by_channel)
    return as_given(swish(y) if activation else y, channels_last)


def beside(x: Array, term: Array, channels_last: int) -> Array:
    """A term with a value for each channel, or for each sample and channel, in a shape that adds to x."""
    if term.ndim == x.ndim:
        return term
    return as_given(term.reshape(-1, term.shape[-1], *(1,) * (x.ndim - 2)), channels_last)


@operator("SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    x: Array,
    gamma: Array,
    beta: Array,
    skip: Array,
    bias: Array | None = None,
    *,
    outputs: int,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = EPSILON,
) -> tuple[Array, ...]:
    total = sum((beside(x, term, channels_last) for term in (skip, bias) if term is not None), x)
    y = group_norm(
        total, gamma, beta, activation=activation, groups=groups, channels_last=channels_last, epsilon=epsilon
    )
    return (y, total)[:outputs]


@operator("NhwcConv", domain=MICROSOFT, traits=["sums"])
def nhwc_conv(x: Array, w: Array, b: Array | None = None, **geometry: Any) -> Array:
    """The filters have their channels last too."""
    return as_given(conv(channels_first(x), channels_first(w), b, **geometry))


@operator("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Array, bias: Array) -> Array:
    value, gate = np.split(x + bias, 2, -1)
    return value * gelu(gate)


@operator("BiasAdd", domain=MICROSOFT, traits=["sums"])
def bias_add(x: Array, bias: Array, skip: Array) -> Array:
    return x + bias + skip
