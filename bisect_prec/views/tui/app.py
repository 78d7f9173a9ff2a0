"""The Textual application."""

from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from rich.terminal_theme import TerminalTheme
from textual.app import App
from textual.binding import Binding, BindingType

from ...report import Report
from .workbench import Workbench

if TYPE_CHECKING:
    from ...analysis.analysis import Analysis

# Black, red, green, yellow, blue, magenta, cyan and white: Textual's own are too loud for large areas.
COLOURS = TerminalTheme(
    (18, 18, 18),
    (224, 224, 224),
    [
        (18, 18, 18),
        (232, 102, 108),
        (118, 190, 128),
        (226, 186, 98),
        (110, 160, 235),
        (196, 130, 220),
        (104, 190, 208),
        (224, 224, 224),
    ],
)


class Explorer(App[None]):
    """Without an analysis, the model is looked for when an action first needs it."""

    TITLE = "bisect-prec"
    CSS_PATH = "explorer.tcss"
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", priority=True)]

    main: Workbench

    def __init__(self, report: Report, analysis: "Analysis | None" = None, report_path: Path | None = None) -> None:
        super().__init__()
        self.ansi_theme_dark = COLOURS
        self._opened = report, analysis, report_path

    def get_default_screen(self) -> Workbench:
        self.main = Workbench(*self._opened)
        return self.main
