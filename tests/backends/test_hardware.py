"""Kernels that work in 16 bits inside, TF32, int8 pairs, and providers."""

import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest

from bisect_prec import InputError, analyze, fix, save_repro
from bisect_prec.backends.emulated.inside import Rounded
from bisect_prec.backends.provider import builds, deployed, deployment, rehearsal
from bisect_prec.backends.provider.deployment import CUDA, TENSORRT, Deployment
from bisect_prec.base.numerics.formats import FLOAT64
from bisect_prec.base.phrases import quoted_for_cmd
from bisect_prec.graph.load import load_model
from bisect_prec.reference import run_reference
from bisect_prec.reference.formulas import _FORMULAS
from bisect_prec.session import Session
from bisect_prec.settings import Settings
from tests.models import normal, parse, rms_norm

INSIDE = {"precision": "float16", "accumulate": "float16"}
DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def single(step, x, opset=23, **weights):
    model = parse(f"g (float[{', '.join(map(str, x.shape))}] x) => (float y) {{ y = {step} }}", opset, **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model, x


def subject(model, x, name):
    return Session(model, x, Settings(precision=name, accumulate=name)).tensors("y")[0]


def plain_sum(terms):
    total = terms[0]
    for term in terms[1:]:
        total = total + term
    return total


@pytest.mark.parametrize("name", DTYPES)
def test_sums_agree_with_a_plain_loop(name):
    x = (normal(3, 700) + 1).astype(DTYPES[name])
    got = subject(*single("ReduceSum<keepdims = 0>(x, axes)", x.astype("f4"), axes=np.array([1])), name)
    assert got.tolist() == [float(plain_sum(row)) for row in x]
    got = subject(*single("CumSum<reverse = 1>(x, axis)", x[:, :60].astype("f4"), axis=np.array(1)), name)
    assert got[0].tolist() == [float(plain_sum(x[0, k:60][::-1])) for k in range(60)]


@pytest.mark.parametrize("name", DTYPES)
def test_a_product_agrees_with_a_plain_loop_over_blocks_of_16(name):
    dtype = DTYPES[name]
    x, w = np.rint(normal(2, 200) * 8).astype(dtype), np.rint(normal(200, 3, seed=1) * 8).astype(dtype)
    blocks = [(x[:, k : k + 16].astype("f8") @ w[k : k + 16].astype("f8")).astype(dtype) for k in range(0, 200, 16)]
    got = subject(*single("MatMul(x, w)", x.astype("f4"), w=w.astype("f4")), name)
    assert got.tolist() == plain_sum(blocks).astype("f4").tolist()


def test_a_norm_agrees_with_its_steps_in_numpy_s_float16():
    x, h = normal(1, 64).astype("f2")[0], np.float16
    centred = x - plain_sum(x) * h(1 / 64)
    wanted = centred / np.sqrt(plain_sum(centred * centred) * h(1 / 64) + h(1e-5))
    got = subject(*single("LayerNormalization(x, g)", x[None].astype("f4"), g=np.ones(64, "f4")), "float16")
    assert got[0].tolist() == wanted.tolist()


X, AXES = normal(2, 4, 6, 20), {"axes": np.array([1, -1])}
CHANNELS, LAST = ({"g": normal(n, seed=1), "b": normal(n, seed=2)} for n in (4, 20))
STEPS = {
    **{f"Reduce{op}(x, axes)": AXES for op in ("Sum", "Mean", "L1", "L2", "SumSquare", "LogSumExp")},
    "ReduceLogSum<keepdims = 0>(x)": {},
    "CumSum<exclusive = 1, reverse = 1>(x, axis)": {"axis": np.array(-2)},
    "Sum(x, g, b)": LAST,
    "Mean(x, g, b)": LAST,
    "GlobalAveragePool(x)": {},
    "AveragePool<kernel_shape = [2, 3], pads = [1, 1, 1, 1]>(x)": {},
    "MatMul(x, w)": {"w": normal(20, 3)},
    "Gemm<transB = 1, alpha = 2.0, beta = 0.5>(a, a, c)": {"a": normal(3, 40), "c": normal(3)},
    "Conv<strides = [1, 2]>(image, w, b)": {"image": normal(1, 20, 5, 5), "w": normal(4, 20, 2, 2), "b": normal(4)},
    "LayerNormalization(x, g, b)": LAST,
    "RMSNormalization(x, g)": LAST,
    "SimplifiedLayerNormalization(x, g)": LAST,
    "com.microsoft.SkipLayerNormalization(a, a, g, b, b)": LAST | {"a": X[0]},
    "com.microsoft.SkipSimplifiedLayerNormalization(a, a, g, b)": LAST | {"a": X[0]},
    "InstanceNormalization(x, g, b)": CHANNELS,
    "GroupNormalization<num_groups = 2>(x, g, b)": CHANNELS,
    "LpNormalization<axis = 1>(x)": {},
    "Softplus(x)": {},
    "Softmax<axis = 2>(x)": {},
    "LogSoftmax(x)": {},
    "Attention<is_causal = 1>(x, k, k, mask)": {"k": normal(2, 2, 6, 20, seed=3), "mask": normal(6, 6)},
}


class Exact(Rounded):
    def running(self, terms, means):
        return terms._replace(values=np.cumsum(terms.values, 0))


@pytest.mark.parametrize("step", STEPS)
def test_without_rounding_a_formula_is_its_operator(step):
    model, x = single(step, np.abs(X) if "LogSum<" in step else X, **STEPS[step])
    loaded = load_model(model)
    (node,) = loaded.nodes
    inputs = [
        np.float64(x if name == "x" else loaded.weights[name].read())
        if name not in ("axes", "axis")
        else loaded.weights[name].read()
        for name in node.inputs
    ]
    np.testing.assert_allclose(
        Exact(FLOAT64).run(node, inputs)[0], run_reference(model, {"x": x}).outputs["y"], atol=1e-9
    )


def test_every_formula_is_compared_with_its_operator():
    assert {op for _, op in _FORMULAS} == {step.split("(")[0].split("<")[0].split(".")[-1] for step in STEPS}


def counting():
    return single("CumSum(x, axis)", np.ones((1, 4096), "f4"), 17, axis=np.array(1))


def large_variance():
    return single("InstanceNormalization(x, g, b)", normal(2, 4, 16) * 300, 17, **CHANNELS)


@pytest.mark.parametrize(("make", "cause"), [(counting, "absorption"), (large_variance, "overflow")])
def test_a_fault_inside_a_kernel_is_warned_of_found_reproduced_and_fixed(make, cause, tmp_path):
    plain = analyze(*make(), precision="float16")
    assert plain.verdict == "pass" and "would ruin y" in plain.notes[0] and "how CUDA runs it" in plain.notes[0]
    assert [(fault.node, fault.cause) for fault in analyze(*make(), **INSIDE).faults] == [("y", cause)]
    saved = save_repro(*make(), tmp_path / "repro", **INSIDE)
    assert subprocess.run([sys.executable, saved.folder / "repro.py"], capture_output=True).returncode == 1
    assert fix(*make(), tmp_path / "a.onnx", **INSIDE).keep == ("y",)
    unasked = fix(*make(), tmp_path / "b.onnx", precision="float16")
    assert unasked.keep == ("y",) and "CUDA" in " ".join(unasked.notes)


def test_a_sound_norm_is_quiet_and_an_operator_without_a_formula_is_named():
    assert not analyze(*single("LayerNormalization(x, g)", X, **LAST), precision="float16").notes
    report = analyze(*single('Einsum<equation = "abcd,d->abc">(x, g)', X, **LAST), **INSIDE)
    assert "no formula for Einsum" in report.notes[0]
    with pytest.raises(InputError, match="--precision float16 --accumulate float16"):
        analyze(*rms_norm(), accumulate="float16")


def compared(folder, model, x, y, **options):
    np.savez(folder / "engine.npz", y=y)
    return analyze(model, x, against=str(folder / "engine.npz"), **options).comparison


def test_another_engine_s_float16_total_is_not_called_logic(tmp_path):
    found = compared(tmp_path, *counting(), np.cumsum(np.ones((1, 4096), "f2"), 1), precision="float16")
    assert found.explanation == "rounding" and "--accumulate float16" in found.detail


@pytest.mark.parametrize("saturates", [True, False])
def test_saturated_int8_pairs_are_told_from_a_wrong_factor(saturates, tmp_path):
    body = "q = QuantizeLinear(x, step) p = MatMulInteger(q, w) y = Cast<to = 1>(p)"
    w = np.int8(np.random.default_rng(0).integers(90, 127, (8, 3)))
    model = parse(f"g (float[4, 8] x) => (float[4, 3] y) {{ {body} }}", step=1, w=w)
    x = np.float32(np.random.default_rng(1).integers(200, 255, (4, 8)))
    pairs = (x[:, :, None] * w).reshape(4, 4, 2, 3).sum(2)
    found = compared(tmp_path, model, x, np.minimum(pairs, 32767).sum(1) if saturates else pairs.sum(1) * 1.5)
    if found.onnxruntime_vs_float64 > 0.1 and not saturates:
        pytest.skip("this processor saturates too")
    assert (found.explanation == "logic") != saturates and ("reduce_range" in found.detail) == saturates


def test_tf32_covers_attention_and_its_remedy_names_the_switch():
    assert 1e-5 < analyze(*single("Attention(x, x, x)", X), precision="tf32").outputs[0].l2 < 1e-2
    model, x = single("Gemm(x, w, b)", normal(8, 2) + 4000, w=np.eye(2, dtype="f4"), b=[-4000, -4000])
    assert "use_tf32=0" in analyze(model, x, precision="tf32").culprit.remedy


def test_two_builds_of_onnxruntime_are_named_with_their_repair(monkeypatch):
    assert builds.clash() is None
    monkeypatch.setattr(builds, "_is_installed", lambda name: name in ("onnxruntime", "onnxruntime-gpu"))
    repair = "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
    assert repair in analyze(*rms_norm()).notes[0]
    with pytest.raises(InputError, match=repair):
        analyze(*rms_norm(), provider="Nonesuch")


def test_tensorrt_falls_back_to_cuda_and_cuda_has_tf32_unless_it_is_turned_off(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [TENSORRT, CUDA])
    asked = []
    session = SimpleNamespace(get_providers=lambda: [TENSORRT])
    monkeypatch.setattr(deployment, "create_session", lambda *given, **_: asked.extend(given[3]) or session)
    Deployment(TENSORRT).open(deployment.Path("model.onnx"))
    assert [name for name, _ in asked] == [TENSORRT, CUDA]
    assert Deployment(CUDA).uses_tf32 and not Deployment(CUDA, {"use_tf32": "0"}).uses_tf32


def test_an_ignored_option_is_reported_and_the_optimisers_come_from_onnxruntime():
    session = Session(*rms_norm(), Settings(provider_options={"nonesuch": "1"}))
    assert "nonesuch" in session.report.notes[0]
    assert set(session.study.backend.optimizers) > set(deployment.OPTIMIZERS)


def test_a_native_crash_is_reported_with_the_optimiser_at_fault(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os\nos.abort()\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert rehearsal.rehearse(Deployment(), tmp_path / "model.onnx", {}).crash

    def crashes_in_one(chosen, *_):
        return rehearsal.Rehearsal(None if "GemmSumFusion" in chosen.disabled else -11, ())

    monkeypatch.setattr(deployed, "rehearse", crashes_in_one)
    with pytest.raises(InputError, match=r"crashes .* disabled_optimizers=\['GemmSumFusion'\]"):
        analyze(*rms_norm(), deployed=True)


def test_the_recipe_beside_another_build_installs_all_but_onnxruntime():
    root = Path(__file__).parents[2]
    wanted = tomllib.loads((root / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = (root / "requirements-beside-onnxruntime.txt").read_text().splitlines()[1:]
    assert listed == [line for line in wanted if not line.startswith("onnxruntime")]


@pytest.mark.parametrize(
    ("word", "typed"),
    [
        (r"C:\models\a.onnx", r"C:\models\a.onnx"),
        ("my model.onnx", '"my model.onnx"'),
        ("x:[1,3]&calc", '"x:[1,3]&calc"'),
        ('say "hi"', '"say ""hi"""'),
        ("my folder\\", '"my folder\\\\"'),
        ("%PATH%", '""^%"PATH"^%""'),
        ("", '""'),
    ],
)
def test_words_are_quoted_for_cmd_exe(word, typed):
    assert quoted_for_cmd(word) == typed
