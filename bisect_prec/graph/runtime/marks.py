"""Rounding that knows its own results, so that no array is rounded twice."""

import weakref
from typing import Any

import ml_dtypes
import numpy as np

from ...base.numerics.casts import FEW
from ...base.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Array, Rounder

_SINGLE = np.dtype(np.float32)
_DTYPES: dict[Rounder, np.dtype[Any]] = {FLOAT16: np.dtype(np.float16), BFLOAT16: np.dtype(ml_dtypes.bfloat16)}


class Marking:
    def __init__(self, rounder: Rounder) -> None:
        self.rounder, self._dtype = rounder, _DTYPES.get(rounder)
        self._marks: dict[int, weakref.ref[Array]] = {}
        """By an array's address. A new array there is told from the old one by the reference."""

    def has_marked(self, value: Array) -> bool:
        """False says nothing of its values."""
        if self.rounder is FLOAT32 and value.dtype == np.float32 and value.flags.aligned:
            return True
        mark = self._marks.get(id(value))
        return mark is not None and mark() is value

    def mark(self, value: Array) -> Array:
        self._marks[id(value)] = weakref.ref(value)
        return value

    def round(self, value: Array) -> Array:
        mark = self._marks.get(id(value))
        return value if mark is not None and mark() is value else self.mark(self.rounder.round(value))

    def write(self, result: Array) -> Array:
        """As `round`, for an array that was just computed. The caller's error state applies, as to that arithmetic."""
        if self._dtype is not None and result.dtype is _SINGLE and result.size <= FEW:
            result = result.astype(self._dtype).astype(_SINGLE)
        else:
            result = self.rounder.round(result)
        self._marks[id(result)] = weakref.ref(result)
        return result
