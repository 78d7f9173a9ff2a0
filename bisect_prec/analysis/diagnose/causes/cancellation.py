"""Cancellation: a sum of terms that nearly cancel magnifies an ordinary rounding."""

from dataclasses import dataclass

from ....reference.registry import has_trait
from ...wording.causes import cancelled, keep_path_wide, times
from ..finding import Evidence, Finding, Magnifier
from ..inquiry import Inquiry

SUBTRACT_FIRST = "subtract the common part before anything is rounded"


@dataclass(frozen=True)
class Cancelled(Evidence):
    magnifier: Magnifier

    def sentence(self, finding: Finding) -> str:
        text = cancelled(self.magnifier, finding.format)
        return f"{text} That magnifies this node's rounding {times(self.magnifier.gain)}."


def find(at: Inquiry) -> Finding | None:
    if not (at.stands_out and at.magnifier and has_trait(at.magnifier.node, "sums")):
        return None
    remedies = SUBTRACT_FIRST, keep_path_wide(at.format, at.node, at.magnifier)
    return at.found("cancellation", Cancelled(at.magnifier), *remedies, magnified=True)
