"""Judging a run's outputs against the reference's."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..base import thresholds
from ..base.numerics.error import are_real, as_tensor, finite_magnitudes, unravel
from ..base.numerics.formats import Array, is_float, widen
from ..base.phrases import shape_text
from ..errors import InputError
from ..graph.model import Values
from . import soundness
from .elementwise import Tolerance, size_at_scale
from .expected import Basis, Expected, Standard
from .groups import compares_rows, measured_in_groups
from .judgement import BEYOND, Excused, Judgement, Outcome, Totals, Worst
from .losses import Quantities, Zeros, ruined_probabilities
from .matching import matched
from .metrics.elementwise import ELEMENTWISE
from .metrics.joint import Joint
from .metrics.l2 import L2
from .metrics.metric import Measured, Metric, WholeOutput
from .metrics.pair import Pair, as_rows
from .soundness import Limits


@dataclass(frozen=True)
class Judge:
    outputs: Mapping[str, tuple[Metric, ...]]
    """The outputs that count, each with its metrics. One with none gets the default verdict."""
    limits: Limits
    tolerance: Tolerance
    per_output: Mapping[str, Tolerance] = field(default_factory=dict)
    inner: tuple[Metric, ...] = ()
    """For a tensor that is no output of the model."""
    inner_l2_limit: float | None = None
    """Set if a node crosses by its relative L2 error, and not element by element."""
    unordered: bool = False
    bases: Mapping[str, Basis] = field(default_factory=dict)
    by_step: bool = False
    group: int | None = None
    """Each so many rows belong together."""
    _standards: deque[Standard] = field(default_factory=deque, init=False, repr=False, compare=False)
    """The latest: of the reference, and of the baseline of a counterfactual."""

    def of_steps(self, by_step: bool = True) -> "Judge":
        """Good steps must not dilute a bad one. A metric of classes has one choice in a step, and stays a mean."""

        def changed(metric: Metric) -> Metric:
            return replace(metric, by_step=by_step and not metric.needs_classes)

        outputs = {name: tuple(map(changed, metrics)) for name, metrics in self.outputs.items()}
        return replace(self, outputs=outputs, by_step=by_step)

    def tolerance_for(self, tensor: str) -> Tolerance:
        return self.per_output.get(tensor, self.tolerance)

    def on(self, tensors: Sequence[str]) -> "Judge":
        """For a piece of the model, with these outputs. A script must be able to apply it with numpy alone."""

        def fits(metric: Metric) -> bool:
            return metric.fits_a_script and not (self.group and metric.needs_classes)

        own = {name: metrics for name, metrics in self.outputs.items() if all(map(fits, metrics))}
        bases = {name: basis for name, basis in self.bases.items() if name in own}
        return replace(self, outputs={n: own.get(n, self.inner) for n in tensors}, unordered=False, bases=bases)

    def of_crossing(self, tensor: str) -> "Judge":
        """For a piece of the model that ends at this tensor, and fails if the tensor crosses."""
        metric = ELEMENTWISE if self.inner_l2_limit is None else L2(self.inner_l2_limit)
        judge = replace(self, outputs={tensor: (metric,)}, unordered=False, bases={})
        if tensor in self.bases:
            return replace(judge, bases={tensor: judge._basis_at(tensor, self.bases[tensor].size, np.empty(0))})
        return judge

    def plain(self, limits: Limits, expected: Expected) -> "Judge":
        """The default verdict at these limits, whatever the user chose."""
        bases = {name: basis for name, basis in self.bases.items() if not self.outputs.get(name)}
        return replace(self, outputs=dict.fromkeys(self.outputs, ()), limits=limits, bases=bases).based_on([expected])

    def based_on(self, batches: Sequence[Expected]) -> "Judge":
        """Fix the bases that are not fixed yet."""
        missing = {name: self._basis(name, batches) for name in self.outputs if name not in self.bases}
        return replace(self, bases={**missing, **self.bases})

    def _basis(self, name: str, batches: Sequence[Expected]) -> Basis:
        parts, metrics = [batch.tensor(name) for batch in batches], self.outputs[name]
        if not is_float(parts[0]):
            return self._basis_at(name, 1.0, np.empty(0))
        if (needs := self.needing_classes(name, parts[0].shape)) and parts[0].shape[-1:] in ((), (1,)):
            raise no_classes(needs[0], name, parts[0].shape)
        alike = len({part.shape[1:] for part in parts}) == 1
        values = np.concatenate([np.atleast_1d(part) if alike else part.ravel() for part in parts])
        basis = self._basis_at(name, size_at_scale(values, batches[0].scales.terms.get(name)), values)
        if metrics:
            return basis
        top = 1.0 if name in batches[0].scales.floors else min(finite_magnitudes(values).max(initial=0), 1.0)
        unit = 2.0 ** int(np.frexp(top)[1])
        tables = [batch.table(name, unit) for batch in batches]
        population = soundness.population_of(tables, self.limits)
        return basis._replace(unit=unit, population=population, quantities=Quantities.of(tables, self.limits))

    def needing_classes(self, name: str, shape: tuple[int, ...]) -> list[Metric]:
        """The metrics of this output that take its last axis for classes."""
        return [m for m in self.outputs[name] if m.needs_classes and not compares_rows(m, shape, self.group)]

    def _basis_at(self, name: str, size: float, values: Array) -> Basis:
        whole = WholeOutput(values, size, self.tolerance_for(name))
        return Basis(size, {metric: metric.constants(whole) for metric in self.outputs[name]})

    def outcome(self, outputs: Values, expected: Expected) -> Outcome:
        """The bases must be fixed."""
        got = {name: expected.real(outputs[name]) for name in self.outputs}
        if self.unordered:
            got = matched(got, {name: expected.tensor(name) for name in self.outputs})
        got = {name: widen(as_tensor(value)) for name, value in got.items()}
        with np.errstate(all="ignore"):
            jointly = self._jointly(got, expected)
            return Outcome({n: jointly.get(n) or self._judge(n, x, expected) for n, x in got.items()}, outputs)

    def _jointly(self, got: Values, expected: Expected) -> dict[str, Judgement]:
        """Such a metric alone decides for its outputs, even where their shapes or labels differ."""
        chosen = {name: m for name, metrics in self.outputs.items() for m in metrics if isinstance(m, Joint)}
        if not chosen:
            return {}
        reference = {name: expected.tensor(name) for name in got}
        errors = {metric: metric.errors(got, reference) for metric in set(chosen.values())}
        return {name: _by_errors(metric, errors[metric], got[name], reference[name]) for name, metric in chosen.items()}

    def _judge(self, name: str, got: Array, expected: Expected) -> Judgement:
        reference, metrics = expected.tensor(name), self.outputs[name]
        shapes, counted = (got.shape, reference.shape), expected.counted(reference.shape)
        if got.shape != reference.shape:
            wrong, rows = max(reference.size, 1), np.full(len(as_rows(reference)), np.inf)
            return Judgement(metrics, shapes, False, rows, Totals(wrong, wrong, np.inf, wrong), wrong, None, BEYOND**4)
        if are_real(got, reference):
            standard = self._standard(name, expected)
            pair = standard.beside(got)
            return self._by_metrics(name, pair) if metrics else self._by_default(name, pair, standard, expected)
        unequal = np.asarray(got != reference) & counted
        wrong, rows = int(unequal.sum()), np.where(as_rows(unequal).any(1), np.inf, 0)
        worst, count = _worst(np.where(unequal, np.inf, 0), got, reference), int(counted.sum())
        return Judgement(
            metrics, shapes, False, rows, Totals(count, count, wrong, count), wrong, worst, wrong * BEYOND**2
        )

    def _standard(self, name: str, expected: Expected) -> Standard:
        basis, held = self.bases[name], self._standards
        standard = next((each for each in held if each.is_of(expected, name, basis)), None)
        if standard is None:
            standard = Standard(expected, name, basis)
            held.append(standard)
            if len(held) > 2 * len(self.outputs):
                held.popleft()
        return standard

    def _by_default(self, name: str, pair: Pair, standard: Standard, expected: Expected) -> Judgement:
        basis, table = self.bases[name], standard.table
        distance = pair.distance if basis.unit == 1 else pair.distance / basis.unit
        found = soundness.assess(distance, table, standard.yardsticks, self.limits)
        part = found.tally.part
        worst = _element(part.ratio, part.position, pair.got, pair.reference) if pair.got.size else None
        zeros = excused = None
        if basis.quantities and basis.quantities.fits(table):
            zeros, lost = Zeros.of(pair.got, table, basis.quantities)
            if zeros.ratio > 1 >= part.ratio:
                worst = _largest(lost, pair)
        if table.floors is not None and name not in expected.scales.cancelled:
            ruined = ruined_probabilities(distance, table)
            lost_values = pair.magnitude[ruined]
            excused = Excused(lost_values.size, int((lost_values > thresholds.LOST_FROM).sum()), _largest(ruined, pair))
        return Judgement(
            (),
            (pair.got.shape, pair.got.shape),
            is_real=True,
            row_ratios=found.by_row,
            totals=_totals(pair),
            outside=int(np.count_nonzero(self._element_ratios(name, pair) > 1)),
            worst=worst,
            excess=sum(map(_excess, found.ratios)),
            tally=found.tally._replace(by_step=self.by_step),
            needed_atol=_needed_atol(pair, self.tolerance_for(name).rtol),
            zeros=zeros,
            excused=excused,
        )

    def _by_metrics(self, name: str, pair: Pair) -> Judgement:
        metrics, constants = self.outputs[name], self.bases[name].constants
        measured = {metric: self._measured(metric, pair, constants[metric]) for metric in metrics}
        row_ratios = np.min([each.row_ratios for each in measured.values()], axis=0)
        by_element = [each.element_ratios for each in measured.values() if each.element_ratios is not None]
        # A pooled metric names no element, so the one that is shown is the worst by --rtol and --atol.
        elements = np.minimum.reduce(by_element) if by_element else self._element_ratios(name, pair)
        return Judgement(
            metrics,
            (pair.got.shape, pair.got.shape),
            is_real=True,
            row_ratios=row_ratios,
            totals=_totals(pair),
            outside=int(np.count_nonzero(elements > 1)),
            worst=_worst(elements, pair.got, pair.reference),
            excess=_excess(elements if by_element else row_ratios),
            figures={metric: each.figure for metric, each in measured.items()},
        )

    def _measured(self, metric: Metric, pair: Pair, constants: tuple[Any, ...]) -> Measured:
        if self.group and compares_rows(metric, pair.got.shape, self.group):
            return measured_in_groups(metric, pair, self.group)
        return metric.measure(pair, constants)

    def _element_ratios(self, name: str, pair: Pair) -> Array:
        tolerance = self.tolerance_for(name)
        return ELEMENTWISE.errors(pair, tolerance.rtol, tolerance.atol_for(self.bases[name].size))


def _by_errors(metric: Metric, errors: Array, got: Array, reference: Array) -> Judgement:
    """The errors are of each row, if there are as many. Otherwise the worst stands for all."""
    rows, worst, size = len(as_rows(reference)), float(errors.max(initial=0)), max(reference.size, 1)
    is_by_row = rows and len(errors) == rows
    row_ratios = metric.ratios(as_rows(errors).max(1, initial=0) if is_by_row else np.full(max(rows, 1), worst))
    if got.shape != reference.shape:
        totals = Totals(size, size, np.inf, size)
    elif are_real(got, reference) and reference.size:
        totals = _totals(Pair(np.asarray(got, np.float64), np.asarray(reference, np.float64)))
    else:
        totals = Totals(size, size, int(np.sum(got != reference)), size)
    shapes = reference.shape, reference.shape
    return Judgement((metric,), shapes, True, row_ratios, totals, 0, None, _excess(row_ratios), {metric: worst})


def no_classes(metric: Metric, output: str, shape: tuple[int, ...]) -> InputError:
    return InputError(
        f"{metric.name} needs classes along the last axis, and {output} {shape_text(shape)} has none. "
        "To compare each N rows with one another, add --group N. "
        f"Or choose another metric, or name the outputs that it is for: --metric 'GLOB={metric.name}'."
    )


def _needed_atol(pair: Pair, rtol: float) -> float:
    beyond = -rtol * pair.magnitude
    beyond += pair.distance
    return float(beyond.max(initial=0))


def _excess(element_ratios: Array) -> float:
    return float(((np.minimum(element_ratios[element_ratios > 1], BEYOND) - 1) ** 2).sum())


def _worst(element_ratios: Array, got: Array, reference: Array) -> Worst | None:
    if not got.size:
        return None
    at = int(element_ratios.argmax())
    return _element(float(element_ratios.flat[at]), unravel(at, got.shape), got, reference)


def _element(ratio: float, position: tuple[int, ...], got: Array, reference: Array) -> Worst:
    return Worst(ratio, position, got.item(position), reference.item(position))


def _largest(among: Array, pair: Pair) -> Worst | None:
    """It is no failure by itself, so it ranks at the limit: over the elements that pass, and under those that fail."""
    if not among.any():
        return None
    at = int(np.where(among, pair.magnitude, 0).argmax())
    return _element(1.0, unravel(at, among.shape), pair.got, pair.reference)


def _totals(pair: Pair) -> Totals:
    noise, signal = (float(np.einsum("i,i", x.ravel(), x.ravel())) for x in (pair.distance, pair.magnitude))
    compared = pair.counted & np.isfinite(pair.reference)
    return Totals(int(np.count_nonzero(pair.counted)), int(np.count_nonzero(compared)), noise, signal)
