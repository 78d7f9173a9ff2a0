"""Running a converted model's twins and segments: as stored, as the original, or in between."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ....backends.emulated.engine import Emulated, Gridded, Rounding, Variant
from ....base.numerics.formats import Array, Format
from ....graph.evaluate import Engine, Iteration, Run, Step
from ....graph.model import SEGMENT, Model, Node, Value, Weight
from ....graph.roles import is_quantized, quantizes_inside
from ....reference.engine import Reference
from .match import Pairing


def start_of(segment: Model, inputs: list[Value]) -> Run:
    return Run(segment, dict(zip(segment.graph.inputs, inputs, strict=True)))


@dataclass(frozen=True)
class Side:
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


@dataclass(frozen=True)
class _Known:
    """An engine that takes a segment's float results as given, and does not compute them again."""

    engine: Engine
    results: Mapping[str, Value]

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        if not is_quantized(node) and all(name in self.results for name in node.outputs):
            return [self.results[name] for name in node.outputs]
        return self.engine.run(node, inputs, iteration)


class Paired(Emulated):
    def __init__(self, converted: Emulated, original: Reference, pairing: Pairing) -> None:
        super().__init__(converted.reference, converted.precision, converted.wide, converted.target)
        self._converted, self._original, self._pairing = converted, original, pairing
        self.without_kernel = converted.without_kernel
        self.kernels, self._risks = converted.kernels, converted.risks
        self.graphs = {name: segment.converted for name, segment in pairing.segments.items()}
        originals = {name: segment.original for name, segment in pairing.segments.items()}
        self.truth = Side(self.reference, pairing.weights, originals, original)
        self._stored = Side(converted, {}, self.graphs, converted)

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        return self._stored.run(node, inputs, iteration)

    def _engine_for(self, variant: Variant) -> Engine:
        engine = self._converted.variant(variant)
        if Variant.WIDE in variant:
            return replace(self.truth, twins=engine)
        # A format with more range or digits would have kept them in the weights too.
        is_relaxed = variant & (Variant.NO_OVERFLOW | Variant.NO_UNDERFLOW | Variant.ALL_DIGITS)
        return Side(engine, self._pairing.weights if is_relaxed else {}, self.graphs, engine)

    def note_risk(self, exact: Step) -> None:
        if not self._inside(exact.node):
            self._converted.note_risk(exact)

    def _inside(self, node: Node) -> Model | None:
        return self.graphs[node.name] if node.domain == SEGMENT else None

    def as_read(self, node: Node, slot: int, value: Value) -> Value:
        return value if self._inside(node) else super().as_read(node, slot, value)

    def as_written(self, node: Node, slot: int, value: Array) -> Array:
        return super().as_written(*self._writer(node, slot), value)

    def written_format(self, node: Node, slot: int) -> Format | None:
        return super().written_format(*self._writer(node, slot))

    def _writer(self, node: Node, slot: int) -> tuple[Node, int]:
        writer = inside.producer[node.outputs[slot]] if (inside := self._inside(node)) else node
        return writer, writer.outputs.index(node.outputs[slot])

    def roundings(self, exact: Step) -> Iterator[Rounding]:
        for rounding in () if self._inside(exact.node) else super().roundings(exact):
            original = self._pairing.weights.get(rounding.tensor)
            yield rounding._replace(values=original.read(), stored=rounding.values) if original else rounding

    def grids(self, exact: Step) -> Iterator[Gridded]:
        inside = self._inside(exact.node)
        if inside is None:
            yield from super().grids(exact)
        elif any(is_quantized(node) or quantizes_inside(node) for node in inside.nodes):

            def is_last(gridded: Gridded) -> bool:
                readers = inside.consumers.get(gridded.node.outputs[0], ())
                return any(
                    node.op == "DequantizeLinear" and node.outputs[0] in inside.graph.outputs for node in readers
                )

            known = _Known(self.reference, dict(zip(inside.graph.outputs, exact.outputs, strict=True)))
            for step in start_of(inside, exact.inputs).steps(lambda node: known):
                for gridded in super().grids(step):
                    yield gridded._replace(role="result") if is_last(gridded) else gridded
