"""From a Model, or a part of one, back to protos and files."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

from .. import __version__
from ..errors import InputError
from .model import Graph, Model, Node, Value, Weight

_PRODUCER = "bisect-prec"
# Smaller weights always stay inside the proto, where shape inference can read them.
_INLINE_ELEMENTS = 1024
# A proto cannot pass 2 GB, and writing one takes several times its size in memory.
EMBEDDED_BYTES = 256 << 20


@dataclass
class Exported:
    """A proto whose large initializers are placeholders, with their values kept aside."""

    proto: onnx.ModelProto
    held: dict[str, Weight]

    def save(self, path: Path, embedded_bytes: int = EMBEDDED_BYTES, data_name: str | None = None) -> None:
        """Weights go one at a time into a data file if they add up to more than `embedded_bytes`."""
        data = path.with_name(data_name) if data_name else data_file_of(path)
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        tensors = [tensor for tensor in proto.graph.initializer if tensor.name in self.held]
        if sum(map(bytes_of, self.held.values())) <= embedded_bytes:
            for tensor in tensors:
                tensor.CopyFrom(numpy_helper.from_array(self.held[tensor.name].read(), tensor.name))
        else:
            with data.open("wb") as stream:
                for tensor in tensors:
                    offset = stream.seek(-stream.tell() % 4096, 1)
                    length = stream.write(np.ascontiguousarray(self.held[tensor.name].read()).view(np.uint8).data)
                    del tensor.external_data[:]
                    for key, value in ("location", data.name), ("offset", offset), ("length", length):
                        tensor.external_data.add(key=key, value=str(value))
        path.write_bytes(proto.SerializeToString())


def data_file_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def check_replaceable(path: Path) -> None:
    """A model is costly to make again, so only one that this program wrote is ever replaced."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as stream:
            if _PRODUCER.encode() not in stream.read(64):
                raise InputError(f"{path} exists, and bisect-prec did not write it. Choose another name.")
    elif data_file_of(path).exists():
        raise InputError(f"{data_file_of(path)} exists, and may belong to another model. Choose another name.")


def bytes_of(weight: Weight) -> int:
    return math.prod(weight.shape) * helper.tensor_dtype_to_np_dtype(weight.elem_type).itemsize


def placeholder(name: str, elem_type: int, shape: Sequence[int]) -> TensorProto:
    """An initializer without its bytes, which would be copied three times on their way to a session."""
    tensor = TensorProto(name=name, data_type=elem_type, dims=shape, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="memory")
    return tensor


def type_of(value: Value, elem_type: int) -> TypeProto:
    """The type of a graph input or output that holds this value."""
    if isinstance(value, np.ndarray):
        return helper.make_tensor_type_proto(elem_type, value.shape)
    if isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value):
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(elem_type, None))
    raise InputError("The graph cannot be cut at a map or an optional value. Choose other nodes.")


def export(model: Model, graph: Graph | None = None, types: Mapping[str, TypeProto] | None = None) -> Exported:
    """`graph` is a selection of the model's nodes, and `types` adds to the types that the model declares."""
    defaults = () if graph else model.defaults
    graph = graph or model.graph
    proto = onnx.ModelProto(producer_name=_PRODUCER, producer_version=__version__)
    proto.metadata_props.extend(model.header.metadata_props)
    used = {"", *(inner.domain for node in graph.nodes for inner in node.walk())}
    proto.opset_import.extend(helper.make_opsetid(domain, model.opsets.get(domain, 13)) for domain in sorted(used))
    # From IR 4 on, an initializer need not be an input.
    proto.ir_version = max(4, helper.find_min_ir_version_for(list(proto.opset_import), ignore_unknown=True))
    proto.graph.CopyFrom(_graph_proto(graph, "main", {**model.declared, **(types or {})}))
    proto.graph.input.extend(ValueInfoProto(name=name, type=model.declared[name]) for name in defaults)
    held = {}
    for name in dict.fromkeys((*graph.captures, *defaults)):
        weight = model.weights[name]
        plain = weight.elem_type <= TensorProto.BFLOAT16 and weight.elem_type != TensorProto.STRING
        if plain and math.prod(weight.shape) > _INLINE_ELEMENTS:
            held[name] = weight
            proto.graph.initializer.append(placeholder(name, weight.elem_type, weight.shape))
        else:
            proto.graph.initializer.append(numpy_helper.from_array(weight.read(), name))
    return Exported(proto, held)


def _graph_proto(graph: Graph, name: str, types: Mapping[str, TypeProto], is_body: bool = False) -> GraphProto:
    proto = GraphProto(name=name, node=[_node_proto(node, types) for node in graph.nodes])
    proto.input.extend(ValueInfoProto(name=tensor, type=types.get(tensor)) for tensor in graph.inputs)
    own = {*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)}
    for position, tensor in enumerate(graph.outputs):
        result = tensor
        if is_body and tensor not in own:  # a body cannot return an outer tensor, and weights are all outer
            result = f"{name}/output_{position}"
            proto.node.append(helper.make_node("Identity", [tensor], [result], name=result))
        proto.output.append(ValueInfoProto(name=result, type=types.get(tensor)))
    return proto


def _node_proto(node: Node, types: Mapping[str, TypeProto]) -> NodeProto:
    proto = NodeProto()
    proto.CopyFrom(node.proto)
    proto.name, proto.op_type, proto.domain = node.name, node.op, node.domain
    proto.input.extend(node.inputs)
    proto.output.extend(node.outputs)
    for key, body in node.bodies.items():
        proto.attribute.append(helper.make_attribute(key, _graph_proto(body, f"{node.name}/{key}", types, True)))
    return proto
