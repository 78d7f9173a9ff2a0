"""A compiled `T *function(T *outputs, const T *inputs)` for one row, as scikinC and ACETONE generate it.

A library does not declare T or its lengths, so they are measured before its numbers are trusted.
"""

import signal
from pathlib import Path

import numpy as np

from ...base.child import Child, Crashed, Raised
from ...base.numerics.formats import Array
from ...base.phrases import counted, listed
from ...data.dataset import Batch
from ...errors import InputError
from ...graph.model import Model, Values, declared_shape
from ...graph.types import FLOAT_TYPES
from . import served
from .implementation import Implementation, Shape, Shown

C_TYPES: dict[str, np.dtype] = {"float": np.dtype(np.float32), "double": np.dtype(np.float64)}
_ROWS_PER_REQUEST, _TRIAL_ROWS = 4096, 32
# Room after each trial row, so that a function with longer rows stays inside our buffers.
_MARGIN = 1 << 16
# All bits set is a NaN in both types, so an output that a row leaves unwritten fails.
_NAN_BYTE = 0xFF


class _Process:
    def __init__(self, path: Path, symbol: str, patience: float) -> None:
        self._label, self._function, self._patience = f"{path}:{symbol}", (str(path.resolve()), symbol), patience
        self.child = Child()
        self.child.call(served.is_ready)  # its start does not count against the library's time
        self.call(np.empty((0, 0), np.uint8), 0, 0, "while loading")

    def call(self, inputs: Array, output_bytes: int, fill: int, when: str) -> Array:
        """Both have a row of bytes for each call."""
        arguments = *self._function, inputs.tobytes(), len(inputs), output_bytes, fill
        try:
            reply = self.child.call(served.call_rows, *arguments, seconds=self._patience)
        except TimeoutError:
            raise InputError(
                f"{self._label} gave no answer in {self._patience:g} s {when}. If it is slow, raise --budget."
            ) from None
        except Crashed as crash:
            code = crash.status
            how = f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"
            raise InputError(
                f"{self._label} {how} {when}. Check that it takes an output pointer, then an input pointer, "
                "for one row of this model."
            ) from crash
        except Raised as error:
            raise InputError(
                f'Cannot load {self._label}: {error}. Build it with -shared -fPIC and extern "C".'
            ) from error
        return np.frombuffer(reply, np.uint8).reshape(len(inputs), output_bytes)


class Library(Implementation):
    """A row holds the model's inputs in order, each flattened, and likewise its float outputs."""

    has_known_format = True

    def __init__(
        self, path: Path, symbol: str, c_type: str, model: Model, shapes: dict[str, Shape], patience: float
    ) -> None:
        """`shapes` are those of the first batch."""
        super().__init__(f"{path}:{symbol}")
        self._model, self._c_type = model, c_type
        if c_type and c_type not in C_TYPES:
            raise InputError(f"A library's element type is float or double, not {c_type}.")
        self.names = [name for name in model.graph.outputs if model.types[name] in FLOAT_TYPES and name in shapes]
        if not self.names:
            raise InputError("A library writes floats, and the model has no float tensor among its outputs.")
        self._rows = self._count_rows({name: shapes.get(name, ()) for name in (*model.graph.inputs, *self.names)})
        self._widths = [int(np.prod(shapes[name])) // (self._rows or 1) for name in self.names]
        self._input_width, self._done = 0, 0
        self._path, self._symbol, self._patience = path, symbol, patience
        self._process: _Process | None = None

    def _count_rows(self, shapes: dict[str, Shape]) -> int | None:
        """None if a whole sample is one call."""
        first = self._model.graph.inputs[0]
        declared = declared_shape(self._model.declared.get(first)) or ()
        is_one_vector = len(declared) == 1 and isinstance(declared[0], int)
        lengths = {shape[:1] for shape in shapes.values()}
        return shapes[first][0] if len(lengths) == 1 and shapes[first] and not is_one_vector else None

    def show(self, batch: Batch, rows: int | None, output: str, shape: Shape) -> Shown:
        table = self._table(batch.feeds)
        if self._process is None:
            self._process = _Process(self._path, self._symbol, self._patience)
            self._input_width = table.shape[1]
            self._c_type = self._measure(self._process, table[:_TRIAL_ROWS])
            self.notes[f"The library was called one row at a time, with {self._c_type} elements."] = None
        if table.shape[1] != self._input_width:
            raise InputError(f"{self.label} takes rows of one length, and the data has several. Pass one length.")
        dtype, parts = C_TYPES[self._c_type], []
        for start in range(0, len(table), _ROWS_PER_REQUEST):
            chunk = _bytes_of(table[start : start + _ROWS_PER_REQUEST], dtype)
            when = f"on a row from {self._done + start:,} to {self._done + start + len(chunk) - 1:,}"
            parts.append(self._process.call(chunk, sum(self._widths) * dtype.itemsize, _NAN_BYTE, when).view(dtype))
        self._done += batch.real_rows or len(table)
        self.was_cut |= len(table) > 1
        columns = dict(zip(self.names, np.split(np.concatenate(parts), np.cumsum(self._widths), 1), strict=False))
        return lambda name, shape: self.fitted(columns[name].ravel(), shape)

    def _table(self, feeds: Values) -> Array:
        inputs = self._model.graph.inputs
        if other := [name for name in inputs if np.asarray(feeds[name]).dtype.hasobject or not np.size(feeds[name])]:
            raise InputError(f"A library reads numbers, and there are none in {listed(other)}. Check the data.")
        rows = len(feeds[inputs[0]]) if self._rows else 1
        return np.concatenate([np.asarray(feeds[name], np.float64).reshape(rows, -1) for name in inputs], 1)

    def _measure(self, process: _Process, table: Array) -> str:
        """Its element type, once it is seen to read and write one row of that type and no more."""

        def trial(rows: Array, after: int = 0, fill: int = _NAN_BYTE) -> Array:
            padded = np.pad(rows, ((0, 0), (0, _MARGIN)), constant_values=after)
            return process.call(padded, 8 * outputs + _MARGIN, fill, "on its first calls")

        inputs, outputs = table.shape[1], sum(self._widths)
        zeros = np.zeros((1, 8 * inputs), np.uint8)  # the one row that means the same in both types
        changed = (trial(zeros, fill=0x55) != 0x55) | (trial(zeros, fill=0xAA) != 0xAA)
        written = int(np.flatnonzero(changed).max(initial=-1)) + 1
        sizes = {name: outputs * C_TYPES[name].itemsize for name in ([self._c_type] if self._c_type else C_TYPES)}
        c_type = next((name for name, size in sizes.items() if size == written), None)
        advice = "Check the symbol, the model and scikinC's --float_t."
        if c_type is None:
            wanted = " or ".join(f"{size:,} as {name}" for name, size in sizes.items())
            raise InputError(
                f"{self.label} writes {counted(written, 'byte')} for a row, and the model's "
                f"{counted(outputs, 'output value')} would be {wanted}. {advice}"
            )
        rows = _bytes_of(table, C_TYPES[c_type])
        results = trial(rows)
        if not np.array_equal(results, trial(rows)):
            raise InputError(f"{self.label} gives different results for the same row. Check it for leftover state.")
        if not np.array_equal(results, trial(rows, after=0x3F)):
            raise InputError(
                f"{self.label} writes {counted(outputs, c_type)}, but reads beyond {counted(inputs, c_type)} of "
                f"input, so its element type or its row is not the model's. {advice}"
            )
        if c_type == "double" and not self._c_type and np.array_equal(results, trial(rows[:, : 4 * inputs], 0x3F)):
            raise InputError(
                f"{self.label} writes the bytes of {counted(outputs, 'double')}, but seems to read only those of "
                f"{counted(inputs, 'float')}. {advice} If it does use double, pass {self.label}:double."
            )
        return c_type

    def finish(self) -> None:
        if self._process:
            self._process.child.stop()


def _bytes_of(table: Array, dtype: np.dtype) -> Array:
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(table, dtype).view(np.uint8)
