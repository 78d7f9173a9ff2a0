"""A newer opset, for the operators that a rule writes."""

from functools import cache

import onnx

from ...errors import InputError
from ...graph.cut import at_opset
from ...graph.model import Model
from ...graph.runtime.sessions import runs_opset

HIGHEST_OPSET = 18
"""Beyond it, some runtimes refuse a file, or run its nodes on the CPU."""


def raised(model: Model, opset: int) -> Model | None:
    """None unless every node keeps its name, and its kernel in onnxruntime."""
    current = model.opsets.get("", 13)
    if current >= opset:
        return model
    ops = {node.op for node in model.nodes if not node.domain}
    if not runs_opset("", opset) or any(_has_kernel(op, current) and not _has_kernel(op, opset) for op in ops):
        return None
    try:
        result = at_opset(model, opset)
    except InputError:
        return None
    if not (model.by_name.keys() <= result.by_name.keys() and model.producer.keys() <= result.producer.keys()):
        return None
    for node in model.nodes:  # onnx's converter drops the metadata
        proto = result.by_name[node.name].proto
        del proto.metadata_props[:]
        proto.metadata_props.extend(node.proto.metadata_props)
    result.weights = model.weights | result.weights
    result.types = model.types | result.types
    result.header, result.overridable = model.header, model.overridable
    result.declared = result.declared | model.declared
    return result


def _has_kernel(op: str, opset: int) -> bool:
    try:
        version = onnx.defs.get_schema(op, opset).since_version
    except onnx.defs.SchemaError:
        return False
    # An open range covers only the version that it starts at.
    return any(first == version or first < version <= last < 10_000 for first, last in _kernel_versions().get(op, ()))


@cache
def _kernel_versions() -> dict[str, set[tuple[int, int]]]:
    from onnxruntime.capi import _pybind_state

    versions: dict[str, set[tuple[int, int]]] = {}
    for kernel in _pybind_state.get_all_opkernel_def():
        if not kernel.domain and kernel.provider == "CPUExecutionProvider":
            versions.setdefault(kernel.op_name, set()).add(tuple(kernel.version_range))
    return versions
