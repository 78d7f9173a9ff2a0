"""Activations, products and convolutions that onnxruntime fuses with their neighbours."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import Unsupported
from ..microsoft.fused import as_factor
from ..ops import conv as forward
from ..registry import MICROSOFT, Array
from .activations import SLOPES, gelu, swish
from .conv import conv
from .linalg import gemm, matmul
from .rules import Backward, BySlot, Linear, Point, add, derivative, sum_to, unchanged


def _activation(at: Point, total: Array, name: str, parameters: Sequence[float]) -> Linear:
    if name and name not in SLOPES:
        raise Unsupported(f"the activation {name}")
    return at.times(SLOPES[name](total, *parameters)) if name else unchanged


@derivative("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT, slots=(0, 1))
def bias_gelu(at: Point, x: Array, bias: Array | None = None) -> Backward:
    scale = at.times(gelu(add(x, bias), "tanh" if at.node.op == "FastGelu" else "none"))
    return lambda g: dict.fromkeys(at.wanted, scale(g))


@derivative("QuickGelu", domain=MICROSOFT)
def quick_gelu(at: Point, x: Array, *, alpha: float) -> Linear:
    return at.times(swish(x, alpha))


@derivative("FusedConv", domain=MICROSOFT, slots=range(4))
def fused_conv(
    at: Point,
    x: Array,
    w: Array,
    b: Array | None = None,
    z: Array | None = None,
    *,
    activation: str,
    activation_params: Sequence[float],
    **geometry: Any,
) -> Backward:
    activate = _activation(at, add(forward.conv(x, w, b, **geometry), z), activation, activation_params)
    convolve = conv(at, x, w, b, **geometry)

    def backward(g: Array) -> BySlot:
        h = activate(g)
        return convolve(h) | {3: h}

    return backward


@derivative("FusedGemm", domain=MICROSOFT, slots=range(3))
def fused_gemm(
    at: Point,
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    activation: str,
    activation_alpha: float | None,
    activation_beta: float | None,
    activation_gamma: float | None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Backward:
    product = (a.T if transA else a) @ (b.T if transB else b)
    total = add(alpha * product, None if c is None or not beta else beta * c)
    parameters = [value for value in (activation_alpha, activation_beta, activation_gamma) if value is not None]
    activate = _activation(at, total, activation, parameters)
    multiply = gemm(at, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return lambda g: multiply(activate(g))


@derivative("FusedMatMul", domain=MICROSOFT, slots=(0, 1), convert=False)
def fused_matmul(
    at: Point, a: Array, b: Array, *, alpha: float, transA: int, transB: int, transBatchA: int, transBatchB: int
) -> Backward:
    flags = (transA, transBatchA), (transB, transBatchB)
    factors = as_factor(a, *flags[0]), as_factor(b, *flags[1])
    multiply = matmul(at, *factors)

    def as_stored(slot: int, g: Array) -> Array:
        # The batch axes that were broadcast must be gone before the axes go back to their places.
        g = as_factor(sum_to(g, factors[slot].shape), flags[slot][0], 0)
        return np.moveaxis(g, -2, 0) if flags[slot][1] and g.ndim > 1 else g

    return lambda g: {slot: as_stored(slot, h) for slot, h in multiply(alpha * g).items()}
