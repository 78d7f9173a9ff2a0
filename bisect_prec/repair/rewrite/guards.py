"""An epsilon or a floor that is too small for the format."""

from collections.abc import Iterator

import numpy as np

from ...base.phrases import number
from ...graph.model import Node
from .patch import Patch, constants_of
from .view import View

_GUARDS = ("Add", "Sum", "Max", "Clip", "Where")
_CARRIERS = ("Cast", "CastLike", "Identity", "Expand", "ConstantOfShape", "Reshape", "Unsqueeze")


def guard(view: View, node: Node, subnormal: bool = False) -> Patch | None:
    """Raise it to the smallest normal number, which has a reciprocal and which no hardware flushes to zero.

    Under a root that would act as its own root, 0.008 in float16, so only a `subnormal` one goes there.
    A guard whose result is squared must be as large as the root.
    """
    cured = [node]
    if (square := view.power(node.outputs[0], 2)) and (inner := view.guard(square.inputs[0])):
        node = inner.node
    readers = [reader for each in _guards(view, node) for reader in view.readers(each.outputs[0]) if reader]
    is_rooted = any(view.power(reader.outputs[0], exponent) for reader in readers for exponent in (0.5, -0.5))
    if not any(_guards(view, node)) or (is_rooted and not subnormal):
        return None
    least = view.format.smallest_subnormal if subnormal else view.format.smallest_normal
    least **= 0.5 if any(view.power(reader.outputs[0], 2) for reader in readers) else 1
    values = {slot: float(x.item()) for slot, x in constants_of(view, node).items() if x.size == 1}
    small = {slot: value for slot, value in values.items() if 0 < abs(value) < least}
    if not small:
        return None
    before = number(max(small.values()), 2)
    patch = Patch(view, [*cured, *_guards(view, node)], f"Raised the guard from {before} to {number(least, 2)}.")
    patch.change_constants(node, small, lambda value: np.copysign(least, value))
    return patch


def _guards(view: View, node: Node) -> Iterator[Node]:
    """The node itself, or the guards that it hands its constant to."""
    if node.op in _GUARDS:
        yield node
    for reader in view.model.consumers.get(node.outputs[0], ()) if node.op in _CARRIERS else ():
        yield from _guards(view, reader)
