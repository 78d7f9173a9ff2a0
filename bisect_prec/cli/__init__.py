"""The command line. It reads flags, calls the API and prints; it analyses nothing itself."""

import atexit
import gc
import importlib
import io
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from ..base.phrases import printable
from ..errors import InputError

_COMMANDS = ("fix", "cut", "view", "hunt", "gradcheck", "measure")
_COLLECT_AFTER = 2000, 10, 100
_BAD_INPUT, _INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    limit_blas_threads()
    _reuse_freed_memory()
    _mend_streams()
    _unwind_when_terminated()
    # The system takes the memory back at once, where a last collection would walk every object.
    atexit.register(gc.freeze)
    # A full collection walks the whole graph and all the modules, none of which is garbage.
    gc.set_threshold(*_COLLECT_AFTER)
    sys.exit(run(sys.argv[1:] if arguments is None else arguments))


def limit_blas_threads() -> None:
    """Products come in tiles for our own threads, and BLAS's threads would spin beside them."""
    if "OMP_NUM_THREADS" not in os.environ:
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _reuse_freed_memory() -> None:
    """glibc gives each large block back to the system, until it has seen a larger one freed, of up to 32 MB."""
    bytes(31 << 20)


@contextmanager
def importing() -> Iterator[None]:
    """Modules are never garbage, and collections among them would take a tenth of the time that they take to load."""
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            gc.freeze()
        gc.enable()


class _Lossy(io.FileIO):
    """A message that nobody can read must not change the exit code."""

    def write(self, content: Any, /) -> int:
        try:
            return super().write(content)
        except OSError:
            return len(content)


def _mend_streams() -> None:
    """A closed stream gets the null device, or the next file to be opened would take its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or io.TextIOWrapper(_Lossy(1, "w", closefd=False))
    if not (sys.stderr and sys.stderr.isatty()):
        sys.stderr = io.TextIOWrapper(_Lossy(2, "w", closefd=False), errors="backslashreplace", write_through=True)


def _unwind_when_terminated() -> None:
    """So that scratch folders are removed. A signal that is ignored, as under nohup, stays so."""
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))


def run(arguments: Sequence[str]) -> int:
    """Exit codes 0 and 1 are verdicts, so anything that goes wrong must end with another."""
    try:
        return _dispatch(list(arguments))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except InputError as error:
        message = "\n".join(map(printable, error.lines))
    except OSError as error:
        message = printable(f"{error}. Check the disk and the paths.")
    except MemoryError:
        message = "Out of memory, within --max-elements. Try a smaller input, or --batch-size."
    except Exception as error:
        if os.environ.get("BISECT_PREC_DEBUG"):
            raise
        message = printable(
            f"internal error ({type(error).__name__}: {error}). Please report it, with the output of the same "
            "command under BISECT_PREC_DEBUG=1."
        )
    print(f"bisect-prec: {message}", file=sys.stderr)
    return _BAD_INPUT


def _dispatch(arguments: list[str]) -> int:
    name = arguments.pop(0) if arguments[:1] and arguments[0] in _COMMANDS else "find"
    if name == "find" and arguments and arguments[0].isalpha() and not os.path.exists(arguments[0]):
        raise InputError(f"{arguments[0]} is neither a file nor a command. The commands are {', '.join(_COMMANDS)}.")
    command = getattr(importlib.import_module(f".{name}", __name__), name)
    # Not by click's own main, which ends with 1, a verdict, on Ctrl-C.
    try:
        with command.make_context("bisect-prec" if name == "find" else f"bisect-prec {name}", arguments) as context:
            command.invoke(context)
    except click.ClickException as error:
        error.show()
        return _BAD_INPUT
    except click.exceptions.Exit as done:
        return done.exit_code
    except SystemExit as done:
        return int(done.code or 0)
    return 0
