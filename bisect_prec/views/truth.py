"""What a report says of the library's own outputs: whose error it is, and which input column's."""

from collections.abc import Iterator

from ..base.phrases import counted, listed, number, relative
from ..report import ColumnHarm, Gap, Report, Truth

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
    subject = report.setup.subject
    yield "Export", f"The model in float64 against the library: {_gap(truth.export)}"
    yield "Run", f"The model in {subject} against float64: {_gap(truth.run)}"
    if report.verdict == "pass" and min(truth.export.ratio, truth.run.ratio) > 1:
        yield "", "The two cancel: the library rounds as the model does."
    if not (examined := truth.by_export + truth.by_inputs + truth.by_arithmetic):
        return
    if report.failing_rows is None:
        noun = "failing run" if report.steps_were_searched else "failing batch"
    else:
        noun = "failing row" if report.failing_rows else "worst row"
    parts = {
        "wrong even in float64": truth.by_export,
        "broken by rounding the inputs": truth.by_inputs,
        f"broken by arithmetic in {subject}": truth.by_arithmetic,
    }
    split = "; ".join(f"{count:,} {what}" for what, count in parts.items() if count)
    tested = " tested" if examined < len(report.failing_rows or ()) else ""
    yield "Split", f"Of {counted(examined, noun)}{tested}: {split}."
    for column in truth.columns[:_COLUMNS]:
        yield "Column", _harm(column, examined)
        yield "  remedy", _remedy(column, may_be_doubled(report))
    if rest := [column.name for column in truth.columns[_COLUMNS:]]:
        yield "More", f"The rounding of {listed(rest)} does harm too."
    if truth.by_inputs and not any(column.rounded for column in truth.columns):
        yield (
            "Inputs",
            f"No one column was found to do it. Float64 inputs get {truth.by_inputs:,} of them right.",
        )
    if truth.missing:
        yield (
            "Missing",
            f"No column's rounding explains {truth.unexplained:,} of them, but nearly all of those lack a value for "
            f"{listed(truth.missing)}. The export may treat a missing value otherwise than the library does.",
        )
    elif truth.unexplained and report.steps_were_searched:
        yield (
            "Unknown",
            "The rounding of the inputs does not explain it, and wider nodes cannot help. Check that the truth has "
            "the data's steps in order, from the same first state. If it has, the export computes something else "
            "than the library, or its constants have lost digits.",
        )
    elif truth.unexplained:
        yield (
            "Unknown",
            f"No column's rounding explains {truth.unexplained:,} of them, and wider nodes cannot help there. Check "
            "that the truth has the data's rows and the model's classes in order. If it has, the export computes "
            "something else than the library, or its constants have lost digits.",
        )


def _gap(gap: Gap) -> str:
    if gap.output is None:
        return "it stops."
    error = f"{gap.output} is off by {relative(gap.l2)}" if gap.l2 else "no error at all"
    if gap.l2 == float("inf"):
        error = f"{gap.output} has NaN or infinite error"
    if gap.ratio <= 1:
        return f"{error}, which passes." if gap.l2 else f"{error}."
    return f"{error}, which fails on {counted(gap.rows, 'row')}." if gap.rows else f"{error}, which fails."


def _harm(column: ColumnHarm, examined: int) -> str:
    top = max(column.low, column.high, key=abs)
    text = f"{column.name} reaches {number(top)}, where {column.format} has steps of {number(column.step)}."
    if column.rounded:
        text += f" In float64, rounding it alone breaks {column.rounded:,} of the {examined:,}."
    if column.within_steps:
        which = f"{column.within_steps:,} more" if column.rounded else f"{column.within_steps:,} of the {examined:,}"
        text += (
            f" For {which}, moving it by two steps or less reaches the library's result, so digits were lost "
            "at export, or before the data was saved."
        )
    return text


def _remedy(column: ColumnHarm, can_fix: bool) -> str:
    """Only what a run has shown is stated as a cure."""
    remedies = []
    if column.offset is not None:
        offset = f"{abs(column.offset):,.15g}"
        change = f"subtract {offset} from" if column.offset > 0 else f"add {offset} to"
        remedies.append(
            f"{change} {column.name} before the model sees it, then train and export again: the finer steps change "
            f"{column.left or 'none'} of those rows."
        )
    if can_fix:
        remedies.append("try `fix` with the same --truth, which tests float64 for the input and its preprocessing.")
    if column.offset is None and not (can_fix and column.rounded):
        remedies.append("accept that a value this near a threshold goes either way, and loosen the tolerance.")
    text = " Or ".join(remedies)
    return text[0].upper() + text[1:]
