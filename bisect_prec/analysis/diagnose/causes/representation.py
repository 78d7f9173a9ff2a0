"""Representation: the harm is done when an input or a weight is rounded, before the node computes anything."""

from dataclasses import replace

from ....base.phrases import told_apart
from ...wording.causes import keep_wide, magnified, spacing
from ..finding import Finding
from ..inquiry import Inquiry
from ..lost import Lost, errors_of, most_harmful

CONVERT_AGAIN = "convert the model again without changing this part"


class Misrepresented(Lost):
    def sentence(self, finding: Finding) -> str:
        before, after = told_apart(self.value, self.becomes)
        apart = spacing(self.value, finding.format)
        text = f"The {self.role} {self.tensor} holds {before}, which becomes {after}, as {apart} there"
        return f"{self.converter_s_change() if self.by_converter else text}.{magnified(finding.magnifier)}"


def find(at: Inquiry) -> Finding | None:
    is_cast = at.node.op in ("Cast", "CastLike")
    if not (at.stands_out and (is_cast or at.reads_are_guilty)):
        return None
    given = [r for r in at.roundings if (r.role != "result" or is_cast) and errors_of(r).any()]
    if not given:
        return None
    rounding, index = most_harmful(at, given, errors_of)
    lost = Misrepresented.of(at, rounding, index, None)
    if lost.role == "result":
        lost = replace(lost, role="input", tensor=at.node.inputs[0])
    remedy = CONVERT_AGAIN if lost.by_converter else "shift or scale these values before they are rounded"
    return at.found("representation", lost, remedy, keep_wide(at.format), magnified=True)
