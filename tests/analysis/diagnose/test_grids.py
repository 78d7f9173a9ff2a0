"""Models from onnxruntime's own quantisers: which grid does the harm, and whether its remedy helps."""

import re

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime import quantization

from bisect_prec import analyze
from bisect_prec.reference import run_reference
from tests.models import normal, parse, rms_norm, save
from tests.quantized import attention, cnn, loud_channel, one_pass_norm, quantized

FORMS = [quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator]


def error_of(path, model, feeds):
    options = ort.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    (got,), exact = ort.InferenceSession(path, options).run(None, feeds), run_reference(model, feeds).outputs["y"]
    return np.linalg.norm(got - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("with_original", [False, True])
def test_a_mask_that_stretches_a_grid_is_named_and_the_constant_offered_cures_it(with_original, tmp_path):
    path, data, original = quantized(tmp_path, *attention(-3.4e38))
    culprit = analyze(path, data, reference=original if with_original else None).culprit
    assert culprit.node == ("masked" if with_original else "masked_QuantizeLinear")
    assert "mask constant stretches" in culprit.evidence and "weights" not in culprit.evidence
    model, feeds = attention(float(re.search(r"constant of (-\d+)", culprit.remedy)[1]))
    assert error_of(path, model, feeds) > 0.3 and error_of(quantized(tmp_path, model, feeds)[0], model, feeds) < 0.06


def test_the_reference_keeps_a_value_far_below_its_step_through_moves():
    body = "q = QuantizeLinear(x, step, zero) moved = Transpose(q) y = DequantizeLinear(moved, step, zero)"
    model = parse(f"g (float[1, 2] x) => (float[2, 1] y) {{ {body} }}", step=1e36, zero=np.array(127, np.int8))
    np.testing.assert_allclose(run_reference(model, {"x": np.float32([[2, -3]])}).outputs["y"], [[2], [-3]], rtol=1e-15)


@pytest.mark.parametrize("form", FORMS)
def test_one_scale_for_unequal_channels_is_found_in_both_forms_and_per_channel_helps(form, tmp_path):
    model, feeds = loud_channel()
    options = {"quant_format": form, "activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    path, data, original = quantized(tmp_path, model, feeds, **options)
    report, before = analyze(path, data, reference=original), error_of(path, model, feeds)
    assert report.culprit.node == "c2" and "rounded too coarsely" in report.culprit.evidence
    assert "per channel" in report.culprit.remedy and "tried" in report.culprit.remedy
    assert any(node.share for node in report.nodes) and any(node.quantization for node in report.nodes)
    assert error_of(quantized(tmp_path, model, feeds, per_channel=True, **options)[0], model, feeds) < before / 10


def test_a_bias_that_its_grid_clips_is_told_from_the_weights(tmp_path):
    head = "g (float[4, 8] x) => (float[4, 2] y) "
    codes = np.int8(np.rint(normal(8, 2) * 40))
    whole = parse(head + "{ y = Gemm(x, w, b) }", w=codes * np.float32(1e-6), b=[5, -7])
    original, data = save(tmp_path, whole, {"x": normal(4, 8, seed=1)})
    converted = parse(
        head + "{ real = DequantizeLinear(codes, step) bias = DequantizeLinear(sums, fine) y = Gemm(x, real, bias) }",
        codes=codes,
        step=1e-6,
        sums=np.int32([2**31 - 1, -(2**31)]),
        fine=2.0**-30,
    )
    evidence = analyze(converted, data, reference=str(original)).culprit.evidence
    assert "Its bias b" in evidence and "gives -2 where -7 is right" in evidence


def test_the_row_that_stretches_a_dynamic_scale_is_named_and_kept_in_the_symptoms(cli, tmp_path):
    x = normal(60, 16)
    x[47] *= 500
    model = parse("g (float[N, 16] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=normal(16, 4, seed=1))
    original, data = save(tmp_path, model, {"x": x})
    quantization.quantize_dynamic(original, tmp_path / "int8.onnx", reduce_range=True)
    done = cli(tmp_path / "int8.onnx", data, "--batch-size", 20, "--save-symptoms", tmp_path / "s.npz")
    assert "row 47 stretches it" in done.words and "one row at a time" in done.words
    assert x[47].tolist() in np.load(tmp_path / "s.npz")["x"].tolist()
    assert analyze(tmp_path / "int8.onnx", data, batch_size=1).verdict == "pass"


def four_bits(level):
    attributes = f"K = 32, N = 4, bits = 4, block_size = 32, accuracy_level = {level}"
    text = f"g (float[2, 32] x) => (float[2, 4] y) {{ y = com.microsoft.MatMulNBits<{attributes}>(x, b, scales) }}"
    packed = np.random.default_rng(0).integers(256, size=(4, 1, 16), dtype=np.uint8)
    packed[..., 0] = 0x88
    return parse(text, b=packed, scales=[0.1] * 4)


def test_int8_activations_that_a_model_asks_for_are_no_bug_of_the_kernel():
    x = normal(2, 32)
    x[:, 0] = 1000
    culprit = analyze(four_bits(4), x).culprit
    if culprit is None:
        pytest.skip("this processor has no int8 kernel for MatMulNBits")
    assert culprit.cause == "quantization" and "accuracy_level" in culprit.remedy
    report = analyze(four_bits(1), x)
    assert report.verdict == "pass" and "int4 weights" in report.notes[0] and "--reference" in report.notes[0]


def test_the_subject_is_named_by_its_grids(tmp_path):
    path, data, _ = quantized(tmp_path, *cnn(), activation_type=quantization.QuantType.QInt16)
    assert analyze(path, data).setup.subject == "int8 weights with int16 activations as stored"


def test_a_zero_over_zero_that_a_grid_made_is_not_blamed_on_float32():
    model, _ = rms_norm()
    x = normal(8, 16)
    x[5] *= 500
    faults = analyze(model, x, precision="int8").faults
    assert {fault.cause for fault in faults} == {"quantization"}
    assert any("to 0, and unit (Div) then gives NaN, from 0 / 0" in fault.evidence for fault in faults)


def test_a_cancellation_in_the_float_part_of_an_int8_model_is_named(tmp_path):
    original, data = save(tmp_path, one_pass_norm(), {"x": normal(64, 32) + np.float32(3000)})
    quantization.quantize_dynamic(original, tmp_path / "int8.onnx", reduce_range=True)
    culprit = analyze(tmp_path / "int8.onnx", data).culprit
    assert (culprit.cause, culprit.magnifier) == ("cancellation", "variance")


def test_a_cancellation_that_magnifies_a_grid_s_rounding_is_named():
    culprit = analyze(one_pass_norm(), normal(64, 32) + np.float32(20), precision="int8").culprit
    assert (culprit.cause, culprit.magnifier) == ("quantization", "variance")
    assert "variance takes the difference of" in culprit.evidence
