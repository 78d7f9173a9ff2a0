"""The nodes that need a constant which the narrow format cannot hold, whether or not the data shows it."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from ...base.numerics.formats import Format, widen
from ...graph.model import Node
from .flow import PICKING, PRODUCTS, Flow, copied_inputs, copied_slots, reads_shape_only
from .masks import Mask

# Their results are small, however large their inputs are.
_TAMING = frozenset(
    "Log Sin Cos Atan Tanh Erf Sigmoid HardSigmoid Softsign Sign Softmax Hardmax LpNormalization LayerNormalization "
    "RMSNormalization SimplifiedLayerNormalization InstanceNormalization GroupNormalization LSTM GRU".split()
)


class _Size(NamedTuple):
    magnitude: float
    is_hidden: bool
    """The data may never have made it appear here."""


def needing_large(flow: Flow, fmt: Format, masks: Collection[Mask]) -> set[Node]:
    """From each constant that is too large, up to the nodes that bring it into range or show it to the data."""
    harmless, found = {(mask.holder, mask.slot) for mask in masks}, set()

    def infer(node: Node, sizes: Mapping[str, _Size]) -> _Size | None:
        read = {}
        for slot, name in enumerate(node.inputs):
            is_value = slot in copied_slots(node) or (flow.is_float(name) and not reads_shape_only(node, slot))
            if is_value and name in sizes and node.op != "ConstantOfShape":
                read[slot] = sizes[name]
            elif is_value and (node, slot) not in harmless and abs(flow.extreme(node, slot)) > fmt.largest:
                read[slot] = _Size(abs(flow.extreme(node, slot)), False)
        if not read:
            return None
        found.add(node)
        size = _after(flow, node, read)
        # The reciprocal of a large value must reach its product.
        is_inverse = node.op in ("Reciprocal", "Pow") and 0 < size.magnitude < fmt.smallest_normal
        return size if size.magnitude > fmt.largest or is_inverse else None

    flow.spread({}, infer)
    for mask in masks:
        tests = [test for test in mask.tests if _tells_sizes_apart(flow, test, fmt)]
        found |= flow.leading_to(tests, mask.carried)
    return found


def _tells_sizes_apart(flow: Flow, test: Node, fmt: Format) -> bool:
    thresholds = [value for name in test.inputs if (value := flow.scalar(name)) is not None]
    return test.op != "Cast" and not any(abs(value) < fmt.largest / 2 for value in thresholds)


def _after(flow: Flow, node: Node, read: Mapping[int, _Size]) -> _Size:
    others = [name for slot, name in enumerate(node.inputs) if name and slot not in read]
    may_skip = node.op in (*PICKING, "Clip", "Min", "Max") or node.parent is not None
    is_hidden = may_skip or any(size.is_hidden for size in read.values())
    is_hidden = is_hidden or (node.op == "Mul" and any(name in flow.fed and flow.flag(name) for name in others))
    is_seen = not is_hidden and not copied_slots(node) and any(name in flow.fed for name in others)
    if is_seen or node.op in _TAMING or not (copied_slots(node) or flow.is_float(node.outputs[0])):
        return _Size(0.0, False)
    return _Size(_magnitude(flow, node, {slot: size.magnitude for slot, size in read.items()}), is_hidden)


@np.errstate(all="ignore")
def _magnitude(flow: Flow, node: Node, read: Mapping[int, float]) -> float:
    """Operands that come from the data count as 1."""
    largest = max(read.values())
    exponent = flow.scalar(node.inputs[1]) if node.op == "Pow" else {"Sqrt": 0.5, "Reciprocal": -1}.get(node.op)
    if exponent is not None:
        return float(np.float64(largest) ** exponent)
    if node.op == "Div":
        divisor = flow.stored(node.inputs[1])
        least = 1.0 if divisor is None or not divisor.size else float(np.abs(divisor).min())
        return read.get(0, 0.0) / (read.get(1) or least or 1)
    if node.op == "Clip" and len(bounds := [flow.scalar(name) for name in node.inputs[1:]]) == 2:
        return min(largest, max(math.inf if bound is None else abs(bound) for bound in bounds))
    if node.op not in ("Mul", *PRODUCTS) or not read.keys() <= {0, 1}:
        return largest
    product = math.prod(read.values())
    for slot, name in enumerate(node.inputs[:2]):
        if slot not in read and (weight := flow.stored(name)) is not None:
            terms = 1 if node.op == "Mul" else weight.size // min(weight.shape, default=1)
            product *= terms * float(np.abs(weight).max(initial=0))
    return product


def needing_small(flow: Flow, fmt: Format) -> set[Node]:
    """From each constant that is too small to the logarithm or the division that it is copied to."""
    found: set[Node] = set()
    for end in flow.model.nodes:
        slot = {"Log": 0, "Reciprocal": 0, "Div": 1}.get(end.op)
        pending = [] if slot is None or end.domain else [(end.inputs[slot], [end])]
        seen = set()
        while pending:
            tensor, path = pending.pop()
            if tensor in seen or not flow.is_float(tensor):
                continue
            seen.add(tensor)
            if tensor in flow.model.weights and _vanishes(flow, tensor, fmt):
                found.update(path)
            elif writer := flow.model.producer.get(tensor):
                pending += [(name, [*path, writer]) for name in copied_inputs(writer)]
    return found


def _vanishes(flow: Flow, weight: str, fmt: Format) -> bool:
    values = widen(flow.model.weights[weight].read())
    small = values[np.abs(values) < fmt.smallest_normal]
    return bool(np.any(np.abs(fmt.round(small) - small) > fmt.rtol * np.abs(small)))
