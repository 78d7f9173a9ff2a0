"""Speed on real models, beside Polygraphy: python -m tests.benchmarks.speed [FOLDER]

MiniLM is downloaded. The other models are measured if FOLDER has them, as docs/performance.md lists them.
"""

import contextlib
import os
import pty
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.measure import cost_of, product, show
from tests.hub import minilm_files

HALF = ("--precision", "float16")


def seconds_of(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def trace_over_pass(model, data, in_detail):
    """As a user meets it: the first trace, against the median of five later passes."""
    from bisect_prec.analysis.case import Case
    from bisect_prec.analysis.locate.trace import trace
    from bisect_prec.api import open_analysis
    from bisect_prec.settings import Settings

    session = open_analysis(model, data, Settings(), in_detail=in_detail == "True")
    first, *others = (Case(session.study, session.case.batch) for _ in range(6))
    print(seconds_of(trace, first), statistics.median(seconds_of(lambda c: c.expected, case) for case in others))


def warm_session(model, data):
    import numpy as np

    from bisect_prec.graph.runtime.sessions import ort

    session, feeds = ort.InferenceSession(model), dict(np.load(data))
    print(statistics.median([seconds_of(session.run, None, feeds) for _ in range(7)][2:]))


def medians(function, *files):
    """Of the figures that it prints in three new processes."""
    script = (
        "import sys, bisect_prec.cli; bisect_prec.cli.limit_blas_threads();"
        f"from tests.benchmarks.speed import {function.__name__} as f; f(*sys.argv[1:])"
    )
    runs = [subprocess.check_output([sys.executable, "-c", script, *files]).split() for _ in range(3)]
    return [statistics.median(map(float, column)) for column in zip(*runs, strict=True)]


def first_fault(what, target, *arguments):
    """On a terminal, where findings show as they come."""
    (screen, terminal), start, found = pty.openpty(), time.perf_counter(), []
    with subprocess.Popen([sys.executable, "-m", "bisect_prec", *arguments], stdout=terminal, stderr=terminal):
        os.close(terminal)
        # Reading a terminal raises once its last writer has gone.
        with open(screen) as lines, contextlib.suppress(OSError):
            found.extend(time.perf_counter() - start for line in lines if "Found " in line or "Fault 1" in line)
    whole = time.perf_counter() - start
    show(what, f"{found[0]:.1f} s, and {whole:.1f} s to the end", f"{target} s", found[0] <= target)


def against_polygraphy(model, data, folder):
    peer = [sys.executable, "-m", "tests.benchmarks.peer"]
    subprocess.run([*peer, "copy", model, folder / "double.onnx"], check=True)
    theirs = cost_of(*peer, "compare", model, folder / "double.onnx", data, repeats=3)
    assert theirs.code == 0, "install polygraphy first"
    ours = product(model, data, code=0, repeats=5)
    show("minilm: Polygraphy's API", theirs)
    times = theirs.seconds / ours.seconds
    show("minilm: bisect-prec", f"{ours}, {times:.1f}x", "10x, 202 MB", times >= 10 and ours.megabytes <= 202)
    inside = product(model, data, *HALF, "--accumulate", "float16", code=1)
    show("minilm: --accumulate float16", inside, "30 s", inside.seconds <= 30)


def one_model(model, data):
    (traced, plain), (detailed, _) = (medians(trace_over_pass, model, data, str(flag)) for flag in (False, True))
    figure = f"{traced:.2f} s over {plain:.2f} s, {traced / plain:.1f}x ({detailed / plain:.1f}x)"
    show(f"{data.stem}: trace over a float64 pass", figure, "3x", traced <= 3 * plain)
    whole = product(model, data, code=0, repeats=3)
    (warm,) = medians(warm_session, model, data)
    runs = whole.seconds / warm
    show("  a pass in float32", f"{whole}, {runs:.0f} warm runs", *(["25", runs <= 25] * (data.stem == "whisper")))


def in_folder(folder, scratch):
    def files(*names):
        return [(folder / f"{n}.onnx", folder / f"{n}.npz") for n in names if (folder / f"{n}.npz").exists()]

    for pair in files("whisper", "resnet50", "distilgpt2", "flan_t5"):
        one_model(*pair)
    for pair in files("kokoro"):
        first_fault("kokoro, float32: to the culprit", 15, *pair)
    for pair in files("smollm2"):
        first_fault("smollm2, float16: to the first fault", 4, *pair, *HALF)
        show("  --rank in bfloat16", product(*pair, "--precision", "bfloat16", "--rank", code=0))
        for flags in (), ("--rewrite",):
            out = scratch / f"half{len(flags)}.onnx"
            show(f"  fix {' '.join(flags)}", product("fix", *pair, *HALF, *flags, "-o", out, code=0))


if __name__ == "__main__":
    for flag in "--help", "--version":
        cost = product(flag, code=0, repeats=5)
        show(flag, cost, "0.3 s", cost.seconds < 0.3)
    with tempfile.TemporaryDirectory() as scratch:
        minilm = minilm_files(Path(scratch))
        against_polygraphy(*minilm, Path(scratch))
        one_model(*minilm)
        for folder in sys.argv[1:]:
            in_folder(Path(folder), Path(scratch))
