"""An error in the unit that the user judges by, beside its limit."""

import math

from ..base.phrases import number, relative
from . import MetricResult

# Relative errors, and a share. They read as percentages.
_RELATIVE = {
    "l2": "{} off",
    "rms": "{} off by rms",
    "row": "a row {} off",
    "column": "a column {} off",
    "zeros": "{} of the values become 0",
}
_PLAIN = {
    "elementwise": "an element {} off",
    "absolute": "an element {} off",
    "quantile": "a quantile {} off",
    "kl": "KL {}",
    "spearman": "rank correlation {}",
}
_SCORES = "cosine", "spearman"


def in_words(reading: MetricResult | None) -> str:
    """Such as "0.5% off, limit 3%". None stands for a run that stops, or gives another shape."""
    if reading is None:
        return "no usable result"
    name, value, limit = reading.name, reading.value, reading.limit
    if name == "exact" or (name == "sqnr" and value == math.inf):
        return "no error at all"
    if not math.isfinite(value):
        return "NaN or infinite error"
    if name == "sqnr":
        return "SQNR {} dB, at least {} dB needed".format(*_beside(value, limit))
    if name in ("top1", "equal"):
        return _agreement(reading)
    if name in _RELATIVE:
        got, most = relative_pair(value, limit)
        return f"{_RELATIVE[name].format(got)}, limit {most}"
    got, most = _beside(value, limit, _digits_of_a_score(value, limit) if name in _SCORES else 2)
    figure = _PLAIN[name].format(got) if name in _PLAIN else f"{name} {got}"
    return f"{figure}, at least {most} needed" if name in _SCORES else f"{figure}, limit {most}"


def relative_pair(error: float, limit: float) -> tuple[str, str]:
    if relative(error) != relative(limit) or error == limit:
        return relative(error), relative(limit)
    got, most = _beside(100 * error, 100 * limit)
    return f"{got}%", f"{most}%"


def _agreement(reading: MetricResult) -> str:
    noun = "labels" if reading.name == "top1" else "values"
    share, least = _beside(100 * reading.value, 100 * reading.limit, 4)
    agreeing = f"{round(reading.value * reading.count):,} of {reading.count:,}" if reading.count else f"{share}% of the"
    return f"{agreeing} {noun} agree, {'all' if reading.limit == 1 else f'at least {least}%'} needed"


def _digits_of_a_score(*scores: float) -> int:
    """Two beyond its nines."""
    return 2 + max((math.floor(-math.log10(1 - score)) for score in scores if 0 < score < 1), default=0)


def _beside(value: float, limit: float, least: int = 2) -> tuple[str, str]:
    """With enough digits that a value just over its limit does not look equal to it."""
    digits = next((d for d in range(least, 17) if number(value, d) != number(limit, d)), least)
    return number(value, digits), number(limit, max(digits, 3))
