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
cotangent that was given, or the same array as another result, so it must not be written to."""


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
    return lambda cotangents: _pull(at, backward, cotangents[: len(outputs) if rule.several else 1])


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


def _pull(at: Point, backward: Backward, cotangents: Sequence[Array | None]) -> list[Array | None]:
    given = [None if g is None else at.real(g) for g in cotangents]
    if all(g is None for g in given):
        return [None] * len(at.inputs)
    if given[0] is None and at.outputs[0] is not None:
        given[0] = np.zeros(at.outputs[0].shape, at.dtype)
    with np.errstate(all="ignore"):
        found = by_slot(backward(*given))
        kept = {slot: sum_to(found[slot], at.inputs[slot].shape) for slot in at.wanted if found.get(slot) is not None}
    return [kept.get(slot) for slot in range(len(at.inputs))]
