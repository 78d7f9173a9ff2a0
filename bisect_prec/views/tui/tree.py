"""The module tree. Only the rows in sight are drawn, so its speed does not depend on the model's size."""

from collections.abc import Set

from rich.text import Text
from textual import events
from textual.geometry import Region, Size, Spacing
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from ...grouping import Group, members_of, short_name
from ..marks import error_text, plain, ratio_style, strip, worst
from .lines import HIGHLIGHT, strip_of
from .outline import Outline, Row

_FIGURE = 8


class ModuleTree(ScrollView, can_focus=False):
    class Clicked(Message):
        """The outline's cursor or folds were changed with the mouse."""

    def __init__(self, outline: Outline, wide: Set[int]) -> None:
        super().__init__(id="tree")
        self._outline, self._wide = outline, wide
        self._rows: list[Row] = []
        self._strips: dict[int, Strip] = {}

    def redraw(self, everything: bool = False) -> None:
        outline = self._outline
        if everything or outline.rows is not self._rows:
            self._rows, self._strips = outline.rows, {}
            self.virtual_size = Size(0, len(outline.rows) + 1)
        # The header covers the first line, and a little context stays around the cursor.
        margin = min(self.size.height // 4, 4)
        region, spacing = Region(0, outline.cursor + 1, 1, 1), Spacing(margin + 1, 0, margin, 0)
        self.scroll_to_region(region, spacing=spacing, animate=False, immediate=True, force=True, x_axis=False)
        self.refresh()

    def on_resize(self) -> None:
        self.redraw(everything=True)

    def on_click(self, event: events.Click) -> None:
        outline, position = self._outline, event.y - 1 + self.scroll_offset.y
        if event.y and position < len(outline.rows):
            folds = position == outline.cursor or event.style.meta.get("fold")
            outline.cursor = position
            if folds:
                outline.toggle()
            self.post_message(self.Clicked())

    def render_line(self, y: int) -> Strip:
        position, width = y - 1 + self.scroll_offset.y, self.scrollable_content_region.width
        if y == 0:
            line = strip_of(self._header(width), self.app.console)
        elif position >= len(self._rows):
            line = Strip([])
        else:
            if position not in self._strips:
                self._strips[position] = strip_of(self._row(self._rows[position], width), self.app.console)
            line = self._strips[position]
        line = line.crop_extend(0, width, None)
        return (line.apply_style(HIGHLIGHT) if y and position == self._outline.cursor else line).apply_style(
            self.rich_style
        )

    def _header(self, width: int) -> Text:
        outline, (label_width, _) = self._outline, _widths(width)
        title = f" by {outline.order}{', quiet nodes hidden' if outline.hides_quiet else ''}"
        return Text(f"{title[:label_width]:{label_width}}{'total':>{_FIGURE}}{'local':>{_FIGURE}}", "dim")

    def _row(self, row: Row, width: int) -> Text:
        report, (label_width, bars) = self._outline.report, _widths(width)
        nodes = [report.nodes[index] for index in members_of(row.item)]
        line = self._label(row, label_width)
        line.truncate(label_width, overflow="ellipsis", pad=True)
        total, local = error_text(worst(n.total for n in nodes)), error_text(worst(n.local for n in nodes))
        line.append(f"{total:>{_FIGURE}}", ratio_style(worst(node.ratio for node in nodes)))
        line.append(f"{local:>{_FIGURE}}  ")
        return line + strip(nodes, bars, report)

    def _label(self, row: Row, width: int) -> Text:
        outline, members = self._outline, members_of(row.item)
        guide = row.guide if len(row.guide) <= width // 2 else "…" + row.guide[-(width // 2) :]
        head, tail = Text.assemble((guide, "dim")), Text()
        if isinstance(row.item, Group):
            head.append_text(Text.assemble("▾ " if outline.is_open(row.item) else "▸ ", meta={"fold": True}))
            name = plain(row.item.label, "bold")
            tail.append(f" ({len(members):,})", "dim")
        else:
            node = outline.report.nodes[row.item]
            name = plain(short_name(node))
            if node.op.lower() not in name.plain.lower():
                name.append_text(plain(f" {node.op}", "dim"))
            if mark := outline.marks.get(node.name):
                tail.append(f" ◀ {mark}", "bold red" if mark == "culprit" else "yellow")
        if wide := sum(index in self._wide for index in members):
            tail.append(" ● wide" if wide == len(members) else f" ○ {wide:,} wide", "cyan")
        name.truncate(max(width - head.cell_len - tail.cell_len, 4), overflow="ellipsis")
        return Text.assemble(head, name, tail)


def _widths(width: int) -> tuple[int, int]:
    """Of the labels, and of the bars."""
    bars = min(width // 7, 16)
    return max(width - 2 * _FIGURE - 2 - bars, 8), bars
