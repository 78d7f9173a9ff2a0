import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from bisect_prec import InputError, analyze, save_repro
from tests.faults import FAULTS, HALF, report_on, unary
from tests.models import late_overflow, loop, normal, parse, rms_norm, save

pytestmark = pytest.mark.slow

HOSTILE = 'x"""\n\'); import os #\x1b[2J<script>```é'


def plain_outputs(folder):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = ort.InferenceSession(folder / "model.onnx", options)
    inputs = np.load(folder / "inputs.npz")
    feeds = {
        i.name: inputs[i.name].astype("f4" if "float" in i.type else inputs[i.name].dtype) for i in session.get_inputs()
    }
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def run_script(folder):
    return subprocess.run([sys.executable, folder / "repro.py"], cwd=os.sep, capture_output=True).returncode


@pytest.mark.parametrize("name", FAULTS)
def test_a_repro_is_small_valid_and_fails_on_plain_onnxruntime(name, tmp_path):
    fault = FAULTS[name]
    culprit = report_on(name).culprit
    saved = save_repro(fault.model, fault.feeds, tmp_path / "repro", **fault.options)
    assert saved.fails and saved.is_minimal and culprit.node in saved.nodes and len(saved.nodes) <= fault.repro_nodes
    model = onnx.load(saved.folder / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert culprit.cause in next(node.doc_string for node in model.graph.node if node.name == culprit.node)

    limits = {key: fault.options[key] for key in ("rtol", "atol")}
    expected = np.load(saved.folder / "expected.npz")
    assert not all(
        got.shape == expected[key].shape and np.allclose(got, expected[key], **limits if got.dtype.kind == "f" else {})
        for key, got in plain_outputs(saved.folder).items()
    )
    again = analyze(saved.folder / "model.onnx", saved.folder / "inputs.npz", **limits)
    assert again.verdict == "fail"


def test_inputs_and_weights_shrink_to_the_elements_that_fail(tmp_path):
    x, w = normal(32, 256), normal(256, 128, seed=1)
    x[20, 100], w[100, 70] = 300, 300
    fault = unary("h = MatMul(x, w) y = Div(h, h)", x, HALF, None, "", w=w)
    saved = save_repro(fault.model, x, tmp_path / "repro", **HALF)
    assert np.load(saved.folder / "inputs.npz")["x"].tolist() == [[300]]
    assert np.load(saved.folder / "expected.npz")["h"].tolist() == [[90000]]


def test_the_script_runs_from_anywhere_and_passes_once_the_fault_is_gone(tmp_path):
    fault = FAULTS["timestamps"]
    folder = save_repro(fault.model, fault.feeds, tmp_path / "a" / "é b", **fault.options).folder
    assert sorted(os.listdir(folder)) == ["README.md", "expected.npz", "inputs.npz", "model.onnx", "repro.py"]
    assert run_script(folder) == 1
    np.savez(folder / "expected.npz", **plain_outputs(folder))
    assert run_script(folder) == 0


@pytest.mark.parametrize("precision", ["bfloat16", "tf32", "float8e4m3fn", "int8"])
def test_every_format_can_be_reproduced_even_from_an_old_opset(precision, tmp_path):
    model = parse("g (float[4, 8] x) => (float[4, 8] y) { h = MatMul(x, w) y = Sin(h) }", 11, w=normal(8, 8, scale=9))
    saved = save_repro(model, normal(4, 8, seed=1), tmp_path / "repro", precision=precision, rtol=1e-3, atol=1e-3)
    assert saved.fails and "h" in saved.nodes
    onnx.checker.check_model(saved.folder / "model.onnx", full_check=True)


def test_a_fault_in_a_loop_body_is_reproduced_with_its_loop(tmp_path):
    saved = save_repro(late_overflow(), np.float32([0.1, 0.2, 0.3, 0.4]), tmp_path / "repro", **HALF)
    assert "square" in saved.nodes and "y" not in saved.nodes
    onnx.checker.check_model(saved.folder / "model.onnx", full_check=True)


def test_a_loop_whose_body_declares_shapes_survives_slicing(tmp_path):
    model = loop("next = Add(h, small)", trips=200, small=0.75)
    saved = save_repro(model, np.float32([1, 2, 2048, 3]), tmp_path / "repro", **HALF)
    onnx.checker.check_model(saved.folder / "model.onnx", full_check=True)
    assert plain_outputs(saved.folder)["loop"].tolist() == [2048]


def test_slicing_never_makes_another_fault_pass_for_this_one(tmp_path):
    model = parse(
        "g (float[2, 3] x) => (float[2, 3] y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, t, z) }",
        s=[1, 2, 3],
        t=[1, 2, 3],
        z=np.int8([0, 0, 0]),
    )
    saved = save_repro(model, normal(2, 3), tmp_path / "repro", rtol=0.01, atol=0.01)
    assert not np.allclose(plain_outputs(saved.folder)["y"], np.load(saved.folder / "expected.npz")["y"], 0.01, 0.01)


def test_a_stored_float16_model_is_reproduced_with_cast_pairs(tmp_path):
    model = parse("g (float16[1] x) => (float16[1] y) { h = Mul(x, w) y = Sqrt(h) }", w=np.float16([1000]))
    saved = save_repro(model, np.float16([1000]), tmp_path / "repro")
    assert np.isinf(plain_outputs(saved.folder)["h"]).all()


def test_names_from_the_model_stay_text(tmp_path):
    model = parse("g (float[1] x) => (float[1] y) { y = Exp(x) }")
    node = model.graph.node[0]
    node.name, node.input[0], node.output[0] = HOSTILE, f"../{HOSTILE}", HOSTILE
    model.graph.input[0].name, model.graph.output[0].name = node.input[0], HOSTILE
    saved = save_repro(model, np.float32([20]), tmp_path / "repro", **HALF)
    assert saved.fails and os.listdir(tmp_path) == ["repro"]
    readme = (saved.folder / "README.md").read_text()
    assert "\x1b" not in readme and all(line.startswith("    ") for line in readme.splitlines() if "script>" in line)


def test_a_folder_with_files_in_it_is_left_alone(tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    with pytest.raises(InputError, match="not an empty folder"):
        save_repro(*rms_norm(), tmp_path, **HALF)
    assert os.listdir(tmp_path) == ["model.onnx"]


def test_a_passing_model_has_no_repro(cli, tmp_path):
    done = cli(*save(tmp_path, *rms_norm()), "--repro", tmp_path / "repro")
    assert done.code == 0 and "none was written" in done.words and not (tmp_path / "repro").exists()


def test_cut_saves_a_span_with_its_inputs_and_float64_outputs(cli, tmp_path):
    model, feeds = rms_norm()
    done = cli("cut", *save(tmp_path, model, feeds), "--from", "mean", "--to", "unit", "-o", tmp_path / "cut")
    assert done.code == 0
    saved = onnx.load(tmp_path / "cut/model.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert [node.name for node in saved.graph.node] == ["mean", "guarded", "root", "unit"]
    inputs = np.load(tmp_path / "cut/inputs.npz")
    np.testing.assert_array_equal(inputs["square"], feeds["x"] ** 2)
    expected = inputs["x"] / np.sqrt(inputs["square"].mean(-1, "f8", keepdims=True) + float(np.float32(1e-6)))
    np.testing.assert_allclose(np.load(tmp_path / "cut/expected.npz")["unit"], expected, rtol=1e-14)


def test_cut_says_what_is_wrong_with_its_ends(cli, tmp_path):
    files = save(tmp_path, *rms_norm())
    assert "closest names are square" in cli("cut", *files, "--to", "sqare", "-o", tmp_path / "a").err
    assert "Swap them" in cli("cut", *files, "--from", "y", "--to", "mean", "-o", tmp_path / "a").err
    assert not (tmp_path / "a").exists()


def test_chosen_intermediates_are_saved_from_both_runs(cli, tmp_path):
    model, feeds = rms_norm()
    cli(*save(tmp_path, model, feeds), "--precision", "float16", "--save-tensors", tmp_path / "t.npz", "--only", "squ*")
    saved = np.load(tmp_path / "t.npz")
    assert sorted(saved) == ["reference/square", "subject/square"]
    np.testing.assert_array_equal(saved["reference/square"], feeds["x"].astype("f8") ** 2)
    assert saved["subject/square"][1, 3] == np.inf
