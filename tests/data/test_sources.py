"""All that is in DATA is read, or a note says what was left."""

import json

import numpy as np
import onnx
import pytest

from bisect_prec import InputError, analyze
from tests.data.samples import MODEL, X, findings, polygraphy
from tests.faults import HALF
from tests.models import normal, parse


def test_subfolders_are_read_or_named(tmp_path):
    for name, rows in ("cats", X[:1]), ("dogs/small", X[1:]):
        (tmp_path / name).mkdir(parents=True)
        np.save(tmp_path / name / "x.npy", rows)
    (tmp_path / "cats/up").symlink_to(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "labels.csv").write_text("label\ncat\n")
    report = analyze(MODEL, tmp_path, **HALF)
    assert (report.rows, report.failing_rows) == (4, (1,)) and f"Not read: {tmp_path}/labels.csv." in report.notes[0]
    np.save(tmp_path / "own.npy", X[:1])
    report = analyze(MODEL, tmp_path, **HALF)
    assert report.rows == 1 and "cats/x.npy" in report.notes[0] and "dogs/small/x.npy" in report.notes[0]


def test_arrays_saved_one_after_another_are_samples(tmp_path):
    with open(tmp_path / "x.npy", "wb") as stream:
        for rows in X[:1], np.asfortranarray(X[1:]), np.asfortranarray(np.tile(X[[0, 2]], (600, 1))):
            np.save(stream, rows)
    report = analyze(MODEL, tmp_path / "x.npy", **HALF)
    assert (report.rows, report.failing_rows) == (1204, (1,)) and report.notes[-1].endswith("x.npy[1].")
    with pytest.raises(InputError, match="several arrays, one after another"):
        analyze(MODEL, f"x={tmp_path}/x.npy")


def test_polygraphy_s_folder_of_iterations(tmp_path):
    for position, row in enumerate(X):
        (tmp_path / f"{position:010}.json").write_text(json.dumps({"x": polygraphy(row[None])}))
    report = analyze(MODEL, tmp_path, **HALF)
    assert (report.rows, report.failing_rows) == (4, (1,))


def test_a_sequence_in_onnx_test_data(tmp_path):
    model = parse("g (seq(float[N]) parts) => (float[M] y) { y = ConcatFromSequence<axis = 0>(parts) }")
    sequence = onnx.numpy_helper.from_list([normal(2), normal(5)], "parts")
    (tmp_path / "input_0.pb").write_bytes(sequence.SerializeToString())
    for data in tmp_path, tmp_path / "input_0.pb":
        assert analyze(model, data).outputs[0].shape == (7,)
    sequence.tensor_values[0].data_location = onnx.TensorProto.EXTERNAL
    (tmp_path / "input_0.pb").write_bytes(sequence.SerializeToString())
    with pytest.raises(InputError, match="in another file"):
        analyze(model, tmp_path)


@pytest.mark.parametrize("shape", [(4, 1, 16), (4, 16, 1), (1, 4, 1, 16)])
def test_a_spare_axis_anywhere(shape):
    report = analyze(MODEL, X.reshape(shape), **HALF)
    assert findings(report) == findings(analyze(MODEL, X, **HALF)) and "read as [4, 16]" in report.notes[0]


def test_a_spare_axis_that_could_be_either_is_not_guessed():
    with pytest.raises(InputError, match=r"could be \[4, 1\] or \[1, 4\]"):
        analyze(parse("g (float[N, M] x) => (float[N, M] y) { y = Neg(x) }"), normal(1, 4, 1))
