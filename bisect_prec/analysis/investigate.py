"""The one pipeline: from screened data, to a report."""

from dataclasses import replace

import numpy as np

from ..base.phrases import counted
from ..base.progress import News
from ..errors import InputError
from ..judge.judgement import Outcome
from ..report import Report, Verdict
from ..report.readings import in_words
from ..settings import Settings
from .case import Case
from .diagnose.doubt import doubt_of_the_weights, instability
from .diagnose.inputs import lossy_inputs
from .investigation import Investigation
from .locate.outputs import check_judge, describe_outputs, differs_only_in_order
from .locate.rows import independent_rows
from .locate.screen import Screening
from .locate.trace import outlined, trace
from .locate.undefined import explain_nan, has_unexplained_nan, nothing_compared
from .readings import worst_reading
from .wording import notes


def investigate(
    screening: Screening, settings: Settings, with_shares: bool = True, with_blame: bool = True
) -> Investigation:
    case, shown = screening.case, screening.worst[0]
    traced = outlined(case) if case.backend.implementation else screening.traced or trace(case)
    check_judge(case, bool(settings.mask))
    outcome = screening.outcome or traced.outcome
    needs_rows = case.study.in_detail or outcome.fails or screening.batches > 1 or screening.padded
    rows = independent_rows(case) if needs_rows else None
    _check_batching(screening, outcome, rows)
    undefined = _undefined(screening, outcome)
    is_questioned = outcome.fails and not undefined and settings.truth is None
    if is_questioned and (name := outcome.worst_output):
        case.progress(News(f"{name} fails: {in_words(worst_reading(outcome))}. Looking for the cause."), 0, None)
    unstable = instability(case) if is_questioned else None
    report = Report(
        verdict="pass",
        first_crossing=traced.first_crossing,
        outputs=describe_outputs(outcome, case),
        only_order_differs=differs_only_in_order(traced.outcome, case, rows),
        raised=str(outcome.raised) if outcome.raised else None,
        undefined=undefined,
        doubt=unstable,
        nodes=tuple(traced.nodes),
    )
    if rows is not None:
        ratios = screening.row_ratios if screening.outcome else outcome.row_ratios(case.batch.real_rows or rows)
        if ratios is not None:
            report = replace(report, rows=len(ratios), failing_rows=tuple(np.flatnonzero(ratios > 1).tolist()))
    found = Investigation(report)
    if case.backend.implementation:
        from .compare import compared

        found, shown = compared(report, screening, outcome, settings, investigate)
    elif outcome.fails or settings.strict or settings.rank:
        from .blame import blame

        found = blame(report, screening, traced, outcome.fails and with_blame, settings, with_shares)
    report = found.report
    # These need not hold up the first fault.
    if is_questioned and not unstable:
        report = replace(report, doubt=doubt_of_the_weights(case, found), lossy_inputs=lossy_inputs(case))
    unchecked, providers = case.emulation.reference.unchecked, case.backend.providers()
    fails = outcome.fails or bool(settings.strict and report.first_crossing)
    is_partial = settings.strict and screening.batches > 1 and bool(case.backend.implementation) and not fails
    if unchecked or providers:
        nodes = (replace(n, unchecked=_unchecked(case, n.name), provider=providers.get(n.name)) for n in report.nodes)
        report = replace(report, nodes=tuple(nodes))
    report = replace(
        report,
        verdict=_verdict(fails, undefined, bool(unchecked) or is_partial),
        notes=(
            *notes.on_batches(screening, shown, rows),
            *([notes.PARTLY_STRICT] if is_partial else []),
            *notes.on_left_out(outcome, case, settings),
            *notes.on_limits(outcome, case),
            *notes.on_single_kernels(traced),
            *notes.on_autocast(outcome, case),
            *case.backend.caveats(),
            *report.notes,
        ),
    )
    return found._replace(report=report)


def _verdict(fails: bool, undefined: str | None, has_gaps: bool) -> Verdict:
    if undefined or (has_gaps and not fails):
        return "inconclusive"
    return "fail" if fails else "pass"


def _unchecked(case: Case, name: str) -> str | None:
    unchecked, node = case.emulation.reference.unchecked, case.model.by_name.get(name)
    inner = case.oracle.replaced(node).nodes if node and case.oracle.inside(node) else ()
    return next(filter(None, map(unchecked.get, [name, *(each.name for each in inner)])), None)


def _undefined(screening: Screening, outcome: Outcome) -> str | None:
    case = Case(screening.study, screening.undefined) if screening.undefined else screening.case
    is_nan = screening.undefined or (not screening.outcome and has_unexplained_nan(case))
    return explain_nan(case) if is_nan else nothing_compared(outcome, case)


def _check_batching(screening: Screening, outcome: Outcome, rows: int | None) -> None:
    """Rows may be filled up or cut apart only if the model does not mix them."""
    if other := screening.study.backend.implementation:
        other.finish()
        if outcome.fails and rows is None and other.was_cut:
            raise InputError(
                f"The model mixes its rows, and {other.label} saw them in other batches. Run both on the same batches."
            )
    if (padded := screening.padded) and rows is None:
        shapes = ", ".join(f"{name} {list(np.shape(value))}" for name, value in padded.feeds.items())
        raise InputError(
            f"The model takes {shapes}, and the data leaves {counted(padded.real_rows or 0, 'row')} for the last such "
            "batch. The model mixes its rows, so they cannot be filled up. Check the data's shape."
        )
