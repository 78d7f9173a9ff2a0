"""A ZipMap's rows as the matrix that is judged. As dicts, they took a third of the time of a large table."""

from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ...base.numerics.formats import Array, widen
from ...graph.evaluate import Engine, Iteration
from ...graph.model import Model, Node, Value, Values
from ...judge.expected import Expected
from ..case import Case


def is_maps(value: Value) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def without_maps(outputs: Values) -> Values:
    def matrix(rows: list[dict[Any, float]]) -> Array:
        return np.array([list(map(itemgetter(key), rows)) for key in sorted(rows[0])]).T.copy()

    return {name: matrix(x) if is_maps(x) else x for name, x in outputs.items()}


def target_without_maps(case: Case) -> Expected:
    """The reference's outputs, for a case that has not run yet."""
    unzipped = _Unzipped(case.reference, _last_zipmaps(case.model))
    case.reference = unzipped
    target = case.target
    for node in unzipped.orders:
        # A map has no floor of its own, only its input's.
        floors = target.scales.floors
        floors.pop(node.outputs[0], None)
        if node.inputs[0] in floors:
            floors[node.outputs[0]] = unzipped.run(node, [floors[node.inputs[0]]], ())[0]
    return target._replace(values=without_maps(target.values))


class _Unzipped(NamedTuple):
    engine: Engine
    orders: dict[Node, list[int]]

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        order = self.orders.get(node)
        if order and inputs[0].shape[1:] == (len(order),) and inputs[0].size:
            return [widen(inputs[0])[:, order]]
        return self.engine.run(node, inputs, iteration)


def _last_zipmaps(model: Model) -> dict[Node, list[int]]:
    """Those that no node reads, each with its columns in the order of their keys."""
    orders = {}
    for node in (node for node in map(model.producer.get, model.graph.outputs) if node and node.op == "ZipMap"):
        keys = node.attributes.get("classlabels_strings") or node.attributes.get("classlabels_int64s", ())
        if len(set(keys)) == len(keys) and not any(node.outputs[0] in other.reads for other in model.graph.nodes):
            orders[node] = sorted(range(len(keys)), key=keys.__getitem__)
    return orders
