"""Judging a model's outputs against the reference's."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from .error import are_real, as_tensor, distances, finite_magnitudes, ratios, relative_norm, unravel
from .formats import Array, is_float, widen
from .metrics import NOISE, POOLED_METRICS, SIGNAL, Metric, as_rows, rank_shifts, row_sums
from .tolerance import Tolerance, size_at_scale

ELEMENTWISE = Metric("elementwise", 1.0)


class Basis(NamedTuple):
    """What is taken from a reference output as a whole, so that every batch of it is judged alike."""

    size: float
    rms: float
    population: Array | None


class Worst(NamedTuple):
    ratio: float
    position: tuple[int, ...]
    got: Any
    reference: Any


@dataclass(frozen=True)
class Judgement:
    """One output, over one batch or several."""

    metrics: tuple[Metric, ...]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    """The subject's and the reference's."""
    is_real: bool
    row_ratios: Array
    """A row fails only if it fails every metric, so this is the least of their ratios."""
    sums: Array
    peaks: dict[str, float]
    """The worst value of each row metric."""
    outside: int
    worst: Worst | None

    @property
    def ratio(self) -> float:
        """Over 1 is a failure."""
        if not self.is_real or self.shapes[0] != self.shapes[1]:
            return np.inf if self.outside else 0.0
        pooled = [float(m.pooled(self.sums)[1]) for m in self.metrics if m.name in POOLED_METRICS]
        return min(pooled) if len(pooled) == len(self.metrics) else min([self.row_ratios.max(initial=0), *pooled])

    @property
    def l2(self) -> float:
        return relative_norm(self.sums[NOISE], self.sums[SIGNAL])

    def value(self, metric: Metric) -> float:
        return float(metric.pooled(self.sums)[0]) if metric.name in POOLED_METRICS else self.peaks[metric.name]


@dataclass(frozen=True)
class Criterion:
    tolerance: Tolerance
    per_output: Mapping[str, Tolerance] = field(default_factory=dict)
    metrics: tuple[Metric, ...] = (ELEMENTWISE,)
    bases: Mapping[str, Basis] = field(default_factory=dict)

    def tolerance_for(self, tensor: str) -> Tolerance:
        return self.per_output.get(tensor, self.tolerance)

    @property
    def inner_l2_limit(self) -> float | None:
        """Set if inner tensors are judged by relative L2 error, not element by element."""
        limits = [metric.l2_limit for metric in self.metrics if metric.l2_limit is not None]
        return max(limits) if limits and ELEMENTWISE not in self.metrics else None

    def based_on(self, references: Mapping[str, Any], scales: Mapping[str, float]) -> "Criterion":
        """Fix the bases that are not fixed yet. `scales` are those of the terms behind some outputs."""
        missing = {name: as_tensor(value) for name, value in references.items() if name not in self.bases}
        return replace(
            self, bases={**{name: self._basis(x, scales.get(name)) for name, x in missing.items()}, **self.bases}
        )

    def _basis(self, reference: Array, scale: float | None = None) -> Basis:
        if not is_float(reference):
            return Basis(1.0, 1.0, None)
        reference = widen(reference)
        rms = np.sqrt(np.mean(np.minimum(finite_magnitudes(reference), 1e100) ** 2)) if reference.size else 0
        ranked = any(metric.name == "quantile" for metric in self.metrics)
        return Basis(size_at_scale(reference, scale), float(rms), np.sort(as_rows(reference), 0) if ranked else None)

    @np.errstate(all="ignore")
    def judge(self, name: str, got: Any, reference: Any, mask: Array | None = None) -> Judgement:
        got, reference = widen(as_tensor(got)), widen(as_tensor(reference))
        shapes = got.shape, reference.shape
        if got.shape != reference.shape:
            sums = np.array([reference.size, np.inf, 1, 0, 1, np.inf, 1, 0])
            peaks = {metric.name: np.inf for metric in self.metrics}
            rows = np.full(len(as_rows(reference)), np.inf)
            return Judgement(self.metrics, shapes, False, rows, sums, peaks, max(reference.size, 1), None)
        counted = counted_positions(mask, reference.shape)
        if are_real(got, reference):
            if mask_applies(mask, got.shape):
                got, reference = np.where(counted, got, 0.0), np.where(counted, reference, 0.0)
            return self._judge_reals(name, np.asarray(got, np.float64), np.asarray(reference, np.float64), counted)
        unequal = np.asarray(got != reference) & counted
        wrong, total = int(unequal.sum()), int(counted.sum())
        sums = np.array([total, wrong, total, total - wrong, total, wrong, total, total - wrong], float)
        rows = np.where(as_rows(unequal).any(1), np.inf, 0)
        worst = _worst(np.where(unequal, np.inf, 0), got, reference)
        peaks = {metric.name: np.inf if wrong else 0.0 for metric in self.metrics}
        return Judgement(self.metrics, shapes, False, rows, sums, peaks, wrong, worst)

    def _judge_reals(self, name: str, got: Array, reference: Array, counted: Array) -> Judgement:
        basis = self.bases.get(name) or self._basis(reference)
        tolerance = self.tolerance_for(name)
        distance, magnitude = distances(got, reference), finite_magnitudes(reference)
        elements = ratios(distance, tolerance.atol_for(basis.size) + tolerance.rtol * magnitude)
        scale = magnitude + max(basis.size, min(basis.rms, 1.0))
        finite = np.isfinite(reference)
        a, b = (got, reference) if finite.all() else (np.where(finite, got, 0), np.where(finite, reference, 0))
        sums = row_sums(a, b, distance, scale, counted)
        rows, peaks, failing = [], {}, []
        for metric in self.metrics:
            if metric.name in POOLED_METRICS:
                rows.append(metric.pooled(sums)[1])
                continue
            values = elements if metric.name == "elementwise" else distance
            if metric.name == "quantile":
                values = np.where(np.isinf(distance), np.inf, _shifts(got, reference, basis))
            peaks[metric.name] = float(values.max(initial=0))
            failing.append(ratios(values, metric.limit))
            rows.append(as_rows(failing[-1]).max(1, initial=0))
        judged = np.minimum.reduce(failing) if failing else elements
        worst = _worst(judged, got, reference)
        shapes = got.shape, got.shape
        outside = int(np.count_nonzero(judged > 1))
        return Judgement(self.metrics, shapes, True, np.min(rows, axis=0), sums.sum(0), peaks, outside, worst)


def _shifts(got: Array, reference: Array, basis: Basis) -> Array:
    population = basis.population
    if population is None or population.shape[1] != as_rows(reference).shape[1]:
        population = np.sort(as_rows(reference), 0)
    return rank_shifts(got, reference, population)


def mask_applies(mask: Array | None, shape: tuple[int, ...]) -> bool:
    return mask is not None and shape[: mask.ndim] == mask.shape


def counted_positions(mask: Array | None, shape: tuple[int, ...]) -> Array:
    """False where a mask, laid over the leading axes of a tensor, is zero."""
    if mask is None or not mask_applies(mask, shape):
        return np.broadcast_to(True, shape)
    return np.broadcast_to((mask != 0).reshape(mask.shape + (1,) * (len(shape) - mask.ndim)), shape)


def _worst(element_ratios: Array, got: Array, reference: Array) -> Worst | None:
    if not got.size:
        return None
    at = int(element_ratios.argmax())
    return Worst(float(element_ratios.flat[at]), unravel(at, got.shape), got.item(at), reference.item(at))


def joined(parts: list[Judgement], first_rows: list[int]) -> Judgement:
    """The batches of one output as one. `first_rows` places each batch in the whole."""
    pairs = list(zip(parts, first_rows, strict=True))
    worst = max(
        (
            part.worst._replace(position=(part.worst.position[0] + row, *part.worst.position[1:]))
            if part.worst.position
            else part.worst
            for part, row in pairs
            if part.worst
        ),
        key=lambda candidate: candidate.ratio,
        default=None,
    )
    row_ratios = np.concatenate([part.row_ratios for part in parts])
    shapes = max(parts, key=lambda part: part.shapes[0] != part.shapes[1]).shapes
    if shapes[0] == shapes[1] and shapes[0]:
        shapes = ((len(row_ratios), *shapes[0][1:]),) * 2
    return Judgement(
        parts[0].metrics,
        shapes,
        all(part.is_real for part in parts),
        row_ratios,
        np.sum([part.sums for part in parts], axis=0),
        {name: max(part.peaks[name] for part in parts) for name in parts[0].peaks if name in parts[-1].peaks},
        sum(part.outside for part in parts),
        worst,
    )
