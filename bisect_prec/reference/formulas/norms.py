"""Formulas of norms, and of Softmax and its kin."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...base.numerics.formats import widen
from ..registry import MICROSOFT
from .arithmetic import Arithmetic, Term, added, by_channel, formula, mean, squares, total


def _normalised(do: Arithmetic, x: Term, axes: Sequence[int], epsilon: float, centres: bool = True) -> Term:
    wide = do.order.wide
    if centres:
        x = do("Sub", x, do("ReduceMean", x, list(axes)) if wide else mean(do, x, axes))
    if "variance" in wide:
        exact = np.mean(np.square(widen(x.values)), tuple(axes), keepdims=True)
        return do("Mul", x, do.constant((exact + epsilon) ** -0.5))
    if "statistics" in wide:
        shrunk = do("Mul", x, math.prod(x.shape[axis] for axis in axes) ** -0.5)
        variance = do("ReduceSumSquare", shrunk, list(axes), means="variance")
    else:
        variance = mean(do, squares(do, x), axes, "sum of squares")
    return do("Div", x, do("Sqrt", do("Add", variance, epsilon)))


def _affine(do: Arithmetic, x: Term, scale: Term, bias: Term | None) -> Term:
    return do("Add", do("Mul", x, scale), bias) if bias else do("Mul", x, scale)


def _from(axis: int, x: Term) -> range:
    return range(axis % len(x.shape), len(x.shape))


@formula("LayerNormalization")
def layer_norm(
    do: Arithmetic, x: Term, scale: Term, bias: Term | None = None, *, axis: int = -1, epsilon: float = 1e-5, **_: int
) -> Term:
    return _affine(do, _normalised(do, x, _from(axis, x), epsilon), scale, bias)


@formula("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(do: Arithmetic, x: Term, scale: Term, *, axis: int = -1, epsilon: float = 1e-5, **_: int) -> Term:
    return do("Mul", _normalised(do, x, _from(axis, x), epsilon, centres=False), scale)


@formula("SkipLayerNormalization", domain=MICROSOFT)
def skip_norm(do: Arithmetic, x: Term, skip: Term, scale: Term, *biases: Term | None, epsilon: float = 1e-12) -> Any:
    beta, bias = (*biases, None, None)[:2]
    both = added(do, filter(None, (x, skip, bias)))
    return layer_norm(do, both, scale, beta, epsilon=epsilon), None, None, both


@formula("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(do: Arithmetic, x: Term, skip: Term, scale: Term, *bias: Term | None, epsilon: float = 1e-12) -> Any:
    both = added(do, filter(None, (x, skip, *bias)))
    return rms_norm(do, both, scale, epsilon=epsilon), None, None, both


@formula("InstanceNormalization")
def instance_norm(do: Arithmetic, x: Term, scale: Term, bias: Term, *, epsilon: float = 1e-5) -> Term:
    unit = _normalised(do, x, _from(2, x), epsilon)
    return _affine(do, unit, by_channel(do, scale, x), by_channel(do, bias, x))


@formula("GroupNormalization")
def group_norm(
    do: Arithmetic, x: Term, scale: Term, bias: Term, *, num_groups: int, epsilon: float = 1e-5, **_: int
) -> Term:
    unit = _normalised(do, do("Reshape", x, [x.shape[0], num_groups, -1]), [2], epsilon)
    unit = do("Reshape", unit, [x.shape[0], scale.shape[0], -1])
    return do("Reshape", _affine(do, unit, by_channel(do, scale, unit), by_channel(do, bias, unit)), list(x.shape))


@formula("LpNormalization")
def lp_norm(do: Arithmetic, x: Term, *, axis: int = -1, p: int = 2) -> Term:
    size = (
        do("Sqrt", total(do, squares(do, x), [axis], "sum of squares")) if p == 2 else total(do, do("Abs", x), [axis])
    )
    return do("Div", x, do("Max", size, 2.0**-24))


@formula("Softplus")
def softplus(do: Arithmetic, x: Term) -> Term:
    return do("Log", do("Add", do("Exp", x, means="exponential"), 1.0))


def _shifted(do: Arithmetic, x: Term, axis: int | None, opset: int) -> tuple[Term, Term, Term]:
    """The scores less their largest, their exponentials, and the total of those."""
    axes = [-1 if axis is None else axis] if opset >= 13 else list(_from(1 if axis is None else axis, x))
    powers = do("Exp", shifted := do("Sub", x, do("ReduceMax", x, axes)))
    return shifted, powers, total(do, powers, axes)


@formula("Softmax")
def softmax(do: Arithmetic, x: Term, *, opset: int, axis: int | None = None) -> Term:
    return do("Div", *_shifted(do, x, axis, opset)[1:])


@formula("LogSoftmax")
def log_softmax(do: Arithmetic, x: Term, *, opset: int, axis: int | None = None) -> Term:
    shifted, _, whole = _shifted(do, x, axis, opset)
    return do("Sub", shifted, do("Log", whole))
