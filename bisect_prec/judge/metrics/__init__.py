"""The metrics that a user can choose. The metric `top1` is the class `Top1` in `top1.py`.

`--help` lists them from here, so they are imported only when they are chosen.
"""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...errors import InputError

if TYPE_CHECKING:
    from .metric import Metric

METRICS = ("elementwise", "absolute", "quantile", "l2", "rms", "cosine", "sqnr", "top1", "kl", "spearman")
REGISTERED: dict[str, Callable[..., Any]] = {}
"""The user's own, by name."""


def parse_metric(text: str, relative: float) -> "Metric":
    """NAME or NAME:LIMIT. The default limits of the norms all stand for a relative error of `relative`."""
    name, _, limit = text.partition(":")
    if name in REGISTERED:
        from .joint import Joint

        return Joint(Joint.limit_of(limit, 1.0), REGISTERED[name])
    if name not in METRICS:
        raise InputError(f"There is no metric {name}. Choose from {', '.join((*METRICS, *REGISTERED))}.")
    kind: type[Metric] = getattr(importlib.import_module(f".{name}", __name__), name.capitalize())
    return kind.parse(limit, relative)
