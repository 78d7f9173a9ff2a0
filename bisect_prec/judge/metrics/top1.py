"""The share of positions whose argmax over the last axis agrees."""

import numpy as np

from ...base.numerics.formats import Array
from .metric import Agreement
from .pair import Pair, choices


def agreements(got: Array, reference: Array) -> Array:
    """A NaN picks no class, and neither do more infinities than the reference has."""
    is_clear = ~np.isnan(got).any(-1) & ((got == np.inf).sum(-1) <= np.maximum((reference == np.inf).sum(-1), 1))
    return np.asarray(is_clear & (got.argmax(-1) == reference.argmax(-1)))


class Top1(Agreement):
    name, needs_classes, jumps = "top1", True, True

    @classmethod
    def default_limit(cls, relative: float) -> float:
        return 0.99

    @staticmethod
    def terms(pair: Pair) -> tuple[Array, ...]:
        counts = choices(pair)
        return counts & agreements(pair.got, pair.reference), counts

    @staticmethod
    def value(agreeing: Array, count: Array) -> Array:
        return np.where(count > 0, agreeing / count, 1)
