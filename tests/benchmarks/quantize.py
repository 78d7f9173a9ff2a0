"""The size, time and error of `fix` on MiniLM and ResNet-50, and the error of its files on other data.

    python -m tests.benchmarks.quantize FOLDER [RUN ...]

FOLDER holds the files that docs/quantizing.md lists. The other data is judged here with plain onnxruntime and
numpy, against the float32 original.
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime as ort

from .measure import product, show


class Task(NamedTuple):
    original: str
    data: str
    other: str
    metric: str
    limit: float
    flags: str = ""


class Run(NamedTuple):
    task: Task
    model: str
    flags: str
    megabytes: int
    seconds: int


SENTENCES = Task("minilm", "minilm_dynamic", "other_sentences", "cosine", 0.99, "--mask attention_mask")
PHOTOGRAPHS = Task("resnet50", "resnet50_qoperator", "other_photographs", "l2", 0.02)
RUNS = {
    "dynamic": Run(SENTENCES, "minilm", "--precision int8 --scheme dynamic", 30, 60),
    "repaired": Run(SENTENCES, "minilm_dynamic", "--reference", 36, 60),
    "int4": Run(SENTENCES, "minilm", "--precision int4", 60, 90),
    "static": Run(PHOTOGRAPHS, "resnet50", "--precision int8", 30, 120),
}


def outputs_of(path, feeds):
    """In one batch if the model allows it, which is the hardest case for a dynamic grid."""
    session = ort.InferenceSession(path)
    rows = len(next(iter(feeds.values())))
    size = 1 if session.get_inputs()[0].shape[0] == 1 else rows
    batches = ({name: x[start : start + size] for name, x in feeds.items()} for start in range(0, rows, size))
    whole = np.concatenate([session.run(None, batch)[0] for batch in batches]).astype(np.float64)
    return (whole[feeds["attention_mask"] > 0] if "attention_mask" in feeds else whole).ravel()


def on_other_data(folder, task, path):
    feeds = dict(np.load(folder / f"{task.other}.npz"))
    got, wanted = outputs_of(path, feeds), outputs_of(folder / f"{task.original}.onnx", feeds)
    if task.metric == "cosine":
        cosine = got @ wanted / np.linalg.norm(got) / np.linalg.norm(wanted)
        return cosine, cosine >= task.limit
    error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
    return error, error <= task.limit


def measure(folder, name, scratch):
    task, model, flags, megabytes, seconds = RUNS[name]
    out, report = scratch / f"{name}.onnx", scratch / f"{name}.json"
    words = [*flags.split(), *[folder / f"{task.original}.onnx"] * (flags == "--reference"), *task.flags.split()]
    words += ["--metric", f"{task.metric}:{task.limit}", "-o", out, "--json", report]
    start = sum(os.times()[2:4])
    cost = product("fix", folder / f"{model}.onnx", folder / f"{task.data}.npz", *words, code=0)
    cpu, result = sum(os.times()[2:4]) - start, json.loads(report.read_text())
    how, unseen, size = result["quantized"], result["unseen"], result["bytes_after"] / 1e6
    print(f"{model} {flags}: {how['options']}; {result['evaluations']} files tried")
    show("  size", f"{size:.1f} MB", f"{megabytes} MB", size <= megabytes)
    show("  time", f"{cost.seconds:.0f} s, {cpu:.0f} s of CPU", f"{seconds} s", cost.seconds <= seconds)
    show("  speed, beside the original's", f"{how['seconds_before'] / how['seconds_after']:.1f}x")
    ratios = (result["ratio_before"], result["ratio_after"], unseen["ratio"])
    show(f"  error over limit: before, after, {unseen['on']}", ", ".join(f"{ratio:.2f}" for ratio in ratios))
    value, is_met = on_other_data(folder, task, out)
    show(f"  {task.metric} on other data", f"{value:.4f}", task.limit, is_met)


def main(folder, *names):
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or RUNS:
            measure(Path(folder), name, Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
