"""The grids of a stored quantised model."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx

from ...base.numerics.error import finite_range
from ...base.numerics.grid import Grid
from ...graph.evaluate import Step
from ...graph.model import Model, Node
from ...graph.roles import PACKED_WEIGHTS, is_quantized, quantizes_inside, writes_codes
from ...graph.types import FLOAT_TYPES
from ...reference.ops.quantize import along_axis

# Where each operator takes its output's scale. The zero point comes next.
_SCALE_INPUT = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
}
_UNARY_SCALE_INPUT = 3


def grid_inputs(node: Node) -> list[str]:
    """The scale and the zero point of the codes that it writes."""
    return node.inputs[_SCALE_INPUT.get(node.op, _UNARY_SCALE_INPUT) :][:2]


def inner_grid(step: Step) -> Grid:
    """Of a kernel that quantises its first input: as a whole, or symmetrically in blocks along the last axis."""
    values, size = np.nan_to_num(step.inputs[0], posinf=0, neginf=0), step.node.attributes.get("block_size")
    if not size:
        return Grid.covering(*finite_range(values))
    tops = np.maximum.reduceat(np.abs(values), np.arange(0, values.shape[-1], size), -1)
    return Grid(np.where(tops > 0, tops / 127, 1.0).repeat(size, -1)[..., : values.shape[-1]], 0, -127, 127)


def written_grid(step: Step, model: Model) -> Grid | None:
    """The grid of a node's first output, if that holds integer codes."""
    node = step.node
    if not writes_codes(node) or node.outputs[0] not in model.types:
        return None
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(model.types[node.outputs[0]]))
    if "int" not in dtype.name:
        return None
    if node.op == "DynamicQuantizeLinear":
        scale, zero_point = step.outputs[1:]
    else:
        scale, zero_point = [*step.inputs, None, None][_SCALE_INPUT.get(node.op, _UNARY_SCALE_INPUT) :][:2]
    if scale is None:
        return None
    axis = node.attributes.get("axis", 1) if node.op == "QuantizeLinear" else -2
    scale, zero_point = (
        along_axis(np.asarray(x, np.float64), step.outputs[0].shape, axis, node.attributes.get("block_size", 0))
        for x in (scale, 0 if zero_point is None else zero_point)
    )
    limits = ml_dtypes.iinfo(dtype)
    return Grid(scale, zero_point, int(limits.min), int(limits.max), dtype.name)


class StoredGrids(NamedTuple):
    """The types of a model's codes, such as int4, from the narrowest on."""

    weights: tuple[str, ...]
    activations: tuple[str, ...]
    is_calibrated: bool

    @property
    def name(self) -> str:
        if self.activations and self.weights in ((), self.activations):
            return " and ".join(self.activations)
        activations = f" with {' and '.join(self.activations)} activations" if self.activations else ""
        return f"{' and '.join(self.weights)} weights{activations}"

    def are_tested(self, has_original: bool) -> bool:
        """Whether the backend rounds to a grid where the reference does not."""
        return bool(self.activations or (self.weights and has_original))

    @property
    def caveats(self) -> tuple[str, ...]:
        untested = []
        if self.weights:
            untested.append(f"the loss in the {' and '.join(self.weights)} weights, which both runs read as stored")
        if self.is_calibrated:
            untested.append("whether a range that clips stands for a Clip node")
        text = f"Not tested: {', and '.join(untested)}. To count that, pass the original model with --reference."
        return (text,) if untested else ()


def grids_of(model: Model) -> StoredGrids:
    def bits(tensor: str) -> str:
        name = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(model.types[tensor])).name
        return name.removeprefix("u").partition("_")[0]

    weights, activations = set[str](), set[str]()
    for node in model.nodes:
        if node.op in PACKED_WEIGHTS:
            is_packed = node.op == "MatMulNBits" or bits(node.inputs[0]) == "int8"
            weights.add(f"int{node.attributes.get('bits', 4)}" if is_packed else bits(node.inputs[0]))
        elif is_quantized(node) and node.op != "QuantizeLinear":
            # A Gather may look codes up before they are dequantised.
            read = (model.producer[n].inputs[0] if _is_looked_up(n, model) else n for n in node.inputs)
            stored = (name for name in read if name in model.weights and len(model.weights[name].shape) > 1)
            weights.update(
                bits(name) for name in stored if model.types[name] not in (*FLOAT_TYPES, onnx.TensorProto.INT32)
            )
        if quantizes_inside(node) or not (node.rounds_in_reference or model.types[node.outputs[0]] in FLOAT_TYPES):
            activations.add("int8" if quantizes_inside(node) else bits(node.outputs[0]))
    is_calibrated = any(not node.rounds_in_reference and not node.op.startswith("Dynamic") for node in model.nodes)
    stored_types, types = (tuple(sorted(names, key=lambda name: (len(name), name))) for names in (weights, activations))
    return StoredGrids(stored_types, types, is_calibrated)


def _is_looked_up(tensor: str, model: Model) -> bool:
    return tensor in model.producer and model.producer[tensor].op == "Gather"
