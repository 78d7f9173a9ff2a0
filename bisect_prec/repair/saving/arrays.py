"""Writing .npz files and tables: the reference's outputs, chosen intermediates, and the rows that fail."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np

from ...analysis.case import Case
from ...base.files import new_file
from ...base.numerics.error import as_tensor
from ...base.numerics.formats import Array, widen
from ...data.arrays import member_name, table_format
from ...data.dataset import Batch
from ...errors import InputError, NodeError
from ...graph.model import Model, Value, Values


def write_npz(path: Path, arrays: Iterable[tuple[str, Value]]) -> int:
    """One array at a time, under any name, and with nothing that needs a pickle. Returns the count."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in arrays:
            array = as_tensor(value)
            array = array.astype(str if array.dtype.hasobject else float) if array.dtype.kind in "OV" else array
            with archive.open(f"{member_name(name)}.npy", "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, array, allow_pickle=False)
        return len(archive.namelist())


def save_npz(path: Path, arrays: Iterable[tuple[str, Value]], columns: Mapping[str, Sequence[str]] = {}) -> int:
    """Or a table, if the suffix says so. `columns` then names the columns of each array."""
    with new_file(path) as scratch:
        if suffix := table_format(path):
            from .tables import write_table

            return write_table(scratch, suffix, arrays, columns)
        return write_npz(scratch, arrays)


def joined_rows(parts: Sequence[Values]) -> Iterator[tuple[str, Value]]:
    """Batches as one array a name, or as NAME/0, NAME/1... where their shapes differ."""
    for name in parts[0]:
        arrays = [as_tensor(part[name]) for part in parts]
        if len(arrays) == 1:
            yield name, arrays[0]
        elif len({array.shape[1:] for array in arrays}) == 1:
            yield name, np.concatenate(list(map(np.atleast_1d, arrays)))
        else:
            yield from ((f"{name}/{position}", array) for position, array in enumerate(arrays))


def reference_outputs(cases: Iterable[Case]) -> Iterator[tuple[str, Value]]:
    return joined_rows([{name: case.target.tensor(name) for name in case.expected} for case in cases])


def matching_tensors(model: Model, patterns: Sequence[str]) -> set[str]:
    """Those whose own name, or whose node's name, matches a shell pattern."""

    def matches(name: str, pattern: str) -> bool:
        return name == pattern or fnmatchcase(name, pattern)

    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        found = {name for name, node in model.producer.items() if matches(name, pattern) or matches(node.name, pattern)}
        if not found:
            raise InputError(
                f"No node or tensor matches --only {pattern}. Use * as in '*layer.0*'; --all lists the nodes."
            )
        chosen |= found
    return chosen


def intermediates(case: Case, chosen: set[str]) -> Iterator[tuple[str, Value]]:
    """reference/NAME and subject/NAME, with @ITERATION inside a loop."""
    stop = max(case.model.position[case.model.producer[name]] for name in chosen) + 1
    for side, engine in ("reference", case.reference), ("subject", case.emulation):
        try:
            for step in case.start().steps(lambda node, engine=engine: engine, stop):  # type: ignore[misc]
                case.progress("Reading tensors", step.node.index, len(case.model.nodes))
                for name, value in zip(step.node.outputs, step.outputs, strict=True):
                    if name in chosen:
                        suffix = "".join(f"@{trip}" for trip in step.iteration)
                        yield f"{side}/{name}{suffix}", widen(value) if side == "reference" else value
        except NodeError:  # the report says so, and the tensors before it are still of use
            continue


def failing_inputs(batches: Iterable[Batch], names: Sequence[str], failing_rows: Array) -> Values:
    """These rows of the named inputs, unrounded. The other inputs are those of the first failing batch."""
    rows, parts, first = failing_rows, [], 0
    shared: Values = {}
    for batch in batches:
        count = batch.real_rows or len(batch.feeds[names[0]])
        chosen = rows[np.searchsorted(rows, first) : np.searchsorted(rows, first + count)] - first
        if chosen.size:
            parts.append({name: batch.feeds[name][chosen] for name in names})
            shared = shared or batch.feeds
        first += count
    symptoms = dict(joined_rows(parts))
    if symptoms.keys() != set(names):
        raise InputError("The failing rows have different shapes, so one file cannot hold them. Pass their own files.")
    return shared | symptoms
