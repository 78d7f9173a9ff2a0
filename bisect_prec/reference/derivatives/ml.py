"""The linear models and the feature operators of ai.onnx.ml."""

import math
from collections.abc import Sequence

import numpy as np

from ..registry import ML, Array
from .activations import through_softmax
from .norm import dividing
from .reduce import largest, p_norm
from .rules import Backward, Linear, Point, derivative, unchanged


@derivative("Scaler", domain=ML, convert=False)
def scaler(at: Point, x: Array, *, scale: Sequence[float]) -> Linear:
    multiply = at.times(scale)
    return lambda g: multiply(g.reshape(-1, len(scale))).reshape(x.shape)


@derivative("Imputer", domain=ML, convert=False)
def imputer(at: Point, x: Array) -> Linear:
    return at.times(at.compute()[0] == x)


@derivative("Normalizer", domain=ML)
def normalizer(at: Point, x: Array, *, norm: str) -> Linear:
    x = at.real(x)
    slope = largest(x, (-1,)) if norm == "MAX" else p_norm(x, (-1,), int(norm[1]))
    # Each of these sizes is <x, slope>. A row of size 0 is left as it is.
    size = np.nansum(x * slope, -1, keepdims=True)
    return dividing(at, x, np.where(size == 0, 1, size), np.where(size == 0, 0, slope), -1)


def _transform(at: Point, y: Array, name: str) -> Linear:
    """For `post_transform`, from its result. Only PROBIT acts on a lone column."""
    if name == "PROBIT":
        return at.times(math.sqrt(2 * math.pi) * np.exp(y * y / 2))
    if name == "NONE" or y.shape[1] == 1:
        return unchanged
    if name == "LOGISTIC":
        return at.times(y * (1 - y))
    p = at.real(y)
    return lambda g: through_softmax(g, p)


@derivative("LinearRegressor", domain=ML, convert=False)
def linear_regressor(at: Point, x: Array, *, coefficients: Sequence[float], post_transform: str) -> Linear:
    weights, transform = at.real(coefficients).reshape(-1, x.shape[-1]), _transform(at, at.compute()[0], post_transform)
    return lambda g: transform(g) @ weights


@derivative("LinearClassifier", domain=ML, convert=False, several=True)
def linear_classifier(at: Point, x: Array, *, coefficients: Sequence[float], post_transform: str) -> Backward:
    weights = at.real(coefficients).reshape(-1, x.shape[-1])
    if len(weights) == 1:
        # The first of two classes has the opposite score, and only LOGISTIC transforms them.
        weights = np.concatenate([-weights, weights])
        post_transform = "LOGISTIC" if post_transform == "LOGISTIC" else "NONE"
    transform = _transform(at, at.compute()[1], post_transform)
    return lambda g_labels, g: {} if g is None else transform(g) @ weights
