"""How far each element moves in percentile rank, among the reference's values of its column."""

from typing import Any

import numpy as np

from ...base.numerics.formats import Array
from .metric import ByElement, WholeOutput
from .pair import Pair, as_rows


class Quantile(ByElement):
    name = "quantile"

    @classmethod
    def default_limit(cls, relative: float) -> float:
        return 1e-3

    def constants(self, whole: WholeOutput) -> tuple[Any, ...]:
        return (np.sort(as_rows(whole.values), 0),)

    @staticmethod
    def errors(pair: Pair, ranked: Array) -> Array:
        """`ranked` has the reference's rows of all the data, sorted in each column."""
        low, high = as_rows(np.minimum(pair.got, pair.reference)), as_rows(np.maximum(pair.got, pair.reference))
        if ranked.shape[1] != low.shape[1]:
            ranked = np.sort(as_rows(pair.reference), 0)
        # A value that is tied with others has any of their ranks, so only those strictly between count.
        between = [
            np.searchsorted(column, high[:, i], "left") - np.searchsorted(column, low[:, i], "right")
            for i, column in enumerate(ranked.T)
        ]
        shifts = np.maximum(np.array(between).T, 0).reshape(pair.got.shape) / max(len(ranked), 1)
        return np.where(np.isinf(pair.distance), np.inf, shifts)
