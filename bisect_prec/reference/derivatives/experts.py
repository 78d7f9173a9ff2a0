"""Mixtures of experts, while each token keeps the experts that it has."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..microsoft.experts import Layers, Mixture, float_layers, hidden_of, packed_layers
from ..registry import MICROSOFT, Array
from .activations import gelu, relu, swish, through_softmax
from .rules import Backward, BySlot, Point, derivative

_SLOPES: dict[str, Callable[[Array], Any]] = {
    "relu": relu,
    "gelu": lambda x: gelu(x, "tanh"),
    "silu": lambda x: swish(x, 1),
    "identity": lambda x: 1,
}


def _before_the_activation(mixture: Mixture, hidden: Array, g: Array) -> Array:
    gates, values = mixture.columns(g.shape[1])
    (opened, value), gate, limit = mixture.factors(hidden, g.shape[1]), hidden[:, gates], mixture.swiglu_limit
    found = np.zeros_like(hidden)
    if mixture.activation_type == "swiglu":
        found[:, gates] = np.where(gate < limit, g * value * swish(gate, mixture.activation_alpha), 0)
        found[:, values] = np.where(np.abs(hidden[:, values]) < limit, g * opened, 0)
    else:
        found[:, gates] = g * value * _SLOPES[mixture.activation_type](gate)
        found[:, values] = g * opened if np.ndim(value) else 0
    return found


def _mixing(at: Point, mixture: Mixture, layers: Layers) -> Backward:
    """Beyond the first two, the wanted slots are each layer's weights and bias in turn."""
    x, logits = at.inputs[:2]
    rows = x.reshape(-1, x.shape[-1]).astype(np.float64)
    chosen, weights = mixture.route(logits.reshape(len(rows), -1).astype(np.float64))

    def backward(g: Array) -> BySlot:
        g_rows, g_weights = np.zeros(rows.shape), np.zeros(weights.shape)
        found = {slot: np.zeros(at.inputs[slot].shape) for slot in at.wanted - {0, 1}}
        for expert in np.flatnonzero(chosen.any(0)).tolist():
            taken, (first, (w, b), *partner) = chosen[:, expert], layers(expert)
            hidden, g_y = hidden_of(rows[taken], first, *partner), g.reshape(rows.shape)[taken]
            product = np.multiply(*mixture.factors(hidden, w.shape[1]))
            g_weights[taken, expert] = np.vecdot(g_y, product @ w.T + b)
            g_last = g_y * weights[taken, expert, None]
            g_first, g_partner = np.split(_before_the_activation(mixture, hidden, g_last @ w), [len(first[0])], 1)
            g_rows[taken] += g_first @ first[0] + (g_partner @ partner[0][0] if partner else 0)
            for slot, cotangents in found.items():
                h, read = ((g_first, rows[taken]), (g_last, product), (g_partner, rows[taken]))[slot // 2 - 1]
                cotangents[expert] = h.sum(0) if slot % 2 else h.T @ read
        found |= {0: g_rows.reshape(x.shape), 1: through_softmax(g_weights, weights).reshape(logits.shape)}
        return {slot: at.real(h) for slot, h in found.items()}

    return backward


@derivative("MoE", domain=MICROSOFT, slots=range(8), convert=False)
def mixture_of_experts(at: Point, x: Array, logits: Array, *stored: Array | None, **attributes: Any) -> Backward:
    return _mixing(at, Mixture.of(attributes), float_layers(*stored))


@derivative("QMoE", domain=MICROSOFT, slots=(0, 1), convert=False)
def quantized_mixture(at: Point, x: Array, logits: Array, *stored: Array | None, **attributes: Any) -> Backward:
    at.compute()  # Refuses the modes that have no float64 code.
    shared = {name: value for name, value in attributes.items() if name in Mixture.__annotations__}
    return _mixing(at, Mixture(**shared), packed_layers(stored, attributes["expert_weight_bits"]))
