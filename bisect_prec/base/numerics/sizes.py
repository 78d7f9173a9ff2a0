"""The typical size of a tensor's values, which puts errors near zero on a scale."""

from functools import lru_cache

import numpy as np

from .formats import Array

SAMPLE = 2048
# A value this far below its terms is float64's own rounding.
NOISE = 1e-13
_HUGE = 32.0
MASK_SIZE = 1e30
"""A value this large is a mask, and no data."""


@lru_cache(256)
def sample_positions(count: int, most: int = SAMPLE) -> Array | slice:
    if count <= most:
        return slice(None)
    # Golden-ratio steps fall evenly on the rows and columns of any shape, where a fixed stride would not.
    return np.sort(np.arange(most) * (5**0.5 - 1) / 2 % 1 * count).astype(np.intp)


def typical_size(reference: Array, quantile: float = 0.5) -> float:
    """The median, or another quantile, of the non-zero magnitudes, leaving out mask constants and huge columns."""
    flat = reference.reshape(-1)
    magnitudes = _usable(flat[sample_positions(flat.size)])
    if magnitudes.size < 64 and flat.size > SAMPLE:
        magnitudes = _usable(flat)
    if not magnitudes.size:
        return 1.0
    typical = _quantile(magnitudes, magnitudes.size, quantile)
    if typical <= 1:
        # Probabilities have tiny members by nature, which are not a group of their own.
        return typical
    # Values of one scale thin out evenly towards zero: the r-th smallest of n is near scale * r / n.
    # Far more small ones than that are a group of their own. The margin shrinks as r makes it surer.
    magnitudes = magnitudes[magnitudes.searchsorted(NOISE * min(typical, 1e3)) :]
    # All up to 1 are ordinary, so `small` is at least their quantile.
    if typical <= _HUGE and _quantile(magnitudes, magnitudes.searchsorted(1, "right"), quantile) >= typical / 256:
        return typical
    rank = np.arange(1, magnitudes.size + 1)
    scales = magnitudes * (magnitudes.size / rank) * 4 * 1000 ** (1 / rank)
    ordinary = magnitudes.searchsorted(max(scales.min(), _HUGE if typical > _HUGE else 1), side="right")
    small = _quantile(magnitudes, ordinary, quantile)
    return small if typical > _HUGE or small < typical / 256 else typical


def _quantile(ascending: Array, count: int | np.intp, quantile: float) -> float:
    """Of the first `count`."""
    return float(ascending.item(int((int(count) - 1) * quantile)))


def _usable(values: Array) -> Array:
    """In ascending order."""
    magnitudes = np.abs(values, dtype=np.float64) if values.dtype.kind == "f" else np.abs(values.astype(float))
    if magnitudes.size > SAMPLE:  # most are zeros, or a sample would have done
        magnitudes = magnitudes[(magnitudes > 0) & (magnitudes < MASK_SIZE)]
    magnitudes.sort()
    if not magnitudes.size or (magnitudes.item(0) > 0 and magnitudes.item(-1) < MASK_SIZE):
        return magnitudes
    return magnitudes[magnitudes.searchsorted(0, "right") : magnitudes.searchsorted(MASK_SIZE)]
