"""The table of formulas, what they compute with, and the sums that they share."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, Literal, NamedTuple, Protocol

from ...graph.model import Node
from ..registry import Array

OPSET = 18

WideStep = Literal["statistics", "variance", "products", "scores"]
"""A norm's `statistics` are rounded when they are complete, and a wide `variance` never is. Attention's `products` of
query and key are rounded once they are scaled, and wide `scores` only after their Softmax."""


class Order(NamedTuple):
    """Blocks of terms are dealt to the lanes in turn. Each lane keeps a total, and the lanes are added in pairs."""

    block: int | None = 1
    """So many terms are added exactly, and rounded once. None for all of them."""
    lanes: int = 1
    wide: tuple[WideStep, ...] = ()
    """The parts of a formula that are computed in float32, so that only their results are rounded."""
    int8_block: int | None = None
    """MatMulNBits rounds its activations to int8 first, with one scale for so many of them."""

    def layout(self, terms: int) -> tuple[int, int, int]:
        """Steps, lanes and block, whose product holds this many terms."""
        block = min(self.block or terms, terms)
        lanes = min(self.lanes, math.ceil(terms / block))
        return math.ceil(terms / (block * lanes)), lanes, block


class Term(NamedTuple):
    name: str
    """Empty for values that no step made. A repro holds those as constants."""
    values: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


Operand = Term | float | list[int]
Formula = Callable[..., Any]


class Arithmetic(Protocol):
    order: Order

    def __call__(self, op: str, *inputs: Operand, means: str = "", **attributes: Any) -> Term:
        """One operator, rounded. `means` names its result for a message."""

    def constant(self, values: Array) -> Term:
        """Floats are rounded."""

    def running(self, terms: Term, means: str) -> Term:
        """The totals along the first axis, term by term."""

    def product(self, a: Term, b: Term) -> Term:
        """Of matrices or stacks of them, summed in this order."""


FORMULAS: dict[tuple[str, str], Formula] = {}


def formula_of(node: Node) -> Formula | None:
    return FORMULAS.get((node.domain, node.op))


def formula(*names: str, domain: str = "") -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        FORMULAS.update(dict.fromkeys(((domain, name) for name in names), function))
        return function

    return register


def total(do: Arithmetic, x: Term, axes: Sequence[int], means: str = "sum") -> Term:
    """Of the terms in row-major order. The axes are kept, with length 1."""
    summed = sorted(axis % len(x.shape) for axis in axes)
    kept = [1 if axis in summed else length for axis, length in enumerate(x.shape)]
    others = [axis for axis in range(len(kept)) if axis not in summed]
    terms = do("Reshape", do("Transpose", x, perm=summed + others), [-1, math.prod(kept)])
    terms = dealt(do, terms)
    if terms.shape[2] > 1:
        terms = do("ReduceSum", terms, [2], means=means)
    by_lane = do("Gather", do.running(terms, means), [-1])
    return do("Reshape", joined(do, do("Squeeze", by_lane, [0]), means), kept)


def dealt(do: Arithmetic, terms: Term) -> Term:
    """The first axis as [steps, lanes, block], filled up with zeros."""
    layout = do.order.layout(terms.shape[0])
    return do("Reshape", extended(do, terms, math.prod(layout)), [*layout, *terms.shape[1:]])


def joined(do: Arithmetic, lanes: Term, means: str) -> Term:
    """The second half of the first axis is added to the first half, until its length is 1."""
    while lanes.shape[0] > 1:
        half = math.ceil(lanes.shape[0] / 2)
        second = extended(do, do("Slice", lanes, [half], [2 * half]), half)
        lanes = do("Add", do("Slice", lanes, [0], [half]), second, means=means)
    return lanes


def extended(do: Arithmetic, x: Term, length: int, axis: int = 0) -> Term:
    """With zeros at the end of an axis."""
    if x.shape[axis] == length:
        return x
    return do("Pad", x, [0, length - x.shape[axis]], 0.0, [axis])


def mean(do: Arithmetic, x: Term, axes: Sequence[int], means: str = "sum") -> Term:
    return divided(do, total(do, x, axes, means), math.prod(x.shape[axis] for axis in axes))


def divided(do: Arithmetic, x: Term, count: int) -> Term:
    """The count is rounded too, and can overflow. It is made of two factors that cannot."""
    return do("Div", x, do("Mul", count / 4096, 4096.0, means="count of terms"))


def added(do: Arithmetic, parts: Iterable[Term]) -> Term:
    return reduce(lambda so_far, part: do("Add", so_far, part, means="running total"), parts)


def squares(do: Arithmetic, x: Term) -> Term:
    return do("Mul", x, x, means="square")


def by_channel(do: Arithmetic, values: Term, like: Term) -> Term:
    return do("Reshape", values, [-1] + [1] * (len(like.shape) - 2))
