"""The metrics that a user can choose.

A row metric gives each row (index on the first axis) its own ratio to the limit. A pooled metric is one
number for the whole output, computed from sums that add up over rows and batches.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.numerics.error import ratios
from ..base.numerics.formats import Array
from ..errors import InputError

ROW_METRICS = ("elementwise", "absolute", "quantile")
POOLED_METRICS = ("l2", "rms", "cosine", "sqnr", "top1", "kl")
_DEFAULT_LIMITS = {"elementwise": 1.0, "absolute": 1e-3, "quantile": 1e-3, "top1": 0.99, "kl": 0.01}

# The columns of `row_sums`.
COUNT, COMPARED, NOISE, SIGNAL, PRODUCT, POWER, SCALED_NOISE, CHOICES, AGREEMENTS, DIVERGENCE = _COLUMNS = range(10)


@dataclass(frozen=True)
class Metric:
    name: str
    limit: float
    """The largest error allowed, or for cosine, sqnr and top1 the smallest value."""
    function: Callable[[Array, Array], Any] | None = None

    @classmethod
    def parse(cls, text: str, relative: float) -> "Metric":
        """NAME or NAME:LIMIT. The default limits of the norms all stand for a relative error of `relative`."""
        name, _, limit = text.partition(":")
        if name not in (*ROW_METRICS, *POOLED_METRICS):
            raise InputError(f"There is no metric {name}. Choose from {', '.join(ROW_METRICS + POOLED_METRICS)}.")
        if name == "elementwise" and limit:
            raise InputError("The elementwise metric takes its limits from --rtol and --atol.")
        defaults = _DEFAULT_LIMITS | {"cosine": 1 - relative**2 / 2, "sqnr": -20 * np.log10(relative or 1e-30)}
        try:
            value = float(limit or defaults.get(name, relative))
        except ValueError:
            value = np.nan
        if not 0 <= value <= (1 if name in ("cosine", "top1") else 1e300):
            raise InputError(f"{limit} is no limit for {name}. Write it as in --metric l2:0.05 or cosine:0.999.")
        return cls(name, value)

    @property
    def is_pooled(self) -> bool:
        return self.name in POOLED_METRICS and not self.function

    @property
    def needs_classes(self) -> bool:
        return self.is_pooled and self.name in ("top1", "kl")

    @property
    def l2_limit(self) -> float | None:
        """The relative L2 error that amounts to this limit, which is how inner tensors are judged."""
        if not self.is_pooled or self.needs_classes:
            return None
        if self.name == "cosine":
            return float((2 * (1 - self.limit)) ** 0.5)
        return 10 ** (-self.limit / 20) if self.name == "sqnr" else self.limit

    def ratios(self, values: Array) -> Array:
        return ratios(values, self.limit)

    def measure(self, got: Array, reference: Array) -> Array:
        """The user's function, as an error for each row. True passes, and False and NaN fail."""
        assert self.function
        try:
            result = np.asarray(self.function(got.copy(), reference.copy()))
            if result.dtype.kind not in "biuf":
                raise TypeError(f"it returned {result.dtype}")
            errors = np.where(result, 0, np.inf) if result.dtype == bool else np.fmin(result, np.inf)
            return np.broadcast_to(errors, got.shape[:1])
        except Exception as error:
            raise InputError(
                f"The metric {self.name} cannot be used ({type(error).__name__}: {error}). It takes (got, reference), "
                "and returns an error or whether they pass: once, or for each row."
            ) from error

    @np.errstate(all="ignore")
    def pooled(self, sums: Array) -> tuple[Array, Array]:
        """The value and its ratio to the limit, for sums with their columns on the last axis."""
        s = np.moveaxis(sums, -1, 0)
        if self.name == "top1":
            value = np.where(s[CHOICES] > 0, s[AGREEMENTS] / s[CHOICES], 1)
            # 1 - 0.98 is a little over 0.02, and so are 2 of 100.
            return value, np.where(value >= self.limit, 1, np.inf).clip(max=ratios(1 - value, 1 - self.limit))
        if self.name == "kl":
            value = s[DIVERGENCE] / np.maximum(s[CHOICES], 1)
            return value, ratios(value, self.limit)
        exact = s[NOISE] == 0
        if self.name == "cosine":
            value = np.where(exact, 1, np.nan_to_num(s[PRODUCT] / np.sqrt(s[SIGNAL]) / np.sqrt(s[POWER])))
            error = np.sqrt(2 * np.maximum(1 - value, 0))
        else:
            squared = s[SCALED_NOISE] / s[COUNT] if self.name == "rms" else s[NOISE] / s[SIGNAL]
            error = np.where(exact, 0, np.sqrt(squared))
            value = -20 * np.log10(error) if self.name == "sqnr" else error
        return value, np.where(np.isinf(s[NOISE]), np.inf, ratios(error, self.l2_limit or 0.0))


ELEMENTWISE = Metric("elementwise", 1.0)


def as_rows(values: Array) -> Array:
    rows = len(values) if values.ndim else 1
    return values.reshape(rows, values.size // max(rows, 1))


def row_sums(
    got: Array, reference: Array, distance: Array, scale: Array, counted: Array, metrics: Sequence[Metric]
) -> Array:
    """The sums behind the pooled metrics, for each row."""

    def dot(a: Array, b: Array) -> Array:
        return np.einsum("ij,ij->i", as_rows(a), as_rows(b))

    finite, scaled = np.isfinite(reference), distance / scale
    a, b = (got, reference) if finite.all() else (np.where(finite, got, 0), np.where(finite, reference, 0))
    counts = as_rows(counted).sum(1), as_rows(counted & finite).sum(1)
    columns = [*counts, dot(distance, distance), dot(b, b), dot(a, b), dot(a, a), dot(scaled, scaled)]
    by_class = [np.zeros(len(counts[0]))] * 3
    if got.size and any(metric.needs_classes for metric in metrics):
        choices = counted.any(-1) & ~np.isnan(reference).any(-1)
        kl = divergences(got, reference) if any(metric.name == "kl" for metric in metrics) else 0.0
        figures = choices, choices & agreements(got, reference), np.where(choices, kl, 0)
        # The elements of one vector of classes share its figures.
        by_class = [as_rows(x).sum(1) if got.ndim > 1 else np.full(len(got), x) for x in map(np.asarray, figures)]
    return np.stack([*columns, *by_class], axis=1, dtype=np.float64)


def sums_of_labels(total: int, wrong: float) -> Array:
    """So that the relative L2 error is the root of the share that is wrong."""
    sums = np.zeros(len(_COLUMNS))
    sums[[COUNT, COMPARED, SIGNAL]], sums[NOISE] = total, wrong
    return sums


def agreements(got: Array, reference: Array) -> Array:
    """A NaN picks no class, and neither do two infinities."""
    is_clear = ~np.isnan(got).any(-1) & ((got == np.inf).sum(-1) <= np.maximum((reference == np.inf).sum(-1), 1))
    return np.asarray(is_clear & (got.argmax(-1) == reference.argmax(-1)))


def divergences(got: Array, reference: Array) -> Array:
    """KL(softmax(reference) || softmax(got)), in nats."""

    def log_softmax(logits: Array) -> Array:
        shifted = logits - logits.max(-1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))

    wanted, given = log_softmax(reference), log_softmax(got)
    weights = np.exp(wanted)
    divergence = np.fmin(np.where(weights == 0, 0, weights * (wanted - given)).sum(-1), np.inf)
    return np.where((got == reference).all(-1), 0, np.maximum(divergence, 0))


def rank_shifts(got: Array, reference: Array, population: Array | None) -> Array:
    """How far each element moves in percentile rank, among the reference's values of its column.

    `population` is the reference's rows, sorted in each column. A value tied with others has any of
    their ranks, so only the values strictly between `got` and `reference` count.
    """
    if population is None or population.shape[1] != as_rows(reference).shape[1]:
        population = np.sort(as_rows(reference), 0)
    low, high = as_rows(np.minimum(got, reference)), as_rows(np.maximum(got, reference))
    between = [
        np.searchsorted(column, high[:, i], "left") - np.searchsorted(column, low[:, i], "right")
        for i, column in enumerate(population.T)
    ]
    return np.maximum(np.array(between).T, 0).reshape(got.shape) / max(len(population), 1)
