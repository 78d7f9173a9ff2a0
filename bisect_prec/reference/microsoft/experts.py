"""A mixture of experts: each token goes through the few small networks that its router prefers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bisect_prec.errors import Unsupported
from bisect_prec.reference.microsoft.blockwise import PackedMatrix
from bisect_prec.reference.ops import activations
from bisect_prec.reference.registry import MICROSOFT, Array, operator

Layer = tuple[Array, Array | float]
"""Weights as [out, in], and a bias."""
Layers = Callable[[int], list[Layer]]
"""For an expert, its first layer, its last one and, if the first has a partner, that."""

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": activations.relu,
    "gelu": lambda x: activations.gelu(x, approximate="tanh"),
    "silu": activations.swish,
    "identity": lambda x: x,
}


@dataclass(frozen=True)
class Mixture:
    """The attributes that both operators have."""

    k: int = 1
    activation_type: str = "relu"
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    normalize_routing_weights: int = 0
    swiglu_fusion: int = 0
    swiglu_limit: float = np.inf

    @classmethod
    def of(cls, attributes: dict[str, Any]) -> "Mixture":
        own = {name: value for name, value in attributes.items() if name in cls.__annotations__}
        if others := [name for name, value in attributes.items() if value and name not in own]:
            raise Unsupported(f"the attribute {others[0]}")
        if (mixture := cls(**own)).activation_type not in (*ACTIVATIONS, "swiglu"):
            raise Unsupported(f"the activation {mixture.activation_type}")
        return mixture

    def route(self, logits: Array) -> tuple[Array, Array]:
        """Whether each token takes each expert, and the softmax that weighs them. A tie goes to the earlier one."""
        chosen = np.zeros(logits.shape, bool)
        np.put_along_axis(chosen, np.argsort(-logits, -1, kind="stable")[:, : self.k], True, -1)
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        if self.normalize_routing_weights:
            odds = np.where(chosen, odds, 0)
        return chosen, odds / odds.sum(-1, keepdims=True)

    def columns(self, width: int) -> tuple[slice, slice]:
        """Of the gate and of what it multiplies, where the first layer's results are followed by its partner's."""
        if self.swiglu_fusion == 1 and self.activation_type == "swiglu":
            return np.s_[0::2], np.s_[1::2]
        return np.s_[:width], np.s_[width:]

    def factors(self, hidden: Array, width: int) -> tuple[Array, Array | float]:
        """Whose product the last layer reads."""
        gate, value = (hidden[:, part] for part in self.columns(width))
        if self.activation_type != "swiglu":
            return ACTIVATIONS[self.activation_type](gate), value if value.size else 1.0
        limit = self.swiglu_limit
        opened = activations.swish(np.minimum(gate, limit), alpha=self.activation_alpha)
        return opened, np.clip(value, -limit, limit) + self.activation_beta

    def mix(self, x: Array, logits: Array, layers: Layers) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        chosen, weights = self.route(logits.reshape(len(rows), -1).astype(np.float64))
        y = np.zeros(rows.shape)
        for expert in np.flatnonzero(chosen.any(0)).tolist():
            taken, (first, (w, b), *partner) = chosen[:, expert], layers(expert)
            opened, value = self.factors(hidden_of(rows[taken].astype(np.float64), first, *partner), w.shape[1])
            y[taken] += weights[taken, expert, None] * ((opened * value) @ w.T + b)
        return y.reshape(x.shape)


def hidden_of(rows: Array, *layers: Layer) -> Array:
    return np.concatenate([rows @ w.T + b for w, b in layers], 1)


def float_layers(*stored: Array | None) -> Layers:
    pairs = [(w, b) for w, b in zip(stored[::2], (*stored[1::2], None), strict=False) if w is not None]
    return lambda at: [(w[at].astype(np.float64), 0.0 if b is None else b[at].astype(np.float64)) for w, b in pairs]


def packed_layers(stored: tuple[Array | None, ...], bits: int) -> Layers:
    """From each layer's codes, scales and bias, and then each one's zero points."""
    if any(x is not None for x in stored[12:]):
        raise Unsupported("the router's own weights, or scales for float8")
    given: list[Any] = [*stored, *[None] * 12]

    def layer(number: int, expert: int) -> Layer:
        codes, scales, bias = given[3 * number : 3 * number + 3]
        zeros, (height, width) = given[9 + number], (codes.shape[1], codes.shape[2] * 8 // bits)
        if zeros is not None and scales.ndim == 2:
            raise Unsupported("zero points without blocks")
        grid = scales[expert].astype(np.float64), None if zeros is None else zeros[expert]
        block = width * height // scales[expert].size
        weights = PackedMatrix(codes[expert], *grid, None, width, height, block, bits).whole()
        return weights, 0.0 if bias is None else bias[expert].astype(np.float64)

    return lambda expert: [layer(number, expert) for number in range(3) if given[3 * number] is not None]


# Not widened, so that only the experts in use are converted.
@operator("MoE", domain=MICROSOFT, widen=False)
def mixture_of_experts(x: Array, logits: Array, *stored: Array | None, **attributes: Any) -> Array:
    return Mixture.of(attributes).mix(x, logits, float_layers(*stored))


@operator("QMoE", domain=MICROSOFT, widen=False)
def quantized_mixture(
    x: Array,
    logits: Array,
    *stored: Array | None,
    accuracy_level: int = 0,  # How far the kernel may round `x`. The reference does not.
    block_size: int = 0,  # The scales' shape says it too.
    expert_weight_bits: int = 4,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Any,
) -> Array:
    if quant_type != "int" or weights_prepacked == 1:
        raise Unsupported("weights in small floats, or packed for a GPU kernel")
    return Mixture.of(attributes).mix(x, logits, packed_layers(stored, expert_weight_bits))
