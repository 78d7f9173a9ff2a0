"""Widgets that draw lines of rich text, which Textual never reads as markup."""

from collections.abc import Callable, Sequence

from rich.console import Console
from rich.style import Style
from rich.text import Text
from textual import events
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

HIGHLIGHT = Style(bgcolor="#2d4260")


def strip_of(line: Text, console: Console) -> Strip:
    # Text.render drops the style of a text without spans, and assembling turns that style into one.
    return Strip(Text.assemble(line).render(console))


def clickable(text: Text, action: str) -> Text:
    """`action` is one of the screen's, and must hold no text from the model."""
    text.apply_meta({"action": action})
    return text


class Lines(ScrollView, can_focus=False):
    """Shows what `draw` returns for its size, and draws again when that changes."""

    def __init__(self, draw: Callable[[Size], Sequence[Text]], id: str) -> None:
        super().__init__(id=id)
        self._draw = draw
        self.lines: Sequence[Text] = ()

    def redraw(self) -> None:
        room = self.scrollable_content_region.size
        lines = self._draw(room) if room.width else ()
        if lines != self.lines:
            self.lines = lines
            self.virtual_size = Size(room.width, len(lines))
            self.refresh()

    def on_resize(self) -> None:
        self.redraw()

    def render_line(self, y: int) -> Strip:
        y += self.scroll_offset.y
        strip = strip_of(self.lines[y] if y < len(self.lines) else Text(), self.app.console)
        return strip.crop_extend(0, self.size.width, None).apply_style(self.rich_style)

    async def on_click(self, event: events.Click) -> None:
        if action := event.style.meta.get("action"):
            await self.app.run_action(action, self.screen)
