"""Attention, and the operators that go with it in language models."""

import math

import numpy as np

from bisect_prec.reference.ops.activations import softmax, swish
from bisect_prec.reference.ops.conv import conv
from bisect_prec.reference.ops.linalg import matmul
from bisect_prec.reference.registry import Array, operator


def split_heads(x: Array, heads: int) -> Array:
    """[batch, time, heads * size] to [batch, heads, time, size]."""
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    batch, heads, time, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, time, heads * size)


def _grouped_product(a: Array, b: Array) -> Array:
    """a @ b, where each head of b serves several consecutive heads of a."""
    batch, heads, rows, depth = a.shape
    if heads % b.shape[1]:
        raise ValueError(f"{heads} query heads cannot share {b.shape[1]} key heads")
    stacked = a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, depth)
    return matmul(stacked, b).reshape(batch, heads, rows, b.shape[3])


@operator("Attention")
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    valid_keys: Array | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    outputs: int = 4,
) -> tuple[Array, ...]:
    packed = q.ndim == 3
    if packed:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    first_query: Array | int = 0
    if past_key is not None and past_value is not None:
        k, v = np.concatenate([past_key, k], 2), np.concatenate([past_value, v], 2)
        first_query = past_key.shape[2]
    elif valid_keys is not None:
        first_query = valid_keys.reshape(-1, 1, 1, 1) - q.shape[2]

    keys = np.arange(k.shape[2])
    ahead = keys - (first_query + np.arange(q.shape[2])[:, None])
    visible = ahead <= 0 if is_causal else np.ones(ahead.shape, bool)
    if left_window_size >= 0:
        visible &= ahead >= -left_window_size
    if right_window_size >= 0:
        visible &= ahead <= right_window_size
    if valid_keys is not None:
        visible = visible & (keys < valid_keys.reshape(-1, 1, 1, 1))
    bias = np.where(visible, 0.0 if mask is None else _additive(mask, len(keys)), -np.inf)

    scores = _grouped_product(q, k.swapaxes(2, 3))
    scores *= 1 / math.sqrt(q.shape[3]) if scale is None else scale
    capped = softcap * np.tanh(scores / softcap) if softcap > 0 else scores
    biased = capped + bias
    # A query that may see no key gives zeros, not NaN.
    weights = np.where(np.isneginf(bias).all(-1, keepdims=True), 0, softmax(biased))
    y = _grouped_product(weights, v)
    stage = (scores, capped, biased, weights)[qk_matmul_output_mode]
    return (merge_heads(y) if packed else y, k, v, stage)[:outputs]


def _additive(mask: Array, keys: int) -> Array:
    """The mask as a term to add. Keys beyond its end are hidden."""
    bias = np.atleast_1d(np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    return np.pad(bias, [*[(0, 0)] * (bias.ndim - 1), (0, keys - bias.shape[-1])], constant_values=-np.inf)


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    position_ids: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = split_heads(x, num_heads) if x.ndim == 3 else x
    if position_ids is not None:
        if (position_ids < 0).any():
            raise IndexError("a position is negative")
        cos, sin = cos[position_ids], sin[position_ids]
    cos, sin = cos[:, None], sin[:, None]
    width = rotary_embedding_dim or heads.shape[3]
    first = np.s_[..., 0:width:2] if interleaved else np.s_[..., : width // 2]
    second = np.s_[..., 1:width:2] if interleaved else np.s_[..., width // 2 : width]
    y = heads.copy()
    y[first] = cos * heads[first] - sin * heads[second]
    y[second] = sin * heads[first] + cos * heads[second]
    return merge_heads(y) if x.ndim == 3 else y


@operator("LinearAttention")
def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    outputs: int = 2,
) -> tuple[Array, ...]:
    q, k, v = (
        split_heads(query, q_num_heads),
        split_heads(key, kv_num_heads),
        split_heads(value, kv_num_heads),
    )
    gated, delta = "gated" in update_rule, "delta" in update_rule
    if (gated and decay is None) or (delta and beta is None):
        raise ValueError(f"the {update_rule} rule lacks its decay or its beta")
    retained = np.exp(split_heads(decay, kv_num_heads)) if gated and decay is not None else None
    state = np.zeros((*k.shape[:2], k.shape[3], v.shape[3])) if past_state is None else past_state
    y = np.empty((*q.shape[:3], v.shape[3]))
    for t in range(q.shape[2]):
        if retained is not None:
            state = state * retained[:, :, t, :, None]
        written = v[:, :, t, None]
        if delta and beta is not None:
            written = beta[:, t, :, None, None] * (written - k[:, :, t, None] @ state)
        state = state + k[:, :, t, :, None] * written
        y[:, :, t, None] = _grouped_product(q[:, :, t, None], state)
    return (merge_heads(y) * (scale or 1 / math.sqrt(q.shape[3])), state)[:outputs]


@operator("CausalConvWithState")
def causal_conv_with_state(
    x: Array,
    w: Array,
    b: Array | None = None,
    past_state: Array | None = None,
    *,
    activation: str = "none",
    outputs: int = 2,
) -> tuple[Array, ...]:
    past = np.zeros((*x.shape[:2], w.shape[2] - 1)) if past_state is None else past_state
    history = np.concatenate([past, x], 2)
    y = conv(history, w, b, group=len(w))
    return (y if activation == "none" else swish(y), history[..., x.shape[2] :])[:outputs]
