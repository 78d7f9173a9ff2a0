"""ONNX's node conformance cases, each run through the reference and through onnxruntime."""

import re
import warnings
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from bisect_prec.reference import run_reference
from bisect_prec.reference.ops.common import is_float

from .single_node import run_onnxruntime

NEWEST_OPSET = 28

# Patterns of case names, and why the reference does not give the stored result.
EXCLUSIONS = {
    r"_cast(like)?_.*FLOAT(16)?_to_FLOAT[468]E": "A cast between float types is rounding, so it is skipped.",
    r"_bitcast_.*float\d+_to_int": "The bits of a float depend on its format, so the node is unchecked.",
    r"_large_finite_gap$|_sce_large_finite_gap|_dft_inverse|_dynamicquantizelinear(_expanded)?$": (
        "The stored result shows float32 rounding: 0 for 1e-87, 2e-7 for 0, or a missed tie at 127.5."
    ),
    r"_logsoftmax_small_log_probability_float64.*_expanded": (
        "The expansion loses a result of 1e-17 even in float64. The operator itself passes."
    ),
    r"_bernoulli|_training_dropout(_default)?(_mask)?$": "The stored result is another generator's draw.",
    r"_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "The stored average counts the overhang of `ceil_mode` as padding, which onnxruntime never does."
    ),
    r"_(adagrad|adam|(nesterov_)?momentum|flexattention)(?!.*_expanded)": (
        "The operator is in a preview domain, which onnxruntime does not run."
    ),
    r"_image_decoder|_strnormalizer": (
        "It has no floats, so it is left to onnxruntime, which may lack the decoder or the locale."
    ),
}


class Outcome(NamedTuple):
    name: str
    operator: tuple[str, str] | None
    """The domain and type of the only node. None for a function's expansion."""
    problem: str | None
    onnxruntime_passes: bool

    @property
    def exclusion(self) -> str | None:
        return next((why for pattern, why in EXCLUSIONS.items() if re.search(pattern, self.name)), None)


@cache
def outcomes() -> list[Outcome]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Some cases overflow on purpose as they make their data.
        cases = collect_testcases()
    return [_run(case) for case in cases if _standard_opset(case.model) <= NEWEST_OPSET]


def _standard_opset(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain == ""), 0)


def _run(case: Any) -> Outcome:
    inputs, expected = ([_decode(value) for value in values] for values in case.data_sets[0])
    graph = case.model.graph
    feeds = {declared.name: value for declared, value in zip(graph.input, inputs, strict=True)}

    def through_reference() -> list[Any]:
        run = run_reference(case.model, feeds)
        assert not run.unchecked, f"unchecked: {run.unchecked}"
        return [run.outputs[output.name] for output in graph.output]

    def problem_of(compute: Any, wide: bool) -> str | None:
        try:
            _compare(compute(), expected, case.rtol, case.atol, wide)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    operator = (graph.node[0].domain, graph.node[0].op_type) if len(graph.node) == 1 else None
    runtime_problem = problem_of(lambda: run_onnxruntime(case.model, feeds), wide=False)
    return Outcome(case.name, operator, problem_of(through_reference, wide=True), runtime_problem is None)


def _decode(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if value is None:
        return None
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array


def _compare(got: Any, expected: Any, rtol: float, atol: float, wide: bool) -> None:
    if expected is None:
        assert got is None
    elif isinstance(expected, list):
        assert isinstance(got, list)
        for got_item, expected_item in zip(got, expected, strict=True):
            _compare(got_item, expected_item, rtol, atol, wide)
    elif is_float(expected):
        assert got.dtype == (np.float64 if wide else expected.dtype)
        if expected.itemsize == 2:
            # The stored result was computed in 16 bits, so it is itself a few roundings from the truth.
            rtol = max(rtol, 4 * float(ml_dtypes.finfo(expected.dtype).eps))
        np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol, atol, strict=True)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)
