"""Small conversions that several operator families share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from bisect_prec.reference.registry import Array

Ints = Sequence[int] | Array


def stored(value: float) -> float:
    """Round to float32, as a file does, so that a default equals the same attribute written out."""
    return float(np.float32(value))


def ints(values: Ints) -> list[int]:
    return list(map(int, np.asarray(values).ravel().tolist()))


def is_float(x: Array) -> bool:
    # The formats of ml_dtypes are not of kind "f".
    return x.dtype.kind == "f" or "float" in x.dtype.name


def working_dtype(element_type: int) -> np.dtype[Any]:
    """The dtype in which the reference holds an ONNX element type: float64 for every float format."""
    name = TensorProto.DataType.Name(element_type)
    if "FLOAT" in name or name == "DOUBLE":
        return np.dtype(np.float64)
    return helper.tensor_dtype_to_np_dtype(element_type)


def at(*parts: Any) -> Any:
    """An index made of slices, arrays and an ellipsis. Type checkers reject the same tuple written out."""
    return parts


def along(values: Array, axis: int, rank: int) -> Array:
    """Shape a vector so that it broadcasts along one axis of a tensor of this rank."""
    shape = [1] * rank
    shape[axis] = values.size
    return values.reshape(shape)


def product_terms(result: Array, a: Array, *_: Array | None, transA: int = 0, **__: object) -> int:
    return int(a.shape[-2 if transA and a.ndim > 1 else -1])


def filter_terms(result: Array, x: Array, filters: Array, *_: Array | None, **__: object) -> int:
    return int(filters[0].size)


def reduced_terms(result: Array, x: Array, *_: Array | None, **__: object) -> int:
    return int(x.size // max(result.size, 1))
