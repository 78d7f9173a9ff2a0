"""Changing many frozen records."""

from typing import Any, TypeVar

_Record = TypeVar("_Record")


def with_fields(record: _Record, **changes: Any) -> _Record:
    """As dataclasses.replace for a class without checks or slots, and ten times as fast."""
    copy = object.__new__(type(record))
    vars(copy).update(vars(record), **changes)
    return copy
