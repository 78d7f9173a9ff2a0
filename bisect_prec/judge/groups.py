"""Rows that belong together, such as the passages of a query, as the classes of a metric."""

import math

import numpy as np

from ..base.numerics.formats import Array
from .metrics.metric import Measured, Metric
from .metrics.pair import Pair


def compares_rows(metric: Metric, shape: tuple[int, ...], group: int | None) -> bool:
    """An output with classes of its own keeps them, unless it is to be ranked."""
    has_one_score = math.prod(shape[1:]) == 1
    return bool(group and shape and metric.needs_classes and (metric.ranks or has_one_score))


def measured_in_groups(metric: Metric, pair: Pair, group: int) -> Measured:
    """Each row gets its group's ratio. Rows beyond the last whole group do not count."""
    rows = len(pair.got)
    whole = rows - rows % group

    def regrouped(values: Array) -> Array:
        return np.moveaxis(values[:whole].reshape(whole // group, group, *values.shape[1:]), 1, -1)

    found = metric.measure(Pair(*map(regrouped, (pair.got, pair.reference, pair.counted))), ())
    return Measured(found.figure, np.pad(np.repeat(found.row_ratios, group), (0, rows - whole)))
