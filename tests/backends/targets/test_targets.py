"""Finding, reproducing and fixing faults inside kernels without a device, and the files that describe those."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

from bisect_prec import InputError, analyze, fix, save_repro
from bisect_prec.backends.targets.target import load_target, path_of, shipped
from tests.models import normal, parse, rms_norm, save

from .nodes import (
    CHANNELS,
    LAST,
    X,
    counting,
    cubic_resize,
    large_boxes,
    large_variance,
    long_product,
    pooled_sum,
    single,
)

HALF = {"precision": "float16"}
INSIDE = HALF | {"accumulate": "float16"}


def faults(made, **options):
    return [(fault.node, fault.cause) for fault in analyze(*made, **HALF | options).faults]


@pytest.mark.parametrize(
    ("make", "cause", "targets"),
    [
        (counting, "absorption", ["webgpu", "cuda"]),
        (large_variance, "overflow", ["cuda"]),
        (pooled_sum, "overflow", ["webgpu"]),
        (long_product, "absorption", ["webgpu"]),
        (cubic_resize, "kernel", ["webgpu"]),
    ],
)
def test_a_fault_inside_a_kernel_is_warned_of_and_found_on_just_its_targets(make, cause, targets):
    plain = analyze(*make(), **HALF)
    (warning,) = (note for note in plain.notes if "would break" in note)
    assert plain.verdict == "pass" and f"kernels of {targets[0]} would break y" in warning
    assert ("Those of cuda would break the same" in warning) == (len(targets) == 2)
    for target in "webgpu", "cuda":
        assert faults(make(), target=target) == ([("y", cause)] if target in targets else [])


def test_with_no_target_fix_keeps_wide_what_any_shipped_one_breaks(tmp_path):
    body = """norm = InstanceNormalization(x, g, b) resized = Resize<mode = "cubic">(norm, , scales)
              y = Relu(resized)"""
    model = parse(f"g (float[2, 4, 4, 4] x) => (float[2, 4, 8, 8] y) {{ {body} }}", scales=[1, 1, 2, 2], **CHANNELS)
    result = fix(model, normal(2, 4, 4, 4) * 300, tmp_path / "a.onnx", **HALF)
    assert result.keep == ("norm", "resized")
    assert [note.split()[6] for note in result.notes] == ["webgpu", "cuda"]


@pytest.mark.parametrize(("make", "options"), [(large_variance, INSIDE), (long_product, HALF | {"target": "webgpu"})])
def test_a_repro_spells_the_kernel_out_and_fix_meets_the_tolerance_there(make, options, tmp_path):
    saved = save_repro(*make(), tmp_path / "repro", **options)
    assert subprocess.run([sys.executable, saved.folder / "repro.py"], capture_output=True).returncode == 1
    result = fix(*make(), tmp_path / "a.onnx", **options)
    assert result.keep == ("y",) and result.ratio_after < 1 < result.ratio_before


def test_fix_sees_a_kernel_s_overflow_behind_an_ordinary_one(tmp_path):
    body = "square = Mul(x, x) root = Sqrt(square) y = GlobalAveragePool(root)"
    model = parse(f"g (float[1, 2, 16, 16] x) => (float[1, 2, 1, 1] y) {{ {body} }}")
    assert fix(model, normal(1, 2, 16, 16) + 300, tmp_path / "a.onnx", **HALF).keep == ("square", "root", "y")


def test_beside_a_sum_that_overflows_one_that_comes_near_is_kept_too(tmp_path):
    body = """over = GlobalAveragePool(x) half = Div(x, two) near = GlobalAveragePool(half)
              small = Div(x, many) far = GlobalAveragePool(small) y = Concat<axis = 1>(over, near, far)"""
    model = parse(f"g (float[1, 4, 40, 40] x) => (float[1, 12, 1, 1] y) {{ {body} }}", two=2, many=16)
    assert fix(model, pooled_sum()[1], tmp_path / "a.onnx", **HALF, target="webgpu").keep == ("over", "near")


def test_fix_looks_inside_the_kernels_on_every_batch(tmp_path):
    model = parse("g (float[N, 4, 40, 40] x) => (float[N, 4, 1, 1] y) { y = GlobalAveragePool(x) }")
    x = np.concatenate([normal(2, 4, 40, 40) + 1, np.full((1, 4, 40, 40), 64, "f4")])
    assert "from row 2" not in analyze(model, x, **HALF, batch_size=1).notes[0]
    assert fix(model, x, tmp_path / "a.onnx", **HALF, batch_size=1).keep == ("y",)


def test_the_areas_of_boxes_are_warned_of_and_overflow_under_accumulate():
    assert "would ruin y: its area of a box reaches 160,000" in analyze(*large_boxes(), **HALF).notes[-1]
    assert faults(large_boxes(), **INSIDE) == [("y", "overflow")]


def test_a_sound_norm_is_quiet_and_an_unknown_inside_is_named():
    assert not analyze(*single("LayerNormalization(x, g)", X, **LAST), **HALF).notes
    local = single("LRN<size = 3>(x)", X)
    assert "no formula for LRN" in analyze(*local, **INSIDE).notes[0]
    assert "What cuda does inside LRN is not known" in analyze(*local, **HALF, target="cuda").notes[0]
    three = single('Einsum<equation = "abcd,d,d->abc">(x, g, b)', X, **LAST)
    assert "works in float16 inside Einsum, and there is no" in analyze(*three, **HALF, target="webgpu").notes[0]
    newer = single("MaxPool<kernel_shape = [2, 2]>(x)", X, 22)
    assert "leaves it to the CPU" in analyze(*newer, **HALF, target="cuda").notes[0]


def test_a_kernel_that_was_measured_to_be_wrong_is_named_and_not_kept(tmp_path):
    made = single("com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x)", normal(1, 64, 16), 17)
    assert "gave wrong results" in analyze(*made, **HALF, target="webgpu").notes[0]
    assert "gave wrong results" in analyze(*made, **HALF).notes[0]
    assert not fix(*made, tmp_path / "a.onnx", **HALF).keep


def test_a_target_of_one_s_own_can_flush(tmp_path):
    (tmp_path / "npu.json").write_text('{"name": "npu", "precision": "float16", "flushes": true}')
    model = parse("g (float[8] x) => (float[8] y) { small = Div(x, big) y = Mul(small, big) }", big=2.0**15)
    x = np.linspace(1, 1.9, 8, dtype="f4")
    assert analyze(model, x, **HALF).verdict == "pass"
    culprit = analyze(model, x, **HALF, target=tmp_path / "npu.json").culprit
    assert culprit.cause == "underflow" and "for zero" in culprit.evidence


def test_the_shipped_files_say_where_each_entry_comes_from():
    webgpu, cuda = shipped()
    assert {entry.basis for entry in (*webgpu.kernels, *webgpu.gaps)} == {"measured"}
    assert {entry.basis for entry in (*cuda.kernels, *cuda.gaps)} == {"source"}
    assert webgpu.to_json() == path_of("WebGPU").read_text()


KERNEL = {"operators": ["MatMul"], "works_in": "float16", "basis": "assumed"}


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"\xff\xfe{", "is not a target"),
        (b"[" * 100_000, "is not a target"),
        (b" " * 2_000_000, "over 1 MB"),
        (b"[]", "no JSON object"),
        (b"{}", "'name'"),
        ({"name": "a\x1b[2J"}, "one short word"),
        ({"precision": "int8"}, "int8"),
        ({"kernel": []}, "unknown key 'kernel'"),
        ({"kernels": [KERNEL | {"lane": 4}]}, "unknown key 'lane'"),
        ({"kernels": [KERNEL | {"lanes": 10**12}]}, "lanes between"),
        ({"kernels": [KERNEL | {"block": 0}]}, "at least 1"),
        ({"kernels": [KERNEL | {"block": "all"}]}, "all"),
        ({"kernels": [KERNEL | {"when": "never"}]}, "never"),
        ({"kernels": [KERNEL | {"works_in": "bfloat16"}]}, "float16 or float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_fault(content, why, tmp_path):
    if isinstance(content, dict):
        content = json.dumps({"name": "mine", "precision": "float16"} | content).encode()
    (tmp_path / "t.json").write_bytes(content)
    with pytest.raises(InputError, match=why):
        load_target(tmp_path / "t.json")


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"accumulate": "float16"}, "--precision float16 --accumulate float16"),
        ({"target": "webgpu"}, "Use --precision float16"),
        (HALF | {"target": "metal"}, "Choose from webgpu, cuda"),
        (INSIDE | {"target": "cuda"}, "Leave one out"),
    ],
)
def test_a_target_that_does_not_fit_is_refused(options, why):
    with pytest.raises(InputError, match=why):
        analyze(*rms_norm(), **options)


def test_the_flag_works_on_a_stored_float16_model_and_its_file_is_protected(cli, tmp_path):
    model, x = pooled_sum()
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    files, own = save(tmp_path, model, {"x": x.astype("f2")}), tmp_path / "own.json"
    own.write_text(path_of("webgpu").read_text())
    done = cli(*files, "--target", own)
    assert done.code == 1 and "its largest sum of" in done.words
    assert cli(*files, "--target", own, "--json", own).code == 2 and load_target(own).name == "webgpu"


def compared(folder, model, x, y):
    np.savez(folder / "engine.npz", y=y)
    return analyze(model, x, against=str(folder / "engine.npz"), **HALF).comparison


def test_another_engine_s_float16_total_is_not_called_logic(tmp_path):
    found = compared(tmp_path, *counting(), np.cumsum(np.ones((1, 4096), "f2"), 1))
    assert found.explanation == "rounding" and "--target webgpu" in found.detail


@pytest.mark.parametrize(("factor", "is_logic"), [(1, False), (2, True)])
def test_a_conv_that_sums_in_float16_in_its_own_order_is_told_from_a_wrong_one(factor, is_logic, tmp_path):
    x, w = np.abs(normal(1, 256, 3, 3)).astype("f2"), np.abs(normal(8, 256, 3, 3, seed=1)).astype("f2")
    y = np.cumsum((x * w).reshape(8, -1), 1, "f2")[:, -1].reshape(1, 8, 1, 1) * np.float16(factor)
    found = compared(tmp_path, *single("Conv(x, w)", x.astype("f4"), 17, w=w.astype("f4")), y)
    assert (found.explanation == "logic") == is_logic
