"""CSV, TSV, Parquet and DataFrames, through pyarrow's readers. Import it only when there is a table."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from ..base.numerics.formats import Array
from ..base.phrases import counted, listed
from ..errors import InputError
from .arrays import table_format
from .columns import Column, is_number
from .dialect import HEAD_BYTES, WINDOWS, Dialect, dialect_of

DELIMITERS = {".csv": ",", ".tsv": "\t"}
_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs"}
# A spreadsheet runs text that begins like this, so it is saved behind an apostrophe, and read without it.
FORMULA = r"'*[=+\-@\t\r]"
_PARQUET_ROWS = 1 << 13


class Table:
    """The cells of a CSV or a TSV are all text here. Whoever reads a column says what it must be."""

    def __init__(self, source: Path | Any, note: Callable[[str], None] = lambda text: None) -> None:
        self.label = str(source) if isinstance(source, Path) else "The table"
        self._source, self._note = source, note
        self._dialect: Dialect | None = None
        self._indices: list[str] = []
        self._ranges: list[dict[str, Any]] = []
        with self._reading():
            self._dialect = self._sniffed()
            self.names: list[str] = self._header() if self._dialect else self._stored_names()

    @property
    def is_text(self) -> bool:
        return self._dialect is not None

    def is_index(self, position: int) -> bool:
        """Whether a column only numbers the rows, as pandas and R save them, or is a spreadsheet's margin."""
        name = self.names[position]
        return name in self._indices or bool(re.fullmatch(r"|Unnamed: \d+", name))

    def pieces(self, positions: Sequence[int], rows: int | None = None) -> Iterator[list[Column]]:
        """These columns, so many rows at a time."""
        first, mark = 0, self._dialect.decimal_mark if self._dialect else "."
        with self._reading():
            for piece in _regrouped((batch.select(positions) for batch in self._with_ranges(self._batches())), rows):
                cells = map(_without_apostrophes, piece.columns) if self._dialect else piece.columns
                yield [Column(self.names[p], x, self.label, first, mark) for p, x in zip(positions, cells, strict=True)]
                first += len(piece)
        if not first:
            raise InputError(f"{self.label} has no rows. Save the data again.")

    def separator_advice(self) -> str:
        if self._dialect is None:
            return ""
        return f"A line must name the columns, with {_SEPARATORS[self._dialect.delimiter]} between them."

    def _sniffed(self) -> Dialect | None:
        """None for a table that is not text."""
        suffix = table_format(self._source) if isinstance(self._source, Path) else None
        if suffix not in DELIMITERS:
            return None
        with pa.input_stream(str(self._source)) as stream:
            dialect = dialect_of(stream.read(HEAD_BYTES), "\t" if suffix == ".tsv" else None)
        if dialect.encoding == WINDOWS:
            self._note(f"{self.label} is not UTF-8, and was read as {WINDOWS}.")
        if dialect.title_lines:
            self._note(f"Left out of {self.label}: {counted(dialect.title_lines, 'line')} above the header.")
        return dialect

    def _stored_names(self) -> list[str]:
        if isinstance(self._source, Path):
            with pa.OSFile(str(self._source)) as stream:
                schema = pyarrow.parquet.ParquetFile(stream).schema_arrow
        else:
            self._source = pa.RecordBatchReader.from_stream(self._source).read_all()
            schema = self._source.schema
        indices = (schema.pandas_metadata or {}).get("index_columns", [])
        self._ranges = [index for index in indices if isinstance(index, dict) and index.get("name")]
        ranged = [str(index["name"]) for index in self._ranges]
        self._indices = [index for index in indices if isinstance(index, str)] + ranged
        return [*schema.names, *ranged]

    def _with_ranges(self, batches: Iterator[Any]) -> Iterator[Any]:
        """pandas stores an evenly spaced index by its ends, even if it was made from a column."""
        first = 0
        for batch in batches:
            for index in self._ranges:
                values = range(index["start"], index["stop"], index["step"])[first : first + len(batch)]
                batch = batch.append_column(str(index["name"]), pa.array(values, pa.int64()))
            first += len(batch)
            yield batch

    def _batches(self) -> Iterator[Any]:
        if self._dialect:
            yield from self._without_empty_rows(self._lines(len(self.names)))
        elif isinstance(self._source, Path):
            with pa.OSFile(str(self._source)) as stream:
                file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
                yield from file.iter_batches(_PARQUET_ROWS, use_threads=False)
        else:
            yield from self._source.to_batches()

    def _lines(self, width: int) -> Any:
        """The header is read as a row, so that names may repeat. The first `width` columns stay text."""
        assert self._dialect
        encoding, delimiter, title_lines, _ = self._dialect
        return pyarrow.csv.open_csv(
            str(self._source) if encoding.lower().startswith("utf-8") else pa.BufferReader(self._as_utf8),
            pyarrow.csv.ReadOptions(autogenerate_column_names=True, use_threads=False, skip_rows=title_lines),
            _parse_options(delimiter),
            pyarrow.csv.ConvertOptions(column_types={f"f{position}": pa.string() for position in range(width)}),
        )

    @cached_property
    def _as_utf8(self) -> Any:
        """In Arrow's own memory. Its transcoder calls Python from a thread, which can abort the process at exit."""
        assert self._dialect
        sink = pa.BufferOutputStream()
        with pa.input_stream(str(self._source)) as stream:
            sink.write(stream.read().decode(self._dialect.encoding).encode())
        return sink.getvalue()

    def _header(self) -> list[str]:
        first = self._lines(len(self._lines(0).schema)).read_next_batch()
        names = [_without_apostrophes(column[:1])[0].as_py().strip() for column in first.columns]
        named = [name for name in names if name]
        if "\0" in "".join(names):
            raise self._not_utf8()
        if all(is_number(name.replace(",", ".")) for name in named) and (
            not named or named != list(map(str, range(len(named))))
        ):
            raise InputError(f"{self.label} has no header: it begins with {listed(names)}. {self.separator_advice()}")
        return names

    def _without_empty_rows(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A spreadsheet saves the empty rows of its range as bare separators."""
        skipped = 0
        for position, batch in enumerate(batches):
            batch = batch if position else batch.slice(1)
            if batch.num_columns > 1 and pc.any(pc.equal(batch.column(0), "")).as_py():
                filled = pc.not_equal(pc.binary_join_element_wise(*batch.columns, ""), "")
                skipped += filled.false_count
                batch = batch.filter(filled)
            yield batch
        if skipped:
            self._note(
                f"Left out of {self.label}, and not counted: {counted(skipped, 'empty row')}. "
                "For a row of missing values, write nan."
            )

    def _not_utf8(self) -> InputError:
        return InputError(f"{self.label} is not UTF-8 text. In a spreadsheet, save it as CSV UTF-8.")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except (pa.ArrowException, csv.Error, OSError, ValueError, TypeError, KeyError, OverflowError) as error:
            reason = " ".join(map(str, error.args))
            if self._dialect and (isinstance(error, UnicodeError) or "UTF8" in reason or "\0" in reason):
                raise self._not_utf8() from error
            advice = "Save it again." if isinstance(self._source, Path) else "Give each column one name and one type."
            if self._dialect and isinstance(error, pa.ArrowInvalid):
                advice = f"{self.separator_advice()} Every row must have as many cells."
            raise InputError(f"{self.label} cannot be read ({reason[:200]}). {advice}") from error


def read_columns(source: Path | Any) -> dict[str, Array]:
    """A whole table file or DataFrame, without its index. A column is numbers if it can be, and otherwise text."""
    table = Table(source)
    positions = [position for position in range(len(table.names)) if not table.is_index(position)]
    names = [table.names[position] for position in positions]
    if repeated := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise InputError(f"{table.label} has several columns named {repeated[0]}. Rename or remove the others.")
    (columns,) = table.pieces(positions)
    return {column.name: column.as_it_is() for column in columns}


@cache
def _parse_options(delimiter: str) -> Any:
    """Kept for good: if a thread of Arrow's frees the handler while Python exits, the process aborts."""
    return pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=_skip_blank)


def _skip_blank(row: Any) -> str:
    return "error" if row.text.strip() else "skip"


def _without_apostrophes(cells: Any) -> Any:
    if not pc.any(pc.starts_with(cells, "'")).as_py():
        return cells
    return pc.replace_substring_regex(cells, f"^'({FORMULA})", r"\1")


def _regrouped(batches: Iterator[Any], rows: int | None) -> Iterator[Any]:
    held, count = [], 0
    for batch in batches:
        held.append(batch)
        count += len(batch)
        while rows and count >= rows:
            table = pa.Table.from_batches(held)
            held, count = table.slice(rows).to_batches(), count - rows
            yield table.slice(0, rows)
    if count:
        yield pa.Table.from_batches(held)
