"""What the report says of each output."""

from dataclasses import replace

import numpy as np

from ...base import thresholds
from ...base.numerics.error import as_tensor, mask_applies
from ...base.numerics.formats import Format, is_float
from ...base.phrases import number, rounded_up
from ...errors import InputError
from ...judge import matching
from ...judge.judge import Judge, no_classes
from ...judge.judgement import Judgement, Outcome
from ...judge.metrics.elementwise import ELEMENTWISE
from ...report import Excused, Lost, OutputResult, Soundness
from ..case import Case
from ..readings import reading_of, result_of
from .measure import element


def describe_outputs(outcome: Outcome, case: Case) -> tuple[OutputResult, ...]:
    def format_of(name: str) -> Format | None:
        writer = None if case.backend.facts.on_grids else case.model.producer.get(name)
        fmt = case.emulation.written_format(writer, writer.outputs.index(name)) if writer else None
        # A 16-bit model's float32 output has only 16-bit digits.
        return fmt and max(fmt, case.backend.facts.usual_format, key=lambda each: each.unit_roundoff)

    return tuple(_describe(name, j, case.judge, format_of(name)) for name, j in outcome.judgements.items())


def _describe(name: str, judgement: Judgement, judge: Judge, fmt: Format | None) -> OutputResult:
    """`fmt` is the format that the output is written in, or None on an integer grid."""
    tolerance = judge.tolerance_for(name)
    atol = tolerance.atol_for(judge.bases[name].size)
    got_shape, shape = judgement.shapes
    worst = judgement.worst
    failed = judgement.is_real and judgement.ratio > 1
    metrics = judgement.metrics if judgement.is_real else ()
    return OutputResult(
        name,
        shape,
        ratio=float(judgement.ratio),
        outside=judgement.outside / max(judgement.counted, 1),
        l2=float(judgement.l2),
        rtol=tolerance.rtol,
        atol=atol,
        worst=element(worst.position, worst.got, worst.reference, fmt) if worst and worst.ratio else None,
        metrics=tuple(result_of(m, judgement) for m in metrics if m != ELEMENTWISE),
        subject_shape=got_shape if got_shape != shape else None,
        format=fmt.name if fmt else None,
        soundness=_soundness(judgement),
        failed_metrics=tuple(m.label for m in metrics if judgement.ratio_of(m) > 1),
        passing=_passing_flags(name, judgement, judge) if failed else None,
        too_tight=_too_tight(judgement, tolerance.rtol, atol, fmt) if failed and fmt else None,
        excused=_excused(judgement, judge, fmt),
        reading=reading_of(judgement),
    )


def _soundness(judgement: Judgement) -> Soundness | None:
    tally, zeros = judgement.tally, judgement.zeros
    if tally is None:
        return None
    found = Soundness(tally.error, tally.limits.whole, tally.part.kind, tally.part.error, tally.limits.part)
    if zeros and zeros.ratio > 1:
        limit, column = float(zeros.limits[zeros.worst]), zeros.worst if len(zeros.limits) > 1 else None
        return replace(found, lost=Lost(zeros.ratio * limit, limit, column))
    return found


def _excused(judgement: Judgement, judge: Judge, fmt: Format | None) -> Excused | None:
    """Every sound model loses the far tail, and what the output's format cannot hold, so those are no news."""
    excused, compared = judgement.excused, max(judgement.compared, 1)
    if excused is None or judgement.worst is None or judgement.ratio > 1:
        return None
    ruined, largest = excused.ruined / compared, excused.largest
    could_be_held = fmt and largest and abs(largest.reference) >= fmt.smallest_subnormal
    are_many = could_be_held and excused.beyond_the_tail / compared > thresholds.LOST_SHARE
    if not are_many and judgement.l2 <= judge.limits.whole:
        return None
    shown = largest or judgement.worst
    return Excused(thresholds.PROBABILITY_FLOOR, ruined, element(shown.position, shown.got, shown.reference, fmt))


def _passing_flags(name: str, judgement: Judgement, judge: Judge) -> str | None:
    """Meeting any one metric is enough, so loosen the first."""
    if not judgement.metrics:
        population, atol = judge.bases[name].population, judgement.needed_atol
        is_thin = population and population.is_few and (population.size or not judgement.totals.signal)
        return f"--atol {rounded_up(atol) if atol else 0:g}" if is_thin and atol < np.inf else None
    metric = judgement.metrics[0]
    value = judgement.value(metric)
    scope = f"{name}=" if len(set(judge.outputs.values())) > 1 else ""
    return metric.passing_flags(value, judge.tolerance_for(name), scope) if np.isfinite(value) else None


def _too_tight(judgement: Judgement, rtol: float, atol: float, fmt: Format) -> str | None:
    """Whether the tolerance at the worst element is under one step of the format."""
    if judgement.metrics != (ELEMENTWISE,) or judgement.worst is None:
        return None
    value = judgement.worst.reference
    allowed, spacing = atol + rtol * abs(value), float(fmt.spacing(value))
    if not (allowed < spacing and abs(value) <= fmt.largest):
        return None
    return (
        f"The tolerance is tighter than {fmt.name} itself: near {number(value)} it allows {number(allowed, 2)}, "
        f"and {fmt.name} values there are {number(spacing, 2)} apart."
    )


def check_judge(case: Case, asked_for_mask: bool) -> None:
    """What can be refused only once the outputs' shapes are known."""
    outputs = {name: as_tensor(value) for name, value in case.judged.items()}
    is_masked = any(mask_applies(case.mask, x.shape) for x in outputs.values())
    if asked_for_mask and case.mask is not None and not is_masked:
        raise InputError(
            f"The mask {case.study.mask} has the shape {list(case.mask.shape)}, and no output begins with "
            "it. Leave out --mask."
        )
    # One number for each row of a table is no vector of classes.
    tables = {len(x) for x in case.batch.feeds.values() if isinstance(x, np.ndarray) and x.ndim > 1}
    for name, x in outputs.items():
        if is_float(x) and x.ndim == 1 and len(x) in tables and (needs := case.judge.needing_classes(name, x.shape)):
            raise no_classes(needs[0], name, x.shape)


def differs_only_in_order(outcome: Outcome, case: Case, independent_rows: int | None) -> bool:
    """Independent rows cannot change places, though a sample's own rows can."""
    leading = matching.set_shape(case.judged)
    if not (outcome.fails and outcome.outputs and leading and 1 < leading[-1] <= matching.MOST_ROWS):
        return False
    if case.judge.unordered or (len(leading) == 1 and independent_rows):
        return False
    got = {name: outcome.outputs[name] for name in case.judged}
    if not matching.may_be_reordered(got, case.judged):
        return False
    return not replace(case.judge, unordered=True).outcome(got, case.target).fails
