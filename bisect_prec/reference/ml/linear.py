"""Linear regressors and classifiers."""

from collections.abc import Sequence

import numpy as np

from bisect_prec.reference.ml.scores import as_rows, label_array, transform_scores, two_class_scores
from bisect_prec.reference.registry import ML, Array, operator


@operator("LinearRegressor", domain=ML, traits=["sums"])
def linear_regressor(
    x: Array,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Array:
    scores = as_rows(x) @ np.reshape(coefficients, (targets, -1)).T
    if len(intercepts) == targets:
        scores += intercepts
    return transform_scores(scores, post_transform)


@operator("LinearClassifier", domain=ML, traits=["sums"])
def linear_classifier(
    x: Array,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,  # Records how the model was trained. The transform alone decides the scores.
    post_transform: str = "NONE",
) -> tuple[Array, Array]:
    labels = label_array(classlabels_ints, classlabels_strings)
    columns = len(coefficients) // x.shape[-1]
    scores = linear_regressor(x, coefficients=coefficients, intercepts=intercepts, targets=columns)
    if columns > 1:
        return labels[scores.argmax(axis=1)], transform_scores(scores, post_transform)
    if len(labels) != 2:
        raise ValueError(f"one score cannot decide between {len(labels)} classes")
    score = scores[:, 0]
    return labels[(score > 0).astype(np.intp)], two_class_scores(score, post_transform, is_probability=True)
