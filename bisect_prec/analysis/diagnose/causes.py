"""Why a node's rounding breaks the outputs: one small test for each cause, in the order of their precedence.

A mechanism is blamed only if taking it away takes away most of the node's effect. So an overflow that is
present but harmless does not lead. To add a cause, add a test to `_TESTS` and its sentence to `wording/`.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ...backends.emulated.engine import Rounding, Variant
from ...base.numerics.error import distances, finite_magnitudes, unravel
from ...base.numerics.formats import Array, is_float, widen
from ...base.search.boundary import find_boundary
from ...graph.model import Node
from ...reference.registry import has_trait
from ..locate.bisect import Prober
from .finding import Absorbed, Finding, Flipped, Grown, Lost, Ordinary, Remedy
from .grids import quantization
from .inquiry import Inquiry
from .kernel import kernel
from .ripple import operands_at
from .segments import segment

# A term this much smaller than the other loses five bits in their sum.
_SWAMPED = 32
_UNLIMITED = Variant.NO_OVERFLOW | Variant.NO_UNDERFLOW


def diagnose(prober: Prober, node: Node) -> Finding:
    inquiry = Inquiry(prober, node)
    findings = (test(inquiry) for test in (_TESTS if inquiry.ripple.origin else ()))
    noise = inquiry.found("accumulation", Ordinary(), "loosen", "widen_leaders")
    return next(filter(None, findings), replace(noise, is_fault=False))


def overflow(at: Inquiry) -> Finding | None:
    def beyond(rounding: Rounding) -> Array:
        fmt = rounding.format
        return np.asarray(finite_magnitudes(rounding.values) >= fmt.largest + fmt.spacing(fmt.largest) / 2)

    rounding = next((rounding for rounding in at.roundings if beyond(rounding).any()), None)
    if not (rounding and at.effect.fails and at.is_cured_by(Variant.NO_OVERFLOW)):
        return None
    lost = _lost(at, rounding, unravel(int(finite_magnitudes(rounding.values).argmax()), rounding.values.shape))
    then = at.ripple.raised or (at.ripple.first_nan[0] if at.ripple.first_nan else at.ripple.first_swallow)
    is_mask = rounding.role == "weight" and lost.value <= -1e8
    return at.found("overflow", lost._replace(then=then), "fit_mask" if is_mask else "scale_down", "widen")


@np.errstate(invalid="ignore")
def underflow(at: Inquiry) -> Finding | None:
    def below(rounding: Rounding) -> Array:
        return np.asarray(_errors(rounding) * (finite_magnitudes(rounding.values) < rounding.format.smallest_normal))

    candidates = [rounding for rounding in at.roundings if below(rounding).any()]
    if not (candidates and at.effect.fails and at.is_cured_by(_UNLIMITED)):
        return None
    rounding, index = _most_harmful(at, candidates, below)
    nan = at.ripple.first_nan
    found = at.found("underflow", _lost(at, rounding, index)._replace(then=nan and nan[0]))
    remedy: Remedy = "raise_constant" if rounding.role == "weight" and rounding.values.size == 1 else "scale_up"
    is_logged = any(reader.op == "Log" for reader in at.case.model.consumers.get(rounding.tensor, ()))
    return replace(found, remedies=("log_domain",) if is_logged and remedy == "scale_up" else (remedy, "widen"))


def discontinuity(at: Inquiry) -> Finding | None:
    ripple, flips = at.ripple, list(at.ripple.flips)

    def is_cured_up_to(last: int) -> bool:
        return at.is_cured_by_pinning({key: x for key, x in ripple.unflipped.items() if key[0] in flips[: last + 1]})

    if not (at.effect.fails and (is_cured_up_to(len(flips)) if flips else ripple.raised)):
        return None
    # Of several flips, the one that matters is the one whose pinning brings the cure.
    flip = ripple.flips[flips[find_boundary(is_cured_up_to, -1, len(flips) - 1)[1]]] if flips else None
    if flip and flip.node is at.node:
        flip = flip._replace(operands=tuple((float(at.format.round(np.array(x))), x) for _, x in flip.operands))
    found = at.found("discontinuity", Flipped(flip, ripple.raised), "integers", "accept_ties")
    return replace(found, is_fault=at.stands_out)


def cancellation(at: Inquiry) -> Finding | None:
    if not (at.stands_out and at.magnifier and has_trait(at.magnifier.node, "sums")):
        return None
    return at.found("cancellation", Grown(at.size_in_roundings), "subtract_first", "widen_path", magnified=True)


def absorption(at: Inquiry) -> Finding | None:
    inputs, result = at.origin.inputs, at.ripple.result
    if not (has_trait(at.node, "adds") and result and all(map(is_float, inputs)) and result[0].size):
        return None
    terms, errors = np.abs(np.broadcast_arrays(*widen(inputs))), distances(result[0], at.origin.outputs[0])
    small, large = terms.min(0), terms.max(0)
    with np.errstate(all="ignore"):
        lost = np.where((small > 0) & (large >= _SWAMPED * small), errors / small, 0)
    index = at.element_that_matters(errors)[0] if at.stands_out else unravel(int(lost.argmax()), lost.shape)
    # One of many roundings is to blame only where the small terms are lost as a rule.
    if not (lost[index] if at.stands_out else np.median(lost) >= 0.25):
        return None
    evidence = Absorbed(float(small[index]), float(large[index]))
    found = at.found("absorption", evidence, "small_terms_first", "widen", magnified=at.stands_out)
    return replace(found, is_fault=at.stands_out)


def representation(at: Inquiry) -> Finding | None:
    is_cast = at.node.op in ("Cast", "CastLike")
    if not (at.stands_out and (is_cast or at.reads_are_guilty)):
        return None
    given = [r for r in at.roundings if (r.role != "result" or is_cast) and _errors(r).any()]
    if not given:
        return None
    rounding, index = _most_harmful(at, given, _errors)
    lost = _lost(at, rounding, index)
    lost = lost._replace(role="input", tensor=at.node.inputs[0]) if lost.role == "result" else lost
    return at.found("representation", lost, "convert_again" if lost.by_converter else "shift", "widen", magnified=True)


def amplification(at: Inquiry) -> Finding | None:
    if not at.stands_out:
        return None
    return at.found("amplification", Grown(at.size_in_roundings), "widen_path", "reformulate", magnified=True)


_TESTS: tuple[Callable[[Inquiry], Finding | None], ...] = (
    segment, quantization, kernel, overflow, underflow, discontinuity, cancellation, absorption, representation,
    amplification,
)  # fmt: skip


@np.errstate(all="ignore")
def _errors(rounding: Rounding) -> Array:
    return distances(rounding.rounded, rounding.values)


def _most_harmful(
    at: Inquiry, roundings: list[Rounding], errors: Callable[[Rounding], Array]
) -> tuple[Rounding, tuple[int, ...]]:
    found = [(r, *at.element_that_matters(errors(r), r.slot, r.role == "result")) for r in roundings]
    rounding, index, _ = max(found, key=lambda each: each[2])
    return rounding, index


@np.errstate(all="ignore")
def _lost(at: Inquiry, rounding: Rounding, index: tuple[int, ...]) -> Lost:
    value, becomes = float(rounding.values[index]), float(rounding.rounded[index])
    operands = operands_at(at.origin, index, rounding.values.shape) if rounding.role == "result" else ()
    by_converter = becomes != float(rounding.format.round(np.array(value)))
    return Lost(rounding.role, rounding.tensor, value, becomes, operands, by_converter)
