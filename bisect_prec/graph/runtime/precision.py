"""Which format each node reads and writes."""

from collections.abc import Collection

from onnx import TensorProto

from ...base.numerics.formats import FLOAT32, FLOAT64, TF32, Format, Rounder
from ..convert import Precision
from ..model import Model, Node
from ..roles import is_quantized, is_size_input
from ..schemas import NEWEST, Slot, signature_of
from ..types import FLOAT_TYPES, FORMAT_OF_TYPE, TYPE_OF_FORMAT

# Tensor cores round the two factors of a product, and write float32.
_TF32_OPS = frozenset("MatMul Gemm Conv ConvTranspose Einsum FusedMatMul FusedGemm FusedConv".split())
# Attention multiplies its query, key and value. Microsoft's projects them from its first two inputs.
_TF32_FACTORS = {
    ("", "Attention"): 3,
    ("com.microsoft", "Attention"): 2,
    **dict.fromkeys((("com.microsoft", "MultiHeadAttention"), ("com.microsoft", "GroupQueryAttention")), 3),
}


class AsStored:
    """Each tensor in its declared type, with float64 replaced by `double_as`."""

    def __init__(self, model: Model, double_as: Format = FLOAT64) -> None:
        self._types = model.types
        self._formats = FORMAT_OF_TYPE | {TensorProto.DOUBLE: double_as}

    def reads(self, node: Node, slot: int) -> Format:
        return self._formats.get(self._types[node.inputs[slot]], FLOAT32)

    def writes(self, node: Node, slot: int) -> Format:
        return self._formats.get(self._types[node.outputs[slot]], FLOAT32)


class Uniform:
    """One format wherever the operator's schema allows it, and float32 elsewhere.

    The newest schema decides, since a converter can raise the opset. Formats that ONNX has no arithmetic
    for go where float16 can.
    """

    def __init__(self, fmt: Format) -> None:
        self.format = fmt
        elem_type = TYPE_OF_FORMAT.get(fmt)
        self._elem_type = elem_type if elem_type in FLOAT_TYPES else TensorProto.FLOAT16

    def reads(self, node: Node, slot: int) -> Format:
        if self.format is TF32:
            return TF32 if slot < _TF32_FACTORS.get((node.domain, node.op), 2 * (node.op in _TF32_OPS)) else FLOAT32
        if is_size_input(node, slot):
            return FLOAT32
        signature = signature_of(node, NEWEST)
        return self._allowed(node, signature.input(slot) if signature else None)

    def writes(self, node: Node, slot: int) -> Format:
        signature = signature_of(node, NEWEST)
        return FLOAT32 if self.format is TF32 else self._allowed(node, signature.output(slot) if signature else None)

    def _allowed(self, node: Node, slot: Slot | None) -> Format:
        if slot is None:
            return self.format
        return self.format if self._elem_type in slot.types and not is_quantized(node) else FLOAT32


class Mixed:
    """Some nodes in a wide precision, and the others in a narrow one."""

    def __init__(self, narrow: Precision, wide: Precision, keep: Collection[str]) -> None:
        self._narrow, self._wide, self._keep = narrow, wide, frozenset(keep)

    def reads(self, node: Node, slot: int) -> Rounder:
        return (self._wide if node.name in self._keep else self._narrow).reads(node, slot)

    def writes(self, node: Node, slot: int) -> Rounder:
        return (self._wide if node.name in self._keep else self._narrow).writes(node, slot)
