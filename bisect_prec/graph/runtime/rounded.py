"""A node on onnxruntime's kernel, with what it reads and what it writes rounded to a precision."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np
import onnx

from ...base.numerics.formats import FLOAT32, FLOAT64, Array, Format, Rounder, is_float, widen
from ...base.numerics.parallel import by_parts
from ..convert import Precision
from ..evaluate import Iteration
from ..model import Node, Value
from ..tiles import by_columns, has_huge_matrix, multiplied
from ..types import FORMAT_OF_TYPE
from .kernels import Kernels

# IEEE 754 fixes their results, so numpy gives the kernel's very bits, and sooner.
_EXACT_IN_NUMPY: dict[str, np.ufunc] = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}

_Way = Callable[["RoundedKernels", Node, list[Value]], list[Value]]


class RoundedKernels:
    """Raises Unsupported where onnxruntime has no kernel."""

    def __init__(self, kernels: Kernels, precision: Precision) -> None:
        self.kernels = kernels
        self.precision = precision
        self._types = kernels.model.types
        self._reads, self._writes = cache(precision.reads), cache(precision.writes)
        self._rounded: dict[int, tuple[weakref.ref[Array], Rounder]] = {}
        """By an array's address. A new array there is told from the old one by the reference."""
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
            return RoundedKernels._in_numpy
        # In what order a float32 sum is taken hardly shows in 16 bits.
        is_narrow = isinstance(written, Format) and written.fraction_bits < FLOAT32.fraction_bits
        return RoundedKernels._narrow_product if node.op == "MatMul" and is_narrow else RoundedKernels._on_kernel

    def _as_cast(self, node: Node, inputs: list[Value]) -> list[Value]:
        return [self._cast(node, self.read(node, 0, inputs[0]))]

    def _in_numpy(self, node: Node, inputs: list[Value]) -> list[Value]:
        a, b = self.read(node, 0, inputs[0]), self.read(node, 1, inputs[1])
        return [self._round(np.asarray(by_parts(_EXACT_IN_NUMPY[node.op], a, b)), self._writes(node, 0))]

    def _narrow_product(self, node: Node, inputs: list[Value]) -> list[Value]:
        left, right, rounder = self.read(node, 0, inputs[0]), inputs[1], self._reads(node, 1)
        kept = self.kept(node, 1, right)
        if kept is None and has_huge_matrix(node, inputs):
            product = by_columns(lambda part: [multiplied(left, rounder.round(part[1]))], inputs)[0]
        else:
            product = multiplied(left, self.read(node, 1, right) if kept is None else kept)
        return [self._round(product, self._writes(node, 0))]

    def kept(self, node: Node, slot: int, value: Array) -> Array | None:
        """An input as it is read, if it is a weight whose rounded copy is held."""
        rounder = self._reads(node, slot)
        if self.is_rounded(value, rounder):
            return value
        kept = self.kernels.rounded_weight(node.inputs[slot], value, rounder)
        return None if kept is None else self.mark_rounded(kept, rounder)

    def _on_kernel(self, node: Node, inputs: list[Value]) -> list[Value]:
        double = self._writes(node, 0) is FLOAT64 if node.outputs[0] else False

        def on_kernel(values: list[Value]) -> list[Value]:
            return self.kernels.run(node, values, lambda at: self.read(node, at, values[at]), self.precision, double)

        is_tiled = (
            has_huge_matrix(node, inputs)
            and node.inputs[1] in self.kernels.model.weights
            and isinstance(self._reads(node, 1), Format)
            and not self.kernels.keeps(node, self.precision, 4 * inputs[1].size)
        )
        return self.write_all(node, by_columns(on_kernel, inputs) if is_tiled else on_kernel(inputs))

    def read(self, node: Node, slot: int, value: Value) -> Value:
        if not is_float(value):
            return [self.read(node, slot, item) for item in value] if isinstance(value, list) else value
        elem_type = self._types[node.inputs[slot]]
        if elem_type and elem_type not in FORMAT_OF_TYPE and value.dtype == np.float64:
            return to_codes(value, elem_type)
        return self._round(value, self._reads(node, slot))

    def write_all(self, node: Node, outputs: list[Value]) -> list[Value]:
        return [self._write(node, slot, outputs[slot]) if name else None for slot, name in enumerate(node.outputs)]

    def _write(self, node: Node, slot: int, value: Value) -> Value:
        if isinstance(value, list):
            return [self._write(node, slot, item) for item in value]
        return self._round(value, self._writes(node, slot)) if is_float(value) else value

    def is_rounded(self, value: Array, rounder: Rounder) -> bool:
        """Whether this very array was written in that format. False says nothing of its values."""
        if rounder is FLOAT32 and value.dtype == np.float32 and value.flags.aligned:
            return True
        mark = self._rounded.get(id(value))
        return mark is not None and mark[0]() is value and mark[1] == rounder

    def mark_rounded(self, value: Array, rounder: Rounder) -> Array:
        self._rounded[id(value)] = weakref.ref(value), rounder
        return value

    def _round(self, value: Array, rounder: Rounder) -> Array:
        return value if self.is_rounded(value, rounder) else self.mark_rounded(rounder.round(value), rounder)

    def _cast(self, node: Node, value: Array) -> Array:
        """One rounding. onnxruntime would go through float32, and round twice."""
        rounder = self.precision.writes(node, 0)
        if isinstance(rounder, Format) and not node.attributes.get("saturate", 1):
            return replace(rounder, saturates=False).round(widen(value))
        return self._round(value if value.dtype.kind in "iuf" else value.astype(np.float64), rounder)


def to_codes(unrounded: Array, elem_type: int) -> Array:
    """Finish a quantisation that the reference began."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(elem_type)
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(np.clip(np.rint(unrounded), int(limits.min), int(limits.max)).astype(dtype))
