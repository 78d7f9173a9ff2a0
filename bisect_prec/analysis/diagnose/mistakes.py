"""The mistakes that a converter can make, each as a change to the original that can be run."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from ...base.numerics.error import distances, unravel
from ...base.numerics.formats import Array, is_float
from ...base.phrases import listed, number, told_apart
from ...graph.model import Node
from ...graph.roles import is_quantized
from ...graph.types import TYPE_ATTRIBUTES
from ..oracles.original.sides import Piece, Sides
from ..oracles.original.weights import Layout, layouts_of
from ..wording.causes import named


class Mistake(NamedTuple):
    words: str
    """Such as "without act (Relu)"."""
    piece: Piece


def mistakes_in(sides: Sides) -> Iterator[Mistake]:
    """Of two with the same result, the earlier is the better description."""
    yield from _other_weights(sides)
    yield from _other_nodes(sides)
    original = sides.faithful
    for node in original.model.graph.nodes:
        if node.bodies or len(node.outputs) != 1:
            continue
        for name in filter(None, node.inputs):
            if name not in original.weights:
                skip = replace(node, op="Identity", domain="", opset=1, inputs=[name], proto=NodeProto())
                yield Mistake(f"without {named(node)}", original.with_node(node, skip))
        if len(node.inputs) == 2 and all(node.inputs):
            swapped = replace(node, inputs=node.inputs[::-1])
            yield Mistake(f"with the operands of {named(node)} swapped", original.with_node(node, swapped))
    for name, weight in original.weights.items():
        if is_float(weight):
            yield Mistake(f"without {name}", original.with_weights({name: np.zeros_like(weight)}))


def computing_nodes(piece: Piece) -> list[Node]:
    """All but those that only convert a value."""
    return [node for node in piece.model.graph.nodes if node.op != "Cast" and "uantizeLinear" not in node.op]


def _other_weights(sides: Sides) -> Iterator[Mistake]:
    for name, weight in sides.original.weights.items():
        if is_float(weight):
            for layout in layouts_of(sides.stored, weight):
                if not (is_rounding := layout.rounds(weight)).all():
                    words = _how_it_differs(name, weight, layout, is_rounding)
                    yield Mistake(words, sides.faithful.with_weights({name: layout.values}))
        elif weight.dtype.kind == "i":
            for values in sides.converted.weights.values():
                if (values.dtype, values.shape) == (weight.dtype, weight.shape) and np.any(values != weight):
                    words = (
                        f"with {listed(values.ravel().tolist())} in {name} instead of {listed(weight.ravel().tolist())}"
                    )
                    yield Mistake(words, sides.faithful.with_weights({name: values}))


def _how_it_differs(name: str, weight: Array, layout: Layout, is_rounding: Array) -> str:
    values = layout.values
    if weight.size == 1:
        got, right = told_apart(values.item(), weight.item())
        return f"with {got} in {name} instead of {right}"
    if not values.any():
        return f"with zeros in {name}"
    if weight.ndim == 2 and weight.shape == weight.T.shape and layout.rounds(weight.T).all():
        return f"with {name} transposed"
    factor = float(np.vdot(values, weight) / np.vdot(weight, weight))
    if layout.rounds(factor * weight).all():
        return f"with {name} multiplied by {told_apart(factor, 1.0)[0] if abs(factor - 1) < 0.1 else number(factor, 2)}"
    reordered = np.empty(weight.size)
    reordered[np.argsort(values, None)] = np.sort(weight, None)
    if layout.rounds(reordered.reshape(weight.shape)).all():
        return f"with the values of {name} in another order"
    index = unravel(int(np.where(is_rounding, 0, distances(values, weight)).argmax()), weight.shape)
    got, right = told_apart(values.item(index), weight.item(index))
    return f"with other values in {name}, such as {got} instead of {right} at {list(index)}"


def _other_nodes(sides: Sides) -> Iterator[Mistake]:
    """A node that only the converted model has, in the place of one that only the original has."""
    ours, theirs = computing_nodes(sides.converted), computing_nodes(sides.faithful)
    for node in _not_among(theirs, ours):
        for other in _not_among(ours, theirs):
            if (len(other.inputs), len(other.outputs)) != (len(node.inputs), len(node.outputs)):
                continue
            words = f"with {other.op} in the place of {named(node)}"
            if other.op == node.op:
                got, right = _attributes(other), _attributes(node)
                keys = [key for key in got | right if got.get(key) != right.get(key)]
                changes = [f"{key} {got.get(key, 'unset')} instead of {right.get(key, 'unset')}" for key in keys]
                words = f"with {' and '.join(changes)} in {named(node)}"
            new = replace(node, op=other.op, domain=other.domain, opset=other.opset, proto=other.proto)
            yield Mistake(words, sides.faithful.with_node(node, new))


def _not_among(nodes: list[Node], others: list[Node]) -> list[Node]:
    known = [(node.op, _attributes(node)) for node in others]
    return [n for n in nodes if not (n.bodies or is_quantized(n)) and (n.op, _attributes(n)) not in known]


def _attributes(node: Node) -> dict[str, str]:
    values = {key: value for key, value in node.attributes.items() if key not in TYPE_ATTRIBUTES}
    return {key: number(value, 6) if isinstance(value, float) else str(value)[:40] for key, value in values.items()}
