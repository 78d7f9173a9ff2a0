"""The derivative that a user gave to `register_operator`, as a rule."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ...base.numerics.formats import widen
from ...errors import InputError
from ..registry import Array
from .rules import EVERY, Backward, BySlot, Point, Rule, sum_to


def plugin_rule(derivative: Callable[..., Any]) -> Rule:
    def rule(at: Point, *inputs: Array) -> Backward:
        arguments = widen(list(inputs))

        def backward(*given: Array | None) -> BySlot:
            pairs = zip(given, at.outputs, strict=True)
            cotangents = [np.zeros(y.shape) if g is None and y is not None else widen(g) for g, y in pairs]
            try:
                result = derivative(
                    tuple(cotangents) if len(cotangents) > 1 else cotangents[0], *arguments, **at.node.attributes
                )
                found = enumerate(result if isinstance(result, tuple) else (result,))
                return {i: sum_to(at.real(g), inputs[i].shape) for i, g in found if i in at.wanted and g is not None}
            except Exception as error:
                raise InputError(
                    f"The derivative of {at.node.op} failed at node {at.node.name}: {type(error).__name__}: {error}. "
                    "It must return the cotangent of the first input, or a tuple with one in the shape of each input."
                ) from error

        return backward

    return Rule(rule, since=0, slots=EVERY, convert=False, several=True)
