"""The mean KL divergence of the softmax over the last axis from the reference's."""

import numpy as np

from ...base.numerics.formats import Array
from .metric import Pooled
from .pair import Pair, choices


def divergences(got: Array, reference: Array) -> Array:
    """KL(softmax(reference) || softmax(got)), in nats."""

    def log_softmax(logits: Array) -> Array:
        shifted = logits - logits.max(-1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))

    wanted, given = log_softmax(reference), log_softmax(got)
    weights = np.exp(wanted)
    divergence = np.fmin(np.where(weights == 0, 0, weights * (wanted - given)).sum(-1), np.inf)
    return np.where((got == reference).all(-1), 0, np.maximum(divergence, 0))


class Kl(Pooled):
    name, needs_classes = "kl", True

    @classmethod
    def default_limit(cls, relative: float) -> float:
        return 0.01

    @staticmethod
    def terms(pair: Pair) -> tuple[Array, ...]:
        counts = choices(pair)
        return np.where(counts, divergences(pair.got, pair.reference), 0), counts

    @staticmethod
    def value(divergence: Array, count: Array) -> Array:
        return np.asarray(divergence / np.maximum(count, 1))
