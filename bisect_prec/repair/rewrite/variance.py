"""A variance or a covariance as the difference of two large terms."""

import math

from ...graph.model import Node
from .patch import Patch
from .view import Reduction, View

_MEANS = ("ReduceMean", "ReduceSum")


def two_pass_variance(view: View, node: Node) -> Patch | None:
    """mean(x y) - mean(x) mean(y) = mean((x - mean(x)) (y - mean(y))). A mean may be a scaled sum."""
    if node.op != "Sub":
        return None
    left, left_factor, left_scaling = view.unscaled(node.inputs[0])
    right, right_factor, right_scaling = view.unscaled(node.inputs[1])
    total = view.reduction(left, *_MEANS, "ReduceSumSquare")
    if total is None:
        return None
    is_squared = total.node.op == "ReduceSumSquare"
    product, values = (total.node, [total.source] * 2) if is_squared else _factors(view, total.source)
    of_means, means = _factors(view, right)
    if not (product and of_means):
        return None
    sources = []
    for tensor, factor, _ in map(view.unscaled, means):
        mean = view.reduction(tensor, *_MEANS)
        if not (mean and mean.keepdims == total.keepdims and view.are_same_axes(mean.source, mean.axes, total.axes)):
            return None
        sources.append(mean.source)
        right_factor *= factor * _terms(view, mean)
    if not any(all(map(view.is_same, values, order)) for order in (sources, sources[::-1])):
        return None
    inner = {product, of_means, *total.nodes, *left_scaling, *right_scaling}
    if not (
        math.isclose(left_factor * _terms(view, total), right_factor, rel_tol=1e-6) and view.is_private(inner, node)
    ):
        return None
    text = "Made a one-pass variance two-pass: the mean is now taken off before squaring."
    write = Patch(view, [*inner, node], text).at(node)
    values = [view.source(x) for x in values]
    centred = {x: write.add("Sub", x, write.reduce("ReduceMean", x, total.axes)) for x in dict.fromkeys(values)}
    variance = write.reduce("ReduceMean", write.add("Mul", *(centred[x] for x in values)), total.axes, total.keepdims)
    if not math.isclose(right_factor, 1, rel_tol=1e-6):
        write.add("Mul", variance, left_factor * _terms(view, total))
    return write.finish()


def _factors(view: View, tensor: str) -> tuple[Node | None, list[str]]:
    if square := view.power(tensor, 2):
        return square, [square.inputs[0]] * 2
    product = view.made_by(tensor, "Mul")
    return product, product.inputs if product else []


def _terms(view: View, reduction: Reduction) -> float:
    """How many times the mean it is. NaN if that depends on the data."""
    return 1 if reduction.node.op == "ReduceMean" else math.prod(view.extent(reduction) or [math.nan])
