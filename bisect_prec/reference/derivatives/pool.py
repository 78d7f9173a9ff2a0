"""Pools over sliding windows. The global ones are reductions."""

import math
from itertools import repeat
from typing import Any

import numpy as np

from ..ops import pool as forward
from ..ops.window import Axis, overlap_add, plan_axes
from ..registry import Array
from .moves import collect
from .rules import Linear, Point, derivative


def over_windows(g: Array, axes: list[Axis]) -> Array:
    """The transpose of summing each window."""
    return overlap_add(repeat(g, math.prod(axis.kernel for axis in axes)), g.shape[: -len(axes)], axes, g.dtype)


@derivative("MaxPool", convert=False)
def max_pool(at: Point, x: Array, *, storage_order: int, **geometry: Any) -> Linear:
    # The first of several equal maxima takes the cotangent.
    _, places = forward.max_pool(at.real(x), outputs=2, **geometry)
    return lambda g: collect(g, places, x.size).reshape(x.shape)


@derivative("AveragePool", convert=False)
def average_pool(
    at: Point, x: Array, *, kernel_shape: list[int], count_include_pad: int = 0, **geometry: Any
) -> Linear:
    axes = plan_axes(x.shape[2:], kernel_shape, **geometry)
    # Over a map of ones, the average divided by the sum is one over the divisor.
    ones = np.ones((1, 1, *x.shape[2:]))
    averages = forward.average_pool(ones, kernel_shape=kernel_shape, count_include_pad=count_include_pad, **geometry)
    divide = at.times(averages / forward.lp_pool(ones, kernel_shape=kernel_shape, p=1, **geometry))
    return lambda g: over_windows(divide(g), axes)


@derivative("LpPool")
def lp_pool(at: Point, x: Array, *, kernel_shape: list[int], p: int, **geometry: Any) -> Linear:
    # sign(x) |x|^(p - 1) / y^(p - 1), for each window that holds x.
    axes = plan_axes(x.shape[2:], kernel_shape, **geometry)
    outer = at.times(forward.lp_pool(x, kernel_shape=kernel_shape, p=p, **geometry) ** (1 - p))
    inner = at.times(np.sign(x) * np.abs(x) ** (p - 1))
    return lambda g: inner(over_windows(outer(g), axes))
