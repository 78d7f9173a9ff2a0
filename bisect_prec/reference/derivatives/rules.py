"""The table of derivatives, and the contract that each rule follows.

A rule takes a Point, then the node's inputs and attributes as its operator does. It gets only the attributes
that it names, with the operator's defaults. It works out its slopes, and returns a function from the output's
cotangent `g` to the first input's, or to a dict by input slot in which a missing slot is zero.

That function runs once per direction, so it does the least work and none for a slot that is not wanted. It never
writes to `g`, and stays in its dtype. It need not undo broadcasting, as the caller sums over those axes.
A rule raises Unsupported for a mode that has no derivative.

A rule that `stacks` also takes several directions at once, along one more axis in front. They then share one call,
and one visit to a weight.
"""

import inspect
import sys
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...base.numerics.formats import as_wider
from ...base.numerics.parallel import by_parts
from ...errors import Unsupported
from ...graph.evaluate import Iteration
from ...graph.model import Node, Value
from ..engine import Reference
from ..registry import Array, Function, Operator

Linear = Callable[[Array], Array]
BySlot = dict[int, Array]
Backward = Callable[..., Array | BySlot]

EVERY = range(sys.maxsize)


@dataclass(frozen=True)
class Point:
    """The step at which a derivative is taken. Its inputs and outputs are as the run held them."""

    reference: Reference
    node: Node
    iteration: Iteration
    inputs: list[Value]
    outputs: list[Value]
    wanted: frozenset[int]
    dtype: np.dtype[Any]

    def real(self, x: ArrayLike) -> Array:
        """In the dtype of the cotangents, and aligned. It is a copy only if it has to be."""
        if type(x) is np.ndarray and x.dtype == self.dtype and x.flags.aligned:
            return x
        if isinstance(x, np.ndarray) and x.dtype == np.float16:
            return by_parts(lambda part: as_wider(part, self.dtype), x)
        return np.require(x, self.dtype, "A")

    def compute(self, inputs: list[Value] | None = None, rounding: bool = True) -> list[Value]:
        """The node's float64 outputs, for these inputs or its own."""
        return self.reference.compute(self.node, self.inputs if inputs is None else inputs, self.iteration, rounding)

    def times(self, slope: ArrayLike) -> Linear:
        factor = np.asarray(slope)
        if factor.dtype != bool:
            factor = finite(self.real(factor))
        return lambda g: g * factor

    def each(self, *partials: Callable[[], Linear]) -> Callable[[Array], BySlot]:
        """From one partial derivative per slot. Only the wanted ones are built."""
        maps = {slot: build() for slot, build in enumerate(partials) if slot in self.wanted}
        return lambda g: {slot: linear(g) for slot, linear in maps.items()}

    def slopes(self, *slopes: Callable[[], ArrayLike]) -> Callable[[Array], BySlot]:
        """As `each`, for partial derivatives that multiply element by element."""
        maps = {slot: self.times(slope()) for slot, slope in enumerate(slopes) if slot in self.wanted}
        return lambda g: {slot: linear(g) for slot, linear in maps.items()}

    def inner(self, *sources: int | tuple[int, ...]) -> "Point":
        """For a rule that is part of this one. Each of its slots is made from these slots of ours."""
        groups = (source if isinstance(source, tuple) else (source,) for source in sources)
        return replace(self, wanted=frozenset(i for i, group in enumerate(groups) if self.wanted.intersection(group)))

    def stack_of(self, g: Array) -> tuple[int, ...]:
        """The length of the axis of directions in the first output's cotangent, if it has one."""
        return g.shape[: g.ndim - self.outputs[0].ndim]

    def refuse(self, *slots: int) -> None:
        if self.wanted.intersection(slots):
            raise Unsupported(f"{self.node.op} has no derivative by the inputs {slots}")


def finite(slope: Array) -> Array:
    """Zero where there is no finite slope, as for Sqrt at 0 or on a masked row. One NaN would spread to all."""
    usable = np.isfinite(slope)
    return slope if usable.all() else np.where(usable, slope, slope.dtype.type(0))


def filled(values: Sequence[Any], count: int) -> list[Any]:
    """The first few inputs or cotangents, with None for those that were left out."""
    return [*values, *[None] * count][:count]


def unchanged(g: Array) -> Array:
    return g


def by_slot(found: Array | BySlot) -> BySlot:
    return found if isinstance(found, dict) else {0: found}


def renumber(found: BySlot, *slots: int) -> BySlot:
    """An inner rule's cotangents, under the slots of the outer one."""
    return {slots[i]: g for i, g in found.items()}


def add(*terms: Array | None) -> Any:
    """The sum of cotangents, where None is zero."""
    given = [term for term in terms if term is not None]
    return sum(given[1:], given[0]) if given else None


def sum_to(g: Array, shape: tuple[int, ...]) -> Array:
    """The transpose of broadcasting from this shape. An axis that `g` holds at length 1 is repeated."""
    g = np.asarray(g)
    if g.shape == shape:
        return g
    if g.ndim > len(shape):
        g = g.sum(tuple(range(g.ndim - len(shape))))
    repeated = tuple(axis for axis in range(-g.ndim, 0) if shape[axis] == 1 != g.shape[axis])
    return np.broadcast_to(g.sum(repeated, keepdims=True) if repeated else g, shape)


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Backward]
    since: int
    slots: Container[int]
    convert: bool
    several: bool
    stacks: bool = False

    @cached_property
    def keywords(self) -> frozenset[str] | None:
        """The attributes that the function names, or None if it takes them all."""
        parameters = inspect.signature(self.function).parameters
        return None if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else frozenset(parameters)


RULES: dict[tuple[str, str], list[Rule]] = {}


def derivative(
    *names: str,
    domain: str = "",
    since: int = 1,
    slots: Container[int] = (0,),
    convert: bool = True,
    several: bool = False,
    stacks: bool = False,
) -> Callable[[Function], Function]:
    """Register a rule for the operator's functions from opset `since` until the next rule of the same name.

    The derivative by any input that is not in `slots` is zero. Float inputs arrive in the cotangents' dtype,
    unless `convert` is False. With `several`, the rule's result takes one cotangent per output: None for zero,
    except that the first is an array wherever the node has that output.
    """

    def register(function: Function) -> Function:
        for name in names:
            versions = [*RULES.get((domain, name), []), Rule(function, since, slots, convert, several, stacks)]
            RULES[domain, name] = sorted(versions, key=lambda version: -version.since)
        return function

    return register


def find_rule(domain: str, name: str, operator: Operator) -> Rule | None:
    # A user's operator has since = 0, so no built-in rule is old enough for it.
    return next((rule for rule in RULES.get((domain, name), []) if rule.since <= operator.since), None)
