"""The nearest thing that Polygraphy can do: compare every tensor of a model with a float64 copy of it.

python -m tests.benchmarks.peer copy MODEL COPY, which is not timed, then ... compare MODEL COPY DATA.
"""

import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def copy(source, target):
    """Enough of a conversion for a BERT. onnxruntime has no float64 Erf, so that stays in float32."""
    model = onnx.load(source)
    graph, nodes = model.graph, []
    constants = [a.t for node in graph.node for a in node.attribute if a.name == "value"]
    for tensor in (*graph.initializer, *constants):
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float64), tensor.name))
    for node in graph.node:
        if node.op_type == "Cast" and node.attribute[0].i == TensorProto.FLOAT:
            node.attribute[0].i = TensorProto.DOUBLE
        if node.op_type != "Erf":
            nodes.append(node)
            continue
        (x,), (y,) = node.input, node.output
        nodes.append(helper.make_node("Cast", [x], [f"{x}/single"], to=TensorProto.FLOAT))
        nodes.append(helper.make_node("Erf", [f"{x}/single"], [f"{y}/single"]))
        nodes.append(helper.make_node("Cast", [f"{y}/single"], [y], to=TensorProto.DOUBLE))
    graph.output[0].type.tensor_type.elem_type = TensorProto.DOUBLE
    graph.CopyFrom(helper.make_graph(nodes, "double", graph.input, graph.output, graph.initializer))
    onnx.save(model, target)


def compare(single, double, data):
    from polygraphy import constants
    from polygraphy.backend.onnx import BytesFromOnnx, ModifyOutputs, OnnxFromPath
    from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
    from polygraphy.comparator import Comparator, CompareFunc

    def runner(path):
        every_tensor = ModifyOutputs(OnnxFromPath(path), outputs=constants.MARK_ALL)
        return OnnxrtRunner(SessionFromOnnx(BytesFromOnnx(every_tensor)), name=path)

    results = Comparator.run([runner(single), runner(double)], data_loader=[dict(np.load(data))])
    Comparator.compare_accuracy(results, compare_func=CompareFunc.simple(rtol=1e-5, atol=1e-5))


if __name__ == "__main__":
    {"copy": copy, "compare": compare}[sys.argv[1]](*sys.argv[2:])
