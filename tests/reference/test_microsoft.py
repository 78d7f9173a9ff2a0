"""The float operators of com.microsoft, other than attention, against onnxruntime."""

import numpy as np
import pytest

from .differential import Case, integers, ms, normal

X, SKIP = normal(2, 5, 8), normal(2, 5, 8, seed=1)
GAMMA, BETA, BIAS = (normal(8, seed=seed) for seed in range(3))
CONV = (normal(2, 4, 6, 6), normal(6, 2, 3, 3), normal(6))
GEMM = (normal(5, 8), normal(3, 8), normal(3))
IDS, MASK = integers(np.int32, 0, 9, 2, 5), np.array([[1, 1, 1, 0, 0], [1] * 5], np.int32)
WORDS, PLACES = normal(10, 8), normal(12, 8)
POSITIONS = integers(np.int64, 0, 11, 2, 5)


def rotary(x, positions, pairs, **attributes):
    return ms("RotaryEmbedding", x, positions, normal(12, pairs), normal(12, pairs, seed=1), **attributes)


def fused_matmul(*flags):
    def stored(x, transpose, transpose_batch):
        x = x.swapaxes(-1, -2) if transpose else x
        return np.moveaxis(x, -2, 0).copy() if transpose_batch else x.copy()

    a, b = stored(normal(2, 3, 4, 5), *flags[:2]), stored(normal(2, 3, 5, 6), *flags[2:])
    names = ("transA", "transBatchA", "transB", "transBatchB")
    return ms("FusedMatMul", a, b, alpha=0.3, **dict(zip(names, flags, strict=True)))


CONV_ACTIVATIONS = {
    "Relu": None,
    "Tanh": None,
    "Sigmoid": None,
    "LeakyRelu": [0.1],
    "Clip": [-1.0, 2.0],
    "HardSwish": [0.3, 0.4],
    "HardSigmoid": [0.3, 0.4],
}
GEMM_ACTIVATIONS = dict.fromkeys(["Relu", "Tanh", "Sigmoid", "Softplus", "Softsign"], ()) | {
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
}
PARAMETERS = {"alpha": 0.3, "beta": 0.6, "gamma": 1.2}

CASES = {
    "Gelu": ms("Gelu", X),
    "BiasGelu": ms("BiasGelu", X, BIAS),
    "FastGelu": ms("FastGelu", X),
    "FastGelu with bias": ms("FastGelu", X, BIAS),
    "QuickGelu": ms("QuickGelu", X),
    "QuickGelu as SiLU": ms("QuickGelu", X, alpha=1.0),
    "SimplifiedLayerNormalization": Case("SimplifiedLayerNormalization", X, GAMMA, outputs=2),
    "SimplifiedLayerNormalization on two axes": Case("SimplifiedLayerNormalization", X, SKIP[0], axis=1, epsilon=0.1),
    "SkipLayerNormalization": ms("SkipLayerNormalization", X, SKIP, GAMMA),
    "SkipLayerNormalization in full": ms(
        "SkipLayerNormalization", X, SKIP[0], GAMMA, BETA, BIAS, epsilon=0.1, outputs=[0, 3]
    ),
    "SkipSimplifiedLayerNormalization": ms("SkipSimplifiedLayerNormalization", X, SKIP, GAMMA),
    "SkipSimplifiedLayerNormalization in full": ms(
        "SkipSimplifiedLayerNormalization", X, SKIP[:1], GAMMA, BIAS, epsilon=0.1, outputs=[0, 3]
    ),
    "EmbedLayerNormalization": ms(
        "EmbedLayerNormalization", IDS, None, WORDS, PLACES, None, GAMMA, BETA, outputs=2, fed=[2]
    ),
    "EmbedLayerNormalization in full": ms(
        "EmbedLayerNormalization",
        *(IDS, IDS % 2, WORDS, PLACES, normal(2, 8), GAMMA, BETA, MASK, IDS[1:]),
        epsilon=0.1,
        outputs=3,
        fed=[2],
    ),
    "RotaryEmbedding": rotary(X, POSITIONS, 2),
    "RotaryEmbedding from an offset": rotary(X, np.array([3]), 2, interleaved=1),
    "RotaryEmbedding of heads": rotary(normal(2, 3, 5, 4), POSITIONS, 2),
    "RotaryEmbedding in part": rotary(normal(2, 5, 16), POSITIONS, 2, num_heads=2, rotary_embedding_dim=4),
    **{
        f"FusedConv {name}": ms("FusedConv", *CONV, group=2, activation=name, activation_params=parameters)
        for name, parameters in CONV_ACTIVATIONS.items()
    },
    "FusedConv with a sum": ms("FusedConv", *CONV, normal(2, 6, 6, 6), group=2, pads=[1] * 4, activation="Relu"),
    **{
        f"FusedGemm {name}": ms(
            "FusedGemm",
            *GEMM,
            transB=1,
            alpha=0.5,
            beta=2.0,
            activation=name,
            **{f"activation_{key}": PARAMETERS[key] for key in keys},
        )
        for name, keys in GEMM_ACTIVATIONS.items()
    },
    **{f"FusedMatMul {flags}": fused_matmul(*flags) for flags in np.ndindex(2, 2, 2, 2)},
    "FusedMatMul of a vector": ms("FusedMatMul", X, BIAS, transB=1),
    **{f"CDist {metric}": ms("CDist", *GEMM[:2], metric=metric) for metric in ("euclidean", "sqeuclidean")},
    "Inverse": ms("Inverse", normal(3, 4, 4) + 4 * np.eye(4, dtype=np.float32)),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime(name):
    CASES[name].assert_matches_onnxruntime()


@pytest.mark.parametrize("name", CASES)
def test_is_float64(name):
    CASES[name].assert_float64()


def test_distances_of_close_points_do_not_cancel():
    a = np.array([[1e8, 1e8]])
    assert ms("CDist", a, a + np.array([0.375, 0.5]), metric="euclidean").reference()[0].item() == 0.625


def test_a_singular_matrix_spoils_only_its_own_inverse():
    (inverses,) = ms("Inverse", np.array([[[1.0, 2], [2, 4]], [[2, 0], [0, 4]]])).reference()
    assert np.isnan(inverses[0]).all()
    assert inverses[1].tolist() == [[0.5, 0], [0, 0.25]]


def test_rotary_modes_without_an_agreed_meaning_are_unchecked():
    assert "scale" in rotary(X, POSITIONS, 2, scale=0.5).unchecked()
    assert "wider" in rotary(X, POSITIONS, 4, num_heads=1, rotary_embedding_dim=4).unchecked()
