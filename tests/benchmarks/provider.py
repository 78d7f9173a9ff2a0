"""The cost of an analysis on a provider, in plain sessions of the same float16 model.

python -m tests.benchmarks.provider MODEL.onnx DATA.npz [PROVIDER]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from bisect_prec.api import open_analysis
from bisect_prec.backends.provider import served
from bisect_prec.backends.provider.host import Hosted
from bisect_prec.base.child import Child
from bisect_prec.graph.export import export
from bisect_prec.settings import Settings


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main(model, data, provider="WebGPU"):
    backend = open_analysis(model, data, Settings(precision="float16", provider=provider)).study.backend
    with tempfile.TemporaryDirectory() as folder:
        export(backend.conversion.of(backend.model)).save(path := Path(folder, "half.onnx"))
        child = Child()
        child.call(served.run_session, -1, {})  # its imports do not count
        once = seconds_of(lambda: Hosted(child, backend.deployment, lambda: path).run(dict(np.load(data))))
    command = [sys.executable, "-m", "bisect_prec", model, data, "--precision", "float16", "--provider", provider]
    whole = seconds_of(lambda: subprocess.run([*command, "--rank"], stdout=subprocess.DEVNULL))
    print(f"one session {once:.1f} s, the analysis with every fault and share {whole:.1f} s: {whole / once:.1f} times")


if __name__ == "__main__":
    main(*sys.argv[1:])
