"""The pieces that every view shows alike: error figures, the log-scale strip, and each node's mark."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby
from statistics import median_high

from rich.text import Text

from ..base.numerics.formats import FLOAT32, FORMATS
from ..base.phrases import number, printable, relative
from ..report import Crossing, Culprit, Element, NodeResult, Quantization, Report

BARS = "▁▂▃▄▅▆▇█"
VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}


def plain(text: str, style: str = "") -> Text:
    """Text that may come from a model: no markup is read in it, and no control character gets through."""
    return Text(printable(text), style=style)


def error_text(value: float | None) -> str:
    """For a column of eight."""
    return "-" if value is None else relative(value, room=7)


def error_cell(nodes: Sequence[NodeResult]) -> str:
    """The error with which they end. Labels and indices that differ have no size of error."""
    error = handed_on(nodes)
    return "differs" if error == math.inf and all(node.low is None for node in nodes) else error_text(error)


def ulps_apart(element: Element, format: str | None) -> str:
    """To follow the two values."""
    if element.ulps is None or not math.isfinite(element.ulps):
        return ""
    unit = f"{format} ULPs" if format else "ULPs"
    return f" ({number(element.ulps)} {unit})"


def worst(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def ratio_style(ratio: float | None) -> str:
    return "dim" if not ratio else "red" if ratio > 1 else "yellow" if ratio > 0.25 else "green"


def drift_of(node: NodeResult) -> float | None:
    """Its relative L2 error, without masks. A report of the first release has only the worst element's."""
    return node.total if node.drift is None else node.drift


def _drifts(nodes: Sequence[NodeResult]) -> list[float]:
    """Of the float tensors, if there are any: shapes and indices are exact in most runs."""
    floats = [node for node in nodes if node.low is not None] or nodes
    return [drift for drift in map(drift_of, floats) if drift is not None]


def handed_on(nodes: Sequence[NodeResult]) -> float | None:
    """The error with which a module ends."""
    return next(reversed(_drifts(nodes)), None)


def limit_of(report: Report) -> float:
    """The relative error that the outputs may have, or one rounding if they may have none."""
    limits = [output.soundness.limit for output in report.outputs if output.soundness]
    return max(limits, default=report.setup.inner_l2_limit or report.setup.rtol) or _rounding(report)


def drift_style(drift: float | None, report: Report) -> str:
    return ratio_style(drift and drift / limit_of(report))


def _rounding(report: Report) -> float:
    return 2e-3 if report.setup.on_grids else FORMATS.get(report.setup.format, FLOAT32).unit_roundoff


def height(error: float, report: Report) -> float:
    """From 0 at a little under one rounding of the format to 1 at an error of 1, on a log scale."""
    floor = _rounding(report) / 2
    return 0.0 if not error > floor else min(1.0, 1 - math.log(error) / math.log(floor))


def strip(nodes: Sequence[NodeResult], width: int, report: Report) -> Text:
    """One bar for each stretch of nodes, as high as its median error. A spike that heals is no news."""
    text = Text()
    cells = min(width, len(nodes))
    for cell in range(cells):
        stretch = nodes[cell * len(nodes) // cells : (cell + 1) * len(nodes) // cells]
        known = _drifts(stretch)
        error = median_high(known) if known else None
        bar = " " if error is None else BARS[round(height(error, report) * (len(BARS) - 1))]
        text.append(bar, drift_style(error, report))
    return text


def has_shares(report: Report) -> bool:
    return any(node.share for node in report.nodes)


def share_of(nodes: Iterable[NodeResult]) -> float:
    """As far as it is known."""
    return math.fsum(node.share or 0.0 for node in nodes)


def share_text(nodes: Sequence[NodeResult]) -> str:
    """An unknown share is never shown as zero."""
    share, is_partial = share_of(nodes), any(node.share is None for node in nodes)
    if share < 0.001:
        return "?" if is_partial else "<0.1%" if share else "0"
    text = f"{share:.1%}" if share < 0.0995 else f"{share:.0%}"
    return f"≥{text}" if is_partial else text


def is_one_fault(nodes: Sequence[NodeResult], report: Report) -> bool:
    """Shares are of what is left once the faults are cured, so a fault's own would make it look harmless."""
    return len(nodes) == 1 and nodes[0].name in report.faulty_nodes


def share_cell(nodes: Sequence[NodeResult], report: Report) -> str:
    return "fault" if is_one_fault(nodes, report) else share_text(nodes)


def tree_title(report: Report) -> str:
    if not has_shares(report):
        return "Where the error grows"
    return "Faults, and the noise that is left" if report.faults else "Where the noise comes from"


def subject_of(report: Report) -> str:
    """What ran, such as "float16 on WebGPU". The user knows whether the file or a flag chose the format."""
    return report.setup.subject.replace(" as stored", "")


def kinds_of(report: Report) -> list[list[Culprit]]:
    """The faults, with repeats of one kind together, the most harmful first."""
    return [list(faults) for _, faults in groupby(report.faults, lambda fault: fault.kind)]


def is_spread(report: Report) -> bool:
    """Whether no node is at fault, and none makes most of the error."""
    if report.culprit is None or report.faults:
        return False
    share = report.by_name[report.culprit.node].share
    return report.culprit.cause == "accumulation" if share is None else share <= 0.5


def culprit_word(report: Report) -> str:
    if not is_spread(report):
        return "culprit"
    return "largest share" if has_shares(report) else "last straw"


def share_bar(nodes: Sequence[NodeResult], width: int, report: Report) -> str:
    if is_one_fault(nodes, report):
        return ""
    whole, eighths = divmod(round(min(share_of(nodes), 1) * width * 8), 8)
    return "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()


def marks_of(report: Report) -> dict[str, str]:
    """What to write beside the nodes that the findings name, the most important first."""
    culprit, crossing = report.culprit, news_of_a_crossing(report)
    named = [
        (culprit and culprit.node, culprit_word(report)),
        *((fault.node, f"fault {(fault.kind or 0) + 1}") for fault in report.faults if fault.kind),
        (report.comparison and report.comparison.node, "differs"),
        (crossing and crossing.node, "first crossing"),
        (culprit and culprit.magnifier, "shows it"),
        *((node.name, "unchecked") for node in report.nodes if node.unchecked),
        *((fault.node, "fault 1") for fault in report.faults),
    ]
    marks: dict[str, str] = {}
    for name, mark in named:
        if isinstance(name, str):
            marks.setdefault(name, mark)
    return marks


def news_of_a_crossing(report: Report) -> Crossing | None:
    """Every large model has inner crossings. Beside a pass, or faults and shares that explain more, it is no news."""
    is_explained = (report.faults or has_shares(report)) and not report.setup.options.get("strict")
    return None if report.verdict == "pass" or is_explained else report.first_crossing


def grid_error(fit: Quantization) -> str:
    """The relative L2 error that its SQNR stands for."""
    return error_text(10 ** min(-fit.sqnr / 20, 300))


def main_loss(fit: Quantization) -> str:
    return "clipping" if fit.clipping_loss > 0.5 else "rounding"


def worst_grids(report: Report) -> list[Quantization]:
    fits = {fit.tensor: fit for node in report.nodes for fit in node.quantization}
    return sorted(fits.values(), key=lambda fit: fit.sqnr)
