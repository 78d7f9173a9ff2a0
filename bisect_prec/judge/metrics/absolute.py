"""Each element's distance from the reference."""

from ...base.numerics.formats import Array
from .metric import ByElement
from .pair import Pair


class Absolute(ByElement):
    name = "absolute"

    @classmethod
    def default_limit(cls, relative: float) -> float:
        return 1e-3

    @staticmethod
    def errors(pair: Pair) -> Array:
        return pair.distance
