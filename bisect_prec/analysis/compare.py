"""The part of the pipeline for another implementation, which is known only by the tensors that it shows."""

from collections.abc import Callable
from dataclasses import replace

from ..judge.judgement import Outcome
from ..report import Crossing, Culprit, Report
from ..settings import Settings
from .blame import blame
from .diagnose.causes.kernel import OfTheKernel
from .diagnose.finding import Finding
from .diagnose.foreign.examine import Examined, examine
from .diagnose.foreign.layer import explained
from .diagnose.foreign.replayed import replayed
from .investigation import Investigation
from .locate.measure import describe_crossing, outline
from .locate.screen import Placed, Screening, screen
from .locate.trace import trace
from .wording import notes

Investigate = Callable[[Screening, Settings], Investigation]


def compared(
    report: Report, screening: Screening, outcome: Outcome, settings: Settings, investigate: Investigate
) -> tuple[Investigation, Placed]:
    """On the batch that says most, which is returned too."""
    examined = examine(screening, outcome.fails, has_known_format=bool(settings.precision))
    replay, model = examined.replay, screening.case.model
    results = replay.results if replay.shows_layers else {}
    crossing = next((result for result in results.values() if result.crosses), None)
    report = replace(
        report,
        comparison=(examined._replace(located=None) if report.undefined else examined).comparison,
        first_crossing=Crossing(crossing.name, describe_crossing(crossing)) if crossing else None,
        nodes=tuple(results.get(node) or outline(node, model) for node in model.nodes),
        notes=(examined.note,),
    )
    if (outcome.fails or settings.rank) and not report.undefined and replay.shows_layers:
        report = _with_its_faults(report, examined, screening, replace(settings, strict=False))
    elif outcome.fails and not report.undefined:
        own = screen(screening.study.node_by_node(), screening.all_batches, screening.progress)
        report = _with_own_run(report, investigate(own, replace(settings, strict=False)).report)
    return Investigation(report), examined.placed


def _with_its_faults(report: Report, examined: Examined, screening: Screening, settings: Settings) -> Report:
    case = replayed(examined.replay)
    if case is None:
        return report
    alone, traced = replace(screening, worst=[examined.placed]), trace(case)
    alone.case = case
    found = blame(report, alone, traced, traced.outcome.fails, settings, with_shares=True)

    def in_its_terms(culprit: Culprit, finding: Finding) -> Culprit:
        """The sentences for a kernel are about onnxruntime's."""
        if not isinstance(finding.evidence, OfTheKernel) or finding.cause != "kernel":
            return culprit
        evidence = explained(examined.replay, finding.node, has_known_format=bool(settings.precision))
        return replace(
            culprit,
            evidence=evidence or culprit.evidence,
            remedy="Compare its code for this step with the operator's definition.",
        )

    faults = tuple(map(in_its_terms, found.report.faults, found.faults))
    return replace(found.report, faults=faults, culprit=faults[0] if faults else found.report.culprit)


def _with_own_run(report: Report, own: Report) -> Report:
    """Our run can be bisected, and stands in for the other if both fail alike."""
    assert report.comparison
    theirs, ours = None if report.failing_rows is None else set(report.failing_rows), set(own.failing_rows or ())
    is_alike = (
        report.comparison.explanation != "logic"
        if theirs is None
        else 2 * len(theirs & ours) > max(len(theirs), len(ours))
    )
    note = notes.on_own_run(theirs, ours, own.verdict == "fail", is_alike and bool(own.culprit))
    if is_alike:
        report = replace(report, culprit=own.culprit, faults=own.faults, probes=own.probes, row_groups=own.row_groups)
    return replace(report, notes=(note, *report.notes))
