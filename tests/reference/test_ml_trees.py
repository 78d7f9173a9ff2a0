"""Tree ensembles against onnxruntime, on random trees whose thresholds the data hits exactly."""

from collections import defaultdict

import numpy as np
import pytest

from bisect_prec.errors import NodeError
from bisect_prec.reference.ml import forest

from .differential import Case, integers

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
X = integers(np.float32, -2, 3, 60, 4)
X[X == 3] = np.nan


def random_trees(prefix, targets, votes_per_leaf=1, lowest=-0.3):
    """Five trees in the older layout: four full ones of depth 3, with gaps in their ids, and a lone leaf."""
    rng = np.random.default_rng(0)
    attributes = defaultdict(list)
    for tree in range(5):
        splits = 7 if tree else 0
        for node in range(2 * splits + 1):
            is_leaf = node >= splits
            entry = {
                "nodes_treeids": 2 * tree,
                "nodes_nodeids": 3 * node,
                "nodes_modes": "LEAF" if is_leaf else MODES[rng.integers(6)],
                "nodes_featureids": int(rng.integers(4)),
                "nodes_values": float(rng.integers(-1, 2)),
                "nodes_truenodeids": 0 if is_leaf else 3 * (2 * node + 1),
                "nodes_falsenodeids": 0 if is_leaf else 3 * (2 * node + 2),
                "nodes_missing_value_tracks_true": int(rng.integers(2)),
            }
            for key, value in entry.items():
                attributes[key].append(value)
            for target in rng.permutation(targets)[: votes_per_leaf * is_leaf]:
                attributes[f"{prefix}_treeids"].append(2 * tree)
                attributes[f"{prefix}_nodeids"].append(3 * node)
                attributes[f"{prefix}_ids"].append(int(target))
                attributes[f"{prefix}_weights"].append(rng.uniform(lowest, 0.22))
    return dict(attributes)


def regressor(x, **attributes):
    return Case("ai.onnx.ml:TreeEnsembleRegressor", x, **attributes)


def classifier(x, **attributes):
    return Case("ai.onnx.ml:TreeEnsembleClassifier", x, outputs=2, **attributes)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])
@pytest.mark.parametrize("function", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets", [1, 4])
def test_regressor(targets, function, transform):
    regressor(
        X,
        n_targets=targets,
        aggregate_function=function,
        post_transform=transform,
        base_values=[0.5, 0.0, -1.0, 2.0][:targets],
        **random_trees("target", targets, targets),
    ).assert_matches_onnxruntime()


@pytest.mark.parametrize("function", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_a_target_without_votes_gets_its_base_value(function):
    attributes = {"n_targets": 4, "aggregate_function": function, **random_trees("target", 4)}
    plain, base = regressor(X, **attributes), [0.5, 0.25, -1.0, 2.0]
    plain.assert_matches_onnxruntime()
    # As specified. onnxruntime drops the base value there.
    (got,) = regressor(X, base_values=base, **attributes).reference()
    np.testing.assert_array_equal(got, plain.reference()[0] + base)


def test_rows_are_independent_of_the_block_size(monkeypatch):
    monkeypatch.setattr(forest, "_BLOCK", 100)
    regressor(X, n_targets=3, **random_trees("target", 3, 2)).assert_matches_onnxruntime()


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"])
@pytest.mark.parametrize("base", [None, [0.1, -0.2, 0.0, 0.05]])
@pytest.mark.parametrize("votes_per_leaf", [1, 4])
def test_classifier(votes_per_leaf, base, transform):
    trees = random_trees("class", 4, votes_per_leaf, lowest=-2)
    case = classifier(X, classlabels_strings=list("dcba"), base_values=base, post_transform=transform, **trees)
    case.assert_matches_onnxruntime()


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("base", [None, [0.1], [0.1, -0.05]])
@pytest.mark.parametrize("lowest", [0.0, -0.3])
@pytest.mark.parametrize("columns", [[0], [1], [0, 1]], ids=str)
def test_two_classes(columns, lowest, base, transform):
    trees = random_trees("class", columns, 2, lowest)
    for labels in ({"classlabels_int64s": [5, 7]}, {"classlabels_strings": ["no", "yes"]}):
        classifier(X, base_values=base, post_transform=transform, **labels, **trees).assert_matches_onnxruntime()


def test_two_classes_with_one_vote_per_leaf():
    classifier(X, classlabels_int64s=[0, 1], **random_trees("class", 2)).assert_matches_onnxruntime()


def stump(prefix, **changes):
    return {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "nodes_values_as_tensor": np.array([0.1, 0, 0]),
        "base_values_as_tensor": np.array([1e-11]),
        f"{prefix}_treeids": [0, 0],
        f"{prefix}_nodeids": [1, 2],
        f"{prefix}_ids": [0, 0],
        f"{prefix}_weights_as_tensor": np.array([1 / 3, 2 / 3]),
    } | changes


def test_thresholds_and_weights_are_float64():
    x, expected = np.array([[0.1], [0.1 + 1e-11]]), [1 / 3 + 1e-11, 2 / 3 + 1e-11]
    assert regressor(x, n_targets=1, **stump("target")).reference()[0][:, 0].tolist() == expected
    labels, scores = classifier(x, classlabels_int64s=[3, 4], **stump("class")).reference()
    assert (labels.tolist(), scores[:, 1].tolist()) == ([3, 4], expected)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "cycle"),
        ({"nodes_truenodeids": [9, 0, 0]}, "does not have"),
        ({"nodes_featureids": [4, 0, 0]}, "feature 4 of 4"),
    ],
)
def test_broken_trees_raise(changes, reason):
    with pytest.raises(NodeError, match=reason):
        regressor(X, n_targets=1, **stump("target", **changes)).reference()


def ensemble_with_sets(function=1, transform=0):
    """Three trees, each a root over two splits over four leaves."""
    rng = np.random.default_rng(function)
    return Case(
        "ai.onnx.ml:TreeEnsemble",
        X.astype(np.float64),
        version=5,
        n_targets=2,
        aggregate_function=function,
        post_transform=transform,
        tree_roots=[0, 3, 6],
        nodes_modes=np.array([6, 0, 1, 2, 3, 6, 4, 5, 6], np.uint8),
        membership_values=np.array([1, -2, np.nan, 0, np.nan, 2, -1, 0, np.nan]),
        nodes_featureids=rng.integers(4, size=9).tolist(),
        nodes_splits=rng.integers(-1, 2, 9).astype(np.float64),
        nodes_missing_value_tracks_true=rng.integers(2, size=9).tolist(),
        nodes_truenodeids=[1, 0, 2, 4, 4, 6, 7, 8, 10],
        nodes_falsenodeids=[2, 1, 3, 5, 5, 7, 8, 9, 11],
        nodes_trueleafs=[0, 1, 1] * 3,
        nodes_falseleafs=[0, 1, 1] * 3,
        leaf_targetids=rng.integers(2, size=12).tolist(),
        leaf_weights=rng.standard_normal(12),
    )


@pytest.mark.parametrize("function", [0, 1, 2, 3])
def test_tree_ensemble(function):
    ensemble_with_sets(function).assert_matches_onnxruntime(tolerance=1e-14)


def test_tree_ensemble_numbers_its_transforms_as_specified():
    # onnxruntime has 1 and 2 the wrong way round.
    scores, softmax, logistic = (ensemble_with_sets(transform=n).reference()[0] for n in range(3))
    np.testing.assert_allclose(softmax, np.exp(scores) / np.exp(scores).sum(1, keepdims=True), rtol=1e-14)
    np.testing.assert_allclose(logistic, (1 + np.tanh(scores / 2)) / 2, rtol=1e-13)
    ensemble_with_sets(transform=3).assert_matches_onnxruntime()
