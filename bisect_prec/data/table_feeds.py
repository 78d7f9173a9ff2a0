"""Which of a table's columns feed which of the model's inputs."""

import itertools
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from ..base.numerics.formats import Array
from ..base.phrases import counted, listed
from ..errors import InputError
from ..graph.model import Model, Values, declared_shape
from ..graph.types import FORMAT_OF_TYPE
from .columns import Column
from .fit import Note, on_spare
from .tables import Table

# A larger table is streamed in pieces of about this many cells.
_PIECE_CELLS = 1 << 20
_TRIAL_ROWS = 100


class TableFeeds:
    def __init__(self, source: Path | Any, model: Model, note: Note) -> None:
        self._table, self._model, self._note = Table(source, note), model, note
        self._by_key = defaultdict(list)
        for position, name in enumerate(self._table.names):
            self._by_key[_key(name)].append(position)
        self._positions = self._match()
        self._whole: Values | None = None

    @property
    def columns(self) -> dict[str, list[str]]:
        """The names of the columns that feed each input."""
        return {name: [self._table.names[p] for p in positions] for name, positions in self._positions.items()}

    def samples(self, batch_rows: int) -> Iterator[Values]:
        """Pieces of whole batches. A table that is one piece is read only once."""
        if self._whole is not None:
            yield self._whole
            return
        used = [position for positions in self._positions.values() for position in positions]
        rows = batch_rows * math.ceil(_PIECE_CELLS / len(used) / batch_rows)
        for count, piece in enumerate(self._table.pieces(used, rows)):
            columns = iter(piece)
            feeds = {
                name: self._tensor(name, list(itertools.islice(columns, len(positions))))
                for name, positions in self._positions.items()
            }
            if not count and len(next(iter(feeds.values()))) < rows:
                self._whole = feeds
                if any(map(_ends_with_total, feeds.values())):
                    self._note(f"The last row of {self._table.label} looks like a total, and was judged as data.")
            yield feeds

    def _tensor(self, name: str, columns: list[Column]) -> Array:
        elem_type = self._model.types[name]
        if elem_type == TensorProto.STRING:
            arrays = [column.text() for column in columns]
            for column in filter(Column.is_padded, columns):
                self._note(f"Text in the column {column.name} has spaces around it, which the model sees too.")
        else:
            arrays = [column.numbers(whole=elem_type not in FORMAT_OF_TYPE) for column in columns]
        if len(arrays) > 1:
            return np.stack(arrays, axis=1)
        return arrays[0][:, None] if arrays[0].ndim == 1 and len(self._shape(name)) > 1 else arrays[0]

    def _shape(self, name: str) -> tuple[int | str | None, ...]:
        shape = declared_shape(self._model.declared.get(name))
        return (None, None) if shape is None else shape

    def _width(self, name: str) -> int | None:
        sizes = [size for size in self._shape(name)[1:] if isinstance(size, int)]
        return math.prod(sizes) if len(sizes) == len(self._shape(name)[1:]) else None

    def _match(self) -> dict[str, list[int]]:
        """By name. One input that no column is named after takes the other columns in order."""
        table, inputs = self._table, self._model.graph.inputs
        found = {name: self._named(name) for name in inputs}
        taken = {position for positions in found.values() for position in positions}
        if not inputs or len(taken) < sum(map(len, found.values())):
            raise InputError(f"{table.label} must have one column for each input ({listed(inputs, 8) or 'none'}).")
        spare = [p for p in range(len(table.names)) if p not in taken and not table.is_index(p)]
        # The library's own results may stand beside the data.
        outputs = set(map(_key, self._model.graph.outputs))
        results = [p for p in spare if re.sub(r"\[\d+\]$", "", _key(table.names[p])) in outputs]
        missing = [name for name in inputs if not found[name]]
        if len(missing) == 1 and spare and (len(inputs) == 1 or self._width(missing[0]) != 1):
            others = [p for p in spare if p not in results]
            found[missing[0]] = self._in_order(missing[0], others if len(others) == self._width(missing[0]) else spare)
            spare = sorted(set(spare) - set(found[missing[0]]))
        elif missing:
            raise InputError(
                f"{table.label} has no column for the input {listed(missing, 8)}. It has {self._listed()}. "
                + (table.separator_advice() or "Name the columns after the inputs.")
            )
        if spare:
            self._note(on_spare([table.names[p] for p in spare]))
        return found

    def _named(self, name: str) -> list[int]:
        """NAME[0], NAME[1] and so on, or else NAME."""
        numbered = (self._column(f"{name}[{index}]") for index in itertools.count())
        if positions := [position for (position,) in itertools.takewhile(bool, numbered)]:
            return positions
        # A matrix X over the columns x, y and z is not the column x.
        is_matrix = self._width(name) != 1
        return [p for p in self._column(name) if not is_matrix or self._first_rows([p])[0].holds_lists]

    def _column(self, name: str) -> list[int]:
        alike = self._by_key.get(_key(name), [])
        found = [position for position in alike if self._table.names[position] == name] or alike
        if len(found) > 1:
            raise InputError(
                f"{self._table.label} has {len(found)} columns that could be {name}: {self._listed(found)}. "
                "Rename or remove the others."
            )
        return found

    def _in_order(self, name: str, spare: list[int]) -> list[int]:
        width, chosen = self._width(name), spare
        if width and len(spare) > width and self._model.types[name] != TensorProto.STRING:
            chosen = [p for p, column in zip(spare, self._first_rows(spare), strict=True) if not column.has_no_number()]
        if len(chosen) != (width or len(chosen)) and not (len(spare) == 1 and self._first_rows(spare)[0].holds_lists):
            advice = self._table.separator_advice() if len(spare) == 1 else ""
            raise InputError(
                f"The input {name} takes {counted(width or 0, 'column')}, and {self._table.label} has {len(spare):,} "
                f"({self._listed(spare)}). {advice or 'Keep only those that the model was trained on, in their order.'}"
            )
        self._note(f"The input {name} was read from the columns {self._listed(chosen)}, in that order.")
        return chosen

    def _first_rows(self, positions: list[int]) -> list[Column]:
        return next(self._table.pieces(positions, _TRIAL_ROWS))

    def _listed(self, positions: list[int] | None = None) -> str:
        names = self._table.names if positions is None else [self._table.names[p] for p in positions]
        return listed([f"{name:.60}" for name in names if name], 8) or "none"


def _ends_with_total(values: Array) -> bool:
    if values.dtype.hasobject or len(values) < 4:
        return False
    with np.errstate(all="ignore"):
        is_sum = np.isclose(values[-1], np.nansum(values[:-1], axis=0), atol=0)
    return bool((is_sum & (np.abs(values[-1]) > np.fmax.reduce(np.abs(values[:-1])))).all())


def _key(name: str) -> str:
    """Exporters turn spaces and punctuation into underscores."""
    return re.sub(r"[^\w\[\]]", "_", unicodedata.normalize("NFKC", name).strip().casefold())
