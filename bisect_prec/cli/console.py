"""The terminal: results on stdout, unless a file is being written there, and progress on stderr."""

import io
import os
import sys
import time
from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.text import Text

from ..base.files import taken_descriptors
from ..base.phrases import printable
from ..base.progress import News
from ..report import Report
from ..views.findings import Paragraph
from ..views.terminal import height_of, paragraph_lines, report_lines

_QUIET_SECONDS = 1.5
_LOG_SECONDS = 5.0
# The views need this much. A narrower terminal wraps their lines.
_LEAST_WIDTH = 40


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """The reader has seen enough. The files are still written, and the exit code is still the verdict."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Terminal:
    """Called as a Progress. Quick runs show none, and a log gets a line now and then. Findings stay on the screen."""

    def __init__(self) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        taken_descriptors.clear()
        self._quiet_until = self._next = time.monotonic() + (_QUIET_SECONDS if sys.stderr.isatty() else _LOG_SECONDS)
        self._news: list[str] = []
        self._width = 0
        self.lines_shown = 0

    @property
    def console(self) -> Console:
        console = _Console(highlight=False, stderr=1 in taken_descriptors)
        console.width = max(console.width, _LEAST_WIDTH)
        return console

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._clear()

    def __call__(self, stage: str, done: int, total: int | None) -> None:
        if isinstance(stage, News):
            self._news.append(printable(stage))
        if self._news and time.monotonic() >= self._quiet_until:
            self._clear()
            self._write("".join(f"{line}\n" for line in self._news))
            self._news.clear()
        if isinstance(stage, News) or time.monotonic() < self._next:
            return
        text = f"{stage}: {done:,} of {total:,}" if total else f"{stage}: {done:,} so far" if done else stage
        on_screen = sys.stderr.isatty()
        self._write(f"\r{text:{self._width}}" if on_screen else f"{text}\n")
        self._width = len(text) if on_screen else 0
        self._next = time.monotonic() + (0.1 if on_screen else _LOG_SECONDS)

    def show(self, lines: Sequence[Text]) -> None:
        self.lines_shown += height_of(lines, self.console)
        self._clear()
        self._news.clear()
        self.console.print(Text("\n").join(lines), soft_wrap=True)

    def show_bisected(self, title: str, report: Report) -> None:
        """In what is left of the screen."""
        self.show([Text(), Text(f"{title}, bisected:", "bold")])
        self.show(report_lines(report, self.console, taken=self.lines_shown))

    def say(self, *paragraphs: Paragraph) -> None:
        self.show(paragraph_lines(paragraphs, self.console))

    def _clear(self) -> None:
        if self._width:
            self._write(f"\r{'':{self._width}}\r")
            self._width = 0

    def _write(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)
