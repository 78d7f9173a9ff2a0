"""Widgets that draw lines of rich text, which Textual never reads as markup."""

from collections.abc import Callable, Hashable, Sequence

from rich.style import Style
from rich.text import Text
from textual import events
from textual.cache import LRUCache
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from ...base.phrases import printable

HIGHLIGHT = Style(bgcolor="#2d4260")
_KEPT_LINES = 400
_WHEEL_LINES = 2


def clickable(text: Text, action: str) -> Text:
    """`action` is one of the screen's, and must hold no text from the model."""
    text.apply_meta({"action": action})
    return text


def mark_style(mark: str) -> str:
    return "bold red" if mark == "culprit" else "red" if mark.startswith("fault") else "yellow"


def cut_in_the_middle(name: Text, width: int) -> Text:
    """Neighbours differ at one end or the other."""
    if len(name) <= width:
        return name
    head = (width - 1) // 3
    return Text.assemble(name[:head], "…", name[head + 1 - width :], style=name.style)


def link(name: str, mark: str | None, action: str, width: int) -> Text:
    """A name that is too long loses its beginning, which it shares with its neighbours."""
    tail = Text(f" ◀ {mark}", mark_style(mark)) if mark else Text()
    text, room = printable(name), max(width - len(tail), 8)
    return Text.assemble(
        clickable(Text(text if len(text) <= room else "…" + text[1 - room :], "underline"), action), tail
    )


class Painted(Widget):
    """Scrolls by itself and keeps its finished lines, so it can have no border or padding.

    A ScrollView lays the screen out again and restyles every line when it scrolls, which doubles a key's latency.
    """

    def __init__(self, id: str) -> None:
        super().__init__(id=id)
        self.top = 0
        """The first line in sight."""
        self._painted: LRUCache[Hashable, Strip] = LRUCache(_KEPT_LINES)

    def line_count(self) -> int:
        raise NotImplementedError

    def key_at(self, y: int) -> Hashable:
        """All that this line of the widget depends on, besides the width."""
        raise NotImplementedError

    def text_at(self, y: int) -> Text:
        raise NotImplementedError

    @property
    def room(self) -> Size:
        """The last column is the scroll bar's."""
        return Size(max(self.size.width - 1, 0), self.size.height)

    def show_from(self, line: int) -> None:
        self.top = max(min(line, self.line_count() - self.size.height), 0)
        self.refresh()

    def forget_lines(self) -> None:
        self._painted.clear()
        self.refresh()

    def on_mouse_scroll_down(self) -> None:
        self.show_from(self.top + _WHEEL_LINES)

    def on_mouse_scroll_up(self) -> None:
        self.show_from(self.top - _WHEEL_LINES)

    def render_lines(self, crop: Region) -> list[Strip]:
        (width, height), count, base = self.room, self.line_count(), self.rich_style
        thumb = range(self.top * height // count, -(-(self.top + height) * height // count)) if count > height else ()
        strips = []
        for y in crop.line_range:
            key = width, y in thumb, self.top + y < count and self.key_at(y)
            if (strip := self._painted.get(key)) is None:
                text = self.text_at(y).copy() if self.top + y < count else Text()
                text.truncate(width, overflow="crop", pad=True)
                strip = self._painted[key] = self._paint(Text.assemble(text, ("┃", "dim") if y in thumb else " "), base)
            strips.append(strip.crop(crop.x, crop.right))
        return strips

    def _paint(self, line: Text, base: Style) -> Strip:
        line.stylize_before(base)
        strip = Strip(line.render(self.app.console))
        for line_filter in self.get_line_filters():
            strip = strip.apply_filter(line_filter, self.app.screen.styles.background)
        return strip


class Lines(Painted):
    """Shows what `draw` returns for its size, and draws again when that changes."""

    def __init__(self, draw: Callable[[Size], Sequence[Text]], id: str) -> None:
        super().__init__(id)
        self._draw = draw
        self.lines: Sequence[Text] = ()
        self._keys: list[Hashable] = []

    def redraw(self) -> None:
        self.lines = self._draw(self.room) if self.room.width else ()
        keys: list[Hashable] = [(line.plain, line.style, *line.spans) for line in self.lines]
        if keys != self._keys:
            self._keys = keys
            self.show_from(self.top)

    def on_resize(self) -> None:
        self.redraw()
        self.show_from(self.top)

    def line_count(self) -> int:
        return len(self.lines)

    def key_at(self, y: int) -> Hashable:
        return self._keys[self.top + y]

    def text_at(self, y: int) -> Text:
        return self.lines[self.top + y]

    async def on_click(self, event: events.Click) -> None:
        if action := event.style.meta.get("action"):
            await self.app.run_action(action, self.screen)
