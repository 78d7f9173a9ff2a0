"""The error along the graph on a log scale, with the limit, the findings and the cursor."""

import math
from collections.abc import Hashable

from rich.style import Style
from rich.text import Text
from textual import events

from ...report import Report
from ..marks import BARS, culprit_word, drift_of, error_text, limit_of, news_of_a_crossing
from ..profile import NO_INTERMEDIATES, Column, columns_for, columns_of, decades
from .lines import HIGHLIGHT, Painted
from .outline import Outline

_AXIS = 10
# Only what rises above the limit is red, so that the line still shows where bars cover it.
_WITHIN = "#4f7f6b"
_CURSOR_BAR = Style(color="#9cc7ff")


def plot_lines(report: Report, width: int, height: int) -> list[Text]:
    """The limit lies between two rows, so that a bar rises above it only if its node does."""
    nodes, rows, count = report.nodes, height - 1, width - _AXIS
    if rows < 3 or count < 1 or not nodes:
        return []
    if all(drift_of(node) is None for node in nodes):
        return [Text(NO_INTERMEDIATES, "dim"), *[Text()] * (rows - 1), _findings(report, count)]
    columns, lines = columns_for(nodes, count), []
    if any(column.is_infinite for column in columns):
        lane = "".join("∞" if column.is_infinite else " " for column in columns)
        lines.append(Text.assemble((f"{'inf, NaN':>{_AXIS - 1}} ", "dim"), (lane, "magenta")))
        rows -= 1
    (down, up), limit = decades(report), limit_of(report)
    below = min(max(round(rows * down / (down + up)), 1), rows - 1)
    per_row = math.ceil(2 * max(down / below, up / (rows - below))) / 2

    def eighths(error: float | None) -> int:
        if not error:
            return 0
        level = 8 * (below + min(math.log10(error / limit) / per_row, rows))
        return max(math.ceil(level), 8 * below + 1 if error > limit else 1)

    levels = [eighths(column.error) for column in columns]
    for row in reversed(range(rows)):
        # A label gives the value at the foot of its row.
        label = "limit" if row == below else error_text(float(f"{limit * 10 ** ((row - below) * per_row):.1g}"))
        line = Text.assemble((f"{label if row in (0, below, rows - 1) else '':>{_AXIS - 1}} ", "dim"))
        empty = "_" if row == below else " "
        cells = (
            _without_a_bar(column, row) or (empty + BARS)[min(max(level - 8 * row, 0), 8)]
            for column, level in zip(columns, levels, strict=True)
        )
        line.append("".join(cells), "red" if row >= below else _WITHIN)
        line.highlight_regex("░+", "magenta")
        line.highlight_regex("[_?]+", "white")
        lines.append(line)
    return [*lines, _findings(report, count)]


def _without_a_bar(column: Column, row: int) -> str:
    """A gap would read as no error."""
    if column.is_infinite and not column.error:
        return "░"
    return "?" if column.error is None and not row else ""


def _findings(report: Report, columns: int) -> Text:
    """A marker under each finding. The main ones are named on whichever side has room."""
    places = {node.name: index for index, node in enumerate(report.nodes)}
    cells = [(" ", "")] * columns

    def place(name: str, marker: str, style: str) -> int:
        span = columns_of(places[name], len(places), columns)
        cells[span[len(span) // 2]] = marker, style
        return span[len(span) // 2]

    for fault in report.faults:
        place(fault.node, "^", "red")
    found = (
        (news_of_a_crossing(report), "△", "first crossing", "yellow"),
        (report.culprit, "▲", culprit_word(report), "bold red"),
    )
    placed = [(place(finding.node, marker, style), label, style) for finding, marker, label, style in found if finding]
    for column, label, style in reversed(placed):
        for text in label, label.split()[-1]:
            starts = (column + 1, column - len(text) - 2)
            free = [s for s in starts if s >= 0 and cells[s : s + len(text) + 2] == [(" ", "")] * (len(text) + 2)]
            if free:
                cells[free[0] + 1 : free[0] + 1 + len(text)] = [(letter, style) for letter in text]
                break
    return Text.assemble((f"{'faults' if report.faults else '':>{_AXIS - 1}} ", "dim"), *cells)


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

    def _node_at(self, column: int, y: int) -> int:
        """The column's worst node or, on the line of markers, its fault."""
        report, columns = self._outline.report, self.room.width - _AXIS
        if y == len(self._lines) - 1:
            places = {node.name: index for index, node in enumerate(report.nodes)}
            for name in self._outline.marks:
                if name in places and column in columns_of(places[name], len(places), columns):
                    return places[name]
        return columns_for(report.nodes, columns)[column].node

    async def on_click(self, event: events.Click) -> None:
        if self._lines and _AXIS <= event.x < self.room.width:
            index = self._node_at(event.x - _AXIS, event.y)
            await self.app.run_action(f"go({index})", self.screen)
