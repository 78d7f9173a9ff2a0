"""Formulas of sums, means and pools."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...errors import Unsupported
from ..ops.window import plan_axes
from .arithmetic import Arithmetic, Term, added, divided, extended, formula, mean, squares, total
from .products import flat_places


def _reduction(name: str, steps: Callable[[Arithmetic, Term, Sequence[int]], Term]) -> None:
    @formula(name)
    def reduced(do: Arithmetic, x: Term, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Term:
        chosen = np.ravel(axes.values if isinstance(axes, Term) else axes or []).astype(int).tolist()
        if not x.shape or (noop_with_empty_axes and not chosen):
            raise Unsupported("nothing is summed")
        result = steps(do, x, chosen := chosen or list(range(len(x.shape))))
        return result if keepdims else do("Squeeze", result, chosen)


_reduction("ReduceSum", total)
_reduction("ReduceMean", mean)
_reduction("ReduceL1", lambda do, x, axes: total(do, do("Abs", x), axes))
_reduction("ReduceSumSquare", lambda do, x, axes: total(do, squares(do, x), axes, "sum of squares"))
_reduction("ReduceL2", lambda do, x, axes: do("Sqrt", total(do, squares(do, x), axes, "sum of squares")))
_reduction("ReduceLogSum", lambda do, x, axes: do("Log", total(do, x, axes)))
_reduction("ReduceLogSumExp", lambda do, x, axes: do("Log", total(do, do("Exp", x, means="exponential"), axes)))


@formula("CumSum")
def cumulative(do: Arithmetic, x: Term, axis: Term, *, exclusive: int = 0, reverse: int = 0) -> Term:
    order = list(range(len(x.shape)))
    order[0], order[axis.values.item()] = order[axis.values.item()], order[0]
    terms = do("Transpose", x, perm=order)
    backwards = list(range(terms.shape[0]))[::-1]
    terms = do("Gather", terms, backwards) if reverse else terms
    if exclusive:
        terms = do("Pad", terms, [1, *[0] * (len(order) - 1)] + [0] * len(order))
        terms = do("Slice", terms, [0], [-1])
    totals = do.running(terms, "running total")
    return do("Transpose", do("Gather", totals, backwards) if reverse else totals, perm=order)


@formula("Sum")
def sum_of(do: Arithmetic, *terms: Term) -> Term:
    return do("Identity", added(do, terms))


@formula("Mean")
def mean_of(do: Arithmetic, *terms: Term) -> Term:
    return divided(do, added(do, terms), len(terms))


@formula("GlobalAveragePool")
def global_average(do: Arithmetic, x: Term) -> Term:
    return mean(do, x, range(2, len(x.shape)))


@formula("AveragePool")
def average(do: Arithmetic, x: Term, *, kernel_shape: list[int], count_include_pad: int = 0, **geometry: Any) -> Term:
    axes, size = plan_axes(x.shape[2:], kernel_shape, **geometry), math.prod(x.shape[2:])
    places = flat_places([axis.positions.T for axis in axes], x.shape[2:])
    if not places.size:
        raise Unsupported("nothing is summed")
    flat = extended(do, do("Reshape", x, [*x.shape[:2], size]), size + 1, axis=2)
    sums = total(do, do("Gather", flat, do.constant(places), axis=2), [2], "window's sum")
    counts = np.ones(())
    for axis in axes:
        low, high = (-axis.before, axis.size + axis.after) if count_include_pad else (0, axis.size)
        counts = np.multiply.outer(counts, ((low <= axis.positions) & (axis.positions < high)).sum(1))
    return do("Div", do("Reshape", sums, [*x.shape[:2], *counts.shape]), do.constant(np.maximum(counts, 1)))
