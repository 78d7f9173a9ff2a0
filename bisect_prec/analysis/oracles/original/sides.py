"""One twin or segment as two small models without any rounding, which can be changed and compared."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ....base.numerics.formats import Array, is_float, widen
from ....base.numerics.sizes import sample_positions
from ....graph.evaluate import Engine, Iteration, Run
from ....graph.model import Graph, Model, Node, Value, Weight
from ....graph.tiles import HUGE
from ..oracle import Oracle
from .match import is_weighted
from .oracle import Original
from .weights import Layout, Stored, layouts_of, stored_weights


@dataclass(frozen=True)
class Piece:
    """An engine for the twin or the segment."""

    model: Model
    engine: Engine

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        graph, weights = self.model.graph, self.model.weights
        given = {name: x for name, x in zip(graph.inputs, inputs, strict=True) if name and name not in weights}
        outputs = Run(self.model, given).finish(lambda inner: self.engine)
        return [outputs[name] for name in graph.outputs]

    @cached_property
    def weights(self) -> dict[str, Array]:
        """Those that it reads."""
        names = dict.fromkeys(name for node in self.model.nodes for name in node.inputs if name in self.model.weights)
        stored = {name: self.model.weights[name].read() for name in names}
        # Float32 holds every digit that a weight needs here, and a large one then stays in its file.
        return {name: x if x.dtype == np.float32 and x.size > HUGE else widen(x) for name, x in stored.items()}

    def with_weights(self, weights: Mapping[str, Array]) -> "Piece":
        changed = {name: Weight.of(np.asarray(values)) for name, values in weights.items()}
        return replace(self, model=replace(self.model, weights=self.model.weights | changed))

    def with_node(self, old: Node, new: Node) -> "Piece":
        graph = self.model.graph
        nodes = [new if node is old else node for node in graph.nodes]
        return replace(self, model=replace(self.model, graph=Graph(nodes, graph.inputs, graph.outputs)))


class Counterpart(NamedTuple):
    """The stored weight that is a rounding of an original one, in most elements or in all."""

    layout: Layout
    is_rounding: Array
    """For each element."""


@dataclass(frozen=True)
class Sides:
    converted: Piece
    original: Piece

    @classmethod
    def of(cls, node: Node, model: Model, oracle: Oracle, reference: Engine) -> "Sides | None":
        """None where the original has this very node, with these very weights."""
        if not isinstance(oracle, Original):
            return None
        if inside := oracle.inside(node):
            return cls(Piece(inside, reference), Piece(oracle.replaced(node), oracle.engine.inside))
        if node.bodies or oracle.weights.keys().isdisjoint(node.inputs):
            return None
        twin = replace(model, graph=Graph([node], node.inputs, node.outputs))
        return cls(Piece(twin, reference), Piece(replace(twin, weights=twin.weights | dict(oracle.weights)), reference))

    @property
    def spans_layers(self) -> bool:
        """Whether so few tensors match that it holds several layers."""
        model = self.original.model
        return sum(is_weighted(node, model) for node in model.nodes) > 1

    @cached_property
    def stored(self) -> list[Stored]:
        return stored_weights(self.converted.model)

    @cached_property
    def counterparts(self) -> dict[str, Counterpart]:
        """By the original's name."""
        found = {}
        for name, weight in self.original.weights.items():
            layouts = layouts_of(self.stored, weight) if is_float(weight) else ()
            # On a coarse grid, several layouts can be roundings of it.
            best = None
            for layout in sorted(layouts, key=partial(_distance, weight)):
                each = Counterpart(layout, layout.rounds(weight))
                if best is None or np.count_nonzero(each.is_rounding) > np.count_nonzero(best.is_rounding):
                    best = each
                if each.is_rounding.mean() > 0.99:
                    break
            if best and best.is_rounding.mean() > 0.5:
                found[name] = best
        return found

    @cached_property
    def rounded(self) -> dict[str, Layout]:
        """The original's weights of which the converted model holds a rounding."""
        return {name: each.layout for name, each in self.counterparts.items() if each.is_rounding.all()}

    @cached_property
    def faithful(self) -> Piece:
        """What a faultless converter would give: the original, on the stored values wherever they are roundings."""
        weights = {name: layout.values for name, layout in self.rounded.items()}
        for name, each in self.counterparts.items():
            if name not in weights:
                weights[name] = np.where(each.is_rounding, each.layout.values, self.original.weights[name])
        return self.original.with_weights(weights)


def _distance(weight: Array, layout: Layout) -> float:
    """On a sample of the elements."""
    at = sample_positions(weight.size, 1 << 16)
    return float(np.fmin(np.abs(layout.sample(layout.stored.values, at) - weight.flat[at]), 1e30).sum())
