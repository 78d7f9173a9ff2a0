"""Writing arrays with the same number of rows as one CSV, TSV or Parquet table."""

import codecs
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from ...base.numerics.error import as_tensor
from ...base.numerics.formats import widen
from ...base.phrases import shape_text
from ...data.tables import DELIMITERS, FORMULA
from ...errors import InputError
from ...graph.model import Value


def write_table(
    path: Path, suffix: str, arrays: Iterable[tuple[str, Value]], columns: Mapping[str, Sequence[str]]
) -> int:
    """A matrix gets the names in `columns`, or else NAME[0], NAME[1] and so on. Returns the count of arrays."""
    tensors = {name: widen(as_tensor(value)) for name, value in arrays}
    names: list[str] = []
    cells: list[Any] = []
    for name, tensor in tensors.items():
        width = math.prod(tensor.shape[1:])
        has_rows = tensor.ndim and len(tensor) == len(cells[0] if cells else tensor)
        if not has_rows or width not in (1, *tensor.shape[1:]):
            raise InputError(f"{name} has the shape {shape_text(tensor.shape)}, which fits no table. Save an .npz.")
        numbered = [name] if width == 1 else [f"{name}[{index}]" for index in range(width)]
        names += columns[name] if len(columns.get(name, ())) == width else numbered
        cells += map(pa.array, np.ascontiguousarray(tensor.reshape(len(tensor), width).T))
    if suffix not in DELIMITERS:
        with pa.OSFile(str(path), "wb") as stream:
            pyarrow.parquet.write_table(pa.table(cells, names=names), stream)
        return len(tensors)
    table = pa.table(list(map(_inert, cells)), names=_inert(pa.array(names)).to_pylist())
    with pa.output_stream(str(path)) as stream:
        stream.write(codecs.BOM_UTF8)  # or Excel reads it in the system's code page
        pyarrow.csv.write_csv(table, stream, pyarrow.csv.WriteOptions(delimiter=DELIMITERS[suffix]))
    return len(tensors)


def _inert(cells: Any) -> Any:
    return pc.replace_substring_regex(cells, f"^({FORMULA})", r"'\1") if cells.type == pa.string() else cells
