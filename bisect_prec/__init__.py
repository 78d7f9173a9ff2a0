"""Find the layer of an ONNX model that loses precision, learn why, and fix it."""

import os

# onnxruntime reads this once, at import; every module of the package is imported after this line.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__version__ = "0.1.0"
