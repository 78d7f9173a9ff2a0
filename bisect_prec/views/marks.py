"""The pieces that every view shows alike: error figures, the log-scale strip, and each node's mark."""

import math
from collections.abc import Iterable, Sequence

from rich.text import Text

from ..numerics.formats import FLOAT32, FORMATS
from ..phrases import printable
from ..report import NodeResult, Report

BARS = "▁▂▃▄▅▆▇█"
VERDICT_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}


def plain(text: str, style: str = "") -> Text:
    """Text that may come from a model: no markup is read in it, and no control character gets through."""
    return Text(printable(text), style=style)


def error_text(value: float | None) -> str:
    if value is None:
        return "-"
    if value == 0 or not math.isfinite(value):
        return f"{value:g}"
    if 0.1 <= value < 1000:
        return f"{value:.2f}" if value < 10 else f"{value:.0f}"
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def worst(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def ratio_style(ratio: float | None) -> str:
    return "dim" if not ratio else "red" if ratio > 1 else "yellow" if ratio > 0.25 else "green"


def height(error: float, report: Report) -> float:
    """From 0 at a little under one rounding of the format to 1 at an error of 1, on a log scale."""
    floor = 1e-3 if "int8" in report.setup.subject else FORMATS.get(report.setup.format, FLOAT32).unit_roundoff / 2
    return 0.0 if not error > floor else min(1.0, 1 - math.log(error) / math.log(floor))


def strip(nodes: Sequence[NodeResult], width: int, report: Report) -> Text:
    """One bar for each stretch of nodes, as high as its worst total error."""
    text = Text()
    cells = min(width, len(nodes))
    for cell in range(cells):
        stretch = nodes[cell * len(nodes) // cells : (cell + 1) * len(nodes) // cells]
        error = worst(node.total for node in stretch)
        bar = " " if error is None else BARS[round(height(error, report) * (len(BARS) - 1))]
        text.append(bar, ratio_style(worst(node.ratio for node in stretch)))
    return text


def marks_of(report: Report) -> dict[str, str]:
    """What to write beside the nodes that the findings name, the most important first."""
    culprit, crossing = report.culprit, report.first_crossing
    named = [
        (culprit and culprit.node, "culprit"),
        (report.comparison and report.comparison.node, "differs"),
        (crossing.node if crossing and report.verdict != "pass" else None, "first crossing"),
        (culprit and culprit.magnifier, "shows it"),
        *((node.name, "unchecked") for node in report.nodes if node.unchecked),
    ]
    marks: dict[str, str] = {}
    for name, mark in named:
        if name:
            marks.setdefault(name, mark)
    return marks
