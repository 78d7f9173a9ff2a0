"""The original model as the oracle of its converted one."""

from dataclasses import dataclass, replace

from ....errors import InputError
from ....graph.build import UniqueNames
from ....graph.cut import with_nodes
from ....graph.model import SEGMENT, Model, Node
from ....reference.registry import find_operator, operator_of
from ..oracle import Oracle
from .engine import Side
from .match import Pairing


@dataclass(frozen=True, kw_only=True)
class Original(Oracle):
    engine: Side
    pairing: Pairing

    def inside(self, node: Node) -> Model | None:
        return self.pairing.segments[node.name].converted if node.domain == SEGMENT else None

    def replaced(self, segment: Node) -> Model:
        return self.pairing.segments[segment.name].original

    def opened(self, model: Model, segment: Node) -> Model:
        return self._flattened(model, {segment.name}, frozenset())

    def as_stored(self, model: Model, wide: frozenset[str] = frozenset()) -> Model:
        """A wide node gets the original's weights, and a wide segment becomes the original's nodes."""
        kept = {name for node in model.nodes if node.name in wide for name in node.inputs} & self.weights.keys()
        weights = model.weights | {name: self.weights[name] for name in kept}
        types = model.types | {name: weights[name].elem_type for name in kept}
        return self._flattened(replace(model, weights=weights, types=types), set(self.pairing.segments), wide)

    def _flattened(self, model: Model, segments: set[str], wide: frozenset[str]) -> Model:
        nodes, made = [], set[str]()
        model, names = replace(model, weights=dict(model.weights), types=dict(model.types)), UniqueNames(model.types)
        for node in model.graph.nodes:
            inner = [node]
            if node.domain == SEGMENT and node.name in segments:
                inner = (
                    self._restored(node, model, names)
                    if node.name in wide
                    else self.pairing.segments[node.name].converted.graph.nodes
                )
            # Segments share the quantiser of an input that they all read.
            nodes += [each for each in inner if made.isdisjoint(filter(None, each.outputs))]
            made.update(name for each in inner for name in each.outputs)
        return with_nodes(model, nodes, model.graph.outputs)

    def _restored(self, segment: Node, model: Model, names: UniqueNames) -> list[Node]:
        """The original's nodes under names of the converted model, which takes on their weights and types."""
        original = self.replaced(segment)
        graph = original.graph
        ours = dict(zip((*graph.inputs, *graph.outputs), (*segment.inputs, *segment.outputs), strict=True)) | {"": ""}
        for node in graph.nodes:
            if node.bodies or operator_of(node) is not find_operator(
                node.domain, node.op, model.opsets.get(node.domain, 0)
            ):
                raise InputError(
                    f"{node.name} cannot be copied from the reference model, whose opset differs. Unmark it."
                )
            for name in [name for name in dict.fromkeys((*node.inputs, *node.outputs)) if name not in ours]:
                ours[name] = names.claim(name)
                model.types[ours[name]] = original.types[name]
                model.weights.update({ours[name]: original.weights[name]} if name in original.weights else {})
        return [
            replace(n, inputs=[ours[x] for x in n.inputs], outputs=[ours[x] for x in n.outputs]) for n in graph.nodes
        ]
