"""Single nodes on onnxruntime's CPU kernels, bit for bit as in an unoptimised session."""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from ...base.numerics.formats import Array, Rounder
from ...errors import Unsupported
from ..export import placeholder
from ..model import Model, Node, Value
from ..types import TYPE_ATTRIBUTES
from .sessions import create_session, reason_of, session_options

# These repack a constant weight and then add in another order, so their weights must be initializers.
# Every other node shares its session with all nodes of the same kind.
_PREPACKING = frozenset(
    "MatMul Gemm FusedMatMul FusedGemm ConvTranspose LSTM GRU Attention MatMulNBits QLinearConv".split()
)
# Sessions that hold weights are kept until they add up to this. A pass needs each once, so none is kept the first time.
ROOM = 256 << 20
# Every step of a stream or a decoder reads the same weights again.
ROOM_FOR_STEPS = 656 << 20
_SESSION_BYTES = 32 << 10

# What onnxruntime says when the inputs are valid, and its kernel is not for them.
_NO_KERNEL = ("does not support double", "NOT_IMPLEMENTED", "implemented only on")
_SIXTEEN_BIT = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


@dataclass(frozen=True, eq=False)
class _Kind:
    """A node without its tensors' names. Equal nodes share one, and so their sessions."""

    inputs: dict[int, str]
    """By slot, what a session calls those that are present."""
    outputs: list[str]


class Kernels:
    def __init__(self, model: Model, libraries: Sequence[Path] = (), in_steps: bool = False) -> None:
        self.model = model
        self.libraries = libraries
        self._in_steps, self._room = in_steps, ROOM_FOR_STEPS if in_steps else ROOM
        self._sessions: dict[Hashable, Any] = {}
        self._weights: dict[Hashable, Array] = {}
        self._kind_of: dict[Node, _Kind] = {}
        self._kinds: dict[Hashable, _Kind] = {}
        self._kept: set[Hashable] = set()
        self._seen: set[Hashable] = set()
        self._cached_bytes = 0

    def for_model(self, model: Model) -> "Kernels":
        return Kernels(model, self.libraries, self._in_steps)

    def keeps(self, node: Node, reader: object, size: int) -> bool:
        """Whether a session that holds so many bytes of this node's weights will serve again."""
        return (node, reader) in self._kept or self._has_room((node, reader), size + _SESSION_BYTES)

    def rounded_weight(self, name: str, value: Value, rounder: Rounder) -> Array | None:
        """A kept copy, if it will serve again and there is room."""
        weight, key = self.model.weights.get(name), (name, rounder)
        if weight is None or value is not weight.read():
            return None
        if key not in self._weights and self._has_room(key, 4 * value.size):
            self._weights[key] = rounder.round(value)
            self._cached_bytes += 4 * value.size
        self._seen.add(key)
        return self._weights.get(key)

    def _has_room(self, use: Hashable, size: int) -> bool:
        return (self._in_steps or use in self._seen) and self._cached_bytes + size <= self._room

    def run(
        self, node: Node, inputs: list[Value], read: Callable[[Node, int, Value], Value], reader: object, double: bool
    ) -> list[Value]:
        """`read` gives an input as the kernel must see it, and equal `reader`s read weights alike.

        Types named by attributes become float32, and so does float64 unless `double` is set.
        """
        own = self._kind_of.get(node) or self._new_kind(node)
        packed = self._packed(node, inputs) if node.op in _PREPACKING else ()
        feeds, types = {}, []
        for slot, name in own.inputs.items():
            if slot not in packed:
                feeds[name] = value = read(node, slot, inputs[slot])
                types.append(_describe(value))
        key = ((node, reader) if packed else own, double, *types)
        is_stored = not packed or all(inputs[slot] is self.model.weights[node.inputs[slot]].read() for slot in packed)
        session = self._sessions.get(key) if is_stored else None
        if session is None:
            weights = {f"in{slot}": read(node, slot, inputs[slot]) for slot in packed}
            session = self._create(node, dict(zip(feeds, types, strict=True)), weights, double)
            size = sum(_SESSION_BYTES + weight.nbytes for weight in weights.values())
            if not packed or (is_stored and self._has_room(key[0], size)):
                self._sessions[key] = session
                self._cached_bytes += size
                self._kept.add(key[0])
            self._seen.add(key[0])
        if isinstance(session, str):
            raise Unsupported(session)
        try:
            results = session.run(own.outputs, feeds)
        except Exception as error:
            # A function body with a loop needs the shapes that a whole model would have given it.
            shaped = {
                name: (*kind, np.shape(x) if kind[0] == "tensor" else None)
                for (name, x), kind in zip(feeds.items(), types, strict=True)
            }
            with contextlib.suppress(Exception):
                weights = {f"in{slot}": read(node, slot, inputs[slot]) for slot in packed}
                return _by_slot(node, self._create(node, shaped, weights, double).run(None, feeds))
            reason = reason_of(error)
            if any(words in str(error) for words in _NO_KERNEL):
                raise Unsupported(reason) from error
            raise (MemoryError if "bad_alloc" in reason else ValueError)(reason) from error
        return results if len(results) == len(node.outputs) else _by_slot(node, results)

    def _packed(self, node: Node, inputs: list[Value]) -> list[int]:
        weights = self.model.weights
        return [slot for slot, name in enumerate(node.inputs) if slot and name in weights and inputs[slot].size > 1]

    def _new_kind(self, node: Node) -> _Kind:
        attributes = tuple([attribute.SerializeToString() for attribute in node.proto.attribute])
        key = (
            node.domain,
            node.op,
            node.opset,
            attributes,
            tuple(map(bool, node.inputs)),
            tuple(map(bool, node.outputs)),
        )
        if key not in self._kinds:
            inputs = {slot: f"in{slot}" for slot, name in enumerate(node.inputs) if name}
            self._kinds[key] = _Kind(inputs, [f"out{slot}" for slot, name in enumerate(node.outputs) if name])
        return self._kind_of.setdefault(node, self._kinds[key])

    def _create(self, node: Node, feeds: dict[str, tuple[Any, ...]], weights: dict[str, Value], double: bool) -> Any:
        """A session, or the reason why there is none."""
        dtypes = [*(kind[1] for kind in feeds.values()), *(weight.dtype for weight in weights.values())]
        written = (self.model.types[name] for name in node.outputs if name)
        if any(dtype.isbuiltin == 2 for dtype in dtypes) or any(t > TensorProto.BFLOAT16 for t in written):
            return "onnxruntime cannot exchange float8 or 4-bit tensors with numpy"
        single = NodeProto(op_type=node.op, domain=node.domain, attribute=node.proto.attribute)
        single.input.extend(name and f"in{slot}" for slot, name in enumerate(node.inputs))
        while single.input and not single.input[-1]:  # some kernels crash on a trailing omitted input
            single.input.pop()
        single.output.extend(name and f"out{slot}" for slot, name in enumerate(node.outputs))
        _carry_in_float32(single, _SIXTEEN_BIT if double else (*_SIXTEEN_BIT, TensorProto.DOUBLE))
        graph = helper.make_graph(
            [single],
            "node",
            [helper.make_value_info(name, _type_proto(*kind)) for name, kind in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in single.output if name],
            [placeholder(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for name, x in weights.items()],
        )
        opsets = {"": self.model.opsets.get("", 13), node.domain: node.opset}
        imports = [helper.make_opsetid(*entry) for entry in opsets.items()]
        options = session_options(libraries=self.libraries)
        try:
            return create_session(onnx.ModelProto(ir_version=10, opset_import=imports, graph=graph), options, weights)
        except Exception as error:
            return reason_of(error)


def _by_slot(node: Node, results: list[Value]) -> list[Value]:
    present = iter(results)
    return [next(present) if name else None for name in node.outputs]


def _describe(value: Value) -> tuple[Any, ...]:
    if isinstance(value, np.ndarray):
        return "tensor", value.dtype
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return "sequence", value[0].dtype
    raise Unsupported("onnxruntime cannot be given a map, an empty sequence or an empty optional here")


def _type_proto(kind: str, dtype: np.dtype[Any], shape: tuple[int, ...] | None = None) -> onnx.TypeProto:
    tensor = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), shape)
    return tensor if kind == "tensor" else helper.make_sequence_type_proto(tensor)


def _carry_in_float32(node: NodeProto, replaced: Sequence[int]) -> None:
    for attribute in node.attribute:
        if attribute.name in TYPE_ATTRIBUTES and attribute.i in replaced:
            attribute.i = TensorProto.FLOAT
        elif attribute.name == "value" and attribute.t.data_type in replaced:
            value = onnx.numpy_helper.to_array(attribute.t).astype(np.float32)
            attribute.t.CopyFrom(onnx.numpy_helper.from_array(value))
