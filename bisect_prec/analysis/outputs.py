"""What the report says of each output."""

import numpy as np

from ..graph.types import FLOAT_TYPES
from ..numerics.criterion import ELEMENTWISE, Criterion, Judgement
from ..numerics.formats import Format
from ..numerics.metrics import COUNT, POOLED_METRICS, Metric
from ..numerics.tolerance import Tolerance
from ..report import MetricResult, OutputResult
from ..wording import number, rounded_up
from .case import Case, Outcome
from .measure import element


def describe_outputs(outcome: Outcome, case: Case) -> tuple[OutputResult, ...]:
    def format_of(name: str) -> Format | None:
        writer = None if case.bench.on_grids else case.model.producer.get(name)
        fmt = case.bench.emulation.written_format(writer, writer.outputs.index(name)) if writer else None
        # A 16-bit model's float32 output has only 16-bit digits.
        is_cast = writer and writer.op == "Cast" and writer.inputs
        source = FLOAT_TYPES.get(case.model.types[writer.inputs[0]]) if writer and is_cast else None
        return source if source is case.bench.format and fmt else fmt

    return tuple(_describe(name, j, case.criterion, format_of(name)) for name, j in outcome.judgements.items())


def _describe(name: str, judgement: Judgement, criterion: Criterion, fmt: Format | None) -> OutputResult:
    """`fmt` is the format that the output is written in, or None on an integer grid."""
    tolerance = criterion.tolerance_for(name)
    atol = tolerance.atol_for(criterion.bases[name].size)
    got_shape, shape = judgement.shapes
    worst = judgement.worst
    failed = judgement.is_real and judgement.ratio > 1
    metrics = judgement.metrics if judgement.is_real else ()
    return OutputResult(
        name,
        shape,
        ratio=float(judgement.ratio),
        outside=judgement.outside / max(float(judgement.sums[COUNT]), 1.0),
        l2=float(judgement.l2),
        rtol=tolerance.rtol,
        atol=atol,
        worst=element(worst.position, worst.got, worst.reference, fmt) if worst and worst.ratio else None,
        metrics=tuple(MetricResult(m.name, judgement.value(m), m.limit) for m in metrics if m != ELEMENTWISE),
        subject_shape=got_shape if got_shape != shape else None,
        passing=_passing_flags(judgement, tolerance) if failed else None,
        too_tight=_too_tight(judgement, tolerance.rtol, atol, fmt) if failed and fmt else None,
    )


def _passing_flags(judgement: Judgement, tolerance: Tolerance) -> str | None:
    """Meeting any one metric is enough, so loosen the first."""
    metric = judgement.metrics[0]
    if metric != ELEMENTWISE:
        return _passing_limit(metric, judgement.value(metric))
    ratio = judgement.peaks["elementwise"]
    if not np.isfinite(ratio):
        return None
    limits = {"--rtol": tolerance.rtol, "--atol": tolerance.atol}
    return " ".join(f"{flag} {rounded_up(x * ratio) if x else 0:g}" for flag, x in limits.items() if x is not None)


def _passing_limit(metric: Metric, value: float) -> str | None:
    if not np.isfinite(value):
        return None
    if metric.name in POOLED_METRICS and metric.name not in ("l2", "rms"):
        limit = np.floor(value * 10) / 10 if metric.name == "sqnr" else 1 - rounded_up(1 - value)
        return f"--metric {metric.name}:{limit:.12g}" if limit >= 0 else None
    return f"--metric {metric.name}:{rounded_up(value):g}"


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
