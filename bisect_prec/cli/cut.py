"""bisect-prec cut MODEL DATA --from NODE --to NODE -o DIR"""

from pathlib import Path
from typing import Annotated

import typer

from ..settings import Settings
from .options import GENERATING, LOADING, Data, Model, with_settings


@with_settings("precision", "rtol", "atol", "calibration", "batch_size", *GENERATING, *LOADING)
def cut(
    model: Model,
    data: Data = None,
    *,
    settings: Settings,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="A new or empty folder.")],
    first: Annotated[str | None, typer.Option("--from", metavar="NODE", help="Default: the first node.")] = None,
    last: Annotated[str | None, typer.Option("--to", metavar="NODE", help="Default: the last node.")] = None,
) -> None:
    """Save the nodes from one to another as a model, with its inputs and its float64 outputs."""
    from ..api import open_analysis
    from ..repair.repro.requests import save_span
    from ..views.findings import Paragraph
    from .console import Terminal

    with Terminal() as terminal:
        saved = save_span(open_analysis(model, data, settings, terminal), output, first, last)
        terminal.say(Paragraph("Cut", str(saved)))
