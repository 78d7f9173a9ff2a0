"""The nodes that hold a length or a position. Float16 counts exactly only up to 2,048, and bfloat16 up to 256."""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from functools import cached_property

import numpy as np
from onnx import TensorProto

from ...graph.model import Node
from ...graph.shapes import Shapes
from .flow import COMPARISONS, Flow, copied_inputs

_ARITHMETIC = frozenset(
    "Add Sub Sum Mul Div Neg Abs Min Max Clip Relu Floor Ceil Round Mod Pow Sqrt Log Reciprocal Range CumSum "
    "ReduceMax ReduceMin ReduceProd ReduceSum".split()
)
_PRODUCTS = ("MatMul", "Einsum", "Gemm")
# A length that is off by one, or by a thousandth, changes their results entirely.
_PERIODIC = frozenset("Sin Cos Tan Mod Range".split())
_EXACTING = _PERIODIC | COMPARISONS | set("Floor Ceil Round Softmax LogSoftmax GridSample OneHot".split())
_WHOLE_TYPES = (TensorProto.INT32, TensorProto.INT64)


class _Kind(IntEnum):
    FED = 1
    """From an input of integers, which may be positions."""
    SMALL = 2
    """From a length, but of moderate size, as its root is."""
    MIXED = 3
    """A length with data added or multiplied."""
    LENGTH = 4


def holding_lengths(flow: Flow) -> set[Node]:
    """Those that read or write one, and those on the way from one to a node that needs all of its digits."""
    return _Lengths(flow).nodes()


class _Lengths:
    def __init__(self, flow: Flow) -> None:
        self._flow, self._model, self._shapes = flow, flow.model, Shapes(flow.model)
        self._holding, self._carrying, self._exacting = set[Node](), set[Node](), set[Node]()

    def nodes(self) -> set[Node]:
        model = self._model
        known = {name: _Kind.FED for name in model.graph.inputs if model.types[name] in _WHOLE_TYPES}
        known.update((name, _Kind.LENGTH) for node in model.nodes for name in self._counters(node))
        self._flow.spread(known, self._infer)
        return self._holding | self._flow.leading_to(self._exacting, self._carrying)

    def _counters(self, node: Node) -> Iterator[str]:
        """The inputs of a body that count its trips, if those are not fixed."""
        is_free_loop = node.op == "Loop" and self._flow.stored(node.inputs[0]) is None
        if not (is_free_loop or (node.op == "Scan" and self._has_free_axes)):
            return
        body = node.bodies["body"]
        if is_free_loop:
            yield body.inputs[0]
        for name in body.inputs:
            for reader in self._model.consumers.get(name, ()):
                is_step = reader.op == "Add" and any(self._flow.scalar(other) for other in reader.inputs)
                place = body.inputs.index(name) - (1 if is_free_loop else 0)
                if is_step and reader.outputs[0] in body.outputs[place : place + 1]:
                    yield name

    def _infer(self, node: Node, kinds: Mapping[str, _Kind]) -> _Kind | None:
        if self._counts(node, kinds):
            self._holding.add(node)
            (self._exacting if node.op == "Range" else self._carrying).add(node)
            return _Kind.LENGTH
        operands = copied_inputs(node) or self._operands(node)
        kind = max((kinds[name] for name in operands if name in kinds), default=None)
        if kind is None or self._picks_fixed_sizes(node):
            return None
        if kind is _Kind.LENGTH:
            self._holding.add(node)
        is_cut_off = node.op == "Cast" and self._model.types[node.outputs[0]] in _WHOLE_TYPES
        if node.op in _PERIODIC or (kind is not _Kind.FED and (is_cut_off or node.op in _EXACTING)):
            self._exacting.add(node)
        after = self._after(node, kind, operands, kinds)
        if after:
            self._carrying.add(node)
        return after

    def _operands(self, node: Node) -> list[str]:
        if node.op in ("Shape", "Size", "ConstantOfShape"):
            return []
        if node.op == "CumSum" or node.op.startswith("Reduce"):
            return node.inputs[:1]
        is_elementwise = node.op in _ARITHMETIC or node.op in _EXACTING
        return [name for name in node.inputs if name and (is_elementwise or self._flow.is_float(name))]

    def _after(self, node: Node, kind: _Kind, operands: list[str], kinds: Mapping[str, _Kind]) -> _Kind | None:
        if not (copied_inputs(node) or node.op in _ARITHMETIC or node.op in _PRODUCTS):
            return None
        if self._model.types[node.outputs[0]] == TensorProto.BOOL:
            return None
        flow, is_large = self._flow, kind in (_Kind.LENGTH, _Kind.MIXED)
        # The reciprocal of a length is as far out of range as the length itself.
        is_ratio = node.op == "Div" and kinds.get(node.inputs[1]) is kind and flow.stored(node.inputs[0]) is None
        is_root = node.op == "Pow" and (flow.scalar(node.inputs[1]) or 1) < 1
        shrinks = is_ratio or is_root or node.op in ("Sqrt", "Log")
        has_data = any(name in flow.fed and name not in kinds and not flow.flag(name) for name in operands)
        if has_data or kind is _Kind.MIXED:
            return _Kind.MIXED if is_large and not shrinks and node.op not in _PRODUCTS else None
        if node.op in _PRODUCTS and not self._is_outer_product(node):
            return None
        return _Kind.SMALL if is_large and shrinks else kind

    def _is_outer_product(self, node: Node) -> bool:
        """Positions times frequencies, and not a layer of a network."""
        weights = [weight for name in node.inputs[:2] if (weight := self._flow.stored(name)) is not None]
        return all(sum(size > 4 for size in weight.shape) <= 1 for weight in weights)

    def _counts(self, node: Node, kinds: Mapping[str, _Kind]) -> bool:
        """Whether its result grows with an axis that has no fixed size."""
        if node.op == "Range":
            return node.inputs[1] in self._flow.fed
        if node.op in ("CumSum", "ReduceSum"):
            is_whole = self._flow.flag(node.inputs[0]) is not None
        else:
            is_whole = node.op in ("Shape", "Size", "NonZero", "ArgMax", "ArgMin")
        return is_whole and self._has_free_axes and not all(isinstance(size, int) for size in self._sizes(node))

    @cached_property
    def _has_free_axes(self) -> bool:
        """Inference gives up on many a Reshape, so an unknown size alone does not show one."""
        model = self._model
        shapes = (self._shapes.of(name) for name in model.graph.inputs)
        is_free = any(shape is None or not all(isinstance(size, int) for size in shape) for shape in shapes)
        return is_free or any(node.op in ("NonZero", "Compress", "Unique", "Range", "Loop") for node in model.nodes)

    def _sizes(self, node: Node) -> list[int | str | None]:
        """Of the axes that the node measures or runs along."""
        shape = self._shapes.of(node.inputs[0])
        if shape is None:
            return [None]
        if node.op == "Shape":
            return list(shape[node.attributes.get("start") : node.attributes.get("end")])
        axes = list(self._axes(node))
        return [shape[axis] for axis in axes if -len(shape) <= axis < len(shape)] or list(shape)

    def _axes(self, node: Node) -> Iterator[int]:
        if node.op in ("ArgMax", "ArgMin"):
            yield node.attributes.get("axis", 0)
        elif any(node.inputs[1:]) and (stored := self._flow.stored(node.inputs[1])) is not None:
            yield from map(int, stored.flat)
        else:
            yield from node.attributes.get("axes", ())

    def _picks_fixed_sizes(self, node: Node) -> bool:
        """Such as the width of a head, out of a shape that also has the length."""
        shape = self._model.producer.get(node.inputs[0])
        if node.op not in ("Gather", "Slice") or not shape or shape.op != "Shape":
            return False
        indices = [self._flow.stored(name) for name in node.inputs[1:3]]
        if not indices or self._shapes.of(shape.inputs[0]) is None or any(index is None for index in indices):
            return False
        sizes, picks = self._sizes(shape), [int(i) for index in indices for i in np.ravel(index)]  # type: ignore[arg-type]
        picked = sizes[picks[0] : picks[1]] if node.op == "Slice" else [sizes[i % len(sizes)] for i in picks]
        return bool(picked) and all(isinstance(size, int) for size in picked)
