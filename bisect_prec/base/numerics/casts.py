"""Casts to and from the 16-bit formats, each by the quickest means that is exact."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, Any]

# numpy casts float16 value by value. Up to this many, that is quicker than setting up anything else.
FEW = 2048
_HALF, _BRAIN, _SINGLE = map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32))


def half_as_single(values: Array) -> Array:
    """Four times as fast as numpy's cast. The bits move into place, and a product corrects the exponent's bias."""
    if values.size <= FEW:
        return values.astype(np.float32)
    bits = values.view(np.int16).astype(np.int32)
    bits <<= 13
    bits &= ~0x70000000
    result = bits.view(np.float32)
    result *= np.float32(2.0**112)
    is_finite = result.min() > -65536 and result.max() < 65536
    return result if is_finite else values.astype(np.float32)


@np.errstate(all="ignore")
def few_through_float16(values: Array) -> Array:
    """Of any float type, rounded to float16, as float32."""
    return values.astype(_HALF).astype(_SINGLE)


def through_float16(values: Array) -> Array:
    """The same for a vector of float32."""
    if values.size <= FEW:
        return few_through_float16(values)
    return np.asarray(_float16_session().run(None, {"x": np.require(values, requirements=["C", "A"])})[0])


@np.errstate(all="ignore")
def through_bfloat16(values: Array) -> Array:
    """Rounded to bfloat16, as float32. A float64 would be rounded twice."""
    return values.astype(_BRAIN).astype(_SINGLE)


@cache
def _float16_session() -> Any:
    """onnxruntime's Cast uses the processor's vector instructions. Saved reports open without importing it."""
    import onnx.parser
    import onnxruntime as ort

    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 13]>
        rounding (float[N] x) => (float[N] y) { half = Cast<to = 10>(x)  y = Cast<to = 1>(half) }"""
    )
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
