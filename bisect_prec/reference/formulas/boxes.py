"""The formula of NonMaxSuppression, whose areas leave a 16-bit format long before its coordinates do."""

from typing import Any

from ..ops.detection import suppress
from ..registry import Array
from .arithmetic import Arithmetic, Term, formula


@formula("NonMaxSuppression")
def non_max_suppression(do: Arithmetic, *inputs: Term | None, center_point_box: int = 0) -> Term:
    def area(lows: Array, highs: Array) -> Term:
        sides = do("Relu", do("Sub", do.constant(highs), do.constant(lows)))
        return do("Mul", do("Gather", sides, [0], axis=1), do("Gather", sides, [1], axis=1), means="area of a box")

    def overlap_with_first(lows: Array, highs: Array) -> Array:
        shared = area(lows.clip(min=lows[0]), highs.clip(max=highs[0]))
        areas = area(lows, highs)
        both = do("Add", do("Gather", areas, [0]), areas, means="area of two boxes")
        return do("Div", shared, do("Sub", both, shared)).values[1:, 0]

    values: list[Any] = [term.values if term else None for term in inputs]
    return do.constant(suppress(overlap_with_first, center_point_box, *values))
