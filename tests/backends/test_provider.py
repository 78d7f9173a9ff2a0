"""Real kernels, and sessions that crash."""

import os

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from bisect_prec import InputError, analyze, fix
from bisect_prec.backends.provider import plugins
from tests.models import loop, normal, parse, save
from tests.quantized import quantized


def long_product():
    """4,096 ones add up to 2,048 in float16, which has no odd numbers above that."""
    model = parse("g (float[N, 4096] x) => (float[N, 8] y) { y = MatMul(x, w) }", w=np.ones((4096, 8), "f4"))
    return model, np.ones((16, 4096), "f4")


def test_a_float16_accumulator_is_found_with_an_option_that_cures_it_and_fixed(webgpu, tmp_path):
    report = analyze(*long_product(), precision="float16", **webgpu)
    culprit = report.culprit
    assert (culprit.node, culprit.cause, report.by_name["y"].provider) == ("y", "absorption", "WebGPU")
    assert report.outputs[0].worst.got == 2048
    key, value = culprit.provider_option.split("=")
    assert analyze(*long_product(), precision="float16", provider_options={key: value}, **webgpu).verdict == "pass"
    fixed = fix(*long_product(), tmp_path / "out.onnx", precision="float16", **webgpu)
    assert (fixed.keep, fixed.provider) == (("y",), "WebGPU")


def test_the_nodes_that_the_provider_leaves_are_named(webgpu, tmp_path):
    model = parse("g (float[2, 3, 3] x) => (float[2] y) { e = Exp(x) y = Det(e) }")
    report = analyze(model, normal(2, 3, 3), **webgpu)
    assert [node.provider for node in report.nodes] == ["WebGPU", "CPU"]
    assert "WebGPU left 1 of 2 nodes to the CPU: 1 Det." in report.notes
    for node in model.graph.node:
        node.name = ""
    onnx.save(model, tmp_path / "unnamed.onnx")
    assert analyze(tmp_path / "unnamed.onnx", normal(2, 3, 3), **webgpu).notes == report.notes


def test_a_copy_from_the_device_is_no_fusion(webgpu):
    model = parse("g (double[4] x) => (float[4] y) { a = Mul(x, x) c = Cast<to = 1>(a) y = Sqrt(c) }")
    culprit = analyze(model, np.full(4, 300.0), precision="float16", **webgpu).culprit
    assert (culprit.node, culprit.fused_into) == ("a", None)


def test_a_missing_provider_gets_its_package(monkeypatch):
    monkeypatch.setattr(plugins, "installed", dict)
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(InputError, match="pip install onnxruntime-ep-webgpu"):
        analyze(*long_product(), provider="WebGPU")


def test_a_crash_is_a_finding_with_its_node_and_the_optimiser_at_fault(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("""
import os, onnxruntime
class Crashing(onnxruntime.InferenceSession):
    def __init__(self, model, *arguments, disabled_optimizers, **more):
        if b"Sinh" in model and "GemmSumFusion" not in disabled_optimizers:
            os._exit(139)
        super().__init__(model, *arguments, **more)
onnxruntime.InferenceSession = Crashing
""")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    model = parse("g (float[8] x) => (float[8] y) { a = Exp(x) b = Sinh(a) y = Neg(b) }")
    report = analyze(model, normal(8), deployed=True)
    assert (report.verdict, report.culprit.node, report.culprit.cured_by_disabling) == ("fail", "b", "GemmSumFusion")
    assert "crashes (exit status 139)" in report.raised


def test_a_repro_of_a_session_can_start_at_an_inner_tensor(cli, tmp_path):
    model = parse("g (float[8] x) => (float[8] y) { n = RandomUniformLike(x) h = Add(x, n) e = Exp(h) y = Log(e) }")
    files = save(tmp_path, model, {"x": np.full(8, 100, "f4")})
    assert "1 node (e)" in cli(*files, "--deployed", "--repro", tmp_path / "repro").words


def test_a_segment_is_not_said_to_become_its_last_node(tmp_path):
    model, x = parse("g (float[N, 8] x) => (float[N, 8] y) { y = MatMul(x, w) }", w=normal(8, 8)), normal(16, 8)
    file, _, original = quantized(tmp_path, model, {"x": x / 10})
    report = analyze(file, x, reference=original, deployed=True)
    assert (report.culprit.cause, report.culprit.fused_into) == ("quantization", None)


def test_a_kernel_that_is_wrong_in_float32_too_is_not_sent_to_fix(webgpu, cli, tmp_path):
    model = parse(
        "g (float[1, 64, 32] x) => (float[1, 64, 32] y) { y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x) }"
    )
    files = save(tmp_path, model, {"x": normal(1, 64, 32)})
    flags = "--precision", "float16", "--provider", "WebGPU", "--metric", "l2:0.005"
    if (found := cli(*files, *flags)).code == 0:
        pytest.skip("This onnxruntime has mended the kernel.")
    assert "--repro repro" in found.words
    advice = cli("fix", *files, *flags, "-o", tmp_path / "out.onnx").words
    assert "forceCpuNodeNames=y cures it" in advice and "--precision float32" not in advice


def test_a_random_node_in_a_loop_shares_the_draw_of_the_reference():
    assert analyze(loop("r = RandomNormalLike(h) next = Add(h, r)"), normal(4), deployed=True).verdict == "pass"


def test_a_repro_does_not_start_at_a_sequence(cli, tmp_path):
    model = parse("""g (float[4] x) => (float[4] y) {
        parts = SplitToSequence(x)
        all = SequenceMap<body = b (float[1] a) => (float[1] e) { e = Exp(a) }>(parts)
        joined = ConcatFromSequence<axis = 0>(all)
        y = Log(joined)
    }""")
    files = save(tmp_path, model, {"x": np.full(4, 100, "f4")})
    assert "repro.py shows the fault" in cli(*files, "--repro", tmp_path / "repro").words


def test_quantising_does_not_take_random_draws_for_a_fault(tmp_path):
    body = "a = MatMul(x, w) n = RandomNormalLike(a) y = Add(a, n)"
    model = parse(f"g (float[N, 16] x) => (float[N, 16] y) {{ {body} }}", w=normal(16, 16, scale=0.25))
    result = fix(model, normal(16, 16), tmp_path / "out.onnx", precision="int8")
    assert result.path is None and "its own random numbers in n" in result.notes[0]


def test_a_provider_without_a_driver_is_not_taken_for_a_broken_model(webgpu, monkeypatch):
    if "VK_ICD_FILENAMES" not in os.environ:
        pytest.skip("Only a Vulkan driver that is named in the environment can be taken away.")
    monkeypatch.setenv("VK_ICD_FILENAMES", os.devnull)
    with pytest.raises(InputError, match=r"is installed but did not start: [\w :]+\. Check its drivers"):
        analyze(*long_product(), **webgpu)
