"""From an analysis to the folder that a user asks for."""

from collections.abc import Sequence
from pathlib import Path

from ...analysis.analysis import Analysis
from ...analysis.case import Case
from ...graph.cut import find_node, span, subgraph
from .folder import Saved, save_cut, save_shrunk
from .looped import as_one_call, call_at


def save_repro(analysis: Analysis, folder: Path) -> Saved:
    report, case = analysis.report, analysis.case
    if analysis.study.backend.implementation and report.culprit and not case.whole().fails:
        # onnxruntime has no such fault, so the node is saved as a test for the other implementation.
        return save_nodes(analysis, folder, [report.culprit.node])
    if case.program.is_stepped and report.culprit:
        case = as_one_call(case, analysis.settings, report.culprit.node, _step_of(analysis))
    return save_shrunk(case, report, folder, analysis.settings.budget)


def save_nodes(analysis: Analysis, folder: Path, names: Sequence[str]) -> Saved:
    """As they are."""
    case = _one_call(analysis)
    return save_cut(case, subgraph(case.model, [find_node(case.model, name) for name in names]), folder)


def save_span(analysis: Analysis, folder: Path, first: str | None, last: str | None) -> Saved:
    ends = [find_node(analysis.model, name) if name else None for name in (first, last)]
    return save_cut(_one_call(analysis), span(analysis.model, *ends), folder)


def _one_call(analysis: Analysis) -> Case:
    case = analysis.case
    return call_at(case, _step_of(analysis)) if case.program.is_stepped else case


def _step_of(analysis: Analysis) -> int:
    culprit = analysis.report.culprit
    return culprit.iteration[0] if culprit and culprit.iteration else 0
