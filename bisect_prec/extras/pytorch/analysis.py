"""The analysis of a module, with remedies in PyTorch's terms."""

from dataclasses import replace
from typing import Any

from ...analysis.analysis import Analysis, Lent
from ...backends.backend import Facts
from ...base.numerics.formats import FORMATS
from ...base.phrases import listed, relative
from ...errors import InputError
from ...graph.limits import Limits
from ...graph.load import load_model
from ...graph.model import Model, Values
from ...report import Culprit, Report
from ...settings import Settings
from .promotion import promoted


def analyze_module(module: Any, arguments: Any, autocast: Any, settings: Settings) -> Report:
    from .module import Call

    name = autocast and str(autocast).removeprefix("torch.")
    if name not in (None, "float16", "bfloat16"):
        raise InputError(f"The option autocast takes float16 or bfloat16, not {autocast!r:.60}.")
    if name and (settings.precision or settings.is_deployed):
        raise InputError("autocast says how the module runs, so leave out precision and the options of a session.")
    call = Call(module, arguments)
    proto, feeds = call.exported(name)
    model = load_model(proto, Limits(settings.max_elements, settings.max_iterations, settings.max_depth))
    if not name:
        return Analysis(model, feeds, settings).report
    report = under_autocast(model, feeds, name, call.device, settings)
    measured = f"In PyTorch itself, this autocast moves the outputs by {relative(call.error_of(name))} at most."
    return replace(report, notes=(measured, *report.notes))


def under_autocast(model: Model, feeds: Values, name: str, device: str, settings: Settings) -> Report:
    """The model holds autocast's own casts. However few nodes they narrow, it has the tolerance of their format."""
    facts = Facts(f"{name} autocast", FORMATS[name], FORMATS[name])
    report = Analysis(promoted(model), feeds, settings, lent=Lent(facts=facts)).report
    note = f"These are the casts of autocast on the device {device}. Other devices narrow other operators."
    return replace(
        report,
        culprit=report.culprit and _with_remedy(report.culprit, report, device),
        faults=tuple(_with_remedy(fault, report, device) for fault in report.faults),
        notes=(note, *report.notes),
    )


def _with_remedy(culprit: Culprit, report: Report, device: str) -> Culprit:
    """The nodes whose widening was seen to cure it, by their lines."""
    lines = list(dict.fromkeys(report.by_name[name].source or name for name in culprit.keep))
    if not lines:
        return culprit
    block = f'with torch.autocast("{device}", enabled=False):'
    return replace(
        culprit, remedy=f"Run {listed(lines)} inside `{block}`, and call .float() on what enters that block."
    )
