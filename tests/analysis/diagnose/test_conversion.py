"""A converter's mistake is told from its rounding. Each is planted in the float model before a real converter runs."""

import re

import numpy as np
import onnx
import pytest

from tests.analysis.diagnose.conversions import (
    B0,
    FEEDS,
    FORMS,
    MISTAKES,
    W0,
    W1,
    WEIGHTS,
    beside,
    converted,
    network,
)
from tests.models import normal, parse
from tests.quantized import cnn, quantized

# Each mistake in float16 and in one quantised form, and a weight's layout in all forms.
PLANTED = [(mistake, form) for i, mistake in enumerate(MISTAKES) for form in ("float16", FORMS[1 + i % 4])]
PLANTED += [("with w1 transposed", form) for form in FORMS[2:]]


@pytest.mark.parametrize(("mistake", "form"), PLANTED)
def test_a_mistake_is_the_only_fault_and_is_named(mistake, form, tmp_path):
    wrong, nodes = MISTAKES[mistake]
    (fault,) = beside(network(), converted(form, wrong, tmp_path), tmp_path).faults
    assert fault.cause == "conversion" and fault.node in nodes
    assert f"{mistake}." in fault.evidence and "tried" not in fault.remedy


def test_a_changed_attribute_is_named_and_the_figure_is_that_of_the_node(tmp_path):
    culprit = beside(network(), converted("float16", network("0.3", "0.01"), tmp_path), tmp_path).culprit
    fc0 = FEEDS["x"] @ W0 + B0
    error = np.linalg.norm(0.29 * np.minimum(fc0, 0)) / np.linalg.norm(np.maximum(fc0, 0.3 * fc0))
    assert f"off by {error:.0%}" in culprit.evidence and "alpha 0.01 instead of 0.3 in act" in culprit.evidence


def test_a_flipped_filter_is_named_although_a_relu_went_into_the_grid(tmp_path):
    (right, feeds), (wrong, _) = cnn(), cnn()
    weight = next(tensor for tensor in wrong.graph.initializer if tensor.name == "w2")
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight)[..., ::-1, ::-1].copy(), "w2"))
    culprit = beside(right, converted("QOperator", wrong, tmp_path, feeds), tmp_path, feeds).culprit
    assert (culprit.node, culprit.cause) == ("c2", "conversion") and "w2 in another order" in culprit.evidence


def test_a_clamp_that_the_format_did_not_need_is_a_conversion(tmp_path):
    w1 = W1.copy()
    w1[2, 3] = 20_000
    culprit = beside(network(w1=w1), converted("float16", network(w1=np.minimum(w1, 1e4)), tmp_path), tmp_path).culprit
    assert culprit.cause == "conversion" and "10,000 instead of 20,000 at [2, 3]" in culprit.evidence


@pytest.mark.parametrize("form", FORMS)
def test_a_sound_conversion_under_a_tight_tolerance_is_only_rounding(form, tmp_path):
    report = beside(network(), converted(form, network(), tmp_path), tmp_path, rtol=1e-5, atol=1e-5)
    assert report.verdict == "fail" and "conversion" not in [each.cause for each in (report.culprit, *report.faults)]


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_clip_that_went_into_the_grid_is_no_mistake_and_no_clipping(form, tmp_path):
    text = "g (float[N, 32] x) => (float[N, 32] y) { h = Gemm(x, w, b) six = Clip(h, low, high) y = MatMul(six, v) }"
    model = parse(text, w=3 * W0, b=B0, v=W1, low=0, high=6)
    report = beside(model, converted(form, model, tmp_path), tmp_path, rtol=1e-4, atol=1e-4)
    for found in report.culprit, *report.faults:
        assert found.cause == "quantization" and "clips" not in found.evidence


def folded(loudness, activation="Relu"):
    """A layer with a scale after it, and the same layer with that scale in its weight."""
    scale = np.float32([loudness] + [1.5] * 31)
    head, tail = "g (float[N, 32] x) => (float[N, 8] y) {", "y = MatMul(act, v) }"
    v = WEIGHTS["w2"] / scale[:, None]
    whole = parse(f"{head} p = MatMul(x, w) h = Mul(p, scale) act = Relu(h) {tail}", w=W0, scale=scale, v=v)
    return whole, parse(f"{head} h = MatMul(x, w) act = {activation}(h) {tail}", w=W0 * scale, v=v)


def test_a_folded_weight_on_a_coarse_grid_is_no_mistake_and_its_remedy_is_not_claimed(tmp_path):
    whole, short = folded(300)
    faults = beside(whole, converted("dynamic", short, tmp_path), tmp_path).faults
    first = next(fault for fault in faults if fault.node == "p")
    assert first.cause == "quantization" and "(not tried)" in first.remedy
    assert {fault.cause for fault in faults} == {"quantization"}


def test_a_mistake_after_a_folded_weight_is_still_found(tmp_path):
    whole, short = folded(2, "Abs")
    culprit = beside(whole, converted("QDQ", short, tmp_path), tmp_path).culprit
    assert culprit.cause == "conversion" and "Abs in the place of act" in culprit.evidence


def test_scales_that_moved_between_layers_do_not_hide_a_real_mistake(tmp_path):
    moved = network("relu, x", "x, relu", w0=4 * W0, b0=4 * B0, w1=W1 / 4)
    assert beside(network(), converted("float16", moved, tmp_path), tmp_path).culprit.node == "diff"


def test_the_figure_of_a_remedy_includes_the_other_grids_of_the_user_s_file(tmp_path):
    w = normal(32, 8, seed=1) * np.float32([300] + [1] * 7)
    model = parse("g (float[N, 32] x) => (float[N, 8] y) { h = MatMul(x, w) y = Div(h, s) }", w=w, s=[300] + [1] * 7)
    options = {"op_types_to_quantize": ["MatMul"]}
    for exclude in [], ["MatMul"]:
        extra = {"extra_options": {"OpTypesToExcludeOutputQuantization": exclude}}
        remedy = beside(model, quantized(tmp_path, model, FEEDS, **options, **extra)[0], tmp_path).culprit.remedy
        finer = quantized(tmp_path, model, FEEDS, per_channel=True, **options, **extra)[0]
        real = beside(model, finer, tmp_path).outputs[0].l2
        if exclude:
            assert float(re.search(r"to ([\d.]+)%", remedy)[1]) / 100 == pytest.approx(real, rel=0.5)
        else:
            assert real > 0.5 and "per channel" not in remedy
