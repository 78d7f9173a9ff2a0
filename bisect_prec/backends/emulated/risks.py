"""Nodes that pass with float32 inside their kernels, and would be ruined by a kernel that works in float16."""

from typing import NamedTuple

import numpy as np

from ...base.numerics.error import deviation
from ...base.numerics.formats import FLOAT16
from ...errors import Unsupported
from ...graph.model import Node, Value
from .inside import Inner, Rounded

# Trying these would cost as much as the model, and their sums seldom leave the range of their results.
COSTLY = frozenset({"MatMul", "Gemm", "Conv", "Attention", "Softmax", "LogSoftmax"})
_RUINED = 0.1


class Risk(NamedTuple):
    l2: float
    """Of the node's result."""
    beyond: Inner | None
    is_so_on_cuda: bool


def risk_of(node: Node, inputs: list[Value], result: Value) -> Risk | None:
    """From the inputs as the node reads them in float16, and what it gave."""
    if not np.isfinite(result).all():
        return None
    arithmetic = Rounded(FLOAT16)
    try:
        l2 = deviation(arithmetic.run(node, inputs)[0], result, 1.0, (1.0, 1.0)).l2
    except Unsupported:
        return None
    is_ruined = l2 > _RUINED or (arithmetic.beyond and l2 > FLOAT16.rtol)
    return Risk(l2, arithmetic.beyond, _works_in_float16_on_cuda(node, inputs)) if is_ruined else None


def _works_in_float16_on_cuda(node: Node, inputs: list[Value]) -> bool:
    """docs/hardware.md has the evidence."""
    return node.op in ("CumSum", "Sum", "ReduceSumSquare") or (
        node.op == "InstanceNormalization" and len(inputs[0]) > 1
    )
