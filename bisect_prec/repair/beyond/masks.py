"""Large constants whose size does not matter: masks that stand for minus infinity, and bounds that never bind."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from ...base.numerics.formats import Array, widen
from ...graph.model import Node
from .flow import COMPARISONS, PRODUCTS, Flow, constant_name, copied_inputs, copied_slots, reads_shape_only

# By the sign that a value must have, the operators on which any large enough value has the same effect.
_SIGN_AT_END = {
    **dict.fromkeys("Softmax LogSoftmax Hardmax Exp ReduceLogSumExp ReduceMax MaxPool GlobalMaxPool".split(), -1),
    **dict.fromkeys("ArgMax TopK Attention MultiHeadAttention GroupQueryAttention".split(), -1),
    **dict.fromkeys(("ReduceMin", "ArgMin"), 1),
    **dict.fromkeys(("Sigmoid", "Tanh"), 0),
}
# These give the mask's own value for a masked element, or for a row that is masked throughout.
_SHOWING = frozenset("LogSoftmax ReduceLogSumExp ReduceMax ReduceMin MaxPool GlobalMaxPool TopK".split())
# A mask that is scaled down further may no longer hide a score.
_LEAST_SHARE = 1 / 32
# The other entries of a mask constant are this much smaller.
_GAP = 1e-4
# A table with more rows than this is a vocabulary.
_FEW_ROWS = 4096
# From here on float32's values are 32 apart, so adding a mask wipes out the score.
_SWALLOWING = 2.0**28


@dataclass(eq=False)
class Mask:
    holder: Node
    slot: int
    value: float
    carried: dict[Node, float] = field(default_factory=dict)
    """The nodes whose results hold it, and its value there."""
    ends: set[Node] = field(default_factory=set)
    """Those that it hides an element from. A bound has none."""
    tests: set[Node] = field(default_factory=set)
    """The comparisons that read it."""

    def selectors(self, flow: Flow) -> Iterator[str]:
        """The flags that say where it applies."""
        for node in self.carried:
            if node.op in ("Where", "Mul"):
                yield from (name for name in node.inputs if name in flow.fed and flow.flag(name))

    def swallows_rows(self, flow: Flow) -> bool:
        """Whether the inputs can mask a row throughout, which then has equal scores only by the mask's size."""
        is_added = any(node.op in ("Add", "Sub", "Sum") for node in self.carried)
        return is_added and abs(self.value) >= _SWALLOWING and any(self.selectors(flow))


def find_masks(flow: Flow, least: float) -> Iterator[Mask]:
    """Among the constants beyond `least`. A table's entry, a temperature or a bound that binds is none."""
    for node in flow.model.nodes:
        if node.is_size or node.op in PRODUCTS or _reads_an_embedding(node, flow):
            continue
        for slot in range(len(node.inputs)):
            value = flow.extreme(node, slot) if flow.is_float(constant_name(node, slot)) else 0.0
            if abs(value) > least and _has_one_level(flow.constant(node, slot), value):
                mask = Mask(node, slot, value)
                if _follow(flow, mask):
                    yield mask


def _reads_an_embedding(node: Node, flow: Flow) -> bool:
    """Such a table would be read whole for nothing. One of masks is square."""
    table = flow.model.weights.get(node.inputs[0]) if node.op == "Gather" else None
    return table is not None and len(table.shape) == 2 and table.shape[0] > max(table.shape[1], _FEW_ROWS)


def _has_one_level(values: Array | None, extreme: float) -> bool:
    shares = widen(values) / extreme
    return bool(np.all((shares > 0.99) | (np.abs(shares) <= _GAP)))


def _follow(flow: Flow, mask: Mask) -> bool:
    """Fills in where the constant goes. False if its size matters to any reader."""
    pending, seen = [(mask.holder, mask.slot, mask.value)], set()
    while pending:
        node, slot, value = pending.pop()
        if (node, slot, value > 0) in seen or node.bodies or reads_shape_only(node, slot):
            continue
        seen.add((node, slot, value > 0))
        if node.op in COMPARISONS or (node.op == "Cast" and flow.model.types[node.outputs[0]] == TensorProto.BOOL):
            mask.tests.add(node)
        elif _ends_at(flow, node, slot, value):
            mask.ends.add(node)
        elif not _is_idle_bound(flow, node, slot, value):
            value *= _factor(flow, node, slot)
            names = [name for tensor in node.outputs for name in flow.names_of(tensor) if flow.is_float(name)]
            if abs(value) < _LEAST_SHARE * abs(mask.value) or not names or set(names) & set(flow.model.graph.outputs):
                return False
            mask.carried[node] = value
            for reader in {reader for name in names for reader in flow.model.consumers.get(name, ())}:
                pending += [(reader, slot, value) for slot, name in enumerate(reader.inputs) if name in names]
    return True


def _ends_at(flow: Flow, node: Node, slot: int, value: float) -> bool:
    if node.op not in _SIGN_AT_END or ("Attention" in node.op and slot < 3):
        return False
    sign = 1 if node.attributes.get("largest") == 0 else _SIGN_AT_END[node.op]
    return sign * value >= 0 and not (node.op in _SHOWING and _is_output(flow, node.outputs[0]))


def _is_output(flow: Flow, tensor: str) -> bool:
    """As a whole, under any name or shape."""
    for name in flow.names_of(tensor):
        readers = (node for node in flow.model.consumers.get(name, ()) if not node.op.startswith("Gather"))
        copies = (node.outputs[0] for node in readers if name in copied_inputs(node))
        if name in flow.model.graph.outputs or any(_is_output(flow, copy) for copy in copies):
            return True
    return False


def _is_idle_bound(flow: Flow, node: Node, slot: int, value: float) -> bool:
    """A floor below every value that fits, or a ceiling above. An input need not fit, so it may reach one."""
    others = [name for other, name in enumerate(node.inputs) if other != slot]
    if abs(value) < _SWALLOWING and any(name in flow.model.graph.inputs for name in others):
        return False
    if node.op == "Clip":
        return slot == (1 if value < 0 else 2)
    return node.op == ("Max" if value < 0 else "Min") and any(flow.stored(name) is None for name in others)


def _factor(flow: Flow, node: Node, slot: int) -> float:
    """What a node multiplies a mask by, or 0 if it is no mask after it."""
    if slot in copied_slots(node) or node.op in ("Add", "Sum"):
        return 1
    if node.op in ("Min", "Max", "Clip"):
        is_bound = flow.stored(node.inputs[slot]) is not None or (node.op == "Clip" and slot > 0)
        return 0 if is_bound else 1
    if node.op in ("Sub", "Neg"):
        return 1 if (node.op, slot) == ("Sub", 0) else -1
    if node.op == "Div" and slot == 0:
        return 1 / (flow.scalar(node.inputs[1]) or math.inf)
    if node.op != "Mul":
        return 0
    other = node.inputs[1 - slot]
    if (scalar := flow.scalar(other)) is not None:
        return scalar
    low, high = flow.flag(other) or (0, 0)
    if low < 0 < high:
        return 0
    return float(np.sign(low + high))
