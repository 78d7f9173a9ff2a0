"""A constant that stands for minus infinity before a softmax, and is too large for the format."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from ...base.numerics.error import finite_range
from ...base.numerics.formats import Array
from ...base.phrases import number
from ...graph.model import Node
from .patch import Patch, constants_of
from .view import View

_CARRIERS = frozenset(
    "Add Sub Sum Mul Div Neg Min Max Clip Where Trilu Cast CastLike Identity ConstantOfShape Expand Tile Reshape "
    "Flatten Squeeze Unsqueeze Transpose Slice Split Concat Pad Gather GatherND ScatterND ScatterElements".split()
)
# For these, a large enough value is as good as an infinite one.
_SATURATING = frozenset(
    "Softmax LogSoftmax Exp Sigmoid ReduceLogSumExp ReduceMax ReduceMin MaxPool GlobalMaxPool ArgMax ArgMin TopK "
    "Attention MultiHeadAttention".split()
)


def mask(view: View, node: Node, levelled: bool = False) -> Patch | None:
    """Moves all the masks that meet this one, since their sum must fit too.

    A row that is masked throughout has equal scores only while the mask swallows them. `levelled` keeps that.
    """
    model = view.model

    def readers(writer: Node) -> Iterable[Node]:
        return (reader for name in writer.outputs if name for reader in model.consumers.get(name, ()))

    def writers(reader: Node) -> Iterable[Node]:
        return (model.producer[name] for name in reader.inputs if name in model.producer and view.is_float(name))

    ends = [each for each in _reached([node], readers) if each.op in _SATURATING]
    feeding = _reached([writer for end in ends for writer in writers(end)], writers)
    limit = 10.0 ** math.floor(math.log10(view.format.largest / 4))
    holders = {each: huge for each in feeding if each.op in _CARRIERS and (huge := _huge(view, each, 2 * limit))}
    masked = _reached(holders, readers)
    if node not in masked or node.op not in _CARRIERS:
        return None
    terms = max(len(holders.keys() & set(_reached(writers(end), writers))) for end in ends)
    limit = limit / math.ceil(terms / 4)
    # A test for the mask's value must go on finding it.
    holders |= {each: huge for each in masked if each.op == "Equal" and (huge := _huge(view, each, 2 * limit))}
    value = max((x for huge in holders.values() for x in huge.values()), key=abs)
    text = f"Moved the mask constant from {number(value, 2)} to {number(math.copysign(limit, value))}"
    patch = Patch(view, masked, f"{text}, and gave all masked scores one value." if levelled else f"{text}.")

    def moved(values: Array) -> Array:
        return np.where(np.isfinite(values) & (np.abs(values) > 2 * limit), np.copysign(limit, values), values)

    for holder, slots in holders.items():
        patch.change_constants(holder, slots, moved)
    for end in (end for end in ends if levelled and end.op in ("Softmax", "LogSoftmax")):
        write = patch.at(end)
        write.keep({0: write.add("Max", end.inputs[0], -limit / 2)})
    return patch


def _reached(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Through the nodes that carry a mask, up to and with the first that do not."""
    found = set(start)
    pending = list(found)
    while pending:
        node = pending.pop()
        fresh = set(neighbours(node)) - found if node.op in _CARRIERS else set()
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda node: node.index)


def _huge(view: View, node: Node, least: float) -> dict[int, float]:
    extremes = {slot: max(finite_range(values), key=abs) for slot, values in constants_of(view, node).items()}
    return {slot: value for slot, value in extremes.items() if abs(value) > least}
