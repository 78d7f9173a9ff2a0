"""The error along the graph, as a multiple of the tolerance, reduced to the columns of a plot."""

import math
from collections.abc import Sequence

from ..report import NodeResult

NO_INTERMEDIATES = "The subject shows no intermediates, so no node was measured. See the probes."


def worst_per_column(nodes: Sequence[NodeResult], columns: int) -> list[int]:
    """The node that stands for each column. With fewer nodes than columns, each fills several."""
    starts = [column * len(nodes) // columns for column in range(columns + 1)]
    stretches = (range(starts[i], max(starts[i + 1], starts[i] + 1)) for i in range(columns if nodes else 0))
    return [max(stretch, key=lambda index: nodes[index].ratio or 0) for stretch in stretches]


def columns_of(index: int, count: int, columns: int) -> range:
    """Those in which this node, of `count`, takes part."""
    first, stop = -(-index * columns // count), -(-(index + 1) * columns // count)
    return range(min(first, stop - 1), stop)


def decades(nodes: Sequence[NodeResult]) -> tuple[int, int]:
    """How many powers of ten to show below the tolerance, and above it. A few extremes do not stretch them."""
    ratios = sorted(node.ratio for node in nodes if node.ratio and 0 < node.ratio < math.inf) or [1.0]
    below, above = -math.log10(ratios[len(ratios) // 20]), math.log10(ratios[-1])
    return min(max(math.ceil(below), 2), 6), min(max(math.ceil(above), 1), 3)
