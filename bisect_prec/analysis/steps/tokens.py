"""What one step's logits choose on both sides, and how close the choice was."""

from dataclasses import replace

import numpy as np

from ...base.numerics.formats import Array, Format, widen
from ...judge.metrics.kl import divergences
from ...judge.metrics.top1 import agreements
from ...report import StepResult

# In logits. Within the first, two tokens' probabilities differ by a tenth. A coarse format ties up to the second.
TIE, _WIDEST_TIE = 0.1, 0.5


@np.errstate(all="ignore")
def with_tokens(step: StepResult, got: Array | None, reference: Array, fmt: Format) -> StepResult:
    token = int(reference.argmax())
    best = reference[token]
    margin = float(best - np.partition(reference, -2)[-2])
    probabilities = np.exp(reference - best)
    probabilities /= probabilities.sum()
    step = replace(step, token=token, margin=margin, probability=float(probabilities[token]))
    if got is None or got.shape != reference.shape:
        return replace(step, kl=np.inf, change="damage")
    got = widen(got)
    chosen, kl = int(got.argmax()), float(divergences(got, reference))
    if not agreements(got, got):
        return replace(step, kl=kl, change="damage")
    gap = float(best - reference[chosen])
    is_tie = gap <= max(TIE, min(2 * float(fmt.spacing(best)), _WIDEST_TIE))
    return replace(
        step,
        subject_token=chosen,
        subject_probability=float(probabilities[chosen]),
        kl=kl,
        gap=gap,
        change=None if chosen == token else "near tie" if is_tie else "damage",
    )
