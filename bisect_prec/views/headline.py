"""The sentences that follow the verdict: which output is off, by how much, and where."""

import math
from collections.abc import Iterator

from ..base.phrases import counted, instead_of, listed, number, percent, shape_text
from ..report import Excused, MetricResult, OutputResult, Report, Soundness
from ..report.readings import in_words, relative_pair
from .marks import subject_of, ulps_apart
from .steps import place_of_step

_BY_ELEMENT = frozenset(("elementwise", "absolute", "quantile"))
# A row or a column that uses more of its limit than this is worth a mention beside a pass.
_NEAR_THE_LIMIT = 0.5


def headline(report: Report, in_full: bool = False) -> list[str]:
    subject = subject_of(report)
    worst = report.worst_output
    unchecked = sum(node.unchecked is not None for node in report.nodes)
    lines = [report.undefined] if report.undefined else []
    if report.raised:
        return [*lines, f"The model runs in float64 and stops in {subject}: {report.raised}"]
    if worst and worst.ratio > 1:
        others = [output.name for output in report.outputs if output.ratio > 1 and output is not worst]
        lines += _failure(worst, report, in_full)
        if others:
            lines.append(f"Also failing: {listed(others)}.")
        if report.only_order_differs:
            lines.append("Only the order of its rows differs. If they are a set, add --unordered.")
        return lines
    if report.undefined:
        return lines
    if report.verdict == "inconclusive":
        why = f"{counted(unchecked, 'node')} had no float64 reference" if unchecked else "not all of it was checked"
        why = "onnxruntime cannot load the model" if report.unloadable else why
        return [f"Nothing failed in {subject}, but {why}."]
    if report.verdict == "fail":
        return [f"The outputs pass in {subject}, but a node crosses the tolerance, and --strict is set."]
    if worst is None:
        return ["Every recorded tensor is within the tolerance."]
    which = f"{worst.name} passes" if len(report.outputs) == 1 else f"All {len(report.outputs)} outputs pass"
    if report.truth:
        which += " against the library"
    if not any(output.l2 for output in report.outputs):
        lines = [f"{which} in {subject}, with no error at all."]
    elif len(report.outputs) == 1:
        lines = [f"{which} in {subject}: {_figures(worst, report)}."]
    else:
        lines = [f"{which} in {subject}. Nearest its limit is {worst.name}: {_figures(worst, report)}."]
    if odd := [output.name for output in report.outputs if output.metrics and output.l2 == math.inf]:
        lines.append(f"The metric allows that {listed(odd)} changes shape or is not finite.")
    lines += [_excuse(output.name, output.excused, report) for output in report.outputs if output.excused][:3]
    for output in [output for output in report.outputs if output.failed_metrics][:3]:
        lines.append(
            f"{output.name} fails {listed(output.failed_metrics)} taken alone. With several metrics, only what fails "
            "them all is a failure."
        )
    return lines


def _excuse(name: str, excused: Excused, report: Report) -> str:
    example = excused.example
    shown = f"{_element(example.index, report)} it gives {instead_of(example.got, example.reference)}"
    lost = f"{percent(excused.ruined)} of its values have no digit left: at" if excused.ruined else "At"
    return (
        f"{name} is a probability, so its errors are measured against at least {number(excused.floor)}. "
        f"{lost} {shown}. If such small values matter, add --atol 0."
    )


def _figures(output: OutputResult, report: Report) -> str:
    """Each beside its limit."""
    if found := output.soundness:
        text = in_words(MetricResult("l2", found.error, found.limit))
        text += ", at its worst step" if report.steps[1:] else ""
        if found.part_error / found.part_limit > max(found.error / found.limit, _NEAR_THE_LIMIT):
            text += f" ({in_words(MetricResult(found.part, found.part_error, found.part_limit))})"
        return text
    if output.metrics:
        return "; ".join(map(in_words, output.metrics))
    limits = f"rtol {number(output.rtol)}, atol {number(output.atol, 2)}"
    if output.outside:
        return f"{percent(output.outside)} of its elements are outside {limits}"
    return f"at worst {in_words(output.reading)} ({limits})" if output.reading else f"within {limits}"


def _broken(name: str, found: Soundness, report: Report) -> str:
    subject, when = subject_of(report), " at its worst step" if report.steps[1:] else ""
    if found.error > found.limit:
        error, limit = relative_pair(found.error, found.limit)
        return f"{name} is off by {error}{when} in {subject}, over its limit of {limit}."
    if (lost := found.lost) and found.part_error <= found.part_limit:
        where = name if lost.column is None else f"column {lost.column} of {name}"
        share, limit = relative_pair(lost.share, lost.limit)
        return f"{share} of the values of {where} become 0 in {subject}, over the limit of {limit}."
    error, limit = relative_pair(found.part_error, found.part_limit)
    return f"A {found.part} of {name} is off by {error} in {subject}, over its limit of {limit}."


def _element(index: tuple[int, ...], report: Report) -> str:
    """In a run of steps, an output's first axis counts them."""
    if index and index[0] < len(report.steps):
        step = place_of_step(report.steps[index[0]], report)
    elif index and report.truth and report.setup.options.get("state"):
        step = f"step {index[0]:,}"
    else:
        return str(list(index))
    return f"{step}, {list(index[1:])}," if index[1:] else step


def _failure(output: OutputResult, report: Report, in_full: bool) -> Iterator[str]:
    subject, has_faults = subject_of(report), bool(report.faults or report.truth)
    right = "the library" if report.truth else "float64"
    if output.too_tight:
        yield output.too_tight
    if output.subject_shape is not None:
        got, wanted = shape_text(output.subject_shape), shape_text(output.shape)
        yield f"{output.name} has the shape {got} in {subject}, and {wanted} in {right}."
        return
    worst = output.worst
    is_ruined = bool(worst and (isinstance(worst.got, str) or not math.isfinite(worst.got)))
    # Under a limit of zero, any error has an infinite ratio.
    is_measured = output.ratio < math.inf or (not output.soundness and not is_ruined and output.l2 < math.inf)
    if not is_measured:
        how = f"{'differs' if worst and isinstance(worst.got, str) else 'is infinitely far'} from {right}"
        share = "" if output.metrics or output.soundness else f", and {percent(output.outside)} of it is wrong"
        yield f"{output.name} {'is NaN' if worst and worst.got != worst.got else how} in {subject}{share}."
    elif output.soundness:
        yield _broken(output.name, output.soundness, report)
    else:
        yield f"{output.name} fails in {subject}: {_figures(output, report)}."
    details = []
    # A metric of the whole output has no worst element. The one on record is worst by another rule.
    if worst and (is_ruined or not output.metrics or _BY_ELEMENT.intersection(output.failed_metrics)):
        apart = ulps_apart(worst, output.format) if in_full else ""
        details.append(f"At {_element(worst.index, report)} it gives {instead_of(worst.got, worst.reference)}{apart}.")
    # A tolerance that a fault or real damage passes is no use. The default verdict offers one only without a scale.
    is_damaged = any(step.change == "damage" for step in report.steps)
    if output.passing and not is_damaged and (output.soundness or not has_faults):
        details.append(f"It would pass with {output.passing}.")
    if details:
        yield " ".join(details)
