"""Speed on real models, beside Polygraphy: python -m tests.benchmarks.speed [FOLDER]

MiniLM is downloaded. Any NAME.onnx with a NAME.npz in FOLDER is measured too.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.measure import cost_of, product, show
from tests.hub import minilm_files


def trace_over_pass(model, data):
    """In a new process, as a user meets it: the first trace, against the median of five later passes."""
    from bisect_prec.experiment import Case
    from bisect_prec.locate.trace import trace
    from bisect_prec.session import Session
    from bisect_prec.settings import Settings

    session = Session(model, data, Settings())

    def seconds(work):
        case, start = Case(session.bench, session.case.batch), time.perf_counter()
        work(case)
        return time.perf_counter() - start

    print(seconds(trace), statistics.median(seconds(lambda case: case.expected) for _ in range(5)))


def against_polygraphy(model, data, folder):
    peer = [sys.executable, "-m", "tests.benchmarks.peer"]
    subprocess.run([*peer, "copy", model, folder / "double.onnx"], check=True)
    theirs = cost_of(*peer, "compare", model, folder / "double.onnx", data, repeats=3)
    assert theirs.code == 0, "install polygraphy first"
    ours = product(model, data, code=0, repeats=5)
    show("MiniLM: Polygraphy's API", theirs)
    times = theirs.seconds / ours.seconds
    show(
        "MiniLM: bisect-prec",
        f"{ours}, {times:.1f}x",
        "5x, less memory",
        times >= 5 and ours.megabytes < theirs.megabytes,
    )


def one_model(model, data):
    script = (
        "import sys, bisect_prec.cli; bisect_prec.cli.limit_blas_threads();"
        "from tests.benchmarks.speed import trace_over_pass; trace_over_pass(*sys.argv[1:])"
    )
    runs = [subprocess.check_output([sys.executable, "-c", script, model, data]).split() for _ in range(3)]
    traced, plain = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    figure = f"{traced:.2f} s over {plain:.2f} s, {traced / plain:.1f}x"
    show(f"{data.stem}: trace over a float64 pass", figure, "at most 8x", traced <= 8 * plain)
    passing = product(model, data, code=0, repeats=3)
    show("  passing, float32", passing)
    command = [sys.executable, "-m", "bisect_prec", model, data, "--precision", "float16"]
    half = cost_of(*command, repeats=3)
    if half.code == 0:
        show("  passing, float16", half)
        half = cost_of(*command, "--rtol", "3e-4", repeats=3)
    times = half.seconds / passing.seconds
    show("  failing, float16", f"{half}, {times:.1f}x", "at most 3x", half.code == 1 and times <= 3)


if __name__ == "__main__":
    for flag in "--help", "--version":
        cost = product(flag, code=0, repeats=5)
        show(flag, cost, "under 0.3 s", cost.seconds < 0.3)
    with tempfile.TemporaryDirectory() as scratch:
        minilm = minilm_files(Path(scratch))
        against_polygraphy(*minilm, Path(scratch))
        others = [
            (path, path.with_suffix(".npz")) for folder in sys.argv[1:] for path in sorted(Path(folder).glob("*.onnx"))
        ]
        for pair in (minilm, *others):
            one_model(*pair)
