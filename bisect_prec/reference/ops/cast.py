"""Changes of element type. A cast to a float format is only rounding, so it gives float64 unrounded."""

from typing import Any

import numpy as np
from onnx import helper

from bisect_prec.errors import Unsupported
from bisect_prec.reference.ops.common import is_float, working_dtype
from bisect_prec.reference.registry import Array, operator


@operator("Cast", traits=["picks"])
def cast(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    return _convert(x, working_dtype(to))


@operator("CastLike", widen=False, traits=["picks"])
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    source = x.astype(np.float64, copy=False) if is_float(x) else x
    return _convert(source, np.dtype(np.float64) if is_float(like) else like.dtype)


@operator("BitCast")
def bit_cast(x: Array, *, to: int) -> Array:
    if is_float(x):
        raise Unsupported("the bits of a float depend on its format")
    return x.view(helper.tensor_dtype_to_np_dtype(to)).astype(working_dtype(to))


def _convert(x: Array, dtype: np.dtype[Any]) -> Array:
    if x.dtype == dtype:
        return x
    if dtype.kind == "O":
        return np.array([_to_text(value) for value in x.ravel().tolist()], object).reshape(x.shape)
    if x.dtype.kind == "O":
        parse = float if dtype.kind == "f" else _parse_integer
        return np.array([parse(text) for text in x.flat]).astype(dtype).reshape(x.shape)
    if dtype.kind not in "fb" and dtype.itemsize < 4:
        # Through int64, so that a float out of range wraps as it does in a runtime.
        x = x.astype(np.int64, copy=False)
    return x.astype(dtype)


def _parse_integer(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        return int(float(text))


def _to_text(value: float | int) -> str:
    if not isinstance(value, float):
        return str(int(value))
    # The specification leaves the digits open. These are onnxruntime's.
    text = f"{value:.8g}"
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)
