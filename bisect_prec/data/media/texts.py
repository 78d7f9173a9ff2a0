"""The texts of a .txt file or a table, and their tokens in padded batches."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...base.numerics.formats import Array
from ...base.phrases import counted, listed
from ...errors import InputError
from ...graph.model import Model, Values, declared_shape
from ..arrays import reading
from ..fit import Note
from .tokenizer import Encoded, Text, Tokenizer

TOKENS, MASK = "input_ids", "attention_mask"

_COLUMN_NAME = re.compile(r"[A-Za-z_][\w.-]*( [\w.-]+)?", re.ASCII)


def read_lines(path: Path, note: Note) -> list[Text]:
    from ..dialect import HEAD_BYTES, WINDOWS, encoding_of

    with reading(path):
        content = path.read_bytes()
    encoding = encoding_of(content[:HEAD_BYTES])
    try:
        lines = re.split(r"\r\n?|\n", content.decode(encoding))
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as that.") from error
    if encoding == WINDOWS:
        note(f"{path} is not UTF-8, and was read as {WINDOWS}.")
    if not any(map(str.strip, lines)):
        raise InputError(f"{path} has no text. Write one on each line.")
    return [line for line in lines if line.strip()]


def read_rows(source: Path | Any, note: Note) -> list[Text]:
    """One column of text, or two for pairs. Such files often have no header."""
    from ..tables import Table

    table = Table(source, note)
    (columns,) = table.pieces([place for place in range(len(table.names)) if not table.is_index(place)])
    chosen = [column for column in columns if column.is_text()]
    names = [f"{column.name:.40}" for column in chosen]
    if len(chosen) not in (1, 2):
        raise InputError(
            f"{table.label} has {counted(len(chosen), 'column')} of text ({listed(names) or 'none'}). "
            "Give one, or two for pairs."
        )
    cells = [column.text().tolist() for column in chosen]
    if table.is_text and not all(_COLUMN_NAME.fullmatch(column.name) for column in chosen):
        cells = [[column.name, *rest] for column, rest in zip(chosen, cells, strict=True)]
        note(f"The first line of {table.label} was read as text, not as a header.")
    else:
        note(f"The text of {table.label} was read from {' and '.join(names)}.")
    return list(zip(*cells, strict=True)) if cells[1:] else cells[0]


def fixed_length(model: Model) -> int | None:
    shape = declared_shape(model.declared.get(TOKENS)) or ()
    return shape[1] if len(shape) == 2 and isinstance(shape[1], int) else None


def encoded(texts: Sequence[Text], label: str, tokenizer: Tokenizer, model: Model, note: Note) -> list[Encoded]:
    most = fixed_length(model) or tokenizer.most_tokens
    rows = tokenizer.encode_all(texts, most)
    if full := sum(len(row.ids) == most for row in rows):
        note(f"In {label}, the model's limit of {most:,} tokens ends {counted(full, 'text')}.")
    if empty := [text for text, row in zip(texts, rows, strict=True) if not row.ids]:
        raise InputError(f"There are no tokens for {empty[0]!r:.60} in {label}. Remove that row.")
    return rows


def batches(rows: Sequence[Encoded], size: int, tokenizer: Tokenizer, model: Model) -> Iterator[Values]:
    for start in range(0, len(rows), size):
        yield _padded(rows[start : start + size], tokenizer, model)


def _padded(rows: Sequence[Encoded], tokenizer: Tokenizer, model: Model) -> Values:
    length = fixed_length(model) or _padded_length(rows, tokenizer, model)

    def filled(lists: Sequence[list[int]], value: int) -> Array:
        if tokenizer.pads_left:
            return np.array([[value] * (length - len(x)) + x for x in lists], np.int64)
        return np.array([x + [value] * (length - len(x)) for x in lists], np.int64)

    return {
        TOKENS: filled([row.ids for row in rows], tokenizer.pad_id()),
        MASK: filled([[1] * len(row.ids) for row in rows], 0),
        "token_type_ids": filled([row.type_ids for row in rows], 0),
        "position_ids": filled([list(range(len(row.ids))) for row in rows], 0),
    }


def _padded_length(rows: Sequence[Encoded], tokenizer: Tokenizer, model: Model) -> int:
    """Not an output's number of classes, as the mask would then seem to lie over those."""
    lengths = {len(row.ids) for row in rows}
    classes = {(declared_shape(model.declared.get(name)) or ())[1:2] for name in model.graph.outputs}
    length = max(lengths)
    while len(lengths) > 1 and (length,) in classes and length != tokenizer.most_tokens:
        length += 1
    return length
