"""Whole jobs beside an earlier release: python -m tests.benchmarks.release OLD_CHECKOUT FOLDER [WORD ...]

FOLDER holds the models that docs/performance.md lists, and a job whose model it lacks is left out. Words choose jobs.
"""

import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks import generated
from tests.benchmarks.measure import cost_of, in_child

HERE = Path(__file__).parents[2]
HALF = "--precision float16"
# Each job's name, its model, its words, and how many times faster it is meant to be.
JOBS = (
    ("SmolLM2 in float16, all faults and shares", "smollm2", f"MODEL DATA {HALF}", 3),
    ("SmolLM2, 32 tokens in float16", "smollm2_cache", f"MODEL DATA --decode 32 {HALF}", 3),
    (
        "Its int4 build against it",
        "smollm2_cache",
        "FOLDER/smollm2_cache_int4.onnx DATA --decode 32 --reference MODEL --metric top1",
        3,
    ),
    ("fix --rewrite on SmolLM2", "smollm2", f"fix MODEL DATA {HALF} --rewrite -o SCRATCH/half.onnx", 2),
    ("Kokoro in float32", "kokoro", "MODEL DATA", 2),
    (
        "A stream of 4,000 steps",
        "stream",
        f"MODEL DATA {HALF} --rtol 0.02 --atol 0.02 --state next=mean --steps 4000",
        5,
    ),
    ("A failing graph of 20,000 nodes", "deep_20000_8", f"MODEL DATA {HALF} --rtol 1e-5", 5),
    ("MiniLM in float32", "minilm", "MODEL DATA", None),
    ("Flan-T5's encoder in float16", "flan_t5", f"MODEL DATA {HALF}", None),
    ("DistilGPT2 in float16", "distilgpt2", f"MODEL DATA {HALF}", None),
    ("DINOv2 in float16", "dinov2", f"MODEL DATA {HALF}", None),
    ("Piper in float32", "piper", "MODEL DATA", None),
    ("ResNet-50 in int8", "resnet50", "MODEL DATA --precision int8", None),
)
ROUNDS = 3


def release_at(checkout):
    start = f"import sys; sys.path.insert(0, {str(checkout)!r}); from bisect_prec.cli import main; main()"
    return sys.executable, "-c", start


def print_one_pass(model, data):
    """One call in float64: of a decoder on its prompt, and of a stream on one step."""
    from bisect_prec.analysis.case import IN_FLOAT64
    from bisect_prec.api import open_analysis
    from bisect_prec.settings import Settings

    case, seconds = open_analysis(model, data, Settings()).case, []
    for _ in range(3):
        start = time.perf_counter()
        case.start().finish(case.rule(IN_FLOAT64))
        seconds.append(time.perf_counter() - start)
    print(statistics.median(seconds))


def one_pass(model, data):
    script = (
        "import sys, bisect_prec.cli; bisect_prec.cli.limit_blas_threads();"
        "from tests.benchmarks.release import print_one_pass; print_one_pass(*sys.argv[1:])"
    )
    return float(subprocess.check_output([sys.executable, "-c", script, model, data], cwd=HERE))


def polygraphy(model, data, scratch):
    peer = sys.executable, "-m", "tests.benchmarks.peer"
    subprocess.run([*peer, "copy", model, scratch / "double.onnx"], check=True, cwd=HERE)
    return (*peer, "compare", model, scratch / "double.onnx", data)


def in_turns(*commands):
    """Each one's median. A machine's speed drifts, so they take turns."""
    rounds = [[cost_of(*command) for command in commands] for _ in range(ROUNDS)]
    return [sorted(costs)[ROUNDS // 2] for costs in zip(*rounds, strict=True)]


def row(name, before, now, seconds_of_a_pass, wanted):
    costs = " | ".join(f"{cost.seconds:#.3g} s, {cost.megabytes:,.0f} MB" for cost in (before, now))
    figures = f"{before.seconds / now.seconds:.1f}x | {f'{wanted}x' if wanted else ''}"
    print(f"| {name} | {costs} | {figures} | {now.seconds / seconds_of_a_pass:,.0f} |", flush=True)


def main(old, folder, *chosen):
    # As pip does when it installs them, and has done for Polygraphy.
    for checkout in old, HERE:
        compileall.compile_dir(Path(checkout, "bisect_prec"), quiet=1)
    print("| Job | Before | Now | Faster | Goal | Float64 passes |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        in_child(generated.stream, scratch)
        in_child(generated.deep, scratch, 20_000, 8)
        for name, stem, line, wanted in JOBS:
            model = next((path for each in (scratch, folder) if (path := Path(each, f"{stem}.onnx")).exists()), None)
            if model is None or (chosen and not any(word in name for word in chosen)):
                continue
            data = model.with_suffix(".npz")
            places = {"MODEL": model, "DATA": data, "FOLDER": folder, "SCRATCH": scratch}
            words = [
                str(places.get(head, head)) + slash + rest
                for head, slash, rest in (w.partition("/") for w in line.split())
            ]
            peers = [polygraphy(model, data, scratch)] if stem == "minilm" else []
            before, now, *others = in_turns(*((*release_at(each), *words) for each in (old, HERE)), *peers)
            assert before.code == now.code, f"{name}: exit {now.code}, and {before.code} before"
            seconds = one_pass(model, data)
            row(name, before, now, seconds, wanted)
            for peer in others:
                row("The same, beside Polygraphy", peer, now, seconds, 15)


if __name__ == "__main__":
    main(*sys.argv[1:])
