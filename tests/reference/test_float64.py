"""The results are float64, not float32 that was widened."""

import copy
import math

import numpy as np
import onnx
import pytest

from bisect_prec.reference import run_reference
from bisect_prec.reference.ops.error_function import erf, erfc

from .evidence import evidence_by_version
from .formulas import FORMULAS, TINY
from .responses import CONTAINERS, RESPONSES


def test_every_float_operator_has_evidence():
    assert [(op, version.since) for (op, version), kind in evidence_by_version().items() if not kind] == []


@pytest.mark.parametrize(("call", "expected"), FORMULAS, ids=[call.op for call, _ in FORMULAS])
def test_agrees_with_a_formula_to_12_digits(call, expected):
    got = call.reference()[0]
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, rtol=1e-12, atol=0, strict=True)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)


def slope(call, slot, direction, step):
    """The central difference of all the outputs as one input moves along a direction."""

    def outputs_at(offset):
        moved = copy.deepcopy(call)
        moved.inputs[slot] = np.asarray(call.inputs[slot] + offset * direction)
        return np.concatenate([np.ravel(y) for y in moved.reference()], dtype=np.float64)

    return (outputs_at(step) - outputs_at(-step)) / (2 * step)


@pytest.mark.parametrize("call", RESPONSES, ids=lambda call: call.op)
def test_answers_a_change_that_float32_would_lose(call):
    # A float32 step anywhere on the way would make the small slope 0, or else thousands of times too big.
    # Inputs given as float32 are sizes or types, and stay as they are.
    slots = [slot for slot, x in enumerate(call.inputs) if x is not None and x.dtype == np.float64]
    assert slots
    for slot in slots:
        direction = np.random.default_rng(slot).uniform(0.5, 1.5, call.inputs[slot].shape)
        expected = slope(call, slot, direction, 1e-6)
        assert expected.any()
        tolerance = 2e-3 * np.abs(expected).max()
        np.testing.assert_allclose(slope(call, slot, direction, TINY), expected, rtol=0, atol=tolerance)


def test_containers_keep_every_digit():
    x = 1 + TINY * np.arange(6).reshape(2, 3)
    run = run_reference(onnx.parser.parse_model(CONTAINERS), {"x": x})
    assert not run.unchecked
    np.testing.assert_array_equal(run.outputs["y"], x, strict=True)


@pytest.mark.parametrize(("function", "scalar"), [(erf, math.erf), (erfc, math.erfc)])
def test_error_functions_are_accurate_between_their_table_points(function, scalar):
    rng = np.random.default_rng(0)
    x = np.concatenate(
        [rng.uniform(-7, 26, 50_000), np.geomspace(1e-300, 1, 5000), [0, np.inf, -np.inf, np.nan, 1e300]]
    )
    np.testing.assert_allclose(function(x), [scalar(value) for value in x], rtol=2e-15, atol=0)
