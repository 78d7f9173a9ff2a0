"""What a metric sees of one output. A repro's script gets this source, so it is plain numpy."""

import numpy as np

from ...base.numerics.error import finite_magnitudes, float64_distances
from ...base.numerics.formats import Array


class Pair:
    """An output and its reference in float64. Both are zero where they do not count."""

    def __init__(
        self, got: Array, reference: Array, counted: Array | bool = True, magnitude: Array | None = None
    ) -> None:
        self.got, self.reference = got, reference
        self.counted = np.broadcast_to(counted, got.shape)
        self.distance = float64_distances(got, reference)
        self.magnitude = finite_magnitudes(reference) if magnitude is None else magnitude


def as_rows(values: Array) -> Array:
    rows = len(values) if values.ndim else 1
    return values.reshape(rows, values.size // max(rows, 1))


def row_sums(terms: Array, pair: Pair) -> Array:
    """The elements of a lone vector of classes are its rows, and they share its one term."""
    if not np.ndim(terms):
        return np.full(len(as_rows(pair.got)), terms, np.float64)
    return np.asarray(as_rows(terms).sum(1, np.float64))


def choices(pair: Pair) -> Array:
    """The positions at which the reference picks a class along the last axis."""
    return np.asarray(pair.counted.any(-1) & ~np.isnan(pair.reference).any(-1))
