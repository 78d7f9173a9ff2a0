"""Run one node through the reference or through onnxruntime."""

from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from bisect_prec.reference import run_reference


class Call:
    """An operator with its inputs and attributes. Float inputs are declared as float32 in the model."""

    def __init__(self, op: str, *inputs: Any, opset: int = 21, outputs: int = 1, **attributes: Any) -> None:
        self.op, self.opset, self.outputs = op, opset, outputs
        self.inputs = [None if value is None else np.asarray(value) for value in inputs]
        self.attributes = {key: value for key, value in attributes.items() if value is not None}

    def __repr__(self) -> str:
        inputs = [x if x is None else x.tolist() if x.size <= 10 else x.shape for x in self.inputs]
        return f"{self.op}-{self.opset}({inputs}, {self.attributes})"

    def feeds(self, real: type) -> dict[str, np.ndarray]:
        feeds = {}
        for slot, x in enumerate(self.inputs):
            if x is not None:
                feeds[f"x{slot}"] = x.astype({"f": real, "U": object}.get(x.dtype.kind, x.dtype))
        return feeds

    def model(self) -> onnx.ModelProto:
        names = ["" if x is None else f"x{slot}" for slot, x in enumerate(self.inputs)]
        node = helper.make_node(self.op, names, [f"y{i}" for i in range(self.outputs)], **self.attributes)
        inputs = [
            helper.make_tensor_value_info(name, _declared_type(x), None) for name, x in self.feeds(np.float64).items()
        ]
        graph = helper.make_graph([node], "one", inputs, [onnx.ValueInfoProto(name=y) for y in node.output])
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)

    def reference(self) -> list[np.ndarray]:
        feeds = self.feeds(np.float64)
        for name, x in feeds.items():
            # The least convenient input that an operator can get: not contiguous and not writable.
            feeds[name] = np.stack([x, x], -1)[..., 0]
            feeds[name].flags.writeable = False
        run = run_reference(self.model(), feeds)
        assert not run.unchecked
        return list(run.outputs.values())

    def onnxruntime(self) -> list[np.ndarray]:
        return run_onnxruntime(self.model(), self.feeds(np.float32))


def _declared_type(x: np.ndarray) -> int:
    return onnx.TensorProto.FLOAT if x.dtype.kind == "f" else helper.np_dtype_to_tensor_dtype(x.dtype)


def run_onnxruntime(model: onnx.ModelProto, feeds: dict[str, Any]) -> list[Any]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )
    return session.run(None, feeds)
