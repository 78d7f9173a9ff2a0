"""A run in steps, in words and as a curve, for every view to lay out."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ..base.phrases import counted, number, percent, printable, relative
from ..report import Report, StepResult
from .marks import error_text

_MOST_DECADES = 6


class Curve(NamedTuple):
    """Neighbouring steps share a column, which shows the worst of them."""

    measure: str
    columns: list[StepResult]
    errors: list[float]
    low: int
    high: int
    """The powers of ten at the ends of the scale."""

    def height(self, error: float) -> float:
        """From 0 to 1."""
        return min(max((math.log10(error) - self.low) / (self.high - self.low), 0.01), 1) if error else 0.0


def is_decoding(report: Report) -> bool:
    return bool(report.steps) and report.steps[0].token is not None


def _error(step: StepResult) -> float:
    error = step.l2 if step.kl is None else step.kl
    return max(error, 0.0) if error == error else math.inf


def mark_of(step: StepResult) -> str | None:
    return step.change or ("fails" if step.ratio > 1 else None)


def curve_of(report: Report, most: int) -> Curve:
    """With several prompts, a step shows the worst one."""
    count = max(step.step for step in report.steps) + 1

    def column(step: StepResult) -> int:
        return step.step * min(most, count) // count

    groups = [list(steps) for _, steps in groupby(sorted(report.steps, key=column), column)]
    columns = [max(steps, key=lambda s: (s.change == "damage", bool(mark_of(s)), _error(s))) for steps in groups]
    errors = [max(map(_error, steps)) for steps in groups]
    powers = [math.log10(error) for error in errors if 0 < error < math.inf] or [-1]
    high = min(math.floor(max(powers)) + 1, 12)
    low = min(max(math.floor(min(powers)), high - _MOST_DECADES), high - 1)
    return Curve("KL divergence" if is_decoding(report) else "relative error", columns, errors, low, high)


def tick_of(power: int, report: Report) -> str:
    """On the curve's axis."""
    error = float(f"1e{power}")
    return number(error, 1) if is_decoding(report) else error_text(error)


def place_of_step(step: StepResult, report: Report) -> str:
    return f"step {step.step:,} of prompt {step.sample}" if report.steps[-1].sample else f"step {step.step:,}"


def token_text(token: int | None, text: str | None) -> str:
    return "no token" if token is None else f"token {token}" if text is None else f'"{printable(text)}"'


def about_step(step: StepResult, report: Report) -> str:
    place = place_of_step(step, report)
    if step.token is None:
        return f"{place}: {step.output or 'it'} is off by {relative(step.l2)}"
    change = f" becomes {token_text(step.subject_token, step.subject_text)} ({step.change})" if step.change else ""
    figures = f"KL {number(step.kl or 0, 2)}, margin {number(step.margin or 0, 2)}"
    return f"{place}: {token_text(step.token, step.text)}{change}, {figures}"


def sentences(report: Report) -> Iterator[tuple[str, str]]:
    """Each with its label."""
    if is_decoding(report):
        yield from _on_tokens(report)
    elif report.steps and not report.undefined:
        yield "Steps", _on_a_stream(report)


def _on_a_stream(report: Report) -> str:
    steps, first = report.steps, report.first_divergent_step
    if report.raised and steps[-1].output is None:
        stops = f"It stops at step {steps[-1].step:,}."
        return stops if first == steps[-1].step else f"{stops} Step {first} is the first to fail."
    if not steps[1:]:
        return f"The only step {'passes' if first is None else 'fails'}."
    worst = max(steps, key=_error)
    course = f"The error is {relative(steps[0].l2)} at step 0"
    if worst is not steps[0]:
        course += f", and largest at step {worst.step:,}: {relative(worst.l2)} in {worst.output}"
    else:
        course += ", and never larger"
    if first is None:
        fails = "fails alone" if report.verdict == "fail" else "fails"
        return f"None of the {counted(len(steps), 'step')} {fails}. {course}."
    failing = sum(step.ratio > 1 for step in steps)
    return f"Step {first:,} is the first to fail, and {failing:,} of {len(steps):,} do. {course}."


def _on_tokens(report: Report) -> Iterator[tuple[str, str]]:
    steps = report.steps
    changed = sorted((step for step in steps if step.change), key=lambda step: step.step)
    damaged = [step for step in changed if step.change == "damage"]
    kl = _on_the_divergence(report)
    if not changed:
        closest = min(step.margin or 0.0 for step in steps)
        same = f"All {len(steps):,} are" if steps[1:] else "It is"
        yield "Tokens", f"{same} right. The closest choice was won by {number(closest, 2)} in logits. {kl}"
        return
    if not changed[1:]:
        how = "changes"
    elif len(damaged) in (0, len(changed)):
        how = f"change, all {'by real damage' if damaged else 'in near ties'}"
    else:
        how = f"change: {counted(len(changed) - len(damaged), 'near tie')}, and {len(damaged):,} by real damage"
    yield "Tokens", f"{len(changed):,} of {len(steps):,} {how}. {kl}"
    yield "  first", _on_a_change(changed[0], report)
    if damaged and (gravest := max(damaged, key=lambda s: math.inf if s.gap is None else s.gap)) is not changed[0]:
        yield "  worst", _on_a_change(gravest, report)
    if report.verdict == "pass" and damaged:
        yield "", "The verdict allows that much error. To fail on any changed token, add --metric top1:1."


def _on_the_divergence(report: Report) -> str:
    steps, worst = report.steps, max(report.steps, key=_error)
    if unusable := sum(_error(step) == math.inf for step in steps):
        return f"At {counted(unusable, 'step')}, the logits are NaN or infinite, so their error cannot be measured."
    if not _error(worst):
        return "The probabilities are right too."
    mean, most = number(sum(map(_error, steps)) / len(steps), 2), number(_error(worst), 2)
    return (
        f"The probabilities are off by a KL divergence of {mean} on average, and at most {most} "
        f"({place_of_step(worst, report)})."
    )


def _on_a_change(step: StepResult, report: Report) -> str:
    right, place = token_text(step.token, step.text), place_of_step(step, report)
    if step.subject_token is None:
        return f"At {place} there are no usable logits, where the reference chooses {right}. That is real damage."
    odds = f"{percent(step.probability or 0)} against {percent(step.subject_probability or 0)}"
    text = f"At {place}, {right} becomes {token_text(step.subject_token, step.subject_text)}."
    gap = number(step.gap or 0, 2)
    if step.change == "near tie":
        return f"{text} That is a near tie: the reference has them only {gap} apart in logits ({odds})."
    return f"{text} That is real damage: the reference has them {gap} apart in logits ({odds})."


def generated(report: Report) -> Iterator[tuple[str, Sequence[StepResult]]]:
    """Each prompt as text, with its steps."""
    for sample, prompt in enumerate(report.prompts):
        yield prompt, [step for step in report.steps if step.sample == sample]


def both_texts(report: Report, steps: Sequence[StepResult]) -> Iterator[tuple[str, str]]:
    """For the prompt of these steps, each with its label."""
    for texts in (texts for texts in report.texts if steps and texts.sample == steps[0].sample):
        yield "  right", texts.reference.strip()
        yield "  it says", texts.subject.strip() or "(nothing)"


def marked(step: StepResult) -> str:
    """Such as [blue→red], which needs no colour. A space that both begin with stays outside."""
    right, wrong = step.text or "", step.subject_text or "?"
    if not step.change:
        return printable(right)
    if right[:1] == wrong[:1] == " ":
        return printable(f" [{right[1:]}→{wrong[1:]}]")
    return printable(f"[{right}→{wrong}]")
