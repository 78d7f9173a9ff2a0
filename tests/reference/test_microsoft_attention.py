"""The attention operators of com.microsoft against onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto

from .attention_inputs import BATCH, BIAS, HEADS, KEY, MASKS, PAST, TOKENS, VALUE, WEIGHTS, X, flags, int32, multi_head
from .differential import Case, integers, normal

# A penalty this mild shows exactly where, and how often, it is applied.
MILD = {"mask_filter_value": -2.0}


def attention(*inputs, **keywords):
    return Case("com.microsoft:Attention", *inputs, num_heads=HEADS, **keywords)


def group_query(lengths, tokens, buffer=0, packed=False, rotary_pairs=0, more=(), **attributes):
    """Four query heads and two key heads of width 32. `lengths` counts the cached and the new tokens."""
    batch = len(lengths)
    new = [normal(batch, tokens, 32 * heads, seed=seed) for seed, heads in enumerate([4, 2, 2])]
    past = [normal(batch, 2, buffer, 32, seed=seed) if buffer else None for seed in (1, 2)]
    caches = [normal(16, rotary_pairs, seed=seed) if rotary_pairs else None for seed in (1, 2)]
    return Case(
        "com.microsoft:GroupQueryAttention",
        *([np.concatenate(new, axis=-1), None, None] if packed else new),
        *past,
        int32(*lengths) - 1,
        np.int32(max(lengths)),
        *caches,
        *more,
        outputs=3,
        num_heads=4,
        kv_num_heads=2,
        do_rotary=int(rotary_pairs > 0),
        **attributes,
    )


CASES = {
    "Attention": attention(X, WEIGHTS, BIAS),
    **{
        f"Attention, mask {name}, causal {causal}": attention(X, WEIGHTS, BIAS, mask, unidirectional=causal, **MILD)
        for name, mask in MASKS.items()
        for causal in (0, 1)
    },
    "Attention, default penalty": attention(X, WEIGHTS, BIAS, MASKS["lengths"]),
    "Attention, uneven sizes": attention(X, WEIGHTS, BIAS, qkv_hidden_sizes=[6, 6, 12], scale=0.3),
    "Attention, bias": attention(X, WEIGHTS, BIAS, MASKS["lengths"], None, normal(1, HEADS, TOKENS, TOKENS)),
    "Attention, present": attention(X, WEIGHTS, BIAS, outputs=2, unidirectional=1),
    "Attention, past": attention(X, WEIGHTS, BIAS, flags(BATCH, 8), PAST, outputs=2, unidirectional=1, **MILD),
    "MultiHeadAttention": multi_head(X, KEY, VALUE),
    **{
        f"MultiHeadAttention, mask {name}, causal {causal}": multi_head(
            X, KEY, VALUE, BIAS, mask, unidirectional=causal, **MILD
        )
        for name, mask in MASKS.items()
        for causal in (0, 1)
        if name != "ends and starts"
    },
    "MultiHeadAttention, cross": multi_head(X, normal(BATCH, 7, 8), normal(BATCH, 7, 12), normal(28), scale=0.3),
    "MultiHeadAttention, causal cross": multi_head(X, KEY[:, :3], VALUE[:, :3], unidirectional=1),
    "MultiHeadAttention, cached cross": multi_head(X, *PAST, BIAS),
    "MultiHeadAttention, bias": multi_head(X, KEY, VALUE, None, None, normal(BATCH, 1, TOKENS, TOKENS)),
    "MultiHeadAttention, past": multi_head(X, KEY, VALUE, BIAS, None, None, *PAST, outputs=3, unidirectional=1),
    "MultiHeadAttention, one token": multi_head(
        X[:, :1], KEY[:, :1], VALUE[:, :1], BIAS, flags(BATCH, 4), None, *PAST, outputs=3, **MILD
    ),
    "GroupQueryAttention, prompt": group_query([5, 5], 5),
    "GroupQueryAttention, padded prompt": group_query([5, 3], 5),
    "GroupQueryAttention, padded rotary prompt": group_query([5, 3], 5, rotary_pairs=16),
    "GroupQueryAttention, padded prompt in a window": group_query([5, 2], 5, local_window_size=2),
    "GroupQueryAttention, prompt in a buffer": group_query([5, 5], 5, buffer=8, packed=True),
    "GroupQueryAttention, next token": group_query([7, 7], 1, buffer=6, scale=0.1),
    "GroupQueryAttention, ragged next token": group_query([7, 4], 1, buffer=9, rotary_pairs=16),
    "GroupQueryAttention, next chunk": group_query([7], 3, buffer=4, packed=True, rotary_pairs=16),
    "GroupQueryAttention, partly rotary": group_query([5], 5, rotary_pairs=8, rotary_interleaved=1),
    "GroupQueryAttention, positions": group_query([7], 3, buffer=4, rotary_pairs=16, more=[[[9, 2, 5]]]),
    "GroupQueryAttention, prompt positions": group_query([3, 3], 3, rotary_pairs=16, more=[[[9, 2, 5], [1, 4, 7]]]),
    "GroupQueryAttention, window": group_query([7], 3, buffer=4, local_window_size=2),
    "GroupQueryAttention, cap and bias": group_query([5], 5, softcap=1.5, more=[None, normal(1, 4, 5, 5)]),
    "GroupQueryAttention, smooth": group_query([5], 5, smooth_softmax=1),
    "GroupQueryAttention, sink": group_query([5], 5, more=[None, None, normal(4)]),
    "GroupQueryAttention, both directions": group_query([5, 3], 5, causal=0),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime(name):
    CASES[name].assert_matches_onnxruntime()


@pytest.mark.parametrize("name", CASES)
def test_is_float64(name):
    CASES[name].assert_float64()


def test_scores_as_an_output():
    case = multi_head(X, KEY, VALUE, BIAS, MASKS["per key"], outputs=4, **MILD)
    # onnxruntime does not infer this output's type.
    case.model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    case.assert_matches_onnxruntime()


def test_quantised_attention():
    x, weights = integers(np.uint8, 0, 255, BATCH, TOKENS, 8), integers(np.int8, -60, 60, 8, 24)
    scales = (np.float32(0.01), 0.01 + np.abs(normal(24)) / 200)
    inputs = (x, weights, BIAS, *scales, MASKS["lengths"], np.uint8(120), np.int8(3))
    case = Case("com.microsoft:QAttention", *inputs, num_heads=HEADS, fed=[2])
    case.assert_matches_onnxruntime()
    case.assert_float64()


def test_packed_inputs_equal_separate_ones():
    # Only onnxruntime's GPU kernels take these layouts.
    packed = np.stack([x.reshape(BATCH, TOKENS, HEADS, 4) for x in (X, KEY, VALUE)], axis=3)
    expected = multi_head(X, KEY, VALUE, BIAS).reference()
    np.testing.assert_allclose(multi_head(packed, None, None, BIAS).reference(), expected, atol=1e-14)
    np.testing.assert_allclose(multi_head(X, packed[..., 1:, :], None, BIAS).reference(), expected, atol=1e-14)


def test_modes_that_are_not_implemented_are_unchecked():
    assert "causal" in multi_head(X[:, :3], KEY, VALUE, unidirectional=1).unchecked()
