"""GroupQueryAttention: several query heads to each key head, over a cache with a length per sequence."""

import math

import numpy as np
from numpy.typing import DTypeLike

from bisect_prec.base.numerics.formats import widen
from bisect_prec.errors import Unsupported
from bisect_prec.reference.microsoft.attention import merge_heads, split_heads
from bisect_prec.reference.microsoft.rotary import rotate
from bisect_prec.reference.ops.common import stored
from bisect_prec.reference.ops.simplified_norm import simplified_layer_normalization
from bisect_prec.reference.registry import MICROSOFT, Array, operator

NORM_EPSILON = stored(1e-6)


def append_to_cache(past: Array | None, new: Array, starts: Array, total: int, dtype: DTypeLike = np.float64) -> Array:
    """Each sequence's cached tokens, then its new ones, then zeros up to the buffer's length."""
    batch, heads, tokens, width = new.shape
    present = np.zeros((batch, heads, total if past is None else max(total, past.shape[2]), width), dtype)
    for sequence, start in enumerate(starts):
        if past is not None:
            present[sequence, :, :start] = past[sequence, :, :start]
        present[sequence, :, start : start + tokens] = new[sequence]
    return present


def _resident(length: int, capacity: int, window: int) -> int:
    """How many of the latest tokens a window-sized cache holds. It drops capacity - window + 1 at a time."""
    if not 0 < window <= capacity:
        raise ValueError(f"a cache for {capacity} tokens cannot hold a window of {window}")
    dropped = capacity - window + 1
    return length - dropped * max(math.ceil((length - capacity) / dropped), 0)


def from_window(cache: Array, lengths: Array, total: int, window: int) -> Array:
    """A window-sized cache with each token at its place in the sequence, and zeros for the others."""
    whole = np.zeros((*cache.shape[:2], total, cache.shape[3]), cache.dtype)
    for sequence, length in enumerate(lengths.tolist()):
        held = _resident(length, cache.shape[2], window)
        whole[sequence, :, length - held : length] = cache[sequence, :, :held]
    return whole


def _to_window(whole: Array, lengths: Array, capacity: int, window: int) -> Array:
    cache = np.zeros((*whole.shape[:2], capacity, whole.shape[3]))
    for sequence, length in enumerate(lengths.tolist()):
        held = _resident(length, capacity, window)
        cache[sequence, :, :held] = whole[sequence, :, length - held : length]
    return cache


def normalized(x: Array, weight: Array | None, epsilon: float) -> Array:
    return x if weight is None else simplified_layer_normalization(widen(x), widen(weight), epsilon=epsilon)[0]


def _softmax_with_sink(scores: Array, sink: Array | float) -> Array:
    """exp(score) / (exp(sink) + sum of exp(score)). A sink of -inf gives the plain softmax."""
    largest = np.maximum(scores.max(axis=-1, keepdims=True), sink)
    weights = np.exp(scores - largest)
    return weights / (weights.sum(axis=-1, keepdims=True) + np.exp(sink - largest))


def as_heads(query: Array, key: Array | None, value: Array | None, num_heads: int, kv_num_heads: int) -> list[Array]:
    if key is None or value is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        return np.split(packed, [num_heads, num_heads + kv_num_heads], axis=1)
    return [split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)]


def place_tokens(seqlens_k: Array, tokens: int, total: int, position_ids: Array | None) -> tuple[Array, Array, Array]:
    """Where each sequence's new tokens start, its length, and the tokens' rows in the rotary caches."""
    # A first prompt starts at 0 and may be padded on the right. Later tokens end at their sequence's end.
    lengths, is_prompt = seqlens_k.astype(np.int64) + 1, tokens == total
    starts = np.zeros_like(lengths) if is_prompt else lengths - tokens
    if (starts < 0).any() or (lengths < 1).any() or (lengths > total).any():
        raise ValueError(f"seqlens_k does not fit {tokens} new tokens of {total} in all")
    positions = starts[:, None] + np.arange(tokens)
    if position_ids is None:
        return starts, lengths, positions
    return starts, lengths, positions + position_ids.flat[0] if is_prompt else position_ids


def weigh_keys(
    scores: Array, starts: Array, lengths: Array, head_sink: Array | None, causal: int, window: int, smooth_softmax: int
) -> Array:
    """The softmax of the scores, over the keys that each query may see."""
    tokens, total = scores.shape[2:]
    visible = np.arange(total) < lengths[:, None, None, None]
    if causal:
        age = starts[:, None, None, None] + np.arange(tokens)[:, None] - np.arange(total)
        visible = visible & (age >= 0) & (age < (window if window >= 0 else total))
    sink: Array | float = 0.0 if smooth_softmax == 1 else -np.inf
    if head_sink is not None:
        sink = head_sink.astype(scores.dtype)[:, None, None]
    weights = _softmax_with_sink(np.where(visible, scores, -np.inf), sink)
    # A padding token's window can lie wholly past the end of its sequence.
    return np.where(visible.any(axis=-1, keepdims=True), weights, 0.0)


# Not widened, so that only the rotary caches' rows in use are converted.
@operator("GroupQueryAttention", domain=MICROSOFT, widen=False)
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    seqlens_k: Array,
    total_sequence_length: Array,
    cos_cache: Array | None = None,
    sin_cache: Array | None = None,
    position_ids: Array | None = None,
    attention_bias: Array | None = None,
    head_sink: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm_weight: Array | None = None,
    k_norm_weight: Array | None = None,
    query_seqlens: Array | None = None,
    *,
    outputs: int,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    qk_norm_epsilon: float = NORM_EPSILON,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: str = "NONE",
) -> tuple[Array, ...]:
    if k_quant_type != "NONE" or v_quant_type != "NONE" or k_scale is not None or v_scale is not None:
        raise Unsupported("a quantised cache")
    if query_seqlens is not None:
        raise Unsupported("query_seqlens")
    if qk_output or outputs > 3:
        raise Unsupported("the scores as an output")
    query, key, value = as_heads(query, key, value, num_heads, kv_num_heads)
    batch, _, tokens, width = query.shape
    if key.shape[2] != tokens:
        raise Unsupported("a different number of new keys than of queries")

    total = total_sequence_length.item()
    starts, lengths, angles = place_tokens(seqlens_k.reshape(batch), tokens, total, position_ids)
    query = normalized(query, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    key = normalized(key, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        query, key = (rotate(x, angles, cos_cache, sin_cache, rotary_interleaved) for x in (query, key))
    capacity = 0
    if sliding_window_cache:
        if past_key is None or past_value is None:
            raise ValueError("sliding_window_cache needs past_key and past_value")
        capacity = past_key.shape[2]
        past_key, past_value = (from_window(x, starts, total, local_window_size) for x in (past_key, past_value))
    present_key = append_to_cache(past_key, key, starts, total)
    present_value = append_to_cache(past_value, value, starts, total)

    # Heads that share a key head are stacked along the token axis, so no key is copied.
    grouped = query.astype(np.float64).reshape(batch, kv_num_heads, -1, width)
    scores = (grouped @ present_key[:, :, :total].swapaxes(2, 3)).reshape(batch, num_heads, tokens, total)
    scores *= scale or 1 / math.sqrt(width)
    if softcap > 0:
        scores = softcap * np.tanh(scores / softcap)
    if attention_bias is not None:
        scores += attention_bias[..., :total].astype(np.float64)

    weights = weigh_keys(scores, starts, lengths, head_sink, causal, local_window_size, smooth_softmax)
    y = weights.reshape(batch, kv_num_heads, -1, total) @ present_value[:, :, :total]
    if capacity:
        present_key, present_value = (
            _to_window(x, lengths, capacity, local_window_size) for x in (present_key, present_value)
        )
    return (merge_heads(y.reshape(batch, num_heads, tokens, -1)), present_key, present_value)[:outputs]
