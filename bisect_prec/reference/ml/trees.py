"""The tree ensemble operators: their attributes read into a Forest, and its scores finished."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bisect_prec.errors import Unsupported
from bisect_prec.reference.ml.forest import MEMBER, SPLITS, Forest, Memberships, successor_table
from bisect_prec.reference.ml.scores import as_rows, label_array, transform_scores, two_class_scores
from bisect_prec.reference.registry import ML, Array, operator


def _floats(listed: Sequence[float], tensor: Array | None) -> Array:
    return np.asarray(listed if tensor is None else tensor, np.float64).ravel()


def _forest_from_ids(
    targets: int,
    vote_treeids: Sequence[int],
    vote_nodeids: Sequence[int],
    vote_targets: Sequence[int],
    vote_weights: Array,
    *,
    nodes_treeids: Sequence[int],
    nodes_nodeids: Sequence[int],
    nodes_modes: Sequence[str],
    nodes_featureids: Sequence[int],
    nodes_truenodeids: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_values: Sequence[float] = (),
    nodes_values_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Sequence[float] = (),  # Hit rates are only a hint for speed.
    nodes_hitrates_as_tensor: Array | None = None,
) -> Forest:
    """Read the older layout, where splits and leaves share one list and go by (tree id, node id)."""
    trees = np.array(nodes_treeids, np.int64)
    keys = (trees << 32) + np.array(nodes_nodeids, np.int64)
    order = np.argsort(keys)

    def find(tree_ids: Array, node_ids: Array) -> Array:
        wanted = (tree_ids << 32) + node_ids
        found = order[np.minimum(np.searchsorted(keys, wanted, sorter=order), len(keys) - 1)]
        if (keys[found] != wanted).any():
            raise ValueError("a tree refers to a node that it does not have")
        return found

    numbers = {name: number for number, name in enumerate(SPLITS) if number != MEMBER} | {"LEAF": -1}
    if unknown := set(nodes_modes) - set(numbers):
        raise Unsupported(f"node mode {min(unknown)}")
    modes = np.array([numbers[name] for name in nodes_modes])
    is_split = modes >= 0
    steps = np.where(is_split, np.cumsum(is_split) - 1, ~np.arange(len(modes)))

    def of_splits(values: Sequence[int]) -> Array:
        return np.array(values, np.int64)[is_split] if values else np.zeros(0, np.int64)

    thresholds = _floats(nodes_values, nodes_values_as_tensor)[is_split]
    voters = find(np.array(vote_treeids, np.int64), np.array(vote_nodeids, np.int64))
    by_leaf = np.argsort(voters, kind="stable")
    return Forest(
        # A tree's root is its first node in the list, whatever its id.
        roots=steps[np.unique(trees, return_index=True)[1]],
        features=of_splits(nodes_featureids),
        thresholds=thresholds,
        successors=successor_table(
            modes[is_split],
            thresholds,
            of_splits(nodes_missing_value_tracks_true),
            steps[find(trees[is_split], of_splits(nodes_truenodeids))],
            steps[find(trees[is_split], of_splits(nodes_falsenodeids))],
        ),
        vote_starts=np.searchsorted(voters[by_leaf], np.arange(len(modes) + 1)),
        vote_targets=np.array(vote_targets, np.int64)[by_leaf],
        vote_weights=vote_weights[by_leaf],
        targets=targets,
    )


@operator("TreeEnsembleRegressor", domain=ML, traits=["steps"])
def tree_ensemble_regressor(
    x: Array,
    *,
    cache: dict[str, Any],
    n_targets: int,
    target_treeids: Sequence[int],
    target_nodeids: Sequence[int],
    target_ids: Sequence[int],
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: Array | None = None,
    base_values: Sequence[float] = (),
    base_values_as_tensor: Array | None = None,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **nodes: Any,
) -> Array:
    if "forest" not in cache:
        weights = _floats(target_weights, target_weights_as_tensor)
        cache["forest"] = _forest_from_ids(n_targets, target_treeids, target_nodeids, target_ids, weights, **nodes)
    scores, _ = cache["forest"].aggregate(as_rows(x), aggregate_function)
    base = _floats(base_values, base_values_as_tensor)
    return transform_scores(scores + base if base.size else scores, post_transform)


@operator("TreeEnsembleClassifier", domain=ML, traits=["steps"])
def tree_ensemble_classifier(
    x: Array,
    *,
    cache: dict[str, Any],
    class_treeids: Sequence[int],
    class_nodeids: Sequence[int],
    class_ids: Sequence[int],
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    base_values: Sequence[float] = (),
    base_values_as_tensor: Array | None = None,
    post_transform: str = "NONE",
    **nodes: Any,
) -> tuple[Array, Array]:
    labels = label_array(classlabels_int64s, classlabels_strings)
    if len(labels) < 2:
        raise Unsupported("a classifier with one class")
    if "forest" not in cache:
        weights = _floats(class_weights, class_weights_as_tensor)
        cache["forest"] = _forest_from_ids(len(labels), class_treeids, class_nodeids, class_ids, weights, **nodes)
    forest = cache["forest"]
    scores, voted = forest.aggregate(as_rows(x), "SUM")
    base = _floats(base_values, base_values_as_tensor)
    if len(labels) == 2:
        return _decide_between_two(forest, scores, voted, base, labels, post_transform)
    scores[:, : len(base)] += base
    voted[:, : len(base)] = True
    winners = np.where(voted, scores, -np.inf).argmax(axis=1)
    return labels[winners], transform_scores(scores, post_transform)


def _decide_between_two(
    forest: Forest, scores: Array, voted: Array, base: Array, labels: Array, transform: str
) -> tuple[Array, Array]:
    """onnxruntime's rules for two classes.

    Converters put the positive class's score in column 0 and never vote for column 1. That score is a
    probability if no weight is negative, and a margin otherwise.
    """
    has_second = voted[:, 1]
    if len(base) == 2:
        margin = scores[:, 0] + base[1]
        scores = np.where(has_second[:, None], np.stack([-margin, margin], axis=1), scores + base)
    elif len(base) == 1:
        scores[:, 0] += base[0]
    scores = np.where(voted, scores, 0.0)
    deciding = np.where(has_second, scores[:, 1], scores[:, 0])

    one_column = np.ptp(forest.vote_targets) == 0
    is_probability = bool(one_column and forest.vote_weights.min() >= 0)
    winners = (deciding > (0.5 if is_probability else 0.0)).astype(np.int64)
    # With votes in both columns, onnxruntime gives 0 or 1 in place of an integer label.
    predicted = labels[winners] if one_column or labels.dtype == object else winners

    finished = transform_scores(scores, transform)
    if len(base) != 2 and not has_second.all():
        if len(base) and not one_column:
            raise Unsupported("one base value and no vote for class 1, where onnxruntime leaves it unset")
        lone = scores[~has_second, 0]
        finished[~has_second] = two_class_scores(lone, transform, is_probability=is_probability)
    return predicted, finished


def _memberships(modes: Array, members: Array) -> Memberships:
    """Read the sets, which are listed in the order of their splits, each ended by a NaN."""
    is_end = np.isnan(members)
    splits = np.flatnonzero(modes == MEMBER)[np.cumsum(is_end)[~is_end]]
    categories, numbers = np.unique(members[~is_end], return_inverse=True)
    return Memberships(modes == MEMBER, categories, splits * len(categories) + numbers)


@operator("TreeEnsemble", domain=ML, since=5, traits=["steps"])
def tree_ensemble(
    x: Array,
    *,
    cache: dict[str, Any],
    n_targets: int,
    tree_roots: Sequence[int],
    nodes_modes: Array,
    nodes_featureids: Sequence[int],
    nodes_splits: Array,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    membership_values: Array | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Array | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Array:
    if "forest" not in cache:
        if_true = np.where(nodes_trueleafs, ~np.array(nodes_truenodeids), nodes_truenodeids)
        if_false = np.where(nodes_falseleafs, ~np.array(nodes_falsenodeids), nodes_falsenodeids)
        missing_is_true = np.array(nodes_missing_value_tracks_true)
        members = _floats((), membership_values)
        cache["forest"] = Forest(
            roots=np.array(tree_roots),
            features=np.array(nodes_featureids),
            thresholds=nodes_splits,
            successors=successor_table(nodes_modes, nodes_splits, missing_is_true, if_true, if_false),
            vote_starts=np.arange(len(leaf_targetids) + 1),
            vote_targets=np.array(leaf_targetids),
            vote_weights=leaf_weights,
            targets=n_targets,
            memberships=_memberships(nodes_modes, members) if (nodes_modes == MEMBER).any() else None,
        )
    function = ("AVERAGE", "SUM", "MIN", "MAX")[aggregate_function]
    transform = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")[post_transform]
    return transform_scores(cache["forest"].aggregate(as_rows(x), function)[0], transform)
