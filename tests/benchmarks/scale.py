"""Growth with nodes, rows and weights: python -m tests.benchmarks.scale [PART ...]

It needs 14 GB of temporary disk.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.benchmarks import generated
from tests.benchmarks.measure import in_child, product, show


def growth(folder):
    for what, sizes in ("nodes", [(2000, 8), (20_000, 8)]), ("rows", [(200, 2000), (200, 20_000)]):
        for nodes, rows in sizes:
            in_child(generated.deep, folder, nodes, rows)
        for outcome, flags in ("pass", []), ("fail", ["--precision", "float16", "--rtol", "1e-5"]):
            files = [(folder / f"deep_{n}_{r}.onnx", folder / f"deep_{n}_{r}.npz") for n, r in sizes]
            small, big = (product(*pair, *flags, code=int(outcome == "fail")) for pair in files)
            times = big.seconds / small.seconds
            figure = f"{small.seconds:.1f} s to {big.seconds:.1f} s, {times:.1f}x"
            show(f"Ten times the {what}, {outcome}ing", figure, "at most 12x", times <= 12)


def million_rows(folder):
    in_child(generated.quantile_scaler, folder)
    flags = ["--rtol", "1e-3", "--atol", "1e-3", "--save-symptoms", folder / "symptoms.npz"]
    cost = product(folder / "scaler.onnx", folder / "scaler.npz", *flags, code=1)
    show("A million rows", cost, "10 s, 500 MB", cost.seconds < 10 and cost.megabytes < 500)
    found, expected = np.load(folder / "symptoms.npz")["x"], np.load(folder / "failing.npy")
    show("  its symptoms", f"{len(found)} rows", "those of numpy", np.array_equal(found, expected))


def large_weights(folder):
    in_child(generated.large, folder)
    inputs = [folder / "large.onnx", folder / "large.npy", "--precision", "float16"]
    cost = product(*inputs, "--repro", folder / "repro", code=1)
    show("4 GB of weights: bisect and repro", cost, "1.5 GB", cost.megabytes < 1500)
    # The peak is that of the child in which onnxruntime opens the written file.
    show("4 GB of weights: fix", product("fix", *inputs, "-o", folder / "half.onnx", code=0))
    show("  its external data", f"{(folder / 'half.onnx.data').stat().st_size / 2**30:.1f} GB")


def decoders(folder):
    rates = []
    for layers in 2, 32:
        in_child(generated.decoder, folder, layers)
        billions = (folder / "decoder.data").stat().st_size / 2e9
        cost = product(folder / "decoder.onnx", folder / "decoder.npz", "--json", folder / "report.json", code=1)
        is_right = json.loads((folder / "report.json").read_text())["culprit"]["node"] == "faulty"
        show(f"A decoder with {billions:.2f}B weights", cost, "its fault, 2 GB", is_right and cost.megabytes < 2000)
        rates.append(cost.seconds / billions)
    show("  seconds for each billion", f"{rates[0]:.0f}, then {rates[1]:.0f}", "linear", rates[1] <= 1.2 * rates[0])


if __name__ == "__main__":
    for benchmark in million_rows, growth, large_weights, decoders:
        if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                benchmark(Path(scratch))
