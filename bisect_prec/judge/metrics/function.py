"""The user's own function of (got, reference), from the Python API."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...base.numerics.formats import Array
from ...errors import InputError
from .metric import Measured, Metric
from .pair import Pair, as_rows


def as_errors(returned: Any) -> Array:
    result = np.asarray(returned)
    if result.dtype.kind not in "biuf":
        raise TypeError(f"it returned {result.dtype}")
    return np.asarray(np.where(result, 0, np.inf) if result.dtype == bool else np.fmin(result, np.inf))


@dataclass(frozen=True)
class Function(Metric):
    """It returns an error or whether they pass: once, or for each row. NaN fails."""

    function: Callable[[Any, Any], Any]

    name, fits_a_script = "function", False

    @property
    def label(self) -> str:
        return str(getattr(self.function, "__name__", self.name))

    def measure(self, pair: Pair, constants: tuple[Any, ...]) -> Measured:
        try:
            errors = as_errors(self.function(pair.got.copy(), pair.reference.copy()))
            errors = np.broadcast_to(errors, pair.got.shape[:1])
        except Exception as error:
            raise InputError(
                f"The metric {self.label} cannot be used ({type(error).__name__}: {error}). It takes (got, reference), "
                "and returns an error or whether they pass: once, or for each row."
            ) from error
        return Measured(float(errors.max(initial=0)), as_rows(self.ratios(errors)).max(1, initial=0))

    def passing_limit(self, value: float) -> float | None:
        return None
