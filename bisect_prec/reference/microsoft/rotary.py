"""Rotary position embedding."""

import numpy as np

from bisect_prec.errors import Unsupported
from bisect_prec.reference.registry import MICROSOFT, Array, operator


def rotate(heads: Array, positions: Array, cos_cache: Array, sin_cache: Array, interleaved: int) -> Array:
    """Turn pairs of features in (batch, head, token, feature). Those beyond the caches' width are kept."""
    if (positions < 0).any():
        raise IndexError(f"position {positions.min()} is negative")
    cos, sin = (cache[positions][:, None].astype(np.float64) for cache in (cos_cache, sin_cache))
    pairs = cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    turned = heads.astype(np.float64)
    turned[..., first] = heads[..., first] * cos - heads[..., second] * sin
    turned[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return turned


# Not widened, so that only the caches' rows in use are converted.
@operator("RotaryEmbedding", domain=MICROSOFT, widen=False)
def rotary_embedding(
    x: Array,
    position_ids: Array,
    cos_cache: Array,
    sin_cache: Array,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,  # Only lifts a check on the sequence length.
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    if scale != 1.0:
        raise Unsupported("a scale, which onnxruntime's CPU kernel ignores")
    if rotary_embedding_dim not in (0, 2 * cos_cache.shape[1]):
        raise Unsupported("caches wider than rotary_embedding_dim, whose rows onnxruntime misreads")
    if position_ids.ndim < 2:
        position_ids = position_ids.item() + np.arange(x.shape[-2])[None]
    if x.ndim == 4:
        return rotate(x, position_ids, cos_cache, sin_cache, interleaved)
    heads = x.reshape(*x.shape[:2], num_heads or x.shape[2] // (2 * cos_cache.shape[1]), -1).swapaxes(1, 2)
    return rotate(heads, position_ids, cos_cache, sin_cache, interleaved).swapaxes(1, 2).reshape(x.shape)


def places_in_cache(position_ids: Array, sections: list[int], layout: int) -> tuple[Array, Array]:
    """An index of the caches that gives [batch, token, pair]. Each pair follows one of three streams of positions."""
    streams = np.repeat(np.arange(3), sections)
    if layout:
        streams[:] = 0
        for stream in 1, 2:
            streams[stream : 3 * sections[stream] : 3] = stream
    return np.moveaxis(position_ids[streams], 0, -1), np.arange(len(streams))


@operator("MRotaryEmbedding", domain=MICROSOFT, widen=False)
def multimodal_rotary_embedding(
    x: Array,
    position_ids: Array,
    cos_cache: Array,
    sin_cache: Array,
    *,
    mrope_section: list[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,  # The sections say it too.
    scale: float = 1.0,
) -> Array:
    places = places_in_cache(position_ids, mrope_section, mrope_layout)
    cos, sin = (cache[places].reshape(-1, sum(mrope_section)) for cache in (cos_cache, sin_cache))
    rows = np.arange(len(cos)).reshape(position_ids.shape[1:])
    return rotary_embedding(x, rows, cos, sin, interleaved=interleaved, num_heads=num_heads, scale=scale)
