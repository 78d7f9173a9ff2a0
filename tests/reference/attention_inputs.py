"""Inputs for the attention operators of com.microsoft."""

import numpy as np

from .differential import Case, integers, normal

BATCH, TOKENS, HEADS = 2, 5, 2
X, WEIGHTS, BIAS = normal(BATCH, TOKENS, 8), normal(8, 24) / 2, normal(24)
KEY, VALUE = normal(BATCH, TOKENS, 8, seed=1), normal(BATCH, TOKENS, 8, seed=2)
PAST = normal(2, BATCH, HEADS, 3, 4)


def int32(*values):
    return np.array(values, np.int32)


def flags(*shape):
    return integers(np.int32, 0, 1, *shape)


def multi_head(*inputs, **keywords):
    return Case("com.microsoft:MultiHeadAttention", *inputs, num_heads=HEADS, **keywords)


MASKS = {
    "lengths": int32(3, 5),
    "ends and starts": int32(4, 5, 1, 2),
    "per key": flags(BATCH, TOKENS),
    "per query and key": flags(BATCH, TOKENS, TOKENS),
}
