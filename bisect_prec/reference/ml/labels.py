"""Operators that look up categories, and those that read or write maps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bisect_prec.errors import Unsupported
from bisect_prec.reference.ml.scores import label_array
from bisect_prec.reference.registry import ML, Array, operator


def _positions(keys: Array, x: Array) -> Array:
    """Where each element of x first occurs in keys, or -1. NaN matches NaN."""
    if x.dtype == object:
        first = {key: position for position, key in reversed(list(enumerate(keys.tolist())))}
        return np.fromiter((first.get(item, -1) for item in x.flat), np.intp, x.size).reshape(x.shape)
    distinct, positions = np.unique(keys, return_index=True)
    nearest = np.minimum(np.searchsorted(distinct, x), len(distinct) - 1)
    found = (distinct[nearest] == x) | (np.isnan(distinct[nearest]) & np.isnan(x))
    return np.where(found, positions[nearest], -1)


def _pick(values: Array, default: Any, positions: Array) -> Array:
    """The value at each position, and the default at -1."""
    table = np.concatenate([values, np.array([default], values.dtype)])
    return table[positions.ravel()].reshape(positions.shape)


@operator("CategoryMapper", domain=ML)
def category_mapper(
    x: Array,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Array:
    # Reversed, because here the last of equal keys wins.
    integers, strings = np.array(cats_int64s, np.int64)[::-1], np.array(cats_strings, object)[::-1]
    if x.dtype == object:
        return _pick(integers, default_int64, _positions(strings, x))
    return _pick(strings, default_string, _positions(integers, x))


@operator("LabelEncoder", domain=ML, traits=["steps"])
def label_encoder_1(
    x: Array, *, classes_strings: Sequence[str], default_int64: int = -1, default_string: str = "_Unused"
) -> Array:
    return category_mapper(
        x,
        cats_int64s=range(len(classes_strings)),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


@operator("LabelEncoder", domain=ML, since=2, traits=["steps"])
def label_encoder(
    x: Array,
    *,
    opset: int,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: Array | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: Array | None = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
) -> Array:
    keys = _given(keys_tensor, keys_floats, keys_int64s, keys_strings)
    values = _given(values_tensor, values_floats, values_int64s, values_strings)
    defaults = {"f": default_float, "i": default_int64, "O": default_string}
    default = defaults[values.dtype.kind] if default_tensor is None else default_tensor.item()
    positions = _positions(keys, x)
    if opset < 4 and x.dtype.kind == "f":
        # onnxruntime matches a NaN key only from opset 4.
        positions = np.where(np.isnan(x), -1, positions)
    return _pick(values, default, positions)


def _given(tensor: Array | None, floats: Sequence[float], integers: Sequence[int], strings: Sequence[str]) -> Array:
    if tensor is not None:
        return tensor
    return np.array(floats, np.float64) if floats else label_array(integers, strings)


@operator("OneHotEncoder", domain=ML, traits=["steps"])
def one_hot_encoder(
    x: Array, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Array:
    categories = label_array(cats_int64s, cats_strings)
    from_end = _positions(categories[::-1], np.trunc(x) if x.dtype.kind == "f" else x)
    if not zeros and (from_end < 0).any():
        raise ValueError(f"unknown category {x[from_end < 0].tolist()[0]!r}")
    return (from_end[..., None] == np.arange(len(categories))[::-1]).astype(np.float64)


@operator("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: dict[Any, Any], *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Array:
    # A map carries no element type, so it is read from the values.
    kind = np.array(list(x.values())).dtype.kind
    absent, dtype = {"U": ("", object), "O": ("", object), "i": (0, np.int64)}.get(kind, (0, np.float64))
    return np.array([[x.get(key, absent) for key in string_vocabulary or int64_vocabulary]], dtype)


@operator("CastMap", domain=ML)
def cast_map(x: dict[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Array:
    keys = sorted(x) if map_form == "DENSE" else range(max_map)
    if cast_to == "TO_STRING":
        # Numbers print as with C's %f, and absent keys as this odd filler of onnxruntime's.
        texts = {key: value if isinstance(value, str) else f"{value:f}" for key, value in x.items()}
        return np.array([[texts.get(key, "0.f") for key in keys]], object)
    if cast_to == "TO_FLOAT":
        return np.array([[float(x.get(key, 0)) for key in keys]], np.float64)
    if cast_to == "TO_INT64":
        return np.array([[int(x.get(key, 0)) for key in keys]], np.int64)
    raise Unsupported(f"cast_to {cast_to}")


@operator("ZipMap", domain=ML, traits=["picks"])
def zip_map(
    x: Array, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> list[dict[Any, float]]:
    labels = classlabels_strings or classlabels_int64s
    rows = x.reshape(len(x), -1) if x.ndim > 2 else np.atleast_2d(x)
    return [dict(zip(labels, row, strict=True)) for row in rows.tolist()]
