"""One column of a table as numbers or as text, or a message that names the cell that is neither."""

import bisect
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..base.numerics.formats import Array
from ..errors import InputError

_MISSING = ["", "na", "n/a", "#n/a", "#na", "<na>", "null", "none"]


class Column:
    def __init__(self, name: str, cells: Any, table: str, first_row: int, decimal_mark: str = ".") -> None:
        self.name, self._table, self._first_row, self._mark = name, table, first_row, decimal_mark
        self._cells = cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells
        if self._cells.type in (pa.string(), pa.string_view()):
            self._cells = self._cells.cast(pa.large_string())
        self._is_text = self._cells.type == pa.large_string()
        self.holds_lists = isinstance(cells.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)

    def as_it_is(self) -> Array:
        with suppress(InputError):
            return self.numbers(whole=True)
        with suppress(InputError):
            return self.numbers()
        return self.text()

    def text(self) -> Array:
        """A missing value is the empty text. Equal texts share one object."""
        try:
            coded = self._cells.cast(pa.large_string()).fill_null("").combine_chunks().dictionary_encode()
        except pa.ArrowException as error:
            raise self._error(f"holds {self._cells.type}, not text. Convert it.") from error
        return np.array(coded.dictionary.to_pylist(), object)[coded.indices.to_numpy()]

    def numbers(self, whole: bool = False) -> Array:
        """A missing value is NaN. A column of lists has one more axis."""
        cells, kind = self._cells, self._cells.type
        if self.holds_lists:
            if len(pc.unique(pc.list_value_length(cells))) > 1 or cells.null_count:
                raise self._error("holds lists of different lengths. Pad them, or save one .npy file for each.")
            items = Column(self.name, pc.list_flatten(cells), self._table, self._first_row).numbers(whole)
            return items.reshape(len(cells), len(items) // len(cells), *items.shape[1:])
        if pa.types.is_temporal(kind) or pa.types.is_nested(kind):
            raise self._error(f"holds {kind}, not numbers. Convert it as it was converted for training.")
        if (whole or pa.types.is_floating(kind)) and not cells.null_count and not pa.types.is_decimal(kind):
            # Not through float64, which would round an integer over 2**53.
            with suppress(pa.ArrowException):
                return (cells.cast(pa.int64()) if self._is_text or whole else cells).to_numpy()
        values = self._floats()
        if whole and (wrong := np.flatnonzero(~(np.abs(values) <= 2**53) | (values != np.rint(values)))).size:
            raise self._cell_error(int(wrong[0]), "a whole number. Fill it in, or drop the row.")
        return values.astype(np.int64) if whole else values

    def has_no_number(self) -> bool:
        if not self._is_text:
            return bool(pa.types.is_temporal(self._cells.type))
        return not any(map(is_number, pc.unique(self._plain()).drop_null().to_pylist() or ["0"]))

    def is_text(self) -> bool:
        return self._is_text and not _are_numbers(self._plain())

    def is_padded(self) -> bool:
        return self._is_text and bool(pc.any(pc.not_equal(pc.utf8_trim_whitespace(self._cells), self._cells)).as_py())

    def _floats(self) -> Array:
        if self._mark == ".":
            with suppress(pa.ArrowException):
                return self._cells.cast(pa.float64(), safe=False).to_numpy()
        if not self._is_text:
            raise self._error(f"holds {self._cells.type}, not numbers. Convert it.")
        cells = self._plain()
        if _are_numbers(cells):
            return cells.cast(pa.float64()).to_numpy()
        row = bisect.bisect_left(range(len(cells)), True, key=lambda last: not _are_numbers(cells[: last + 1]))
        advice = f"Write numbers as in -1234{self._mark}5, and encode dates and categories as for training."
        raise self._cell_error(row, f"a number. {advice}")

    def _plain(self) -> Any:
        """Unpadded, with a decimal point, and with the words for missing, true and false as null, 1 and 0."""
        cells = pc.utf8_lower(pc.utf8_trim_whitespace(self._cells))
        if self._mark == ",":
            # Beside decimal commas, a point may group thousands. So it is made into something that is no number.
            cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
        for words, meaning in (_MISSING, None), (["true"], "1"), (["false"], "0"):
            cells = pc.if_else(pc.is_in(cells, pa.array(words, cells.type)), pa.scalar(meaning, cells.type), cells)
        return cells

    def _cell_error(self, row: int, wanted: str) -> InputError:
        value = self._cells[row].as_py()
        shown = "no value" if value in (None, "") else f"{value!r:.60}"
        return self._error(f"has {shown} in data row {self._first_row + row:,} (from 0), and needs {wanted}")

    def _error(self, problem: str) -> InputError:
        return InputError(f"{self._table}: the column {self.name} {problem}")


def is_number(text: str) -> bool:
    return _are_numbers(pa.array([text]))


def _are_numbers(cells: Any) -> bool:
    try:
        cells.cast(pa.float64())
    except pa.ArrowInvalid:
        return False
    return True
