"""bisect-prec fix MODEL DATA --precision P -o OUT.onnx"""

from pathlib import Path
from typing import Annotated

import typer

from ..settings import Settings
from .options import GENERATING, JUDGING, LOADING, Data, Json, Model, with_settings


@with_settings(*JUDGING, "reference", "budget", "batch_size", "scheduler", *GENERATING, *LOADING)
def fix(
    model: Model,
    data: Data = None,
    *,
    settings: Settings,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="OUT.onnx", help="The model to write.")],
    rewrite: Annotated[
        bool, typer.Option("--rewrite", help="Also change the graph, so that fewer nodes stay wide.")
    ] = False,
    narrow_io: Annotated[
        list[str] | None,
        typer.Option("--narrow-io", metavar="GLOB", help="These inputs and outputs take the narrow type."),
    ] = None,
    json: Json = None,
) -> None:
    """Convert a model to --precision, with few nodes kept wide, and verify the file on unseen data.

    Ctrl-C keeps the best set found so far. Exit codes: 0 written, 1 nothing can pass, 2 inconclusive or bad input.
    """
    from ..files import check_writable, write_atomically
    from ..session import Session
    from ..views.fix import fix_paragraphs
    from .console import Terminal

    with Terminal() as terminal:
        session = Session(model, data, settings, terminal)
        check_writable([output, json], session.input_files)
        result = session.fix(output, rewrite, narrow_io or ())
        if json:
            write_atomically(json, result.to_json().encode())
        terminal.say(*fix_paragraphs(result))
    raise typer.Exit(1 if not result.path else 2 if result.doubt else 0)
