"""Spelled-out norms and lengths, whose squares leave the format's range although their results do not."""

import math
from typing import NamedTuple

import numpy as np

from ...base.numerics.formats import FLOAT32
from ...base.phrases import number
from ...graph.model import Node
from .opset import HIGHEST_OPSET
from .patch import Patch, Writer
from .view import HEADROOM, Guard, Reduction, View

_FIRST_OPSET = {"LayerNormalization": 17, "RMSNormalization": 23}


class _Root(NamedTuple):
    """outer(sqrt(inner(factor * reduction(x^2)))), where both guards are optional."""

    x: str
    reduction: Reduction
    factor: float
    inner: Guard | None
    outer: Guard | None
    nodes: tuple[Node, ...]


def norm_operator(view: View, node: Node) -> Patch | None:
    """x / sqrt(mean(x^2) + epsilon) over the last axes, as the operator that squares in float32."""
    root = _norm(view, node)
    if root is None or root.outer or (root.inner and root.inner.op != "Add"):
        return None
    axes = view.from_the_end(root.x, root.reduction.axes)
    if not axes or axes[0] != -len(axes) or view.format.largest**2 > FLOAT32.largest:
        return None
    extent = view.extent(root.reduction)
    last, scale = _with_parameter(view, node, "Mul", len(axes), extent)
    extent = view.model.weights[scale].shape if scale else extent
    if extent is None:
        return None
    if not math.isclose(
        root.factor * (1 if root.reduction.node.op == "ReduceMean" else math.prod(extent)), 1, rel_tol=1e-7
    ):
        return None
    uncentred, centring = _uncentred(view, root) or (None, ())
    op = "LayerNormalization" if uncentred else "RMSNormalization"
    if _FIRST_OPSET[op] > max(view.opset, HIGHEST_OPSET):
        return None
    last, bias = _with_parameter(view, last, "Add", len(axes), extent) if uncentred and scale else (last, None)
    epsilon = root.inner.value if root.inner else 0.0
    text = f"Replaced a spelled-out norm (epsilon {number(epsilon, 2)}) by {op}, which works in float32 inside."
    write = Patch(view, [*centring, *root.nodes, node], text, _FIRST_OPSET[op]).at(last)
    parameters = [scale or write.constant(np.ones(extent)), *filter(None, [bias])]
    write.add(op, uncentred or root.x, *parameters, axis=axes[0], epsilon=epsilon)
    return write.finish()


def rescaled_norm(view: View, node: Node) -> Patch | None:
    """Any x / root(x), with x divided by its largest magnitude first."""
    root = _norm(view, node)
    if root is None:
        return None
    text = "Divided a norm's input by its largest magnitude first, so that no square is over 1."
    write = Patch(view, [*root.nodes, node], text).at(node)
    unit, _, length = _rescaled(view, write, root)
    write.add("Div", unit, length)
    return write.finish()


def rescaled_root(view: View, node: Node) -> Patch | None:
    """A length, a distance or a deviation, whatever reads it."""
    is_inverse = view.power(node.outputs[0], -0.5) is node
    root = _root(view, node.outputs[0], -0.5 if is_inverse else 0.5) if node.op in ("Sqrt", "Pow", "ReduceL2") else None
    if root is None or not view.is_private(set(root.nodes) - {node}, node):
        return None
    text = "Took the largest magnitude out of a root of squares, so that no square is over 1."
    write = Patch(view, root.nodes, text).at(node)
    _, largest, length = _rescaled(view, write, root)
    result = write.add("Mul", largest, length)
    if not root.reduction.keepdims:
        result = write.reduce("ReduceMax", result, root.reduction.axes, keepdims=False)
    if is_inverse:
        write.add("Reciprocal", result)
    return write.finish()


def _rescaled(view: View, write: Writer, root: _Root) -> tuple[str, str, str]:
    """x / m, m and root / m, for m the largest magnitude. The guards are held as lengths, which fit far better."""
    axes, fmt = root.reduction.axes, view.format
    inner = max(math.sqrt(root.inner.value), fmt.smallest_subnormal) if root.inner else 0.0
    outer = max(root.outer.value, fmt.smallest_subnormal) if root.outer else 0.0
    peak = write.reduce("ReduceMax", write.add("Abs", root.x), axes)
    largest = write.add("Max", peak, max(inner, outer, fmt.smallest_normal))
    unit = write.add("Div", root.x, largest)
    op, factor, terms = "ReduceSum", root.factor, view.terms(root.reduction)
    if root.reduction.node.op == "ReduceMean":
        op = "ReduceMean"
    if view.extent(root.reduction) is None:
        terms *= HEADROOM
    elif op == "ReduceMean" and terms > fmt.largest:  # CUDA holds the count in the narrow format
        op, factor = "ReduceSum", factor / terms
    # Real kernels hold the sum of the squares in the narrow format, for a mean too.
    shrink = 2.0 ** min(0, math.floor(math.log(fmt.largest / 2 / max(terms, 1 / factor), 4)))
    small = unit if shrink == 1 else write.add("Mul", unit, shrink)
    total = write.reduce(op, write.add("Mul", small, small), axes)
    # The guard goes to the total's scale, and the factor comes out of the root, where it is nearer to 1.
    gain = math.sqrt(factor) / shrink
    if root.inner:
        share = write.add("Div", max(inner / gain, fmt.smallest_subnormal), largest)
        total = write.add(root.inner.op, total, write.add("Mul", share, share))
    length = write.add("Sqrt", total)
    if gain != 1:
        length = write.add("Mul", length, gain)
    return unit, largest, write.add(root.outer.op, length, write.add("Div", outer, largest)) if root.outer else length


def _norm(view: View, node: Node) -> _Root | None:
    """The root that this node divides the root's own input by."""
    readings = [(x, below, inverting, 0.5) for x, below, inverting in view.quotient(node)]
    readings += [(x, y, (), -0.5) for x, y in (node.inputs, node.inputs[::-1])] if node.op == "Mul" else []
    for x, below, between, exponent in readings:
        if (expanded := view.made_by(below, "Expand")) and _is_shape_of(view, expanded.inputs[1], x):
            below, between = expanded.inputs[0], (*between, expanded)
        root = _root(view, below, exponent)
        if root and view.is_same(x, root.x) and (root.reduction.keepdims or root.reduction.axes is None):
            nodes = (*root.nodes, *between)
            return root._replace(nodes=nodes) if view.is_private(nodes, node) else None
    return None


def _is_shape_of(view: View, shape: str, tensor: str) -> bool:
    """Only then does broadcasting do the work of an Expand."""
    if (stored := view.constant(shape)) is not None:
        return tuple(stored.tolist()) == view.shape(tensor)
    node = view.made_by(shape, "Shape")
    return node is not None and view.is_same(node.inputs[0], tensor)


def _root(view: View, tensor: str, exponent: float) -> _Root | None:
    outer = view.guard(tensor) if exponent > 0 else None
    tensor, nodes = (outer.source, [outer.node]) if outer else (tensor, [])
    if exponent > 0 and (length := view.reduction(tensor, "ReduceL2")):
        return _Root(view.source(length.source), length, 1.0, None, outer, (*nodes, *length.nodes))
    if not (root := view.power(tensor, exponent)):
        return None
    inner = view.guard(root.inputs[0])
    tensor, factor, scaling = view.unscaled(inner.source if inner else root.inputs[0])
    total = view.reduction(tensor, "ReduceMean", "ReduceSum", "ReduceSumSquare")
    if total is None or factor <= 0:
        return None
    nodes += [root, *([inner.node] if inner else []), *scaling, *total.nodes]
    if total.node.op == "ReduceSumSquare":
        return _Root(view.source(total.source), total, factor, inner, outer, tuple(nodes))
    square = view.power(total.source, 2)
    return _Root(view.source(square.inputs[0]), total, factor, inner, outer, (*nodes, square)) if square else None


def _uncentred(view: View, root: _Root) -> tuple[str, tuple[Node, ...]] | None:
    """What the norm's input was before its mean was taken off, and the nodes that did so."""
    centring = view.made_by(root.x, "Sub")
    mean = view.reduction(centring.inputs[1], "ReduceMean") if centring else None
    if not (centring and mean and mean.keepdims and view.is_same(mean.source, centring.inputs[0])):
        return None
    is_own_mean = view.are_same_axes(root.x, mean.axes, root.reduction.axes)
    return (view.source(mean.source), (*mean.nodes, centring)) if is_own_mean else None


def _with_parameter(
    view: View, node: Node, op: str, rank: int, extent: tuple[int, ...] | None
) -> tuple[Node, str | None]:
    """The next node and its weight, if that is the norm's own scale or bias."""
    reader = view.only_reader(node, op)
    for name in map(view.source, reader.inputs if reader else ()):
        shape = view.model.weights[name].shape if name in view.model.weights else ()
        if reader and len(shape) == rank and (shape == extent if extent else min(shape) > 1):
            return reader, name
    return node, None
