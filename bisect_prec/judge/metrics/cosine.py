"""The cosine of the angle between the output and the reference."""

from typing import Any

import numpy as np

from ...base.numerics.formats import Array
from .metric import Agreement
from .pair import Pair


class Cosine(Agreement):
    """A small relative error e, at right angles to the reference, gives a cosine of 1 - e^2 / 2."""

    name = "cosine"

    @classmethod
    def default_limit(cls, relative: float) -> float:
        return 1 - relative**2 / 2

    @property
    def l2_limit(self) -> float:
        return float(self.as_error(self.limit))

    def as_error(self, value: Any) -> Any:
        return np.sqrt(2 * np.maximum(1 - value, 0))

    @staticmethod
    def terms(pair: Pair) -> tuple[Array, ...]:
        got, reference = (np.where(np.isfinite(pair.reference), x, 0) for x in (pair.got, pair.reference))
        return got * reference, got**2, reference**2, pair.distance

    @staticmethod
    def value(product: Array, got_squares: Array, reference_squares: Array, distance: Array) -> Array:
        cosine = np.nan_to_num(product / np.sqrt(got_squares) / np.sqrt(reference_squares))
        return np.select([distance == 0, np.isinf(distance)], [1, np.nan], cosine)
