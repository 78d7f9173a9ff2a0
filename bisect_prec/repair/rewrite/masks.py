"""A constant that stands for minus infinity before a softmax, and is too large for the format."""

import math
from collections import Counter

import numpy as np

from ...base.numerics.formats import Array
from ...base.phrases import number
from ...graph.model import Node
from .patch import Patch
from .view import View


def mask(view: View, node: Node, levelled: bool = False) -> Patch | None:
    """Moves all the masks that meet this one, since their sum must fit too.

    A row that is masked throughout has equal scores only while the mask swallows them. `levelled` keeps that.
    """
    own = [each for each in view.masks if node in each.carried and each.ends]
    ends = {end for each in own for end in each.ends}
    masks = [each for each in view.masks if not ends.isdisjoint(each.ends)]
    if not masks or (levelled and not any(each.swallows_rows(view.flow) for each in masks)):
        return None
    most = max(Counter(end for each in masks for end in each.ends).values())
    limit = view.mask_size / math.ceil(most / 4)
    value = max((each.value for each in masks), key=abs)
    text = f"Moved the mask constant from {number(value, 2)} to {number(math.copysign(limit, value))}"
    text += ", and gave all masked scores one value." if levelled else "."
    patch = Patch(view, [carrier for each in masks for carrier in each.carried], text)

    def moved(values: Array) -> Array:
        return np.where(np.isfinite(values) & (np.abs(values) > 2 * limit), np.copysign(limit, values), values)

    slots: dict[Node, list[int]] = {}
    for each in masks:
        slots.setdefault(each.holder, []).append(each.slot)
    # A test for the mask's value must go on finding it.
    tests, values = {test for each in masks for test in each.tests}, {each.value for each in masks}
    for each in view.masks:
        if each.holder in tests and each.holder.op == "Equal" and each.value in values:
            slots.setdefault(each.holder, []).append(each.slot)
            patch.cures |= {each.holder}
    for holder, its_slots in slots.items():
        patch.change_constants(holder, its_slots, moved)
    for end in sorted({end for each in masks for end in each.ends}, key=lambda end: end.index):
        if levelled and end.op in ("Softmax", "LogSoftmax"):
            write = patch.at(end)
            write.keep({0: write.add("Max", end.inputs[0], -limit / 2)})
    return patch
