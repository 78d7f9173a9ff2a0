"""Under top1: which of the changed choices were near ties, by the rule that --decode has for tokens."""

from collections import Counter

import numpy as np

from ...analysis.case import Case
from ...analysis.steps.tokens import TIE
from ...base.numerics.error import as_tensor
from ...base.numerics.formats import widen
from ...graph.model import Values
from ...judge.metrics.top1 import Top1, agreements


def has_choices(case: Case) -> list[str]:
    """The outputs that top1 judges."""
    return [name for name, metrics in case.judge.outputs.items() if any(isinstance(x, Top1) for x in metrics)]


@np.errstate(all="ignore")
def count_choices(case: Case, outputs: Values) -> Counter[str]:
    """By the fields of `Choices`."""
    counts: Counter[str] = Counter()
    for name in has_choices(case):
        target = case.in_full.target
        reference, got = target.tensor(name), widen(as_tensor(target.real(outputs[name])))
        if got.shape != reference.shape:
            continue
        live = target.counted(reference.shape).any(-1) & ~np.isnan(reference).any(-1)
        reference, got = reference[live], got[live]
        changed = ~agreements(got, reference)
        are_probabilities = (reference >= 0).all() and np.allclose(reference.sum(-1), 1, atol=1e-3)
        logits = np.log(reference) if are_probabilities else reference
        gaps = logits.max(-1) - np.take_along_axis(logits, got.argmax(-1)[:, None], -1)[:, 0]
        ties = int((changed & agreements(got, got) & (gaps <= TIE)).sum())
        counts.update(total=len(got), near_ties=ties, damaged=int(changed.sum()) - ties)
    return counts
