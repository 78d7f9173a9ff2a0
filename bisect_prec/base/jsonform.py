"""Dataclasses to strict JSON and back. Non-finite floats become the strings "inf", "-inf" and "nan"."""

import math
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_NON_FINITE = ("inf", "-inf", "nan")
_hints: Any = cache(get_type_hints)


def to_json(value: Any) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, tuple | list):
        return [to_json(item) for item in value]
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    if is_dataclass(value):
        return {name: to_json(getattr(value, name)) for name in _hints(type(value))}
    return to_json(value.tolist()) if hasattr(value, "tolist") else getattr(value, "__name__", str(value))


def from_json(kind: Any, value: Any) -> Any:
    """Raises TypeError on a mismatch. Unknown keys are dropped, and missing ones get their defaults."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any or (origin is Literal and value in arguments):
        return value
    if origin in (UnionType, Union):
        if value is None and NoneType in arguments:
            return None
        is_text = str in arguments and isinstance(value, str) and value not in _NON_FINITE
        return from_json(str if is_text else arguments[0], value)
    if origin is tuple and isinstance(value, list):
        return tuple(from_json(arguments[0], item) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: from_json(arguments[1], item) for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        return kind(**{name: from_json(hint, value[name]) for name, hint in _hints(kind).items() if name in value})
    if kind is float and (isinstance(value, int | float) or value in _NON_FINITE):
        return float(value)
    if type(value) is kind:
        return value
    raise TypeError(f"expected {kind}, found {value!r}")
