"""Creating onnxruntime sessions, and making their errors readable."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from ...base.numerics.formats import Array
from ...errors import InputError
from ..model import Model

OPTIMIZATION_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


def session_options(level: str = "none", libraries: Sequence[Path] = (), threads: int = 1) -> Any:
    """One thread is far quicker to start than a pool. Zero is onnxruntime's own choice."""
    options = ort.SessionOptions()
    options.graph_optimization_level = OPTIMIZATION_LEVELS[level]
    options.intra_op_num_threads = threads
    # An arena keeps its largest tensors for as long as the session lives.
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    options.log_severity_level = 4
    for library in libraries:
        try:
            options.register_custom_ops_library(str(library.absolute()))
        except Exception as error:
            raise InputError(f"Cannot load the operator library {library}: {reason_of(error)}") from error
    return options


def create_session(
    model: onnx.ModelProto | bytes | Path,
    options: Any,
    held: Mapping[str, Array] | None = None,
    providers: Sequence[Any] = ("CPUExecutionProvider",),
    **more: Any,
) -> Any:
    """`held` gives the values of the initializers that are placeholders in the proto."""
    arrays = [np.ascontiguousarray(array) for array in (held or {}).values()]
    values = list(map(ort_value, arrays))
    if held:
        options.add_external_initializers(list(held), values)
    content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(content, options, providers=list(providers), enable_fallback=0, **more)


def ort_value(array: Array) -> Any:
    if array.dtype.kind != "V":
        return ort.OrtValue.ortvalue_from_numpy(array)
    elem_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(f"u{array.itemsize}"), elem_type)


def reason_of(error: Exception) -> str:
    """onnxruntime's message without its error code, source path and C++ signature."""
    text = " ".join(str(error).split())
    text = re.sub(r"^.*Status Message: |\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    text = re.sub(r"\S+\.(?:cc|h|cpp):\d+ (?:[^()]*\(.*?\)(?: const)?(?: \[with .*?\])? )?", "", text)
    return text[:300]


def model_without_nodes(domain: str = "", version: int = 13) -> onnx.ModelProto:
    value = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, None)
    opsets = [onnx.helper.make_opsetid(*entry) for entry in {"": 13, domain: version}.items()]
    graph = onnx.helper.make_graph([], "empty", [value], [value])
    return onnx.ModelProto(ir_version=8, opset_import=opsets, graph=graph)


@cache
def runs_opset(domain: str, version: int) -> bool:
    try:
        create_session(model_without_nodes(domain, version), session_options())
    except Exception:
        return False
    return True


def check_opsets(model: Model) -> None:
    used = {node.domain for node in model.nodes}
    for domain, version in model.opsets.items():
        if domain in used & {"", "ai.onnx.ml"} and not runs_opset(domain, version):
            newest = next(v for v in range(64, 0, -1) if runs_opset(domain, v))
            raise InputError(
                f"The model uses opset {version} of {domain or 'ai.onnx'}, and onnxruntime {ort.__version__} "
                f"runs up to {newest}. Upgrade onnxruntime, or export with an older opset."
            )
