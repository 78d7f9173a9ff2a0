"""Amplification: an ordinary rounding is a fault, because what follows it is ill-conditioned."""

from dataclasses import dataclass

from ....graph.model import Model, Node
from ...wording.causes import keep_path_wide, magnified, times
from ..finding import Evidence, Finding
from ..inquiry import Inquiry


@dataclass(frozen=True)
class Grown(Evidence):
    roundings: float
    """How many roundings of the outputs the effect is worth."""

    def sentence(self, finding: Finding) -> str:
        name = finding.format.name
        if finding.magnifier:
            return f"This node's {name} rounding is ordinary.{magnified(finding.magnifier)}"
        return f"One ordinary {name} rounding grows {times(self.roundings)} on its way to the outputs, at no one node."

    def continues(self, finding: Finding, earlier: Finding, cured: set[Node], model: Model) -> bool:
        # One chaotic stretch: its error grows at no one node, or this node reads straight from what was cured.
        if isinstance(earlier.evidence, Grown):
            if not earlier.magnifier:
                return earlier.node.top in model.ancestors(finding.node.top.outputs)
            if any(model.producer.get(name) in cured for name in finding.node.inputs):
                return True
        return super().continues(finding, earlier, cured, model)


def find(at: Inquiry) -> Finding | None:
    if not at.stands_out:
        return None
    remedies = keep_path_wide(at.format, at.node, at.magnifier), "use a better-conditioned formula"
    return at.found("amplification", Grown(at.size_in_roundings), *remedies, magnified=True)
