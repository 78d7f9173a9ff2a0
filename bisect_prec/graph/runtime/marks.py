"""Rounding that knows its own results, so that no array is rounded twice."""

import weakref

import numpy as np

from ...base.numerics.formats import FLOAT32, Array, Rounder


class Marking:
    def __init__(self, rounder: Rounder) -> None:
        self.rounder = rounder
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
        return value if self.has_marked(value) else self.mark(self.rounder.round(value))
