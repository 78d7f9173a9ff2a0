"""The grids of a stored quantised model."""

import ml_dtypes
import numpy as np
import onnx

from ..graph.evaluate import Step
from ..graph.model import Model
from ..graph.roles import writes_codes
from ..numerics.grid import Grid
from ..reference.ops.quantize import along_axis

# Where each operator takes its output's scale. The zero point comes next.
_SCALE_INPUT = {
    "QuantizeLinear": 1,
    "QLinearConcat": 0,
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QLinearAdd", "QLinearMul"), 6),
    **dict.fromkeys(("QGemm", "QLinearWhere"), 7),
}
_UNARY_SCALE_INPUT = 3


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
