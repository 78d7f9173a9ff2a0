"""What a report says of the library's own outputs: whose error it is, and which input column's."""

import math
from collections.abc import Iterator

from ..base.phrases import counted, listed, number, relative
from ..report import ColumnHarm, Gap, Report, Truth
from .marks import subject_of

_COLUMNS = 3
_SCALING = ("Scaler", "Add", "Sub", "Mul", "Div")


def is_arithmetic(truth: Truth) -> bool:
    """Whether wider nodes can help. They cannot restore an input's digits, or a stored constant's."""
    return not truth.by_inputs and truth.by_arithmetic > truth.by_export


def may_be_doubled(report: Report) -> bool:
    """Whether rounded inputs, or constants that `fix` can refine, explain most failures."""
    truth, setup = report.truth, report.setup
    if not truth or setup.subject != "float32" or setup.options.keys() & {"state", "decode", "reference"}:
        return False
    if truth.by_export and not any(node.op in _SCALING for node in report.nodes):
        return False
    return bool(truth.columns or truth.by_inputs) and 2 * truth.unexplained <= truth.by_export + truth.by_inputs


def truth_sentences(report: Report) -> Iterator[tuple[str, str]]:
    """Each with its label."""
    if (truth := report.truth) is None:
        return
    yield "Error", _gaps(truth, report)
    if not (examined := truth.by_export + truth.by_inputs + truth.by_arithmetic):
        return
    yield "Why", _split(truth, examined, report)
    for column in truth.columns[:_COLUMNS]:
        yield "Column", _harm(column, examined)
        yield "  remedy", _remedy(column, may_be_doubled(report))
    if rest := [column.name for column in truth.columns[_COLUMNS:]]:
        yield "More", f"The rounding of {listed(rest)} does harm too."
    if truth.by_inputs and not any(column.rounded for column in truth.columns):
        yield "Inputs", f"No single column is to blame. Unrounded inputs get {truth.by_inputs:,} of them right."
    if truth.unexplained:
        yield "Others" if truth.columns else "Check", _unexplained(truth, report)


def _gaps(truth: Truth, report: Report) -> str:
    subject, export, run = subject_of(report), truth.export, truth.run
    text = f"Run in float64, the model {_distance(export, 'the library')}."
    text += f" Run in {subject}, it {_distance(run, 'that float64 run')}."
    if report.verdict == "pass" and min(export.ratio, run.ratio) > 1:
        text += " Either would fail alone, but the two cancel: the library rounds as the model does."
    return text


def _distance(gap: Gap, other: str) -> str:
    if gap.output is None:
        return "stops"
    if not math.isfinite(gap.l2):
        return f"has a NaN or an infinite error in {gap.output}"
    return f"differs from {other} by {relative(gap.l2)}" if gap.l2 else f"equals {other}"


def _split(truth: Truth, examined: int, report: Report) -> str:
    if report.failing_rows is None:
        noun = "failing run" if report.steps_were_searched else "failing batch"
    else:
        noun = "failing row" if report.failing_rows else "worst row"
    parts = {
        "wrong even in float64": truth.by_export,
        "broken by rounding the inputs": truth.by_inputs,
        f"broken by arithmetic in {subject_of(report)}": truth.by_arithmetic,
    }
    counts = [f"{count:,} {'is' if count == 1 else 'are'} {what}" for what, count in parts.items() if count]
    tested = " that were tested" if examined < len(report.failing_rows or ()) else ""
    return f"Of {counted(examined, noun)}{tested}, {', and '.join(counts)}."


def _unexplained(truth: Truth, report: Report) -> str:
    text = f"No column's rounding explains {truth.unexplained:,} of them"
    if truth.missing:
        return (
            f"{text}, but nearly all of those lack a value for {listed(truth.missing)}. The export may treat a "
            "missing value otherwise than the library does."
        )
    order = "rows, and the model's classes, in the same order"
    if report.steps_were_searched:
        text, order = "The rounding of the inputs does not explain it", "steps in order, from the same first state"
    return (
        f"{text}, and more precision does not help. Check that --truth has the data's {order}. If it has, the export "
        "computes something else than the library, or its constants have lost digits."
    )


def _harm(column: ColumnHarm, examined: int) -> str:
    top, step = max(column.low, column.high, key=abs), number(column.step)
    text = f"{column.name} reaches {number(top)}, where {column.format} values are {step} apart."
    if column.rounded:
        text += f" Rounding this column alone breaks {column.rounded:,} of the {examined:,}."
    if column.within_steps:
        which = f"{column.within_steps:,} more" if column.rounded else f"{column.within_steps:,} of the {examined:,}"
        text += (
            f" For {which}, moving it by {number(2 * column.step)} or less gives the library's result, so digits were "
            "lost at export, or before the data was saved."
        )
    return text


def _remedy(column: ColumnHarm, can_fix: bool) -> str:
    """Only what a run has shown is stated as a cure."""
    remedies = []
    if column.offset is not None:
        offset = f"{abs(column.offset):,.15g}"
        change = f"subtract {offset} from" if column.offset > 0 else f"add {offset} to"
        remedies.append(
            f"{change} {column.name} before the model sees it, then train and export again (tried: rounding then "
            f"changes {column.left or 'none'} of those rows)."
        )
    if can_fix:
        remedies.append("run `fix` with the same --truth, which tries float64 for the input and its preprocessing.")
    if column.offset is None and not (can_fix and column.rounded):
        remedies.append("accept that a value this near a threshold goes either way, and loosen the tolerance.")
    text = " Or ".join(remedies)
    return text[0].upper() + text[1:]
