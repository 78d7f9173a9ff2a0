"""Judging a run's outputs against the reference's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..base.numerics.error import are_real, as_tensor, counted_positions, distances, finite_magnitudes, ratios, unravel
from ..base.numerics.formats import Array, is_float, widen
from ..base.phrases import shape_text
from ..errors import InputError
from ..graph.model import Value, Values
from . import soundness
from .elementwise import Tolerance, size_at_scale
from .judgement import BEYOND, Judgement, Outcome, Worst
from .matching import matched
from .metrics import ELEMENTWISE, Metric, as_rows, rank_shifts, row_sums, sums_of_labels
from .population import Population
from .scales import Scales
from .soundness import Limits, Table


class Expected(NamedTuple):
    """What the outputs of one batch are judged against."""

    values: Values
    scales: Scales
    mask: Array | None = None
    rows: int | None = None
    """Set if the rows after these only fill the batch."""

    def real(self, value: Value) -> Value:
        return value if self.rows is None or value is None else value[: self.rows]

    def tensor(self, name: str) -> Array:
        return np.asarray(widen(as_tensor(self.real(self.values[name]))))

    def counted(self, shape: tuple[int, ...]) -> Array:
        return counted_positions(self.real(self.mask), shape)

    def norm_weights(self, name: str) -> Array:
        """The factors that turn a float output's errors into the terms of its relative L2 error."""
        values = widen(self.values[name])
        live = np.array(counted_positions(self.mask, values.shape) & np.isfinite(values))
        if self.rows is not None:
            live[self.rows :] = False
        return np.asarray(live / (np.linalg.norm(values[live]) or np.inf))

    def table(self, name: str, unit: float) -> Table:
        values, floors = self.tensor(name), self.real(self.scales.floor_of(name))
        return soundness.table_of(values / unit, self.counted(values.shape), None if floors is None else floors / unit)


class Basis(NamedTuple):
    """What is taken from a reference output as a whole, so that every batch of it is judged alike."""

    size: float = 1.0
    rms_size: float = 1.0
    unit: float = 1.0
    """A power of two that brings tiny values to where they can be squared."""
    ranks: Array | None = None
    population: Population | None = None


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

    def tolerance_for(self, tensor: str) -> Tolerance:
        return self.per_output.get(tensor, self.tolerance)

    def on(self, tensors: Sequence[str]) -> "Judge":
        """For a piece of the model, with these outputs. A script must be able to apply it with numpy alone."""
        own = {name: metrics for name, metrics in self.outputs.items() if not any(m.function for m in metrics)}
        bases = {name: basis for name, basis in self.bases.items() if name in own}
        return replace(self, outputs={n: own.get(n, self.inner) for n in tensors}, unordered=False, bases=bases)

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
            return Basis()
        if (needs := [m for m in metrics if m.needs_classes]) and parts[0].shape[-1:] in ((), (1,)):
            raise no_classes(needs[0], name, parts[0].shape)
        alike = len({part.shape[1:] for part in parts}) == 1
        values = np.concatenate([np.atleast_1d(part) if alike else part.ravel() for part in parts])
        size, magnitudes = size_at_scale(values, batches[0].scales.terms.get(name)), finite_magnitudes(values)
        rms = float(np.sqrt(np.mean(np.minimum(magnitudes, 1e100) ** 2))) if values.size else 0.0
        top = 1.0 if name in batches[0].scales.floors else min(magnitudes.max(initial=0), 1.0)
        unit = 2.0 ** int(np.frexp(top)[1])
        return Basis(
            size,
            max(size, min(rms, 1.0)),
            unit,
            np.sort(as_rows(values), 0) if any(metric.name == "quantile" for metric in metrics) else None,
            None if metrics else soundness.population_of([batch.table(name, unit) for batch in batches], self.limits),
        )

    def outcome(self, outputs: Values, expected: Expected) -> Outcome:
        """The bases must be fixed."""
        got = {name: expected.real(outputs[name]) for name in self.outputs}
        if self.unordered:
            got = matched(got, {name: expected.tensor(name) for name in self.outputs})
        with np.errstate(all="ignore"):
            return Outcome({name: self._judge(name, widen(as_tensor(got[name])), expected) for name in got}, outputs)

    def _judge(self, name: str, got: Array, expected: Expected) -> Judgement:
        reference, metrics = expected.tensor(name), self.outputs[name]
        shapes, counted = (got.shape, reference.shape), expected.counted(reference.shape)
        if got.shape != reference.shape:
            wrong, rows = max(reference.size, 1), np.full(len(as_rows(reference)), np.inf)
            return Judgement(metrics, shapes, False, rows, sums_of_labels(wrong, np.inf), {}, wrong, None, BEYOND**4)
        if are_real(got, reference):
            if not counted.all():
                got, reference = np.where(counted, got, 0.0), np.where(counted, reference, 0.0)
            return self._judge_reals(name, np.asarray(got, np.float64), np.asarray(reference, np.float64), expected)
        unequal = np.asarray(got != reference) & counted
        wrong, rows = int(unequal.sum()), np.where(as_rows(unequal).any(1), np.inf, 0)
        worst, sums = _worst(np.where(unequal, np.inf, 0), got, reference), sums_of_labels(int(counted.sum()), wrong)
        return Judgement(metrics, shapes, False, rows, sums, {}, wrong, worst, wrong * BEYOND**2)

    def _judge_reals(self, name: str, got: Array, reference: Array, expected: Expected) -> Judgement:
        metrics, basis, tolerance = self.outputs[name], self.bases[name], self.tolerance_for(name)
        distance, magnitude = distances(got, reference), finite_magnitudes(reference)
        elements = ratios(distance, tolerance.atol_for(basis.size) + tolerance.rtol * magnitude)
        sums = row_sums(got, reference, distance, magnitude + basis.rms_size, expected.counted(got.shape), metrics)
        shapes = got.shape, got.shape
        if not metrics:
            found = soundness.assess(
                distance / basis.unit, expected.table(name, basis.unit), basis.population, self.limits
            )
            position = found.tally.part.position
            worst = (
                Worst(found.tally.part.ratio, position, got[position].item(), reference[position].item())
                if got.size
                else None
            )
            excess = sum(map(_excess, found.ratios))
            needed = float((distance - tolerance.rtol * magnitude).max(initial=0))
            outside = int(np.count_nonzero(elements > 1))
            return Judgement(
                (), shapes, True, found.by_row, sums.sum(0), {}, outside, worst, excess, found.tally, needed
            )
        rows, peaks, failing = [], {}, []
        for metric in metrics:
            if metric.is_pooled:
                rows.append(metric.pooled(sums)[1])
                continue
            values = elements if metric == ELEMENTWISE else distance
            if metric.function:
                values = metric.measure(got, reference)
            elif metric.name == "quantile":
                values = np.where(np.isinf(distance), np.inf, rank_shifts(got, reference, basis.ranks))
            peaks[metric] = float(values.max(initial=0))
            rows.append(as_rows(metric.ratios(values)).max(1, initial=0))
            failing += [] if metric.function else [metric.ratios(values)]
        judged, row_ratios = np.minimum.reduce(failing) if failing else elements, np.min(rows, axis=0)
        worst, outside = _worst(judged, got, reference), int(np.count_nonzero(judged > 1))
        excess = _excess(judged if failing else row_ratios)
        return Judgement(metrics, shapes, True, row_ratios, sums.sum(0), peaks, outside, worst, excess)


def no_classes(metric: Metric, output: str, shape: tuple[int, ...]) -> InputError:
    return InputError(
        f"{metric.name} needs classes along the last axis, and {output} {shape_text(shape)} has none. "
        f"Choose another metric, or name the outputs that it is for: --metric 'GLOB={metric.name}'."
    )


def _excess(element_ratios: Array) -> float:
    return float(((np.minimum(element_ratios[element_ratios > 1], BEYOND) - 1) ** 2).sum())


def _worst(element_ratios: Array, got: Array, reference: Array) -> Worst | None:
    if not got.size:
        return None
    at = int(element_ratios.argmax())
    return Worst(float(element_ratios.flat[at]), unravel(at, got.shape), got.item(at), reference.item(at))
