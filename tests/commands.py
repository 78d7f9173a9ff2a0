"""Ways to run the command line, besides the `cli` fixture."""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from bisect_prec.cli import main


class Finished(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def words(self):
        """The output with its line breaks undone."""
        return " ".join(self.out.split())


def refused(done, *words):
    assert (done.code, done.out) == (2, "")
    assert all(word in done.err for word in words) and len(done.err) < 600, done.err


def command(*arguments):
    return [sys.executable, "-m", "bisect_prec", *map(str, arguments)]


def limited(*arguments):
    """The command in a process with 1 GB of memory, a minute of CPU time and macOS's 256 files.

    It is forked from one that has done the imports, which take longer than most of these runs.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [f"bisect_prec.{name}" for name in ("api", "analysis.blame", "cli.find", "views.terminal")]
    )
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        process = context.Process(target=_run_limited, args=(list(map(str, arguments)), out, err))
        process.start()
        process.join()
        assert "Traceback" not in err.read_text()
        return Finished(process.exitcode, out.read_text(), err.read_text())


def _run_limited(arguments, out, err):
    import resource

    for kind, most in (resource.RLIMIT_DATA, 1 << 30), (resource.RLIMIT_CPU, 60), (resource.RLIMIT_NOFILE, 256):
        resource.setrlimit(kind, (most, most))
    for descriptor, path in (1, out), (2, err):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    main(arguments)
