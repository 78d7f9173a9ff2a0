"""A deployed session in a child process first, where a native crash can be survived and the log can be read."""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...graph.model import Values
from .deployment import Deployment


class Rehearsal(NamedTuple):
    crash: int | None
    """The exit status, if the process died."""
    optimizers: tuple[str, ...]
    """Those that onnxruntime says it ran."""


def rehearse(deployment: Deployment, path: Path, feeds: Values) -> Rehearsal:
    """Open the session and run it once. An ordinary error is left for the real run to meet."""
    with tempfile.TemporaryDirectory() as folder:
        data, arrays = Path(folder, "feeds.npz"), {n: x for n, x in feeds.items() if isinstance(x, np.ndarray)}
        np.savez(data, *(x.astype(str) if x.dtype.hasobject else x for x in arrays.values()))
        job = asdict(deployment) | {"libraries": [str(each.absolute()) for each in deployment.libraries]}
        # The working directory may hold anything, so it stays off the child's path.
        start = f"import sys; sys.path[0] = {str(Path(__file__).parents[3])!r}; import {__name__} as m; m.main()"
        request = json.dumps([job, str(path), str(data), list(arrays)], default=str)
        done = subprocess.run([sys.executable, "-c", start], input=request.encode(), capture_output=True)
    names = re.findall(r"GraphTransformer (\w+) modified", done.stderr.decode(errors="replace"))
    return Rehearsal(done.returncode if done.returncode not in (0, 1) else None, tuple(dict.fromkeys(names)))


def main() -> None:
    job, path, data, names = json.load(sys.stdin)
    deployment = Deployment(**job | {"libraries": list(map(Path, job["libraries"]))})
    session, saved = deployment.open(Path(path), is_logged=True), np.load(data)
    feeds, wanted = dict(zip(names, saved.values(), strict=True)), {value.name for value in session.get_inputs()}
    session.run(None, {name: x for name, x in feeds.items() if name in wanted})
