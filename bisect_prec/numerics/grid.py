"""Integer grids: the real values that a quantised tensor can hold."""

from dataclasses import dataclass

import numpy as np

from .formats import Array


@dataclass(frozen=True)
class Grid:
    """The values (code - zero_point) * step, for int8 codes."""

    step: float
    zero_point: int
    name: str = "int8"

    @classmethod
    def covering(cls, low: float, high: float) -> "Grid":
        """The grid that onnxruntime's quantiser gives an activation: asymmetric, and exact at zero."""
        low, high = min(low, 0.0), max(high, 0.0)
        step = _usable_step((high - low) / 255)
        return cls(step, int(np.clip(round(-128 - low / step), -128, 127)))

    @classmethod
    def symmetric(cls, magnitude: float) -> "Grid":
        """The grid that it gives a weight."""
        return cls(_usable_step(magnitude / 127), 0)

    @property
    def low(self) -> float:
        return (-128 - self.zero_point) * self.step

    @property
    def high(self) -> float:
        return (127 - self.zero_point) * self.step

    def codes(self, values: Array) -> Array:
        """The int8 codes as float32, by QuantizeLinear's own arithmetic."""
        scaled = np.rint(values.astype(np.float32, copy=False) / np.float32(self.step))
        return np.asarray(np.clip(scaled + np.float32(self.zero_point), -128, 127))

    def round(self, values: Array) -> Array:
        return np.asarray((self.codes(values) - np.float32(self.zero_point)) * np.float32(self.step))


def _usable_step(step: float) -> float:
    return float(np.float32(step)) if step >= np.finfo(np.float32).tiny else 1.0
