"""Codes and grids for the quantised operators."""

import numpy as np

from .differential import integers, normal

U8, I8, F32 = np.uint8, np.int8, np.float32


def scales(*shape):
    return np.asarray(0.02 + 0.01 * np.abs(normal(*shape)), F32)


def unsigned(*shape, seed=0):
    return integers(U8, 0, 255, *shape, seed=seed)


def signed(*shape):
    # Without VNNI, onnxruntime's u8 x s8 products saturate for larger weights.
    return integers(I8, -60, 60, *shape)


def grid(scale=0.0213, zero_point=120, dtype=U8):
    return F32(scale), dtype(zero_point)


A, B, BIAS = unsigned(12, 16), signed(16, 9), integers(np.int32, -999, 999, 9)
