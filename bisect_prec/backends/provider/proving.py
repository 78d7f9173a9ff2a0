"""Whether a file passes onnx's full checker, and opens and runs in a default onnxruntime session.

That is tried in a child process, since an optimiser can crash.
"""

import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from ...graph.model import Values
from ...graph.runtime.sessions import reason_of

_REFUSED = 3


def command_for(module: str) -> list[str]:
    """Runs the module's `main`. The working directory may hold anything, so it stays off the child's path."""
    start = f"import sys; sys.path[0] = {str(Path(__file__).parents[3])!r}; import {module} as m; m.main()"
    return [sys.executable, "-c", start]


def failure_of(path: Path, feeds: Values | None, libraries: Sequence[Path], checker: bool) -> str | None:
    """The reason, if it fails. Without feeds it is only checked, and with a sequence among them only opened."""
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "feeds.npz")
        if feeds is not None:
            arrays = [x.astype(str) if x.dtype.hasobject else x for x in feeds.values() if isinstance(x, np.ndarray)]
            np.savez(data, *arrays, names=np.array(list(feeds), str))
        arguments = [*command_for(__name__), path, data, int(checker), *(library.absolute() for library in libraries)]
        done = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, errors="replace")
    if done.returncode == -signal.SIGINT:
        raise KeyboardInterrupt
    if done.returncode == _REFUSED:
        return done.stdout.strip()
    return f"onnxruntime crashes (exit status {done.returncode})" if done.returncode else None


def main() -> None:
    path, data, checker, *libraries = sys.argv[1:]
    try:
        if int(checker):
            onnx.checker.check_model(path, full_check=True)
        if Path(data).exists():
            _run(path, data, libraries)
    except Exception as error:
        print(ascii(reason_of(error))[1:-1])
        sys.exit(_REFUSED)


def _run(path: str, data: str, libraries: list[str]) -> None:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    for library in libraries:
        options.register_custom_ops_library(library)
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    saved = np.load(data)
    names, arrays = saved["names"].tolist(), [saved[key] for key in saved.files if key != "names"]
    if len(arrays) == len(names) and not any(x.dtype.kind == "V" for x in arrays):
        session.run(None, dict(zip(names, arrays, strict=True)))
