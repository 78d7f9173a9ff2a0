"""Cancellation: a sum of terms that nearly cancel magnifies an ordinary rounding."""

from dataclasses import dataclass

from ....base.phrases import told_apart
from ....reference.registry import has_trait
from ...wording.causes import keep_path_wide, named, spacing, times
from ..finding import Evidence, Finding, Magnifier
from ..inquiry import Inquiry


@dataclass(frozen=True)
class Cancelled(Evidence):
    magnifier: Magnifier

    def sentence(self, finding: Finding) -> str:
        node, gain, operands = self.magnifier
        text = f"{named(node)} sums terms that nearly cancel."
        if len(operands) == 2:
            a, b = map(abs, operands)
            terms = " and ".join(told_apart(a, b))
            text = f"{node.name} takes the difference of {terms}, where {spacing(a, finding.format)}."
        return f"{text} That magnifies this node's rounding {times(gain)}."


def find(at: Inquiry) -> Finding | None:
    if not (at.stands_out and at.magnifier and has_trait(at.magnifier.node, "sums")):
        return None
    remedies = "subtract the common part before anything is rounded", keep_path_wide(at.format, at.node, at.magnifier)
    return at.found("cancellation", Cancelled(at.magnifier), *remedies, magnified=True)
