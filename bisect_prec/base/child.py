"""A child process for whatever can crash: native kernels, optimisers, quantisers and compiled libraries."""

import contextlib
import importlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .wire import receive, send


class Raised(Exception):
    """The function failed, with this message."""


class Crashed(Raised):
    def __init__(self, status: int) -> None:
        super().__init__(f"onnxruntime crashes (exit status {status})")
        self.status = status


class Child:
    """Runs functions of this package. It starts at the first call, and again after a crash.

    It has a temporary folder of its own, and what it prints is dropped.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._end: Callable[[], Any] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        """A Dask worker starts its own."""
        return Child, ()

    def call(self, function: Callable[..., Any], *arguments: Any, seconds: float | None = None) -> Any:
        """Raises TimeoutError after `seconds`. `wire` says what can be passed and returned."""
        with self._lock:
            process = self._process = self._process or self._start()
            assert process.stdin and process.stdout
            is_late = threading.Event()

            def give_up() -> None:
                is_late.set()
                process.kill()

            timer = threading.Timer(min(seconds or 0, threading.TIMEOUT_MAX), give_up)
            try:
                if seconds is not None:
                    timer.start()
                send(process.stdin, [function.__module__, function.__name__, arguments])
                result, error = receive(process.stdout)
            except (EOFError, OSError):
                status = process.wait()
                self.stop()
                if is_late.is_set():
                    raise TimeoutError from None
                raise Crashed(status) from None
            except BaseException:
                self.stop()  # its answer would be taken for that to the next question
                raise
            finally:
                timer.cancel()
        if error:
            raise Raised(error)
        return result

    def stop(self) -> None:
        self._process = None
        self._end()

    def _start(self) -> subprocess.Popen[bytes]:
        folder = tempfile.TemporaryDirectory(prefix="bisect-prec-", ignore_cleanup_errors=True)
        # The working directory may hold anything, so it stays off the child's path.
        start = f"import sys; sys.path[0] = {str(Path(__file__).parents[2])!r}; import {__name__} as m; m.main()"
        process = subprocess.Popen(
            [sys.executable, "-c", start, folder.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | dict.fromkeys(("TMPDIR", "TEMP", "TMP"), folder.name),
        )
        self._end = weakref.finalize(self, _end, process, folder)
        return process


def _end(process: subprocess.Popen[bytes], folder: tempfile.TemporaryDirectory[str]) -> None:
    process.kill()
    with contextlib.suppress(OSError), process:
        pass
    folder.cleanup()


def main() -> None:
    """Until the parent ends it. One that was killed itself has left the folder."""
    try:
        _serve()
    except (EOFError, BrokenPipeError):
        shutil.rmtree(sys.argv[1], ignore_errors=True)


def _serve() -> None:
    questions, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # after Ctrl-C, the parent still verifies its best file
    while True:
        module, name, arguments = receive(questions)
        try:
            answer = [getattr(importlib.import_module(module), name)(*arguments), None]
        except Exception as error:
            answer = [None, str(error) or type(error).__name__]
        send(answers, answer)
