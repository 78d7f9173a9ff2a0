"""Linear attention, with the convolution before it and the gates around it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bisect_prec.errors import Unsupported
from bisect_prec.reference.microsoft.diffusion import as_given, channels_first
from bisect_prec.reference.ops import attention
from bisect_prec.reference.ops.activations import sigmoid, softplus, swish
from bisect_prec.reference.ops.conv import conv
from bisect_prec.reference.ops.norm import EPSILON
from bisect_prec.reference.ops.simplified_norm import simplified_layer_normalization
from bisect_prec.reference.registry import MICROSOFT, Array, operator

_LENGTH_EPSILON = 1e-12


def for_each_state(x: Array, width: int, states: int) -> Array:
    """Packed heads, each repeated for the states that share it."""
    heads = x.reshape(*x.shape[:2], -1, width)
    return np.repeat(heads, max(states // heads.shape[2], 1), 2).reshape(*x.shape[:2], -1)


@operator("LinearAttention", domain=MICROSOFT)
def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    outputs: int,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> tuple[Array, ...]:
    """Unlike the standard operator, it may have fewer queries and keys than states."""
    if state_window:
        raise Unsupported("a window of states")
    query, key = (for_each_state(x, query.shape[-1] // q_num_heads, kv_num_heads) for x in (query, key))
    return attention.linear_attention(
        *(query, key, value, past_state, decay, beta),
        kv_num_heads=kv_num_heads,
        q_num_heads=max(q_num_heads, kv_num_heads),
        scale=scale,
        update_rule=update_rule,
        outputs=outputs,
    )


def lengths_of(heads: Array) -> Array:
    return np.sqrt(np.square(heads).sum(-1, keepdims=True) + _LENGTH_EPSILON)


def delta_net_inputs(
    inputs: Sequence[Any], gate_activation: str, beta_activation: str, qk_l2_norm: int
) -> tuple[Any, ...]:
    """Those of LinearAttention, from those of GatedDeltaNet."""
    given: list[Any] = [*inputs, *[None] * 9]
    query, key, value, offsets, decay, beta, state, a_log, dt_bias = given[:9]
    if query.ndim != 4 or key is None or offsets is not None or gate_activation not in ("none", "softplus", "qwen"):
        raise Unsupported("packed sequences or heads, or a bounded decay")
    if qk_l2_norm:
        query, key = query / lengths_of(query), key / lengths_of(key)
    if gate_activation != "none":
        if decay.ndim != 3:
            raise Unsupported("a gate for each feature of a key")
        decay = -np.exp(a_log) * softplus(decay + dt_bias)
    query, key, value, decay = (x if x is None else x.reshape(*x.shape[:2], -1) for x in (query, key, value, decay))
    beta = sigmoid(beta) if beta_activation == "sigmoid" else beta
    return query, key, value, state if state is None else state.mT, decay, beta


@operator("GatedDeltaNet", domain=MICROSOFT)
def gated_delta_net(
    *inputs: Array,
    outputs: int,
    beta_activation: str = "none",
    chunk_size: int = 64,
    gate_activation: str = "none",
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
) -> tuple[Array, ...]:
    """Linear attention with its gates and norms inside, an axis for the heads, and a transposed state."""
    y, state = linear_attention(
        *delta_net_inputs(inputs, gate_activation, beta_activation, qk_l2_norm),
        outputs=2,
        kv_num_heads=inputs[2].shape[2],
        q_num_heads=inputs[0].shape[2],
        scale=scale,
        update_rule=update_rule,
    )
    return (y.reshape(inputs[2].shape), state.mT)[:outputs]


def with_history(x: Array, w: Array, past_state: Array | None, channels_last: int, dilation: int) -> Array:
    """As [batch, channel, place], after the places that the filters reach back to."""
    x = channels_first(x, channels_last)
    if past_state is None:
        return np.pad(x, ((0, 0), (0, 0), ((w.shape[2] - 1) * dilation, 0)))
    return np.concatenate([channels_first(past_state, channels_last), x], 2)


@operator("CausalConvWithState", domain=MICROSOFT)
def causal_conv_with_state(
    x: Array,
    w: Array,
    b: Array | None = None,
    past_state: Array | None = None,
    *,
    outputs: int,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: int = 1,
    state_window: int = 0,
) -> tuple[Array, ...]:
    if state_window or x.ndim != 3:
        raise Unsupported("a window of states, or more than three axes")
    history = with_history(x, w, past_state, channels_last, dilation)
    y = conv(history, w, b, group=len(w), dilations=[dilation])
    results = y if activation == "none" else swish(y), history[..., y.shape[2] :]
    return tuple(as_given(result, channels_last) for result in results[:outputs])


@operator("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(
    a: Array, dt_bias: Array, decay_scale: Array, b: Array | None = None, *, outputs: int
) -> tuple[Array, ...]:
    decay = decay_scale * softplus(a + dt_bias)
    return (decay,) if b is None else (decay, sigmoid(b))[:outputs]


@operator("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(x: Array, scale: Array, gate: Array, *, activation: str = "silu", epsilon: float = EPSILON) -> Array:
    (y,) = simplified_layer_normalization(x.reshape(-1, len(scale)), scale, epsilon=epsilon)
    return y.reshape(x.shape) * (sigmoid(gate) if activation == "sigmoid" else swish(gate))


@operator("GatedAdd", domain=MICROSOFT, traits=["sums"])
def gated_add(x: Array, y: Array, gate: Array, gate_weight: Array | None = None) -> Array:
    return x + y * (gate if gate_weight is None else sigmoid(gate @ gate_weight))
