"""A child process that runs the quantisers and the real sessions.

The quantisers write beside their input, print, and reconfigure logging, and an optimiser can crash. In a
child with a folder of its own, none of that reaches the caller.
"""

import contextlib
import inspect
import math
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import onnx
import onnxruntime as ort

from ... import __version__
from ...backends.provider.proving import command_for
from ...graph.model import Values
from ...graph.runtime.sessions import reason_of
from .calls import BLOCKS, Call, Member

_CODES = {getattr(onnx.TensorProto, name) for name in ("INT8", "UINT8", "INT4", "UINT4")}
_TIMING_SECONDS, _LEAST_TIMINGS, _MOST_TIMINGS = 1.5, 3, 30


class Refused(Exception):
    """With onnxruntime's reason."""


class Worker:
    def __init__(self, folder: Path, libraries: Sequence[Path]) -> None:
        self._folder, self._libraries = folder, [str(library.absolute()) for library in libraries]
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def write(self, calls: Sequence[Call], source: Path, target: Path, batches: Sequence[Values]) -> int:
        """Returns how many integer codes the file holds."""
        return int(self._ask(_write, calls, source, target, batches))

    def run(self, path: Path, feeds: Values) -> Values:
        """In a default session, which stays open for the next call."""
        return dict(self._ask(_run, path, self._libraries, feeds))

    def seconds(self, paths: Sequence[Path], feeds: Values) -> list[float]:
        """The quickest run of each model."""
        return list(self._ask(_seconds, paths, self._libraries, feeds))

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        process = self._process = self._process or subprocess.Popen(
            command_for(__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self._folder)),
        )
        assert process.stdin and process.stdout
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            result, reason = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            status = process.wait()
            self._stop()
            raise Refused(f"onnxruntime crashes (exit status {status})") from None
        except BaseException:
            self._stop()  # its answer would be taken for that to the next question
            raise
        if reason:
            raise Refused(reason)
        return result

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with contextlib.suppress(OSError), process:
                pass


class Reader:
    """Batches, as a quantiser reads its calibration data."""

    def __init__(self, batches: Sequence[Values]) -> None:
        self._batches, self._rest = batches, iter(batches)

    def __len__(self) -> int:
        return len(self._batches)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._rest = iter(self._batches[start_index:end_index])

    def get_next(self) -> Values | None:
        return next(self._rest, None)


def main() -> None:
    """Until the parent ends it, or goes."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.chdir(os.environ["TMPDIR"])
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # after Ctrl-C, the parent still verifies its best file
    while True:
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            answer: tuple[Any, str | None] = function(*arguments), None
        except Exception as error:
            answer = None, reason_of(error) or type(error).__name__
        pickle.dump(answer, answers)
        answers.flush()


def _write(calls: Sequence[Call], source: Path, target: Path, batches: Sequence[Values]) -> int:
    from onnxruntime import quantization

    model: Any = onnx.load(source) if calls[0].function == BLOCKS else source
    for function, given in calls:
        keywords = {k: getattr(quantization, x.enum)[x.name] if isinstance(x, Member) else x for k, x in given.items()}
        if function == BLOCKS:
            from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

            MatMulNBitsQuantizer(model, **keywords).process()
        elif function == "save":
            onnx.save(model, target, location=f"{target.name}.data", **keywords)
        elif function == "quantize_dynamic":
            quantization.quantize_dynamic(model, target, **keywords)
        else:
            if "calibration_cache_path" in inspect.signature(quantization.quantize_static).parameters:
                keywords["calibration_cache_path"] = f"{keywords.get('calibrate_method', 'ranges')}.json"
            quantization.quantize_static(model, target, Reader(batches), **keywords)
    return _signed(target)


def _signed(path: Path) -> int:
    """Name this program as the producer, so that it may replace the file. Counts the codes on the way."""
    written = onnx.load(path, "protobuf", load_external_data=False)
    written.producer_name, written.producer_version = "bisect-prec", __version__
    path.write_bytes(written.SerializeToString())
    return _codes_in(written.graph)


def _codes_in(graph: onnx.GraphProto) -> int:
    per_byte = {
        node.input[1]: 8 // onnx.helper.get_node_attr_value(node, "bits")
        for node in graph.node
        if node.op_type == "MatMulNBits"
    }
    own = (math.prod(t.dims) * per_byte.get(t.name, 1) for t in graph.initializer if t.data_type in _CODES and t.dims)
    return sum(own) + sum(_codes_in(a.g) for node in graph.node for a in node.attribute if a.HasField("g"))


_open: dict[Path, Any] = {}


def _session(path: Path, libraries: Sequence[str], spinning: bool = True) -> Any:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spinning)))
    for library in libraries:
        options.register_custom_ops_library(library)
    return ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _run(path: Path, libraries: Sequence[str], feeds: Values) -> Values:
    if path not in _open:
        _open.clear()
        _open[path] = _session(path, libraries)
    session = _open[path]
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def _seconds(paths: Sequence[Path], libraries: Sequence[str], feeds: Values) -> list[float]:
    """They take turns, so that other work slows them alike. An idle session must not spin meanwhile."""
    _open.clear()
    sessions, best = [_session(path, libraries, spinning=False) for path in paths], [math.inf] * len(paths)
    deadline = time.perf_counter() + _TIMING_SECONDS
    for count in range(1, _MOST_TIMINGS + 1):
        for place, session in enumerate(sessions):
            start = time.perf_counter()
            session.run(None, feeds)
            best[place] = min(best[place], time.perf_counter() - start)
        if count >= _LEAST_TIMINGS and time.perf_counter() > deadline:
            break
    return best
