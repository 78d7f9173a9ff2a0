"""Reductions and running totals. A reduction's derivative is a slope for each of its terms."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ops.common import Ints, ints
from ..registry import Array, Function
from .activations import probabilities
from .rules import Linear, Point, derivative

Axes = tuple[int, ...]


def _reduction(name: str, pool: str | None = None) -> Callable[[Function], Function]:
    """Register a slope(x, axes), for a reduction and for the global pool that equals it."""

    def register(slope: Function) -> Function:
        @derivative(name, convert=False, stacks=True)
        def reduce(at: Point, x: Array, axes: Ints | None = None, *, noop_with_empty_axes: int) -> Linear:
            chosen = () if axes is None or not x.ndim else tuple({axis % x.ndim for axis in ints(axes)})
            return _spread(at, slope, x, chosen if chosen or noop_with_empty_axes else tuple(range(x.ndim)))

        if pool:
            derivative(pool, convert=False)(lambda at, x: _spread(at, slope, x, tuple(range(2, x.ndim))))
        return slope

    return register


def _spread(at: Point, slope: Callable[[Array, Axes], Any], x: Array, axes: Axes) -> Linear:
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    scale = at.times(slope(x if slope in (_sum, _mean) else at.real(x), axes))
    return lambda g: np.broadcast_to(scale(g.reshape(at.stack_of(g) + kept)), at.stack_of(g) + x.shape)


@_reduction("ReduceSum")
def _sum(x: Array, axes: Axes) -> float:
    return 1


@_reduction("ReduceMean", "GlobalAveragePool")
def _mean(x: Array, axes: Axes) -> float:
    return 1 / math.prod(x.shape[axis] for axis in axes)


@_reduction("ReduceProd")
def _product(x: Array, axes: Axes) -> Array:
    # The product of the other terms, which is 0 if any of them is.
    is_zero = x == 0
    rest = np.where(is_zero, 1, x)
    return np.where(is_zero.sum(axes, keepdims=True) > is_zero, 0, rest.prod(axes, keepdims=True) / rest)


@_reduction("ReduceMax", "GlobalMaxPool")
def largest(x: Array, axes: Axes) -> Array:
    # Terms that tie share the cotangent.
    chosen = x == x.max(axes, keepdims=True)
    return chosen / chosen.sum(axes, x.dtype, keepdims=True)


@_reduction("ReduceMin")
def _smallest(x: Array, axes: Axes) -> Array:
    return largest(-x, axes)


@_reduction("ReduceSumSquare")
def _sum_square(x: Array, axes: Axes) -> Array:
    return 2 * x


@_reduction("ReduceL1")
def _l1(x: Array, axes: Axes) -> Array:
    return np.sign(x)


@_reduction("ReduceL2")
def p_norm(x: Array, axes: Axes, p: int = 2) -> Array:
    # sign(x) (|x| / norm)^(p - 1)
    sizes = np.abs(x)
    return np.sign(x) * (sizes / (sizes**p).sum(axes, keepdims=True) ** (1 / p)) ** (p - 1)


@derivative("GlobalLpPool")
def global_lp_pool(at: Point, x: Array, *, p: int) -> Linear:
    return at.times(p_norm(x, tuple(range(2, x.ndim)), p))


@_reduction("ReduceLogSum")
def _log_sum(x: Array, axes: Axes) -> Array:
    return 1 / x.sum(axes, keepdims=True)


@_reduction("ReduceLogSumExp")
def _log_sum_exp(x: Array, axes: Axes) -> Array:
    return probabilities(x, axes) if x.ndim else np.ones_like(x)


@derivative("CumSum", convert=False)
def cumulative_sum(at: Point, x: Array, axis: Array, *, exclusive: int, reverse: int) -> Linear:
    # The same running total, from the other end.
    operator = at.reference.operator(at.node)
    assert operator is not None
    return lambda g: operator.function(g, axis, exclusive=exclusive, reverse=not reverse)
