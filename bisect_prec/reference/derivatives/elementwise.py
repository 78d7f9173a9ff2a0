"""Arithmetic, choices and casts, element by element."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..ops.common import is_float, working_dtype
from ..registry import Array, Function
from .rules import EVERY, Backward, Point, derivative, unchanged

SLOPES: dict[str, Callable[..., Any]] = {}
"""f'(x) for each function of one tensor. Fused and recurrent operators look their activations up here."""


def slope(name: str) -> Callable[[Function], Function]:
    """Register f'(x, **attributes) as the derivative of a function of one tensor."""

    def register(function: Function) -> Function:
        SLOPES[name] = function
        derivative(name, stacks=True)(lambda at, x, **attributes: at.times(function(x, **attributes)))
        return function

    return register


UNARY: dict[str, Callable[[Array], Any]] = {
    "Abs": np.sign,
    "Acos": lambda x: -1 / np.sqrt((1 - x) * (1 + x)),
    "Acosh": lambda x: 1 / np.sqrt((x - 1) * (x + 1)),
    "Asin": lambda x: 1 / np.sqrt((1 - x) * (1 + x)),
    "Asinh": lambda x: 1 / np.hypot(x, 1),
    "Atan": lambda x: 1 / (1 + x * x),
    "Atanh": lambda x: 1 / ((1 - x) * (1 + x)),
    "Cos": lambda x: -np.sin(x),
    "Cosh": np.sinh,
    "Erf": lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x),
    "Exp": np.exp,
    "Log": np.reciprocal,
    "Neg": lambda x: -1,
    "Reciprocal": lambda x: -1 / x / x,
    "Sin": np.cos,
    "Sinh": np.cosh,
    "Sqrt": lambda x: 0.5 / np.sqrt(x),
    "Tan": lambda x: 1 / np.cos(x) ** 2,
    "Tanh": lambda x: 1 / np.cosh(x) ** 2,  # 1 - tanh^2 cancels in the tails.
}
for _name, _function in UNARY.items():
    slope(_name)(_function)


@derivative("Add", "Sum", slots=EVERY, convert=False, stacks=True)
def total(at: Point, *terms: Array) -> Backward:
    return at.each(*[lambda: unchanged] * len(terms))


@derivative("Mean", slots=EVERY, convert=False, stacks=True)
def mean(at: Point, *terms: Array) -> Backward:
    return lambda g: dict.fromkeys(at.wanted, g / len(terms))


@derivative("Sub", slots=(0, 1), convert=False, stacks=True)
def sub(at: Point, a: Array, b: Array) -> Backward:
    return at.each(lambda: unchanged, lambda: np.negative)


@derivative("Mul", slots=(0, 1), convert=False, stacks=True)
def mul(at: Point, a: Array, b: Array) -> Backward:
    return at.slopes(lambda: b, lambda: a)


@derivative("Div", slots=(0, 1), stacks=True)
def div(at: Point, a: Array, b: Array) -> Backward:
    return at.slopes(lambda: 1 / b, lambda: -(a / b) / b)


@derivative("Mod", slots=(0, 1))
def mod(at: Point, a: Array, b: Array, *, fmod: int) -> Backward:
    # a - b n, where n is a / b rounded toward zero or down.
    return at.each(lambda: unchanged, lambda: at.times(-(np.trunc if fmod else np.floor)(a / b)))


@derivative("Pow", slots=(0, 1), stacks=True)
def power(at: Point, x: Array, y: Array) -> Backward:
    # For a Python number, numpy knows that the powers 1 and 2 need no pow().
    base, exponent = at.real(x), float(y.item()) if y.size == 1 else at.real(y)
    return at.slopes(lambda: exponent * base ** (exponent - 1), lambda: base**exponent * np.log(base))


def _extreme(choose: np.ufunc, at: Point, *terms: Array) -> Backward:
    """Terms that tie share the cotangent."""
    y = choose.reduce(np.broadcast_arrays(*terms))
    ties = at.real(sum(term == y for term in terms))
    return at.slopes(*(partial(np.divide, term == y, ties) for term in terms))


derivative("Max", slots=EVERY)(partial(_extreme, np.maximum))
derivative("Min", slots=EVERY)(partial(_extreme, np.minimum))


@derivative("Where", slots=(1, 2), convert=False, stacks=True)
def where(at: Point, condition: Array, x: Array, y: Array) -> Backward:
    return lambda g: {i: np.where(condition, g, 0) if i == 1 else np.where(condition, 0, g) for i in at.wanted}


@derivative("Clip", slots=(0, 1, 2), stacks=True)
def clip(
    at: Point, x: Array, low: Array | None = None, high: Array | None = None, *, min: Any = None, max: Any = None
) -> Backward:
    floor = next(bound for bound in (low, min, -np.inf) if bound is not None)
    ceiling = next(bound for bound in (high, max, np.inf) if bound is not None)
    # Where the bounds cross, the upper one wins.
    below, above = x < floor, (x > ceiling) | (floor > ceiling)
    return at.slopes(lambda: ~(below | above), lambda: below & ~above, lambda: above)


@derivative("Cast", "CastLike", convert=False, stacks=True)
def cast(at: Point, x: Array, like: Array | None = None) -> Backward:
    def is_real(name: str, value: Array) -> bool:
        # The declared type decides, as a run may hold unrounded codes in floats.
        declared = at.reference.model.types[name]
        return working_dtype(declared).kind == "f" if declared else is_float(value)

    truncates = is_real(at.node.inputs[0], x) and not is_real(at.node.outputs[0], at.outputs[0])
    return (lambda g: {}) if truncates else unchanged


@derivative("Dropout", slots=(0, 1), convert=False)
def dropout(at: Point, x: Array, ratio: Array | None = None, training_mode: Array | None = None) -> Backward:
    if training_mode is None or not training_mode.item():
        return unchanged
    # The node draws the same mask in every run. y = x kept / (1 - ratio).
    kept, rest = at.compute([np.ones(x.shape), ratio, training_mode])[0], 0.5 if ratio is None else 1 - at.real(ratio)
    return at.slopes(lambda: kept, lambda: x * kept / rest)


@derivative("Range", slots=(0, 2))
def arange(at: Point, start: Array, limit: Array, delta: Array) -> Backward:
    return at.slopes(lambda: 1, lambda: 0, lambda: np.arange(len(at.outputs[0])))
