"""onnxruntime's forerunner of RMSNormalization, which it registers in the default domain."""

import numpy as np

from bisect_prec.reference.ops.norm import EPSILON
from bisect_prec.reference.registry import Array, operator


@operator("SimplifiedLayerNormalization", traits=["squares"])
def simplified_layer_normalization(
    x: Array,
    scale: Array,
    *,
    outputs: int = 1,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: int = 1,  # The type of the statistics, so only a rounding.
) -> tuple[Array, ...]:
    axes = tuple(range(axis % x.ndim, x.ndim))
    inverse_rms = 1 / np.sqrt(np.square(x).mean(axis=axes, keepdims=True) + epsilon)
    return (x * inverse_rms * scale, inverse_rms)[:outputs]
