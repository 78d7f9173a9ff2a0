"""The emulation of WebGPU beside its real kernels: python -m tests.benchmarks.targets FOLDER [NAME ...]

FOLDER holds NAME.onnx and NAME.npz, as docs/performance.md lists them. This prints the table of docs/hardware.md.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort
import onnxruntime_ep_webgpu

from bisect_prec.api import open_analysis
from bisect_prec.settings import Settings
from tests.benchmarks.measure import cost_of, show

NAMES = ("ocr_detector", "resnet50", "dinov2", "minilm", "flan_t5", "distilgpt2", "smollm2")
HALF, TARGET = ("--precision", "float16"), ("--target", "webgpu")
PRODUCT = (sys.executable, "-m", "bisect_prec")


def outputs_of(path, feeds, on_webgpu=False):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if on_webgpu:
        options.add_provider_for_devices([next(d for d in ort.get_ep_devices() if "WebGpu" in d.ep_name)], {})
    session = ort.InferenceSession(path, options)
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def emulated(path, feeds, target):
    return open_analysis(path, feeds, Settings(target=target)).case.whole().outputs


def error(got, truth):
    """The relative L2 error of the worst output."""
    return max(np.linalg.norm(np.float64(got[name]) - x) / np.linalg.norm(np.float64(x)) for name, x in truth.items())


def row(model, data):
    with tempfile.TemporaryDirectory() as folder:
        path, report = Path(folder, "fixed.onnx"), Path(folder, "fix.json")
        cost = cost_of(*PRODUCT, "fix", model, data, *HALF, *TARGET, "--rewrite", "-o", path, "--json", report)
        if cost.code:
            return f"| {model.stem} | No file: exit {cost.code} | | | | |"
        feeds, kept = dict(np.load(data)), len(json.loads(report.read_text())["keep"])
        truth = outputs_of(model, feeds)
        ideal, ours = (error(emulated(path, feeds, target), truth) for target in (None, "webgpu"))
        real = error(outputs_of(path, feeds, on_webgpu=True), truth)
    return f"| {model.stem} | {kept} | {ideal:.2%} | {ours:.2%} | {real:.2%} | {ours / real:.2f} |"


def main(folder, *names):
    ort.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())
    print("| Model | Nodes kept | Ideal kernels | `--target webgpu` | Real kernels | Emulated over real |")
    print("|---|---|---|---|---|---|")
    for name in names or NAMES:
        print(row(Path(folder, f"{name}.onnx"), Path(folder, f"{name}.npz")), flush=True)
    if "minilm" in (names or NAMES):
        command = *PRODUCT, Path(folder, "minilm.onnx"), Path(folder, "minilm.npz"), *HALF
        plain, on_target = cost_of(*command, repeats=3), cost_of(*command, *TARGET, repeats=3)
        show("minilm: float16", plain)
        show("minilm: --target webgpu", on_target, "twice that", on_target.seconds <= 2 * plain.seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
