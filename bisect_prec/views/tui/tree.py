"""The module tree. Only the rows in sight are drawn, so its speed does not depend on the model's size."""

from collections.abc import Hashable, Set

from rich.text import Text
from textual import events
from textual.message import Message

from ...report.grouping import Group, members_of, short_name
from ..marks import drift_style, error_cell, error_text, handed_on, plain, share_bar, share_cell, strip, worst
from .lines import HIGHLIGHT, Painted, cut_in_the_middle, mark_style
from .outline import Outline, Row

_FIGURE, _SHARE, _BAR = 8, 6, 4


class ModuleTree(Painted):
    class Clicked(Message):
        """The outline's cursor or folds were changed with the mouse."""

    def __init__(self, outline: Outline, wide: Set[int]) -> None:
        super().__init__("tree")
        self._outline, self._wide = outline, wide

    def redraw(self, centred: bool = False) -> None:
        """A step scrolls just enough to keep some context around the cursor, and a jump centres it."""
        cursor, rows = self._outline.cursor, self.size.height - 1
        margin = min(rows // 3, 4)
        if centred or not -1 <= cursor - self.top <= rows:
            self.show_from(cursor - rows // 2)
        else:
            self.show_from(min(max(self.top, cursor + margin + 1 - rows), cursor - margin))

    def on_resize(self) -> None:
        self.redraw(centred=True)

    def on_click(self, event: events.Click) -> None:
        outline, position = self._outline, self._position(event.y)
        if event.y and position < len(outline.rows):
            folds = position == outline.cursor or event.style.meta.get("fold")
            outline.cursor = position
            if folds:
                outline.toggle()
            self.post_message(self.Clicked())

    def _position(self, y: int) -> int:
        return y - 1 + self.top

    def line_count(self) -> int:
        return len(self._outline.rows) + 1

    def key_at(self, y: int) -> Hashable:
        outline, position = self._outline, self._position(y)
        if y == 0:
            return outline.order, outline.hides_quiet
        row = outline.rows[position]
        return (
            row,
            self._shows_local,
            isinstance(row.item, Group) and outline.is_open(row.item),
            position == outline.cursor,
        )

    def text_at(self, y: int) -> Text:
        outline, position, width = self._outline, self._position(y), self.room.width
        if y == 0:
            return self._header(width)
        line = self._row(outline.rows[position], width)
        if position == outline.cursor:
            line.truncate(width, pad=True)
            line.stylize(HIGHLIGHT)
        return line

    def _columns(self, width: int) -> tuple[str, int, int]:
        """The heads of the figures, the width of the labels, and that of the strip."""
        heads = f"{'share':>{_SHARE}} {'':{_BAR}}" if self._outline.has_shares else ""
        heads += f"{'error':>{_FIGURE}}"
        if self._shows_local:
            heads += f"{'local':>{_FIGURE}}"
        bars = min(width // 7, 16)
        return heads, max(width - len(heads) - 2 - bars, 8), bars

    @property
    def _shows_local(self) -> bool:
        return not self._outline.has_shares or self._outline.order == "local error"

    def _header(self, width: int) -> Text:
        outline, (heads, label_width, _) = self._outline, self._columns(width)
        title = f" by {outline.order}{', quiet nodes hidden' if outline.hides_quiet else ''}"
        return Text(f"{title[:label_width]:{label_width}}{heads}", "dim")

    def _row(self, row: Row, width: int) -> Text:
        report, (_, label_width, bars) = self._outline.report, self._columns(width)
        nodes = [report.nodes[index] for index in members_of(row.item)]
        line, error = self._label(row, label_width), handed_on(nodes)
        line.truncate(label_width, overflow="ellipsis", pad=True)
        if self._outline.has_shares:
            line.append(f"{share_cell(nodes, report):>{_SHARE}} ").append(
                f"{share_bar(nodes, _BAR, report):{_BAR}}", "cyan"
            )
        line.append(f"{error_cell(nodes):>{_FIGURE}}", drift_style(error, report))
        if self._shows_local:
            line.append(f"{error_text(worst(node.local for node in nodes)):>{_FIGURE}}")
        return line.append("  ") + strip(nodes, bars, report)

    def _label(self, row: Row, width: int) -> Text:
        outline, members = self._outline, members_of(row.item)
        guide = row.guide if len(row.guide) <= width // 2 else "…" + row.guide[-(width // 2) :]
        head, op, tail = Text.assemble((guide, "dim")), Text(), Text()
        if isinstance(row.item, Group):
            head.append_text(Text.assemble("▾ " if outline.is_open(row.item) else "▸ ", meta={"fold": True}))
            name = plain(row.item.label, "bold")
            nodes = [] if outline.is_open(row.item) else [outline.report.nodes[index] for index in members]
            hidden = outline.details.hidden_mark(nodes)
            tail.append(*((f" ◁ {hidden}", "red") if hidden else (f" ({len(members):,})", "dim")))
        else:
            node = outline.report.nodes[row.item]
            name = plain(short_name(node))
            if node.op.lower() not in name.plain.lower():
                op = plain(f" {node.op}", "dim")
            if mark := outline.marks.get(node.name):
                tail.append(f" ◀ {mark}", mark_style(mark))
        if wide := sum(index in self._wide for index in members):
            tail.append(" ● wide" if wide == len(members) else f" ○ {wide:,} wide", "cyan")
        room = max(width - head.cell_len - tail.cell_len, 4)
        return Text.assemble(head, cut_in_the_middle(name, room), op if len(name) + len(op) <= room else "", tail)
