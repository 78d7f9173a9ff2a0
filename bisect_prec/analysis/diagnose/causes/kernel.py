"""Kernel: the operator's implementation does worse than its format explains, and an exact operator cures it.

Where the kernel overflows, underflows or absorbs inside, the finding has that name. That is a limit of the format, so
the same kernel must be right in float32, and a kernel that works in 16 bits must be able to miss as far.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ....backends.emulated.engine import Variant
from ....backends.emulated.inside import Inner, flushed
from ....backends.emulated.saturating import may_saturate
from ....backends.targets.nearest import apart, nearest_kernel
from ....base import thresholds
from ....base.numerics.error import are_real, as_tensor, distances, finite_magnitudes, ulps
from ....base.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Array, Format, is_float
from ....base.phrases import instead_of, number
from ....graph.model import Model, Value
from ....reference.formulas import formula_of
from ....reference.registry import has_trait, terms_of
from ...wording.causes import REPORT_IT, pair
from ..cure import Cure, Results
from ..finding import Evidence, Finding
from ..inquiry import Inquiry

_OTHER_OPERATORS = "write this step with other operators"
_AVOID_IT = (_OTHER_OPERATORS, REPORT_IT)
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

    format: Format
    beyond: Inner | None
    got: Any
    ideal: Any

    def sentence(self, finding: Finding) -> str:
        why = "its squares underflow" if finding.cause == "underflow" else "its totals drop the small terms' digits"
        if self.beyond:
            why = f"its largest {self.beyond.means} of {number(self.beyond.value)} overflows"
        gives = instead_of(self.got, self.ideal) if isinstance(self.got, float) else f"{self.got} for {self.ideal}"
        return f"Its kernel works in {self.format.name}, where {why}. One result is {gives}."


@dataclass(frozen=True)
class Flushed(OfTheKernel):
    got: float
    ideal: float

    def sentence(self, finding: Finding) -> str:
        limit = number(finding.format.smallest_normal)
        return f"Its kernel takes values under {limit} for zero, so it gives {instead_of(self.got, self.ideal)}."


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
    is_right_when_wide: bool | None = None
    """None unless the format is narrower than float32."""

    def sentence(self, finding: Finding) -> str:
        op, (got, ideal) = finding.node.op, pair(self.got, self.ideal)
        away = ""
        if self.ulps is not None and np.isfinite(self.ulps):
            away = f", {number(self.ulps)} steps of {finding.format.name} away"
        if self.terms:
            adds = f"{op} adds {self.terms:,} terms to a growing float32 total"
            return f"{adds}, which drops their last digits: {got} for {ideal}{away}."
        text = f"onnxruntime's {op} gives {got} where a correctly rounded one gives {ideal}{away}."
        if self.is_right_when_wide is None:
            return text
        if self.is_right_when_wide:
            return f"{text} Its float32 kernel is right."
        return f"{text} Its float32 kernel is wrong too, so {finding.format.name} is not to blame."


def find(at: Inquiry) -> Finding | None:
    got, ideal = at.ripple.result, at.rerun(Variant.IDEAL) if at.effect.fails else None
    if ideal is None:
        return None
    if not got:
        return _refused(at)
    for slot, (a, b) in enumerate(zip(map(as_tensor, got), map(as_tensor, ideal), strict=True)):
        if a.shape != b.shape or not are_real(a, b):
            if (miss := _first_difference(a, b)) and at.is_cured_by(Variant.IDEAL):
                remedies = (_REDUCE_RANGE,) if may_saturate(at.node, at.origin.inputs) else _AVOID_IT
                inside = _inside(at, a, b, miss) if _is_right_when_wide(at, slot, a, b) else None
                return inside or at.found("kernel", miss, *remedies)
        elif distances(a, b).any() and at.is_cured_by(Variant.IDEAL):
            return _of_values(at, slot, a, b)
    return None


def _refused(at: Inquiry) -> Finding | None:
    if not at.ripple.raised:
        return None
    remedies = [_WIDEN] if _narrow_format(at) and at.rerun(Variant.WIDE, _as_read(at)) else [_OTHER_OPERATORS]
    if not at.case.emulation.target:  # a repro of an emulated refusal would not raise
        remedies.append(REPORT_IT)
    return at.found("kernel", Refused(at.ripple.raised.reason), *remedies)


def _of_values(at: Inquiry, slot: int, got: Array, ideal: Array) -> Finding | None:
    index = at.element_that_matters(distances(got, ideal), slot)[0]
    is_right = _is_right_when_wide(at, slot, got, ideal)
    miss = Miss(got.item(index), ideal.item(index), float(ulps(got[index], ideal[index], at.format)), 0, is_right)
    if is_right and (limit := _flushed(at, slot, got, ideal, miss) or _inside(at, got, ideal, miss)):
        return limit
    return _squared(at) or _missed(at, slot, index, ideal, miss)


def _narrow_format(at: Inquiry) -> Format | None:
    """A node that writes no floats has the model's format inside."""
    fmt = at.format if any(map(is_float, at.origin.outputs)) else at.case.format
    return fmt if fmt in (FLOAT16, BFLOAT16) else None


def _as_read(at: Inquiry) -> list[Value]:
    return at.case.emulation.all_read(at.node, at.origin.inputs)


def _is_right_when_wide(at: Inquiry, slot: int, got: Array, ideal: Array) -> bool | None:
    """The same backend's float32 kernel, on the same 16-bit inputs."""
    wide = at.rerun(Variant.WIDE, _as_read(at)) if _narrow_format(at) else None
    if not wide:
        return None
    result = at.format.round(wide[slot]) if is_float(wide[slot]) else as_tensor(wide[slot])
    return apart(result, ideal) < thresholds.CURED * apart(got, ideal)


def _first_difference(got: Array, ideal: Array) -> Miss | None:
    if got.shape != ideal.shape:
        return Miss(f"shape {list(got.shape)}", f"shape {list(ideal.shape)}")
    differs = np.flatnonzero(got != ideal)
    return Miss(got.item(differs[0]), ideal.item(differs[0])) if differs.size else None


def _flushed(at: Inquiry, slot: int, got: Array, ideal: Array, miss: Miss) -> Finding | None:
    result = at.rerun(Variant.IDEAL, [flushed(x, at.format) if is_float(x) else x for x in _as_read(at)])
    if result and apart(flushed(result[slot], at.format), got) < thresholds.CURED * apart(ideal, got):
        return at.found("underflow", Flushed(miss.got, miss.ideal), _WIDEN, "scale these values up")
    return None


def _inside(at: Inquiry, got: Array, ideal: Array, miss: Miss) -> Finding | None:
    """A value of its formula left the format, or its sums lost their small terms."""
    fmt = _narrow_format(at)
    assert fmt
    if formula_of(at.node):
        nearest = nearest_kernel(at.node, _as_read(at), got, fmt, at.case.emulation.target)
        if nearest is None or apart(got, ideal) > thresholds.TRIAL_SLACK * apart(nearest.result, ideal):
            return None
        # An overflow leaves infinities, or zeros where something was divided by them.
        is_alike = apart(nearest.result, got) < thresholds.CURED * apart(ideal, got) or not np.isfinite(got).all()
        if nearest.beyond and is_alike:
            evidence = Inside(fmt, nearest.beyond, miss.got, miss.ideal)
            return at.found("overflow", evidence, _WIDEN, "scale these values down")
    elif not (miss.ulps and miss.ulps <= terms_of(at.node, at.origin.inputs, ideal)):
        return None
    if not (is_float(got) and np.isfinite(miss.got)):
        return None
    evidence, largest = Inside(fmt, None, miss.got, miss.ideal), finite_magnitudes(at.origin.inputs[0]).max()
    if has_trait(at.node, "squares") and largest**2 < at.format.smallest_normal:
        return at.found("underflow", evidence, _WIDEN, "scale these values up")
    return replace(at.found("absorption", evidence, _WIDEN), is_fault=at.stands_out)


def _squared(at: Inquiry) -> Finding | None:
    """It squares its input in float32, where the result itself would fit."""
    largest = float(finite_magnitudes(at.origin.inputs[0]).max(initial=0)) if has_trait(at.node, "squares") else 1.0
    if FLOAT32.smallest_normal**0.5 <= largest <= FLOAT32.largest**0.5:
        return None
    remedy = "divide by the largest magnitude before this node"
    return at.found("overflow" if largest > 1 else "underflow", Squared(largest), remedy)


def _missed(at: Inquiry, slot: int, index: tuple[int, ...], ideal: Array, miss: Miss) -> Finding | None:
    assert miss.ulps is not None
    if miss.ulps <= thresholds.KERNEL_ULPS:
        return None
    if abs(miss.got - miss.ideal) <= thresholds.KERNEL_CONDITION * _moved_by_a_rounding(at, slot, index):
        return None
    if miss.is_right_when_wide:
        return at.found("kernel", miss, _WIDEN, REPORT_IT)
    # Each term can cost a float32 total one of its own ULPs.
    terms = terms_of(at.node, at.origin.inputs, ideal)
    if miss.ulps <= terms * min(FLOAT32.unit_roundoff / at.format.unit_roundoff, 1):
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
