"""The test for what a converter replaced. No test of a single operator may look at such a segment."""

import math
from dataclasses import dataclass, replace

import numpy as np

from ....backends.emulated.engine import Variant
from ....base import thresholds
from ....base.numerics.error import as_tensor, deviation, unravel
from ....base.numerics.formats import Array, is_float, widen
from ....base.phrases import instead_of, listed, number, relative
from ....graph.model import Model
from ....graph.roles import PACKED_WEIGHTS, is_quantized
from ....graph.types import FLOAT_TYPES
from ...oracles.original.match import is_weighted
from ..cure import Cure, Results
from ..finding import Evidence, Finding
from ..inquiry import Inquiry
from . import quantization
from .accumulation import Ordinary
from .quantization import IN_FLOAT, PER_CHANNEL, by_channel, tried
from .representation import CONVERT_AGAIN

_NO_FLOAT_LIMITS = Variant.NO_OVERFLOW | Variant.NO_UNDERFLOW | Variant.ALL_DIGITS


@dataclass(frozen=True)
class Unopened(Ordinary):
    """A segment that must be opened for a diagnosis or, if it is `too_wide`, allows none."""

    too_wide: bool


class _Stored(Evidence):
    is_local = True

    def cure(self, finding: Finding, model: Model, results: Results) -> Cure:
        return {Variant.EXACT: {finding.node}}


@dataclass(frozen=True)
class CoarseWeight(_Stored):
    """A weight of the original that was stored on a grid."""

    tensor: str
    largest: float
    typical: float
    l2: float
    """Of the node's result."""

    def sentence(self, finding: Finding) -> str:
        sizes = f"{self.tensor} reaches {number(self.largest)}, with a median size of {number(self.typical)}"
        return f"The grid of its weights is too coarse: {sizes}. That alone moves its result by {relative(self.l2)}."


@dataclass(frozen=True)
class Biased(_Stored):
    """What a layer gives for an input of zeros."""

    tensor: str
    got: float
    right: float

    def sentence(self, finding: Finding) -> str:
        gives = instead_of(self.got, self.right)
        return f"Its bias {self.tensor} did not fit its grid: on an input of zeros, it gives {gives}."


@dataclass(frozen=True)
class Replaced(_Stored):
    """A segment that differs from its original even in float64."""

    l2: float
    nodes: tuple[str, ...]

    def sentence(self, finding: Finding) -> str:
        return (
            f"The converter replaced it by {listed(self.nodes)}, which even in float64 is off by {relative(self.l2)}."
        )


def find(at: Inquiry) -> Finding | None:
    if not (inside := at.case.oracle.inside(at.node)):
        return None
    original = at.case.oracle.replaced(at.node)
    has_grids = any(is_quantized(node) or node.op in PACKED_WEIGHTS for node in inside.nodes)
    is_computed = at.is_cured_by(Variant.STORED)
    if is_computed and (not has_grids or at.is_cured_by(_NO_FLOAT_LIMITS)):
        return replace(at.found("accumulation", Unopened(too_wide=False)), is_fault=at.effect.fails)
    if sum(is_weighted(node, original) for node in original.nodes) > 1:
        return at.found("accumulation", Unopened(too_wide=True))
    if is_computed and (found := quantization.find(at)):
        return found
    stored, exact = as_tensor((at.rerun(Variant.STORED) or at.ripple.result)[0]), as_tensor(at.origin.outputs[0])
    l2 = deviation(stored, exact, 1.0, (1.0, 1.0)).l2
    found = (_bias(at, stored, exact) or _weight(at, l2)) if has_grids and stored.shape == exact.shape else None
    replaced = Replaced(l2, tuple(node.name for node in inside.nodes))
    return replace(found or at.found("representation", replaced, CONVERT_AGAIN), is_fault=at.stands_out)


def _bias(at: Inquiry, stored: Array, exact: Array) -> Finding | None:
    """The error of a bias is still there when the inputs are zero."""
    zeros = [np.zeros_like(x) if is_float(x) else x for x in at.origin.inputs]
    got, right = at.rerun(Variant.STORED, zeros), at.rerun(Variant.EXACT, zeros)
    if not (got and right and is_float(got[0]) and len(_weights(at)) > 1 and got[0].shape == exact.shape):
        return None
    offset = got[0] - right[0]
    if not np.linalg.norm(stored - exact - offset) < thresholds.CURED * np.linalg.norm(stored - exact):
        return None
    index = unravel(int(np.abs(offset).argmax()), offset.shape)
    evidence = Biased(_weights(at)[0], float(got[0][index]), float(right[0][index]))
    return at.found("quantization", evidence, IN_FLOAT)


def _weight(at: Inquiry, l2: float) -> Finding | None:
    names = _weights(at)
    if not names:
        return None
    weight = widen(at.case.oracle.replaced(at.node).weights[names[-1]].read())
    finer = (
        at.run_on(at.case.oracle.with_weights(at.node, {names[-1]: by_channel(weight)})) if weight.ndim > 1 else None
    )
    largest, typical = float(np.abs(weight).max()), float(np.median(np.abs(weight)))
    remedies = [tried(PER_CHANNEL, at.effect, finer)] if finer and at.is_cure(finer) else []
    evidence = CoarseWeight(names[-1], largest, typical, l2)
    return at.found("quantization", evidence, *remedies, IN_FLOAT)


def _weights(at: Inquiry) -> list[str]:
    """The original's, from the smallest to the largest."""
    original = at.case.oracle.replaced(at.node)
    names = {name for node in original.nodes for name in node.inputs if name in original.weights}
    floats = (name for name in names if original.weights[name].elem_type in FLOAT_TYPES)
    return sorted(floats, key=lambda name: (math.prod(original.weights[name].shape), name))
