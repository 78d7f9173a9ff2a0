"""The natural scale of a sum, for when its own values cannot show it.

One logit that happens to be near zero is no reason to demand more digits of it than of a batch of them,
and a sum that is zero on paper holds only float64's noise. The terms that were added show the scale.
"""

import math

from ..graph.evaluate import Step
from ..numerics.formats import is_float
from ..numerics.tolerance import FEW, NOISE, typical_size

_PRODUCTS = frozenset({"MatMul", "Gemm", "FusedMatMul", "FusedGemm", "Conv", "FusedConv"})
_MEANS = frozenset({"ReduceMean", "GlobalAveragePool"})
_ADDITIONS = frozenset({"Add", "Sub"})
# Near zero, these hand their input's scale on.
_KEEPING = frozenset("Identity Reshape Flatten Squeeze Unsqueeze Transpose Cast Neg Abs Relu LeakyRelu Tanh".split())


def note_scale(step: Step, scales: dict[str, float]) -> None:
    """Add the scale of this step's output, if it has few elements or looks like noise."""
    node = step.node
    result = step.outputs[0] if step.outputs else None
    if result is None or not is_float(result) or not result.size or node.domain not in ("", "com.microsoft"):
        return
    if result.size >= FEW and not abs(float(result.flat[0])) < 1e-9:
        return
    terms = [x for x in step.inputs[:2] if is_float(x) and x.size]
    scale = 0.0
    # n terms of random sign add up to sqrt(n) times one of them.
    if node.op in _PRODUCTS and len(terms) == 2:
        count = terms[1][0].size if "Conv" in node.op else terms[0].shape[0 if node.attributes.get("transA") else -1]
        scale = typical_size(terms[0]) * typical_size(terms[1]) * math.sqrt(count)
    elif terms and (node.op in _MEANS or node.op == "ReduceSum"):
        scale = typical_size(terms[0]) * (terms[0].size / result.size) ** (-0.5 if node.op in _MEANS else 0.5)
    elif node.op in _KEEPING or node.op in _ADDITIONS:
        scale = max(scales.get(name, 0.0) for name in node.inputs)
    # A small difference is meant to have its digits, unless it has none even in float64.
    if node.op in _ADDITIONS and terms and abs(result).max() < NOISE * typical_size(terms[0]):
        scale = typical_size(terms[0])
    if scale:
        scales[node.outputs[0]] = scale
