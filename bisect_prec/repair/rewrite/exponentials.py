"""Exponentials that overflow on their way to a probability, and probabilities that vanish before a logarithm."""

import math
from typing import NamedTuple

from ...base.phrases import number
from ...graph.model import Node
from .patch import Patch, Writer
from .view import View

# They pick or rearrange the elements of their first input, so a logarithm can go before them.
_PICKING = ("Gather", "GatherElements", "GatherND", "Slice", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze")


class _Softmax(NamedTuple):
    x: str
    axes: tuple[int, ...] | None
    nodes: tuple[Node, ...]


def softmax(view: View, node: Node) -> Patch | None:
    """exp(x) / sum(exp(x)), and exp(x) / (1 + exp(x))."""
    if found := _spelled_softmax(view, node):
        axis = _operator_axis(view, found)
        how = "took the maximum off first" if axis is None else "replaced it by Softmax, which takes the maximum off"
        write = Patch(view, found.nodes, f"Found a spelled-out softmax, and {how}.").at(node)
        if axis is None:
            weights = write.add("Exp", _shifted(write, found))
            write.add("Div", weights, write.reduce("ReduceSum", weights, found.axes))
        else:
            write.add("Softmax", found.x, axis=axis)
        return write.finish()
    for above, below, inverting in view.quotient(node):
        top, nodes = view.made_by(above, "Exp"), _one_plus_exp(view, below)
        if top and nodes and view.is_same(above, nodes[0].outputs[0]):
            inner = {top, *nodes, *inverting}
            if view.is_private(inner, node):
                write = Patch(view, [*inner, node], "Replaced exp(x) / (1 + exp(x)) by Sigmoid.").at(node)
                write.add("Sigmoid", top.inputs[0])
                return write.finish()
    return None


def log_of_exponentials(view: View, node: Node) -> Patch | None:
    """log(sum(exp(x))) and log(1 + exp(x))."""
    if node.op != "Log":
        return None
    if (nodes := _one_plus_exp(view, node.inputs[0])) and view.is_private(nodes, node):
        write = Patch(view, [*nodes, node], "Replaced log(1 + exp(x)) by Softplus.").at(node)
        write.add("Softplus", nodes[0].inputs[0])
        return write.finish()
    total = view.reduction(node.inputs[0], "ReduceSum")
    exp = view.made_by(total.source, "Exp") if total else None
    if not (total and exp and view.is_private([exp, *total.nodes], node)):
        return None
    write = Patch(view, [exp, *total.nodes, node], "Replaced log(sum(exp(x))) by ReduceLogSumExp.").at(node)
    write.reduce("ReduceLogSumExp", exp.inputs[0], total.axes, total.keepdims)
    return write.finish()


def log_of_probability(view: View, node: Node) -> Patch | None:
    """The logarithm straight from the scores. The probabilities stay if something else reads them."""
    if node.op != "Log":
        return None
    guard = view.guard(node.inputs[0])
    tensor, picks = guard.source if guard else node.inputs[0], list[Node]()
    while pick := view.made_by(tensor, *_PICKING):
        tensor, picks = pick.inputs[0], [*picks, pick]
    patch = Patch(view, [node, *picks, *([guard.node] if guard else [])], "")
    write = patch.at(node)
    if not (found := _log_from_scores(view, write, tensor)):
        return None
    result, nodes, patch.description = found
    patch.cures |= set(nodes)
    for pick in reversed(picks):
        result = write.copy(pick, [result, *pick.inputs[1:]])
    if guard:
        _guard_logarithm(write, result, guard.op, guard.value)
    return write.finish()


def guarded_log(view: View, node: Node) -> Patch | None:
    """The guard of a logarithm sets the result for zero, so it cannot be raised. Its own logarithm fits."""
    guard = view.guard(node.inputs[0]) if node.op == "Log" else None
    if guard is None or guard.value >= view.format.smallest_normal or not view.is_private([guard.node], node):
        return None
    text = f"Moved the guard {number(guard.value, 2)} after the logarithm, where it is {number(math.log(guard.value))}."
    write = Patch(view, [guard.node], text).at(node)
    _guard_logarithm(write, write.add("Log", write.add("Relu", guard.source)), guard.op, guard.value)
    return write.finish()


def _guard_logarithm(write: Writer, logarithm: str, op: str, value: float) -> None:
    # log(a + b) = max(log a, log b) + softplus(-|log a - log b|)
    larger = write.add("Max", logarithm, math.log(value))
    if op == "Add":
        gap = write.add("Abs", write.add("Sub", logarithm, math.log(value)))
        write.add("Add", larger, write.add("Softplus", write.add("Neg", gap)))


def _log_from_scores(view: View, write: Writer, tensor: str) -> tuple[str, tuple[Node, ...], str] | None:
    node = view.made_by(tensor, "Softmax", "Sigmoid", "Sub", "Div", "Mul")
    if node is None:
        return None
    if node.op == "Softmax":
        return (
            write.add("LogSoftmax", *node.inputs, **node.attributes),
            (node,),
            "Replaced Log of Softmax by LogSoftmax.",
        )
    if node.op == "Sigmoid":
        result = write.add("Neg", write.add("Softplus", write.add("Neg", *node.inputs)))
        return result, (node,), "Replaced log(sigmoid(x)) by -softplus(-x)."
    if node.op == "Sub" and view.scalar(node.inputs[0]) == 1 and (sigmoid := view.made_by(node.inputs[1], "Sigmoid")):
        result = write.add("Neg", write.add("Softplus", *sigmoid.inputs))
        return result, (sigmoid, node), "Replaced log(1 - sigmoid(x)) by -softplus(x)."
    if not (found := _spelled_softmax(view, node)):
        return None
    if (axis := _operator_axis(view, found)) is None:
        shifted = _shifted(write, found)
        result = write.add("Sub", shifted, write.reduce("ReduceLogSumExp", shifted, found.axes))
        return result, found.nodes, "Replaced the logarithm of a spelled-out softmax by x - ReduceLogSumExp(x)."
    result = write.add("LogSoftmax", found.x, axis=axis)
    return result, found.nodes, "Replaced the logarithm of a spelled-out softmax by LogSoftmax."


def _spelled_softmax(view: View, node: Node) -> _Softmax | None:
    for above, below, inverting in view.quotient(node):
        top, total = view.made_by(above, "Exp"), view.reduction(below, "ReduceSum")
        summed = view.made_by(total.source, "Exp") if total else None
        if top and total and summed and (total.keepdims or not total.axes) and view.is_same(above, total.source):
            inner = {top, summed, *total.nodes, *inverting}
            return _Softmax(top.inputs[0], total.axes, (*inner, node)) if view.is_private(inner, node) else None
    return None


def _operator_axis(view: View, found: _Softmax) -> int | None:
    """Before opset 13, Softmax also takes in every axis after its own."""
    if not found.axes or len(found.axes) > 1:
        return None
    return found.axes[0] if view.opset >= 13 or view.from_the_end(found.x, found.axes) == (-1,) else None


def _shifted(write: Writer, found: _Softmax) -> str:
    return write.add("Sub", found.x, write.reduce("ReduceMax", found.x, found.axes))


def _one_plus_exp(view: View, tensor: str) -> tuple[Node, ...]:
    """The Exp and the Add."""
    total = view.made_by(tensor, "Add")
    other, constant = (total and view.with_scalar(total)) or ("", 0)
    exp = view.made_by(other, "Exp")
    return (exp, total) if total and exp and constant == 1 else ()
