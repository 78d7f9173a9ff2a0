"""A converted model beside its original.

Tensors with the same name in both cut the two graphs into segments. Each pair of segments becomes one
node of a joint model, which the subject runs from the converted graph and the reference from the
original. Tracing, bisection and ranking then work as on any model.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..errors import InputError
from ..graph.build import UniqueNames, in_order
from ..graph.evaluate import Engine, Iteration, Run, Step
from ..graph.model import Graph, Model, Node, Value, Values
from ..graph.roles import PACKED_WEIGHTS, is_quantized
from ..graph.types import FLOAT_TYPES
from ..numerics.error import as_tensor
from ..numerics.formats import Format
from ..reference.engine import Reference
from .emulated import Emulated
from .subject import Change, Gridded, Rounding

DOMAIN = "bisect_prec.paired"
_WEIGHTED = ("MatMul", "Gemm", "Conv", "ConvTranspose")


class Pairing(NamedTuple):
    joint: Model
    original: dict[Node, Model]
    converted: dict[Node, Model]
    """The segments of each joint node. Their inputs and outputs are in the order of the node's."""
    matched: int
    tensors: int
    """How many the original computes."""


def pair(converted: Reference, original: Reference, feeds: Values) -> Pairing:
    ours, theirs = converted.model, original.model
    if set(ours.graph.inputs) != set(theirs.graph.inputs):
        raise InputError(
            f"The reference model takes {', '.join(theirs.graph.inputs)}, and the model "
            f"{', '.join(ours.graph.inputs)}. "
            "Pass the model that this one was converted from."
        )
    our_shapes, their_shapes = _shapes(converted, feeds), _shapes(original, feeds)
    matches = {
        name: name if name in ours.graph.outputs else _after_quantizers(name, ours)
        for name, shape in their_shapes.items()
        if our_shapes.get(name) == shape and _kind(ours, name) == _kind(theirs, name)
    }
    outputs = [name for name in ours.graph.outputs if name in matches]
    if not outputs:
        raise InputError(
            f"{len(matches)} tensors of the reference model have the name and shape of one in the model, and no "
            "output does. Pass the model that this one was converted from."
        )
    known = matches | {name: name for name in theirs.graph.inputs}
    shared_name = {own: name for name, own in known.items()}
    names = UniqueNames()
    original_segments, converted_segments = {}, {}
    for node in theirs.graph.nodes:
        if made := [name for name in node.outputs if name in matches]:
            their_nodes = theirs.ancestors(made, known.__contains__)
            our_nodes = ours.ancestors((matches[name] for name in made), shared_name.__contains__)
            read = [name for inner in their_nodes for name in inner.reads if name in known]
            read += [shared_name[name] for inner in our_nodes for name in inner.reads if name in shared_name]
            inputs = [name for name in dict.fromkeys(read) if name not in made]
            main = next((inner for inner in reversed(their_nodes) if inner.op in _WEIGHTED), node)
            joint = Node(names.claim(main.name), main.op, DOMAIN, main.opset, inputs, made, main.proto)
            original_segments[joint] = replace(theirs, graph=Graph(their_nodes, inputs, made))
            graph = Graph(our_nodes, [known[name] for name in inputs], [known[name] for name in made])
            converted_segments[joint] = replace(ours, graph=graph)
    nodes = in_order(list(original_segments))
    for index, node in enumerate(nodes):
        node.index = index
    model = replace(ours, graph=Graph(nodes, ours.graph.inputs, outputs), weights={}, types=theirs.types)
    return Pairing(model, original_segments, converted_segments, len(matches), len(their_shapes))


def _shapes(reference: Reference, feeds: Values) -> dict[str, tuple[int, ...]]:
    steps = Run(reference.model, dict(feeds)).steps(lambda node: reference)
    outputs = (
        pair for step in steps if not step.node.parent for pair in zip(step.node.outputs, step.outputs, strict=True)
    )
    return {name: as_tensor(value).shape for name, value in outputs if name}


def _kind(model: Model, tensor: str) -> int:
    return -1 if model.types[tensor] in FLOAT_TYPES else model.types[tensor]


def _after_quantizers(tensor: str, model: Model) -> str:
    """Quantisers keep a tensor's name for its value before the rounding, and before a folded Relu."""
    readers = model.consumers.get(tensor, [])
    if readers and all(node.op == "QuantizeLinear" for node in readers):
        after = model.consumers.get(readers[0].outputs[0], [])
        if after and after[0].op == "DequantizeLinear" and not after[0].parent:
            return after[0].outputs[0]
    return tensor


@dataclass(frozen=True)
class Segments:
    """An engine that runs one side of each joint node."""

    segments: Mapping[Node, Model]
    engine: Engine

    def start(self, node: Node, inputs: list[Value]) -> Run:
        segment = self.segments[node]
        return Run(segment, dict(zip(segment.graph.inputs, inputs, strict=True)))

    def steps(self, node: Node, inputs: list[Value]) -> Iterator[Step]:
        return self.start(node, inputs).steps(lambda inner: self.engine)

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        return list(self.start(node, inputs).finish(lambda inner: self.engine).values())


class PairedEmulation:
    def __init__(self, pairing: Pairing, converted: Emulated, original: Model) -> None:
        self._pairing, self._converted = pairing, converted
        self._as_stored = Segments(pairing.converted, converted)
        ours = converted.model.weights
        # A 16-bit converter keeps a weight's name, so what it lost can be put back.
        restored = {
            name: weight
            for name, weight in original.weights.items()
            if name in ours
            and ours[name].shape == weight.shape
            and {ours[name].elem_type, weight.elem_type} <= FLOAT_TYPES.keys()
        }
        weights = ours | restored
        self._restored = {node: replace(segment, weights=weights) for node, segment in pairing.converted.items()}

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        return self._as_stored.run(node, inputs, iteration)

    def run_prefix(self, run: Run, stop: int) -> Run:
        return run.copy().advance(lambda node: self, stop)

    def ideal(self, reads: Change | None = None, writes: Change | None = None) -> Engine:
        segments = self._restored if reads or writes else self._pairing.converted
        return Segments(segments, self._converted.ideal(reads, writes))

    def roundings(self, node: Node, inputs: list[Value], iteration: Iteration) -> Iterator[Rounding]:
        for step in Segments(self._restored, self._converted.reference).steps(node, inputs):
            if not step.node.bodies:
                yield from self._converted.roundings(step.node, step.inputs, step.iteration)

    def grids(self, exact: Step) -> Iterator[Gridded]:
        if self._converted.is_quantized:
            for step in Segments(self._pairing.converted, self._converted.reference).steps(exact.node, exact.inputs):
                yield from self._converted.grids(step)

    def with_only_quantized_weights(self, node: Node) -> Engine | None:
        segment = self._pairing.converted[node]
        readers = [inner for inner in segment.nodes if is_quantized(inner) or inner.op in PACKED_WEIGHTS]
        return Segments(self._pairing.converted, self._converted.reference) if readers else None

    def written_format(self, node: Node, slot: int) -> Format | None:
        segment = self._pairing.converted[node]
        writer = segment.producer[segment.graph.outputs[slot]]
        return self._converted.written_format(writer, writer.outputs.index(segment.graph.outputs[slot]))

    def only_moves(self, node: Node, inputs: list[Value]) -> bool:
        return False
