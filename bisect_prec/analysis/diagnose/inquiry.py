"""One node under suspicion, and the runs that the causes can ask for. Each is made once, when it is needed."""

from functools import cached_property

import numpy as np

from ...backends.emulated.engine import Gridded, Rounding, Variant
from ...base import thresholds
from ...base.numerics.error import unravel
from ...base.numerics.formats import TF32, Array, Format, is_float
from ...base.numerics.grid import Grid
from ...graph.evaluate import Engine, Step
from ...graph.model import Node, Value, Values
from ...graph.roles import writes_codes
from ...judge.judgement import Outcome
from ...judge.soundness import Limits
from ...report import Cause
from ..case import Case
from ..locate.bisect import Prober
from ..oracles.original.sides import Sides
from ..wording.causes import NO_TF32
from .finding import Evidence, Finding, Magnifier
from .ripple import Pinned, Pins
from .sensitivity import Passage, Sensitivity, Target


class Inquiry:
    def __init__(self, prober: Prober, node: Node) -> None:
        self.case, self.node, self.whole = prober.case, node, prober.whole
        self.case.progress("Finding the cause", 0, None)
        self._start = prober.run_to(prober.place_of(node) - 1)
        self._before, self._plan = prober.plan.up_to(node.index - 1), prober.plan.up_to(node.index)
        self.ripple = ripple = prober.ripple(node)
        self.effect = (
            self.case.assess(ripple.outputs, ripple.baseline) if ripple.outputs else Outcome({}, None, ripple.raised)
        )
        """Of this node's rounding alone."""
        self._cures: dict[Variant, bool] = {}
        if len(ripple.changes) > 1 and self._sensitivity:
            # The iteration that changed most may not lead to the element that fails. An infinite change always counts.
            weights = {trip: passage.after for trip, passage in self._sensitivity.at_origin.items()}
            trip = max(ripple.changes, key=lambda trip: ripple.changes[trip] * (weights.get(trip) or 1e-300))
            if trip != self.origin.iteration:
                self.ripple = prober.ripple(node, trip)

    @property
    def origin(self) -> Step:
        assert self.ripple.origin
        return self.ripple.origin

    def found(self, cause: Cause, evidence: Evidence, *remedies: str, magnified: bool = False) -> Finding:
        magnifier = self.magnifier if magnified else None
        if self.format is TF32:
            remedies = (NO_TF32, *(remedy for remedy in remedies if remedy != NO_TF32))
        iteration = self.ripple.origin.iteration if self.ripple.origin else ()
        return Finding(cause, self.node, self.format, evidence, remedies, magnifier, iteration)

    def is_cured_by(self, variant: Variant) -> bool:
        """Whether most of the effect is gone when the node runs in this other way."""
        if variant not in self._cures:
            self.case.progress("Finding the cause", len(self._cures), None)
            self._cures[variant] = self.is_cure(self.run_as([self.node], variant))
        return self._cures[variant]

    def run_as(self, nodes: list[Node], variant: Variant) -> Outcome:
        """With the node, and any that follow it, run in this other way."""
        return self.case.run(self._plan.up_to(nodes[-1].index).but(nodes, variant), self._start, self.ripple.baseline)

    def is_cured_by_pinning(self, pins: Pins) -> bool:
        rule, start = self.case.rule(self._plan), self._start.copy()
        return self.is_cure(
            self.case.attempt(lambda: start.finish(lambda n: Pinned(rule(n), pins)), self.ripple.baseline)
        )

    def run_on(self, engine: Engine, baseline: Values | None = None) -> Outcome:
        """With this engine for the node, and against the run without its rounding."""
        rule, start = self.case.rule(self._plan), self._start.copy()
        # A DequantizeLinear goes with its quantiser, and must not round either.
        rest = self.case.rule(self._plan.but([self.node], Variant.EXACT)) if writes_codes(self.node) else rule
        return self.case.attempt(
            lambda: start.finish(lambda n: engine if n is self.node else rest(n)), baseline or self.ripple.baseline
        )

    def is_cure(self, outcome: Outcome) -> bool:
        return outcome.size < thresholds.CURED * self.effect.size

    def rerun(self, variant: Variant, inputs: list[Value] | None = None) -> list[Value] | None:
        """The node alone. None if the operator refuses these inputs."""
        engine = self.case.rule(self._plan.but([self.node], variant))(self.node)
        try:
            with np.errstate(all="ignore"):
                return engine.run(self.node, inputs or self.origin.inputs, self.origin.iteration)
        except Exception:
            return None

    @cached_property
    def roundings(self) -> list[Rounding]:
        return list(self.case.emulation.roundings(self.origin)) if self.ripple.origin else []

    @cached_property
    def grids(self) -> list[Gridded]:
        emulation, node = self.case.emulation, self.node
        again = []
        # Once the writer of a tensor is cured, it is the reader that puts it on its grid.
        for slot, (name, value) in enumerate(zip(node.inputs, self.origin.inputs, strict=True)):
            is_computed = name in self.case.model.producer and is_float(value) and not self.case.oracle.inside(node)
            grid = emulation.precision.reads(node, slot) if is_computed else None
            if isinstance(grid, Grid) and np.any(emulation.as_read(node, slot, value) != value):
                again.append(Gridded(name, value, grid, node, slot, False, "input"))
        return [*again, *emulation.grids(self.origin)]

    @cached_property
    def sides(self) -> Sides | None:
        """The node beside the original model's, where they differ."""
        return Sides.of(self.node, self.case.model, self.case.oracle, self.case.emulation.reference)

    @cached_property
    def format(self) -> Format:
        return max((r.format for r in self.roundings), key=lambda fmt: fmt.unit_roundoff, default=self.case.format)

    @cached_property
    def size_in_roundings(self) -> float:
        """The effect, over that of one rounding of the outputs, as the judge sees both."""
        baseline, step = self.ripple.baseline, 1 + roundoff_of(self.case)
        once = self.case.assess(
            {name: np.asarray(x * step) if is_float(x) else x for name, x in baseline.items()}, baseline
        )
        return self.effect.ratio / once.ratio if once.ratio else thresholds.BROKEN_WHOLE * self._plainly.ratio

    @cached_property
    def _plainly(self) -> Outcome:
        return judged_plainly(self.case, self.effect, self.ripple.baseline)

    @property
    def stands_out(self) -> bool:
        """Whether it is a fault: it breaks the outputs alone, or is far from ordinary and most of the error."""
        is_most = self.effect.l2**2 >= thresholds.MOST_OF_THE_ERROR * self.whole.l2**2
        return self.effect.fails and (
            self._plainly.fails or (is_most and self.size_in_roundings >= thresholds.ORDINARY_NODE)
        )

    @cached_property
    def reads_are_guilty(self) -> bool:
        """Whether the harm is done before the node's result is rounded."""
        return not self.is_cured_by(Variant.EXACT_WRITES)

    @cached_property
    def _sensitivity(self) -> Sensitivity | None:
        name = self.effect.worst_output
        worst = self.effect.judgements[name].worst if name else None
        if self.ripple.first_nan:
            nan, iteration = self.ripple.first_nan
            target = Target(nan.position, reader=(nan.node, iteration))
        elif worst:
            target = Target(worst.position, name)
        else:
            return None
        return Sensitivity(self.case, self._start, self.case.rule(self._before), self.node, target)

    @property
    def _passage(self) -> Passage | None:
        return self._sensitivity.at_origin.get(self.origin.iteration) if self._sensitivity else None

    @cached_property
    def magnifier(self) -> Magnifier | None:
        """Of the node's float rounding. None if no one node stands out."""
        if not self._passage:
            return None
        # A kernel's own roundings are magnified by its operator, as those of its inputs are.
        return self.magnifier_of(
            self.format.unit_roundoff, self.reads_are_guilty or self._cures.get(Variant.IDEAL, False)
        )

    def magnifier_of(self, roundoff: float, is_inside: bool) -> Magnifier | None:
        """Of a rounding of this relative size, which may be far finer than the model's usual one."""
        if not (self._sensitivity and self._passage):
            return None
        roundings = self.size_in_roundings * max(roundoff_of(self.case) / roundoff, 1)
        return self._sensitivity.magnifier(self._passage, roundings, is_inside)

    def element_that_matters(
        self, errors: Array, slot: int = 0, is_output: bool = True
    ) -> tuple[tuple[int, ...], float]:
        """Where these errors of a tensor move the failing element most, and by how much."""
        known = self._passage
        cotangent = (known.outputs if is_output else known.inputs)[slot] if known else None
        with np.errstate(all="ignore"):
            moves = (
                np.fmax(np.abs(cotangent * errors), 0)
                if cotangent is not None and cotangent.shape == errors.shape
                else 0 * errors
            )
        index = unravel(int(np.argmax(moves if np.any(moves > 0) else errors)), errors.shape)
        return index, float(np.fmax(moves[index], 0))


def roundoff_of(case: Case) -> float:
    facts = case.backend.facts
    return thresholds.GRID_ROUNDOFF if facts.on_grids else facts.usual_format.unit_roundoff


def judged_plainly(case: Case, outcome: Outcome, baseline: Values | None = None) -> Outcome:
    """By the default verdict, at more than the noise of a sound network. A user's tolerance can be far tighter."""
    return outcome if outcome.outputs is None else case.assess_plainly(outcome.outputs, plain_limits(case), baseline)


def plain_limits(case: Case) -> Limits:
    unit = roundoff_of(case)
    return Limits(
        min(thresholds.BROKEN_WHOLE * unit, thresholds.BROKEN_WHOLE_AT_MOST),
        min(thresholds.BROKEN_PART * unit, thresholds.BROKEN_PART_AT_MOST),
    )
