"""Why the culprit's rounding breaks the outputs.

A mechanism is blamed only if taking it away takes away most of the culprit's effect. So an overflow
that is present but harmless does not lead, and each test is one more run with one thing changed.
"""

from functools import cached_property

import numpy as np

from ..graph.evaluate import Engine, Iteration, Rule
from ..graph.model import Node, Value
from ..judge.judgement import BEYOND, Worst
from ..locate.bisect import Boundary, Prober
from ..locate.measure import quantization_of
from ..numerics.error import as_tensor, deviation, unravel
from ..numerics.formats import FLOAT64, Array, Format, is_float, widen
from ..report import Culprit
from ..subjects.subject import Rounding
from . import explain
from .explain import Explanation
from .gains import ADDITIONS, Gains
from .ripple import Change, follow

LONG_SUMS = frozenset(
    "ReduceSum ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum CumSum MatMul Gemm Einsum Conv "
    "GlobalAveragePool AveragePool".split()
)


def diagnose(prober: Prober, boundary: Boundary) -> Culprit:
    diagnosis = _Diagnosis(prober, boundary)
    found = diagnosis.explanation()
    magnifier = found.magnifier if found.magnifier is not boundary.node else None
    return Culprit(
        boundary.node.name,
        found.cause,
        found.evidence,
        found.remedy,
        magnifier=magnifier.name if magnifier else None,
        iteration=diagnosis.iteration,
        first_straw=boundary.first_straw.name if boundary.first_straw else None,
    )


class _Diagnosis:
    def __init__(self, prober: Prober, boundary: Boundary) -> None:
        self.case, self.node = prober.case, boundary.node
        self.subject = self.case.bench.emulation
        self.case.progress("Finding the cause", 0, None)
        index = self.node.index
        place = self.case.model.nodes.index(self.node)
        self.start = prober.run_to(place - 1)
        self.ripple = follow(
            self.start, self.case.up_to(index - 1), self.case.up_to(index), self.node, self.case.bench.format
        )
        self.iteration = self.ripple.origin.iteration if self.ripple.origin else ()
        outputs = self.ripple.outputs
        outcome = self.case.assess(outputs, self.ripple.baseline) if outputs else None
        self.effect = outcome.size if outcome else BEYOND**2
        """The ratio to the tolerance of what this node alone adds to the outputs."""
        self.whole = prober.whole.size
        self.ratios = outcome.ratio if outcome else np.inf, prober.whole.ratio
        probe = prober.outcome(place)
        self.is_significant = probe is None or self.effect >= probe.size / 4
        self.path: list[Change] = []
        self.worst: Worst | None = None
        if outcome:
            name = outcome.worst_output
            assert name
            self.path, self.worst = self.ripple.path_to(name), outcome.judgements[name].worst

    def explanation(self) -> Explanation:
        """The tests come in the order of the causes' precedence."""
        if self.ripple.origin is None:
            return explain.accumulation(*self.ratios, self.case.bench.format)
        if self.is_significant and self._kernel_is_at_fault():
            found = self._kernel()
        else:
            found = self._range_fault() if self.is_significant else None
        found = found or self._quantization() or self._discontinuity() or self._cancellation()
        found = found or self._absorption() or self._representation() or self._amplification()
        return found or explain.accumulation(*self.ratios, self.format)

    @cached_property
    def roundings(self) -> list[Rounding]:
        origin = self.ripple.origin
        assert origin is not None
        with np.errstate(all="ignore"):
            return list(self.subject.roundings(self.node, origin.inputs, origin.iteration))

    @cached_property
    def format(self) -> Format:
        formats = [rounding.format for rounding in self.roundings] or [self.case.bench.format]
        return max(formats, key=lambda fmt: fmt.unit_roundoff)

    def _effect_of(self, rule: Rule) -> float:
        self.case.progress("Finding the cause", 0, None)
        return self.case.attempt(lambda: self.start.copy().finish(rule), self.ripple.baseline).size

    def _is_cured_by(self, engine: Engine) -> bool:
        """Whether most of the effect is gone when `engine` runs the node."""
        return self._effect_of(self.case.up_to(self.node.index, engine)) < self.effect / 2

    @cached_property
    def _ideal_result(self) -> list[Value] | None:
        origin = self.ripple.origin
        assert origin is not None
        try:
            with np.errstate(all="ignore"):
                return self.subject.ideal().run(self.node, origin.inputs, origin.iteration)
        except Exception:  # the rounded inputs are invalid for the operator itself
            return None

    def _kernel_is_at_fault(self) -> bool:
        """Whether a correctly rounded operator would do much better."""
        ideal, got = self._ideal_result, self.ripple.origin_result
        if ideal is None or (got and all(map(_same, ideal, got))):
            return False
        return self._is_cured_by(self.subject.ideal())

    def _kernel(self) -> Explanation | None:
        """None if the kernel is only as wrong as a few roundings inside it would make it."""
        origin, got, ideal = self.ripple.origin, self.ripple.origin_result, self._ideal_result
        assert origin is not None and ideal is not None
        if not got:
            return explain.kernel_raises(self.node, str(self.ripple.raised and self.ripple.raised.reason))
        if inside := explain.overflow_inside(self.node, origin.inputs, got[0], ideal[0]):
            return inside
        miss = explain.worst_miss(got, ideal, self.format)
        if miss is None or (miss.ulps is not None and miss.ulps <= 4):
            return None
        if self._is_ill_conditioned(miss):
            return None
        if self.node.op in LONG_SUMS and is_float(origin.inputs[0]) and miss.ulps is not None:
            terms = terms_per_element(self.node, origin.inputs, ideal[0])
            if miss.ulps <= terms:
                return explain.long_sum(self.node, terms, miss)
        return explain.kernel(self.node, miss, self.format, self._gains.largest)

    def _is_ill_conditioned(self, miss: explain.Miss) -> bool:
        """Whether noise of one rounding on the inputs moves the result about as far as the kernel did."""
        origin = self.ripple.origin
        assert origin is not None
        if miss.ulps is None or not np.isfinite(miss.ulps):
            return False
        rng, noise = np.random.default_rng(0), 2.0**-24 if self.format is not FLOAT64 else FLOAT64.unit_roundoff
        moved = 0.0
        for _ in range(3):
            shaken = [x * (1 + noise * rng.normal(size=x.shape)) if is_float(x) else x for x in origin.inputs]
            with np.errstate(all="ignore"):
                result = self.case.bench.reference.run(self.node, shaken, origin.iteration)[miss.slot]
            if np.shape(result) == np.shape(origin.outputs[miss.slot]):
                moved = max(moved, abs(float(result[miss.position]) - float(origin.outputs[miss.slot][miss.position])))
        return abs(miss.got - miss.ideal) <= 16 * moved

    def _range_fault(self) -> Explanation | None:
        too_large = next((rounding for rounding in self.roundings if explain.overflowing(rounding).any()), None)
        if too_large and self._is_cured_by(self.subject.ideal(Format.without_overflow, Format.without_overflow)):
            return explain.overflow(too_large, self.path, self.ripple.raised)
        too_small = [rounding for rounding in self.roundings if explain.underflowing(rounding).any()]
        if too_small and self._is_cured_by(self.subject.ideal(_unbounded, _unbounded)):
            worst = max(too_small, key=lambda rounding: float(explain.underflowing(rounding).mean()))
            return explain.underflow(worst, self._gains.largest, self._element_that_matters(worst))
        return None

    def _element_that_matters(self, rounding: Rounding) -> tuple[int, ...] | None:
        """The magnifier's worst element, if this tensor has one in that place."""
        gain = self._gains.largest
        return _within(gain.change.index if gain else None, rounding.values)

    def _quantization(self) -> Explanation | None:
        origin = self.ripple.origin
        assert origin is not None
        fits = [fit for fit in map(quantization_of, self.subject.grids(origin)) if fit.sqnr < np.inf]
        weights_alone = self.subject.with_only_quantized_weights(self.node)
        if weights_alone and self.ripple.origin_result and not (fits and self._is_cured_by(weights_alone)):
            moved = deviation(as_tensor(self.ripple.origin_result[0]), as_tensor(origin.outputs[0]), 1.0, (1.0, 1.0))
            return explain.quantized_weights(moved.l2, self.is_significant)
        if not fits:
            return None
        return explain.quantization(min(fits, key=lambda fit: fit.sqnr), self.is_significant)

    def _discontinuity(self) -> Explanation | None:
        flips, unflipped = self.ripple.flips, self.ripple.unflipped
        if not flips:
            raised = self.ripple.raised
            return explain.stopped(raised, self.case.model.by_name[raised.node]) if raised else None
        probe = self.case.up_to(self.node.index)
        if self._effect_of(lambda node: _Pinned(probe(node), unflipped)) >= self.effect / 2:
            return None
        on_path = [change for change in self.path if any(change.node is flip.node for flip in flips)]
        return explain.discontinuity((on_path or flips)[0], self.format, self.roundings, self.ripple.raised)

    @cached_property
    def _gains(self) -> Gains:
        return Gains(self.path, self.format, self.is_significant)

    def _cancellation(self) -> Explanation | None:
        found = self._gains.cancellation()
        # A few small outputs can lose their digits while the tensor as a whole hardly moves. Every large
        # model has such elements, so they count only where this one rounding explains the failure.
        worst = self.worst
        is_alone = not self._gains.is_magnified and self.effect >= self.whole / 2
        if is_alone and worst and isinstance(worst.got, float) and worst.reference:
            found = self._gains.source_of(abs(worst.got / worst.reference - 1))
        return found and explain.cancellation(found, self.format)

    def _absorption(self) -> Explanation | None:
        origin, result = self.ripple.origin, self.ripple.origin_result
        assert origin is not None
        if self.node.op not in ADDITIONS or not result or not all(map(is_float, origin.inputs)):
            return None
        terms = np.abs(np.broadcast_arrays(*widen(origin.inputs)))
        small, large = terms.min(0), terms.max(0)
        with np.errstate(all="ignore"):
            lost = np.where((small > 0) & (large >= 32 * small), np.abs(result[0] - origin.outputs[0]) / small, 0)
        gain = self._gains.largest if self._gains.is_magnified else None
        if not lost.size:
            return None
        # Look at the element that matters. Failing that, it is the cause only where terms are lost as a rule.
        is_alone = self.worst and self.effect >= self.whole / 2
        index = _within(gain.change.index if gain else self.worst.position if self.worst and is_alone else None, lost)
        least = 32 * self.format.unit_roundoff if gain else 0.25
        if index is None or not lost[index] > (0 if gain else least):
            if np.median(lost) < least:
                return None
            index = unravel(int(lost.argmax()), lost.shape)
        return explain.absorption(float(small[index]), float(large[index]), self.format, gain)

    def _representation(self) -> Explanation | None:
        if not (self._gains.is_magnified or self.effect >= self.whole / 3):
            return None
        origin = self.ripple.origin
        assert origin is not None
        is_cast = self.node.op in ("Cast", "CastLike")
        given = [r for r in self.roundings if (r.role != "result" or is_cast) and explain.inexact(r).any()]
        if not given or not (is_cast or not self._is_cured_by(self.subject.ideal(writes=lambda _: FLOAT64))):
            return None
        # In a loop, a carried value is inexact only because this run keeps it in float64.
        given = [r for r in given if r.role == "weight" or r.tensor in self.case.model.graph.inputs] or given
        worst = max(given, key=lambda rounding: float(explain.inexact(rounding).mean()))
        if is_cast:
            worst = worst._replace(role="input", tensor=self.node.inputs[0])
        return explain.representation(worst, self._gains.largest, self._element_that_matters(worst))

    def _amplification(self) -> Explanation | None:
        if not self._gains.is_magnified:
            return None
        return explain.amplification(self._gains.largest, self._gains.overall, len(self.path), self.format)


class _Pinned:
    """An engine whose discrete results stay as they were without the culprit's rounding."""

    def __init__(self, engine: Engine, unflipped: dict[tuple[Node, Iteration], dict[int, Value]]) -> None:
        self._engine, self._unflipped = engine, unflipped

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        pinned = self._unflipped.get((node, iteration), {})
        return [pinned.get(slot, value) for slot, value in enumerate(self._engine.run(node, inputs, iteration))]


def _within(index: tuple[int, ...] | None, values: Array) -> tuple[int, ...] | None:
    fits = index is not None and len(index) == values.ndim and all(map(int.__lt__, index, values.shape))
    return index if fits else None


def _unbounded(fmt: Format) -> Format:
    return fmt.without_overflow().without_underflow()


def _same(a: Value, b: Value) -> bool:
    return isinstance(a, np.ndarray) and np.array_equal(a, b, equal_nan=is_float(a))


def terms_per_element(node: Node, inputs: list[Value], result: Value) -> int:
    if node.op == "Conv":
        return int(inputs[1][0].size)
    if node.op in ("MatMul", "Gemm", "CumSum", "Einsum"):
        return max(inputs[0].shape) if node.op != "MatMul" else inputs[0].shape[-1]
    return int(inputs[0].size // max(result.size, 1))
