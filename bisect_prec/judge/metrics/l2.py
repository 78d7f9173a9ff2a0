"""The norm of the error over the norm of the reference."""

import numpy as np

from ...base.numerics.error import ratios
from ...base.numerics.formats import Array
from .metric import Pooled
from .pair import Pair


class L2(Pooled):
    name = "l2"

    @property
    def l2_limit(self) -> float:
        return float(self.as_error(self.limit))

    @staticmethod
    def terms(pair: Pair) -> tuple[Array, ...]:
        return pair.distance**2, pair.magnitude**2

    @staticmethod
    def value(noise: Array, signal: Array) -> Array:
        return np.where(np.isinf(noise), np.inf, np.sqrt(ratios(noise, signal)))
