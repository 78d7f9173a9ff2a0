"""The error along the graph, reduced to the columns of a plot."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..report import NodeResult, Report
from .marks import drift_of, limit_of

NO_INTERMEDIATES = "This run shows no inner tensors, so no node was measured. See the probes."


class Column(NamedTuple):
    node: int
    """The worst."""
    error: float | None
    """The worst that is finite. An infinity has no height."""
    is_infinite: bool


def columns_for(nodes: Sequence[NodeResult], columns: int) -> list[Column]:
    """With fewer nodes than columns, each fills several."""
    errors = [drift_of(node) for node in nodes]
    starts = [column * len(nodes) // columns for column in range(columns + 1)]
    found = []
    for column in range(columns if nodes else 0):
        stretch = range(starts[column], max(starts[column + 1], starts[column] + 1))
        known = {index: error for index in stretch if (error := errors[index]) is not None}
        infinite = [index for index, error in known.items() if not math.isfinite(error)]
        node = infinite[0] if infinite else max(known, key=known.__getitem__, default=stretch[0])
        found.append(Column(node, max(filter(math.isfinite, known.values()), default=None), bool(infinite)))
    return found


def columns_of(index: int, count: int, columns: int) -> range:
    """Those in which this node, of `count`, takes part."""
    first, stop = -(-index * columns // count), -(-(index + 1) * columns // count)
    return range(min(first, stop - 1), stop)


def decades(report: Report) -> tuple[int, int]:
    """How many powers of ten to show below the limit, and above it. A few extremes do not stretch them."""
    limit = limit_of(report)
    errors = sorted(error for error in map(drift_of, report.nodes) if error and error < math.inf) or [limit]
    below = math.log10(limit) - math.log10(errors[len(errors) // 20])
    above = math.log10(min(errors[-1], 10)) - math.log10(limit)
    return min(max(math.ceil(below), 2), 6), min(max(math.ceil(above), 1), 6)
