"""Casts to and from the 16-bit formats, each by the quickest means that is exact."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

Array = np.ndarray[Any, Any]

# numpy casts float16 value by value. Up to this many, that is quicker than setting up anything else.
FEW = 2048
_HALF, _BRAIN, _SINGLE = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32))


def half_as_single(values: Array) -> Array:
    if values.size <= FEW:
        return values.astype(_SINGLE)
    return _cast(values, "float16", "float")


def as_stored(values: Array, dtype: DTypeLike) -> Array:
    """As `astype`, for values that are rounded to that type already."""
    if values.size > FEW and values.dtype == _SINGLE and dtype == _HALF:
        return _cast(values, "float", "float16")
    return values.astype(dtype)


@np.errstate(all="ignore")
def few_through_float16(values: Array) -> Array:
    """Of any float type, rounded to float16, as float32."""
    return values.astype(_HALF).astype(_SINGLE)


def through_float16(values: Array) -> Array:
    """The same for float32 of any size."""
    if values.size <= FEW:
        return few_through_float16(values)
    return _cast(values, "float", "float16", "float")


@np.errstate(all="ignore")
def through_bfloat16(values: Array) -> Array:
    """Rounded to bfloat16, as float32. A float64 would be rounded twice."""
    return values.astype(_BRAIN).astype(_SINGLE)


def _cast(values: Array, *types: str) -> Array:
    """Through these types, in their names in ONNX."""
    if values.flags.f_contiguous and not values.flags.c_contiguous:
        return _cast(values.T, *types).T
    flat = np.require(values, requirements=["C", "A"]).reshape(-1)
    return np.asarray(_session(types).run(None, {"x0": flat})[0]).reshape(values.shape)


@cache
def _session(types: tuple[str, ...]) -> Any:
    """onnxruntime's Cast uses the processor's vector instructions. Saved reports open without importing it."""
    import onnx.parser
    import onnxruntime as ort

    numbers = [onnx.TensorProto.DataType.Value(name.upper()) for name in types[1:]]
    casts = " ".join(f"x{i + 1} = Cast<to = {to}>(x{i})" for i, to in enumerate(numbers))
    signature = f"({types[0]}[N] x0) => ({types[-1]}[N] x{len(numbers)})"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 13]> casting {signature} {{ {casts} }}')
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
