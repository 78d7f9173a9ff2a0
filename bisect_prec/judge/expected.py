"""The reference's side of a judgement. A search judges many runs against one reference, so it is worked out once."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..base.numerics.error import as_tensor, counted_positions, finite_magnitudes
from ..base.numerics.formats import Array, widen
from ..graph.model import Value, Values
from . import soundness
from .losses import Quantities
from .metrics.metric import Metric
from .metrics.pair import Pair
from .population import Population
from .scales import Scales
from .soundness import Table, Yardsticks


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
        if unit != 1:
            values, floors = values / unit, None if floors is None else floors / unit
        return soundness.table_of(values, self.counted(values.shape), floors)


class Basis(NamedTuple):
    """What is taken from a reference output as a whole, so that every batch of it is judged alike."""

    size: float
    constants: Mapping[Metric, tuple[Any, ...]]
    unit: float = 1.0
    """A power of two that brings tiny values to where they can be squared."""
    population: Population | None = None
    quantities: Quantities | None = None


class Standard:
    """One real output of the reference, with all that does not depend on the run that is judged."""

    def __init__(self, expected: Expected, name: str, basis: Basis) -> None:
        self._expected, self._name, self._basis, self._given = expected, name, basis, expected.values[name]
        values = np.asarray(expected.tensor(name), np.float64)
        self._counted = expected.counted(values.shape)
        self._is_masked = expected.mask is not None and not self._counted.all()
        self.values = np.where(self._counted, values, 0.0) if self._is_masked else values
        self._magnitude = finite_magnitudes(self.values)

    def is_of(self, expected: Expected, name: str, basis: Basis) -> bool:
        own = self._expected
        is_same_batch = own.scales is expected.scales and own.mask is expected.mask and own.rows == expected.rows
        return is_same_batch and self._name == name and self._basis is basis and self._given is expected.values[name]

    def beside(self, got: Array) -> Pair:
        if self._is_masked:
            got = np.where(self._counted, got, 0.0)
        return Pair(np.asarray(got, np.float64), self.values, self._counted, self._magnitude)

    @cached_property
    def table(self) -> Table:
        return self._expected.table(self._name, self._basis.unit)

    @cached_property
    def yardsticks(self) -> list[Yardsticks | None]:
        return soundness.yardsticks_of(self.table, self._basis.population)
