"""The test for a kernel that does worse than its format explains."""

from dataclasses import replace

import numpy as np

from ...backends.emulated.engine import Variant
from ...backends.emulated.saturating import may_saturate
from ...base.numerics.error import are_real, as_tensor, distances, finite_magnitudes, ulps
from ...base.numerics.formats import FLOAT32, is_float
from ...reference.formulas import formula_of
from ...reference.registry import has_trait, terms_of
from .finding import Finding, Inside, Miss, Squared
from .inquiry import Inquiry

# A sound kernel rounds a few times inside.
_ULPS = 4


@np.errstate(all="ignore")
def kernel(at: Inquiry) -> Finding | None:
    got, ideal = at.ripple.result, at.rerun(Variant.IDEAL) if at.effect.fails else None
    if ideal is None:
        return None
    if not got:
        return at.found("kernel", at.ripple.raised, "other_operators", "report") if at.ripple.raised else None
    for slot, (a, b) in enumerate(zip(map(as_tensor, got), map(as_tensor, ideal), strict=True)):
        if a.shape != b.shape or not are_real(a, b):
            misses = np.ravel(a != b) if a.shape == b.shape else np.ones(1, bool)
            first = [
                x.item(int(misses.argmax())) if a.shape == b.shape else f"shape {list(x.shape)}"
                for x in (a, b)
                if misses.any()
            ]
            if first and at.is_cured_by(Variant.IDEAL):
                found = at.found("kernel", Miss(first[0], first[1]), "other_operators", "report")
                return replace(found, remedies=("reduce_range",)) if may_saturate(at.node, at.origin.inputs) else found
        elif distances(a, b).any() and at.is_cured_by(Variant.IDEAL):
            return _inside(at, slot, a, b) or _squared(at) or _missed(at, slot, a, b)
    return None


def _inside(at: Inquiry, slot: int, got: np.ndarray, ideal: np.ndarray) -> Finding | None:
    """Under --accumulate, a value of its formula left the format, or its sums lost their small terms."""
    emulation = at.case.emulation
    if not (emulation.inner and formula_of(at.node)):
        return None
    beyond = emulation.beyond_inside(at.node, at.origin.inputs)
    index = at.element_that_matters(distances(got, ideal), slot)[0]
    evidence = Inside(beyond, got.item(index), ideal.item(index))
    if beyond:
        return at.found("overflow", evidence, "widen_kernel", "scale_down")
    if (
        has_trait(at.node, "squares")
        and finite_magnitudes(at.origin.inputs[0]).max() ** 2 < emulation.inner.smallest_normal
    ):
        return at.found("underflow", evidence, "widen_kernel", "scale_up")
    return replace(at.found("absorption", evidence, "widen_kernel"), is_fault=at.stands_out)


def _squared(at: Inquiry) -> Finding | None:
    """It squares its input in float32, where the result itself would fit."""
    largest = float(finite_magnitudes(at.origin.inputs[0]).max(initial=0)) if has_trait(at.node, "squares") else 1.0
    if FLOAT32.smallest_normal**0.5 <= largest <= FLOAT32.largest**0.5:
        return None
    return at.found("overflow" if largest > 1 else "underflow", Squared(largest), "normalise_first")


def _missed(at: Inquiry, slot: int, got: np.ndarray, ideal: np.ndarray) -> Finding | None:
    index = at.element_that_matters(distances(got, ideal), slot)[0]
    miss = Miss(got.item(index), ideal.item(index), float(ulps(got[index], ideal[index], at.format)))
    assert miss.ulps is not None
    if miss.ulps <= _ULPS or abs(miss.got - miss.ideal) <= _ULPS**2 * _moved_by_a_rounding(at, slot, index):
        return None
    terms = terms_of(at.node, at.origin.inputs, ideal)
    if miss.ulps <= terms:
        return at.found("absorption", miss._replace(terms=terms), "sum_in_stages")
    return at.found("kernel", miss, "other_operators", "report")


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
