"""Every bad input ends in a short message and exit 2, and every odd but valid one in a report."""

import os
import signal
import subprocess

import numpy as np
import onnx
import pytest

from bisect_prec import analyze
from tests.commands import command, refused
from tests.models import late_overflow, normal, parse, rms_norm, save


def with_external_data(folder, location="weights.bin"):
    model = parse("g (float[2, 200] x) => (float[2, 100] y) { y = MatMul(x, w) }", w=normal(200, 100))
    tensor = model.graph.initializer[0]
    (folder / "weights.bin").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (rms_norm()[0].SerializeToString()[:300], "cut short"),
        (b"<!DOCTYPE html><html>Not found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"\x14\0\0\0ORTM\0\0\0\0", ".ort format"),
        (b"\x80\x04\x95", "pickle"),
    ],
    ids=range(6),
)
def test_a_file_that_is_no_model(content, message, cli, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    refused(cli(tmp_path / "model.onnx"), message)


def test_missing_and_swapped_arguments(cli, tmp_path):
    model, data = save(tmp_path, *rms_norm())
    refused(cli(data, model), "The model comes first")
    refused(cli("fxi", model), "The commands are fix")
    refused(cli(model, model), "is a model, not data")
    refused(cli(tmp_path / "none.onnx"), "No such file")
    (tmp_path / "empty").mkdir()
    refused(cli(tmp_path / "empty"), "no .onnx file")
    refused(cli(model, tmp_path / "none.npy"), "no data file")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--precision float12", "Choose from float32"),
        ("--rtol tight", "takes a number"),
        ("--atol -1", "zero or a positive"),
        ("--rtol nan", "zero or a positive"),
        ("--rtol z:0.1", "which is no output"),
        ("--metric psnr", "no metric psnr"),
        ("--metric cosine:2", "no limit for cosine"),
        ("--mask nothing", "names no input"),
        ("--mask x", "no output begins with it"),
        ("--batch-size 0", "at least 1"),
        ("--deployed --target webgpu", "Leave one out"),
        ("--opt-level 9", "no optimisation level"),
        ("--precision int8 --calibration best", "no calibration best"),
        ("--calibration entropy", "Add --precision int8"),
        ("--json -", "/dev/stdout"),
        ("--only x", "--save-tensors"),
        ("--val-range [0,1]", "for generated inputs"),
        ("--plugin nothing.py", "Cannot import"),
        ("--custom-ops nothing.so", "Cannot load the operator library"),
        ("--tui", "needs a terminal"),
    ],
)
def test_bad_flags(flags, message, cli, tmp_path):
    refused(cli(*save(tmp_path, *rms_norm()), *flags.split()), message)


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("a = Neg(y) y = Add(a, x)", 17, "cycle"),
        ("y = Add(x, nowhere)", 17, "reads nowhere"),
        ("y = Neg(x) y = Abs(x)", 17, "defined 2 times"),
        ("y = Neg(x)", 999, "opset 999"),
        ("i = Cast<to = 7>(x) y = Gather(x, i)", 17, "out of bounds"),
    ],
)
def test_a_graph_that_cannot_run(body, opset, message, cli, tmp_path):
    model = parse(f"g (float[2] x) => (float[2] y) {{ {body} }}", opset)
    refused(cli(*save(tmp_path, model, {"x": np.float32([1, 7])})), message)


def test_missing_and_short_external_data(cli, tmp_path):
    model = with_external_data(tmp_path)
    assert cli(model).code == 0
    os.truncate(tmp_path / "weights.bin", 79_999)
    refused(cli(model), "weights.bin is too short")
    os.remove(tmp_path / "weights.bin")
    refused(cli(model), "weights.bin is missing")


@pytest.mark.parametrize("location", ["../weights.bin", "absolute", "link.bin", "sub/../../weights.bin"])
def test_external_data_outside_the_model_s_folder_is_not_read(location, cli, tmp_path, monkeypatch):
    with_external_data(tmp_path)
    (tmp_path / "inner/sub").mkdir(parents=True)
    (tmp_path / "inner/link.bin").symlink_to(tmp_path / "weights.bin")
    model = with_external_data(
        tmp_path / "inner", str(tmp_path / "weights.bin") if location == "absolute" else location
    )
    monkeypatch.chdir(model.parent)
    for argument in model, "model.onnx":
        refused(cli(argument), "outside the model's folder")


@pytest.mark.parametrize("flags", [[], ["--deployed"]])
def test_a_model_in_the_hugging_face_cache_is_ordinary_input(flags, cli, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/abc/onnx"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    with_external_data(blobs)
    for name, blob in ("model.onnx", "1f"), ("weights.bin", "2e"):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert cli(snapshot / "model.onnx", *flags).code == 0


def test_outputs_that_cannot_or_must_not_be_written(cli, tmp_path):
    model, data = save(tmp_path, *rms_norm())
    (tmp_path / "alias.npz").symlink_to(data)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    refused(cli(model, data, "--json", model), "overwrite an input")
    refused(cli(model, data, "--save-reference", tmp_path / "alias.npz"), "overwrite an input")
    refused(cli(model, data, "--json", tmp_path / "no/r.json"), "Cannot write")
    refused(cli(model, data, "--json", tmp_path), "is a folder")
    refused(cli(model, data, "--json", tmp_path / "r", "--html", tmp_path / "r"), "two outputs")
    refused(cli(model, data, "--repro", tmp_path / "r", "--json", tmp_path / "r"), "must stay empty")
    refused(cli(model, data, "--repro", model / "out"), "Cannot write")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("x", [np.float32([np.nan, np.inf, -np.inf, 1]), np.zeros((0, 3), "f4"), np.array(2, "f4")])
@pytest.mark.parametrize(
    "options", [{}, {"precision": "float16", "rank": True}, {"precision": "int8"}, {"deployed": True}]
)
def test_odd_tensors_and_outputs_that_are_inputs_or_constants(x, options):
    model = parse("g (float x) => (float y, float x, float w) { e = Abs(x) y = Add(e, e) }", w=2)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    report = analyze(model, x, **options)
    loses_non_finite_values = options.get("precision") == "int8" and x.size == 4
    assert report.verdict == ("fail" if loses_non_finite_values else "pass") and len(report.outputs) == 3


def test_a_model_without_nodes(cli, tmp_path):
    assert cli(*save(tmp_path, parse("g (float[2] x) => (float[2] x) { }"), {"x": normal(2)}, "模型 é")).code == 0


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly_with_the_verdict(tmp_path):
    arguments = command(*save(tmp_path, *rms_norm()), "--json", tmp_path / "r.json")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert (tmp_path / "r.json").exists()


@pytest.mark.slow
def test_ctrl_c_ends_quietly_and_leaves_no_file(tmp_path):
    files = save(tmp_path, parse("g (float[1] x) => (float[1] y) { y = Neg(x) }"), {"x": normal(1)})
    (tmp_path / "slow.py").write_text(
        "import time, bisect_prec\n"
        "@bisect_prec.register_operator('Neg')\n"
        "def neg(x):\n    print(flush=True)\n    time.sleep(60)\n"
    )
    arguments = command(*files, "--plugin", tmp_path / "slow.py", "--json", tmp_path / "r.json")
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=restore) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.stderr.read().strip(), process.wait()) == (b"", 130)
    assert set(os.listdir(tmp_path)) - {"__pycache__"} == {"model.npz", "model.onnx", "slow.py"}


def damaged(content, rng):
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        at = rng.integers(len(content))
        kind = rng.integers(8)
        if kind < 6:
            content[at] = rng.integers(256) if kind < 2 else content[at] ^ 1 << rng.integers(8)
        else:
            del content[at + 1 : None if kind == 6 else at + rng.integers(2, 9)]
    return bytes(content)


@pytest.mark.parametrize("seed", range(int(os.environ.get("DAMAGE_SEEDS", "2"))))
@pytest.mark.slow
def test_damaged_files_give_a_report_or_a_clean_refusal(seed, cli, tmp_path):
    """The `cli` fixture raises on an internal error."""
    rng = np.random.default_rng(seed)
    model, feeds = rms_norm() if seed % 2 else (late_overflow(), {"x": normal(4)})
    paths = [*save(tmp_path, model, feeds), tmp_path / "x.npy"]
    np.save(paths[2], feeds["x"])
    originals = [path.read_bytes() for path in paths]
    codes = set()
    for _ in range(100):
        which = rng.choice(3, p=[0.7, 0.15, 0.15])
        for position, (path, content) in enumerate(zip(paths, originals, strict=True)):
            path.write_bytes(damaged(content, rng) if position == which else content)
        done = cli(paths[0], paths[max(which, 1)], "--precision", "float16", "--max-iterations", 200)
        assert done.out.startswith(("PASS", "FAIL", "INCONCLUSIVE")) or (
            done.code == 2 and done.err.startswith("bisect-prec: ")
        )
        codes.add(done.code)
    assert 2 in codes and len(codes) > 1
