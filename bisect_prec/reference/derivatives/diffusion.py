"""The fused operators of diffusion models."""

from typing import Any

import numpy as np

from ..microsoft import diffusion as forward
from ..microsoft.diffusion import as_given, beside, channels_first
from ..ops import activations
from ..registry import MICROSOFT, Array
from .activations import gelu, swish
from .conv import conv
from .norm import group_normalization
from .rules import Backward, BySlot, Point, add, by_slot, derivative, sum_to, unchanged


@derivative("GroupNorm", domain=MICROSOFT, slots=range(3))
def group_norm(at: Point, x: Array, gamma: Array, beta: Array, *, activation: int, **how: Any) -> Backward:
    last = how["channels_last"]
    activate = at.times(swish(forward.group_norm(x, gamma, beta, activation=0, **how), 1)) if activation else unchanged
    norm = group_normalization(
        at, channels_first(x, last), gamma, beta, num_groups=how["groups"], epsilon=how["epsilon"]
    )

    def backward(g: Array) -> BySlot:
        found = by_slot(norm(channels_first(activate(g), last)))
        return {slot: h if slot else as_given(h, last) for slot, h in found.items()}

    return backward


@derivative("SkipGroupNorm", domain=MICROSOFT, slots=range(5), several=True)
def skip_group_norm(at: Point, x: Array, gamma: Array, beta: Array, *others: Array, **how: Any) -> Backward:
    terms = {slot: beside(x, term, how["channels_last"]) for slot, term in enumerate(others, 3)}
    norm = group_norm(at.inner((0, 3, 4), 1, 2), add(x, *terms.values()), gamma, beta, **how)

    def backward(g: Array, g_sum: Array | None = None) -> BySlot:
        found = by_slot(norm(g))
        found[0] = add(found.get(0), g_sum)
        for slot in at.wanted.intersection(terms):
            found[slot] = sum_to(found[0], terms[slot].shape).reshape(at.inputs[slot].shape)
        return found

    return backward


@derivative("NhwcConv", domain=MICROSOFT, slots=range(3))
def nhwc_conv(at: Point, x: Array, w: Array, b: Array | None = None, **geometry: Any) -> Backward:
    convolve = conv(at, channels_first(x), channels_first(w), b, **geometry)
    return lambda g: {slot: h if slot == 2 else as_given(h) for slot, h in convolve(channels_first(g)).items()}


@derivative("BiasSplitGelu", domain=MICROSOFT, slots=(0, 1))
def bias_split_gelu(at: Point, x: Array, bias: Array) -> Backward:
    value, gate = np.split(x + bias, 2, -1)
    by_value, by_gate = at.times(activations.gelu(gate)), at.times(value * gelu(gate, "none"))

    def backward(g: Array) -> BySlot:
        h: Array = np.concatenate([by_value(g), by_gate(g)], -1)
        return {0: h, 1: h}

    return backward


@derivative("BiasAdd", domain=MICROSOFT, slots=range(3))
def bias_add(at: Point, *terms: Array) -> Backward:
    return lambda g: {0: g, 1: g, 2: g}
