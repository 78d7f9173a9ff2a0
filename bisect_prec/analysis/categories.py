"""Values in the data that the model's encoders do not know, by their row and column."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..base.numerics.formats import Array
from ..base.phrases import counted, listed
from ..data.dataset import Dataset
from ..errors import InputError, NodeError
from ..graph.evaluate import Run
from ..graph.model import Graph, Node, Values
from ..reference.engine import Reference
from ..reference.registry import ML


class _Unknown(NamedTuple):
    encoder: Node
    column: str
    rows: Array
    value: Any
    """In the first of the rows."""


def check_categories(dataset: Dataset, reference: Reference) -> None:
    """Refuse one that stops the model, and note one that it takes without complaint."""
    model = reference.model
    encoders = [node for node in model.graph.nodes if _categories(node)]
    if not encoders:
        return
    encoded = [node.inputs[0] for node in encoders]
    before = replace(model, graph=Graph(model.ancestors(encoded), model.graph.inputs, encoded))
    first, counts, start = dict[str, str](), Counter[str](), 0
    for sample in dataset.samples():
        try:
            values = Run(before, dict(sample.feeds)).finish(lambda node: reference)
        except NodeError:  # the analysis meets it too, and reports it
            return
        for encoder in encoders:
            for unknown in _unknown(encoder, values[encoder.inputs[0]], sample.feeds, dataset):
                text = _described(unknown, start)
                if not encoder.attributes.get("zeros", 1):
                    raise InputError(f"{sample.label}: {text}. The model stops there. Correct it, or drop the row.")
                first.setdefault(unknown.column, text)
                counts[unknown.column] += len(unknown.rows)
        start += len(np.atleast_1d(values[encoded[0]]))
    for column, text in first.items():
        dataset.note(f"In the data, {text}. That column is unknown to it in {counted(counts[column], 'row')} in all.")


def _categories(node: Node) -> Sequence[Any]:
    """A LabelEncoder of numbers names a classifier's results, and one of a single text finds missing values."""
    if node.domain != ML:
        return ()
    if node.op == "OneHotEncoder":
        return list(node.attributes.get("cats_strings") or node.attributes.get("cats_int64s", ()))
    keys = node.attributes.get("keys_strings", ()) if node.op == "LabelEncoder" else ()
    return keys if len(keys) > 1 else ()


def _unknown(encoder: Node, encoded: Array, feeds: Values, dataset: Dataset) -> Iterator[_Unknown]:
    """Of the columns that hold the value in that row, the one most like what the encoder reads."""
    if not encoded.size:
        return
    known = set(_categories(encoder))
    for cells in np.atleast_1d(encoded).reshape(len(np.atleast_1d(encoded)), -1).T:
        if set(cells.tolist()) <= known:
            continue
        rows = np.flatnonzero([cell not in known for cell in cells.tolist()])
        holders = {name: x for name, x in _columns(feeds, len(cells), dataset) if x[rows[0]] == cells[rows[0]]}
        if holders:
            column = max(holders, key=lambda name: np.sum(holders[name] == cells))
            yield _Unknown(encoder, column, rows, cells.tolist()[rows[0]])


def _columns(feeds: Values, rows: int, dataset: Dataset) -> Iterator[tuple[str, Array]]:
    for name, x in feeds.items():
        if isinstance(x, np.ndarray) and x.shape[:1] == (rows,):
            columns = x.reshape(rows, -1).T
            for place, cells in enumerate(columns):
                yield dataset.column_name(name, place if len(columns) > 1 else None), cells


def _described(unknown: _Unknown, start: int) -> str:
    known = listed([f"{category!r:.30}" for category in _categories(unknown.encoder)], 6)
    return (
        f"the column {unknown.column} has {unknown.value!r:.60} in data row {start + unknown.rows[0]:,} (from 0), "
        f"and the model knows only {known}"
    )
