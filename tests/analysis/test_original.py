"""A converted model beside its original, with --reference."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

from bisect_prec import analyze, fix, save_repro
from bisect_prec.api import open_analysis
from bisect_prec.repair.repro.requests import save_nodes
from bisect_prec.settings import Settings
from tests.faults import FAULTS, HALF, report_on
from tests.models import late_overflow, normal, parse, rms_norm, save
from tests.quantized import quantized

LIMITS = {"rtol": 0.01, "atol": 0.01}


def blamed(report):
    return report.verdict, report.culprit and (report.culprit.node, report.culprit.cause)


def renamed(model):
    """Every inner tensor, weight and node gets a name that says nothing."""
    kept, names = {value.name for value in (*model.graph.input, *model.graph.output)}, {}

    def new(name):
        return name if name in kept else names.setdefault(name, f"v{len(names)}")

    for tensor in model.graph.initializer:
        tensor.name = new(tensor.name)
    for position, node in enumerate(model.graph.node):
        node.name, node.input[:], node.output[:] = f"n{position}", map(new, [*node.input]), map(new, [*node.output])
    del model.graph.value_info[:]
    return model


@pytest.mark.parametrize("name", FAULTS)
def test_a_model_as_its_own_reference_changes_no_answer(name, tmp_path):
    fault = FAULTS[name]
    path, data = save(tmp_path, fault.model, fault.feeds)
    assert blamed(analyze(path, data, reference=str(path), **fault.options)) == blamed(report_on(name))


def test_nodes_in_a_loop_are_paired(tmp_path):
    path, data = save(tmp_path, late_overflow(), {"x": np.float32([0.1, 0.2, 0.3, 0.4])})
    culprit = analyze(path, data, reference=str(path), precision="float16").culprit
    assert (culprit.node, culprit.cause, culprit.iteration) == ("square", "overflow", (2,))


def test_a_long_convolution_is_diagnosed_as_it_is_alone(tmp_path):
    w = np.full((1, 1, 60_000), 0.1, np.float32)
    model = parse("g (float[1, 1, 60000] x) => (float[1, 1, 1] y) { y = Conv(x, w) }", w=w)
    path, data = save(tmp_path, model, {"x": np.ones_like(w)})
    tight = {"rtol": 1e-8, "atol": 0}
    assert blamed(analyze(path, data, reference=str(path), **tight)) == blamed(analyze(path, data, **tight))


def cast_down_and_up(folder):
    """A converter kept `square` and `mean` in float32, and left casts between them."""
    model, feeds = rms_norm()
    original, data = save(folder, model, feeds)
    nodes = list(model.graph.node)
    down = onnx.helper.make_node("Cast", ["square"], ["half"], "down", to=onnx.TensorProto.FLOAT16)
    up = onnx.helper.make_node("Cast", ["half"], ["single"], "up", to=onnx.TensorProto.FLOAT)
    nodes[1].input[0] = "single"
    model.graph.CopyFrom(
        onnx.helper.make_graph(
            [nodes[0], down, up, *nodes[1:]], "g", model.graph.input, model.graph.output, model.graph.initializer
        )
    )
    return model, data, str(original)


def test_a_guilty_cast_is_named_and_not_the_wide_node_before_it(tmp_path):
    model, data, original = cast_down_and_up(tmp_path)
    assert blamed(analyze(model, data, reference=original)) == ("fail", ("down", "overflow"))


def test_renamed_tensors_match_by_structure(tmp_path):
    model, data, original = cast_down_and_up(tmp_path)
    report = analyze(renamed(model), data, reference=original)
    assert blamed(report) == ("fail", ("n1", "overflow")) and "all of the original's 6" in report.notes[0]


def test_a_replaced_step_is_opened_to_find_the_real_node(tmp_path):
    head = "g (float[N, 16] x) => (float[N, 16] y) { h = Relu(x) "
    whole = parse(head + "unit = LpNormalization(h) y = Neg(unit) }")
    steps = "square = Mul(h, h) total = ReduceSum(square, last) root = Sqrt(total) unit = Div(h, root) y = Neg(unit) }"
    original, data = save(tmp_path, whole, rms_norm()[1])
    report = analyze(parse(head + steps, last=np.array([-1])), data, reference=str(original), **HALF)
    assert blamed(report) == ("fail", ("square", "overflow")) and report.opened == ("unit",)


def test_a_clamped_weight_is_named_with_both_values(tmp_path):
    def normed(kind, dtype, variance):
        weights = {"g": [1, 1], "b": [0, 0], "m": [0, 0], "variance": [1, variance]}
        text = f"g ({kind}[N, 2] x) => ({kind}[N, 2] y) {{ y = BatchNormalization(x, g, b, m, variance) }}"
        return parse(text, **{name: np.array(value, dtype) for name, value in weights.items()})

    original, data = save(tmp_path, normed("float", "f4", 250_000), {"x": normal(16, 2) * np.float32([1, 500])})
    evidence = analyze(normed("float16", "f2", 10_000), data, reference=str(original)).culprit.evidence
    assert "variance from 250,000 to 10,000" in evidence


def test_where_too_few_tensors_match_no_node_is_named(tmp_path):
    a, b = normal(16, 16, seed=1), normal(16, 16, seed=2)
    head = "g (float[4, 16] x) => (float[4, 16] y) "
    whole = parse(head + "{ h = MatMul(x, a) k = MatMul(h, b) y = Relu(k) }", a=a, b=b)
    original, data = save(tmp_path, whole, {"x": normal(4, 16)})
    report = analyze(parse(head + "{ p = Gemm(x, c) y = Relu(p) }", c=b @ a), data, reference=str(original))
    assert blamed(report) == ("fail", None) and any("Too few tensors match" in note for note in report.notes)


def test_a_repro_and_a_selection_hold_the_real_nodes_and_fail(tmp_path):
    model, data, original = cast_down_and_up(tmp_path)
    saved = save_repro(model, data, tmp_path / "repro", reference=original, **LIMITS)
    assert "down" in saved.nodes
    assert subprocess.run([sys.executable, saved.folder / "repro.py"], capture_output=True).returncode == 1
    session = open_analysis(model, data, Settings(reference=original, **LIMITS))
    chosen = save_nodes(session, tmp_path / "chosen", ["square", "down", "up"])
    assert subprocess.run([sys.executable, chosen.folder / "repro.py"], capture_output=True).returncode == 1


def test_a_converted_model_is_repaired_against_its_original(tmp_path):
    model, data, original = cast_down_and_up(tmp_path)
    result = fix(model, data, tmp_path / "mended.onnx", reference=original, **LIMITS)
    assert "down" in result.keep and analyze(result.path, data, reference=original, **LIMITS).verdict == "pass"


def test_a_weight_that_is_stored_as_integers_is_compared_with_its_original(tmp_path):
    weight = normal(64, 32, seed=1)
    model = parse("g (float[N, 64] x) => (float[N, 32] y) { y = MatMul(x, w) }", w=weight)
    path, data, original = quantized(tmp_path, model, {"x": normal(16, 64)})
    (fit,) = (f for node in analyze(path, data, reference=original).nodes for f in node.quantization if f.tensor == "w")
    step = np.abs(weight).max() / 127
    error = np.linalg.norm(np.round(weight / step) * step - weight) / np.linalg.norm(weight)
    assert (fit.step, fit.sqnr, fit.clipped) == pytest.approx((step, -20 * np.log10(error), 0), rel=1e-3)
    assert (fit.true_low, fit.true_high) == (weight.min(), weight.max())


def test_a_mask_that_the_converter_made_smaller_is_no_error(tmp_path):
    text = (
        "g (float[2, 4] x, float[2, 4] hidden) => (float[2, 4] y) { m = Mul(hidden, c) s = Add(x, m) y = Softmax(s) }"
    )
    feeds = {"x": normal(2, 4), "hidden": np.float32([[0, 0, 0, 1]] * 2)}
    original, data = save(tmp_path, parse(text, c=-3e38), feeds)
    report = analyze(parse(text, c=-1e4), data, reference=str(original), precision="float16")
    assert report.verdict == "pass" and max(node.l2 for node in report.nodes) == pytest.approx(1)
    assert max(node.drift for node in report.nodes) < 2**-9
