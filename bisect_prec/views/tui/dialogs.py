"""The small screens that open over the main one."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import ClassVar

from rich.table import Table
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from ...base.phrases import counted, printable
from ...report import Report
from ..marks import drift_of, drift_style, error_text, plain
from ..terms import TERMS
from .keys import SECTIONS, Keys

_MOST_OPTIONS = 100


class Prompt(ModalScreen[str | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss")]

    def __init__(self, question: str, answer: str) -> None:
        super().__init__()
        self._question, self._answer = question, answer

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(plain(self._question))
            yield Input(printable(self._answer), compact=True)
            yield Static(Text("Enter accepts, and Esc cancels.", "dim"))

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value.strip())


class Picker(ModalScreen[tuple[int, Sequence[int]] | None]):
    """Gives the chosen node, and all that were on offer. With `search`, typing chooses those."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q", "dismiss"),
        Binding("down,j", "step(1)"),
        Binding("up,k", "step(-1)"),
    ]

    def __init__(
        self,
        title: str,
        report: Report,
        nodes: Sequence[int],
        search: Callable[[str], list[int]] | None = None,
        query: str = "",
    ) -> None:
        super().__init__()
        self._heading, self._report, self._offered, self._search = title, report, nodes, search
        self._query = query

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static()
            if self._search:
                yield Input(
                    self._query, placeholder="name, operator, module, source line, tensor or weight", compact=True
                )
            yield OptionList(compact=True)

    def on_mount(self) -> None:
        self._offer(self._offered)

    def _offer(self, indices: Sequence[int]) -> None:
        self._offered = indices
        count = counted(len(indices), "node")
        if len(indices) > _MOST_OPTIONS:
            count += f", the first {_MOST_OPTIONS} shown"
        self.query_one(Static).update(Text.assemble(plain(self._heading, "bold"), (f"  {count}", "dim")))
        options = self.query_one(OptionList).clear_options().add_options(map(self._line, indices[:_MOST_OPTIONS]))
        options.highlighted = 0 if indices else None

    def _line(self, index: int) -> Text:
        node = self._report.nodes[index]
        module = "/".join(node.module)
        return Text.assemble(
            (f"{error_text(drift_of(node)):>7}  ", drift_style(drift_of(node), self._report)),
            plain(node.name),
            plain(f"  {node.op}  {'' if module in node.name else module}", "dim"),
        )

    def action_step(self, rows: int) -> None:
        options = self.query_one(OptionList)
        if options.highlighted is not None:
            options.highlighted = (options.highlighted + rows) % options.option_count

    def on_input_changed(self, event: Input.Changed) -> None:
        assert self._search
        self._offer(self._search(event.value))

    def on_input_submitted(self) -> None:
        self.query_one(OptionList).action_select()

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss((self._offered[event.option_index], self._offered))


class Help(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,q,question_mark,enter", "dismiss")]

    def compose(self) -> ComposeResult:
        sections = [_section(title, keys) for title, keys in SECTIONS.items()]
        left, right = [*sections[0], Text(), *sections[1]], [*sections[2], Text(), *sections[3]]
        lines = []
        for first, second in zip_longest(left, right, fillvalue=Text()):
            first = first.copy()
            first.truncate(36, pad=True)
            lines.append(first + second)
        hint = Text("Click a row, a bar or a name to go there. ↓ shows the terms. Esc closes.", "dim")
        terms = Table.grid(padding=(0, 2))
        for term, meaning in TERMS.items():
            terms.add_row(Text(term, "cyan"), Text(meaning))
        with VerticalScroll(classes="dialog"):
            yield Static(Text("\n").join([*lines, hint, Text()]))
            yield Static(terms)

    def on_click(self) -> None:
        self.dismiss()


def _section(title: str, section: Sequence[Keys]) -> list[Text]:
    width = max(len(keys.shown) for keys in section) + 2
    lines = [Text.assemble((f"{keys.shown:{width}}", "cyan"), keys.help) for keys in section]
    return [Text.assemble((title, "bold")), *lines]
