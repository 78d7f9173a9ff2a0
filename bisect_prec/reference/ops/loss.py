"""Classification losses."""

import numpy as np

from bisect_prec.reference.ops.activations import log_softmax
from bisect_prec.reference.registry import Array, operator


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    log_probabilities: Array,
    target: Array,
    weight: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    counted = np.ones(target.shape, bool) if ignore_index is None else target != ignore_index
    labels = np.where(counted, target, 0)
    if (labels < 0).any():
        raise IndexError("a target class is negative")
    weights = np.where(counted, 1.0 if weight is None else weight[labels], 0)
    picked = np.take_along_axis(log_probabilities, labels[:, None], 1)[:, 0]
    losses = np.where(counted, -picked * weights, 0)
    if reduction == "none":
        return losses
    return losses.sum() / {"sum": 1, "mean": weights.sum()}[reduction]


@operator("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    scores: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
    outputs: int = 2,
) -> tuple[Array, ...]:
    logs = log_softmax(scores, axis=1)
    loss = negative_log_likelihood(logs, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return (loss, logs)[:outputs]
