"""The result of `gradcheck` in words."""

from collections.abc import Iterator, Sequence

from ..base.phrases import command, counted, listed, number, told_apart
from ..extras.gradcheck.check import Entry, GradientCheck
from ..extras.gradcheck.roles import Gradient, Roles
from ..report import MetricResult, Report, Verdict
from ..report.readings import in_words
from .findings import Paragraph
from .headline import headline
from .marks import subject_of


def gradcheck_paragraphs(
    verdict: Verdict, roles: Roles, checks: Sequence[GradientCheck], rounding: Report
) -> Iterator[Paragraph]:
    yield Paragraph(verdict.upper(), _answer(checks, rounding))
    for gradient, check in zip(roles.gradients, checks, strict=True):
        yield Paragraph("Gradient", f"{gradient.output} is read as {_meaning(gradient, roles)}.")
        if check.worst:
            yield Paragraph("  worst", _entry(check.worst, gradient, roles))
        yield Paragraph("  check", " ".join(_formula(check)))
    if rounding.verdict != "fail":
        yield Paragraph("Rounding", " ".join(headline(rounding)))
    if any(check.finding == "wrong" for check in checks):
        yield Paragraph("Note", "If that reading is not what the graph means, correct these flags:")
        yield Paragraph("", command(_role_flags(roles)), is_command=True)


def _answer(checks: Sequence[GradientCheck], rounding: Report) -> str:
    subject = subject_of(rounding)
    if wrong := [check.output for check in checks if check.finding == "wrong"]:
        return f"Wrong formula: even in float64, central differences disagree with {listed(wrong)}."
    unsure = [check.output for check in checks if check.finding != "right"]
    formula = f"The formula of {listed(unsure)} could not be checked" if unsure else "The formula is right"
    if rounding.verdict == "fail":
        return f"{formula}, {'and' if unsure else 'but'} rounding in {subject} puts the gradient outside the tolerance."
    if unsure:
        return f"{formula} on this data."
    if rounding.verdict == "pass":
        return f"{formula}, and the gradient is within tolerance in {subject}."
    return f"{formula} where it could be checked, but its rounding could not be judged."


def _meaning(gradient: Gradient, roles: Roles) -> str:
    outputs = listed(roles.forward)
    if gradient.kind == "jacobian":
        return f"the Jacobian of {outputs} with respect to {gradient.wrt}, with the axes of {outputs} first"
    if gradient.kind == "vjp":
        pairs = listed([f"{cotangent} for {output}" for output, cotangent in roles.cotangents.items()])
        return f"a vector-Jacobian product with respect to {gradient.wrt}, with the cotangent {pairs}"
    if gradient.kind == "sum":
        outputs = f"the sum of {outputs}"
    return f"the gradient of {outputs} with respect to {gradient.wrt}"


def _role_flags(roles: Roles) -> Iterator[str]:
    for gradient in roles.gradients:
        yield from ("--gradient", f"{gradient.output}={gradient.wrt}")
    for output in roles.forward:
        yield from ("--forward", output)
    for output, cotangent in roles.cotangents.items():
        yield from ("--cotangent", f"{output}={cotangent}")


def _entry(entry: Entry, gradient: Gradient, roles: Roles) -> str:
    def element(name: str, index: tuple[int, ...] | None) -> str:
        return f"{name}{list(index)}" if index else name

    outputs = listed(roles.forward)
    if entry.output:
        function = element(entry.output, entry.output_index)
    elif entry.cotangent:
        function = f"({outputs}, weighted by {'the given' if entry.cotangent == 'given' else 'a random'} cotangent)"
    else:
        function = f"sum({outputs})" if gradient.kind == "sum" else outputs
    claimed, measured = told_apart(entry.gradient, entry.differences)
    return (
        f"d {function} / d {element(gradient.wrt, entry.input_index)} is {claimed} by the graph, and {measured} "
        f"by differences (to within {number(entry.error, 1)})."
    )


def _formula(check: GradientCheck) -> Iterator[str]:
    if check.jacobian:
        how = f"the full {check.jacobian[0]:,} x {check.jacobian[1]:,} Jacobian"
    elif check.directions:
        how = f"{counted(check.directions, 'random direction')} and a sample of single elements"
    else:
        how = "every element, with the given cotangent and a random one"
    yield f"Checked {how} (--step {number(check.step, 2)}, --formula-rtol {number(check.rtol)})."
    derivatives = counted(check.compared, "non-zero derivative")
    if check.finding == "zero":
        yield "Every derivative is zero both ways, which proves little. Give data on which the output changes."
    elif check.finding == "wrong":
        yield f"Wrong: {check.wrong:,} of {derivatives}."
    elif check.compared > check.left_out:
        agreeing = f"{check.compared - check.left_out:,} of " if check.left_out else "all "
        worst = in_words(MetricResult("l2", check.largest_error * check.rtol, check.rtol))
        yield f"In agreement: {agreeing}{derivatives}, at worst {worst}."
    if check.finding == "unchecked":
        yield "A node has no float64 reference, so this settles nothing. Add a float64 function with --plugin."
    elif check.left_out:
        yield f"Left out: {check.left_out:,} at a kink, a jump or a NaN, or too ill-conditioned to resolve."
    if check.finding == "unresolved":
        yield "Try data away from such points, or another --step."
