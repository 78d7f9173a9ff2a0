"""The pane that lists the shares of nodes, or of modules."""

from collections.abc import Mapping

from rich.text import Text

from ...report import Report
from ...report.grouping import Group
from ..marks import drift_style, error_text
from ..shares import ORDERS, Entry, first_order, in_order, module_entries, node_entries
from .lines import HIGHLIGHT, clickable, link
from .outline import Item

_FIGURE, _BASIS = 8, 11


class ShareList:
    def __init__(self, report: Report, root: Group, marks: Mapping[str, str]) -> None:
        self._report, self._root, self._marks = report, root, marks
        self.order, self.of_modules = first_order(report), False
        self._arrange()

    def sort(self, order: int | None) -> None:
        """By its place in ORDERS, or by the next."""
        orders = list(ORDERS)
        self.order = orders[(orders.index(self.order) + 1) % len(orders) if order is None else order]
        self._arrange()

    def switch(self) -> None:
        self.of_modules = not self.of_modules
        self._arrange()

    def _arrange(self) -> None:
        entries = module_entries(self._report, self._root) if self.of_modules else node_entries(self._report)
        self.entries = in_order(entries, self.order)
        self.visited: int | None = None
        """The position of the last entry that was gone to."""
        self._positions = {entry.name: position for position, entry in enumerate(self.entries)}
        self._drawn: dict[int, list[Text]] = {}

    def position_of(self, item: Item) -> int | None:
        if isinstance(item, Group) != self.of_modules:
            return None
        return self._positions.get(item.name if isinstance(item, Group) else self._report.nodes[item].name)

    def lines(self, cursor: Item, width: int) -> list[Text]:
        if not self.entries and not self.of_modules:
            return []
        if width not in self._drawn:
            self._drawn = {width: [self._line(position, entry, width) for position, entry in enumerate(self.entries)]}
        lines = list(self._drawn[width])
        if (here := self.position_of(cursor)) is not None:
            lines[here] = Text.assemble(lines[here], style=HIGHLIGHT)
        return [self._header(), *lines]

    def _header(self) -> Text:
        def head(order: str, title: str, width: int) -> Text:
            title, style = (f"↓{title}", "bold") if order == self.order else (title, "dim")
            text = Text(f"{title:>{width}}", style)
            return clickable(text, f"sort_shares({list(ORDERS).index(order)})")

        return Text.assemble(
            *(head(order, order, _FIGURE) for order in ("share", "error", "effect")),
            (f" {'from':{_BASIS}} ", "dim"),
            head("graph order", "module" if self.of_modules else "node", 0),
            clickable(Text(f"  (S sorts, v {'nodes' if self.of_modules else 'modules'})", "dim"), "switch_shares"),
        )

    def _line(self, position: int, entry: Entry, width: int) -> Text:
        line = Text.assemble(
            f"{entry.share_text:>{_FIGURE}}",
            (f"{error_text(entry.error):>{_FIGURE}}", drift_style(entry.error, self._report)),
            f"{entry.effect_text:>{_FIGURE}}",
            (f" {entry.basis:{_BASIS}} ", "dim"),
        )
        mark = None if self.of_modules else self._marks.get(entry.name)
        return line.append_text(link(entry.name, mark, f"entry({position})", width - len(line)))
