"""Support vector machines, in the layout of libsvm."""

from collections.abc import Sequence

import numpy as np

from bisect_prec.errors import Unsupported
from bisect_prec.reference.ml.scores import as_rows, label_array, transform_scores, two_class_scores
from bisect_prec.reference.ops.activations import sigmoid
from bisect_prec.reference.registry import ML, Array, operator

SMALLEST_PAIR_PROBABILITY = 1e-7


def _kernel(rows: Array, support_vectors: Sequence[float], kind: str, parameters: Sequence[float]) -> Array:
    vectors = np.reshape(support_vectors, (-1, rows.shape[1]))
    gamma, offset, degree = parameters or (0.0, 0.0, 0.0)
    if kind == "RBF":
        from scipy.spatial.distance import cdist

        # Not |a|^2 + |b|^2 - 2ab, which cancels for points that are close together.
        return np.exp(-gamma * cdist(rows, vectors, "sqeuclidean"))
    products = rows @ vectors.T
    if kind == "LINEAR":
        return products
    if kind == "POLY":
        return (gamma * products + offset) ** degree
    if kind == "SIGMOID":
        return np.tanh(gamma * products + offset)
    raise Unsupported(f"kernel_type {kind}")


@operator("SVMRegressor", domain=ML, traits=["sums"])
def svm_regressor(
    x: Array,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Sequence[float] = (),
) -> Array:
    if post_transform != "NONE":
        raise Unsupported(f"post_transform {post_transform}, which is specified but onnxruntime ignores")
    rows = as_rows(x)
    features = _kernel(rows, support_vectors, kernel_type, kernel_params) if n_supports else rows
    scores = features @ np.reshape(coefficients, (-1, 1)) + rho[0]
    return np.where(scores > 0, 1.0, -1.0) if one_class else scores


@operator("SVMClassifier", domain=ML)
def svm_classifier(
    x: Array,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Array, Array]:
    labels = label_array(classlabels_ints, classlabels_strings)
    rows, classes = as_rows(x), len(labels)
    if not sum(vectors_per_class):
        scores = rows @ np.reshape(coefficients, (classes, -1)).T + rho[0]
        winners = scores.argmax(axis=1)
        if classes == 2 and not prob_a:
            # onnxruntime picks the second class whenever the better score is high, whoever has it.
            best = scores.max(axis=1)
            winners[best >= 0.5 if min(coefficients) >= 0 else best > 0] = 1
        return labels[winners], transform_scores(scores, post_transform)

    first, second = np.triu_indices(classes, 1)
    kernel = _kernel(rows, support_vectors, kernel_type, kernel_params)
    # shares[row, i, k] is what the vectors of class i say against its k-th rival, itself not counted.
    ends = np.cumsum(vectors_per_class)[:-1]
    weights = np.split(np.reshape(coefficients, (classes - 1, -1)), ends, axis=1)
    shares = np.stack([k @ w.T for k, w in zip(np.split(kernel, ends, axis=1), weights, strict=True)], 1)
    decisions = shares[:, first, second - 1] + shares[:, second, first] + rho

    votes = np.zeros((len(rows), classes), np.intp)
    np.add.at(votes, (np.arange(len(rows))[:, None], np.where(decisions > 0, first, second)), 1)
    predicted = labels[votes.argmax(axis=1)]
    if prob_a:
        wins = sigmoid(-(decisions * prob_a + prob_b))
        wins = np.clip(wins, SMALLEST_PAIR_PROBABILITY, 1 - SMALLEST_PAIR_PROBABILITY)
        pairwise = np.zeros((len(rows), classes, classes))
        pairwise[:, first, second], pairwise[:, second, first] = wins, 1 - wins
        return predicted, transform_scores(_couple(pairwise), post_transform)
    if classes == 2:
        is_probability = post_transform != "NONE"
        return predicted, two_class_scores(decisions[:, 0], post_transform, is_probability=is_probability)
    return predicted, transform_scores(decisions, post_transform)


def _couple(pairwise: Array) -> Array:
    """Class probabilities from r[row, i, j], the probability that class i beats class j.

    Minimises p'Qp subject to sum(p) = 1, one coordinate at a time (Wu, Lin and Weng's second method).
    libsvm stops early, and the model's answer is that iterate, so the exact minimum would be 1e-3 off.
    """
    rows, classes, _ = pairwise.shape
    # Q[i, j] = -r[i, j] r[j, i], and Q[i, i] = sum over j of r[j, i]^2.
    form = -pairwise * pairwise.swapaxes(1, 2)
    form[:, np.arange(classes), np.arange(classes)] = np.square(pairwise).sum(axis=1)
    probabilities = np.full((rows, classes), 1 / classes)
    unsettled = np.arange(rows)
    for _ in range(100):
        q, p = form[unsettled], probabilities[unsettled]
        gradient = np.einsum("rij,rj->ri", q, p)
        gap = np.abs(gradient - np.vecdot(p, gradient)[:, None]).max(axis=1)
        moving = ~(gap < 0.005 / classes)
        unsettled, q, p, gradient = unsettled[moving], q[moving], p[moving], gradient[moving]
        if not unsettled.size:
            break
        for i in range(classes):
            step = (np.vecdot(p, gradient) - gradient[:, i]) / q[:, i, i]
            p[:, i] += step
            total = 1 + step[:, None]
            p, gradient = p / total, (gradient + step[:, None] * q[:, i]) / total
        probabilities[unsettled] = p
    return probabilities
