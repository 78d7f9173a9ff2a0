"""Formulas of the attention operators. Heads are laid out as [batch, head, token, feature]."""

from typing import Any

import numpy as np

from ...errors import Unsupported
from ..microsoft.attention import visible_keys
from ..microsoft.group_query import append_to_cache, as_heads, place_tokens
from ..microsoft.rotary import rotate
from ..ops import activations
from ..registry import MICROSOFT, Array
from .arithmetic import OPSET, Arithmetic, Term, formula
from .norms import softmax
from .products import matmul


def _attended(do: Arithmetic, q: Term, k: Term, v: Term, scale: float | None, *biases: Term | None) -> Term:
    shared = [head * k.shape[1] // q.shape[1] for head in range(q.shape[1])]
    k, v = (do("Gather", x, shared, axis=1) for x in (k, v))
    k, scale = do("Transpose", k, perm=[0, 1, 3, 2]), float(scale or q.shape[-1] ** -0.5)
    if "scores" in do.order.wide:
        wide = do("Mul", q, scale).values @ k.values + sum(bias.values for bias in biases if bias)
        return matmul(do, do.constant(activations.softmax(wide)), v)
    if "products" in do.order.wide:
        scores = do("MatMul", do("Mul", q, scale), k, means="score")
    else:
        scores = do("Mul", matmul(do, q, k), scale)
    for bias in filter(None, biases):
        scores = do("Add", scores, bias)
    return matmul(do, softmax(do, scores, opset=OPSET), v)


def _split(do: Arithmetic, x: Term, heads: int) -> Term:
    if len(x.shape) == 4:
        return x
    return do("Transpose", do("Reshape", x, [*x.shape[:2], heads, -1]), perm=[0, 2, 1, 3])


def _merged(do: Arithmetic, y: Term) -> Term:
    return do("Reshape", do("Transpose", y, perm=[0, 2, 1, 3]), [y.shape[0], y.shape[2], -1])


def _after(do: Arithmetic, past: Term | None, new: Term) -> Term:
    return do("Concat", past, new, axis=2) if past else new


def _hiding(do: Arithmetic, visible: Array, penalty: float = -np.inf) -> Term:
    return do.constant(np.where(visible, 0.0, penalty))


def _causal(do: Arithmetic, queries: int, keys: int, past: int) -> Term:
    return _hiding(do, np.arange(keys) <= past + np.arange(queries)[:, None])


@formula("Attention")
def attention(do: Arithmetic, q: Term, k: Term, v: Term, *more: Term | None, **how: Any) -> Any:
    mask, past_key, past_value, valid_keys = (*more, None, None, None, None)[:4]
    has_window = max(how.get("left_window_size", -1), how.get("right_window_size", -1)) >= 0
    if valid_keys or has_window or how.get("softcap"):
        raise Unsupported("this form of attention")
    is_flat, q = len(q.shape) == 3, _split(do, q, how.get("q_num_heads", 0))
    k = _after(do, past_key, _split(do, k, how.get("kv_num_heads", 0)))
    v = _after(do, past_value, _split(do, v, how.get("kv_num_heads", 0)))
    if mask and mask.values.dtype == bool:
        mask = _hiding(do, mask.values)
    if mask and (mask.shape[-1:] != k.shape[2:3] or np.isneginf(mask.values).all(-1).any()):
        raise Unsupported("a short mask, or one that hides every key")
    past = past_key.shape[2] if past_key else 0
    causal = _causal(do, q.shape[2], k.shape[2], past) if how.get("is_causal") else None
    y = _attended(do, q, k, v, how.get("scale"), mask, causal)
    return _merged(do, y) if is_flat else y, k, v


@formula("MultiHeadAttention", domain=MICROSOFT)
def multi_head(do: Arithmetic, q: Term, *more: Term | None, num_heads: int, **how: Any) -> Any:
    k, v, bias, padding, score_bias, past_key, past_value = [*more, *[None] * 7][:7]
    if not (k and v) or any(more[7:]):
        raise Unsupported("packed inputs, or a shared cache")
    if bias:
        width = q.shape[2]
        q = do("Add", q, do("Slice", bias, [0], [width]))
        if len(k.shape) == 3:
            k = do("Add", k, do("Slice", bias, [width], [2 * width]))
            v = do("Add", v, do("Slice", bias, [2 * width], [bias.shape[0]]))
    q, k, v = (_split(do, x, num_heads) for x in (q, k, v))
    k, v = _after(do, past_key, k), _after(do, past_value, v)
    if padding:
        visible = visible_keys(padding.values, q.shape[0], k.shape[2])
        padding = _hiding(do, visible, how.get("mask_filter_value", -10000.0))
    is_causal = how.get("unidirectional") and q.shape[2] > 1
    causal = _causal(do, q.shape[2], k.shape[2], past_key.shape[2] if past_key else 0) if is_causal else None
    return _merged(do, _attended(do, q, k, v, how.get("scale"), score_bias, padding, causal)), k, v


@formula("Attention", domain=MICROSOFT)
def projected(do: Arithmetic, x: Term, weights: Term, *more: Term | None, **how: Any) -> Any:
    bias, padding, past, score_bias = (*more, None, None, None, None)[:4]
    if how.get("do_rotary") or how.get("past_present_share_buffer"):
        raise Unsupported("this form of attention")
    ends = np.cumsum([0, *how.get("qkv_hidden_sizes", [weights.shape[1] // 3] * 3)]).tolist()
    all_three = matmul(do, x, weights)
    q, k, v = (do("Slice", all_three, [ends[i]], [ends[i + 1]], [2]) for i in range(3))
    cached = [do("Gather", past, do.constant(np.array(i))) for i in range(2)] if past else []
    y, k, v = multi_head(do, q, k, v, bias, padding, score_bias, *cached, **how)
    if k.shape != v.shape:
        return y
    return y, do("Concat", do("Unsqueeze", k, [0]), do("Unsqueeze", v, [0]), axis=0)


@formula("GroupQueryAttention", domain=MICROSOFT)
def group_query(do: Arithmetic, *inputs: Term | None, num_heads: int, kv_num_heads: int, **how: Any) -> Any:
    """The rotation and the cache are the operator's own, rounded once."""
    values: list[Any] = [term.values if term else None for term in (*inputs, *[None] * 4)]
    query, key, value, past_key, past_value, ends, length, cos, sin, positions, bias, *others = values
    is_special = how.get("softcap") or how.get("smooth_softmax") == 1 or how.get("sliding_window_cache")
    if is_special or not how.get("causal", 1) or any(x is not None for x in others):
        raise Unsupported("this form of attention")
    query, key, value = as_heads(query, key, value, num_heads, kv_num_heads)
    tokens, keys = query.shape[2], length.item()
    starts, lengths, angles = place_tokens(ends.reshape(-1), tokens, keys, positions)
    if how.get("do_rotary"):
        query, key = (rotate(x, angles, cos, sin, how.get("rotary_interleaved", 0)) for x in (query, key))
    caches = [do.constant(append_to_cache(*pair, starts, keys)) for pair in ((past_key, key), (past_value, value))]
    age = starts[:, None, None, None] + np.arange(tokens)[:, None] - np.arange(keys)
    window = how.get("local_window_size", -1)
    visible = (np.arange(keys) < lengths[:, None, None, None]) & (age >= 0) & (age < (keys if window < 0 else window))
    if not visible.any(-1).all():
        raise Unsupported("a token that sees no key")
    k, v = (do("Slice", cache, [0], [keys], [2]) for cache in caches)
    score_bias = None if bias is None else do.constant(bias[..., :keys])
    y = _attended(do, do.constant(query), k, v, how.get("scale"), score_bias, _hiding(do, visible))
    return _merged(do, y), *caches
