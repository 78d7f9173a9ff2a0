"""Kernel: the operator's implementation does worse than its format explains, and an exact operator cures it.

Where the kernel overflows, underflows or absorbs inside, the finding has that name.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ....backends.emulated.engine import Variant
from ....backends.emulated.inside import Inner
from ....backends.emulated.saturating import may_saturate
from ....base import thresholds
from ....base.numerics.error import are_real, as_tensor, distances, finite_magnitudes, ulps
from ....base.numerics.formats import FLOAT32, Array, is_float
from ....base.phrases import instead_of, number
from ....graph.model import Model
from ....reference.formulas import formula_of
from ....reference.registry import has_trait, terms_of
from ...wording.causes import REPORT_IT, pair
from ..cure import Cure, Results
from ..finding import Evidence, Finding
from ..inquiry import Inquiry

_AVOID_IT = ("write this step with other operators", REPORT_IT)
_WIDEN = "keep this node in float32"
_REDUCE_RANGE = "quantise with reduce_range=True, as this processor adds pairs of int8 products in 16 bits"


class OfTheKernel(Evidence):
    def cure(self, finding: Finding, model: Model, results: Results) -> Cure:
        return {Variant.IDEAL: {finding.node}}


@dataclass(frozen=True)
class Refused(OfTheKernel):
    reason: str

    def sentence(self, finding: Finding) -> str:
        return f"onnxruntime's {finding.node.op} refuses inputs that the operator allows: {self.reason}"


@dataclass(frozen=True)
class Inside(OfTheKernel):
    """A kernel that works in 16 bits, beside one that works in float32."""

    beyond: Inner | None
    got: float
    ideal: float

    def sentence(self, finding: Finding) -> str:
        why = "its squares underflow" if finding.cause == "underflow" else "its totals drop the small terms' digits"
        if self.beyond:
            why = f"its {self.beyond.means} of {number(self.beyond.value)} overflows"
        return (
            f"Its kernel works in {finding.format.name}, where {why}, so it gives {instead_of(self.got, self.ideal)}."
        )


@dataclass(frozen=True)
class Squared(OfTheKernel):
    """A value whose square the kernel cannot hold."""

    value: float

    def sentence(self, finding: Finding) -> str:
        limit = "beyond float32's largest" if self.value > 1 else "below float32's smallest normal"
        return f"The kernel squares {number(self.value)}, which is {limit} value."


@dataclass(frozen=True)
class Miss(OfTheKernel):
    """A kernel's result beside the correctly rounded one."""

    got: Any
    ideal: Any
    ulps: float | None = None
    terms: int = 0
    """Set if a long sum explains it."""

    def sentence(self, finding: Finding) -> str:
        op, (got, ideal) = finding.node.op, pair(self.got, self.ideal)
        apart = f", {number(self.ulps)} ULPs away" if self.ulps is not None and np.isfinite(self.ulps) else ""
        if self.terms:
            adds = f"{op} adds {self.terms:,} terms to a growing float32 total"
            return f"{adds}, which drops their last digits: {got} for {ideal}{apart}."
        return f"onnxruntime's {op} gives {got} where a correctly rounded one gives {ideal}{apart}."


def find(at: Inquiry) -> Finding | None:
    got, ideal = at.ripple.result, at.rerun(Variant.IDEAL) if at.effect.fails else None
    if ideal is None:
        return None
    if not got:
        return at.found("kernel", Refused(at.ripple.raised.reason), *_AVOID_IT) if at.ripple.raised else None
    for slot, (a, b) in enumerate(zip(map(as_tensor, got), map(as_tensor, ideal), strict=True)):
        if a.shape != b.shape or not are_real(a, b):
            if (miss := _first_difference(a, b)) and at.is_cured_by(Variant.IDEAL):
                remedies = (_REDUCE_RANGE,) if may_saturate(at.node, at.origin.inputs) else _AVOID_IT
                return at.found("kernel", miss, *remedies)
        elif distances(a, b).any() and at.is_cured_by(Variant.IDEAL):
            return _inside(at, slot, a, b) or _squared(at) or _missed(at, slot, a, b)
    return None


def _first_difference(got: Array, ideal: Array) -> Miss | None:
    if got.shape != ideal.shape:
        return Miss(f"shape {list(got.shape)}", f"shape {list(ideal.shape)}")
    differs = np.flatnonzero(got != ideal)
    return Miss(got.item(differs[0]), ideal.item(differs[0])) if differs.size else None


def _inside(at: Inquiry, slot: int, got: Array, ideal: Array) -> Finding | None:
    """Under --accumulate, a value of its formula left the format, or its sums lost their small terms."""
    emulation = at.case.emulation
    if not (emulation.inner and formula_of(at.node)):
        return None
    beyond = emulation.beyond_inside(at.node, at.origin.inputs)
    index = at.element_that_matters(distances(got, ideal), slot)[0]
    evidence = Inside(beyond, got.item(index), ideal.item(index))
    if beyond:
        return at.found("overflow", evidence, _WIDEN, "scale these values down")
    if (
        has_trait(at.node, "squares")
        and finite_magnitudes(at.origin.inputs[0]).max() ** 2 < emulation.inner.smallest_normal
    ):
        return at.found("underflow", evidence, _WIDEN, "scale these values up")
    return replace(at.found("absorption", evidence, _WIDEN), is_fault=at.stands_out)


def _squared(at: Inquiry) -> Finding | None:
    """It squares its input in float32, where the result itself would fit."""
    largest = float(finite_magnitudes(at.origin.inputs[0]).max(initial=0)) if has_trait(at.node, "squares") else 1.0
    if FLOAT32.smallest_normal**0.5 <= largest <= FLOAT32.largest**0.5:
        return None
    remedy = "divide by the largest magnitude before this node"
    return at.found("overflow" if largest > 1 else "underflow", Squared(largest), remedy)


def _missed(at: Inquiry, slot: int, got: Array, ideal: Array) -> Finding | None:
    index = at.element_that_matters(distances(got, ideal), slot)[0]
    apart = float(ulps(got[index], ideal[index], at.format))
    miss = Miss(got.item(index), ideal.item(index), apart)
    if apart <= thresholds.KERNEL_ULPS:
        return None
    if abs(miss.got - miss.ideal) <= thresholds.KERNEL_CONDITION * _moved_by_a_rounding(at, slot, index):
        return None
    terms = terms_of(at.node, at.origin.inputs, ideal)
    if apart <= terms:
        remedy = "sum in two stages (reshape, then reduce twice), or in float64"
        return at.found("absorption", replace(miss, terms=terms), remedy)
    return at.found("kernel", miss, *_AVOID_IT)


def _moved_by_a_rounding(at: Inquiry, slot: int, index: tuple[int, ...]) -> float:
    """An ill-conditioned operator moves as far as its kernel missed, for noise of one rounding on its inputs."""
    rng, exact, moved = np.random.default_rng(0), at.origin.outputs[slot], 0.0
    noise = min(FLOAT32.unit_roundoff, at.format.unit_roundoff)
    for _ in range(3):
        shaken = [x * (1 + noise * rng.normal(size=x.shape)) if is_float(x) else x for x in at.origin.inputs]
        result = at.rerun(Variant.EXACT, shaken)
        if result and np.shape(result[slot]) == np.shape(exact) and is_float(exact):
            moved = max(moved, abs(float(result[slot][index]) - float(exact[index])))
    return moved
