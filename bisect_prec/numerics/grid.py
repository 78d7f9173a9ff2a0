"""Integer grids: the real values that a quantised tensor can hold."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .formats import Array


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
        return np.asarray((np.asarray(codes, np.float64) - self.zero_point) * self.step)

    def codes(self, values: Array) -> Array:
        """The codes as float32, by QuantizeLinear's own arithmetic."""
        scaled = np.rint(values.astype(np.float32, copy=False) / np.float32(self.step))
        return np.asarray(np.clip(scaled + np.float32(self.zero_point), self.lowest, self.highest))

    def round(self, values: Array) -> Array:
        return np.asarray((self.codes(values) - np.float32(self.zero_point)) * np.float32(self.step))


def _usable_step(step: float) -> float:
    # Rounded up, the step of a mask constant's grid would make its last point infinite.
    step *= 1 - 2.0**-22 if step > 1e36 else 1
    return float(np.float32(step)) if step >= np.finfo(np.float32).tiny else 1.0
