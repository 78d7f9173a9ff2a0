"""Find the layer of an ONNX model that loses precision, learn why, and fix it."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# onnxruntime reads this once, at import; every module of the package is imported after this line.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__version__ = "0.1.0"
__all__ = ["Fix", "InputError", "Report", "analyze", "fix", "register_metric", "register_operator", "save_repro"]

if TYPE_CHECKING:
    from .api import analyze, fix, save_repro
    from .errors import InputError
    from .judge.metrics.joint import register_metric
    from .reference.loading import register_operator
    from .report import Report
    from .report.fix import Fix

_HOMES = {
    "Fix": "report.fix",
    "InputError": "errors",
    "Report": "report",
    "register_metric": "judge.metrics.joint",
    "register_operator": "reference.loading",
}


def __getattr__(name: str) -> Any:
    """Imports wait until they are needed, so that `--help` does not load onnxruntime."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES.get(name, 'api')}", __name__), name)
