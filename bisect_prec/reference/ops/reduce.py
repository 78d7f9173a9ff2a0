"""Reductions and running totals along axes."""

import math
from collections.abc import Callable

import numpy as np

from bisect_prec.reference.ops.common import Ints, ints, is_float, reduced_terms
from bisect_prec.reference.registry import Array, Trait, operator

Axes = tuple[int, ...]
# Takes the data and the axes, and keeps those axes at length 1.
Reduction = Callable[[Array, Axes], Array]


def _reduction(name: str, *traits: Trait) -> Callable[[Reduction], Reduction]:
    """Register a reduction with the axes as an attribute or an input, as the opset has it."""

    def register(reduction: Reduction) -> Reduction:
        @operator(name, traits=traits, terms=reduced_terms if "sums" in traits else None)
        def reduce(x: Array, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
            chosen = () if axes is None or not x.ndim else tuple(set(ints(axes)))
            if not chosen and not noop_with_empty_axes:
                chosen = tuple(range(x.ndim))
            # Over no axes, the steps around the reduction still apply: ReduceL1 is then Abs.
            result = np.asarray(reduction(x, chosen)).astype(x.dtype, copy=False)
            return result if keepdims else result.squeeze(chosen)

        return reduction

    return register


def _extremes(x: Array) -> tuple[float, float]:
    if is_float(x):
        return -np.inf, np.inf
    return (False, True) if x.dtype == bool else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)


@_reduction("ReduceSum", "sums")
def _sum(x: Array, axes: Axes) -> Array:
    return x.sum(axes, keepdims=True)


@_reduction("ReduceMean", "sums", "picks")
def _mean(x: Array, axes: Axes) -> Array:
    return _sum(x, axes) / math.prod(x.shape[axis] for axis in axes)


@_reduction("ReduceProd")
def _product(x: Array, axes: Axes) -> Array:
    return x.prod(axes, keepdims=True)


@_reduction("ReduceMax", "picks")
def _max(x: Array, axes: Axes) -> Array:
    return x.max(axes, keepdims=True, initial=_extremes(x)[0])


@_reduction("ReduceMin", "picks")
def _min(x: Array, axes: Axes) -> Array:
    return x.min(axes, keepdims=True, initial=_extremes(x)[1])


@_reduction("ReduceSumSquare", "sums", "squares")
def _sum_square(x: Array, axes: Axes) -> Array:
    return _sum(x * x, axes)


@_reduction("ReduceL1", "sums")
def _l1(x: Array, axes: Axes) -> Array:
    return _sum(np.abs(x), axes)


@_reduction("ReduceL2", "sums", "squares")
def _l2(x: Array, axes: Axes) -> Array:
    return np.sqrt(_sum_square(x.astype(np.float64, copy=False), axes))


@_reduction("ReduceLogSum", "sums")
def _log_sum(x: Array, axes: Axes) -> Array:
    return np.log(_sum(x, axes))


@_reduction("ReduceLogSumExp")
def _log_sum_exp(x: Array, axes: Axes) -> Array:
    x = x.astype(np.float64, copy=False)
    peak = _max(x, axes)
    # Terms equal to the peak are counted, not computed: inf - inf is NaN, and log1p keeps a tiny rest.
    at_peak = x == peak
    others = _sum(np.where(at_peak, 0, np.exp(x - peak)), axes)
    return peak + np.log1p(others + (_sum(at_peak, axes) - 1))


def _position(find: Callable[..., Array]) -> Callable[..., Array]:
    def position(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        if select_last_index:
            found = x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=bool(keepdims))
        else:
            found = find(x, axis, keepdims=bool(keepdims))
        return np.asarray(found, np.int64)

    return position


def _running(combine: np.ufunc) -> Callable[..., Array]:
    def running(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
        order = slice(None, None, -1 if reverse else 1)
        terms = np.moveaxis(x, axis.item(), -1)[..., order]
        if exclusive:
            terms = np.concatenate([np.full_like(terms[..., :1], combine.identity), terms[..., :-1]], -1)
        return np.moveaxis(combine.accumulate(terms, -1, x.dtype)[..., order], -1, axis.item())

    return running


operator("ArgMax")(_position(np.argmax))
operator("ArgMin")(_position(np.argmin))
operator("CumSum", terms=lambda result, x, axis, **_: x.shape[axis.item()])(_running(np.add))
operator("CumProd")(_running(np.multiply))
