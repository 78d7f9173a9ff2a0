"""The rule behind --rtol and --atol, which also says where an inner tensor crosses.

Users have tuned their flags against it, so its default atol never changes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ..base import thresholds
from ..base.numerics.formats import Array, Format, is_float
from ..base.numerics.sizes import NOISE, typical_size
from ..graph.evaluate import Step
from ..graph.model import Node
from ..reference.registry import has_trait, operator_of, terms_of

_PRODUCTS = frozenset("MatMul Gemm FusedMatMul FusedGemm Conv FusedConv".split())
_POWER_OF_COUNT = {"ReduceSum": 0.5, "ReduceMean": -0.5, "GlobalAveragePool": -0.5}
_KEEPING = frozenset("Identity Reshape Flatten Squeeze Unsqueeze Transpose Cast Neg Abs Relu LeakyRelu Tanh".split())


@dataclass(frozen=True)
class Tolerance:
    """|got - ref| <= atol + rtol * |ref|. Without an atol, it is rtol times the tensor's typical size."""

    format: Format
    rtol: float
    atol: float | None = None

    def atol_for(self, size: float) -> float:
        # The subnormal step lets a correctly rounded tiny value pass.
        return self.rtol * size + self.format.smallest_subnormal if self.atol is None else self.atol


def size_at_scale(reference: Array, scale: float | None) -> float:
    """The typical size or, where the values cannot show one, the scale of their terms up to 1."""
    size = typical_size(reference)
    if scale and (reference.size < thresholds.FEW_ELEMENTS or size < NOISE * scale):
        return max(size, min(scale, 1.0))
    return size


def scale_of_terms(step: Step, known: Mapping[str, float]) -> float:
    """Of a result that has few elements or looks like noise, and otherwise 0."""
    node, result = step.node, step.outputs[0] if step.outputs else None
    if result is None or not is_float(result) or not result.size:
        return 0.0
    if (result.size >= thresholds.FEW_ELEMENTS and not abs(result.item(0)) < 1e-9) or operator_of(node) is None:
        return 0.0
    terms = [x for x in step.inputs[:2] if is_float(x) and x.size]
    # n terms of random sign add up to sqrt(n) times one of them.
    if node.op in _PRODUCTS and len(terms) == 2:
        return math.prod(map(typical_size, terms)) * math.sqrt(terms_of(node, step.inputs, result))
    if node.op in _POWER_OF_COUNT and terms:
        return float(typical_size(terms[0]) * terms_of(node, step.inputs, result) ** _POWER_OF_COUNT[node.op])
    # A small difference is meant to have its digits, unless it has none even in float64.
    if has_trait(node, "adds") and terms and abs(result).max() < NOISE * typical_size(terms[0]):
        return typical_size(terms[0])
    return max(known.get(name, 0.0) for name in node.inputs) if keeps_terms(node) else 0.0


def keeps_terms(node: Node) -> bool:
    """Whether the scale of its terms may be that of its inputs' terms."""
    return node.op in _KEEPING or has_trait(node, "adds")
