"""`fix --truth`: the written pipeline gives scikit-learn's own results in a plain session."""

import shlex

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from bisect_prec import analyze, fix
from bisect_prec.views.next_command import next_command
from tests.faults import HALF
from tests.models import normal, parse, rms_norm

CLOSE = {"rtol": 0, "atol": 1e-3}


def customers(seed, rows=600):
    """float32 has steps of 16 at these customer numbers."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([rng.integers(18, 80, rows), 202_400_000 + rng.uniform(0, 900, rows), rng.normal(size=rows)])
    return x, (np.sin(x[:, 1] / 60) + x[:, 0] / 40 + rng.normal(size=rows) / 2 > 1.2).astype(int)


def exported(*steps):
    x, y = customers(0)
    pipeline = make_pipeline(*steps).fit(x, y)
    return pipeline, to_onnx(pipeline, x[:1].astype(np.float32), options={"zipmap": False})


def in_a_session(model, x):
    session = ort.InferenceSession(model)
    return session.run(None, {"X": x.astype({"tensor(double)": "f8"}.get(session.get_inputs()[0].type, "f4"))})


def wrong(pipeline, model, x):
    return int((np.abs(in_a_session(model, x)[1] - pipeline.predict_proba(x)) > 1e-3).any(1).sum())


def test_the_suggested_command_cures_a_scaler_before_trees(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trees = GradientBoostingClassifier(n_estimators=20, random_state=0)
    pipeline, model = exported(SimpleImputer(), StandardScaler(), trees)
    x, fresh = customers(1)[0], customers(2)[0]
    x[::50, 2] = np.nan
    onnx.save(model, "model.onnx")
    np.save("x.npy", x)
    np.save("truth.npy", pipeline.predict_proba(x))
    done = cli(*shlex.split(next_command(analyze("model.onnx", "x.npy", truth="truth.npy", **CLOSE)))[1:])
    before = wrong(pipeline, "model.onnx", x)
    labels = int((in_a_session("model.onnx", x)[0] != pipeline.predict(x)).sum())
    assert done.code == 0 and before > 10 and labels > 1
    assert f"{before} of 600 rows failed before, and none" in done.words and f"changes {labels} labels" in done.words
    assert "feed X as float64" in done.words and wrong(pipeline, "model.fixed.onnx", x) == 0
    assert wrong(pipeline, "model.fixed.onnx", fresh) < wrong(pipeline, "model.onnx", fresh) / 10
    onnx.checker.check_model("model.fixed.onnx", full_check=True)


def test_a_product_and_a_sum_before_a_linear_model(tmp_path):
    pipeline, model = exported(MinMaxScaler(), LogisticRegression())
    x, fresh = customers(1)[0], customers(2)[0]
    result = fix(model, x, tmp_path / "m.onnx", truth=pipeline.predict_proba, **CLOSE)
    assert result.doubled.wrong_before == wrong(pipeline, model.SerializeToString(), x) > 100
    assert wrong(pipeline, result.path, x) == wrong(pipeline, result.path, fresh) == 0
    nodes = onnx.load(result.path).graph.node
    assert [node.op_type for node in nodes if node.name in result.keep] == ["Mul", "Add"]


def test_only_the_inputs_that_need_it_become_float64(tmp_path):
    model = parse(
        "g (float[N, 1] time, float[N, 1] size) => (float[N, 1] y) { age = Sub(time, start) y = Add(age, size) }",
        start=[2**30],
    )
    data = {"time": 2**30 + 50 * normal(40, 1).astype(float), "size": normal(40, 1, seed=1).astype(float)}
    result = fix(model, data, tmp_path / "m.onnx", truth=data["time"] - 2**30 + data["size"], **CLOSE)
    assert (result.doubled.inputs, result.doubled.digits, result.doubled.labels_changed) == (("time",), 0, None)
    assert [x.type for x in ort.InferenceSession(result.path).get_inputs()] == ["tensor(double)", "tensor(float)"]


def test_another_function_is_not_fitted(tmp_path):
    model, x = parse("g (float[N, 1] x) => (float[N, 1] y) { y = Sub(x, one) }", one=[1]), normal(40, 1)
    result = fix(model, x, tmp_path / "m.onnx", truth=x - 1.01, **CLOSE)
    assert result.path is None and "on 40 at best" in result.notes[0] and not list(tmp_path.iterdir())


@pytest.mark.parametrize("shift", [0, 1])
def test_a_narrow_model_is_held_to_the_truth(shift, tmp_path):
    model, feeds = rms_norm()
    (truth,) = ort.InferenceSession(model.SerializeToString()).run(None, {"x": feeds["x"].astype("f4")})
    result = fix(model, feeds, tmp_path / "m.onnx", truth=truth + shift, **HALF)
    assert (result.path is None) == bool(shift) and ("square" in result.keep) != bool(shift)
    assert ("Even in float64" in " ".join(result.notes)) == bool(shift)
