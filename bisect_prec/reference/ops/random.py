"""Random operators. Every draw is a float32 value, so the reference and the backend share it exactly.

The caller seeds `rng`, so the `seed` attribute is not read here.
"""

import numpy as np

from bisect_prec.reference.ops.activations import softmax
from bisect_prec.reference.ops.common import working_dtype
from bisect_prec.reference.registry import Array, operator

# The annotations are quoted because numpy imports its random module only on first use.


def _shared(draw: Array) -> Array:
    return np.asarray(draw, np.float32).astype(np.float64)


@operator("RandomNormal")
def random_normal(
    *,
    shape: list[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    rng: "np.random.Generator",
) -> Array:
    return _shared(mean + scale * rng.standard_normal(shape))


@operator("RandomNormalLike", widen=False)
def random_normal_like(
    x: Array,
    *,
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    rng: "np.random.Generator",
) -> Array:
    return random_normal(shape=list(x.shape), mean=mean, scale=scale, rng=rng)


@operator("RandomUniform")
def random_uniform(
    *,
    shape: list[int],
    dtype: int = 1,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    rng: "np.random.Generator",
) -> Array:
    draw = _shared(low + (high - low) * rng.random(shape))
    # Rounding must not reach the open end of the range.
    return np.where(draw == high, np.nextafter(np.float32(high), np.float32(low)), draw)


@operator("RandomUniformLike", widen=False)
def random_uniform_like(
    x: Array,
    *,
    dtype: int = 1,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    rng: "np.random.Generator",
) -> Array:
    return random_uniform(shape=list(x.shape), high=high, low=low, rng=rng)


@operator("Bernoulli", traits=["steps"])
def bernoulli(p: Array, *, dtype: int = 1, seed: float | None = None, rng: "np.random.Generator") -> Array:
    return np.asarray(rng.random(p.shape, np.float32) < p, working_dtype(dtype))


@operator("Multinomial")
def multinomial(
    logits: Array,
    *,
    dtype: int = 6,
    sample_size: int = 1,
    seed: float | None = None,
    rng: "np.random.Generator",
) -> Array:
    draws = rng.random((len(logits), sample_size), np.float32)
    classes = np.empty(draws.shape, working_dtype(dtype))
    for row, bounds in enumerate(softmax(logits).cumsum(1)):
        classes[row] = np.searchsorted(bounds, draws[row], side="right")
    return classes


@operator("Dropout", since=12, traits=["picks"])
def dropout(
    x: Array,
    ratio: Array | None = None,
    training_mode: Array | None = None,
    *,
    seed: int | None = None,
    outputs: int = 2,
    rng: "np.random.Generator",
) -> tuple[Array, ...]:
    if training_mode is None or not training_mode.item():
        return (x, np.ones(x.shape, bool))[:outputs]
    dropped = np.float64(0.5 if ratio is None else ratio.item())
    if not 0 <= dropped < 1:
        raise ValueError(f"the ratio {dropped} is outside [0, 1)")
    kept = np.asarray(rng.random(x.shape, np.float32) >= dropped)
    return (x * kept / (1 - dropped), kept)[:outputs]


@operator("Dropout", traits=["picks"])
def dropout_at_inference(x: Array, *, ratio: float = 0.5, outputs: int = 2, opset: int) -> tuple[Array, ...]:
    # These opsets leave the mask open outside training, and onnxruntime fills it with zeros.
    return (x, np.zeros(x.shape, bool if opset >= 10 else x.dtype))[:outputs]
