"""From the settings to a Judge."""

import math
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from ..base import thresholds
from ..base.numerics.formats import Format
from ..base.phrases import listed
from ..errors import InputError
from ..graph.model import Model
from ..settings import Limit, Settings
from .elementwise import Tolerance
from .judge import Judge
from .metrics import REGISTERED, parse_metric
from .metrics.elementwise import ELEMENTWISE
from .metrics.function import Function
from .metrics.joint import Joint
from .metrics.metric import Metric
from .soundness import LIMITS


def choose_judge(model: Model, settings: Settings, narrowest: Format, usual: Format, on_grids: bool) -> Judge:
    """The default verdict follows the format of most arithmetic, and a user's own flags the narrowest."""
    rtols, atols = _by_output(settings.rtol, "--rtol", model), _by_output(settings.atol, "--atol", model)
    rtol = thresholds.INT8_RTOL if on_grids else narrowest.rtol

    def tolerance(name: str) -> Tolerance:
        return Tolerance(narrowest, rtols.get(name, rtols.get("", rtol)), atols.get(name, atols.get("")))

    chosen = [(glob, _metric(item, rtols.get("", rtol))) for glob, item in _scoped(settings.metric)]
    judged = [name for glob in _listed(settings.judge) for name in _matching(glob, "--judge", model)]
    scoped = [(name, metric) for glob, metric in chosen if glob for name in _matching(glob, "--metric", model)]
    given = (ELEMENTWISE,) if rtols or atols else ()
    general = tuple(metric for glob, metric in chosen if not glob) or given
    outputs = {
        name: tuple(metric for output, metric in scoped if output == name) or general
        for name in model.graph.outputs
        if name in judged or not judged
    }
    if unused := [name for name, _ in scoped if name not in outputs]:
        raise InputError(f"--metric names {unused[0]}, which --judge leaves out. Judge it too, or drop the metric.")
    for name, metrics in outputs.items():
        if metrics[1:] and (joint := [metric for metric in metrics if isinstance(metric, Joint)]):
            raise InputError(f"{joint[0].label} sees all outputs at once, so give {name} no other metric.")
    # A norm means the same on any tensor. Classes, ranks and absolute distances belong to an output.
    norms = [metric for metric in general if metric.l2_limit is not None and ELEMENTWISE not in general]
    inner_l2_limit = max((metric.l2_limit or 0.0 for metric in norms), default=None)
    if on_grids and not general:
        inner_l2_limit = thresholds.INT8_RTOL
    return Judge(
        outputs,
        LIMITS["int8" if on_grids else usual.name],
        tolerance(""),
        {name: tolerance(name) for name in (*rtols, *atols) if name},
        tuple(norms) or ((ELEMENTWISE,) if ELEMENTWISE in general else given),
        inner_l2_limit,
        settings.unordered,
        group=settings.group,
    )


def _listed(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) or callable(value) else list(value)


def _scoped(metric: Any) -> Iterator[tuple[str, Any]]:
    """Each metric with its glob, which is empty for all outputs."""
    for outer, items in metric.items() if isinstance(metric, Mapping) else [("", metric)]:
        for item in _listed(items):
            if callable(item):
                yield outer, item
            else:
                glob, _, names = item.rpartition("=")
                yield from ((glob or outer, name) for name in names.split(","))


def _metric(item: Any, relative: float) -> Metric:
    if not callable(item):
        return parse_metric(item, relative)
    return Joint(1.0, item) if item in REGISTERED.values() else Function(1.0, item)


def _matching(glob: str, flag: str, model: Model) -> list[str]:
    outputs = model.graph.outputs
    found = [glob] if glob in outputs else [name for name in outputs if fnmatchcase(name, glob)]
    if not found:
        raise InputError(f"{flag} {glob} matches no output. The model has {listed(outputs, 12)}.")
    return found


def _by_output(limit: Limit, flag: str, model: Model) -> dict[str, float]:
    limits = dict(limit) if isinstance(limit, Mapping) else {} if limit is None else {"": limit}
    for name, value in limits.items():
        if name and name not in model.graph.outputs:
            raise InputError(
                f"{flag} names {name}, which is no output. The model has {listed(model.graph.outputs, 12)}."
            )
        if not 0 <= value < math.inf:
            raise InputError(f"{flag} must be zero or a positive number, not {value}.")
    return {name: float(value) for name, value in limits.items()}
