"""erf and erfc on arrays, to a relative error of a few 1e-16.

Nearly every transformer needs one of them, and importing scipy.special costs more than a whole pass of
a small model. Each is a short Taylor series about the nearest point of a fine grid.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from bisect_prec.reference.registry import Array

# Elements at a time, so that the temporaries stay in the processor's cache.
BLOCK = 1 << 15


class _TaylorTable:
    """A function f with f'(x) = slope * exp(-x^2) that is constant, in float64, outside [low, high]."""

    def __init__(
        self, f: Callable[[float], float], slope: float, low: int, high: int, density: int, degree: int
    ) -> None:
        self.low, self.high, self.density = low, high, density
        grid = np.arange(low * density, high * density + 1) / density
        self.coefficients = [np.array([f(x) for x in grid.tolist()])]
        # From f'' = -2x f': f^(n+1) = -2x f^(n) - 2(n-1) f^(n-1).
        previous, derivative = np.zeros_like(grid), slope * np.exp(-grid * grid)
        for n in range(1, degree + 1):
            self.coefficients.append(derivative / (math.factorial(n) * float(density) ** n))
            previous, derivative = derivative, -2 * grid * derivative - 2 * (n - 1) * previous

    def __call__(self, x: Array) -> Array:
        offset = np.clip(x, self.low, self.high) * self.density
        nearest = np.rint(offset)
        offset -= nearest
        # fmax sends NaN to a valid row. It comes back through the offset.
        row = np.fmax(nearest - self.low * self.density, 0).astype(np.intp)
        total = self.coefficients[-1][row]
        for coefficient in self.coefficients[-2::-1]:
            total *= offset
            total += coefficient[row]
        return total


def _in_blocks(function: Callable[[Array], Array], x: Array) -> Array:
    flat = np.ravel(x).astype(np.float64, copy=False)
    result = np.empty(flat.size)
    for start in range(0, flat.size, BLOCK):
        result[start : start + BLOCK] = function(flat[start : start + BLOCK])
    return result.reshape(np.shape(x))


@cache
def _erf_table() -> _TaylorTable:
    return _TaylorTable(math.erf, 2 / math.sqrt(math.pi), low=0, high=6, density=2048, degree=4)


@cache
def _erfc_table() -> _TaylorTable:
    return _TaylorTable(math.erfc, -2 / math.sqrt(math.pi), low=-6, high=28, density=1024, degree=7)


def erf(x: Array) -> Array:
    return _in_blocks(lambda block: np.copysign(_erf_table()(np.abs(block)), block), x)


def erfc(x: Array) -> Array:
    return _in_blocks(_erfc_table(), x)
