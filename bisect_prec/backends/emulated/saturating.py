"""The int8 products of an x86 processor without VNNI, which adds each pair of uint8 x int8 products in 16 bits."""

from dataclasses import dataclass

import numpy as np

from ...base.numerics.formats import Array
from ...graph.evaluate import Engine, Iteration
from ...graph.model import Node, Value
from ...graph.roles import is_quantized

# 2 * 255 * 64 fits in 16 bits, which is why reduce_range keeps weights to 7 bits.
_SAFE = 64


def may_saturate(node: Node, inputs: list[Value]) -> bool:
    """Whether it multiplies by int8 weights that use all 8 bits."""
    weights = (x for x in inputs[1:] if isinstance(x, np.ndarray) and x.dtype == np.int8 and x.ndim > 1)
    return is_quantized(node) and any(max(int(x.max(initial=0)), -int(x.min(initial=0))) > _SAFE for x in weights)


@dataclass(frozen=True)
class Saturating:
    """It changes MatMulInteger, whose integer result shows the loss as it is."""

    engine: Engine
    exact: Engine
    is_on: bool = True
    """Off, it is a processor that adds them exactly."""

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        if (
            node.op != "MatMulInteger"
            or inputs[0].dtype != np.uint8
            or inputs[1].ndim != 2
            or not may_saturate(node, inputs)
        ):
            return self.engine.run(node, inputs, iteration)
        return [self.exact.run(node, inputs, iteration)[0] - (_lost(*inputs[:2]) if self.is_on else 0)]


def _lost(a: Array, b: Array) -> Array:
    lost = np.zeros((*a.shape[:-1], b.shape[1]), np.int32)
    for k in range(0, len(b) - 1, 2):
        pair = (a[..., k : k + 2].astype(np.float32) @ b[k : k + 2].astype(np.float32)).astype(np.int32)
        lost += pair - np.clip(pair, -(2**15), 2**15 - 1)
    return lost
