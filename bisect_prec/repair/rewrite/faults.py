"""What the rules are asked to cure: the faults that were found, and those that they, ideal kernels or the data hide."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ...analysis.diagnose.finding import Finding
from ...analysis.diagnose.lost import Lost
from ...report import Cause
from .regions import ends_of
from .view import MEANS, View


class Fault(NamedTuple):
    node: str
    cause: Cause
    cancelled_at: str | None = None
    """Digits that are lost upstream only matter at the node that cancels the others."""

    def is_among(self, names: Collection[str]) -> bool:
        return self.node in names or self.cancelled_at in names


def faults_of(view: View, findings: Sequence[Finding]) -> list[Fault]:
    faults = []
    for finding in findings:
        later = finding.shown_by if finding.cause == "cancellation" else None
        faults.append(Fault(finding.node.name, finding.cause, later.name if later else None))
    known = {fault.node for fault in faults}
    hidden = dict.fromkeys((*_squares(view, findings), *_sums(view), *_masks(view)))
    return [*faults, *(Fault(name, "overflow") for name in hidden if name not in known)]


def _squares(view: View, findings: Sequence[Finding]) -> Iterator[str]:
    """The square of a result that overflows does so too."""
    for finding in findings:
        if finding.cause == "overflow" and isinstance(finding.evidence, Lost) and finding.evidence.role == "result":
            yield from (end.name for end in ends_of(view, finding.node) if end and view.power(end.outputs[0], 2))


def _masks(view: View) -> Iterator[str]:
    """Those that only a row which is masked throughout shows to be too large."""
    for mask in view.masks if view.has_data else ():
        if abs(mask.value) > view.format.largest and mask.swallows_rows(view.flow):
            yield mask.holder.name


def _sums(view: View) -> Iterator[str]:
    """The means whose terms fit, while their sums do not."""
    for node in view.model.nodes:
        ranges = view.ranges if node.op in MEANS else None
        if ranges and ranges.peaks.get(node.inputs[0], 0.0) <= view.format.largest < ranges.inside(node):
            yield node.name
