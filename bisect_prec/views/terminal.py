"""The first screen: the answer, then the tree, in at most 45 lines for any model."""

import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from ..base.phrases import counted, listed, number, percent
from ..report import Report
from .findings import Paragraph, findings
from .headline import headline
from .marks import VERDICT_STYLES, error_text, grid_error, main_loss, plain, share_cell, worst_grids
from .shares import basis_of
from .step_lines import plot_lines, table_lines, text_lines
from .tree import tree_lines

_USUAL_LINES, _MOST_LINES = 40, 45
_LEAST_TREE_LINES, _USUAL_TREE_LINES, _MOST_TREE_LINES = 7, 12, 22
_LABEL = 10
_LABEL_STYLES = {
    "Culprit": "bold red",
    "Fault": "bold red",
    "Column": "bold red",
    "UNCHECKED": "bold yellow reverse",
    "Spread": "bold yellow",
    "Uncertain": "bold yellow",
    "Note": "dim",
}
_RANKED, _PLOT_ROWS = 5, 3


class _Layout(NamedTuple):
    """How many of each are shown. None is all."""

    faults: int | None = None
    texts: int | None = None
    grids: int | None = None
    notes: int | None = None
    has_plot: bool = True


_EVERYTHING = _Layout()
# The first that fits is taken. Notes say how far to trust the answer, so they go last.
_LAYOUTS = (
    _Layout(faults=3, texts=2, grids=5),
    _Layout(faults=3, texts=1, grids=3),
    _Layout(faults=3, texts=1, grids=0),
    _Layout(faults=2, texts=1, grids=0),
    _Layout(faults=1, texts=1, grids=0),
    _Layout(faults=1, texts=0, grids=0, has_plot=False),
    *(_Layout(faults=1, texts=0, grids=0, notes=notes, has_plot=False) for notes in (4, 2, 0)),
)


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


def _answer_lines(report: Report, console: Console, layout: _Layout) -> list[Text]:
    first, *rest = headline(report, in_full=layout is _EVERYTHING)
    top = [Paragraph(report.verdict.upper(), first), *(Paragraph(" " * len(report.verdict), text) for text in rest)]
    paragraphs = list(findings(replace(report, notes=report.notes[: layout.notes]), layout.faults))
    if left_out := list(_left_out(report, layout)):
        paragraphs.append(Paragraph("Note", f"--all also shows {listed(left_out)}."))
    found = paragraph_lines(paragraphs, console)
    return [*paragraph_lines(top, console), *([Text(), *found] if found else [])]


def _left_out(report: Report, layout: _Layout) -> Iterator[str]:
    if layout.notes is not None and (rest := report.notes[layout.notes :]):
        yield counted(len(rest), "other note")
    if layout.texts is not None and report.prompts[layout.texts :]:
        yield "the text of every prompt" if layout.texts else "the text"
    if not layout.has_plot and report.steps[1:]:
        yield "the error of each step"
    if layout.grids == 0 and _needs_grids(report):
        yield "the worst quantised tensors"


def report_lines(report: Report, console: Console, every_node: bool = False, taken: int = 0) -> list[Text]:
    """`taken` lines of the screen are for what the command prints before or after these."""
    if every_node:
        lines = _above_the_tree(report, console, _EVERYTHING)
        return [*lines, Text(), *tree_lines(report, console.width, None)] if report.nodes else lines
    has_tree = any(node.total is not None for node in report.nodes)
    for layout in _LAYOUTS:
        lines = _above_the_tree(report, console, layout)
        used = taken + height_of(lines, console)
        if used + (1 + _LEAST_TREE_LINES if has_tree else 0) <= _MOST_LINES:
            break
    if not has_tree:
        return lines
    wanted = max(min(_USUAL_LINES - used - 1, _MOST_TREE_LINES), _USUAL_TREE_LINES)
    room = max(min(wanted, _MOST_LINES - used - 1), _LEAST_TREE_LINES)
    return [*lines, Text(), *tree_lines(report, console.width, room)]


def height_of(lines: Iterable[Text], console: Console) -> int:
    """The terminal wraps a long command."""
    return sum(max(math.ceil(line.cell_len / console.width), 1) for line in lines)


def _above_the_tree(report: Report, console: Console, layout: _Layout) -> list[Text]:
    lines, width, in_full = _answer_lines(report, console, layout), console.width, layout is _EVERYTHING
    parts = (
        text_lines(report, console, width, layout.texts),
        plot_lines(report, width, _PLOT_ROWS) if layout.has_plot and report.steps[1:] else [],
        table_lines(report) if in_full else [],
        _ranking(report, width, None if in_full else _RANKED) if report.setup.options.get("rank") else [],
        _quantization(report, width, layout.grids) if in_full or _needs_grids(report) else [],
    )
    for part in filter(None, parts):
        lines += [Text(), *part]
    return lines


def short_report(report: Report) -> str:
    """The answer without the tree, as plain text."""
    console = Console(file=io.StringIO(), width=100)
    return "\n".join(line.plain for line in _answer_lines(report, console, _LAYOUTS[0]))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> list[Text]:
    """The first column is a name, which is shortened to fit."""
    if not rows:
        return []
    widths = [max(len(row[column]) for row in (header, *rows)) + 2 for column in range(1, len(header))]
    names = [plain(row[0]).plain for row in rows]
    room = max(min(width - sum(widths), max(map(len, (header[0], *names)))), 10)

    def figures(row: Sequence[str]) -> str:
        return "".join(cell.rjust(w) for cell, w in zip(row[1:], widths, strict=True))

    # The title may reach into the next column, whose heading is shorter than its figures.
    title, headings = Text(header[0], "bold"), f" {figures(header).lstrip()}"
    title.truncate(room + sum(widths) - len(headings), overflow="ellipsis", pad=True)
    lines = [title.append(headings)]
    for name, row in zip(names, rows, strict=True):
        line = Text(_shortened(name, room))
        line.truncate(room, pad=True)
        lines.append(line.append(figures(row)))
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
    rows = []
    for effect in (report.ranking or ())[:most]:
        share = share_cell([report.by_name[effect.node]], report)
        rows.append((effect.node, error_text(effect.effect), share, basis_of(effect)))
    return _table(("The outputs' error from one node alone", "effect", "share", "from"), rows, width)


def _needs_grids(report: Report) -> bool:
    """Beside a pass, they are shown only on request."""
    return bool(worst_grids(report) and (report.verdict == "fail" or report.setup.options.get("rank")))


def _quantization(report: Report, width: int, most: int | None) -> list[Text]:
    rows = [
        (
            fit.tensor,
            f"{number(fit.true_low)}…{number(fit.true_high)}",
            f"{number(fit.low)}…{number(fit.high)}",
            number(fit.step, 2),
            percent(fit.clipped),
            grid_error(fit),
            main_loss(fit),
        )
        for fit in worst_grids(report)[:most]
    ]
    return _table(("Worst quantised tensors", "values", "codes cover", "step", "clipped", "error", "from"), rows, width)
