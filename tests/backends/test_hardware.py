"""TF32, int8 pairs, and providers."""

import tomllib
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

from bisect_prec import InputError, analyze
from bisect_prec.backends.provider import builds
from bisect_prec.backends.provider.deployment import CUDA, TENSORRT, Deployment
from bisect_prec.base.phrases import quoted_for_cmd
from tests.backends.targets.nodes import X, single
from tests.models import normal, parse, rms_norm


def compared(folder, model, x, y, **options):
    np.savez(folder / "engine.npz", y=y)
    return analyze(model, x, against=str(folder / "engine.npz"), **options).comparison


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
    assert [name for name, _ in Deployment(TENSORRT).providers()] == [TENSORRT, CUDA]
    assert Deployment(CUDA).uses_tf32 and not Deployment(CUDA, {"use_tf32": "0"}).uses_tf32


def test_an_ignored_option_is_reported():
    assert "nonesuch" in analyze(*rms_norm(), provider_options={"nonesuch": "1"}).notes[0]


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
