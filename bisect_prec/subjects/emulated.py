"""A format emulated node by node: round what is read, run the float32 kernel, round what is written."""

from collections.abc import Iterator

import numpy as np

from ..errors import Unsupported
from ..graph.convert import Precision
from ..graph.evaluate import Iteration, Run, Step
from ..graph.model import Node, Value
from ..graph.roles import is_quantized, is_random
from ..graph.types import FORMAT_OF_TYPE
from ..numerics.formats import Array, Format, Rounder, is_float
from ..numerics.grid import Grid
from ..reference.engine import Reference
from ..runtime.rounded import RoundedKernels, to_codes
from .codes import written_grid
from .subject import Change, Gridded, Rounding


class Ideal:
    """Exact operators between the roundings of a precision: the best that any kernel could do."""

    def __init__(self, reference: Reference, precision: Precision) -> None:
        self.reference = reference
        self.precision = precision
        self._rounded = RoundedKernels(reference.kernels, precision)

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        if node.is_size or not (self.reference.touches_floats(node) or is_quantized(node)):
            return self.reference.run(node, inputs, iteration)
        return self._run_with_floats(node, inputs, iteration)

    def _run_with_floats(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        read = [self._rounded.read(node, slot, value) for slot, value in enumerate(inputs)]
        try:
            outputs = self.reference.compute(node, read, iteration)
        except Unsupported:
            outputs = self.reference.run(node, read, iteration)
        return self._rounded.write_all(node, outputs)


class Emulated(Ideal):
    def __init__(self, reference: Reference, precision: Precision) -> None:
        super().__init__(reference, precision)
        self.model = reference.model
        self.is_quantized = any(map(is_quantized, self.model.nodes))
        self.without_kernel: dict[str, str] = {}
        """The nodes that onnxruntime cannot load, and why. They count as correctly rounded."""

    def _run_with_floats(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        if self._moves(node):
            return self._move(node, inputs, iteration)
        if not is_random(node):  # onnxruntime would draw other numbers than the reference
            try:
                return self._rounded.run(node, inputs, iteration)
            except Unsupported as missing:
                if not node.op.startswith(("Sequence", "Optional")):
                    self.without_kernel[node.name] = str(missing)
        return super()._run_with_floats(node, inputs, iteration)

    def _moves(self, node: Node) -> bool:
        operator = self.reference.operator(node)
        return operator is not None and operator.moves

    def _move(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        """Moving commutes with rounding, so only what comes out is rounded."""
        outputs = self.reference.run(node, inputs, iteration)
        if self.only_moves(node, inputs):
            rounder = self.precision.reads(node, 0)
            return [self._rounded.mark_rounded(x, rounder) if is_float(x) else x for x in outputs]
        return self._rounded.write_all(node, [self._rounded.read(node, 0, x) for x in outputs])

    def only_moves(self, node: Node, inputs: list[Value]) -> bool:
        if not (self._moves(node) and is_float(inputs[0])):
            return False
        rounder = self.precision.reads(node, 0)
        unchanged = all(self.precision.writes(node, slot) is rounder for slot, name in enumerate(node.outputs) if name)
        return unchanged and self._rounded.is_rounded(inputs[0], rounder)

    def as_written(self, node: Node, slot: int, value: Array) -> Array:
        """A float64 result as this subject would hold it, unless that would make it infinite."""
        if self.model.types[node.outputs[slot]] not in FORMAT_OF_TYPE:
            return to_codes(value, self.model.types[node.outputs[slot]])
        with np.errstate(all="ignore"):
            rounded = value if node.is_size else self.precision.writes(node, slot).round(value)
        return rounded if np.array_equal(np.isinf(rounded), np.isinf(value)) else value

    def run_prefix(self, run: Run, stop: int) -> Run:
        return run.copy().advance(lambda node: self, stop)

    def ideal(self, reads: Change | None = None, writes: Change | None = None) -> Ideal:
        return Ideal(self.reference, _Changed(self.precision, reads, writes))

    def with_only_quantized_weights(self, node: Node) -> None:
        """The reference reads the same codes."""

    def written_format(self, node: Node, slot: int) -> Format | None:
        rounder = self.precision.writes(node, slot)
        return rounder if isinstance(rounder, Format) and not is_quantized(node) else None

    def roundings(self, node: Node, inputs: list[Value], iteration: Iteration) -> Iterator[Rounding]:
        for slot, (name, value) in enumerate(zip(node.inputs, inputs, strict=True)):
            if is_float(value) and isinstance(fmt := self.precision.reads(node, slot), Format):
                yield Rounding(node, name, "weight" if name in self.model.weights else "input", value, fmt, inputs)
        for slot, value in enumerate(self.reference.run(node, inputs, iteration)):
            if is_float(value) and isinstance(fmt := self.precision.writes(node, slot), Format):
                yield Rounding(node, node.outputs[slot], "result", value, fmt, inputs)

    def grids(self, exact: Step) -> Iterator[Gridded]:
        node = exact.node
        if node.is_size or node.bodies:
            return
        if stored := written_grid(exact, self.model):
            tensor = node.inputs[0] if "QuantizeLinear" in node.op else node.outputs[0]
            yield Gridded(tensor, stored.real(exact.outputs[0]), stored)
        for slot, (name, value) in enumerate(zip(node.inputs, exact.inputs, strict=True)):
            is_source = name not in self.model.producer and is_float(value) and np.size(value) > 1
            if is_source and isinstance(grid := self.precision.reads(node, slot), Grid):
                yield Gridded(name, value, grid)
        for slot, value in enumerate(exact.outputs):
            if (
                is_float(value)
                and not self._moves(node)
                and isinstance(grid := self.precision.writes(node, slot), Grid)
            ):
                yield Gridded(node.outputs[slot], value, grid)


class _Changed:
    def __init__(self, precision: Precision, reads: Change | None, writes: Change | None) -> None:
        self._precision, self._reads, self._writes = precision, reads, writes

    def reads(self, node: Node, slot: int) -> Rounder:
        return _apply(self._reads, self._precision.reads(node, slot))

    def writes(self, node: Node, slot: int) -> Rounder:
        return _apply(self._writes, self._precision.writes(node, slot))


def _apply(change: Change | None, rounder: Rounder) -> Rounder:
    return change(rounder) if change and isinstance(rounder, Format) else rounder
