"""How a text file was saved: chardet tells its encoding, and CleverCSV a table's separator."""

import csv
import io
import re
from typing import NamedTuple

import chardet

HEAD_BYTES = 200_000
"""So much of a file is looked at."""
WINDOWS = "Windows-1252"

_SNIFFED_LINES = 100
# Those that spreadsheets and editors save. Among all code pages, a table has too few words to tell.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252")
# 1,234 and 1.234 are a thousand to one reader and about one to another.
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_FRACTION = re.compile(r"[-+]?\d*([.,])\d+(?:[eE][-+]?\d+)?")


class Dialect(NamedTuple):
    encoding: str
    delimiter: str
    title_lines: int
    """Those above the header."""
    decimal_mark: str


def encoding_of(head: bytes) -> str:
    found = chardet.detect(head, include_encodings=_ENCODINGS)["encoding"]
    # ASCII and UTF-8 begin alike, and a file that is no text at all is refused when it is read as UTF-8.
    return "utf-8" if found in (None, "ascii") else found


def dialect_of(head: bytes, delimiter: str | None) -> Dialect:
    """`delimiter` is what the suffix says, if it says anything."""
    import clevercsv

    encoding = encoding_of(head)
    lines = io.StringIO(head.decode(encoding, "replace").replace("\0", ""), newline="").readlines()
    if delimiter is None:
        sniffed = clevercsv.Detector().detect("".join(lines[:_SNIFFED_LINES]), delimiters=",;\t")
        delimiter = (sniffed and sniffed.delimiter) or ","
    reader = csv.reader(lines, delimiter=delimiter)
    rows = [(reader.line_num, row) for row in reader]
    # A title, like Excel's line `sep=;`, fills no cell but the first.
    header = next((place for place, (_, row) in enumerate(rows) if "".join(row[1:]).strip()), 0)
    cells = [cell.strip() for _, row in rows[header + 1 :] for cell in row]
    return Dialect(encoding, delimiter, rows[header - 1][0] if header else 0, _decimal_mark(cells, delimiter))


def _decimal_mark(cells: list[str], delimiter: str) -> str:
    """That of most numbers which can be read in only one way. Spreadsheets use semicolons where it is a comma."""
    marks = [found[1] for cell in cells if (found := _FRACTION.fullmatch(cell)) and not _GROUPED.fullmatch(cell)]
    if marks.count(",") == marks.count("."):
        return "," if delimiter == ";" else "."
    return max(",.", key=marks.count)
