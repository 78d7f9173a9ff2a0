"""Absorption: a small term loses its digits in a sum with a large one."""

from dataclasses import dataclass, replace

import numpy as np

from ....base import thresholds
from ....base.numerics.error import distances, unravel
from ....base.numerics.formats import is_float, widen
from ....base.phrases import number
from ....reference.registry import has_trait
from ...wording.causes import keep_wide, magnified, spacing
from ..finding import Evidence, Finding
from ..inquiry import Inquiry


@dataclass(frozen=True)
class Absorbed(Evidence):
    small: float
    large: float

    def sentence(self, finding: Finding) -> str:
        terms = f"{number(self.small)} is added to {number(self.large)}"
        apart = spacing(self.large, finding.format)
        return f"{terms}, where {apart}, so its digits are lost.{magnified(finding.magnifier)}"


def find(at: Inquiry) -> Finding | None:
    inputs, result = at.origin.inputs, at.ripple.result
    if not (has_trait(at.node, "adds") and result and all(map(is_float, inputs)) and result[0].size):
        return None
    terms, errors = np.abs(np.broadcast_arrays(*widen(inputs))), distances(result[0], at.origin.outputs[0])
    small, large = terms.min(0), terms.max(0)
    lost = np.where((small > 0) & (large >= thresholds.SWAMPED * small), errors / small, 0)
    index = at.element_that_matters(errors)[0] if at.stands_out else unravel(int(lost.argmax()), lost.shape)
    # One of many roundings is to blame only where the small terms are lost as a rule.
    if not (lost[index] if at.stands_out else np.median(lost) >= thresholds.TERMS_LOST):
        return None
    evidence = Absorbed(float(small[index]), float(large[index]))
    remedies = "combine the small terms first", keep_wide(at.format)
    return replace(at.found("absorption", evidence, *remedies, magnified=at.stands_out), is_fault=at.stands_out)
