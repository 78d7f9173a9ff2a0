"""Signal to noise in decibels: the relative L2 error on another scale."""

from typing import Any

import numpy as np

from ...base.numerics.error import ratios
from ...base.numerics.formats import Array
from .l2 import L2


class Sqnr(L2):
    name, is_score = "sqnr", True

    @classmethod
    def default_limit(cls, relative: float) -> float:
        return float(-20 * np.log10(relative or 1e-30))

    @staticmethod
    def value(noise: Array, signal: Array) -> Array:
        return np.where(np.isinf(noise), -np.inf, -10 * np.log10(ratios(noise, signal)))

    def as_error(self, value: Any) -> Any:
        return np.power(10.0, -value / 20)

    def passing_limit(self, value: float) -> float | None:
        return float(np.floor(value * 10) / 10) if value >= 0 else None
