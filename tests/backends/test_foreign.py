"""Recordings and Python functions as the subject. numpy is the other implementation."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from scipy.special import erf

import bisect_prec

from ..models import normal, parse, rms_norm, save

FIXTURES = Path(__file__).parents[2] / "fixtures" / "against"
W, V, X = normal(24, 32, seed=1, scale=0.3), normal(32, 6, seed=2, scale=0.3), normal(12, 24)


def network(rows="N"):
    return parse(
        f"""g (float[{rows}, 24] x) => (float[{rows}, 6] y) {{
            hidden = MatMul(x, w)  active = Gelu(hidden)  logits = MatMul(active, v)  y = Softmax(logits)
        }}""",
        opset=20,
        w=W,
        v=V,
    )


def in_numpy(x=X, **changes):
    """Every tensor of the network, with a function applied to some as they are made."""
    tensors = {}

    def made(name, value):
        tensors[name] = changes.get(name, np.asarray)(value).astype(np.float32)
        return tensors[name]

    hidden = made("hidden", x @ W)
    active = made("active", hidden * (1 + erf(hidden / 2**0.5)) / 2)
    powers = np.exp(made("logits", active @ V))
    made("y", powers / powers.sum(1, keepdims=True))
    return tensors


def bfloat16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.fixture
def against(tmp_path):
    def analyze(tensors, model=None, data=X, **options):
        np.savez(tmp_path / "recorded.npz", **tensors)
        return bisect_prec.analyze(model or network(), data, against=str(tmp_path / "recorded.npz"), **options)

    return analyze


@pytest.fixture
def calling(tmp_path):
    def analyze(source, model=None, data=X, **options):
        (tmp_path / "engine.py").write_text(f"import numpy as np\nfrom {__name__} import in_numpy\n{source}")
        return bisect_prec.analyze(model or network(), data, against=f"{tmp_path}/engine.py:run", **options)

    return analyze


def test_three_errors_are_measured(against):
    report = against(in_numpy() | {"Hidden": X})
    found = report.comparison
    assert (report.verdict, found.compared, found.node, report.failing_rows) == ("pass", 4, None, ())
    assert 0 < found.it_vs_float64 < 1e-5 and 0 < found.onnxruntime_vs_float64 < 1e-5 and found.it_vs_onnxruntime < 1e-5
    assert "4 tensors matched by name, of 5 that it shows. Left out: Hidden." in report.notes


@pytest.mark.parametrize("layer", ["hidden", "active", "logits", "y"])
def test_a_wrong_factor_is_logic_at_its_layer(against, layer):
    report = against(in_numpy(**{layer: lambda x: x * 1.005}))
    found = report.comparison
    assert (report.verdict, found.node, found.explanation) == ("fail", layer, "logic")
    assert [(fault.node, fault.cause) for fault in report.faults] == [(layer, "kernel")]
    assert report.culprit.evidence.startswith("The logic differs") and "onnxruntime" not in report.culprit.remedy
    assert report.first_crossing.node == layer
    assert [node.name for node in report.nodes if node.local > 1e-5] == [layer]


def test_a_fault_within_tolerance_is_named_although_a_later_node_crosses(against):
    model = parse("g (float[N, 24] x) => (float[N, 24] y) { near = Add(x, c)  y = Sub(near, c) }", c=100)
    near = (X + 100) * np.float32(1.0002)
    report = against({"near": near, "y": near - 100}, model, precision="float32")
    assert (report.first_crossing.node, report.comparison.node, report.comparison.explanation) == ("y", "near", "logic")


def test_a_fault_after_a_failure_from_rounding_is_not_called_rounding(against):
    report = against(in_numpy(logits=lambda x: x + np.arange(6)), rtol=1e-9, atol=1e-9)
    assert (report.first_crossing.node, report.comparison.node) == ("hidden", "logits")
    assert report.comparison.explanation == "logic"
    assert against(in_numpy(), rtol=1e-9, atol=1e-9).comparison.explanation == "rounding"


def test_a_milder_fault_in_another_batch_is_not_called_rounding(against):
    model = parse("g (float[N, 1] x) => (float[N, 1] y) { near = Add(x, c)  y = Sub(near, c) }", c=1)
    x = np.array([[1e-7], [1e-7], [2], [2]], np.float32)
    y = (x + 1 - 1) * np.float32([[1], [1], [1], [1.02]])
    report = against({"y": y}, model, x, batch_size=2, rtol=1e-3, atol=0)
    assert (report.outputs[0].worst.index, report.comparison.explanation) == ((0, 0), "logic")
    assert any("another that fails (from row 2" in note for note in report.notes)


def test_a_long_sum_in_another_order_is_rounding(against):
    x = np.abs(normal(2, 200_000))
    model = parse("g (float[N, K] x) => (float[N, 1] y) { y = ReduceSum(x, axis) }", axis=np.array([1]))
    report = against({"y": np.cumsum(x, 1)[:, -1:]}, model, x, rtol=1e-7, atol=0)
    assert (report.verdict, report.comparison.explanation) == ("fail", "rounding")


def test_values_in_a_narrower_format_are_rounding(against):
    tensors = in_numpy(**dict.fromkeys(("hidden", "active", "logits", "y"), bfloat16))
    report = against(tensors)
    assert (report.verdict, report.comparison.explanation) == ("fail", "rounding")
    assert "--precision bfloat16" in report.comparison.detail
    assert against(tensors, precision="bfloat16").verdict == "pass"


def test_a_narrower_format_that_does_not_show_is_unknown(against):
    report = against(in_numpy(hidden=lambda _: bfloat16(X) @ bfloat16(W)))
    assert (report.comparison.node, report.comparison.explanation) == ("hidden", "unknown")


def test_a_narrower_format_is_considered_although_a_mask_constant_would_overflow_it(against):
    model = parse(
        "g (float[N, 24] x) => (float[N, 32] y) { h = MatMul(x, w)  mask = Mul(zero, least)  y = Add(h, mask) }",
        w=W,
        zero=0,
        least=np.finfo(np.float32).min,
    )
    assert against({"y": X @ bfloat16(W)}, model).comparison.explanation == "unknown"


def test_a_softmax_that_overflows_inside_is_unknown(against):
    with np.errstate(all="ignore"):
        report = against(in_numpy(X * 100), data=X * 100)
    assert (report.comparison.node, report.comparison.explanation) == ("y", "unknown")


def test_another_order_and_another_shape_are_logic(against):
    reordered = against(in_numpy(active=lambda x: x.T.reshape(x.shape))).comparison
    assert (reordered.node, reordered.explanation) == ("active", "logic") and "another order" in reordered.detail
    shorter = against(in_numpy(y=lambda x: x[:, :5])).comparison
    assert (shorter.node, shorter.explanation) == ("y", "logic") and "[12, 5]" in shorter.detail


def test_local_errors_need_the_nodes_own_inputs(against):
    tensors = in_numpy(active=np.abs)
    report = against({name: tensors[name] for name in ("hidden", "logits", "y")})
    assert [node.local is not None for node in report.nodes] == [True, False, False, True]
    assert report.comparison.node == "logits" and "active, logits" in report.comparison.detail


def test_a_recording_without_the_outputs_is_judged_on_its_last_tensor(against):
    tensors = in_numpy(active=np.abs)
    report = against({name: tensors[name] for name in ("hidden", "active")})
    assert (report.verdict, [output.name for output in report.outputs]) == ("fail", ["active"])
    assert any("does not show the output y" in note for note in report.notes)


def test_the_usual_criterion_judges(against):
    tensors = in_numpy(y=lambda x: x * 1.01)
    assert against(tensors).verdict == "fail"
    assert against(tensors, rtol=0.02).verdict == against(tensors, metric=["top1"]).verdict == "pass"
    healed = in_numpy(logits=lambda x: x + 1)
    assert (against(healed).verdict, against(healed, strict=True).verdict) == ("pass", "fail")


def test_masked_positions_do_not_count(against):
    model = parse("g (float[N, 24] x, int64[N] keep) => (float[N, 24] y) { t = Tanh(x)  y = Neg(t) }")
    data = {"x": X, "keep": np.arange(12) % 2}
    t = np.tanh(X) * data["keep"][:, None]
    assert against({"t": t, "y": -t}, model, data).verdict == "fail"
    report = against({"t": t, "y": -t}, model, data, mask="keep")
    assert (report.verdict, report.first_crossing) == ("pass", None)


@pytest.mark.parametrize(("rows", "batch_size"), [("N", None), ("N", 5), (1, None), (5, None)])
def test_one_recording_serves_any_batching(against, rows, batch_size):
    wrong = np.isin(np.arange(12), [3, 11])[:, None]
    report = against(in_numpy(active=lambda x: x + wrong), network(rows), batch_size=batch_size)
    assert (report.rows, report.failing_rows, report.comparison.node) == (12, (3, 11), "active")


def test_outputs_alone_are_bisected_if_onnxruntime_fails_on_the_same_rows(against):
    model, feeds = rms_norm()
    x, w = feeds["x"].astype(np.float16), onnx.numpy_helper.to_array(model.graph.initializer[-1])
    with np.errstate(over="ignore"):
        y = x / np.sqrt((x * x).mean(1, keepdims=True)) @ w.astype(np.float16)
    report = against({"y": y}, model, feeds, precision="float16")
    assert (report.failing_rows, report.comparison.explanation) == ((1,), "rounding")
    assert (report.culprit.node, report.culprit.cause) == ("square", "overflow")
    assert report.first_crossing is None and all(node.total is None for node in report.nodes)

    y[[0, 2, 3]] *= -1
    other_rows = against({"y": y}, model, feeds, precision="float16")
    assert (other_rows.failing_rows, other_rows.culprit) == ((0, 1, 2, 3), None)


def test_a_flipped_label_is_rounding_only_at_a_tie(against):
    model = parse("g (float[N, 2] x) => (int64[N] y) { s = Mul(x, c)  y = ArgMax<axis = 1, keepdims = 0>(s) }", c=0.3)
    x = np.array([[1.7, 1.7 + 1e-9], [0.1, 0.9]])
    assert against({"y": np.array([0, 1], np.int32)}, model, x).comparison.explanation == "rounding"
    assert against({"y": np.array([1, 0], np.int32)}, model, x).comparison.explanation == "logic"


def test_channels_last_tensors_are_read_by_their_shape(against):
    x = normal(1, 3, 4, 5)
    model = parse("g (float[1, 3, 4, 5] x) => (float[1, 3, 4, 5] y) { y = Tanh(x) }")
    assert against({"y": np.tanh(x).transpose(0, 2, 3, 1)}, model, x).verdict == "pass"


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"Y": X, "y:0": X}, "None of the 2 tensors"),
        ({"y": in_numpy()["y"][:5]}, "the data has at least 12 rows"),
        ({"y": np.tile(in_numpy()["y"], (2, 1))}, "has 24 rows, and the data has 12"),
        ({"x": X + 1, "y": in_numpy()["y"]}, "another x than the data has"),
        ({"y": in_numpy()["y"].astype(str)}, "the model has numbers there"),
        ({"y": in_numpy()["y"].astype(object)}, "never loaded"),
    ],
)
def test_a_recording_that_does_not_fit_is_refused(against, tensors, message):
    with pytest.raises(bisect_prec.InputError, match=message):
        against(tensors)


def test_a_recording_is_not_compared_with_random_inputs(against):
    with pytest.raises(bisect_prec.InputError, match="the inputs that it was recorded on"):
        against(in_numpy(), network(12), data=None)


def test_rows_that_mix_must_be_batched_alike(against):
    model = parse("g (float[N, 24] x) => (float[N, 24] y) { y = Softmax<axis = 0>(x) }")
    with pytest.raises(bisect_prec.InputError, match="mixes its rows"):
        against({"y": np.exp(X) / np.exp(X).sum(0)}, model, batch_size=4)


def test_onnx_test_data_is_both_data_and_recording(tmp_path):
    for number, x in enumerate((X[:4], X[4:])):
        folder = tmp_path / f"test_data_set_{number}"
        folder.mkdir()
        onnx.save_tensor(onnx.numpy_helper.from_array(x), folder / "input_0.pb")
        onnx.save_tensor(onnx.numpy_helper.from_array(in_numpy(x)["y"] + number), folder / "output_0.pb")
    assert bisect_prec.analyze(network(), tmp_path, against=str(tmp_path)).failing_rows == tuple(range(4, 12))
    first = tmp_path / "test_data_set_0"
    assert bisect_prec.analyze(network(), first, against=str(first / "output_0.pb")).verdict == "pass"


def test_polygraphys_own_files(tmp_path):
    """From `polygraphy run gemm.onnx --onnxrt --onnx-outputs mark all --iterations 2`, saving inputs and outputs."""
    model, inputs = FIXTURES / "gemm.onnx", FIXTURES / "polygraphy_inputs.json"
    outputs = shutil.copy(FIXTURES / "polygraphy_outputs.json", tmp_path)
    report = bisect_prec.analyze(model, inputs, against=outputs)
    assert (report.verdict, report.rows, report.comparison.compared) == ("pass", 2, 3)

    content = json.loads(Path(outputs).read_text())
    content["lst"].append(["trt-runner", content["lst"][0][1][::-1]])
    Path(outputs).write_text(json.dumps(content))
    with pytest.raises(bisect_prec.InputError, match="Choose one"):
        bisect_prec.analyze(model, inputs, against=outputs)
    assert bisect_prec.analyze(model, inputs, against=f"{outputs}:trt").comparison.node == "hidden"


@pytest.mark.parametrize(
    "source",
    [
        "def run(x): return in_numpy(x)",
        "def run(rows): return in_numpy(rows)['y']",
        "def run(feeds): return [in_numpy(feeds['x'])['y']]",
        "def run(x):\n y = in_numpy(x)['y']; x[:] = 0; return y",
        "kept = np.empty((4, 6))\ndef run(x):\n kept[:] = in_numpy(x)['y']; return kept",
    ],
)
def test_functions_of_each_form(calling, source):
    report = calling(source, batch_size=4)
    assert (report.verdict, report.rows) == ("pass", 12)


def test_a_function_shows_the_layers_of_its_worst_batch(calling):
    report = calling("def run(x): return in_numpy(x, active=lambda a: np.minimum(a, 3.5))", batch_size=2, rtol=5e-4)
    expected = np.flatnonzero(in_numpy()["active"].max(1) > 3.5)
    assert (report.failing_rows, report.comparison.node) == (tuple(expected), "active")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def run(x): raise KeyError('k')", "raised KeyError"),
        ("def run(x): raise SystemExit(0)", "raised SystemExit"),
        ("raise SystemExit(0)", "exits when it is imported"),
        ("def run(x): pass", "returned NoneType for y"),
        ("def run(x): return x, x", "returned 2 values"),
        ("def walk(x): pass", "has no function run"),
    ],
)
def test_a_broken_function_is_refused(calling, source, message):
    with pytest.raises(bisect_prec.InputError, match=message):
        calling(source)


def test_a_second_engine_as_a_module(tmp_path, monkeypatch, cli):
    pytest.importorskip("tract", reason="tract is not installed")
    model, data = save(tmp_path, *rms_norm())
    (tmp_path / "on_tract.py").write_text(
        "import tract\n"
        "engine = tract.onnx().load('model.onnx').into_model().into_runnable()\n"
        "def run(x): return engine.run([x])[0].to_numpy()\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert cli(model, data, "--against", "on_tract:run").code == 0
    tight = cli(model, data, "--against", "on_tract:run", "--rtol", "1e-9", "--atol", "0")
    assert tight.code == 1 and "Rounding explains it." in tight.words


def test_algebra_that_cancels_differently_is_not_called_logic(against):
    model = parse(
        "g (float[N] x) => (float[N] y) { since = Sub(x, start)  y = Mul(since, rate) }", start=1.7e9, rate=0.3
    )
    x, rate = (1.7e9 + 128 * np.arange(8)).astype(np.float32), np.float32(0.3)
    report = against({"y": x * rate - np.float32(1.7e9) * rate}, model, x, precision="float32")
    assert report.verdict == "fail" and report.comparison.explanation != "logic"


def test_onnxruntimes_tensors_are_not_saved_as_the_subjects(tmp_path, cli):
    np.savez(tmp_path / "recorded.npz", **in_numpy())
    files = save(tmp_path, network(), {"x": X})
    done = cli(*files, "--against", tmp_path / "recorded.npz", "--save-tensors", tmp_path / "tensors.npz")
    assert done.code == 2 and not (tmp_path / "tensors.npz").exists()


def test_the_saved_reference_covers_every_batch(tmp_path, cli):
    x = normal(6, 2)
    files = save(tmp_path, parse("g (float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }"), {"x": x})
    np.savez(tmp_path / "other.npz", y=-x)
    cli(*files, "--against", tmp_path / "other.npz", "--batch-size", 2, "--save-reference", tmp_path / "r.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "r.npz")["y"], -x)


@pytest.mark.parametrize("rows", [16, 20_000])
def test_the_length_of_a_product_s_sum_does_not_grow_with_the_rows(against, rows):
    model = parse("g (float[N, 24] x) => (float[N, 32] y) { y = Gemm(x, w) }", w=W)
    x = normal(rows, 24)
    assert against({"y": x @ W * np.float32(1.002)}, model, x).comparison.explanation == "logic"
