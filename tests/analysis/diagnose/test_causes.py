import re

import numpy as np
import onnx
import pytest

from bisect_prec import analyze
from tests.faults import FAULTS, HALF, SINGLE, report_on, unary
from tests.models import normal, parse


def report_of(fault, **options):
    return analyze(fault.model, fault.feeds, **fault.options | options)


def largest_roundings_of_the_drift():
    """The nodes whose own rounding is within a quarter of the largest, as near as the shares can tell."""
    fault = FAULTS["slow_drift"]
    factors = [onnx.numpy_helper.to_array(weight).astype(np.float64) for weight in fault.model.graph.initializer]
    x, effects = fault.feeds["x"].astype(np.float64), {}
    for node, factor in zip(fault.model.graph.node, factors, strict=True):
        exact, x = x * factor, (x.astype(np.float16) * factor).astype(np.float16).astype(np.float64)
        effects[node.name] = np.linalg.norm(x - exact) / np.linalg.norm(exact)
    return {name for name, effect in effects.items() if effect > 0.75 * max(effects.values())}


# Where many nodes do harm: the first of equal ones, the one whose error is doubled most often, and the largest.
LEADERS = {"counter_stalls": {"t0"}, "chaotic_map": {"t0"}, "slow_drift": largest_roundings_of_the_drift()}


@pytest.mark.parametrize("name", FAULTS)
def test_culprit_and_cause(name):
    fault, report = FAULTS[name], report_on(name)
    assert report.verdict == "fail"
    assert report.culprit.node in LEADERS.get(name, {fault.culprit}) and report.culprit.cause == fault.cause


def test_the_evidence_gives_the_numbers_and_the_node_that_shows_the_error():
    overflow = report_on("square_overflows").culprit
    assert "300^2 = 90,000" in overflow.evidence and "65,504" in overflow.evidence
    assert overflow.magnifier == "unit"
    assert report_on("odds_near_one").culprit.magnifier == "rest"
    assert "LogSoftmax" in report_on("log_of_softmax").culprit.remedy


def test_a_last_straw_is_mentioned_and_does_not_lead():
    assert report_on("drift_then_overflow").culprit.first_straw.startswith("t")


def test_an_overflow_that_is_present_but_harmless_does_not_lead():
    body = "cube = Pow(x, three) up = Tanh(cube) shifted = Add(cube, big) down = Sub(shifted, big) y = Min(down, big)"
    report = report_of(unary(body, [100, 1.1], HALF, None, "", three=3, big=2000))
    assert report.first_crossing.node == "cube"
    assert (report.culprit.node, report.culprit.cause) == ("shifted", "cancellation")


def test_a_crossing_that_heals_is_reported_and_fails_only_under_strict():
    fault = unary("cube = Pow(x, three) y = Tanh(cube)", [50, 0.5], HALF, None, "", three=3)
    report = report_of(fault)
    assert (report.verdict, report.culprit) == ("pass", None)
    assert (report.first_crossing.node, report.first_crossing.heals_at) == ("cube", "y")
    assert [node.overflows for node in report.nodes] == [True, False]
    strict = report_of(fault, strict=True)
    assert (strict.verdict, strict.culprit.node, strict.culprit.cause) == ("fail", "cube", "overflow")


def test_local_and_inherited_error_tell_the_source_from_the_symptom():
    up, down = report_of(unary("up = Add(x, big) y = Sub(up, big)", [0.3], SINGLE, None, "", big=1e5)).nodes
    x = float(np.float32(0.3))
    lost = abs(float(np.float32(x + 1e5)) - (x + 1e5))
    assert (up.inherited, down.local) == (0, 0)
    assert up.local == up.total == pytest.approx(lost / (2 * (x + 1e5)))
    assert down.inherited == down.total == pytest.approx(lost / (2 * x))
    assert down.gain == pytest.approx((x + 1e5) / x)


def test_a_tolerance_under_the_format_s_spacing_is_called_out_and_a_passing_one_offered():
    fault = unary("y = Mul(x, third)", normal(50), HALF | {"rtol": 1e-5, "atol": 1e-5}, None, "", third=1 / 3)
    (output,) = report_of(fault).outputs
    assert "tighter than float16" in output.too_tight
    _, rtol, _, atol = output.passing.split()
    assert report_of(fault, rtol=float(rtol), atol=float(atol)).verdict == "pass"
    assert report_of(fault, rtol=float(rtol) * 0.85, atol=float(atol) * 0.85).verdict == "fail"


def test_small_outputs_that_one_cancellation_ruins_are_not_called_drift():
    x = np.linspace(-3, 1, 64).astype(np.float16).astype(np.float32)
    body = "e = Erf(x) y = Add(e, one)"
    culprit = report_of(unary(body, x, HALF | {"atol": 1e-5}, None, "", one=1)).culprit
    assert (culprit.node, culprit.cause, culprit.magnifier) == ("e", "cancellation", "y")


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_sound_prediction_near_zero_passes_an_rtol_alone_as_it_does_in_a_batch(precision):
    w, x = normal(64, 1, scale=0.125), normal(4000, 64, seed=1)
    model = parse("g (float[N, 64] x) => (float[N, 1] y) { h = MatMul(x, w) y = Tanh(h) }", w=w)
    nearest_zero = x[[np.abs(x @ w).argmin()]]
    options = {"precision": precision, "rtol": {"float16": 0.02, "bfloat16": 0.15}[precision]}
    assert [analyze(model, rows, **options).verdict for rows in (x, nearest_zero)] == ["pass", "pass"]


def test_an_output_that_is_zero_on_paper_is_not_judged_against_float64_s_noise():
    body = "m = ReduceMean<axes = [1]>(x) centred = Sub(x, m) y = ReduceMean<axes = [1]>(centred)"
    assert report_of(unary(body, normal(40, 33), {}, None, "")).verdict == "pass"


def test_a_tolerance_can_be_set_for_one_output():
    model = parse("g (float[4] x) => (float[4] a, float[4] b) { a = Exp(x) b = Sin(x) }")
    report = analyze(model, normal(4), precision="float16", rtol={"": 0.01, "b": 1e-6}, atol=0)
    assert [output.ratio > 1 for output in report.outputs] == [False, True]
    assert report.culprit.node == "b"


@pytest.mark.parametrize("precision", [None, "float16", "bfloat16"])
def test_sizes_are_computed_as_stored(precision):
    model = parse(
        """g (float[10] x) => (float[N] y) {
            shape = Shape(x)  real = Cast<to = 1>(shape)  scaled = Mul(real, share)  whole = Floor(scaled)
            end = Cast<to = 7>(whole)  y = Slice(x, start, end)
        }""",
        share=0.7,
        start=np.array([0]),
    )
    report = analyze(model, normal(10), precision=precision)
    assert (report.verdict, report.first_crossing, report.outputs[0].shape) == ("pass", None, (7,))


def test_resize_scales_are_never_rounded():
    model = parse(
        "g (float[1, 1, 1, 10] x) => (float[1, 1, 1, N] y) { y = Resize(x, , scales) }", scales=[1, 1, 1, 0.7]
    )
    report = analyze(model, normal(1, 1, 1, 10), precision="bfloat16")
    assert (report.verdict, report.outputs[0].shape) == ("pass", (1, 1, 1, 7))


def test_a_nan_in_the_reference_is_inconclusive_and_names_its_source():
    stored = unary("mask = Mul(x, lowest) y = Softmax(mask)", [0, 1], {}, None, "", lowest=-np.inf)
    report = report_of(stored)
    assert report.verdict == "inconclusive" and "the weight lowest holds -inf" in report.undefined
    assert "root (Sqrt)" in report_of(unary("root = Sqrt(x) y = Neg(root)", [-1], {}, None, "")).undefined
    assert report_of(unary("y = Neg(x)", [np.nan, np.inf, 1], {}, None, "")).verdict == "pass"


def test_a_stored_float16_model_shows_the_overflow_that_onnxruntime_hides():
    model = parse("g (float16[1] x) => (float16[1] y) { square = Mul(x, x) y = Sqrt(square) }")
    report = analyze(model, np.float16([1000]))
    assert (report.culprit.node, report.culprit.cause) == ("square", "overflow")


def test_a_float64_model_runs_as_float32():
    model = parse("g (double[1] x) => (double[1] y) { up = Add(x, big) y = Sub(up, big) }", big=np.array(1e8))
    report = analyze(model, np.array([0.3]))
    assert (report.setup.subject, report.culprit.node) == ("float32", "up")


def test_tf32_rounds_only_the_factors_of_products():
    model = parse("g (float[4, 8] x) => (float[4, 8] y) { a = Add(x, x) y = MatMul(a, w) }", w=normal(8, 8, seed=1))
    add, product = analyze(model, normal(4, 8), precision="tf32").nodes
    assert add.total == 0 and 2.0**-13 < product.total < 2.0**-8


def test_float8_saturates():
    report = report_of(unary("y = Mul(x, x)", [64], {"precision": "float8e4m3fn"}, None, ""))
    assert (report.outputs[0].worst.got, report.culprit.cause) == (448, "overflow")


def test_ranking_goes_by_effect_not_by_error():
    model = parse(
        """g (float[64] x) => (float[64] y) {
            up = Add(x, big)  down = Sub(up, big)  damped = Mul(down, tiny)  shifted = Add(x, four)
            y = Add(shifted, damped)
        }""",
        big=1024,
        tiny=2.0**-14,
        four=4,
    )
    x = normal(64).astype(np.float16).astype(np.float64)
    report = analyze(model, x, precision="float16", rank=True)
    effects = {effect.node: effect.effect for effect in report.ranking}
    assert list(effects.values()) == sorted(effects.values(), reverse=True)
    assert report.by_name["down"].total > 100 * report.by_name["shifted"].total
    assert effects["shifted"] > 10 * effects["up"]
    assert effects["shifted"] == pytest.approx(
        np.linalg.norm((x + 4).astype(np.float16) - (x + 4)) / np.linalg.norm(x + 4 + x * 2.0**-14)
    )


def test_the_terms_that_cancel_inside_an_svm_are_no_bug_of_its_kernel():
    vectors, coefficients = normal(40, 4, seed=1) + np.float32(300), np.float32([10, -10] * 20)
    attributes = (
        f"kernel_params = [0.0, 0.0, 0.0], n_supports = 40, rho = [0.0], support_vectors = {vectors.ravel().tolist()}"
    )
    node = f"ai.onnx.ml.SVMRegressor<{attributes}, coefficients = {coefficients.tolist()}>"
    x = normal(50, 4) + np.float32(300)
    culprit = analyze(parse(f"g (float[N, 4] x) => (float[N, 1] y) {{ y = {node}(x) }}"), x, rtol=1e-6, atol=0).culprit
    terms = (x.astype(np.float64) @ vectors.T) * coefficients
    gain = float(re.search(r"rounding ([\d,]+) times", culprit.evidence)[1].replace(",", ""))
    assert culprit.cause == "cancellation" and "onnxruntime" not in culprit.remedy
    assert gain == pytest.approx(np.linalg.norm(terms) / np.linalg.norm(terms.sum(1)), rel=0.5)
