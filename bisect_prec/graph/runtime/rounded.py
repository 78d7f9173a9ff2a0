"""A node on onnxruntime's kernel, with what it reads and what it writes rounded to a precision."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import ml_dtypes
import numpy as np
import onnx

from ...base.numerics.casts import FEW
from ...base.numerics.formats import FLOAT32, FLOAT64, Array, Format, Rounder, is_float, widen
from ...base.numerics.parallel import PART, by_parts
from ...base.numerics.products import multiplied
from ..convert import Precision
from ..evaluate import Iteration
from ..model import Model, Node, Value
from ..tiles import by_columns, has_huge_matrix
from ..types import FLOAT_TYPES, FORMAT_OF_TYPE
from .kernels import Kernels
from .marks import Marking

# IEEE 754 fixes their results, so numpy gives the kernel's very bits, and sooner.
_EXACT_IN_NUMPY: dict[str, np.ufunc] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}

_Way = Callable[["RoundedKernels", Node, list[Value]], list[Value]]
_Change = Callable[[Array], Array]


class RoundedKernels:
    """Raises Unsupported where onnxruntime has no kernel."""

    def __init__(self, kernels: Kernels, precision: Precision) -> None:
        self.kernels = kernels
        self.precision = precision
        self._types = kernels.model.types
        self._reads, self._writes = reads, writes = cache(precision.reads), cache(precision.writes)
        self.reads, self.writes = reads, writes
        self._marking = marking = cache(Marking)
        # These must not refer back to the engine, or its sessions would outlive it until a collection.
        self._reader = cache(partial(_reader_of, kernels, reads, marking))
        self._writer = cache(lambda node, slot: marking(writes(node, slot)))
        self._ways: dict[Node, _Way] = {}

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        way = self._ways.get(node) or self._ways.setdefault(node, self._way_for(node))
        return way(self, node, inputs)

    def _way_for(self, node: Node) -> _Way:
        if not (node.outputs[0] and self._types[node.outputs[0]] in FORMAT_OF_TYPE) or node.domain:
            return RoundedKernels._on_kernel
        if node.op in ("Cast", "CastLike"):
            return RoundedKernels._as_cast
        written = self._writes(node, 0)
        if node.op in _EXACT_IN_NUMPY and not node.attributes:
            return self._in_numpy(node, _EXACT_IN_NUMPY[node.op])
        if node.op == "Concat":
            return RoundedKernels._joined
        # In what order a float32 sum is taken hardly shows in 16 bits.
        is_narrow = isinstance(written, Format) and written.fraction_bits < FLOAT32.fraction_bits
        if node.op != "MatMul" or not is_narrow:
            return RoundedKernels._on_kernel
        is_small = _is_small_weight(self.kernels.model, node.inputs[1])
        return self._in_numpy(node, np.matmul) if is_small else RoundedKernels._narrow_product

    def _as_cast(self, node: Node, inputs: list[Value]) -> list[Value]:
        return [self._cast(node, self.read(node, 0, inputs[0]))]

    def _in_numpy(self, node: Node, function: np.ufunc) -> _Way:
        if len(node.inputs) != 2 or not all(node.inputs):
            return RoundedKernels._on_kernel
        left, right = self._reader(node, 0), self._reader(node, 1)
        write, is_elementwise = self._writer(node, 0).write, function is not np.matmul

        def way(_: RoundedKernels, node: Node, inputs: list[Value]) -> list[Value]:
            a, b = left(inputs[0]), right(inputs[1])
            is_large = is_elementwise and (a.size > PART or b.size > PART)
            return [write(np.asarray(by_parts(function, a, b) if is_large else function(a, b)))]

        return way

    def _joined(self, node: Node, inputs: list[Value]) -> list[Value]:
        """What is joined from rounded parts, as a decoder's cache is, needs no rounding itself."""
        rounder = self._writes(node, 0)
        is_alike = all(is_float(x) and x.size and self._reads(node, slot) is rounder for slot, x in enumerate(inputs))
        if is_alike and isinstance(rounder, Format) and "axis" in node.attributes:
            parts = [self._reader(node, slot)(x) for slot, x in enumerate(inputs)]
            with contextlib.suppress(ValueError):  # the kernel says what is wrong
                return [
                    self.mark_rounded(np.ascontiguousarray(np.concatenate(parts, node.attributes["axis"])), rounder)
                ]
        return self._on_kernel(node, inputs)

    def _narrow_product(self, node: Node, inputs: list[Value]) -> list[Value]:
        left, kept = self.read(node, 0, inputs[0]), self.kept(node, 1, inputs[1])
        rounder = self._reads(node, 1)
        product = multiplied(left, inputs[1], rounder.round) if kept is None else multiplied(left, kept)
        return [self._round(product, self._writes(node, 0))]

    def kept(self, node: Node, slot: int, value: Array) -> Array | None:
        """An input as it is read, if it is a weight whose rounded copy is held."""
        return _kept(self.kernels, node.inputs[slot], self._marking(self._reads(node, slot)), value)

    def _on_kernel(self, node: Node, inputs: list[Value]) -> list[Value]:
        double = self._writes(node, 0) is FLOAT64 if node.outputs[0] else False
        if node.op == "MatMul" and self._is_tiled(node, inputs):
            outputs = by_columns(lambda tile: self.kernels.run(node, tile, self.read, self.precision, double), inputs)
        else:
            outputs = self.kernels.run(node, inputs, self.read, self.precision, double)
        if len(outputs) == 1 and is_float(outputs[0]):
            return [self._writer(node, 0).write(outputs[0])]
        return self.write_all(node, outputs)

    def _is_tiled(self, node: Node, inputs: list[Value]) -> bool:
        return (
            has_huge_matrix(node, inputs)
            and node.inputs[1] in self.kernels.model.weights
            and isinstance(self._reads(node, 1), Format)
            and not self.kernels.keeps(node, self.precision, 4 * inputs[1].size)
        )

    def read(self, node: Node, slot: int, value: Value) -> Value:
        if not is_float(value):
            return [self.read(node, slot, item) for item in value] if isinstance(value, list) else value
        return self._reader(node, slot)(value)

    def write_all(self, node: Node, outputs: list[Value]) -> list[Value]:
        return [self._write(node, slot, outputs[slot]) if name else None for slot, name in enumerate(node.outputs)]

    def _write(self, node: Node, slot: int, value: Value) -> Value:
        if not is_float(value):
            return [self._write(node, slot, item) for item in value] if isinstance(value, list) else value
        return self._writer(node, slot).round(value)

    def is_rounded(self, value: Array, rounder: Rounder) -> bool:
        """Whether this very array was written in that format. False says nothing of its values."""
        return self._marking(rounder).has_marked(value)

    def mark_rounded(self, value: Array, rounder: Rounder) -> Array:
        return self._marking(rounder).mark(value)

    def _round(self, value: Array, rounder: Rounder) -> Array:
        return self._marking(rounder).round(value)

    def _cast(self, node: Node, value: Array) -> Array:
        """One rounding. onnxruntime would go through float32, and round twice."""
        rounder = self._writes(node, 0)
        if isinstance(rounder, Format) and not node.attributes.get("saturate", 1):
            return replace(rounder, saturates=False).round(widen(value))
        return self._round(value if value.dtype.kind in "iuf" else value.astype(np.float64), rounder)


def _reader_of(
    kernels: Kernels,
    reads: Callable[[Node, int], Rounder],
    marking: Callable[[Rounder], Marking],
    node: Node,
    slot: int,
) -> _Change:
    """What becomes of a float tensor at this input."""
    model, name = kernels.model, node.inputs[slot]
    elem_type = model.types[name]
    if elem_type and elem_type not in FORMAT_OF_TYPE:
        return lambda x: to_codes(x, elem_type) if x.dtype == np.float64 else marking(reads(node, slot)).round(x)
    rounded = marking(reads(node, slot)).round
    if not _is_small_weight(model, name):
        is_shared = name in model.weights and len(model.consumers.get(name, ())) > 1
        return partial(_shared_weight, kernels, name, marking(reads(node, slot))) if is_shared else rounded
    weight = model.weights[name].read()
    known = rounded(weight)
    return lambda x: known if x is weight else rounded(x)


def _shared_weight(kernels: Kernels, name: str, marking: Marking, value: Array) -> Array:
    """One that several nodes read, as every layer does a table of rotations."""
    kept = _kept(kernels, name, marking, value)
    return marking.round(value) if kept is None else kept


def _kept(kernels: Kernels, name: str, marking: Marking, value: Array) -> Array | None:
    if marking.has_marked(value):
        return value
    kept = kernels.rounded_weight(name, value, marking.rounder)
    return None if kept is None else marking.mark(kept)


def _is_small_weight(model: Model, name: str) -> bool:
    """Such a weight is always in memory, and a rounded copy costs little."""
    weight = model.weights.get(name)
    if weight is None or FLOAT_TYPES.get(weight.elem_type, FLOAT64) is FLOAT64:
        return False
    return math.prod(weight.shape) <= FEW


def to_codes(unrounded: Array, elem_type: int) -> Array:
    """Finish a quantisation that the reference began."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(elem_type)
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(np.clip(np.rint(unrounded), int(limits.min), int(limits.max)).astype(dtype))
