"""Data as people save it gives the clean file's result, or a message."""

import json
import os
import pickle
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

from bisect_prec import InputError, analyze
from tests.data.samples import MODEL, X, findings, polygraphy
from tests.faults import HALF
from tests.models import normal, parse, rms_norm, save

TWO_INPUTS = parse("g (float[N, 2] a, int64[N, 2] b) => (float[N, 2] y) { c = Cast<to = 1>(b) y = Pow(a, c) }")
A, B = np.float32([[1, 2], [300, 4]]), np.array([[1, 2], [2, 2]])


@pytest.mark.parametrize(
    ("arrays", "note"),
    [
        ({"x": X.astype(np.float64)}, None),
        ({"x": X.astype(np.float16)}, None),
        ({"x": X.astype(">f4")}, None),
        ({"x": np.asfortranarray(X)}, None),
        ({"x": X.astype(np.int16)}, "int16 data for x was read as float32"),
        ({"x": X[None]}, "was read as [4, 16]"),
        ({"arr_0": X}, "arr_0, was taken as the input x"),
        ({"x": X, "labels": np.array([{}], object)}, "no such input: labels"),
    ],
)
def test_other_forms_of_the_same_numbers(arrays, note, tmp_path):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    report = analyze(MODEL, tmp_path / "data.npz", **HALF)
    assert findings(report) == findings(analyze(MODEL, X, **HALF))
    assert note in report.notes[0] if note else not report.notes


def test_a_missing_batch_axis_is_added():
    report = analyze(MODEL, X[1], **HALF)
    assert findings(report) == findings(analyze(MODEL, X[1:2], **HALF)) and "read as [1, 16]" in report.notes[0]


def test_inputs_by_name_in_every_container(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("by_name"), os.makedirs("sets/test_data_set_0")
    for position, (name, array) in enumerate({"a": A, "b": B.astype(np.int32)}.items()):
        np.save(f"by_name/{name}.npy", array)
        onnx.save_tensor(onnx.numpy_helper.from_array(array), f"sets/test_data_set_0/input_{position}.pb")
    (tmp_path / "inputs.json").write_text(json.dumps([{"a": polygraphy(A), "b": polygraphy(B)}]), "utf-8-sig")
    clean = findings(analyze(TWO_INPUTS, {"a": A, "b": B}, **HALF))
    for data in ["b=by_name/b.npy", "a=by_name/a.npy"], "by_name", "sets", "sets/test_data_set_0", "inputs.json":
        assert findings(analyze(TWO_INPUTS, data, **HALF)) == clean


def test_a_folder_or_a_glob_of_samples_is_read_in_natural_order(tmp_path):
    rows = normal(12, 16)
    rows[10, 0] = 300
    for position, row in enumerate(rows):
        np.save(tmp_path / f"échantillon {position}.npy", row)
    for data in tmp_path, tmp_path / "*.npy":
        report = analyze(MODEL, data, **HALF)
        assert (report.rows, report.failing_rows) == (12, (10,))
        assert report.notes[-1].endswith("échantillon 10.npy.")


def test_an_initializer_listed_as_an_input_needs_no_data_and_can_be_given():
    model = parse("g (float[1] x, float[1] w) => (float[1] y) { y = Mul(x, w) }", w=[2])
    assert analyze(model, np.float32([300]), **HALF).verdict == "pass"
    assert analyze(model, {"x": np.float32([300]), "w": np.float32([300])}, **HALF).verdict == "fail"


def test_without_data_the_inputs_are_seeded_and_the_report_says_so(cli, tmp_path):
    model, _ = save(tmp_path, *rms_norm())
    flags = ["--precision", "float16", "--input-shapes", "x:[3,16]", "--val-range", "[-400,400]"]
    first = cli(model, *flags, "--seed", "5")
    assert first.code == 1 and "random (--seed 5): x [3, 16] from -400 to 400" in first.words
    assert first == cli(model, *flags, "--seed", "5")
    assert first.out.splitlines()[:3] != cli(model, *flags, "--seed", "6").out.splitlines()[:3]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (A, "one array, and the model has 2 inputs"),
        ({"a": A}, "no array for the input b"),
        ({"a": A, "b": B + 0.5}, "cannot hold the value 1.5"),
        ({"a": A.astype(complex), "b": B}, "takes float32, and the data is complex128"),
        ({"a": np.ones((2, 3)), "b": B}, r"takes the shape \[N, 2\], and the data is \[2, 3\]"),
        ({"a": np.ones((3, 2)), "b": B}, "cannot run on this data even in float64"),
        (["c=nothing.npy"], "no input c"),
    ],
)
def test_data_that_does_not_fit_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        analyze(TWO_INPUTS, data)


def test_channels_last_is_not_guessed():
    model = parse("g (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = Neg(x) }")
    with pytest.raises(
        InputError, match=r"\[1, 3, 8, 8\], and the data is \[1, 8, 8, 3\].*NHWC.*moveaxis\(data, -1, 1\)"
    ):
        analyze(model, normal(1, 8, 8, 3))


@pytest.mark.parametrize("name", ["it's data.txt", "data.pkl"])
def test_bare_numbers_or_a_pickle_gets_a_line_that_converts_it(name, cli, tmp_path):
    model, _ = save(tmp_path, *rms_norm())
    if name.endswith("txt"):
        np.savetxt(tmp_path / name, X, encoding="utf-8-sig", newline="\r\n")
    else:
        (tmp_path / name).write_bytes(pickle.dumps(X))
    done = cli(model, tmp_path / name)
    assert done.code == 2
    subprocess.run([sys.executable, *shlex.split(done.err.splitlines()[1])[1:]], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "data.npy"), X)


def test_a_sequence_of_tensors_of_different_lengths_is_an_input():
    model = parse("g (seq(float[N]) parts) => (float[M] y) { y = ConcatFromSequence<axis = 0>(parts) }")
    assert analyze(model, {"parts": [normal(2), normal(5)]}).outputs[0].shape == (7,)
