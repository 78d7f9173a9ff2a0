"""Running a converted model's twins and segments: as stored, as the original, or in between."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ....backends.emulated.engine import Emulated, Gridded, Rounding, Variant
from ....base.numerics.formats import Array, Format
from ....errors import InputError
from ....graph.build import UniqueNames
from ....graph.cut import with_nodes
from ....graph.evaluate import Engine, Iteration, Run, Step
from ....graph.model import Model, Node, Value, Weight
from ....graph.roles import is_quantized, quantizes_inside
from ....reference.engine import Reference
from ....reference.registry import find_operator, operator_of
from .match import SEGMENT, Pairing


def start_of(segment: Model, inputs: list[Value]) -> Run:
    return Run(segment, dict(zip(segment.graph.inputs, inputs, strict=True)))


@dataclass(frozen=True)
class _Side:
    """An engine that swaps these weights into a twin, and runs a segment from these graphs."""

    twins: Engine
    weights: Mapping[str, Weight]
    graphs: Mapping[str, Model]
    inside: Engine

    def read(self, node: Node, inputs: list[Value]) -> list[Value]:
        return [self.weights[n].read() if n in self.weights else x for n, x in zip(node.inputs, inputs, strict=True)]

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        if node.domain != SEGMENT:
            return self.twins.run(node, self.read(node, inputs), iteration)
        graph = self.graphs[node.name]
        outputs = start_of(graph, inputs).finish(lambda inner: self.inside)
        return [outputs[name] for name in graph.graph.outputs]


class Paired(Emulated):
    def __init__(self, converted: Emulated, original: Reference, pairing: Pairing) -> None:
        super().__init__(converted.reference, converted.precision, converted.wide, converted.inner)
        self._converted, self._original, self._pairing = converted, original, pairing
        self.without_kernel, self.original_weights = converted.without_kernel, pairing.weights
        self.without_formula = converted.without_formula
        self._graphs = {name: segment.converted for name, segment in pairing.segments.items()}
        originals = {name: segment.original for name, segment in pairing.segments.items()}
        self.truth = self._truth = _Side(self.reference, pairing.weights, originals, original)
        self._stored = _Side(converted, {}, self._graphs, converted)

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        return self._stored.run(node, inputs, iteration)

    def _engine_for(self, variant: Variant) -> Engine:
        engine = self._converted.variant(variant)
        if Variant.WIDE in variant:
            return replace(self._truth, twins=engine)
        # A format with more range or digits would have kept them in the weights too.
        is_relaxed = variant & (Variant.NO_OVERFLOW | Variant.NO_UNDERFLOW | Variant.ALL_DIGITS)
        return _Side(engine, self._pairing.weights if is_relaxed else {}, self._graphs, engine)

    def inside(self, node: Node) -> Model | None:
        return self._graphs[node.name] if node.domain == SEGMENT else None

    def replaced(self, node: Node) -> Model:
        return self._pairing.segments[node.name].original

    def original_with(self, segment: Node, weights: Mapping[str, Array]) -> Engine:
        original, changed = self.replaced(segment), {name: Weight.of(x) for name, x in weights.items()}
        return replace(self._truth, graphs={segment.name: replace(original, weights=original.weights | changed)})

    def opened(self, model: Model, segment: Node) -> Model:
        return self._flattened(model, {segment.name}, frozenset())

    def as_read(self, node: Node, slot: int, value: Value) -> Value:
        return value if self.inside(node) else super().as_read(node, slot, value)

    def as_written(self, node: Node, slot: int, value: Array) -> Array:
        return super().as_written(*self._writer(node, slot), value)

    def written_format(self, node: Node, slot: int) -> Format | None:
        return super().written_format(*self._writer(node, slot))

    def _writer(self, node: Node, slot: int) -> tuple[Node, int]:
        writer = inside.producer[node.outputs[slot]] if (inside := self.inside(node)) else node
        return writer, writer.outputs.index(node.outputs[slot])

    def roundings(self, exact: Step) -> Iterator[Rounding]:
        for rounding in () if self.inside(exact.node) else super().roundings(exact):
            original = self._pairing.weights.get(rounding.tensor)
            yield rounding._replace(values=original.read(), stored=rounding.values) if original else rounding

    def grids(self, exact: Step) -> Iterator[Gridded]:
        inside = self.inside(exact.node)
        if inside is None:
            yield from super().grids(exact)
        elif any(is_quantized(node) or quantizes_inside(node) for node in inside.nodes):

            def is_last(gridded: Gridded) -> bool:
                readers = inside.consumers.get(gridded.node.outputs[0], ())
                return any(
                    node.op == "DequantizeLinear" and node.outputs[0] in inside.graph.outputs for node in readers
                )

            for step in start_of(inside, exact.inputs).steps(lambda node: self.reference):
                for gridded in super().grids(step):
                    yield gridded._replace(role="result") if is_last(gridded) else gridded

    def as_stored(self, model: Model, wide: frozenset[str] = frozenset()) -> Model:
        """A wide node gets the original's weights, and a wide segment becomes the original's nodes."""
        kept = {
            name for node in model.nodes if node.name in wide for name in node.inputs
        } & self._pairing.weights.keys()
        weights = model.weights | {name: self._pairing.weights[name] for name in kept}
        types = model.types | {name: weights[name].elem_type for name in kept}
        return self._flattened(replace(model, weights=weights, types=types), set(self._graphs), wide)

    def _flattened(self, model: Model, segments: set[str], wide: frozenset[str]) -> Model:
        nodes, made = [], set[str]()
        model, names = replace(model, weights=dict(model.weights), types=dict(model.types)), UniqueNames(model.types)
        for node in model.graph.nodes:
            inner = [node]
            if node.domain == SEGMENT and node.name in segments:
                inner = self._restored(node, model, names) if node.name in wide else self._graphs[node.name].graph.nodes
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
