"""Recorded tensors by name, handed out batch by batch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...base.numerics.formats import Array
from ...base.phrases import counted, listed, shape_text
from ...data.dataset import Batch
from ...errors import InputError
from .implementation import Implementation, Shape, Shown

Take = Mapping[str, Array]
"""One run of the other implementation."""
_SAME_DATA = "Pass the data that it was recorded on."


class _Span(NamedTuple):
    """A batch's place among the rows of a take. It is filled up to `size` with its own rows."""

    start: int
    rows: int
    size: int
    total: int

    def of(self, values: Array, shape: Shape) -> Array:
        """The rows lie along the axis that is longer in proportion, which need not be the first."""
        if self.rows == self.size == self.total or values.shape == shape:
            return values
        if values.ndim == 1 < len(shape) and values.size % self.total == 0:
            values, shape = values.reshape(self.total, -1), (self.size, values.size // self.total)
        for axis, (length, wanted) in enumerate(zip(values.shape, shape, strict=False)):
            if length * self.size == wanted * self.total and length % self.total == 0:
                rows = self.start + np.arange(self.size) % self.rows
                each = length // self.total
                return np.take(values, (rows[:, None] * each + np.arange(each)).ravel(), axis)
        return values


class Recording(Implementation):
    """A take covers one batch, or the rows of several in turn."""

    is_recorded = True

    def __init__(self, label: str, takes: Sequence[Take]) -> None:
        super().__init__(label)
        self._takes = takes
        self.names = list(takes[0])
        for position, take in enumerate(takes):
            if missing := [name for name in self.names if name not in take]:
                raise InputError(f"Run {position} in {label} lacks {listed(missing)}. Record the same tensors in each.")
        self._take = self._row = self._total = 0
        self._loaded: dict[tuple[int, str], Array] = {}

    def show(self, batch: Batch, rows: int | None, output: str, shape: Shape) -> Shown:
        position = self._take
        if position == len(self._takes):
            runs = counted(len(self._takes), "run")
            raise InputError(f"{self.label} holds {runs}, and the data goes on after that. {_SAME_DATA}")
        span = self._next_span(batch, rows, self._read(position, output), shape) if rows else None
        if span is None or self._row == span.total:
            self._take, self._row = position + 1, 0

        def shown(name: str, shape: Shape) -> Array:
            values = self._read(position, name)
            return self.fitted(span.of(values, shape) if span else values, shape)

        return shown

    def _next_span(self, batch: Batch, size: int, recorded: Array, shape: Shape) -> _Span | None:
        """None if the recorded output is not made of such rows, which the comparison will show."""
        rows, row_size = batch.real_rows or size, int(np.prod(shape[1:]))
        if not row_size or not recorded.size or recorded.size % row_size:
            return None
        self._total = total = recorded.size // row_size
        if total > 1 and recorded.ndim > 1 and len(recorded) != total:
            return None
        if self._row + rows > total:
            if len(self._takes) == 1:
                advice = _SAME_DATA
            else:
                advice = f"If each run took {counted(total, 'row')} of the data, add --batch-size {total}."
            raise InputError(
                f"{self.label} has an output of the shape {shape_text(recorded.shape)}, and the data has at least "
                f"{counted(self._row + rows, 'row')}. {advice}"
            )
        span = _Span(self._row, rows, size, total)
        self._row += rows
        self.was_cut |= rows < total
        return span

    def _read(self, position: int, name: str) -> Array:
        """The current take stays expanded, since each of its batches reads it."""
        if (position, name) not in self._loaded:
            self._loaded = {key: x for key, x in self._loaded.items() if key[0] == position}
            values = self._takes[position][name]
            self._loaded[position, name] = values.astype(values.dtype.newbyteorder("="), copy=False)
        return self._loaded[position, name]

    def finish(self) -> None:
        if self._row:
            raise InputError(f"{self.label} has {self._total:,} rows, and the data has {self._row:,}. {_SAME_DATA}")
        if self._take < len(self._takes):
            raise InputError(
                f"{self.label} holds {len(self._takes):,} runs, and the data ends after {self._take:,}. {_SAME_DATA}"
            )
