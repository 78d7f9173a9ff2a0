"""Attention with one key head per query head. Heads are laid out as (batch, head, token, feature)."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bisect_prec.errors import Unsupported
from bisect_prec.reference.ops.activations import softmax
from bisect_prec.reference.ops.linalg import matmul
from bisect_prec.reference.ops.quantize import from_grid
from bisect_prec.reference.registry import MICROSOFT, Array, operator


def split_heads(x: Array, heads: int) -> Array:
    batch, tokens, width = x.shape
    return x.reshape(batch, tokens, heads, width // heads).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    batch, heads, tokens, width = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * width)


def visible_keys(mask: Array, batch: int, keys: int) -> Array:
    """Any form of padding mask, as booleans that broadcast to (batch, head, query, key)."""
    if mask.ndim == 1 and len(mask) in (batch, 2 * batch):
        # Each sequence's end, and then perhaps its start.
        ends = mask[:batch, None]
        starts = mask[batch:, None] if len(mask) > batch else 0
        return ((starts <= np.arange(keys)) & (np.arange(keys) < ends))[:, None, None]
    if mask.ndim == 2:
        return mask[:, None, None] > 0
    if mask.ndim == 3:
        return mask[:, None] > 0
    raise Unsupported(f"a mask of shape {list(mask.shape)}, which only GPU kernels read")


def _attend(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    bias: Array | None,
    past_tokens: int,
    mask_filter_value: float,
    scale: float,
    unidirectional: int,
) -> tuple[Array, Array]:
    """The output, and the scores that went into the softmax."""
    batch, _, queries, width = query.shape
    keys = key.shape[2]
    scores = query @ key.swapaxes(2, 3) * (scale or 1 / math.sqrt(width))
    if bias is not None:
        scores += bias
    if mask is not None:
        # Padding is a finite penalty, so a row that is all padding attends as if it had none.
        scores += np.where(visible_keys(mask, batch, keys), 0.0, mask_filter_value)
    if unidirectional and queries > 1:
        if keys > past_tokens + queries:
            raise Unsupported("causal attention over more new keys than queries, which has no agreed mask")
        scores[..., np.arange(keys) > past_tokens + np.arange(queries)[:, None]] = -np.inf
    return merge_heads(softmax(scores, axis=-1) @ value), scores


@operator("Attention", domain=MICROSOFT)
def attention(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    mask_index: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    past_sequence_length: Array | None = None,
    *,
    outputs: int,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Array, ...]:
    if do_rotary or past_present_share_buffer:
        raise Unsupported("do_rotary or past_present_share_buffer, which only GPU kernels implement")
    projected = matmul(x, weights) + (0.0 if bias is None else bias)
    parts = np.split(projected, np.cumsum(qkv_hidden_sizes[:2]) if qkv_hidden_sizes else 3, axis=-1)
    query, key, value = (split_heads(part, num_heads) for part in parts)
    if past is not None:
        key, value = np.concatenate([past[0], key], axis=2), np.concatenate([past[1], value], axis=2)
    past_tokens = key.shape[2] - query.shape[2]
    y, _ = _attend(query, key, value, mask_index, attention_bias, past_tokens, mask_filter_value, scale, unidirectional)
    return (y,) if outputs == 1 else (y, np.stack([key, value]))


@operator("QAttention", domain=MICROSOFT)
def quantised_attention(
    x: Array,
    weights: Array,
    bias: Array,
    input_scale: Array,
    weight_scale: Array,
    mask_index: Array | None = None,
    input_zero_point: Array | None = None,
    weight_zero_point: Array | None = None,
    past: Array | None = None,
    *,
    outputs: int,
    **attributes: Any,
) -> tuple[Array, ...]:
    x = from_grid(x, input_scale, input_zero_point)
    weights = from_grid(weights, weight_scale, weight_zero_point)
    return attention(x, weights, bias, mask_index, past, outputs=outputs, **attributes)


def query_key_value(
    query: Array, key: Array | None, value: Array | None, bias: Array | None, heads: int
) -> list[Array]:
    """Undo any packing, split the heads and add the projections' bias."""
    if key is None:
        parts = list(query.transpose(3, 0, 2, 1, 4))
    elif value is None:
        parts = [split_heads(query, heads), *key.transpose(3, 0, 2, 1, 4)]
    elif key.ndim == 4:
        # Keys and values that come as heads are cached from an earlier step, bias included.
        query = query if bias is None else query + bias[: query.shape[-1]]
        return [split_heads(query, heads), key, value]
    else:
        parts = [split_heads(part, heads) for part in (query, key, value)]
    if bias is None:
        return parts
    width = heads * parts[0].shape[-1]
    shares = np.split(bias, [width, 2 * width])
    return [part + share.reshape(heads, 1, -1) for part, share in zip(parts, shares, strict=True)]


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    key_padding_mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_sequence_length: Array | None = None,
    cache_indirection: Array | None = None,
    *,
    outputs: int,
    num_heads: int,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Array, ...]:
    if past_sequence_length is not None or cache_indirection is not None:
        raise Unsupported("a cache buffer that is shared between steps or beams")
    query, key, value = query_key_value(query, key, value, bias, num_heads)
    past_tokens = 0
    if past_key is not None and past_value is not None:
        past_tokens = past_key.shape[2]
        key, value = np.concatenate([past_key, key], axis=2), np.concatenate([past_value, value], axis=2)
    y, scores = _attend(
        query,
        key,
        value,
        key_padding_mask,
        attention_bias,
        past_tokens,
        mask_filter_value,
        scale,
        unidirectional,
    )
    return (y, key, value, scores)[:outputs]
