"""A node on onnxruntime's kernel, with what it reads and what it writes rounded to a precision."""

from dataclasses import replace
from weakref import WeakValueDictionary

import ml_dtypes
import numpy as np
import onnx

from ...base.numerics.formats import FLOAT32, FLOAT64, Array, Format, Rounder, is_float, widen
from ..convert import Precision
from ..evaluate import Iteration
from ..model import Node, Value
from ..tiles import by_columns, has_huge_matrix
from ..types import FORMAT_OF_TYPE
from .kernels import Kernels


class RoundedKernels:
    """Raises Unsupported where onnxruntime has no kernel."""

    def __init__(self, kernels: Kernels, precision: Precision) -> None:
        self.kernels = kernels
        self.precision = precision
        self._types = kernels.model.types
        self._rounded: WeakValueDictionary[tuple[int, Rounder], Array] = WeakValueDictionary()

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        if node.op in ("Cast", "CastLike") and self._types[node.outputs[0]] in FORMAT_OF_TYPE:
            return [self._cast(node, self.read(node, 0, inputs[0]))]
        double = self.precision.writes(node, 0) is FLOAT64 if node.outputs[0] else False

        def on_kernel(values: list[Value]) -> list[Value]:
            return self.kernels.run(node, values, lambda at: self.read(node, at, values[at]), self.precision, double)

        is_tiled = (
            has_huge_matrix(node, inputs)
            and node.inputs[1] in self.kernels.model.weights
            and isinstance(self.precision.reads(node, 1), Format)
            and not self.kernels.keeps(node, self.precision, 4 * inputs[1].size)
        )
        return self.write_all(node, by_columns(on_kernel, inputs) if is_tiled else on_kernel(inputs))

    def read(self, node: Node, slot: int, value: Value) -> Value:
        if isinstance(value, list):
            return [self.read(node, slot, item) for item in value]
        if not is_float(value):
            return value
        elem_type = self._types[node.inputs[slot]]
        if elem_type and elem_type not in FORMAT_OF_TYPE and value.dtype == np.float64:
            return to_codes(value, elem_type)
        return self._round(value, self.precision.reads(node, slot))

    def write_all(self, node: Node, outputs: list[Value]) -> list[Value]:
        return [self._write(node, slot, outputs[slot]) if name else None for slot, name in enumerate(node.outputs)]

    def _write(self, node: Node, slot: int, value: Value) -> Value:
        if isinstance(value, list):
            return [self._write(node, slot, item) for item in value]
        return self._round(value, self.precision.writes(node, slot)) if is_float(value) else value

    def is_rounded(self, value: Array, rounder: Rounder) -> bool:
        """Whether this very array was written in that format. False says nothing of its values."""
        if rounder is FLOAT32 and value.dtype == np.float32 and value.flags.aligned:
            return True
        return self._rounded.get((id(value), rounder)) is value

    def mark_rounded(self, value: Array, rounder: Rounder) -> Array:
        self._rounded[id(value), rounder] = value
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
