"""bisect-prec gradcheck MODEL DATA"""

from dataclasses import replace
from json import dumps
from typing import Annotated

import typer

from ..base.jsonform import to_json
from ..settings import Settings
from .options import DEPLOYING, GENERATING, JUDGING, LOADING, Data, Json, Model, with_settings


def _repeated(flag: str, metavar: str, help: str) -> object:
    return typer.Option(flag, metavar=metavar, help=f"{help} Can be repeated.")


@with_settings(*JUDGING, "exhaustive", "batch_size", *DEPLOYING, *GENERATING, *LOADING)
def gradcheck(
    model: Model,
    data: Data = None,
    *,
    settings: Settings,
    gradient: Annotated[
        list[str] | None, _repeated("--gradient", "OUTPUT[=INPUT]", "A gradient, and the input or weight it is for.")
    ] = None,
    forward: Annotated[list[str] | None, _repeated("--forward", "OUTPUT", "An output that is differentiated.")] = None,
    cotangent: Annotated[
        list[str] | None, _repeated("--cotangent", "OUTPUT=INPUT", "The input that weights a forward output.")
    ] = None,
    is_sum: Annotated[bool, typer.Option("--sum", help="The gradient is of the plain sum of the outputs.")] = False,
    step: Annotated[float | None, typer.Option(metavar="H", help="The first step, relative to the input.")] = None,
    formula_rtol: Annotated[
        float | None, typer.Option(metavar="R", help="For the formula. Default: by the model's type.")
    ] = None,
    directions: Annotated[
        int | None, typer.Option(metavar="N", help="Use this many random directions, even for a small input.")
    ] = None,
    json: Json = None,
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
        flags = RoleFlags(forward or (), gradient or (), cotangent or (), is_sum)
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
    raise typer.Exit(("pass", "fail", "inconclusive").index(verdict))
