"""Layer normalisation, fused with the sum that comes before it."""

import numpy as np

from bisect_prec.reference.ops.common import stored
from bisect_prec.reference.ops.norm import layer_normalization
from bisect_prec.reference.ops.simplified_norm import simplified_layer_normalization
from bisect_prec.reference.registry import MICROSOFT, Array, operator

DEFAULT_EPSILON = stored(1e-12)


def _residual_sum(x: Array, skip: Array, bias: Array | None) -> Array:
    return x + skip if bias is None else x + skip + bias


@operator("SkipLayerNormalization", domain=MICROSOFT, traits=["sums"])
def skip_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    outputs: int,
    epsilon: float = DEFAULT_EPSILON,
) -> tuple[Array, ...]:
    total = _residual_sum(x, skip, bias)
    return (*layer_normalization(total, gamma, beta, epsilon=epsilon), total)[:outputs]


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    bias: Array | None = None,
    *,
    outputs: int,
    epsilon: float = DEFAULT_EPSILON,
) -> tuple[Array, ...]:
    total = _residual_sum(x, skip, bias)
    y, inverse_rms = simplified_layer_normalization(total, gamma, outputs=2, epsilon=epsilon)
    return (y, np.zeros_like(inverse_rms), inverse_rms, total)[:outputs]


def _embed(table: Array, ids: Array) -> Array:
    if (ids < 0).any():
        raise IndexError(f"id {ids.min()} is negative")
    return table[ids].astype(np.float64)


# Not widened, so that only the rows in use are converted.
@operator("EmbedLayerNormalization", domain=MICROSOFT, widen=False)
def embed_layer_normalization(
    input_ids: Array,
    segment_ids: Array | None,
    word_embedding: Array,
    position_embedding: Array,
    segment_embedding: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    outputs: int,
    epsilon: float = DEFAULT_EPSILON,
    mask_index_type: int = 1,  # Only says whether the second output is there.
) -> tuple[Array, ...]:
    batch, length = input_ids.shape
    positions = np.arange(length) if position_ids is None else position_ids
    total = _embed(word_embedding, input_ids) + _embed(position_embedding, positions)
    if segment_embedding is not None and segment_ids is not None:
        total += _embed(segment_embedding, segment_ids)
    y, *_ = layer_normalization(total, gamma.astype(np.float64), beta.astype(np.float64), epsilon=epsilon)
    lengths = np.zeros(batch, np.int32) if mask is None else (mask == 1).sum(axis=1, dtype=np.int32)
    return (y, lengths, total)[:outputs]
