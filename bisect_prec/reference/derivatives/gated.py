"""Linear attention, with the convolution before it and the gates around it."""

import math
from typing import Any

import numpy as np

from ...errors import Unsupported
from ..microsoft import gated as forward
from ..microsoft.diffusion import as_given, channels_first
from ..ops import activations
from ..ops import conv as convolutions
from ..ops.attention import merge_heads, split_heads
from ..ops.simplified_norm import simplified_layer_normalization
from ..registry import MICROSOFT, Array
from .activations import logistic, swish
from .conv import conv
from .norm import dividing, rms_normalization
from .rules import Backward, BySlot, Linear, Point, by_slot, derivative, filled, sum_to, unchanged


@derivative("LinearAttention", slots=range(6), several=True)
@derivative("LinearAttention", domain=MICROSOFT, slots=range(6), several=True)
def linear_attention(
    at: Point,
    *inputs: Array,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float,
    update_rule: str,
    state_window: int = 0,
) -> Backward:
    # For each token: kept = state exp(decay), new = beta (v - k kept), state = kept + k new, and y = q state.
    if state_window:
        raise Unsupported("a window of states")
    query, key, value, past, decay, beta = filled(inputs, 6)
    (batch, tokens, _), width, is_delta = query.shape, query.shape[2] // q_num_heads, "delta" in update_rule
    scale = scale or 1 / math.sqrt(width)

    def by_state(x: Array) -> Array:
        """As [batch, token, state, head of that state, width]."""
        return forward.for_each_state(x, width, kv_num_heads).reshape(batch, tokens, kv_num_heads, -1, width)

    def as_packed(g: Array, like: Array) -> Array:
        return g.reshape(batch, tokens, like.shape[2] // width, -1, width).sum(3).reshape(like.shape)

    q, k, v = by_state(query), by_state(key), value.reshape(batch, tokens, kv_num_heads, 1, -1)
    decays = split_heads(decay, kv_num_heads) if "gated" in update_rule else np.zeros((1, 1, tokens, 1), at.dtype)
    rates = beta[..., None, None] if is_delta else np.ones((1, tokens, 1, 1, 1), at.dtype)
    state = np.zeros((batch, kv_num_heads, width, v.shape[4]), at.dtype) if past is None else past
    tape = []
    for t in range(tokens):
        kept = state * np.exp(decays[:, :, t, :, None])
        missing = v[:, t] - k[:, t] @ kept if is_delta else v[:, t]
        state = kept + k[:, t].mT * rates[:, t] * missing
        tape.append((kept, missing, state))

    def backward(g: Array, g_state: Array | None = None) -> BySlot:
        g = scale * g.reshape(*q.shape[:4], -1)
        h = np.zeros_like(state) if g_state is None else g_state
        g_q, g_k, g_v, g_beta = np.zeros_like(q), np.zeros_like(k), np.zeros_like(v), np.zeros_like(v[..., 0, 0])
        g_decay = np.zeros((batch, kv_num_heads, tokens, width), at.dtype)
        for t, (kept, missing, after) in reversed(list(enumerate(tape))):
            g_q[:, t] = g[:, t] @ after.mT
            h = h + q[:, t].mT @ g[:, t]
            g_new = k[:, t] @ h
            g_k[:, t], g_v[:, t] = rates[:, t] * missing @ h.mT, rates[:, t] * g_new
            if is_delta:
                g_beta[:, t] = (g_new * missing).sum((2, 3))
                g_k[:, t] -= g_v[:, t] @ kept.mT
                h = h - k[:, t].mT * g_v[:, t]
            g_decay[:, :, t] = (h * kept).sum(3)
            h = h * np.exp(decays[:, :, t, :, None])
        found = {0: as_packed(g_q, query), 1: as_packed(g_k, key), 2: g_v.reshape(value.shape), 3: h, 5: g_beta}
        return found | ({4: merge_heads(sum_to(g_decay, decays.shape))} if "gated" in update_rule else {})

    return backward


@derivative("GatedDeltaNet", domain=MICROSOFT, slots=range(9), several=True)
def gated_delta_net(
    at: Point,
    *inputs: Array,
    gate_activation: str,
    beta_activation: str,
    qk_l2_norm: int,
    scale: float,
    update_rule: str,
) -> Backward:
    plain = forward.delta_net_inputs(inputs, gate_activation, beta_activation, qk_l2_norm)
    query, key, value, _, decay, beta, _, a_log, dt_bias = filled(inputs, 9)
    attend = linear_attention(
        at, *plain, kv_num_heads=value.shape[2], q_num_heads=query.shape[2], scale=scale, update_rule=update_rule
    )

    def backward(g: Array, g_state: Array | None = None) -> BySlot:
        found = by_slot(attend(g, g_state if g_state is None else g_state.mT))
        found[6] = found.pop(3).mT
        for slot, x in (0, query), (1, key), (2, value), (4, decay):
            if slot in found:
                found[slot] = found[slot].reshape(x.shape)
        for slot, heads in enumerate((query, key) if qk_l2_norm else ()):
            lengths = forward.lengths_of(heads)
            found[slot] = dividing(at, heads, lengths, heads / lengths, -1)(found[slot])
        if gate_activation != "none" and 4 in found:
            found[7] = found[4] * plain[4]
            found[4] = found[8] = found[4] * -np.exp(a_log) * activations.sigmoid(decay + dt_bias)
        if beta_activation == "sigmoid":
            found[5] = found[5] * logistic(beta)
        return found

    return backward


@derivative("CausalConvWithState", slots=range(4), several=True)
@derivative("CausalConvWithState", domain=MICROSOFT, slots=range(4), several=True)
def causal_conv_with_state(
    at: Point, *inputs: Array, activation: str, channels_last: int = 0, dilation: int = 1, state_window: int = 0
) -> Backward:
    x, w, b, past = filled(inputs, 4)
    if state_window or x.ndim != 3:
        raise Unsupported("a window of states, or more than three axes")
    history, reach = forward.with_history(x, w, past, channels_last, dilation), (w.shape[2] - 1) * dilation
    geometry: dict[str, Any] = {"group": len(w), "dilations": [dilation]}
    convolve = conv(at.inner((0, 3), 1, 2), history, w, b, **geometry)
    activate: Linear = unchanged
    if activation != "none":
        activate = at.times(swish(convolutions.conv(history, w, b, **geometry), 1))

    def backward(g: Array, g_state: Array | None = None) -> BySlot:
        found = dict(convolve(activate(channels_first(g, channels_last))))
        if 0 in found:
            if g_state is not None:
                before = history.shape[2] - reach
                found[0] = found[0] + np.pad(channels_first(g_state, channels_last), ((0, 0), (0, 0), (before, 0)))
            found[3], found[0] = (as_given(h, channels_last) for h in np.split(found[0], [reach], 2))
        return found

    return backward


@derivative("LinearAttentionGate", domain=MICROSOFT, slots=range(4), several=True)
def linear_attention_gate(at: Point, a: Array, dt_bias: Array, decay_scale: Array, b: Array | None = None) -> Backward:
    slope = decay_scale * activations.sigmoid(a + dt_bias)
    by_decay = at.slopes(lambda: slope, lambda: slope, lambda: activations.softplus(a + dt_bias))
    by_beta = unchanged if b is None else at.times(logistic(b))
    return lambda g, g_beta=None: by_decay(g) | ({} if g_beta is None else {3: by_beta(g_beta)})


@derivative("GatedRMSNorm", domain=MICROSOFT, slots=range(3))
def gated_rms_norm(at: Point, x: Array, scale: Array, gate: Array, *, activation: str, epsilon: float) -> Backward:
    rows = x.reshape(-1, len(scale))
    (normal,) = simplified_layer_normalization(rows, scale, epsilon=epsilon)
    norm = rms_normalization(at.inner(0, 1), rows, scale, axis=-1, epsilon=epsilon)
    is_sigmoid = activation == "sigmoid"
    opened = at.times(activations.sigmoid(gate) if is_sigmoid else activations.swish(gate))
    by_gate = at.times(normal.reshape(x.shape) * (logistic(gate) if is_sigmoid else swish(gate, 1)))

    def backward(g: Array) -> BySlot:
        found = by_slot(norm(opened(g).reshape(rows.shape)))
        return {slot: h if slot else h.reshape(x.shape) for slot, h in found.items()} | {2: by_gate(g)}

    return backward


@derivative("GatedAdd", domain=MICROSOFT, slots=range(4))
def gated_add(at: Point, x: Array, y: Array, gate: Array, weight: Array | None = None) -> Backward:
    if weight is None:
        return at.slopes(lambda: 1, lambda: gate, lambda: y)
    by_y, by_product = at.times(activations.sigmoid(gate @ weight)), at.times(logistic(gate @ weight))

    def backward(g: Array) -> BySlot:
        h = by_product((g * y).sum(-1, keepdims=True))
        return {0: g, 1: by_y(g), 2: h * weight[:, 0], 3: (h * gate)[..., None]}

    return backward
