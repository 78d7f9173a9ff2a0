"""bisect-prec gradcheck MODEL DATA"""

import sys
from dataclasses import replace
from json import dumps
from pathlib import Path

import click

from ..base.jsonform import to_json
from ..settings import Settings
from .help import command
from .options import (
    DEPLOYING,
    GENERATING,
    JUDGING,
    LOADING,
    Decorator,
    switch,
    with_data,
    with_json,
    with_model,
    with_settings,
)


def _repeated(flag: str, metavar: str, help: str) -> Decorator:
    return click.option(flag, multiple=True, metavar=metavar, help=f"{help} Can be repeated.")


@command
@with_model
@with_data
@with_settings(*JUDGING, "exhaustive", "batch_size", *DEPLOYING, *GENERATING, *LOADING)
@_repeated("--gradient", "OUTPUT[=INPUT]", "A gradient, and the input or weight it is for.")
@_repeated("--forward", "OUTPUT", "An output that is differentiated.")
@_repeated("--cotangent", "OUTPUT=INPUT", "The input that weights a forward output.")
@switch("--sum", "is_sum", help="The gradient is of the plain sum of the outputs.")
@click.option("--step", type=float, metavar="H", help="The first step, relative to the input.")
@click.option("--formula-rtol", type=float, metavar="R", help="For the formula. Default: by the model's type.")
@click.option("--directions", type=int, metavar="N", help="Use this many random directions, even for a small input.")
@with_json
def gradcheck(
    model: Path,
    data: list[str] | None,
    settings: Settings,
    gradient: tuple[str, ...],
    forward: tuple[str, ...],
    cotangent: tuple[str, ...],
    is_sum: bool,
    step: float | None,
    formula_rtol: float | None,
    directions: int | None,
    json: Path | None,
) -> None:
    """Check a graph's gradient output against central differences of its forward output.

    A wrong formula shows in float64. Rounding shows only in the model's own precision, is judged by --rtol and
    --atol, and is bisected. Exit codes: 0 pass, 1 wrong formula or rounding, 2 inconclusive or bad input.
    """

    from ..analysis.case import Case
    from ..api import open_analysis
    from ..base.files import check_writable, write_atomically
    from ..extras.gradcheck.check import Options, check_gradient
    from ..extras.gradcheck.roles import RoleFlags, find_roles
    from ..graph.model import Graph
    from ..report import FORMAT, Verdict
    from ..views.findings import Paragraph
    from ..views.gradcheck import gradcheck_paragraphs
    from .console import Terminal

    options = Options(step, formula_rtol, directions, settings.seed)
    with Terminal() as terminal:
        analysis = open_analysis(model, data, settings, terminal)
        check_writable([json], analysis.input_files)
        batches = analysis.survey.batches()
        case = Case(analysis.study, next(batches), terminal)
        flags = RoleFlags(forward, gradient, cotangent, is_sum)
        roles = find_roles(case.model, case.batch.feeds, case.expected, flags)

        graph = analysis.model.graph
        gradients_only = Graph(graph.nodes, graph.inputs, [found.output for found in roles.gradients])
        rounding = analysis.changed(settings, replace(analysis.model, graph=gradients_only)).report
        checks = [check_gradient(case, roles, found, options) for found in roles.gradients]

        findings = {check.finding for check in checks}
        verdict: Verdict = "pass" if findings == {"right"} and rounding.verdict == "pass" else "inconclusive"
        if "wrong" in findings or rounding.verdict == "fail":
            verdict = "fail"
        if json:
            result = {"format": FORMAT, "verdict": verdict, "roles": roles, "formula": checks, "rounding": rounding}
            write_atomically(json, dumps(to_json(result), allow_nan=False).encode())

        terminal.say(*gradcheck_paragraphs(verdict, roles, checks, rounding))
        if next(batches, None):
            terminal.say(Paragraph("Note", "The formula was checked on the first batch, and rounding on all of them."))
        if rounding.verdict == "fail":
            terminal.show_bisected("The gradient's rounding", rounding)
        elif rounding.notes:
            terminal.say(*(Paragraph("Note", note) for note in rounding.notes))
    sys.exit(("pass", "fail", "inconclusive").index(verdict))
