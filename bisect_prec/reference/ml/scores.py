"""What the regressors and classifiers share: their input rows, class labels and score transforms."""

from collections.abc import Sequence

import numpy as np

from bisect_prec.errors import Unsupported
from bisect_prec.reference.ops.activations import sigmoid, softmax
from bisect_prec.reference.registry import Array


def as_rows(x: Array) -> Array:
    """Samples by features, in float64. A vector is one sample."""
    if x.ndim > 2:
        raise Unsupported(f"an input of rank {x.ndim}")
    return np.atleast_2d(np.asarray(x, np.float64))


def label_array(integers: Sequence[int], strings: Sequence[str]) -> Array:
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def transform_scores(scores: Array, transform: str) -> Array:
    """Apply `post_transform` to rows of scores. As in onnxruntime, only PROBIT acts on a lone column."""
    if transform == "PROBIT":
        from scipy.special import ndtri

        return ndtri(scores)
    if transform == "NONE" or scores.shape[1] == 1:
        return scores
    if transform == "LOGISTIC":
        return sigmoid(scores)
    if transform == "SOFTMAX":
        return softmax(scores)
    if transform != "SOFTMAX_ZERO":
        raise Unsupported(f"post_transform {transform}")
    largest = scores.max(axis=1, keepdims=True)
    weights = np.exp(scores - largest)
    # A score within 1e-7 of zero stands for itself, not for its exponential, and is left out of the sum.
    counted = np.abs(scores) > np.float32(1e-7)
    total = weights.sum(axis=1, keepdims=True, where=counted)
    return np.where(counted, weights, scores * np.exp(-largest)) / total


def two_class_scores(score: Array, transform: str, *, is_probability: bool) -> Array:
    """Columns for the negative and the positive class, from the positive class's score alone."""
    if transform == "PROBIT":
        raise Unsupported("PROBIT on one score for two classes, where onnxruntime leaves a column unset")
    if transform == "LOGISTIC":
        return sigmoid(np.stack([-score, score], axis=1))
    return np.stack([1 - score if is_probability else -score, score], axis=1)
