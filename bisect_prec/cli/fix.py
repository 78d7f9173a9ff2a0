"""bisect-prec fix MODEL DATA --precision P -o OUT.onnx"""

import sys
from pathlib import Path

import click

from ..settings import Settings
from .help import command
from .options import (
    DEPLOYING,
    GENERATING,
    JUDGING,
    LOADING,
    STEPPING,
    path_option,
    switch,
    with_data,
    with_json,
    with_model,
    with_settings,
)


@command
@with_model
@with_data
@with_settings(
    *JUDGING, *DEPLOYING, *STEPPING, "truth", "reference", "budget", "batch_size", "scheduler", *GENERATING, *LOADING
)
@path_option("-o", "--output", metavar="OUT.onnx", help="The model to write, or a folder for a folder.", required=True)
@switch("--rewrite", help="Also change the graph, so that fewer nodes stay wide.")
@click.option("--narrow-io", multiple=True, metavar="GLOB", help="These inputs and outputs take the narrow type.")
@click.option("--scheme", metavar="NAME", help="For int8: static or dynamic. Default: as measured.")
@switch("--symmetric", help="For int8 and int4: grids without a zero point, as TensorRT needs.")
@click.option(
    "--max-size", type=float, metavar="MB", help="For int8 and int4: the most accurate file of at most this size."
)
@with_json
def fix(
    model: Path,
    data: list[str] | None,
    settings: Settings,
    output: Path,
    rewrite: bool,
    narrow_io: tuple[str, ...],
    scheme: str | None,
    symmetric: bool,
    max_size: float | None,
    json: Path | None,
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
        result = run_fix(model, data, settings, output, rewrite, narrow_io, scheme, symmetric, max_size, terminal, json)
        if json:
            write_atomically(json, result.to_json().encode())
        terminal.say(*fix_paragraphs(result))
    sys.exit(1 if not result.path else 2 if result.doubt else 0)
