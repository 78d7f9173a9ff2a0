"""bisect-prec fix MODEL DATA --precision P -o OUT.onnx"""

from pathlib import Path
from typing import Annotated

import typer

from ..settings import Settings
from .options import DEPLOYING, GENERATING, JUDGING, LOADING, STEPPING, Data, Json, Model, with_settings


@with_settings(
    *JUDGING, *DEPLOYING, *STEPPING, "truth", "reference", "budget", "batch_size", "scheduler", *GENERATING, *LOADING
)
def fix(
    model: Model,
    data: Data = None,
    *,
    settings: Settings,
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="OUT.onnx", help="The model to write, or a folder for a folder.")
    ],
    rewrite: Annotated[
        bool, typer.Option("--rewrite", help="Also change the graph, so that fewer nodes stay wide.")
    ] = False,
    narrow_io: Annotated[
        list[str] | None,
        typer.Option("--narrow-io", metavar="GLOB", help="These inputs and outputs take the narrow type."),
    ] = None,
    scheme: Annotated[
        str | None, typer.Option("--scheme", metavar="NAME", help="For int8: static or dynamic. Default: as measured.")
    ] = None,
    symmetric: Annotated[
        bool, typer.Option("--symmetric", help="For int8 and int4: grids without a zero point, as TensorRT needs.")
    ] = False,
    max_size: Annotated[
        float | None,
        typer.Option(
            "--max-size", metavar="MB", help="For int8 and int4: the most accurate file of at most this size."
        ),
    ] = None,
    json: Json = None,
) -> None:
    """Convert a model to --precision, with few nodes kept wide, and verify the file on unseen data.

    int8 and int4 give the smallest file that passes. With --reference, a quantised MODEL is repaired in its own scheme.
    With --truth, an exported pipeline gets its preprocessing in float64, to meet the library's own outputs.

    Ctrl-C keeps the best set found so far. Exit codes: 0 written, 1 nothing can pass, 2 inconclusive or bad input.
    """
    from ..api import run_fix
    from ..base.files import write_atomically
    from ..views.fix import fix_paragraphs
    from .console import Terminal

    with Terminal() as terminal:
        result = run_fix(
            model, data, settings, output, rewrite, narrow_io or (), scheme, symmetric, max_size, terminal, json
        )
        if json:
            write_atomically(json, result.to_json().encode())
        terminal.say(*fix_paragraphs(result))
    raise typer.Exit(1 if not result.path else 2 if result.doubt else 0)
