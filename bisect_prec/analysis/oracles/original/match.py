"""Which tensors of a converted model stand for which of its original: by structure, by name, then by value.

A wrong match can misplace the blame, but never changes the reference, which computes the original exactly.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....base import thresholds
from ....base.numerics.error import as_tensor
from ....base.numerics.formats import Array, is_float
from ....base.numerics.sizes import sample_positions
from ....errors import InputError
from ....graph.build import UniqueNames
from ....graph.cut import with_nodes
from ....graph.evaluate import Run
from ....graph.model import SEGMENT, Graph, Model, Node, Values, Weight
from ....graph.types import FLOAT_TYPES, TYPE_ATTRIBUTES
from ....reference.engine import Reference
from ....reference.registry import has_trait, operator_of

_SAMPLE = 64


class Segment(NamedTuple):
    converted: Model
    original: Model
    """The inputs and outputs of both are in the order of the segment's node."""


class Pairing(NamedTuple):
    model: Model
    segments: dict[str, Segment]
    """By the name of their node."""
    weights: dict[str, Weight]
    """The original's, by their names in the converted model, where they differ."""
    matched: int


class _Sample(NamedTuple):
    shape: tuple[int, ...]
    values: Array


def match(converted: Reference, original: Reference, feeds: Values) -> Pairing:
    ours, theirs = converted.model, original.model
    if set(ours.graph.inputs) != set(theirs.graph.inputs):
        raise InputError(
            f"The reference model takes {', '.join(theirs.graph.inputs)}, and the model "
            f"{', '.join(ours.graph.inputs)}. Pass the model that this one was converted from."
        )
    matcher = _Matcher(converted, original, feeds)
    nodes = [joint for node in ours.graph.nodes if (joint := matcher.joint_node(node))]
    wanted = {matcher.source(name, theirs) for name in theirs.graph.outputs}
    outputs = [name for name in ours.graph.outputs if matcher.same.get(name) in wanted]
    matched = set(matcher.same.values()) - set(ours.graph.inputs)
    count = sum(matcher.source(name, theirs) in matched for node in theirs.nodes for name in node.outputs)
    if not outputs:
        raise InputError(
            f"{count} tensors of the reference model match one in the model, and no output does. "
            "Pass the model that this one was converted from."
        )
    restored = {name: theirs.weights[other] for name, other in matcher.same.items() if name in ours.weights}
    restored = {name: weight for name, weight in restored.items() if not _equal(ours.weights[name], weight)}
    return Pairing(with_nodes(ours, nodes, outputs), matcher.segments, restored, count)


class _Matcher:
    """Must be given the converted model's nodes in order."""

    def __init__(self, converted: Reference, original: Reference, feeds: Values) -> None:
        self._sides, self._feeds = (converted, original), feeds
        self.ours, self.theirs = converted.model, original.model
        self.same = {name: name for name in self.ours.graph.inputs}
        """From our tensors to theirs, before any casts."""
        self.segments: dict[str, Segment] = {}
        self._samples: list[dict[str, _Sample]] = []
        self._names = UniqueNames()
        self._kinds: dict[Hashable, list[Node]] = defaultdict(list)
        for node in self.theirs.nodes:
            self._kinds[node.parent, _kind(node, self.theirs)].append(node)

    def source(self, tensor: str, model: Model) -> str:
        while (node := model.producer.get(tensor)) and _only_converts(node, model):
            tensor = node.inputs[0]
        return tensor

    def joint_node(self, node: Node) -> Node | None:
        """The node itself, the segment that ends with it, or None if it is inside a segment."""
        # The grid of a result goes with the node that writes it.
        is_gridded = not node.bodies and _is_quantized_next(node.outputs[0], self.ours)
        if not is_gridded and self._is_real(node, None, self.same):
            return replace(node, name=self._names.claim(node.name))
        found = {name: other for name in node.outputs if name and (other := self._counterpart(name))}
        return self._segment(node, found) if found else None

    def _is_real(self, node: Node, parent: Node | None, same: dict[str, str]) -> bool:
        """Whether it only converts, or has a twin in the graph of `parent`. If so, `same` learns its tensors."""
        if _only_converts(node, self.ours):
            source = self.source(node.inputs[0], self.ours)
            if node.inputs[0] in same and self._agrees(node.outputs[0], same[node.inputs[0]]):
                same[node.outputs[0]] = same[node.inputs[0]]
                return True
            return source in self.ours.weights
        twins = [twin for twin in self._kinds[parent, _kind(node, self.ours)] if self._reads_alike(node, twin, same)]
        for twin in sorted(twins, key=lambda twin: (twin.outputs != node.outputs, twin.name != node.name)):
            learnt = dict(same) if node.bodies else same
            if self._is_twin(node, twin, learnt):
                same.update(learnt if node.bodies else ())
                return True
        return False

    def _reads_alike(self, node: Node, twin: Node, same: dict[str, str]) -> bool:
        def alike(name: str, other: str) -> bool:
            weight, other = self.source(name, self.ours), self.source(other, self.theirs)
            if weight in self.ours.weights and other in self.theirs.weights:
                known = self.theirs.weights[same.get(weight, other)]
                return self.ours.weights[weight].shape == known.shape and _equal(known, self.theirs.weights[other])
            return same.get(name, name and None) == other

        return all(map(alike, node.inputs, twin.inputs))

    def _is_twin(self, node: Node, twin: Node, same: dict[str, str]) -> bool:
        inputs = zip(node.inputs, twin.inputs, strict=True)
        weights = {self.source(a, self.ours): self.source(b, self.theirs) for a, b in inputs}
        weights = {name: other for name, other in weights.items() if name in self.ours.weights}
        # A converter may have changed a weight on purpose, or folded the next node into it.
        has_its_place = self.source(node.outputs[0], self.theirs) == twin.outputs[0] or (
            node.name == twin.name and node.outputs[0] not in self.theirs.types
        )
        if not all(
            _may_be_rounded(self.ours.weights[a], self.theirs.weights[b], has_its_place) for a, b in weights.items()
        ):
            return False
        outputs = [(name, other) for name, other in zip(node.outputs, twin.outputs, strict=True) if name]
        if not all(self._agrees(*pair) for pair in outputs):
            return False
        for key, body in node.bodies.items():
            same.update(zip(body.inputs, twin.bodies[key].inputs, strict=False))
            if not all(self._is_real(inner, twin, same) for inner in body.nodes):
                return False
            results = (replace(node, inputs=body.outputs), replace(twin, inputs=twin.bodies[key].outputs))
            if not self._reads_alike(*results, same):
                return False
        same.update([*outputs, *weights.items()])
        return True

    def _agrees(self, name: str, other: str) -> bool:
        """An output must stay the output of its name."""
        is_output = name in self.ours.graph.outputs and name in self.theirs.graph.outputs
        return not is_output or self.source(name, self.theirs) == other

    def _counterpart(self, tensor: str) -> str | None:
        """For a tensor that no twin writes."""
        self._samples = self._samples or [_samples_of(side, self._feeds) for side in self._sides]
        sample, theirs = self._samples[0][tensor], self._samples[1]
        if _is_quantized_next(tensor, self.ours) and tensor not in self.ours.graph.outputs:
            return None
        for name in dict.fromkeys((tensor, _before_quantizers(tensor, self.ours))):
            fits = name in theirs and theirs[name].shape == sample.shape
            if fits and _type_of(tensor, self.ours) == _type_of(name, self.theirs):
                other = self.source(name, self.theirs)
                if tensor in self.ours.graph.outputs:
                    return other
                other = self._after_folded(other, sample)
                return other if other in self.theirs.producer and other not in self.same.values() else None
        if self.ours.types[tensor] not in FLOAT_TYPES or not np.ptp(sample.values) > 0:
            return None
        renamed = (
            name for name, other in theirs.items() if other.shape == sample.shape and name not in self.ours.types
        )
        distances = {
            name: _distance(sample.values, theirs[name].values) for name in renamed if is_float(theirs[name].values)
        }
        nearest = self.source(min(distances, key=distances.__getitem__, default=""), self.theirs)
        is_near = distances.get(nearest, 1) < thresholds.SAME_TENSOR
        return nearest if is_near and nearest not in self.same.values() else None

    def _after_folded(self, tensor: str, sample: _Sample) -> str:
        """A tensor can keep its name although the next node, such as a Relu, was folded into it."""
        theirs = self._samples[1]
        while len(readers := self.theirs.consumers.get(tensor, [])) == 1 and is_float(sample.values):
            later = readers[0].outputs[0]
            if later not in theirs or later in self.ours.producer or theirs[later].shape != sample.shape:
                break
            before, after = (_distance(sample.values, theirs[name].values) for name in (tensor, later))
            # The signs show a folded Relu even where the values are far off.
            is_rectified = readers[0].op == "Relu" and sample.values.min() == 0 > theirs[tensor].values.min()
            if not (is_rectified or after < thresholds.CURED * before):
                break
            tensor = later
        return tensor

    def _segment(self, last: Node, found: dict[str, str]) -> Node:
        known = {other: name for name, other in self.same.items() if name not in self.ours.weights}
        ours = self.ours.ancestors(found, lambda name: name in self.same)
        theirs = self.theirs.ancestors(found.values(), known.__contains__)
        read = [name for node in ours for name in node.reads if name in self.same and name not in self.ours.weights]
        inputs = list(dict.fromkeys([*read, *(known[n] for node in theirs for n in node.reads if n in known)]))
        self.same.update(found)
        main = next(
            (node for node in reversed(theirs) if is_weighted(node, self.theirs)), theirs[-1] if theirs else last
        )
        joint = Node(self._names.claim(main.name), main.op, SEGMENT, main.opset, inputs, list(found), main.proto)
        self.segments[joint.name] = Segment(
            replace(self.ours, graph=Graph(ours, inputs, list(found))),
            replace(self.theirs, graph=Graph(theirs, [self.same[name] for name in inputs], list(found.values()))),
        )
        return joint


def is_weighted(node: Node, model: Model) -> bool:
    """A product with a weight: what people call a layer."""
    operator = operator_of(node)
    is_product = bool(operator and operator.terms and not has_trait(node, "picks")) or node.op == "ConvTranspose"
    return is_product and any(name in model.weights and len(model.weights[name].shape) > 1 for name in node.inputs)


def _only_converts(node: Node, model: Model) -> bool:
    is_cast = node.op in ("Cast", "Identity") and not node.domain and not node.is_size
    return is_cast and all(model.types[name] in FLOAT_TYPES for name in (*node.inputs, *node.outputs))


def _type_of(tensor: str, model: Model) -> int:
    return -1 if model.types[tensor] in FLOAT_TYPES else model.types[tensor]


def _kind(node: Node, model: Model) -> Hashable:
    """All that twins share, whatever their float types. Sizes are computed as stored, so there those count."""
    attributes = tuple(
        (name, repr(value.tolist() if isinstance(value, np.ndarray) else value))
        for name, value in sorted(node.attributes.items())
        if name not in TYPE_ATTRIBUTES
    )
    types = tuple(name and (model.types[name] if node.is_size else _type_of(name, model)) for name in node.outputs)
    shape = tuple(sorted((key, len(body.inputs), len(body.outputs)) for key, body in node.bodies.items()))
    return node.domain, node.op, operator_of(node), attributes, types, len(node.inputs), shape, node.rounds_in_reference


def _equal(a: Weight, b: Weight) -> bool:
    return a is b or (a.elem_type == b.elem_type and np.array_equal(a.read(), b.read(), a.elem_type in FLOAT_TYPES))


@np.errstate(all="ignore")
def _may_be_rounded(ours: Weight, theirs: Weight, has_its_place: bool) -> bool:
    """Converters also clamp what is very large or very small."""
    if not {ours.elem_type, theirs.elem_type} <= FLOAT_TYPES.keys():
        return _equal(ours, theirs)
    a, b = (_sample(weight.read()).astype(np.float64) for weight in (ours, theirs))
    is_ordinary = (abs(b) > 1e-4) & (abs(b) < 1e4)
    return has_its_place or bool(
        np.where(
            is_ordinary, abs(a / b - 1) < thresholds.SAME_TENSOR, abs(np.tanh(a / 1e3) - np.tanh(b / 1e3)) < 1e-6
        ).all()
    )


def _sample(values: Array) -> Array:
    return np.array(values.flat[sample_positions(values.size, _SAMPLE)])


def _samples_of(reference: Reference, feeds: Values) -> dict[str, _Sample]:
    steps = (step for step in Run(reference.model, dict(feeds)).steps(lambda node: reference) if not step.node.parent)
    tensors = ((name, as_tensor(x)) for step in steps for name, x in zip(step.node.outputs, step.outputs, strict=True))
    return {name: _Sample(x.shape, _sample(x) if x.size else np.zeros(1)) for name, x in tensors if name}


@np.errstate(all="ignore")
def _distance(a: Array, b: Array) -> float:
    return float(np.fmin(np.linalg.norm(a - b) / np.linalg.norm(b - b.mean()), np.inf))


def _is_quantized_next(tensor: str, model: Model) -> bool:
    """Quantisers keep a tensor's name for its value before the rounding, and before a folded Relu."""
    readers = model.consumers.get(tensor, [])
    after = model.consumers.get(readers[0].outputs[0], []) if readers else []
    return all(node.op == "QuantizeLinear" for node in readers) and bool(after) and after[0].op == "DequantizeLinear"


def _before_quantizers(tensor: str, model: Model) -> str:
    dequantizer = model.producer[tensor]
    quantizer = model.producer.get(dequantizer.inputs[0]) if dequantizer.op == "DequantizeLinear" else None
    return quantizer.inputs[0] if quantizer and quantizer.op == "QuantizeLinear" else tensor
