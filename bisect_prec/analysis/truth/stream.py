"""The library's outputs, handed out batch by batch in the reference's shapes and types."""

import math
from collections import deque
from collections.abc import Iterable

import numpy as np

from ...base.numerics.formats import Array, is_float, widen
from ...base.phrases import counted, shape_text
from ...data.fit import Note
from ...errors import InputError
from ...graph.model import Values
from ...judge.expected import Expected
from .forms import classes_of, has_two_classes

_SAME_ROWS = "Give the library's outputs for the same rows, in the same order."
_SAME_OUTPUT = "Save the library's result that corresponds to this output."
_MOST_DECIMALS = 7


class TruthStream:
    def __init__(self, label: str, parts: Iterable[dict[str, Array]], outputs: Values, note: Note) -> None:
        self._label, self._note = label, note
        given = list(parts)
        if any(part.keys() != given[0].keys() for part in given):
            raise InputError(f"{label} gives some outputs only for a part of the data. Return the same for all.")
        self._left = {name: deque(part[name] for part in given) for name in given[0]}
        self._taken, self._pending = dict.fromkeys(self._left, 0), dict[str, Array]()
        self._order = {name: np.argsort(keys) for name in self._left if (keys := classes_of(outputs[name]))}
        self.names = list(self._left)
        self.step = max(_decimal_step(part[name]) for part in given[:1] for name in part)
        """The last decimal, if the values were rounded to a few. Otherwise 0."""

    def take(self, reference: Expected) -> Values:
        return {name: self._next(name, reference.tensor(name)) for name in self.names}

    def as_given(self, name: str, values: Array) -> Array:
        """With the classes in the library's order again."""
        return values[:, np.argsort(self._order[name])] if name in self._order else values

    def finish(self) -> None:
        for name, taken in self._taken.items():
            if left := sum(len(np.atleast_1d(x)) for x in (*self._left[name], self._pending.get(name, ()))):
                raise InputError(
                    f"{self._label} has {taken + left:,} rows for {name}, and the data gives {taken:,}. {_SAME_ROWS}"
                )

    def _next(self, name: str, like: Array) -> Array:
        count, rows = len(np.atleast_1d(like)), self._pending.get(name, np.empty(0))
        if not len(rows) and self._left[name]:
            rows = self._as_rows(name, self._left[name].popleft(), like)
        if len(rows) < count:
            raise InputError(
                f"{self._label} has {counted(self._taken[name] + len(rows), 'row')} for {name}, and the data gives "
                f"at least {self._taken[name] + count:,}. {_SAME_ROWS}"
            )
        if count and rows.shape[1:] != like.shape[1:]:
            raise self._misfit(name, rows, like)
        self._pending[name], self._taken[name] = rows[count:], self._taken[name] + count
        values = self._typed(name, rows[:count].reshape(like.shape), like)
        return values[:, self._order[name]] if name in self._order else values

    def _as_rows(self, name: str, values: Array, like: Array) -> Array:
        """Samples may be joined along the first axis or stacked, and a table has each row flat."""
        got, row = _squeezed(values.shape), _squeezed(like.shape[1:])
        leads = (), got[:1], got[:1] + like.shape[:1]
        is_flat = values.ndim == 2 and values.shape[1] == math.prod(row)
        if values.size and (is_flat or any(got == (*lead, *row) for lead in leads)):
            return values.reshape(-1, *like.shape[1:])
        if len(got) == 1 and has_two_classes(like) and is_float(values):
            self._note(f"{self._label} has one column for {name}, which was taken as the second class's probability.")
            return np.stack([1 - widen(values).ravel(), widen(values).ravel()], axis=1)
        if values.size:
            raise self._misfit(name, values, like)
        return values.reshape(0, *like.shape[1:])

    def _misfit(self, name: str, values: Array, like: Array) -> InputError:
        return InputError(
            f"{self._label} has the shape {shape_text(values.shape)} for {name}, and the model gives "
            f"{shape_text(('rows', *like.shape[1:]))}. {_SAME_OUTPUT}"
        )

    def _typed(self, name: str, values: Array, like: Array) -> Array:
        if like.dtype.hasobject:
            return values.astype(str).astype(object)
        if values.dtype.hasobject:
            raise InputError(
                f"{self._label} has text for {name}, such as {values.flat[0]!r:.40}, and the model gives numbers. "
                "Save the numbers."
            )
        if is_float(like):
            return values.astype(np.float64)
        with np.errstate(all="ignore"):
            labels = values.astype(like.dtype)
        if (labels != values).any():
            misfit = values[labels != values].flat[0]
            raise InputError(f"{self._label} has {misfit} for {name}, which is {like.dtype}. {_SAME_OUTPUT}")
        return labels


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


@np.errstate(all="ignore")
def _decimal_step(values: Array) -> float:
    """Whole numbers are more likely labels or counts than rounded."""
    sample = widen(values.ravel()[:10_000]) if is_float(values) else np.empty(0)
    fitting = (d for d in range(_MOST_DECIMALS + 1) if np.array_equal(sample.round(d), sample, equal_nan=True))
    decimals = next(fitting, 0)
    return 10.0**-decimals if decimals else 0.0
