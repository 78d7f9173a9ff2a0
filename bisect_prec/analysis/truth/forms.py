"""From a file, arrays, a DataFrame or a function to the library's outputs, by the model's output names."""

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...base.numerics.error import as_tensor
from ...base.numerics.formats import Array, is_float, widen
from ...base.phrases import counted, listed, shape_text
from ...data.arrays import read_sample, table_format
from ...data.dataset import Dataset, is_frame
from ...data.fit import Note
from ...errors import Cancelled, InputError
from ...graph.model import Value, Values


def path_of(truth: Any) -> Path | None:
    return Path(truth) if isinstance(truth, str | os.PathLike) else None


def check_path(truth: Any) -> None:
    if (path := path_of(truth)) and not path.is_file():
        raise InputError(f"There is no file {path} for --truth. Give a .npy, .npz, .csv, .tsv or .parquet file.")


def parts_of(truth: Any, dataset: Dataset, outputs: Values, note: Note) -> Iterator[dict[str, Array]]:
    """One part, or one for each call of a function. `outputs` are the reference's, of any batch."""
    path = path_of(truth)
    if path:
        given = [path if table_format(path) else read_sample(path, dataset.model.limits)]
    else:
        given = list(_results(truth, dataset)) if callable(truth) else [truth]
    for content in given:
        yield _by_output(content, str(path or "The truth"), outputs, note)


def _results(function: Callable[[Any], Any], dataset: Dataset) -> Iterator[Any]:
    """Data in memory is passed as it was given, so that a pipeline's own `predict` will do."""
    copies = ({name: np.copy(x) for name, x in sample.feeds.items()} for sample in dataset.samples())
    for item in dataset.in_memory or (feeds if len(feeds) != 1 else feeds.popitem()[1] for feeds in copies):
        try:
            yield function(item)
        except Cancelled:
            raise
        except (Exception, SystemExit) as error:
            raise InputError(
                f"The function for truth raised {type(error).__name__}: {error}. It was given the data as one "
                f"{type(item).__name__}. Wrap it, or pass its results."
            ) from error


def _by_output(content: Any, label: str, outputs: Values, note: Note) -> dict[str, Array]:
    if isinstance(content, Path) or (is_frame(content) and len(getattr(content, "shape", "..")) == 2):
        from ...data.tables import read_columns

        return _from_columns(read_columns(content), label, outputs, note)
    if isinstance(content, tuple):
        if len(content) != len(outputs):
            raise InputError(
                f"{label} is {counted(len(content), 'array')}, and the model has {_described(outputs)}. "
                "Give one for each, or a dict by output name."
            )
        content = dict(zip(outputs, content, strict=True))
    if not isinstance(content, Mapping):
        return _unnamed(_array(content, label), label, outputs, note)
    named = {name: _array(content[name], label) for name in outputs if name in content}
    if not named and len(content) == 1:
        return _unnamed(_array(next(iter(content.values())), label), label, outputs, note)
    if not named:
        raise InputError(
            f"{label} has {listed(list(content), 8) or 'nothing'}, and the model has {_described(outputs)}. "
            "Name the arrays after the outputs."
        )
    _note_spare([key for key in content if key not in named], note)
    return named


def _array(value: Any, label: str) -> Array:
    refusal = InputError(f"{label} holds {type(value).__name__}, not numbers or text in rows. Pass an array.")
    try:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = [list(row.values()) for row in value]
        array = np.asarray(value)
        if array.dtype.hasobject and not all(isinstance(item, str) for item in array.flat):
            array = np.array(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:
        raise refusal from error
    if array.dtype.kind in "US" or (array.dtype.hasobject and all(isinstance(item, str) for item in array.flat)):
        return (np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array).astype(object)
    if not (array.dtype.kind in "biuf" or is_float(array)):
        raise refusal
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _from_columns(columns: dict[str, Array], label: str, outputs: Values, note: Note) -> dict[str, Array]:
    """By NAME, by NAME[0], NAME[1] and so on, or by a ZipMap's classes. Without such names, all are one output."""
    keys = {key.casefold(): key for key in columns} | {key: key for key in columns}

    def find(name: str) -> str:
        return keys.get(name) or keys.get(name.casefold(), "")

    chosen = {}
    for name, value in outputs.items():
        numbered = list(itertools.takewhile(bool, (find(f"{name}[{index}]") for index in itertools.count())))
        classes = [find(str(key)) for key in classes_of(value)]
        if found := numbered or list(filter(None, [find(name)])) or classes * all(classes):
            chosen[name] = found
    if chosen:
        _note_spare([key for key in columns if not any(key in found for found in chosen.values())], note)
        return {name: _stacked([columns[key] for key in found], label) for name, found in chosen.items()}
    if not any(len(columns) in (1, _width(value)) for value in outputs.values()):
        raise InputError(
            f"{label} has the columns {listed(list(columns), 8) or 'none'}, and the model has {_described(outputs)}. "
            "Name each column after its output: NAME, or NAME[0], NAME[1] and so on."
        )
    return _unnamed(_stacked(list(columns.values()), label), label, outputs, note)


def _stacked(columns: Sequence[Array], label: str) -> Array:
    if len({(column.dtype.hasobject, column.shape) for column in columns}) > 1:
        raise InputError(f"{label} has both text and numbers in the columns of one output. Name them after theirs.")
    return np.stack(columns, axis=1) if columns[1:] else columns[0]


def _unnamed(array: Array, label: str, outputs: Values, note: Note) -> dict[str, Array]:
    """The one output that it can be, by its width and by whether it holds labels."""
    if len(outputs) == 1:
        return dict.fromkeys(outputs, array)
    tensors, width = {name: as_tensor(value) for name, value in outputs.items()}, math.prod(array.shape[1:])
    are_labels = not is_float(array) or bool((np.rint(widen(array)) == array).all())
    alike = [name for name, x in tensors.items() if _width(x) == width and (are_labels or is_float(x))]
    found = [name for name in alike if is_float(tensors[name]) != are_labels] or alike
    found = found or [name for name, x in tensors.items() if width == 1 and has_two_classes(x)]
    if len(found) != 1:
        raise InputError(
            f"{label} is one array of the shape {shape_text(array.shape)}, and the model has {_described(outputs)}. "
            "Say which it is with --judge NAME, or save an .npz with their names."
        )
    note(f"{label} was taken as the output {found[0]}.")
    return {found[0]: array}


def classes_of(value: Value) -> list[Any]:
    """A ZipMap's keys, in the order of the library's columns."""
    return list(value[0]) if isinstance(value, list) and value and isinstance(value[0], dict) else []


def has_two_classes(x: Array) -> bool:
    return is_float(x) and x.shape[1:] == (2,) and bool((np.abs(x.sum(1) - 1) < 1e-3).any()) and not (x < 0).any()


def _width(value: Value) -> int:
    return len(classes_of(value)) or math.prod(as_tensor(value).shape[1:])


def _described(outputs: Values) -> str:
    shapes = {name: as_tensor(value).shape for name, value in outputs.items()}
    return listed([f"{name} {shape_text(('rows', *shape[1:]) if shape else ())}" for name, shape in shapes.items()], 8)


def _note_spare(names: Sequence[object], note: Note) -> None:
    if names:
        note(f"Left out of the truth, as no judged output has the name: {listed(names)}.")
