"""bisect-prec MODEL [DATA]"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .. import __version__
from ..base.phrases import counted
from ..settings import Settings
from . import importing
from .help import command
from .options import ALL, path_option, switch, with_data, with_json, with_model, with_settings

if TYPE_CHECKING:
    from ..analysis.analysis import Analysis

_LINES_PER_FILE = 4


@command
@with_model
@with_data
@with_settings(*ALL)
@switch("--all", "every_node", help="Show every fault, and every node in the tree.")
@switch("--tui", help="Explore the result interactively.")
@with_json
@path_option("--html", metavar="FILE", help="Save the report as one offline page.")
@path_option("--repro", metavar="DIR", help="Save a minimal subgraph that shows the fault.")
@path_option("--save-reference", "reference_file", metavar="FILE.npz", help="Save the float64 outputs.")
@path_option("--save-symptoms", "symptoms", metavar="FILE", help="Save the failing rows, as .npz or a table.")
@path_option("--save-tensors", "tensors", metavar="FILE.npz", help="Save intermediates of both runs.")
@click.option("--only", multiple=True, metavar="PATTERN", help="Save only the nodes or tensors that match.")
@click.version_option(__version__, message="bisect-prec %(version)s", help="Show the version.")
def find(
    model: Path,
    data: list[str] | None,
    settings: Settings,
    every_node: bool,
    tui: bool,
    json: Path | None,
    html: Path | None,
    repro: Path | None,
    reference_file: Path | None,
    symptoms: Path | None,
    tensors: Path | None,
    only: tuple[str, ...],
) -> None:
    """Find the node of an ONNX model that makes its outputs wrong, and say why.

    Exit codes: 0 pass, 1 fail, 2 inconclusive or bad input.

    \b
    Other commands, each with its own --help:
      bisect-prec fix        write a mixed-precision model that passes
      bisect-prec cut        save a span of nodes with its inputs and outputs
      bisect-prec view       open a saved report
      bisect-prec hunt       search random inputs for one that fails
      bisect-prec gradcheck  check a gradient output by central differences
      bisect-prec measure    describe a provider's kernels, for --target
    """
    with importing():
        from ..analysis.refusals import refuse_the_meaningless
        from ..api import open_analysis
        from ..base.files import check_new_folder, check_writable
        from ..repair.saving.arrays import matching_tensors
        from ..repair.saving.results import save_reference, save_tensors
        from ..views.findings import Paragraph
        from ..views.terminal import report_lines
        from .console import Terminal
        from .view import explore, require_terminal, save_html

    refuse_the_meaningless(settings, only=only, save_tensors=tensors, save_symptoms=symptoms)
    if tui:
        require_terminal()
    with Terminal() as terminal:
        analysis = open_analysis(
            model, data, settings, terminal, in_detail=any((every_node, tui, json, html, repro, symptoms))
        )
        check_writable([json, html, reference_file, symptoms, tensors], analysis.input_files)
        if repro:
            check_new_folder(repro, [json, html, reference_file, symptoms, tensors])
        if only:
            matching_tensors(analysis.study.backend.model, only)
        report = analysis.report
        if json:
            report.save(json)
        if html:
            save_html(report, html)
        if reference_file:
            save_reference(analysis, reference_file)
        # The answer does not wait for the files below, so it leaves room for what is said of them.
        taken = _LINES_PER_FILE * len(list(filter(None, (tensors, symptoms, repro))))
        terminal.show(report_lines(report, terminal.console, every_node, taken))
        if tensors:
            terminal.say(Paragraph("Tensors", f"Wrote {save_tensors(analysis, tensors, only):,} arrays to {tensors}."))
        if symptoms:
            terminal.say(Paragraph("Symptoms", _save_symptoms(analysis, symptoms)))
        if repro:
            from ..repair.repro.requests import save_repro

            saved = str(save_repro(analysis, repro)) if report.culprit else "There is no culprit, so none was written."
            terminal.say(Paragraph("Repro", saved))
    if tui:
        explore(report, analysis, json)
    sys.exit(report.exit_code)


def _save_symptoms(analysis: "Analysis", path: Path) -> str:
    from ..repair.saving.results import save_symptoms

    report = analysis.report
    if report.verdict != "fail" or report.failing_rows == ():
        return "No row fails, so nothing was written."
    rows = save_symptoms(analysis, path)
    what = counted(len(report.failing_rows), "failing row") if report.failing_rows else "the failing batch"
    if rows and (others := rows - len(report.failing_rows or ())):
        what += f", and {counted(others, 'other')} without which they would pass,"
    return f"Wrote {what} to {path}. Pass it as DATA{', and as --truth' if report.truth else ''}."
