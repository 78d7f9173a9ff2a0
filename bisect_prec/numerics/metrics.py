"""Ways to say how far an output is from its reference.

A row metric gives each row (index on the first axis) its own ratio to the limit. A pooled metric is one
number for the whole output, computed from sums that add up over rows and batches.
"""

from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from .formats import Array

ROW_METRICS = ("elementwise", "absolute", "quantile")
POOLED_METRICS = ("l2", "rms", "cosine", "sqnr", "top1")
_DEFAULT_LIMITS = {"absolute": 1e-3, "quantile": 1e-3, "top1": 0.99}

# The columns of `row_sums`.
COUNT, NOISE, SIGNAL, PRODUCT, POWER, SCALED_NOISE, CHOICES, AGREEMENTS = range(8)


@dataclass(frozen=True)
class Metric:
    name: str
    limit: float
    """The largest error allowed, or for cosine, sqnr and top1 the smallest value."""

    @classmethod
    def parse(cls, text: str, relative: float) -> "Metric":
        """NAME or NAME:LIMIT. Default limits all stand for a relative error of `relative`."""
        name, _, limit = text.partition(":")
        if name not in (*ROW_METRICS, *POOLED_METRICS):
            raise InputError(f"There is no metric {name}. Choose from {', '.join(ROW_METRICS + POOLED_METRICS)}.")
        if name == "elementwise" and limit:
            raise InputError("The elementwise metric takes its limits from --rtol and --atol.")
        defaults = _DEFAULT_LIMITS | {
            "cosine": 1 - relative**2 / 2,
            "sqnr": -20 * np.log10(relative or 1e-30),
        }
        try:
            value = float(limit or defaults.get(name, relative))
        except ValueError:
            value = np.nan
        if not 0 <= value <= (1 if name in ("cosine", "top1") else 1e300):
            raise InputError(f"{limit} is no limit for {name}. Write it as in --metric l2:0.05 or cosine:0.999.")
        return cls(name, value)

    @property
    def l2_limit(self) -> float | None:
        """The relative L2 error that amounts to this limit, which is how inner tensors are judged."""
        if self.name == "cosine":
            return (2 * (1 - self.limit)) ** 0.5
        if self.name == "sqnr":
            return 10 ** (-self.limit / 20)
        return self.limit if self.name in ("l2", "rms") else None

    @np.errstate(all="ignore")
    def pooled(self, sums: Array) -> tuple[Array, Array]:
        """The value and its ratio to the limit, for sums with the eight columns on the last axis."""
        s = np.moveaxis(sums, -1, 0)
        exact = s[NOISE] == 0
        if self.name == "top1":
            value = np.where(s[CHOICES] > 0, s[AGREEMENTS] / s[CHOICES], 1)
            error, allowed = 1 - value, 1 - self.limit
        elif self.name == "cosine":
            value = np.where(exact, 1, np.nan_to_num(s[PRODUCT] / np.sqrt(s[SIGNAL]) / np.sqrt(s[POWER])))
            error, allowed = np.sqrt(2 * np.maximum(1 - value, 0)), self.l2_limit or 0.0
        else:
            squared = s[SCALED_NOISE] / s[COUNT] if self.name == "rms" else s[NOISE] / s[SIGNAL]
            error, allowed = np.where(exact, 0, np.sqrt(squared)), self.l2_limit or 0.0
            value = -20 * np.log10(error) if self.name == "sqnr" else error
        return value, np.where(np.isinf(s[NOISE]), np.inf, np.where(error > 0, error / allowed, 0))


def as_rows(values: Array) -> Array:
    rows = len(values) if values.ndim else 1
    return values.reshape(rows, values.size // max(rows, 1))


def row_sums(got: Array, reference: Array, distance: Array, scale: Array, counted: Array) -> Array:
    """The sums behind the pooled metrics, one row of eight for each row. Inputs are finite or infinite."""

    def dot(a: Array, b: Array) -> Array:
        return np.einsum("ij,ij->i", as_rows(a), as_rows(b))

    scaled = distance / scale
    if got.ndim > 1 and got.size:
        choices = np.asarray(counted.any(-1))
        agreements = choices & (got.argmax(-1) == reference.argmax(-1))
        votes = as_rows(choices).sum(1), as_rows(agreements).sum(1)
    else:
        rows = len(as_rows(got))
        votes = np.ones(rows), np.full(rows, not got.size or got.argmax() == reference.argmax())
    columns = dot(distance, distance), dot(reference, reference), dot(got, reference), dot(got, got)
    return np.stack([as_rows(counted).sum(1), *columns, dot(scaled, scaled), *votes], axis=1, dtype=np.float64)


def rank_shifts(got: Array, reference: Array, population: Array) -> Array:
    """How far each element moves in percentile rank, among the reference's values of its column.

    `population` is the reference's rows, sorted in each column. A value tied with others has any of
    their ranks, so only the values strictly between `got` and `reference` count.
    """
    low, high = as_rows(np.minimum(got, reference)), as_rows(np.maximum(got, reference))
    between = [
        np.searchsorted(column, high[:, i], "left") - np.searchsorted(column, low[:, i], "right")
        for i, column in enumerate(population.T)
    ]
    return np.maximum(np.array(between).T, 0).reshape(got.shape) / max(len(population), 1)
