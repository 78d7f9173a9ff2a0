"""Tensors that are too large for the format, held at a power of two below their value.

The region is the set of such tensors. At its edges the factor goes into a weight, into a norm's epsilon, or into
a new Mul. A power of two changes no digit, so only the range moves.
"""

import math
from collections.abc import Iterator

import numpy as np

from ...base.numerics.error import finite_range
from ...base.phrases import counted, number
from ...graph.model import Node
from .patch import DEFAULT_EPSILON, Patch, Writer
from .view import HEADROOM, Ranges, View

# f(s x, s y) = s f(x, y) for s > 0, over all the float inputs or over the first.
_SCALES_WITH_ALL = frozenset("Add Sub Sum Mean Max Min Clip Where Concat Pad".split())
_SCALES_WITH_FIRST = frozenset(
    "Identity Cast CastLike Neg Abs Relu LeakyRelu PRelu Dropout Reshape Flatten Squeeze Unsqueeze Transpose Expand "
    "Tile Slice Split Gather GatherElements GatherND DepthToSpace SpaceToDepth Resize Upsample CumSum ReduceSum "
    "ReduceMean ReduceMax ReduceMin ReduceL1 ReduceL2 MaxPool AveragePool GlobalMaxPool GlobalAveragePool".split()
)
# The attributes that are values on the scale of the result.
_SCALED_ATTRIBUTES = {"Clip": ("min", "max"), "Pad": ("value",), "Resize": ("extrapolation_value",)}
_SHRINKING = ("Clip", "Min", "ReduceMin", "ReduceMean", "GlobalAveragePool")
# The inputs of which any one can take the factor.
_FACTORS = {
    **dict.fromkeys(("Mul", "MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"), (0, 1)),
    "Div": (0,),
    "BatchNormalization": (1,),
}
_WITH_BIAS = ("Gemm", "Conv", "ConvTranspose", "BatchNormalization")
_NORMS = ("LayerNormalization", "RMSNormalization", "InstanceNormalization", "GroupNormalization")
_INVARIANT = (*_NORMS, "LpNormalization", "Shape", "Size", "Sign", "ArgMax", "ArgMin", "Hardmax")


def scaled_region(view: View, node: Node) -> Patch | None:
    if not (_is_scalable(view, node) and view.is_float(node.outputs[0])):
        return None
    if view.ranges is None:
        can_end = all(end and (_is_scalable(view, end) or _absorbs(end)) for end in ends_of(view, node))
        return Patch(view, [node], "") if can_end else None
    if view.ranges.inside(node) <= view.format.largest:
        return None
    return _Region(view, view.ranges, node).patch()


def _passed_slots(view: View, node: Node) -> list[int]:
    """The inputs that have the same scale as the outputs."""
    if node.domain or node.op not in _SCALES_WITH_ALL | _SCALES_WITH_FIRST or not view.is_float(node.outputs[0]):
        return []
    inputs = node.inputs if node.op in _SCALES_WITH_ALL else node.inputs[:1]
    return [slot for slot, name in enumerate(inputs) if view.is_float(name)]


def _factor_slots(node: Node) -> list[int]:
    return [slot for slot in _FACTORS.get(node.op, ()) if slot < len(node.inputs) and not node.domain]


def _is_scalable(view: View, node: Node) -> bool:
    return bool(_passed_slots(view, node) or _factor_slots(node) or _is_square(view, node))


def _is_square(view: View, node: Node) -> bool:
    return node.op == "Pow" and view.power(node.outputs[0], 2) is node


def _absorbs(node: Node) -> bool:
    """Whether it can read a scaled value and still give its true result."""
    return _is_invariant(node) or (node.op in ("Log", "Sqrt") and not node.domain)


def _is_invariant(node: Node) -> bool:
    return node.op in _INVARIANT and not node.domain and not any(node.outputs[1:])


def ends_of(view: View, start: Node) -> Iterator[Node | None]:
    """Where this node's result stops being passed on at its full size. None stands for an output."""
    seen, pending = {start}, [start]
    while pending:
        for reader in view.readers(pending.pop().outputs[0]):
            if reader is None or not _passed_slots(view, reader) or reader.op in _SHRINKING:
                yield reader
            elif reader not in seen:
                seen.add(reader)
                pending.append(reader)


class _Region:
    def __init__(self, view: View, ranges: Ranges, seed: Node) -> None:
        self._view, self._model, self._peaks = view, view.model, ranges.peaks
        self._large = view.format.largest / HEADROOM
        self._writers, pending = {seed}, [seed]
        while pending:
            fresh = set(self._neighbours(pending.pop())) - self._writers
            self._writers |= fresh
            pending += fresh
        tensors = (name for node in self._ordered(self._writers) for name in node.outputs if view.is_float(name))
        self._scaled = {name: view.tensor_names.claim(f"{name}/scaled") for name in tensors}
        self._top = max(*map(self._peak, self._scaled), *map(ranges.inside, self._writers))
        # The root of the divisor must be a power of two as well.
        has_root = any(node.op in ("Pow", "Sqrt") for node in self._touched())
        base = 4.0 if has_root else 2.0
        self._divisor = base ** math.ceil(math.log(self._top / self._large, base))

    def _touched(self) -> list[Node]:
        readers = {reader for name in self._scaled for reader in self._model.consumers.get(name, ())}
        return self._ordered(self._writers | readers)

    @staticmethod
    def _ordered(nodes: set[Node]) -> list[Node]:
        return sorted(nodes, key=lambda node: node.index)

    def _peak(self, tensor: str) -> float:
        if tensor in self._model.weights:
            return max(map(abs, finite_range(self._model.weights[tensor].read())))
        return self._peaks.get(tensor, 0.0)

    def _has_weight(self, node: Node) -> bool:
        return any(self._view.is_weight(node.inputs[slot]) for slot in _factor_slots(node))

    def _neighbours(self, node: Node) -> Iterator[Node]:
        """The nodes whose results must be scaled, or best are, if this one's is."""
        view, passed = self._view, _passed_slots(self._view, node)
        needs_factor = not passed and not self._has_weight(node)
        for name in (node.inputs[slot] for slot in passed or _factor_slots(node)):
            if (writer := self._model.producer.get(name)) and _is_scalable(view, writer):
                takes_it_free = self._has_weight(writer) and list(view.readers(name)) == [node]
                if self._peak(name) > self._large or (takes_it_free and (passed or needs_factor)):
                    needs_factor = False
                    yield writer
        for name in filter(view.is_float, node.outputs):
            for reader in self._model.consumers.get(name, ()):
                if any(reader.inputs[slot] == name for slot in _passed_slots(view, reader)):
                    yield reader
                elif _factor_slots(reader) or _is_square(view, reader):
                    cancels = reader.op == "Div" and self._peak(reader.inputs[1]) > self._large
                    is_stuck = self._peak(name) > self._large and not (self._has_weight(reader) or cancels)
                    if is_stuck or self._peak(reader.outputs[0]) > self._large:
                        yield reader

    def patch(self) -> Patch | None:
        """None if some node needs a value at a size that does not fit."""
        fmt, types = self._view.format, self._model.types
        results = self._model.results & self._scaled.keys()
        if self._divisor * fmt.smallest_normal > 1 or any(self._peak(name) > fmt.largest for name in results):
            return None
        text = (
            f"Scaled {counted(len(self._scaled), 'tensor')} down by {number(self._divisor)}, from a peak of "
            f"{number(self._top)} to {number(self._top / self._divisor)}. Later nodes make up for that."
        )
        patch = Patch(self._view, self._touched(), text)
        patch.entries = {name for node in self._writers for name in node.inputs if self._view.is_float(name)}
        patch.entries -= self._scaled.keys()
        for node in self._touched():
            write, inputs = patch.at(node), {}
            for slot, (name, power) in enumerate(zip(node.inputs, self._powers(node), strict=True)):
                held = int(name in self._scaled)
                room = HEADROOM if power < 0 and not self._view.is_weight(name) else 1
                if (held or power) and room * self._peak(name) / self._divisor**power > fmt.largest:
                    return None
                if power:
                    inputs[slot] = self._scaled.get(name, name)
                if power and power != held:
                    inputs[slot] = write.times(inputs[slot], self._divisor ** (held - power), types[name])
            self._write(write, node, inputs)
        return patch

    def _write(self, write: Writer, node: Node, inputs: dict[int, str]) -> None:
        outputs = [self._scaled.get(name, name) for name in node.outputs]
        if node.op in ("Log", "Sqrt") and inputs:
            partial = self._view.tensor_names.claim(f"{outputs[0]}/scaled")
            write.keep(inputs, [partial])
            op, rest = ("Add", math.log(self._divisor)) if node.op == "Log" else ("Mul", math.sqrt(self._divisor))
            write.add(op, partial, rest)
            write.finish()
        elif node.op in _NORMS and 0 in inputs:
            write.keep(inputs, outputs, epsilon=node.attributes.get("epsilon", DEFAULT_EPSILON) / self._divisor**2)
        elif node in self._writers:
            values = [name for name in _SCALED_ATTRIBUTES.get(node.op, ()) if node.attributes.get(name)]
            write.keep(inputs, outputs, **{name: node.attributes[name] / self._divisor for name in values})
        else:
            write.keep(inputs, outputs)
        for name in filter(self._scaled.__contains__, node.outputs):  # these go away if nothing reads them
            write.times(self._scaled[name], self._divisor, self._model.types[name], result=name)

    def _powers(self, node: Node) -> list[float]:
        """For each input, the power of the divisor that the node must get it divided by."""
        held = [int(name in self._scaled) for name in node.inputs]
        powers, result, factors = [0.0] * len(held), int(node in self._writers), _factor_slots(node)
        for slot in _passed_slots(self._view, node):
            powers[slot] = result
        if _absorbs(node):
            powers[0] = held[0]
        if _is_square(self._view, node):
            powers[0] = result / 2
        if not factors:
            return powers
        for slot in range(min(2, len(held))):
            powers[slot] = held[slot]
        if node.op in _WITH_BIAS and any(node.inputs[2:]):
            powers[2] = result
        if node.op == "BatchNormalization":
            powers[3] = held[0]
        lacking = result - (powers[0] - powers[1] if node.op == "Div" else sum(powers[:2]))
        if lacking:
            powers[max(factors, key=lambda slot: self._fitness(node.inputs[slot], lacking))] += lacking
        return powers

    def _fitness(self, tensor: str, power: float) -> tuple[bool, float]:
        """To be divided by this power: a weight that stays in range or, failing that, the one with most room."""
        fmt, factor = self._view.format, self._divisor**-power
        if self._view.is_weight(tensor):
            typical = float(np.abs(self._model.weights[tensor].read()).mean(dtype=np.float64))
            if typical * factor >= HEADROOM * fmt.smallest_normal and self._peak(tensor) * factor <= fmt.largest:
                return True, 0.0
        return False, power * self._peak(tensor) / (self._divisor if tensor in self._scaled else 1)
