"""The figures of a run in the units of their limits, as a report gives them."""

import math

from ..judge.judgement import Judgement, Outcome
from ..judge.metrics.elementwise import ELEMENTWISE
from ..judge.metrics.metric import Metric
from ..judge.metrics.top1 import Top1
from ..report import MetricResult, Noise


def result_of(metric: Metric, judgement: Judgement) -> MetricResult:
    count = round(judgement.figures[metric][1]) if isinstance(metric, Top1) else None
    return MetricResult(metric.label, judgement.value(metric), metric.limit, count)


def reading_of(judgement: Judgement) -> MetricResult | None:
    """The figure that says most of an output's verdict. One of another shape has none."""
    if judgement.shapes[0] != judgement.shapes[1]:
        return None
    if not judgement.is_real:
        return MetricResult("equal", 1 - judgement.outside / max(judgement.counted, 1), 1.0, judgement.counted)
    if tally := judgement.tally:
        if tally.ratio <= 1 < tally.part.ratio:
            return MetricResult(tally.part.kind, tally.part.error, tally.limits.part)
        if (zeros := judgement.zeros) and tally.ratio <= 1 < zeros.ratio:
            limit = float(zeros.limits[zeros.worst])
            return MetricResult("zeros", zeros.ratio * limit, limit)
        return MetricResult("l2", tally.error, tally.limits.whole)
    # Meeting any one metric is enough.
    metric, worst = min(judgement.metrics, key=judgement.ratio_of), judgement.worst
    if metric != ELEMENTWISE:
        return result_of(metric, judgement)
    if not (worst and worst.ratio):
        return MetricResult("exact", 0.0, 0.0)
    distance = abs(worst.got - worst.reference)
    if not math.isfinite(distance):
        return MetricResult(metric.label, math.inf, 0.0)
    return MetricResult(metric.label, distance, distance / worst.ratio)


def worst_reading(outcome: Outcome) -> MetricResult | None:
    """None if the run stopped."""
    name = outcome.worst_output
    return None if outcome.raised or name is None else reading_of(outcome.judgements[name])


def noise_of(outcome: Outcome) -> Noise | None:
    name = outcome.worst_output
    return None if name is None else Noise(name, outcome.judgements[name].l2, outcome.ratio, worst_reading(outcome))
