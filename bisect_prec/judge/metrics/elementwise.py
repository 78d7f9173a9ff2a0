"""The rule of --rtol and --atol: |got - ref| <= atol + rtol * |ref|."""

from typing import TYPE_CHECKING, Any, Self

from ...base.numerics.error import ratios
from ...base.numerics.formats import Array
from ...base.phrases import rounded_up
from ...errors import InputError
from .metric import ByElement, WholeOutput
from .pair import Pair

if TYPE_CHECKING:
    from ..elementwise import Tolerance


class Elementwise(ByElement):
    """An element's error is its distance over its bound, so the limit is always 1."""

    name = "elementwise"

    @classmethod
    def parse(cls, limit: str, relative: float) -> Self:
        if limit:
            raise InputError("The elementwise metric takes its limits from --rtol and --atol.")
        return cls(1.0)

    def constants(self, whole: WholeOutput) -> tuple[Any, ...]:
        return whole.tolerance.rtol, whole.tolerance.atol_for(whole.size)

    @staticmethod
    def errors(pair: Pair, rtol: float, atol: float) -> Array:
        return ratios(pair.distance, atol + rtol * pair.magnitude)

    def passing_flags(self, value: float, tolerance: "Tolerance", scope: str) -> str | None:
        bounds = {"--rtol": tolerance.rtol, "--atol": tolerance.atol}
        return " ".join(f"{flag} {rounded_up(x * value) if x else 0:g}" for flag, x in bounds.items() if x is not None)


ELEMENTWISE = Elementwise(1.0)
