"""How large a node's outputs will be, by ONNX's own shape inference, before anything is allocated."""

import math
from collections.abc import Sequence
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from .model import Model, Node, Value

# Inputs up to this size may be shapes, scales or bounds.
_FEW = 32
# No result of these is larger than the first input.
_NOT_GROWING = frozenset(
    "Identity Transpose Reshape Flatten Squeeze Unsqueeze Slice Split Shape Cast Neg Abs Not Sqrt Reciprocal Exp Log "
    "Sin Cos Erf Tanh Sigmoid Relu LeakyRelu Elu Gelu Softplus HardSigmoid Clip Floor Ceil Round Softmax LogSoftmax "
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceL2 ArgMax CumSum LayerNormalization".split()
)
# Those of these have about one element, at most, for each choice of an element from every input.
_BOUNDED = frozenset(
    "Add Sub Mul Div Pow Mean Sum Min Max Where Equal Less Greater And Or MatMul Gemm Gather Concat".split()
)

_Kind = tuple[bytes, int, tuple[int, ...]]
"""A node without its names, its opset, and its inputs' types. Nodes of one kind share their answers."""
_kinds: WeakKeyDictionary[Node, _Kind] = WeakKeyDictionary()


def elements_in(value: Value) -> int:
    """A sequence is judged by its last item, since a loop may add one at a time."""
    if isinstance(value, list):
        return len(value) and len(value) * elements_in(value[-1])
    return len(value) if isinstance(value, dict) else getattr(value, "size", 0)


def is_surely_small(node: Node, inputs: Sequence[Value], most: float) -> bool:
    """A quick test for the commonest operators."""
    if node.domain or not inputs:
        return False
    if node.op in _NOT_GROWING:
        return 0 < getattr(inputs[0], "size", 0) <= most
    if node.op not in _BOUNDED:
        return False
    bound = 1
    for value in inputs:
        bound *= getattr(value, "size", 0)
    return 0 < bound <= most


def expected_elements(node: Node, inputs: Sequence[Value], model: Model) -> int:
    """In the largest output, or 0 where ONNX cannot tell."""
    if (kind := _kinds.get(node)) is None:
        kind = _kinds[node] = _kind_of(node, model)
    shapes = tuple([getattr(x, "shape", None) for x in inputs])
    if (size := _inferred(kind, shapes)) is None:
        few = [x if isinstance(x, np.ndarray) and x.size <= _FEW else None for x in inputs]
        size = _inferred(kind, shapes, tuple(None if x is None else tuple(x.ravel().tolist()) for x in few))
    return size or 0


def _kind_of(node: Node, model: Model) -> _Kind:
    proto = NodeProto(op_type=node.op, domain=node.domain, attribute=node.proto.attribute)
    proto.input.extend(name and f"in{slot}" for slot, name in enumerate(node.inputs))
    proto.output.extend(name and f"out{slot}" for slot, name in enumerate(node.outputs))
    return proto.SerializeToString(), node.opset, tuple(model.types.get(name, 0) for name in node.inputs)


@lru_cache(maxsize=4096)
@np.errstate(all="ignore")  # a float64 value may not fit the type that the model declares for it
def _inferred(
    kind: _Kind, shapes: tuple[tuple[int, ...] | None, ...], values: tuple[tuple[float, ...] | None, ...] = ()
) -> int | None:
    """None if some dimension is unknown, which the inputs' values may settle."""
    proto, opset, types = NodeProto.FromString(kind[0]), kind[1], kind[2]
    slots = [(slot, name) for slot, name in enumerate(proto.input) if name]
    if any(shapes[slot] is None for slot, _ in slots):
        return 0
    try:
        declared = {name: helper.make_tensor_type_proto(types[slot], shapes[slot]) for slot, name in slots}
        known = {
            name: numpy_helper.from_array(
                np.array(values[slot], helper.tensor_dtype_to_np_dtype(types[slot])).reshape(shapes[slot] or ())
            )
            for slot, name in slots
            if values and values[slot] is not None
        }
        schema = onnx.defs.get_schema(proto.op_type, opset, proto.domain)
        outputs = onnx.shape_inference.infer_node_outputs(
            schema, proto, declared, known, opset_imports=[helper.make_opsetid(proto.domain, opset)]
        )
    except Exception:  # an unknown operator, or malformed inputs: the operator itself says what is wrong
        return 0
    tensors = [output.tensor_type for output in outputs.values()]
    if not all(x.HasField("shape") and all(dim.HasField("dim_value") for dim in x.shape.dim) for x in tensors):
        return None
    return max((math.prod(dim.dim_value for dim in x.shape.dim) for x in tensors), default=0)
