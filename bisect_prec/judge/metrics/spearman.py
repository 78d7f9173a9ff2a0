"""The mean rank correlation along the last axis, or within groups of rows."""

import numpy as np

from ...base.numerics.formats import Array
from .metric import Agreement
from .pair import Pair, choices


def centred_ranks(values: Array) -> Array:
    """Equal values share the mean of their places."""
    order, last = np.argsort(values, -1), values.shape[-1] - 1
    changes = np.diff(np.take_along_axis(np.nan_to_num(values), order, -1)) != 0
    places, edge = np.arange(last + 1), np.ones((*values.shape[:-1], 1), bool)
    starts = np.maximum.accumulate(np.where(np.concatenate([edge, changes], -1), places, 0), -1)
    ends = np.minimum.accumulate(np.where(np.concatenate([changes, edge], -1), places, last)[..., ::-1], -1)
    ranks = np.empty(values.shape)
    np.put_along_axis(ranks, order, (starts + ends[..., ::-1] - last) / 2, -1)
    return ranks


class Spearman(Agreement):
    name, needs_classes, ranks, jumps = "spearman", True, True, True

    @classmethod
    def default_limit(cls, relative: float) -> float:
        return 0.99

    @staticmethod
    def terms(pair: Pair) -> tuple[Array, ...]:
        """A reference without any order does not count. A NaN or a full tie has no correlation with one."""
        got, reference = centred_ranks(pair.got), centred_ranks(pair.reference)
        counts = choices(pair) & reference.any(-1)
        is_ordered = counts & got.any(-1) & ~np.isnan(pair.got).any(-1)
        spread = np.sqrt((got**2).sum(-1) * (reference**2).sum(-1))
        return np.where(is_ordered, (got * reference).sum(-1) / np.where(is_ordered, spread, 1), 0), counts

    @staticmethod
    def value(correlations: Array, count: Array) -> Array:
        return np.where(count > 0, correlations / count, 1)
