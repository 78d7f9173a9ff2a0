"""Rotary position embedding. The transpose of a turn is the turn by the opposite angle."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..microsoft.rotary import places_in_cache
from ..ops.attention import merge_heads, rotary_embedding, split_heads
from ..registry import MICROSOFT, Array
from .moves import gather
from .rules import Backward, BySlot, Linear, Point, derivative, renumber, sum_to, unchanged


def turn(heads: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    """Heads are [batch, head, token, feature], and the angles [batch, token, pair]."""
    return rotary_embedding(heads, cos, sin, interleaved=interleaved, rotary_embedding_dim=2 * cos.shape[-1])


def turning(
    at: Point, heads: Array, cos_cache: Array, sin_cache: Array, positions: Array | None, interleaved: int
) -> Callable[[Array], BySlot]:
    cos, sin = (at.real(cache if positions is None else cache[positions]) for cache in (cos_cache, sin_cache))
    pairs, opposite = cos.shape[-1], -sin
    first = np.s_[..., 0 : 2 * pairs : 2] if interleaved else np.s_[..., :pairs]
    second = np.s_[..., 1 : 2 * pairs : 2] if interleaved else np.s_[..., pairs : 2 * pairs]

    def by_cache(cache: Array, is_sine: bool) -> Linear:
        # (y1, y2) = cos (x1, x2) + sin (-x2, x1)
        x1, x2 = at.real(heads[first]), at.real(heads[second])
        u, v = (-x2, x1) if is_sine else (x1, x2)
        to_rows = unchanged if positions is None else gather(at, cache, positions)
        return lambda g: to_rows(sum_to((g[first] * u + g[second] * v).sum(1), cos.shape))

    return at.each(
        lambda: lambda g: turn(g, cos, opposite, interleaved),
        partial(by_cache, cos_cache, False),
        partial(by_cache, sin_cache, True),
    )


@derivative("RotaryEmbedding", slots=(0, 1, 2), convert=False)
def rotary(
    at: Point, x: Array, cos: Array, sin: Array, position_ids: Array | None = None, *, interleaved: int, num_heads: int
) -> Callable[[Array], BySlot]:
    if x.ndim == 4:
        return turning(at, x, cos, sin, position_ids, interleaved)
    inner = turning(at, split_heads(x, num_heads), cos, sin, position_ids, interleaved)
    return lambda g: {slot: h if slot else merge_heads(h) for slot, h in inner(split_heads(g, num_heads)).items()}


@derivative("RotaryEmbedding", domain=MICROSOFT, slots=(0, 2, 3), convert=False)
def microsoft_rotary(
    at: Point, x: Array, position_ids: Array, cos_cache: Array, sin_cache: Array, *, interleaved: int, num_heads: int
) -> Backward:
    at.compute()  # Refuses the modes that have no agreed meaning.
    if position_ids.ndim < 2:
        position_ids = position_ids.item() + np.arange(x.shape[-2])[None]
    heads = num_heads or x.shape[-1] // (2 * cos_cache.shape[1])
    inner = rotary(at.inner(0, 2, 3), x, cos_cache, sin_cache, position_ids, interleaved=interleaved, num_heads=heads)
    return lambda g: renumber(inner(g), 0, 2, 3)


@derivative("MRotaryEmbedding", domain=MICROSOFT, slots=(0, 2, 3), convert=False)
def multimodal_rotary(
    at: Point,
    x: Array,
    position_ids: Array,
    *caches: Array,
    mrope_section: list[int],
    mrope_layout: int,
    interleaved: int,
    num_heads: int,
) -> Backward:
    at.compute()  # Refuses a scale.
    places = places_in_cache(position_ids, mrope_section, mrope_layout)
    heads, (cos, sin) = num_heads or x.shape[-1] // (2 * sum(mrope_section)), (cache[places] for cache in caches)
    inner = rotary(at.inner(0, 2, 3), x, cos, sin, interleaved=interleaved, num_heads=heads)

    def backward(g: Array) -> BySlot:
        found = renumber(inner(g), 0, 2, 3)
        for slot in found.keys() - {0}:
            np.add.at(whole := np.zeros(caches[0].shape, at.dtype), places, found[slot])
            found[slot] = whole
        return found

    return backward
