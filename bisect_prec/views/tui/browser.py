"""The main screen, with all that a report alone allows: the layout, the panes and the ways to move."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.geometry import Size
from textual.screen import Screen
from textual.widget import Widget

from ...report import Report
from ...report.grouping import Group
from ..headline import headline
from ..links import Links
from ..marks import VERDICT_STYLES, plain
from ..shares import about_shares
from .dialogs import Help, Picker
from .keys import BINDINGS, HINTS, PANES
from .lines import Lines, clickable
from .outline import Item, Outline
from .panes import Panes
from .plot import Plot
from .share_list import ShareList
from .tree import ModuleTree

_MESSAGE_LINES = 6
_NO_CROSSING = "No node is known to cross the tolerance."
_NO_FAULTS = "This report lists no faults."


class _Box(Widget):
    BLANK = True  # its children cover it, so there is nothing to render


class Browser(Screen[None], inherit_bindings=False):
    BLANK = True
    BINDINGS: ClassVar[list[BindingType]] = BINDINGS
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (120, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (36, "-tall")]  # noqa: RUF012

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.outline = Outline(report)
        self.wide: set[int] = set()
        self.pane_names = PANES if report.steps else PANES[:-1]
        self.pane = "Steps" if report.steps else PANES[0]
        self.message = Text()
        self._history: list[Item] = []
        self._matches: Sequence[int] = ()
        self._query = ""
        self._take(report)
        if self.links.start is not None:
            self.outline.reveal(self.links.start)
        self.plot, self.modules = Plot(self.outline), ModuleTree(self.outline, self.wide)
        self.verdict, self.tabs = Lines(self._verdict_lines, "verdict"), Lines(self._tab_lines, "tabs")
        self.detail, self.footer = Lines(self.pane_lines, "detail"), Lines(self._footer_lines, "footer")

    def _take(self, report: Report) -> None:
        self.report, self.links = report, Links(report)
        self.panes = Panes(report, self.links, self.app.console)
        self.shares = ShareList(report, self.outline.modules, self.outline.marks)

    def load(self, report: Report) -> None:
        """Show another analysis of the same model."""
        self.outline.load(report)
        self._take(report)
        self.verdict.redraw()
        self.plot.redraw()
        self.modules.forget_lines()
        self.follow()

    def compose(self) -> ComposeResult:
        yield self.verdict
        yield self.plot
        yield _Box(self.modules, _Box(self.tabs, self.detail, id="side"), id="body")
        yield self.footer

    @property
    def node(self) -> int | None:
        """The one under the cursor, unless that is on a module."""
        return None if isinstance(self.outline.item, Group) else self.outline.item

    def follow(self, message: str = "") -> None:
        """Bring all that depends on the cursor up to date."""
        self.modules.redraw()
        self.plot.refresh()
        self.tabs.redraw()
        self.detail.redraw()
        self.say(message)

    def say(self, message: str, style: str = "") -> None:
        self.message = plain(message, style)
        self.footer.redraw()

    def complain(self, message: str) -> None:
        self.say(message, "yellow")

    def job_text(self) -> Text:
        return Text()

    def pane_lines(self, room: Size) -> list[Text]:
        item = self.outline.item
        if self.pane == "Probes":
            return self.panes.probes(self.node, room.width)
        if self.pane == "Shares":
            return [*self.panes.note(about_shares(self.report), room.width), *self.shares.lines(item, room.width)]
        if self.pane == "Steps":
            return self.panes.steps(room.width, room.height)
        if self.pane == "Findings":
            return self.panes.findings(room.width)
        return self.panes.module(item, room.width) if isinstance(item, Group) else self.panes.node(item, room.width)

    def _verdict_lines(self, room: Size) -> list[Text]:
        verdict = self.report.verdict
        line = Text.assemble((verdict.upper(), VERDICT_STYLES[verdict]), "  ", plain(" ".join(headline(self.report))))
        line.truncate(room.width, overflow="ellipsis")
        return [clickable(line, f"pane({PANES.index('Findings')})")]

    def _tab_lines(self, room: Size) -> list[Text]:
        gap = " " if sum(len(name) + 4 for name in self.pane_names) <= room.width else ""
        tabs = (
            clickable(Text(f"{gap}{i + 1} {name} ", "bold reverse" if name == self.pane else ""), f"pane({i})")
            for i, name in enumerate(self.pane_names)
        )
        return [Text.assemble(*tabs)]

    def _footer_lines(self, room: Size) -> list[Text]:
        """A message and a job's progress or result take the place of the hints."""
        texts = filter(None, (self.message, clickable(self.job_text(), "cancel")))
        lines = [line for text in texts for line in text.wrap(self.app.console, room.width)][:_MESSAGE_LINES]
        if not lines:
            lines = [Text()]
            for key, word, action in HINTS:
                hint = clickable(Text.assemble(" ", (key, "bold cyan"), f" {word} "), action)
                if lines[0].cell_len + hint.cell_len <= room.width:
                    lines[0] += hint
        self.footer.styles.height = len(lines)
        return lines

    def on_module_tree_clicked(self) -> None:
        self.follow()

    def _change(self, change: Callable[[], None]) -> None:
        change()
        self.follow()

    def action_move(self, rows: int) -> None:
        self.outline.move(rows)
        self.follow()

    def action_page(self, direction: int) -> None:
        self.action_move(direction * max(self.modules.size.height - 2, 1))

    def action_end(self, direction: int) -> None:
        self.action_move(direction * len(self.outline.rows))

    def action_step_in(self) -> None:
        self._change(self.outline.step_in)

    def action_step_out(self) -> None:
        self._change(self.outline.step_out)

    def action_fold(self) -> None:
        self._change(self.outline.toggle)

    def action_sort(self) -> None:
        self._change(self.outline.next_order)

    def action_quiet(self) -> None:
        self._change(self.outline.toggle_quiet)

    def action_go(self, item: Item, message: str = "") -> None:
        if item != self.outline.item:
            self._history.append(self.outline.item)
        self.outline.reveal(item)
        self.follow(message)

    def action_back(self) -> None:
        if not self._history:
            return self.complain("There is no jump to go back from.")
        self.outline.reveal(self._history.pop())
        self.follow()

    def action_culprit(self) -> None:
        if self.report.culprit is None:
            return self.complain("There is no culprit.")
        self.action_go(self.links.index[self.report.culprit.node])

    def action_kind(self) -> None:
        kinds = self.links.kinds
        if not kinds:
            return self.complain(_NO_FAULTS)
        here = next((position for position, kind in enumerate(kinds) if self.node in kind), -1)
        self._go_to_fault(kinds[(here + 1) % len(kinds)][0])

    def action_fault(self, direction: int) -> None:
        stops = [index for kind in self.links.kinds for index in kind]
        if not stops:
            return self.complain(_NO_FAULTS)
        self._go_to_fault(stops[_step(stops.index(self.node) if self.node in stops else None, direction, len(stops))])

    def _go_to_fault(self, index: int) -> None:
        count, kind = next((count, kind) for count, kind in enumerate(self.links.kinds, 1) if index in kind)
        repeat = f", node {kind.index(index) + 1:,} of {len(kind):,}" if kind[1:] else ""
        self.action_go(index, f"Fault {count} of {len(self.links.kinds)}{repeat}")

    def action_repeats(self, kind: int) -> None:
        self.app.push_screen(Picker(f"Fault {kind + 1}", self.report, self.links.kinds[kind]), self._picked)

    def action_share(self, direction: int) -> None:
        self.action_pane(PANES.index("Shares"))
        if count := len(self.shares.entries):
            # The culprit may lie anywhere in the list, so the first step is to its top.
            here = self.shares.position_of(self.outline.item)
            self.action_entry(_step(here if here == self.shares.visited else None, direction, count))
            self._centre(self.shares.visited or 0, count)

    def action_entry(self, position: int) -> None:
        self.shares.visited = position
        self.action_go(self.shares.entries[position].item)

    def action_sort_shares(self, order: int | None = None) -> None:
        self.shares.sort(order)
        self.action_pane(PANES.index("Shares"))

    def action_switch_shares(self) -> None:
        self.shares.switch()
        self.action_pane(PANES.index("Shares"))

    def _centre(self, position: int, count: int) -> None:
        """Scroll to one of the `count` lines with which the pane ends."""
        self.detail.show_from(len(self.detail.lines) - count + position - self.detail.size.height // 2)

    def action_first_crossing(self) -> None:
        if self.report.first_crossing is None:
            return self.complain(_NO_CROSSING)
        self.action_go(self.links.index[self.report.first_crossing.node])

    def action_crossing(self, direction: int) -> None:
        self._cycle(self.links.crossings, direction, "Crossing", _NO_CROSSING)

    def action_match(self, direction: int) -> None:
        self._cycle(sorted(self._matches), direction, "Match", "Search with / first.")

    def _cycle(self, stops: Sequence[int], direction: int, noun: str, if_none: str) -> None:
        """To the next stop in graph order, wrapping round. A module counts as just before its first node."""
        if not stops:
            return self.complain(if_none)
        here = self.outline.members[0] - (0.5 if self.node is None else 0)
        ahead = [stop for stop in stops if (stop - here) * direction > 0] or stops
        stop = ahead[0 if direction > 0 else -1]
        self.action_go(stop, f"{noun} {stops.index(stop) + 1:,} of {len(stops):,}")

    def action_probe(self, direction: int) -> None:
        """In the order in which they ran."""
        stops = [self.links.index[probe.node] for probe in self.report.probes]
        self.action_pane(PANES.index("Probes"))
        if stops:
            position = _step(stops.index(self.node) if self.node in stops else None, direction, len(stops))
            self.action_go(stops[position])
            self._centre(position, len(stops))

    def action_upstream(self) -> None:
        if self.node is None:
            return self.complain("Put the cursor on a node, not a module.")
        if (worst := self.links.worst_input(self.node)) is None:
            is_measured = self.report.nodes[self.node].total is not None
            return self.complain("No input of this node has any error." if is_measured else "No error was measured.")
        self.action_go(worst)

    def action_producers(self) -> None:
        self._neighbours("Producers", self.links.producers, "It reads only the model's inputs and weights.")

    def action_consumers(self) -> None:
        self._neighbours("Consumers", self.links.consumers, "No other node reads it.")

    def _neighbours(self, title: str, edges: Sequence[Sequence[int]], if_none: str) -> None:
        """Those of a module are the nodes outside it."""
        members = self.outline.members
        found = sorted({other for index in members for other in edges[index]}.difference(members))
        if len(found) > 1:
            self.app.push_screen(Picker(title, self.report, found), self._picked)
        elif found:
            self.action_go(found[0])
        else:
            self.complain(if_none)

    def action_search(self) -> None:
        def search(query: str) -> list[int]:
            self._query = query
            return self.links.search(query)

        self.app.push_screen(Picker("Search", self.report, search(self._query), search, self._query), self._picked)

    def _picked(self, choice: tuple[int, Sequence[int]] | None) -> None:
        if choice:
            index, self._matches = choice
            self.action_go(index, f"n and N go through all {len(self._matches):,}." if len(self._matches) > 1 else "")

    def action_pane(self, position: int) -> None:
        if position >= len(self.pane_names):
            return self.complain("This model did not run in steps. --state and --decode do that.")
        self.pane = PANES[position]
        self.detail.show_from(0)
        self.follow()

    def action_next_pane(self, direction: int) -> None:
        self.action_pane((PANES.index(self.pane) + direction) % len(self.pane_names))

    def action_read(self, direction: int) -> None:
        self.detail.show_from(self.detail.top + direction * max(self.detail.size.height // 2, 1))

    def action_zoom(self) -> None:
        self.toggle_class("-zoomed")

    def action_help(self) -> None:
        self.app.push_screen(Help())


def _step(position: int | None, direction: int, count: int) -> int:
    """From outside a list, a step forwards leads to its start, and one backwards to its end."""
    if position is None:
        return 0 if direction > 0 else count - 1
    return (position + direction) % count
