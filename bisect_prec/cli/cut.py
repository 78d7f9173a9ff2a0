"""bisect-prec cut MODEL DATA --from NODE --to NODE -o DIR"""

from pathlib import Path

import click

from ..settings import Settings
from .help import command
from .options import GENERATING, LOADING, path_option, with_data, with_model, with_settings


@command
@with_model
@with_data
@with_settings("precision", "rtol", "atol", "calibration", "batch_size", *GENERATING, *LOADING)
@path_option("-o", "--output", metavar="DIR", help="A new or empty folder.", required=True)
@click.option("--from", "first", metavar="NODE", help="Default: the first node.")
@click.option("--to", "last", metavar="NODE", help="Default: the last node.")
def cut(
    model: Path, data: list[str] | None, settings: Settings, output: Path, first: str | None, last: str | None
) -> None:
    """Save the nodes from one to another as a model, with its inputs and its float64 outputs."""
    from ..api import open_analysis
    from ..repair.repro.requests import save_span
    from ..views.findings import Paragraph
    from .console import Terminal

    with Terminal() as terminal:
        saved = save_span(open_analysis(model, data, settings, terminal), output, first, last)
        terminal.say(Paragraph("Cut", str(saved)))
