"""The error along the graph on a log scale, with the tolerance, the findings and the cursor."""

import math
from collections.abc import Hashable

from rich.style import Style
from rich.text import Text
from textual import events

from ...phrases import number
from ...report import Report
from ..marks import BARS
from ..profile import NO_INTERMEDIATES, columns_of, decades, worst_per_column
from .lines import HIGHLIGHT, Painted
from .outline import Outline

_AXIS = 10
# Only what rises above the tolerance is red, so that the line still shows where bars cover it.
_WITHIN = "#4f7f6b"
_CURSOR_BAR = Style(color="#9cc7ff")


def plot_lines(report: Report, width: int, height: int) -> list[Text]:
    """The tolerance lies between two rows, so that a bar rises above it only if its node crosses."""
    nodes, rows, columns = report.nodes, height - 1, width - _AXIS
    if rows < 2 or columns < 1 or not nodes:
        return []
    if all(node.ratio is None for node in nodes):
        return [Text(NO_INTERMEDIATES, "dim"), *[Text()] * (rows - 1), _findings(report, columns)]
    down, up = decades(nodes)
    below = min(max(round(rows * down / (down + up)), 1), rows - 1)
    per_row = math.ceil(2 * max(down / below, up / (rows - below))) / 2

    def eighths(ratio: float | None) -> int:
        if not ratio or not ratio > 0:
            return 0
        level = 8 * (below + min(math.log10(ratio) / per_row, rows))
        return max(math.ceil(level), 8 * below + 1 if ratio > 1 else 1)

    levels = [eighths(nodes[index].ratio) for index in worst_per_column(nodes, columns)]
    lines = []
    for row in reversed(range(rows)):
        # A label gives the value at the foot of its row.
        label = "tolerance" if row == below else f"{number(10 ** ((row - below) * per_row), 1)}x"
        line = Text.assemble((f"{label if row in (0, below, rows - 1) else '':>{_AXIS - 1}} ", "dim"))
        empty = "_" if row == below else " "
        cells = ((empty + BARS)[min(max(level - 8 * row, 0), 8)] for level in levels)
        line.append("".join(cells), "red" if row >= below else _WITHIN)
        line.highlight_regex("_+", "white")
        lines.append(line)
    return [*lines, _findings(report, columns)]


def _findings(report: Report, columns: int) -> Text:
    """A marker under each finding, named on whichever side has room."""
    names = [node.name for node in report.nodes]
    cells = [(" ", "")] * columns
    found = ((report.first_crossing, "△", "first crossing", "yellow"), (report.culprit, "▲", "culprit", "bold red"))
    placed = []
    for finding, marker, label, style in found:
        if finding:
            span = columns_of(names.index(finding.node), len(names), columns)
            column = span[len(span) // 2]
            cells[column] = marker, style
            placed.append((column, label, style))
    for column, label, style in reversed(placed):
        for text in label, label.split()[-1]:
            starts = (column + 1, column - len(text) - 2)
            free = [s for s in starts if s >= 0 and cells[s : s + len(text) + 2] == [(" ", "")] * (len(text) + 2)]
            if free:
                cells[free[0] + 1 : free[0] + 1 + len(text)] = [(letter, style) for letter in text]
                break
    return Text.assemble(" " * _AXIS, *cells)


class Plot(Painted):
    def __init__(self, outline: Outline) -> None:
        super().__init__("plot")
        self._outline = outline
        self._lines: list[Text] = []

    def redraw(self) -> None:
        self._lines = plot_lines(self._outline.report, *self.room)
        self.forget_lines()

    def on_resize(self) -> None:
        self.redraw()

    def _chosen(self) -> tuple[int, int, bool]:
        """The columns of the cursor's nodes, and whether it is on just one."""
        members, count, columns = self._outline.members, len(self._outline.report.nodes), self.room.width - _AXIS
        first, last = (columns_of(members[end], count, columns) for end in (0, -1))
        return _AXIS + first.start, _AXIS + last.stop, len(members) == 1

    def line_count(self) -> int:
        return len(self._lines)

    def key_at(self, y: int) -> Hashable:
        return y, self._chosen()

    def text_at(self, y: int) -> Text:
        line, (start, stop, is_node) = self._lines[y].copy(), self._chosen()
        line.pad_right(max(stop - line.cell_len, 0))
        line.stylize(HIGHLIGHT + _CURSOR_BAR if is_node and y < len(self._lines) - 1 else HIGHLIGHT, start, stop)
        return line

    async def on_click(self, event: events.Click) -> None:
        if self._lines and _AXIS <= event.x < self.room.width:
            index = worst_per_column(self._outline.report.nodes, self.room.width - _AXIS)[event.x - _AXIS]
            await self.app.run_action(f"go({index})", self.screen)
