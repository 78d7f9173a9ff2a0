"""Cancellation inside a node that holds its own coefficients, such as an SVM. Any kernel loses those digits.

Rounding a term is the same as moving its coefficient by one rounding. If that moves the result as far as the kernel
missed, the kernel is not to blame.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ....backends.emulated.engine import Variant
from ....base import thresholds
from ....base.numerics.error import as_tensor, distances
from ....base.numerics.formats import FLOAT32, is_float
from ....base.phrases import instead_of
from ....graph.model import Model, Node
from ...wording.causes import named, times
from ..cure import Cure, Results
from ..finding import Evidence, Finding
from ..inquiry import Inquiry

_TRIALS = 4


@dataclass(frozen=True)
class TermsCancel(Evidence):
    got: float
    exact: float
    gain: float

    def sentence(self, finding: Finding) -> str:
        return (
            f"{named(finding.node)} sums terms that nearly cancel, which magnifies their float32 rounding "
            f"{times(self.gain)}. So it gives {instead_of(self.got, self.exact)}."
        )

    def cure(self, finding: Finding, model: Model, results: Results) -> Cure:
        return {Variant.IDEAL: {finding.node}}


def find(at: Inquiry) -> Finding | None:
    has_coefficients = (
        "coefficients" in at.node.attributes and at.node.name not in at.case.emulation.reference.unchecked
    )
    if not (has_coefficients and at.ripple.result and at.effect.fails and at.is_cured_by(Variant.IDEAL)):
        return None
    # A classifier's label comes first, and follows from the scores after it.
    got, exact = as_tensor(at.ripple.result[-1]), as_tensor(at.origin.outputs[-1])
    if not (is_float(exact) and got.shape == exact.shape):
        return None
    missed = distances(got, exact)
    results = (at.case.emulation.reference.run(node, at.origin.inputs, ())[-1] for node in _shaken(at.node))
    moved = np.sqrt(np.mean([distances(as_tensor(result), exact) ** 2 for result in results], 0))
    gain = float(np.linalg.norm(moved) / np.linalg.norm(exact)) / FLOAT32.unit_roundoff
    is_explained = np.linalg.norm(missed) <= thresholds.KERNEL_CONDITION * np.linalg.norm(moved)
    if not (is_explained and gain > thresholds.KERNEL_ULPS):
        return None
    worst = int(missed.argmax())
    evidence = TermsCancel(got.item(worst), exact.item(worst), gain)
    remedies = "centre and scale its inputs and train it again", "write it with standard operators in float64"
    return at.found("cancellation", evidence, *remedies)


def _shaken(node: Node) -> Iterator[Node]:
    rng, coefficients = np.random.default_rng(0), np.array(node.attributes["coefficients"])
    for _ in range(_TRIALS):
        moved = coefficients * (1 + FLOAT32.unit_roundoff * rng.normal(size=coefficients.shape))
        copy = replace(node)
        # An attribute of the file would round them to float32 again.
        copy.attributes = node.attributes | {"coefficients": moved.tolist()}
        yield copy
