"""The root mean square of error / (|ref| + size). It sees small scores lost beside large boxes."""

from typing import Any

import numpy as np

from ...base.numerics.error import finite_magnitudes
from ...base.numerics.formats import Array
from .metric import Pooled, WholeOutput
from .pair import Pair


class Rms(Pooled):
    name = "rms"

    @property
    def l2_limit(self) -> float:
        return self.limit

    def constants(self, whole: WholeOutput) -> tuple[Any, ...]:
        """The size is at least the output's own root mean square, up to 1, so that tiny probabilities may be lost."""
        squares = np.minimum(finite_magnitudes(whole.values), 1e100) ** 2
        own = float(np.sqrt(squares.mean())) if squares.size else 0.0
        return (max(whole.size, min(own, 1.0)),)

    @staticmethod
    def terms(pair: Pair, size: float) -> tuple[Array, ...]:
        return (pair.distance / (pair.magnitude + size)) ** 2, pair.counted

    @staticmethod
    def value(squares: Array, count: Array) -> Array:
        return np.asarray(np.sqrt(squares / np.maximum(count, 1)))
