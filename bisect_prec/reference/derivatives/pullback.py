"""From one executed step to the function that carries cotangents back through it."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ...base.numerics.formats import is_float
from ...errors import Unsupported
from ...graph.evaluate import Iteration
from ...graph.model import Node, Value
from ..engine import Reference
from ..registry import Array, Operator
from .moves import BY_INDICES
from .plugin import plugin_rule
from .rules import Backward, Point, Rule, by_slot, find_rule, sum_to

Pullback = Callable[[Sequence[Array | None]], list[Array | None]]
"""From a cotangent per output to one per input, with None for zero. A result may be a read-only view, the
cotangent that was given, or the same array as another result, so it must not be written to.
The cotangents may all hold several directions, along one more axis in front."""


def rule_of(domain: str, name: str, operator: Operator) -> Rule | None:
    if operator.derivative is not None:
        return plugin_rule(operator.derivative)
    return find_rule(domain, name, operator) or (BY_INDICES if operator.moves else None)


def pullback_of(
    reference: Reference,
    node: Node,
    inputs: list[Value],
    outputs: list[Value],
    wanted: Collection[int],
    iteration: Iteration = (),
    dtype: DTypeLike = np.float64,
) -> Pullback | None:
    """None if the operator, this mode of it or a wanted input has no derivative."""
    operator = reference.operator(node)
    if operator is None or any(isinstance(value, list | dict) for value in (*inputs, *outputs)):
        return None
    rule = rule_of(node.domain, node.op, operator)
    if rule is None or not (operator.keywords is None or operator.keywords.issuperset(node.attributes)):
        return None
    slots = frozenset(slot for slot in wanted if slot in rule.slots and _can_vary(inputs[slot]))
    if not slots or not any(map(_can_vary, outputs)):
        return lambda cotangents: [None] * len(inputs)
    at = Point(reference, node, iteration, inputs, outputs, slots, np.dtype(dtype))
    try:
        with np.errstate(all="ignore"):
            backward = rule.function(at, *_arguments(at, rule), **_attributes(node, operator, rule))
    except Unsupported:
        return None
    pull = _pull if rule.stacks else _pull_each
    return lambda cotangents: pull(at, backward, cotangents[: len(outputs) if rule.several else 1])


def _can_vary(value: Value) -> bool:
    return value is not None and value.size > 0 and value.dtype.kind not in "bOU"


def _arguments(at: Point, rule: Rule) -> list[Value]:
    given = [at.real(x) if rule.convert and is_float(x) else x for x in at.inputs]
    while given[-1] is None:
        given.pop()
    return given


def _attributes(node: Node, operator: Operator, rule: Rule) -> dict[str, Any]:
    defaults = getattr(operator.function, "__kwdefaults__", None) or {}
    attributes = {key: value for key, value in defaults.items() if key not in operator.context} | node.attributes
    return {key: value for key, value in attributes.items() if rule.keywords is None or key in rule.keywords}


def _stack_in(at: Point, cotangents: Sequence[Array | None]) -> tuple[int, ...] | None:
    """The length of the axis of directions, if there is one. None if all are zero."""
    for g, output in zip(cotangents, at.outputs, strict=False):
        if g is not None:
            return g.shape[: g.ndim - output.ndim]
    return None


def _pull(at: Point, backward: Backward, cotangents: Sequence[Array | None]) -> list[Array | None]:
    results: list[Array | None] = [None] * len(at.inputs)
    stack = _stack_in(at, cotangents)
    if stack is None:
        return results
    given = [None if g is None else at.real(g) for g in cotangents]
    if given[0] is None and at.outputs[0] is not None:
        given[0] = np.zeros(stack + at.outputs[0].shape, at.dtype)
    with np.errstate(all="ignore"):
        found = by_slot(backward(*given))
        for slot in at.wanted:
            if (g := found.get(slot)) is not None:
                results[slot] = _unbroadcast(np.asarray(g), stack, at.inputs[slot].shape)
    return results


def _unbroadcast(g: Array, stack: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    if stack and g.ndim > 1 + len(shape):
        g = g.sum(tuple(range(1, g.ndim - len(shape))))
    return sum_to(g, stack + shape)


def _pull_each(at: Point, backward: Backward, cotangents: Sequence[Array | None]) -> list[Array | None]:
    """For a rule that takes one direction at a time."""
    stack = _stack_in(at, cotangents)
    if not stack:
        return _pull(at, backward, cotangents)
    each = (_pull(at, backward, [None if g is None else g[i, ...] for g in cotangents]) for i in range(stack[0]))
    return [None if found[0] is None else np.stack(found) for found in zip(*each, strict=True)]
