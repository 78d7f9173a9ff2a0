"""bisect-prec view REPORT.json"""

import gc
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..errors import InputError
from .help import Described, command
from .options import PATH, path_option, switch

if TYPE_CHECKING:
    from ..analysis.analysis import Analysis
    from ..report import Report


@command
@click.argument("file", cls=Described, type=PATH, metavar="REPORT.json", described="Saved with --json.")
@path_option("--html", metavar="FILE", help="Save it as one offline page instead.")
@switch("--text", help="Print it instead.")
@switch("--all", "every_node", help="Print it with every node.")
def view(file: Path, html: Path | None, text: bool, every_node: bool) -> None:
    """Open a saved report in the TUI. The model is needed only for what-ifs, heat maps and repros."""
    from ..base.files import check_writable
    from ..report import Report
    from ..views.terminal import report_lines
    from .console import Terminal

    report = Report.load(file)
    if html:
        sources = [Path(report.setup.folder or "", source.path) for source in report.setup.sources]
        check_writable([html], [file, *sources])
        save_html(report, html)
    if text or every_node:
        terminal = Terminal()
        terminal.show(report_lines(report, terminal.console, every_node))
    if not (html or text or every_node):
        require_terminal()
        explore(report, None, file)


def require_terminal() -> None:
    if not (sys.stdin and sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError(
            "The TUI needs a terminal. Use --html FILE, or save --json FILE and run `bisect-prec view` in one."
        )


def save_html(report: "Report", path: Path) -> None:
    from ..base.files import write_atomically
    from ..views.html import render_html

    write_atomically(path, render_html(report).encode())


def explore(report: "Report", analysis: "Analysis | None", path: Path | None) -> None:
    """What was saved is told again afterwards, since the TUI's screen is gone by then."""
    from ..base.phrases import printable
    from ..views.tui import Explorer

    explorer = Explorer(report, analysis, path)
    gc.freeze()  # or each full collection walks the report and the model, and the cursor stalls
    explorer.run()
    if explorer.return_code:  # Textual has printed the error, and 1 would be read as a verdict
        sys.exit(2)
    for text in explorer.main.written:
        print(printable(text))
