"""An epsilon or a floor that is too small for the format."""

import math
from collections.abc import Iterator

import numpy as np

from ...base.phrases import number
from ...graph.model import Node
from .patch import Patch, constants_of
from .view import View

_GUARDS = ("Add", "Sum", "Max", "Clip", "Where")
_CARRIERS = ("Cast", "CastLike", "Identity", "Expand", "ConstantOfShape", "Reshape", "Unsqueeze")


def zero_guard(view: View, node: Node) -> Patch | None:
    """Zero alone becomes the smallest normal number, which has a reciprocal and which no hardware flushes."""
    guards, fmt = [view.guard(each.outputs[0]) for each in _guards(view, node)], view.format
    found = guards[0] if len(guards) == 1 else None
    if found is None or found.value >= fmt.smallest_subnormal or view.opset < 9 or _powers(view, node):
        return None
    text = f"Replaced the guard {number(found.value, 2)} by {number(fmt.smallest_normal, 2)}, used only in place of 0."
    patch = Patch(view, [node, found.node], text)
    patch.note_change(f"the guard of {found.node.name}", found.value, fmt.smallest_normal)
    write = patch.at(found.node)
    size = write.add("Abs", found.source) if found.op == "Add" else found.source
    write.add("Where", write.add("Less", size, fmt.smallest_subnormal), fmt.smallest_normal, found.source)
    return write.finish()


def guard(view: View, node: Node, subnormal: bool = False) -> Patch | None:
    """Raise it to the smallest number there is, if `subnormal`.

    Otherwise to the smallest normal one, for a Where. A guard whose result is squared must be as large as the root.
    """
    cured = [node]
    if (square := view.power(node.outputs[0], 2)) and (inner := view.guard(square.inputs[0])):
        node = inner.node
    guards, powers = list(_guards(view, node)), _powers(view, node)
    # Under a root, a normal number would act as its own root, 0.008 in float16.
    is_selected = all(each.op == "Where" for each in guards) and not powers
    if not guards or not (subnormal or is_selected or powers == {2}):
        return None
    least = view.format.smallest_subnormal if subnormal else view.format.smallest_normal
    if 2 in powers:
        least = math.sqrt(least)
    values = {slot: float(x.item()) for slot, x in constants_of(view, node).items() if x.size == 1}
    small = {slot: value for slot, value in values.items() if 0 < abs(value) < least}
    if not small:
        return None
    patch = Patch(
        view, [*cured, *guards], f"Raised the guard from {number(max(small.values()), 2)} to {number(least, 2)}."
    )
    patch.change_constants(node, small, lambda value: np.copysign(least, value))
    return patch


def _powers(view: View, node: Node) -> set[float]:
    """The squares and roots that are taken of the guarded value."""
    readers = [reader for each in _guards(view, node) for reader in view.readers(each.outputs[0]) if reader]
    return {power for power in (2, 0.5, -0.5) if any(view.power(reader.outputs[0], power) for reader in readers)}


def _guards(view: View, node: Node) -> Iterator[Node]:
    """The node itself, or the guards that it hands its constant to."""
    if node.op in _GUARDS:
        yield node
    for reader in view.model.consumers.get(node.outputs[0], ()) if node.op in _CARRIERS else ():
        yield from _guards(view, reader)
