"""Experts, linear attention and diffusion's operators, against onnxruntime or the standard operators they fuse."""

import numpy as np
import pytest

from .differential import Case, integers, ms, normal
from .single_node import run_onnxruntime

X, ROUTER = normal(2, 3, 32), normal(6, 4)
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "activation_alpha": 1.5, "activation_beta": 1.0}


def experts(first, **attributes):
    layers = normal(4, first, 32) / 4, normal(4, first), normal(4, 32, 16) / 4, normal(4, 32)
    return ms("MoE", X, ROUTER, *layers, **attributes)


def packed(bits, blocks=(), zeros=False, **attributes):
    def layer(height):
        scales = np.abs(normal(4, height, *blocks)) / 2 ** (bits + 1)
        return integers(np.uint8, 0, 255, 4, height, 4 * bits), scales, normal(4, height)

    points = [None] * 3 + [integers(np.uint8, 0, 255, 4, height, 1) for height in (64, 32)] if zeros else []
    return ms("QMoE", X, ROUTER, *layer(64), *layer(32), *points, expert_weight_bits=bits, k=2, **SWIGLU, **attributes)


def linear(rule, queries, keys, states, decays):
    gates = -np.abs(normal(2, 3, decays)) if "gated" in rule else None, np.abs(normal(2, 3, states)) / 3
    inputs = normal(2, 3, 4 * queries), normal(2, 3, 4 * keys, seed=1) / 2, normal(2, 3, 5 * states)
    past, heads = normal(2, states, 4, 5), {"q_num_heads": queries, "kv_num_heads": states}
    return ms("LinearAttention", *inputs, past, *gates[: 1 + ("delta" in rule)], update_rule=rule, outputs=2, **heads)


def delta_net(decay, *gates, **attributes):
    heads = normal(2, 3, 2, 8), normal(2, 3, 2, 8, seed=1) / 300, normal(2, 3, 4, 5)
    rest = decay, np.abs(normal(2, 3, 4, seed=1)) / 3, normal(2, 4, 5, 8)
    return ms("GatedDeltaNet", *heads, None, *rest, *gates, outputs=2, **attributes)


def attention(tokens, total, past, *others, **attributes):
    inputs = normal(1, tokens, 64), normal(1, tokens, 32), normal(1, tokens, 32, seed=1), *normal(2, 1, 2, past, 16)
    sizes = np.int32([total - 1]), np.int32(total)
    return ms("GroupQueryAttention", *inputs, *sizes, *others, num_heads=4, kv_num_heads=2, **attributes)


def windowed(tokens, total, capacity):
    return attention(tokens, total, capacity, sliding_window_cache=1, local_window_size=3, outputs=3)


CASES = {
    "MoE": experts(16, k=2, activation_type="relu"),
    "MoE gelu": experts(16, k=1, activation_type="gelu"),
    "MoE silu": experts(16, k=3, activation_type="silu", normalize_routing_weights=1),
    "MoE swiglu": experts(32, k=2, normalize_routing_weights=1, swiglu_limit=1.5, **SWIGLU),
    "QMoE": packed(4, normalize_routing_weights=1),
    "QMoE 8 bits": packed(8, normalize_routing_weights=1),
    "QMoE blocks": packed(4, (2,), block_size=16, normalize_routing_weights=1),
    "QMoE zero points": packed(4, (2,), True, block_size=16, normalize_routing_weights=1),
    "linear": linear("linear", 4, 2, 2, 2),
    "gated": linear("gated", 2, 2, 2, 8),
    "delta": linear("delta", 2, 2, 2, 2),
    "gated delta with shared keys": linear("gated_delta", 2, 2, 4, 4),
    "delta net": delta_net(normal(2, 3, 4) / 9 - 0.3),
    "delta net, a decay for each feature": delta_net(normal(2, 3, 4, 8) / 9 - 0.3),
    "delta net with gates": delta_net(
        normal(2, 3, 4),
        normal(4),
        normal(4, seed=1),
        gate_activation="softplus",
        beta_activation="sigmoid",
        qk_l2_norm=1,
    ),
    **{
        f"three streams of positions, layout {layout}": ms(
            "MRotaryEmbedding",
            X,
            integers(np.int64, 0, 8, 3, 2, 3),
            normal(9, 7),
            normal(9, 7, seed=1),
            mrope_section=[3, 2, 2],
            mrope_layout=layout,
            interleaved=layout,
            num_heads=2,
            rotary_embedding_dim=14,
        )
        for layout in (0, 1)
    },
    "conv": ms("CausalConvWithState", X, normal(3, 1, 4), normal(3), normal(2, 3, 3), activation="silu", outputs=2),
    "conv, dilated": ms("CausalConvWithState", X, normal(32, 1, 3), channels_last=1, dilation=2, outputs=2),
    "gate": ms("LinearAttentionGate", X, normal(32), normal(32, seed=1), normal(2, 3, 32, seed=1), outputs=2),
    "gated norm": ms("GatedRMSNorm", X, normal(8), normal(2, 3, 32, seed=1)),
    "gated norm, sigmoid": ms("GatedRMSNorm", X / 99, normal(32), normal(2, 3, 32, seed=1), activation="sigmoid"),
    "gated add": ms("GatedAdd", X, normal(2, 3, 32, seed=1), normal(2, 3, 1)),
    "window, prompt": windowed(5, 5, 3),
    "window, token": windowed(1, 8, 3),
    "window with slack": windowed(2, 8, 5),
}

IMAGE, CHANNELS = normal(2, 3, 5, 6), (normal(6), normal(6, seed=1))
ROTARY, NORMS = (normal(9, 8), normal(9, 8, seed=1)), (normal(16), normal(16, seed=1))


def standard(op, *inputs, **attributes):
    case = Case(op, *inputs, **attributes)
    return run_onnxruntime(case.model, case.feeds)[0]


def group_norm(x):
    return standard("GroupNormalization", x.transpose(0, 3, 1, 2), *CHANNELS, num_groups=2).transpose(0, 2, 3, 1)


def with_norms_before():
    def normed(x, weight):
        heads = x.reshape(1, 2, -1, 16)
        return (heads / np.sqrt((heads * heads).mean(-1, keepdims=True) + 0.5) * weight).reshape(x.shape)

    queries, keys = normed(normal(1, 2, 64), NORMS[0]), normed(normal(1, 2, 32), NORMS[1])
    rest = normal(1, 2, 32, seed=1), *normal(2, 1, 2, 3, 16), np.int32([4]), np.int32(5), *ROTARY
    op = "com.microsoft:GroupQueryAttention"
    return standard(op, queries, keys, *rest, num_heads=4, kv_num_heads=2, do_rotary=1, outputs=3)


def with_a_partner():
    gate, up, down = normal(4, 16, 32) / 4, normal(4, 16, 32, seed=1) / 4, normal(4, 32, 16)
    fused = np.stack([gate, up], 2).reshape(4, 32, 32)
    expected = standard("com.microsoft:MoE", X, ROUTER, fused, None, down, activation_type="swiglu", swiglu_fusion=1)
    return ms("MoE", X, ROUTER, gate, None, down, None, up, activation_type="silu"), expected


def not_normalised():
    """The CPU kernel of QMoE always normalises, unlike that of MoE."""
    case, odds = packed(4, normalize_routing_weights=1), np.sort(np.exp(ROUTER))
    share = odds[:, -2:].sum(1) / odds.sum(1)
    return packed(4), run_onnxruntime(case.model, case.feeds)[0] * share.reshape(2, 3, 1)


def silu(x):
    return x / (1 + np.exp(-x))


# The CPU provider has no kernel for these. Each function gives a node and its first result.
FOR_GPUS = {
    "GroupNorm": lambda: (ms("GroupNorm", IMAGE, *CHANNELS, groups=2, activation=1), silu(group_norm(IMAGE))),
    "SkipGroupNorm": lambda: (
        ms("SkipGroupNorm", IMAGE, *CHANNELS, normal(2, 6), normal(6, seed=2), groups=2, activation=0, outputs=2),
        group_norm(IMAGE + normal(2, 6)[:, None, None] + normal(6, seed=2)),
    ),
    "NhwcConv": lambda: (
        ms("NhwcConv", IMAGE, normal(4, 2, 3, 3), normal(4), group=2, pads=[1, 0, 0, 1]),
        standard(
            "Conv",
            *(x.transpose(0, 3, 1, 2) for x in (IMAGE, normal(4, 2, 3, 3))),
            normal(4),
            group=2,
            pads=[1, 0, 0, 1],
        ).transpose(0, 2, 3, 1),
    ),
    "BiasSplitGelu": lambda: (
        ms("BiasSplitGelu", X, normal(32)),
        (X + normal(32))[..., :16] * standard("Gelu", (X + normal(32))[..., 16:]),
    ),
    "BiasAdd": lambda: (ms("BiasAdd", X, normal(32), 2 * X), 3 * X + normal(32)),
    "projected gate": lambda: (
        ms("GatedAdd", X, 2 * X, normal(2, 3, 4), normal(4, 1)),
        X + 2 * X / (1 + np.exp(-normal(2, 3, 4) @ normal(4, 1))),
    ),
    "norms in attention": lambda: (
        attention(2, 5, 3, *ROTARY, *[None] * 5, *NORMS, do_rotary=1, qk_norm_epsilon=0.5, outputs=3),
        with_norms_before(),
    ),
    "experts with a third layer": with_a_partner,
    "experts whose weights are not normalised": not_normalised,
}
FUSED = {name: made() for name, made in FOR_GPUS.items()}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime_in_float64(name):
    CASES[name].assert_matches_onnxruntime(1e-4)
    CASES[name].assert_float64()


@pytest.mark.parametrize("name", FUSED)
def test_matches_the_operators_that_it_fuses_in_float64(name):
    case, expected = FUSED[name]
    np.testing.assert_allclose(case.reference()[0], expected, rtol=1e-4, atol=1e-4)
    case.assert_float64()
