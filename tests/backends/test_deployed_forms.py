"""Optimised sessions, quantised models, and models beside their originals."""

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime import quantization

from bisect_prec import InputError, analyze, fix, save_repro
from bisect_prec.api import open_analysis
from bisect_prec.reference import run_reference
from bisect_prec.repair.saving.results import tensors_of
from bisect_prec.settings import Settings
from tests.faults import FAULTS, HALF
from tests.models import normal, parse, rms_norm, save
from tests.quantized import cnn, quantized

LIMITS = {"rtol": 0.01, "atol": 0.01}


def dequantized_weight():
    """onnxruntime fuses this into a kernel that quantises the activations, where 1000 swamps 0.3."""
    model = parse(
        "g (float[1, 32] x) => (float[1, 1] y) "
        "{ r = Relu(x) w = DequantizeLinear(codes, step, zero) p = MatMul(r, w) y = Neg(p) }",
        codes=np.int8([[0]] + [[100]] * 31),
        step=0.01,
        zero=np.array(0, np.int8),
    )
    return model, {"x": np.float32([[1000] + [0.3] * 31])}


def test_the_subject_is_bit_for_bit_an_unoptimised_session():
    model = parse("g (float[8, 600] x) => (float[8, 40] y) { h = MatMul(x, w) y = Softmax(h) }", w=normal(600, 40))
    x = normal(8, 600, seed=1, scale=0.1)
    options = ort.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 1
    (expected,) = ort.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})
    np.testing.assert_array_equal(tensors_of(open_analysis(model, x, Settings()), "y")[0], expected)


def test_a_fault_that_only_a_fusion_has_is_found_named_and_reproduced(cli, tmp_path):
    model, feeds = dequantized_weight()
    if np.allclose(ort.InferenceSession(model.SerializeToString()).run(None, feeds)[0], -9.3, **LIMITS):
        pytest.skip("this onnxruntime does not fuse a dequantised weight into MatMulNBits")
    plain = cli(*save(tmp_path, model, feeds))
    assert plain.code == 0 and "ran one by one" in plain.words and "--deployed" in plain.out

    report = analyze(model, feeds, deployed=True, **LIMITS)
    culprit = report.culprit
    assert (culprit.node, culprit.cause, culprit.fused_into) == ("p", "kernel", "com.microsoft.MatMulNBits")
    assert report.first_crossing is None and "That run passes, unlike the optimised session" in report.notes[0]
    cured = ort.InferenceSession(model.SerializeToString(), disabled_optimizers={culprit.cured_by_disabling})
    np.testing.assert_allclose(cured.run(None, feeds)[0], -9.3, rtol=1e-5)
    assert analyze(model, feeds, opt_level="none", **LIMITS).verdict == "pass"

    folder = save_repro(model, feeds, tmp_path / "repro", deployed=True, **LIMITS).folder
    (got,) = ort.InferenceSession(folder / "model.onnx").run(None, dict(np.load(folder / "inputs.npz")))
    assert not np.allclose(got, np.load(folder / "expected.npz")["p"], **LIMITS)


def test_a_deployed_session_s_ordinary_fault_keeps_its_cause():
    fault = FAULTS["one_pass_variance"]
    culprit = analyze(fault.model, fault.feeds, deployed=True).culprit
    assert (culprit.node, culprit.cause) == ("square", "cancellation")


def test_a_deployed_float16_pass_on_the_cpu_warns_that_it_hides_overflow():
    model = parse("g (float16[1] x) => (float16[1] y) { square = Mul(x, x) y = Sqrt(square) }")
    assert "hides an overflow" in analyze(model, np.float16([1000]), deployed=True).notes[-1]


def test_a_missing_provider_is_refused_not_passed_over():
    with pytest.raises(InputError, match=r"no provider Nonesuch\. It has .*CPUExecutionProvider"):
        analyze(*rms_norm(), provider="Nonesuch")


@pytest.mark.parametrize("form", [quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator])
def test_a_soundly_quantised_cnn_passes_alone_and_against_its_original(form, tmp_path):
    path, data, original = quantized(tmp_path, *cnn(), quant_format=form)
    alone, paired = analyze(path, data), analyze(path, data, reference=original)
    assert (alone.verdict, paired.verdict, alone.first_crossing, paired.first_crossing) == ("pass", "pass", None, None)
    assert "--reference" in alone.notes[0] and "of the original's 8 tensors" in paired.notes[0]
    fits = [fit for node in alone.nodes for fit in node.quantization]
    assert fits and all(fit.sqnr > 25 for fit in fits)

    (got,) = ort.InferenceSession(path).run(None, dict(np.load(data)))
    truth = run_reference(original, dict(np.load(data))).outputs["y"]
    assert paired.outputs[0].l2 == pytest.approx(np.linalg.norm(got - truth) / np.linalg.norm(truth), rel=0.2)


def test_a_range_calibrated_on_smaller_data_is_blamed_for_clipping(tmp_path):
    model, feeds = cnn()
    path, _, original = quantized(tmp_path, model, feeds)
    for options in {}, {"reference": original}:
        culprit = analyze(path, feeds["x"] * 6, **options).culprit
        assert culprit.cause == "quantization" and "clips" in culprit.evidence


def test_dynamic_quantisation_ranks_the_product_with_an_outlier_first(tmp_path):
    first, second = normal(32, 32, seed=1, scale=0.2), normal(32, 32, seed=2, scale=0.2)
    boost = np.ones(32, np.float32)
    boost[0], second[0] = 300, 0
    body = "a = MatMul(x, first) b = Mul(a, boost) y = MatMul(b, second)"
    model = parse(f"g (float[8, 32] x) => (float[8, 32] y) {{ {body} }}", first=first, second=second, boost=boost)
    original, data = save(tmp_path, model, {"x": normal(8, 32)})
    quantization.quantize_dynamic(original, tmp_path / "int8.onnx", reduce_range=True)
    report = analyze(tmp_path / "int8.onnx", data, reference=str(original), rank=True)
    assert (report.culprit.node, report.culprit.cause, report.ranking[0].node) == ("y", "quantization", "y")
    assert analyze(tmp_path / "int8.onnx", data).culprit.cause == "quantization"


def test_coarse_weights_are_blamed_as_quantization_against_the_original(tmp_path):
    w = normal(32, 8)
    w[0, 0] = 400
    original, data = save(
        tmp_path, parse("g (float[4, 32] x) => (float[4, 8] y) { y = MatMul(x, w) }", w=w), {"x": normal(4, 32, seed=1)}
    )
    converted = parse(
        "g (float[4, 32] x) => (float[4, 8] y) { real = DequantizeLinear(codes, step) y = MatMul(x, real) }",
        codes=np.rint(w / 3.15).astype(np.int8),
        step=3.15,
    )
    assert analyze(converted, data).verdict == "pass"
    culprit = analyze(converted, data, reference=str(original)).culprit
    assert (culprit.node, culprit.cause) == ("y", "quantization") and "Its weights" in culprit.evidence


def test_the_default_int8_tolerance_sees_scores_lost_beside_boxes():
    model = parse(
        "g (float[1, 4] x) => (float[1, 4] y) { q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) }", s=2.51
    )
    assert analyze(model, np.float32([[320, 640, 0.3, 0.9]])).culprit.cause == "quantization"


def test_the_original_shows_what_a_float16_conversion_lost_from_a_weight(tmp_path):
    def guarded(kind, tiny):
        body = "length = ReduceL2(x) guard = Max(length, tiny) y = Div(x, guard)"
        return parse(f"g ({kind}[2] x) => ({kind}[2] y) {{ {body} }}", tiny=tiny)

    original, data = save(tmp_path, guarded("float", 1e-12), {"x": np.zeros(2, np.float32)})
    converted = guarded("float16", np.array(0, np.float16))
    assert analyze(converted, data).verdict == "inconclusive"
    culprit = analyze(converted, data, reference=str(original)).culprit
    assert (culprit.node, culprit.cause) == ("guard", "underflow")


def test_a_reference_with_nothing_in_common_is_an_error(tmp_path):
    other, _ = save(tmp_path, parse("g (float[N, 16] x) => (float[N, 16] z) { z = Neg(x) }"), {})
    with pytest.raises(InputError, match="0 tensors of the reference model"):
        analyze(*rms_norm(), reference=str(other))


@pytest.mark.parametrize("precision", ["int8", "float16", "tf32"])
def test_a_format_that_no_operator_can_have_is_not_passed_silently(precision):
    model = parse("g (float[3, 2] x) => (float[3, 2] y) { y = ai.onnx.ml.Scaler<scale = [2.0], offset = [1.0]>(x) }")
    assert "all of it ran in float32" in analyze(model, normal(3, 2), precision=precision).notes[0]
    assert not analyze(*rms_norm(), precision=precision).notes


def fit_of_input(x, calibration):
    model = parse("g (float[N] x) => (float[N] y) { y = Neg(x) }")
    return analyze(model, x, precision="int8", calibration=calibration).nodes[0].quantization[0]


@pytest.mark.parametrize("calibration", ["entropy", "entropy:512"])
def test_entropy_on_ten_values_reports_their_true_range_and_a_threshold_inside_it(calibration):
    x = np.float32([-0.93, -0.5, -0.2, -0.1, 0.05, 0.1, 0.3, 0.4, 0.7, 0.99])
    fit = fit_of_input(x, calibration)
    assert (fit.true_low, fit.true_high) == (x[0], x[-1])
    assert x[0] <= fit.low < fit.high <= x[-1]


@pytest.mark.slow
def test_with_far_outliers_minmax_loses_to_step_size_and_percentile_to_clipping():
    x = np.append(normal(400_000), np.float32([90, -100, 110]))
    minmax, percentile = fit_of_input(x, "minmax"), fit_of_input(x, "percentile")
    assert (minmax.clipped, minmax.clipping_loss, minmax.step) == (0, 0, pytest.approx(210 / 255))
    assert minmax.sqnr == pytest.approx(10 * np.log10(np.mean(x**2) / (minmax.step**2 / 12)), abs=0.1)
    assert percentile.clipping_loss > 0.99 and percentile.step < minmax.step / 10 and 0 < percentile.clipped < 1e-4


def test_a_converted_model_matches_its_original_by_name(tmp_path):
    original, data = save(tmp_path, *rms_norm())
    written = fix(original, data, tmp_path / "half.onnx", **HALF).path
    report = analyze(written, data, reference=str(original), **LIMITS)
    assert report.verdict == "pass" and "all of the original's 6 tensors" in report.notes[0]
