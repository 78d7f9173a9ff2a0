"""Activations, and the products and convolutions that onnxruntime fuses with their neighbours."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bisect_prec.errors import Unsupported
from bisect_prec.reference.ops import activations
from bisect_prec.reference.ops.common import filter_terms, product_terms, stored
from bisect_prec.reference.ops.conv import conv
from bisect_prec.reference.ops.linalg import gemm, matmul
from bisect_prec.reference.registry import MICROSOFT, Array, operator

QUICK_GELU_ALPHA = stored(1.702)

# Parameters come in the order of FusedConv's activation_params.
_ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "": lambda x: x,
    "Clip": np.clip,
    "Elu": lambda x, alpha: activations.elu(x, alpha=alpha),
    "HardSigmoid": lambda x, alpha, beta: activations.hard_sigmoid(x, alpha=alpha, beta=beta),
    # The kernel reads no parameters for this one, even where they are given.
    "HardSwish": lambda x, *_: activations.hard_swish(x),
    "LeakyRelu": lambda x, alpha: activations.leaky_relu(x, alpha=alpha),
    "ParametricSoftplus": lambda x, alpha, beta: alpha * activations.softplus(beta * x),
    "Relu": activations.relu,
    "ScaledTanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "Selu": lambda x, alpha, gamma: activations.selu(x, alpha=alpha, gamma=gamma),
    "Sigmoid": activations.sigmoid,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Tanh": np.tanh,
    "ThresholdedRelu": lambda x, alpha: activations.thresholded_relu(x, alpha=alpha),
}


def _activate(x: Array, name: str, parameters: Sequence[float]) -> Array:
    if name not in _ACTIVATIONS:
        raise Unsupported(f"the activation {name}")
    return _ACTIVATIONS[name](x, *parameters)


@operator("Gelu", "BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Array, bias: Array | None = None) -> Array:
    return activations.gelu(x if bias is None else x + bias)


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return activations.gelu(x if bias is None else x + bias, approximate="tanh")


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Array, *, alpha: float = QUICK_GELU_ALPHA) -> Array:
    return activations.swish(x, alpha=alpha)


@operator("FusedConv", domain=MICROSOFT, terms=filter_terms)
def fused_conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    z: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> Array:
    y = conv(x, w, b, **geometry)
    return _activate(y if z is None else y + z, activation, activation_params)


@operator("FusedGemm", domain=MICROSOFT, terms=product_terms)
def fused_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **attributes: Any,
) -> Array:
    given = [value for value in (activation_alpha, activation_beta, activation_gamma) if value is not None]
    return _activate(gemm(a, b, c, **attributes), activation, given)


def as_factor(x: Array, transpose: int, transpose_batch: int) -> Array:
    if x.ndim < 2:
        return x
    if transpose_batch:
        # The rows' axis is stored ahead of the batch axes.
        x = np.moveaxis(x, 0, -2)
    return x.swapaxes(-1, -2) if transpose else x


@operator("FusedMatMul", domain=MICROSOFT, terms=product_terms)
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    return alpha * matmul(as_factor(a, transA, transBatchA), as_factor(b, transB, transBatchB))
