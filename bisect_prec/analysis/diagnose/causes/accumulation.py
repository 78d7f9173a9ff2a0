"""Accumulation: no cause was found, so the node is only one rounding among many."""

from dataclasses import replace

from ...wording.causes import keep_wide
from ..finding import Evidence, Finding
from ..inquiry import Inquiry


class Ordinary(Evidence):
    def sentence(self, finding: Finding) -> str:
        return f"Its {finding.format.name} rounding is ordinary."


def find(at: Inquiry) -> Finding:
    widen = keep_wide(at.format, "the nodes with the largest shares")
    return replace(at.found("accumulation", Ordinary(), "loosen the tolerance", widen), is_fault=False)
