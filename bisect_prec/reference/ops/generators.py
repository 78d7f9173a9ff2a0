"""Operators that fill a new tensor from a few numbers."""

import math

import numpy as np

from bisect_prec.reference.ops.common import ints, is_float, working_dtype
from bisect_prec.reference.registry import Array, operator


@operator("ConstantOfShape")
def constant_of_shape(shape: Array, *, value: Array | None = None) -> Array:
    return np.zeros(ints(shape)) if value is None else np.full(ints(shape), value.reshape(()), value.dtype)


@operator("EyeLike")
def eye_like(x: Array, *, dtype: int | None = None, k: int = 0) -> Array:
    rows, columns = x.shape
    return np.eye(rows, columns, k, x.dtype if dtype is None else working_dtype(dtype))


@operator("Range")
def arange(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, last, step = start.item(), limit.item(), delta.item()
    count = math.ceil((last - first) / step) if is_float(start) else -((first - last) // step)
    return (first + np.arange(max(count, 0)) * step).astype(start.dtype)


@operator("OneHot", traits=["steps"])
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    classes = int(depth.item())
    if classes <= 0:
        raise ValueError(f"depth {classes} is not positive")
    labels = indices.astype(np.int64)
    hot = np.where(labels < 0, labels + classes, labels)[..., None] == np.arange(classes)
    return np.moveaxis(values[hot.astype(np.intp)], -1, axis)
