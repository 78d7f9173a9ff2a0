"""The first screen: the answer, then the tree, in about 40 lines for any model."""

import io
import re
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from ..base.phrases import number, percent
from ..report import Report
from .findings import Paragraph, findings, headline
from .marks import VERDICT_STYLES, error_text, plain, share_text, worst_grids
from .step_lines import plot_lines, table_lines, text_lines
from .tree import tree_lines

_SCREEN_LINES, _LEAST_TREE_LINES, _MOST_TREE_LINES = 40, 12, 22
_LABEL = 10
_LABEL_STYLES = {
    "Culprit": "bold red",
    "Fault": "bold red",
    "Column": "bold red",
    "UNCHECKED": "bold yellow reverse",
    "Uncertain": "bold yellow",
    "Note": "dim",
}
_TABLE_ROWS, _FAULTS, _TEXTS, _PLOT_ROWS = 5, 3, 2, 3


def paragraph_lines(paragraphs: Iterable[Paragraph], console: Console) -> list[Text]:
    """Wrapped under a hanging label."""
    lines = []
    for label, text, is_command in paragraphs:
        style = VERDICT_STYLES.get(label.lower()) or _LABEL_STYLES.get(
            label.rstrip(" 0123456789"), "bold" if label[:1].isupper() else "dim"
        )
        indent = max(_LABEL, len(label) + 2)
        body = plain(text, "cyan" if is_command else "dim" if label == "Note" else "")
        if label == "  cause":
            body.stylize("bold", 0, text.index(":"))
        for position, line in enumerate([body] if is_command else body.wrap(console, max(console.width - indent, 20))):
            line.rstrip()
            head = "" if position else label
            lines.append(Text.assemble((head, style), " " * (indent - len(head)), line))
    return lines


def answer_lines(report: Report, console: Console, most_faults: int | None = _FAULTS) -> list[Text]:
    first, *rest = headline(report)
    top = [Paragraph(report.verdict.upper(), first), *(Paragraph(" " * len(report.verdict), text) for text in rest)]
    found = paragraph_lines(findings(report, most_faults), console)
    return [*paragraph_lines(top, console), *([Text(), *found] if found else [])]


def report_lines(report: Report, console: Console, every_node: bool = False) -> list[Text]:
    lines = answer_lines(report, console, None if every_node else _FAULTS)
    most = None if every_node else _TABLE_ROWS
    ranking = _ranking(report, console.width, most) if report.setup.options.get("rank") else []
    for part in _steps(report, console, every_node):
        lines += [Text(), *part] if part else []
    for table in ranking, _quantization(report, console.width, most):
        lines += [Text(), *table] if table else []
    if report.nodes and (every_node or any(node.total is not None for node in report.nodes)):
        room = None if every_node else max(min(_SCREEN_LINES - len(lines) - 1, _MOST_TREE_LINES), _LEAST_TREE_LINES)
        lines += [Text(), *tree_lines(report, console.width, room)]
    return lines


def _steps(report: Report, console: Console, in_full: bool) -> Iterable[list[Text]]:
    yield text_lines(report, console, console.width, None if in_full else _TEXTS)
    yield plot_lines(report, console.width, _PLOT_ROWS) if report.steps[1:] else []
    yield table_lines(report) if in_full else []


def short_report(report: Report) -> str:
    """The answer without the tree, as plain text."""
    console = Console(file=io.StringIO(), width=100)
    return "\n".join(line.plain for line in answer_lines(report, console))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> list[Text]:
    """The first column is a name, which is shortened to fit."""
    if not rows:
        return []
    widths = [max(len(row[column]) for row in (header, *rows)) + 2 for column in range(1, len(header))]
    names = [plain(row[0]).plain for row in (header, *rows)]
    room = max(min(width - sum(widths), max(map(len, names))), 10)
    lines = []
    for name, row in zip(names, (header, *rows), strict=True):
        line = Text(_shortened(name, room), "bold" if row is header else "")
        line.truncate(room, pad=True)
        lines.append(line.append("".join(cell.rjust(w) for cell, w in zip(row[1:], widths, strict=True))))
    return lines


def _shortened(name: str, room: int) -> str:
    """The end of a name says what it is, and its first numbered part in which layer."""
    if len(name) <= room:
        return name
    name = name.removesuffix("_output_0")
    layer = re.search(r"[^/]*\d/", name)
    head = layer[0] if layer and len(layer[0]) < room / 2 and len(name) - layer.start() >= room else ""
    return name if len(name) <= room else f"{head}…{name[len(head) + 1 - room :]}"


def _ranking(report: Report, width: int, most: int | None) -> list[Text]:
    faulty, rows = {fault.node for fault in report.faults}, []
    for effect in (report.ranking or ())[:most]:
        share = "fault" if effect.node in faulty else share_text([report.by_name[effect.node]])
        rows.append((effect.node, error_text(effect.effect), share, "a run" if effect.measured else "derivatives"))
    return _table(("Effect on the output (relative L2)", "effect", "share", "from"), rows, width)


def _quantization(report: Report, width: int, most: int | None) -> list[Text]:
    rows = [
        (
            fit.tensor,
            f"{number(fit.true_low)}…{number(fit.true_high)}",
            f"{number(fit.low)}…{number(fit.high)}",
            number(fit.step, 2),
            percent(fit.clipped),
            f"{fit.sqnr:.0f} dB",
            "clipping" if fit.clipping_loss > 0.5 else "step",
        )
        for fit in worst_grids(report)[:most]
    ]
    return _table(("Worst grids", "true range", "threshold", "step", "clipped", "SQNR", "loss"), rows, width)
