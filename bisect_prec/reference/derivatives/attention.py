"""Attention. The operators differ in their masks, which reach the derivative only through the softmax's
weights, and in how they lay out heads and caches, which only moves elements."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...graph.model import Value
from ..microsoft import attention as microsoft
from ..microsoft import group_query
from ..ops import attention as standard
from ..ops.attention import merge_heads, split_heads
from ..ops.linalg import for_blas
from ..registry import MICROSOFT, Array
from .activations import probabilities, through_softmax
from .linalg import matmul
from .moves import routes
from .norm import rms_normalization
from .rotary import turn, turning
from .rules import Backward, BySlot, Point, add, by_slot, derivative, filled, finite, renumber, sum_to

Maybe = Array | None
# The tensors between the two products, in the order of qk_matmul_output_mode.
SCORES, CAPPED, BIASED, WEIGHTS = range(4)


def _stacked(x: Array, like: Array) -> Array:
    """Heads that share a key head go one after another along the token axis, so that no key is copied."""
    return for_blas(x.reshape(*like.shape[:2], -1, x.shape[3]))


def _scores(q: Array, k: Array, scale: float) -> Array:
    return (_stacked(q * scale, k) @ k.swapaxes(2, 3)).reshape(*q.shape[:3], -1)


def _attend(
    at: Point, q: Array, k: Array, v: Array, p: Array, scale: float, softcap: float = 0
) -> Callable[..., BySlot]:
    """For p v, with p = softmax(cap(scale q k^T) + bias), by q, k, v and the bias. It also takes the cotangents
    of the tensors between the products."""
    q, k, v, p = (for_blas(at.real(x)) for x in (q, k, v, p))
    cap = at.times(1 / np.cosh(_scores(q, k, scale) / softcap) ** 2) if softcap > 0 else None

    def backward(g: Array, stages: dict[int, Maybe]) -> BySlot:
        found, rows = {}, _stacked(g, k)
        if 2 in at.wanted:
            found[2] = _stacked(p, k).swapaxes(2, 3) @ rows
        if at.wanted - {2}:
            h = add((rows @ v.swapaxes(2, 3)).reshape(p.shape), stages.get(WEIGHTS))
            found[3] = h = add(through_softmax(h, p), stages.get(BIASED))
            h = add(h, stages.get(CAPPED))
            h = _stacked(add(cap(h) if cap else h, stages.get(SCORES)), k)
            if 0 in at.wanted:
                found[0] = (h @ k).reshape(q.shape) * scale
            if 1 in at.wanted:
                found[1] = h.swapaxes(2, 3) @ _stacked(q, k) * scale
        return found

    return backward


def _resized(g: Array, axis: int, length: int) -> Array:
    """Cropped, or padded with zeros at the end."""
    if g.shape[axis] >= length:
        return np.split(g, [length], axis)[0]
    return np.pad(g, [(0, (length - size) * (i == axis)) for i, size in enumerate(g.shape)])


@derivative("Attention", slots=range(6), several=True)
def attention(at: Point, q: Array, *others: Any, qk_matmul_output_mode: int, **attributes: Any) -> Backward:
    _, k, v, p = standard.attention(q, *others, qk_matmul_output_mode=WEIGHTS, **attributes)
    is_packed, heads = q.ndim == 3, p.shape[1]
    q = split_heads(q, heads) if is_packed else q
    scale = 1 / math.sqrt(q.shape[3]) if attributes["scale"] is None else attributes["scale"]
    core = _attend(at.inner(0, (1, 4), (2, 5), 3), q, k, v, finite(p), scale, attributes["softcap"])
    cached = k.shape[2] - others[0].shape[-2]

    def backward(g: Array, g_key: Maybe = None, g_value: Maybe = None, g_stage: Maybe = None) -> BySlot:
        found = core(split_heads(g, heads) if is_packed else g, {qk_matmul_output_mode: g_stage})
        for slot, present in ((1, g_key), (2, g_value)):
            if slot in found:
                found[slot + 3], found[slot] = np.split(add(found[slot], present), [cached], 2)
        if 3 in at.wanted:
            found[3] = found[3][..., : np.atleast_1d(others[2]).shape[-1]]
        return {slot: merge_heads(h) if is_packed and slot < 3 else h for slot, h in found.items()}

    return backward


@derivative("MultiHeadAttention", domain=MICROSOFT, slots=(0, 1, 2, 3, 5, 6, 7), several=True)
def multi_head(at: Point, *inputs: Any, num_heads: int, scale: float = 0.0, **attributes: Any) -> Callable[..., BySlot]:
    *_, scores = microsoft.multi_head_attention(*inputs, outputs=4, num_heads=num_heads, scale=scale, **attributes)
    given = filled(inputs, 8)

    def lay_out(x: list[Value]) -> list[Array]:
        q, k, v = microsoft.query_key_value(x[0], x[1], x[2], x[3], num_heads)
        return [q, k, v] if x[6] is None else [q, np.concatenate([x[6], k], 2), np.concatenate([x[7], v], 2)]

    q, k, v = lay_out(given)
    # A missing key or value is packed into the input before it.
    keys = 0 if given[1] is None else 1
    inner = at.inner((0, 3), (keys, 3, 6), (keys if given[2] is None else 2, 3, 7), 5)
    core = _attend(inner, q, k, v, probabilities(scores, -1), scale or 1 / math.sqrt(q.shape[3]))
    to_inputs = routes(at, lay_out, given, (0, 1, 2, 3, 6, 7))
    # A causal mask overwrites the scores that it hides.
    shown = scores > -np.inf if len(at.outputs) > 3 else None

    def backward(g: Array, g_key: Maybe = None, g_value: Maybe = None, g_scores: Maybe = None) -> BySlot:
        found = core(split_heads(g, num_heads), {BIASED: None if g_scores is None else g_scores * shown})
        moved = to_inputs(found.get(0), add(found.get(1), g_key), add(found.get(2), g_value))
        return moved | ({5: found[3]} if 5 in at.wanted else {})

    return backward


@derivative("Attention", domain=MICROSOFT, slots=(0, 1, 2, 4, 5), several=True)
def projected_attention(
    at: Point,
    x: Array,
    weights: Array,
    bias: Maybe = None,
    mask_index: Maybe = None,
    past: Maybe = None,
    attention_bias: Maybe = None,
    past_sequence_length: Maybe = None,
    *,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> Backward:
    if do_rotary or past_present_share_buffer:
        at.refuse(*at.wanted)
    projected = add((x.reshape(-1, x.shape[2]) @ weights).reshape(*x.shape[:2], -1), bias)
    parts = np.split(projected, np.cumsum(qkv_hidden_sizes[:2]) if qkv_hidden_sizes else 3, -1)
    caches = () if past is None else past
    inner = at.inner(*[(0, 1, 2)] * 3, (), (), 5, 4, 4)
    attend = multi_head(inner, *parts, None, mask_index, attention_bias, *caches, **attributes)
    project = matmul(at, x, weights)

    def backward(g: Array, g_present: Maybe = None) -> BySlot:
        found = attend(g, *(() if g_present is None else g_present))
        result = {5: found[5]} if 5 in at.wanted else {}
        if 4 in at.wanted:
            result[4] = np.stack([found[6], found[7]])
        if 0 in inner.wanted:
            result[2] = np.concatenate([found[0], found[1], found[2]], -1)
            result |= project(result[2])
        return result

    return backward


@derivative(
    "GroupQueryAttention", domain=MICROSOFT, slots=(*range(5), 7, 8, 10, 11, 14, 15), convert=False, several=True
)
def group_query_attention(
    at: Point,
    *inputs: Any,
    num_heads: int,
    kv_num_heads: int,
    causal: int,
    do_rotary: int,
    local_window_size: int,
    q_norm_epsilon: float,
    k_norm_epsilon: float,
    qk_norm_epsilon: float,
    rotary_interleaved: int,
    scale: float,
    sliding_window_cache: int,
    smooth_softmax: int,
    softcap: float,
) -> Backward:
    at.refuse(11)
    at.compute()  # Refuses the modes that only GPU kernels have.
    seqlens_k, total_length, cos_cache, sin_cache, position_ids, bias, head_sink = filled(inputs[5:], 7)

    def as_heads(x: Sequence[Value]) -> list[Array]:
        return group_query.as_heads(x[0], x[1], x[2], num_heads, kv_num_heads)

    new = [at.real(x) for x in as_heads(inputs)]
    total, tokens = total_length.item(), new[0].shape[2]
    starts, lengths, angles = group_query.place_tokens(seqlens_k.ravel(), tokens, total, position_ids)

    def in_full(cache: Maybe, held: Array) -> Maybe:
        if cache is None or not sliding_window_cache:
            return cache
        return group_query.from_window(cache, held, total, local_window_size)

    def cached(x: Sequence[Value]) -> list[Array]:
        """From new keys and values, and then past ones."""
        return [group_query.append_to_cache(in_full(x[i + 2], starts), x[i], starts, total, x[i].dtype) for i in (0, 1)]

    # A missing key and value are packed into the query.
    keys, values = (0, 0) if inputs[1] is None else (1, 2)
    sources, norms = ((0, 14), (keys, 15)), {}
    for i, weight in enumerate(filled(inputs[14:], 2)):
        if weight is not None:
            epsilon = (q_norm_epsilon, k_norm_epsilon)[i] or qk_norm_epsilon
            norms[i] = rms_normalization(at.inner(*sources[i]), new[i], at.real(weight), axis=-1, epsilon=epsilon)
            new[i] = at.real(group_query.normalized(new[i], weight, epsilon))
    q, key = new[:2]
    turns = {}
    if do_rotary:
        for i, source in enumerate(sources):
            turns[i] = turning(at.inner(source, 7, 8), new[i], cos_cache, sin_cache, angles, rotary_interleaved)
        q, key = (turn(x, at.real(cos_cache[angles]), at.real(sin_cache[angles]), rotary_interleaved) for x in (q, key))
    parts = [key, new[2], *inputs[3:5]]
    k, v = cached(parts)
    scale = scale or 1 / math.sqrt(q.shape[3])
    scores = _scores(q, k[:, :, :total], scale)
    scores = softcap * np.tanh(scores / softcap) if softcap > 0 else scores
    scores = scores if bias is None else scores + at.real(bias[..., :total])
    p = finite(group_query.weigh_keys(scores, starts, lengths, head_sink, causal, local_window_size, smooth_softmax))
    inner = at.inner((0, 7, 8, 14), (keys, 3, 7, 8, 15), (values, 4), 10)
    core = _attend(inner, q, k[:, :, :total], v[:, :, :total], p, scale, softcap)
    from_cache = routes(at.inner((keys, 7, 8, 15), values, 3, 4), cached, parts, range(4))
    from_heads = routes(at, as_heads, inputs[:3], range(3))

    def backward(g: Array, *presents: Maybe) -> BySlot:
        found = core(split_heads(g, num_heads), {})
        buffers = [_resized(found[i], 2, k.shape[2]) if i in found else None for i in (1, 2)]
        moved = from_cache(*(add(buffers[i], in_full(filled(presents, 2)[i], lengths)) for i in (0, 1)))
        heads, result = [found.get(0), moved.get(0), moved.get(1)], {3: moved.get(2), 4: moved.get(3)}
        for i, back in turns.items():
            turned = {} if heads[i] is None else renumber(back(heads[i]), 0, 7, 8)  # type: ignore[arg-type]
            heads[i] = turned.pop(0, None)
            result |= {slot: add(h, result.get(slot)) for slot, h in turned.items()}
        for i, norm in norms.items():
            normed = {} if heads[i] is None else by_slot(norm(heads[i]))
            heads[i], result[14 + i] = normed.get(0), normed.get(1)
        if 10 in at.wanted:
            result[10] = _resized(sum_to(found[3], (*bias.shape[:3], total)), 3, bias.shape[3])
        return {slot: h for slot, h in (result | from_heads(*heads)).items() if h is not None}

    return backward
