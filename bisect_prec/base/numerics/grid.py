"""Integer grids: the real values that a quantised tensor can hold."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .formats import Array


class Unrounded(np.ndarray[Any, Any]):
    """Codes that skipped their rounding. The zero point would absorb steps of 1e-36, so those are kept apart."""

    apart: tuple[Array, Array] | None = None
    """The steps, and the zero point. None in an array that was computed from one of these."""

    @classmethod
    def of(cls, steps: Array, zero_point: Any) -> "Unrounded":
        codes = np.asarray(steps + np.asarray(zero_point, np.float64)).view(cls)
        codes.apart = np.asarray(steps), np.asarray(zero_point, np.float64)
        return codes

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)


def centred(codes: Any, zero_point: Any) -> Array:
    """The distance from the zero point, in float64."""
    offset = np.asarray(0 if zero_point is None else zero_point, np.float64)
    if isinstance(codes, Unrounded) and codes.apart:
        codes, offset = codes.apart[0], offset - codes.apart[1]
    values = np.asarray(codes, np.float64)
    return values - offset if offset.ndim or offset else values


@np.errstate(all="ignore")
def rounded_to_range(values: Array, steps: int, axis: int | None = None, ends: tuple[Any, Any] | None = None) -> Array:
    """To a grid from one end to the other and through zero. By default they are those of each slice along `axis`."""
    others = tuple(each for each in range(values.ndim) if axis is None or each != axis % values.ndim)
    low, high = ends or (values.min(others, keepdims=True), values.max(others, keepdims=True))
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    step = np.where(high > low, (high - low) / steps, 1.0)
    return np.asarray(np.rint(np.clip(values, low, high) / step) * step)


@dataclass(frozen=True, eq=False)
class Grid:
    """The values (code - zero_point) * step. Step and zero point are numbers, or arrays that broadcast."""

    step: Any
    zero_point: Any
    lowest: int = -128
    highest: int = 127
    name: str = "int8"
    thresholds: tuple[float, float] | None = None
    """The range that a calibrator chose. The ends differ from it, so that zero falls on the grid."""

    @classmethod
    def covering(cls, low: float, high: float) -> "Grid":
        """The grid that onnxruntime's quantiser gives an activation: asymmetric, and exact at zero."""
        step = _usable_step((max(high, 0.0) - min(low, 0.0)) / 255)
        return cls(step, int(np.clip(round(-128 - min(low, 0.0) / step), -128, 127)), thresholds=(low, high))

    @classmethod
    def symmetric(cls, magnitude: float) -> "Grid":
        """The grid that it gives a weight."""
        return cls(_usable_step(magnitude / 127), 0, thresholds=(-magnitude, magnitude))

    def real(self, codes: Any) -> Array:
        return np.asarray(centred(codes, self.zero_point) * self.step)

    def nearest(self, values: Array) -> Array:
        """In float64."""
        return np.asarray(
            np.clip(np.rint(values / self.step) * self.step, self.real(self.lowest), self.real(self.highest))
        )

    def codes(self, values: Array) -> Array:
        """The codes as float32, by QuantizeLinear's own arithmetic."""
        step, zero_point, lowest, highest = self._in_float32
        scaled = np.rint(values.astype(np.float32, copy=False) / step)
        return np.asarray(np.minimum(np.maximum(scaled + zero_point, lowest), highest))

    def round(self, values: Array) -> Array:
        step, zero_point = self._in_float32[:2]
        return np.asarray((self.codes(values) - zero_point) * step)

    @cached_property
    def _in_float32(self) -> list[Array]:
        return [np.asarray(x, np.float32) for x in (self.step, self.zero_point, self.lowest, self.highest)]


def _usable_step(step: float) -> float:
    # Rounded up, the step of a mask constant's grid would make its last point infinite.
    step *= 1 - 2.0**-22 if step > 1e36 else 1
    return float(np.float32(step)) if step >= np.finfo(np.float32).tiny else 1.0
