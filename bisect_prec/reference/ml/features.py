"""Operators that prepare numeric features."""

from collections.abc import Sequence

import numpy as np

from bisect_prec.errors import Unsupported
from bisect_prec.reference.ml.scores import as_rows
from bisect_prec.reference.registry import ML, Array, operator


def _feature_count(x: Array) -> int:
    return x.shape[min(1, x.ndim - 1)]


@operator("Scaler", domain=ML, traits=["sums"])
def scaler(x: Array, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Array:
    width = max(len(offset), len(scale))
    if width not in (1, _feature_count(x)):
        raise ValueError(f"{width} scales for {_feature_count(x)} features")
    return ((x.reshape(-1, width) - np.array(offset)) * np.array(scale)).reshape(x.shape)


@operator("Normalizer", domain=ML, traits=["squares"])
def normalizer(x: Array, *, norm: str = "MAX") -> Array:
    rows = as_rows(x)
    if norm == "MAX":
        # The signed maximum, as specified. scikit-learn takes the largest magnitude instead.
        size = rows.max(axis=1, keepdims=True)
    elif norm in ("L1", "L2"):
        size = np.linalg.norm(rows, ord=int(norm[1]), axis=1, keepdims=True)
    else:
        raise Unsupported(f"norm {norm}")
    return (rows / np.where(size == 0, 1.0, size)).reshape(x.shape)


@operator("Binarizer", domain=ML, traits=["steps"])
def binarizer(x: Array, *, threshold: float = 0.0) -> Array:
    if np.isnan(x).any():
        raise ValueError("NaN is neither above nor below the threshold")
    return (x > threshold).astype(x.dtype)


@operator("Imputer", domain=ML)
def imputer(
    x: Array,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Array:
    is_float = x.dtype.kind == "f"
    imputed = np.array(imputed_value_floats if is_float else imputed_value_int64s, x.dtype)
    replaced = replaced_value_float if is_float else replaced_value_int64
    if len(imputed) != _feature_count(x):
        imputed = imputed[[0]]
    rows = x.reshape(-1, len(imputed))
    missing = np.isnan(rows) if np.isnan(replaced) else rows == replaced
    return np.where(missing, imputed, rows).reshape(x.shape)


@operator("ArrayFeatureExtractor", domain=ML, moves=True)
def array_feature_extractor(x: Array, indices: Array) -> Array:
    if (indices < 0).any():
        raise IndexError(f"feature index {indices.min()} is negative")
    return np.take(np.atleast_2d(x), indices.ravel(), axis=-1)


@operator("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Array, inputdimensions: Sequence[int]) -> Array:
    """Join the inputs side by side, each cut or padded with zeros to its stated width."""
    blocks = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = as_rows(x.reshape(len(x), -1) if x.ndim > 2 else x)[:, :width]
        blocks.append(np.pad(rows, [(0, 0), (0, width - rows.shape[1])]))
    return np.hstack(blocks)
