"""The metrics that a user can choose. The metric `top1` is the class `Top1` in `top1.py`.

`--help` lists them from here, so they are imported only when they are chosen.
"""

import importlib
from typing import TYPE_CHECKING

from ...errors import InputError

if TYPE_CHECKING:
    from .metric import Metric

METRICS = ("elementwise", "absolute", "quantile", "l2", "rms", "cosine", "sqnr", "top1", "kl")


def parse_metric(text: str, relative: float) -> "Metric":
    """NAME or NAME:LIMIT. The default limits of the norms all stand for a relative error of `relative`."""
    name, _, limit = text.partition(":")
    if name not in METRICS:
        raise InputError(f"There is no metric {name}. Choose from {', '.join(METRICS)}.")
    kind: type[Metric] = getattr(importlib.import_module(f".{name}", __name__), name.capitalize())
    return kind.parse(limit, relative)
