"""What a metric is, and its two kinds: one that judges each element, and one that pools them all.

A metric's formulas are static methods in plain numpy. A repro's script gets their source, with that of the
functions that they call, so it cannot disagree with the Judge.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from ...base.numerics.error import ratios
from ...base.numerics.formats import Array
from ...base.phrases import command, rounded_up
from ...errors import InputError
from .pair import Pair, as_rows, row_sums

if TYPE_CHECKING:
    from ..elementwise import Tolerance


class WholeOutput(NamedTuple):
    """What is known of a reference output over all the data."""

    values: Array
    size: float
    tolerance: "Tolerance"


class Measured(NamedTuple):
    """One batch of an output under one metric."""

    figure: Any
    """What the metric needs to know of this batch to judge all the data."""
    row_ratios: Array
    """Of each row's error to the limit. A row is an index on the first axis."""
    element_ratios: Array | None = None


@dataclass(frozen=True)
class Metric(ABC):
    """By default, the value of an output is the error of its worst row."""

    limit: float
    by_step: bool = field(default=False, compare=False, kw_only=True)
    """The rows are steps, and the worst of them counts."""

    name: ClassVar[str]
    highest_limit: ClassVar[float] = 1e300
    is_pooled: ClassVar[bool] = False
    needs_classes: ClassVar[bool] = False
    ranks: ClassVar[bool] = False
    """With groups of rows, it compares those, whatever classes the output has."""
    jumps: ClassVar[bool] = False
    """Its value moves in steps, so searches steer by the relative L2 error."""
    fits_a_script: ClassVar[bool] = True

    @classmethod
    def default_limit(cls, relative: float) -> float:
        """`relative` is the relative error that the format may have."""
        return relative

    @classmethod
    def parse(cls, limit: str, relative: float) -> Self:
        return cls(cls.limit_of(limit, relative))

    @classmethod
    def limit_of(cls, limit: str, relative: float) -> float:
        try:
            value = float(limit or cls.default_limit(relative))
        except ValueError:
            value = np.nan
        if not 0 <= value <= cls.highest_limit:
            raise InputError(f"{limit} is no limit for {cls.name}. Write it as in --metric l2:0.05 or cosine:0.999.")
        return value

    @property
    def label(self) -> str:
        return self.name

    @property
    def l2_limit(self) -> float | None:
        """The relative L2 error that amounts to this limit, if there is one. Inner tensors are judged by it."""
        return None

    def constants(self, whole: WholeOutput) -> tuple[Any, ...]:
        """The numbers and arrays that its formula takes after the pair, so that every batch is judged alike."""
        return ()

    @abstractmethod
    def measure(self, pair: Pair, constants: tuple[Any, ...]) -> Measured: ...

    def joined(self, figures: Sequence[Any]) -> Any:
        return max(figures)

    def value_of(self, figure: Any) -> float:
        return float(figure)

    def ratios(self, values: Any) -> Array:
        """Over 1 is a failure."""
        return ratios(values, self.limit)

    def passing_limit(self, value: float) -> float | None:
        """A round limit that this failing value meets."""
        return rounded_up(value)

    def passing_flags(self, value: float, tolerance: "Tolerance", scope: str) -> str | None:
        limit = self.passing_limit(value)
        return None if limit is None else command(["--metric", f"{scope}{self.name}:{limit:.12g}"])


class ByElement(Metric):
    """Each element has an error of its own, which may not be over the limit."""

    errors: Callable[..., Array]
    """A static method of the pair and the constants."""

    def measure(self, pair: Pair, constants: tuple[Any, ...]) -> Measured:
        errors = self.errors(pair, *constants)
        element_ratios = self.ratios(errors)
        return Measured(float(errors.max(initial=0)), as_rows(element_ratios).max(1, initial=0), element_ratios)


class Pooled(Metric):
    """One value for the whole output, from sums that add up over rows and batches. A value of NaN fails."""

    is_pooled = True
    is_score: ClassVar[bool] = False
    """More is better, so the limit is the least that passes."""

    terms: Callable[..., tuple[Array, ...]]
    """A static method of the pair and the constants. Each array has the rows on its first axis."""
    value: Callable[..., Array]
    """A static method of the sum of each of those arrays."""

    def as_error(self, value: Any) -> Any:
        """What is zero for an exact output, and grows with the error."""
        return value

    def measure(self, pair: Pair, constants: tuple[Any, ...]) -> Measured:
        if not pair.got.size:
            # An empty axis has no argmax. Rows of which nothing counts have the same sums.
            zeros = np.zeros((len(pair.got), 1))
            pair = Pair(zeros, zeros, counted=False)
        sums = np.array([row_sums(terms, pair) for terms in self.terms(pair, *constants)])
        row_ratios = self.ratios(self.value(*sums))
        return Measured(sums[:, row_ratios.argmax()] if self.by_step and sums.size else sums.sum(1), row_ratios)

    def joined(self, figures: Sequence[Any]) -> Any:
        if self.by_step:
            return max(figures, key=lambda figure: float(self.ratios(np.float64(self.value_of(figure)))))
        return np.sum(figures, axis=0)

    def value_of(self, figure: Any) -> float:
        with np.errstate(all="ignore"):
            return float(self.value(*figure))

    def ratios(self, values: Any) -> Array:
        with np.errstate(all="ignore"):
            found = np.where(np.isnan(values), np.inf, ratios(self.as_error(values), self.as_error(self.limit)))
        # The value decides, and not the rounded ratio: 1 - 0.98 is a little over 0.02, and so are 2 of 100.
        passes = values >= self.limit if self.is_score else values <= self.limit
        return np.where(passes, np.minimum(found, 1), np.maximum(found, np.nextafter(1, 2)))


class Agreement(Pooled):
    """A score that is 1 for an exact output."""

    is_score, highest_limit = True, 1.0

    def as_error(self, value: Any) -> Any:
        return np.maximum(1 - value, 0)

    def passing_limit(self, value: float) -> float | None:
        limit = 1 - rounded_up(1 - value)
        return limit if limit >= 0 else None
