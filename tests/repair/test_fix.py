import json
import os

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from bisect_prec import InputError, analyze, fix
from bisect_prec.backends.provider.host import refusal_of_the_checker
from bisect_prec.base.child import Child
from bisect_prec.graph.export import export
from bisect_prec.graph.load import load_model
from bisect_prec.reference import run_reference
from tests.faults import BRAIN, FAULTS, HALF, SINGLE
from tests.models import late_overflow, normal, parse, rms_norm, save


def checked(path):
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path)


@pytest.mark.parametrize(
    ("name", "keep"),
    [
        ("square_overflows", ("square", "mean")),
        ("mask_constant", ("mask",)),
        ("guard_underflows", ("guard", "y")),
        ("argmax_tie", ("scores", "best")),
        ("rotary_positions", ("real", "y")),
        ("index_out_of_range", ("real", "index")),
    ],
)
def test_the_fewest_nodes_stay_wide_and_onnx_s_own_evaluator_agrees(name, keep, tmp_path):
    fault = FAULTS[name]
    result = fix(fault.model, fault.feeds, tmp_path / "out.onnx", **fault.options)
    assert (result.keep, result.finished) == (keep, True) and result.ratio_after <= 1 < result.ratio_before
    model = checked(result.path)
    assert (model.graph.input, model.graph.output) == (fault.model.graph.input, fault.model.graph.output)
    with np.errstate(all="ignore"):  # it computes each node in its declared type
        (got,) = ReferenceEvaluator(model).run(None, fault.feeds)
    np.testing.assert_allclose(got, run_reference(fault.model, fault.feeds).outputs["y"], rtol=0.01, atol=0.01)
    assert analyze(result.path, fault.feeds, rtol=0.01, atol=0.01).verdict == "pass"


def test_weights_are_narrow_and_no_cast_is_redundant(tmp_path):
    model = parse(
        """g (float[4, 64] x, int64[4, 1] n) => (float[4, 64] y, float[4, 64] h) {
            same = Cast<to = 1>(x)  count = Cast<to = 1>(n)  shape = Shape(x)  ones = ConstantOfShape(shape)
            h = MatMul(same, w)  twice = MatMul(h, w)  total = Sum(twice, count, ones, x)  y = Relu(total)
        }""",
        w=normal(64, 64, scale=0.1),
    )
    feeds = {"x": normal(4, 64), "n": np.ones((4, 1), np.int64)}
    graph = checked(fix(model, feeds, tmp_path / "out.onnx", **HALF).path).graph
    assert [tensor.data_type for tensor in graph.initializer] == [TensorProto.FLOAT16]
    assert sum(node.op_type == "Cast" for node in graph.node) == 4  # one for each input and output
    assert ort.InferenceSession(tmp_path / "out.onnx").run(None, feeds)[0].dtype == np.float32


def test_float32_is_mended_with_float64_that_onnxruntime_runs(tmp_path):
    fault = FAULTS["timestamps"]
    result = fix(fault.model, fault.feeds, tmp_path / "out.onnx", **SINGLE)
    assert (result.keep, result.wide) == (("real", "y"), "float64")
    assert ort.InferenceSession(result.path).run(None, fault.feeds)[0].tolist() == [30]


@pytest.mark.parametrize(("opset", "keep", "note"), [(11, ("y",), "Opset 13 has no bfloat16 Conv"), (22, (), "")])
def test_bfloat16_raises_the_opset_no_further_than_18(opset, keep, note, tmp_path):
    text = "g (float[1, 2, 6, 6] x) => (float[1, 2, 4, 4] y) { n = Neg(x) y = Conv(n, w) }"
    model = parse(text, opset, w=normal(2, 2, 3, 3))
    result = fix(model, normal(1, 2, 6, 6, seed=1), tmp_path / "out.onnx", precision="bfloat16")
    written = checked(result.path)
    assert result.keep == keep and note in " ".join(result.notes)
    assert written.opset_import[0].version == max(opset, 13)
    assert (written.graph.initializer[0].data_type == TensorProto.BFLOAT16) == (not keep)


def test_an_operator_without_the_format_stays_wide_and_is_listed(tmp_path):
    model = parse(
        "g (float[3, 2] x) => (float[3, 2] y) { s = ai.onnx.ml.Scaler<scale = [2.0], offset = [1.0]>(x) y = Neg(s) }"
    )
    result = fix(model, normal(3, 2), tmp_path / "out.onnx", **BRAIN)
    assert result.keep == result.required == ("s",)
    checked(result.path)


def test_nodes_in_a_loop_body_can_be_kept(tmp_path):
    x = np.float32([0.1, 0.2, 0.3, 0.4])
    result = fix(late_overflow(), x, tmp_path / "out.onnx", **HALF)
    assert result.keep == ("square", "next")
    np.testing.assert_allclose(ort.InferenceSession(result.path).run(None, {"x": x})[0], -1e4 * x, rtol=0.01)


def test_the_set_passes_on_every_batch_not_only_the_worst(tmp_path):
    model = parse(
        "g (float[N, 1] a, float[N, 1] b) => (float[N, 1] y) "
        "{ s = Mul(a, a) r = Sqrt(s) e = Exp(b) l = Log(e) y = Add(r, l) }"
    )
    feeds = {"a": np.float32([[1], [300], [2]]), "b": np.float32([[20], [1], [2]])}
    assert fix(model, feeds, tmp_path / "out.onnx", batch_size=1, **HALF).keep == ("s", "r", "e", "l")


def test_when_nothing_can_pass_it_says_why_and_writes_nothing(cli, tmp_path):
    model = parse("g (float[1] x) => (float[1] y) { y = Sub(x, origin) }", origin=1.7e9)
    done = cli("fix", *save(tmp_path, model, {"x": np.array([1700000030.0])}), "-o", tmp_path / "out.onnx")
    assert done.code == 1 and "input types already lose the digits" in done.words
    assert sorted(os.listdir(tmp_path)) == ["model.npz", "model.onnx"]


def test_at_the_end_of_its_budget_the_best_verified_set_is_written_and_labelled(cli, tmp_path):
    out, report = tmp_path / "out.onnx", tmp_path / "fix.json"
    done = cli(
        "fix", *save(tmp_path, *rms_norm()), "--precision", "float16", "--budget", "0", "-o", out, "--json", report
    )
    result = json.loads(report.read_text())
    assert done.code == 0 and "Unfinished" in done.out and not result["finished"] and result["evaluations"] == 1
    assert result["keep"] == ["square", "mean"] and "Do not give this list" in done.words


def test_only_its_own_earlier_output_is_replaced(tmp_path):
    model_path, data_path = save(tmp_path, *rms_norm())
    other, _ = save(tmp_path, *rms_norm(), name="other")
    with pytest.raises(InputError, match="overwrite an input"):
        fix(model_path, data_path, model_path, **HALF)
    with pytest.raises(InputError, match="did not write it"):
        fix(model_path, data_path, other, **HALF)
    assert fix(model_path, data_path, tmp_path / "out.onnx", **HALF) == fix(
        model_path, data_path, tmp_path / "out.onnx", **HALF
    )


def test_large_weights_are_written_as_external_data(tmp_path):
    w, x = normal(70, 33), normal(2, 70)
    export(load_model(parse("g (float[2, 70] x) => (float[2, 33] y) { y = MatMul(x, w) }", w=w))).save(
        tmp_path / "m.onnx", 0
    )
    assert (tmp_path / "m.onnx").stat().st_size < 500
    np.testing.assert_allclose(ort.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x})[0], x @ w, atol=1e-4)


def noisy_network(layers=12, rows=4):
    weights = {f"w{i}": normal(32, 32, seed=i, scale=0.2) for i in range(layers)}
    body = " ".join(f"h{i} = MatMul(t{i}, w{i}) t{i + 1} = Tanh(h{i})" for i in range(layers))
    return parse(f"g (float[N, 32] t0) => (float[N, 32] t{layers}) {{ {body} }}", **weights), normal(rows, 32, seed=99)


def test_noise_that_is_bought_down_stays_down_on_other_data(cli, tmp_path):
    model, x = noisy_network()
    limit = 0.8 * analyze(model, x, precision="float16").outputs[0].l2
    flags = ["--precision", "float16", "--metric", f"l2:{limit}", "--json", tmp_path / "fix.json"]
    done = cli("fix", *save(tmp_path, model, {"t0": x}), *flags, "-o", tmp_path / "out.onnx")
    result = json.loads((tmp_path / "fix.json").read_text())
    assert done.code == 0 and 0 < len(result["keep"]) < 24 and result["unseen"]["on"] == "nudged"
    assert "slightly changed copies" in done.words and "nodes kept of the model error" in done.words
    half = ReferenceEvaluator(str(tmp_path / "out.onnx"))
    for seed in range(10):
        feeds = {"t0": x * (1 + normal(4, 32, seed=seed, scale=1e-3))}
        (got,), exact = half.run(None, feeds), run_reference(model, feeds).outputs["t12"]
        assert np.linalg.norm(got - exact) < limit * np.linalg.norm(exact)


def test_noise_without_a_cheap_cure_writes_nothing_and_prints_the_curve(cli, tmp_path):
    model, x = noisy_network()
    flags = ["--precision", "float16", "--metric", "l2:1e-5", "-o", tmp_path / "out.onnx"]
    done = cli("fix", *save(tmp_path, model, {"t0": x}), *flags)
    assert done.code == 1 and "no cheap cure" in done.words and "24 100%" in done.words
    assert not (tmp_path / "out.onnx").exists()


def test_an_unfinished_search_that_narrowed_nothing_is_no_success(tmp_path):
    result = fix(*noisy_network(), tmp_path / "out.onnx", precision="float16", metric="l2:1e-5", budget=0)
    assert (result.path, result.finished) == (None, False) and "Raise --budget" in result.notes[0]


def test_one_row_of_four_is_held_out_by_the_seed_and_a_fault_in_it_is_cured_too(tmp_path):
    def verified_on(row, seed):
        x = normal(8, 16)
        x[row, 3] = 300
        result = fix(rms_norm()[0], x, tmp_path / "out.onnx", seed=seed, **HALF)
        assert result.keep == ("square", "mean") and result.unseen.ratio < 1
        return result.unseen.on

    # A fault in a row that was held out brings that row into the search, and then only copies are left.
    first = [verified_on(row, 0) for row in range(4)]
    assert sorted(first) == ["held out"] * 3 + ["nudged"]
    assert verified_on(first.index("nudged"), 1) == "held out"


def test_a_repeat_that_is_near_overflowing_is_kept_with_the_others(tmp_path):
    layer = "x{0} = Mul(x, k{0}) s{0} = Pow(x{0}, two) r{0} = Sqrt(s{0})"
    text = f"g (float[4] x) => (float[4] y) {{ {' '.join(map(layer.format, range(4)))} y = Sum(r0, r1, r2, r3) }}"
    model = parse(text, two=2, k0=400, k1=500, k2=200, k3=2)
    result = fix(model, np.float32([1, 0.5, 0.7, 0.9]), tmp_path / "out.onnx", **HALF)
    assert result.keep == ("s0", "r0", "s1", "r1", "s2", "r2")


@pytest.mark.parametrize(
    "step",
    ['n = ScatterND<reduction = "add">(x, at, x)', "n = MeanVarianceNormalization(x)"],
    ids=["scatter_add", "function_body"],
)
def test_an_operator_whose_narrow_kernel_does_not_work_is_found_by_trying(step, tmp_path):
    text = f"g (float[2, 2, 3, 3] x) => (float[2, 2, 3, 3] y) {{ {step} y = Tanh(n) }}"
    model, feeds = parse(text, at=np.array([[1], [0]])), {"x": normal(2, 2, 3, 3)}
    result = fix(model, feeds, tmp_path / "out.onnx", **HALF)
    assert "y" not in result.keep and result.keep == result.required
    (got,) = ort.InferenceSession(result.path).run(None, feeds)
    np.testing.assert_allclose(got, run_reference(model, feeds).outputs["y"], atol=0.01)


def test_a_crash_of_the_child_is_a_reason(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os\nos._exit(139)\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "crashes" in refusal_of_the_checker(Child(), save(tmp_path, *rms_norm())[0])


@pytest.mark.parametrize(("narrow_io", "dtype"), [((), np.float32), ("gain", np.float16)])
def test_an_input_with_a_default_stays_an_input(narrow_io, dtype, tmp_path):
    model = parse("g (float[4] x, float[4] gain) => (float[4] y) { y = Mul(x, gain) }", gain=[1, 2, 3, 4])
    session = ort.InferenceSession(fix(model, normal(4), tmp_path / "out.onnx", narrow_io=narrow_io, **HALF).path)
    x = np.ones(4, np.float32)
    assert session.run(None, {"x": x})[0].tolist() == [1, 2, 3, 4]
    assert session.run(None, {"x": x, "gain": np.full(4, 5, dtype)})[0].tolist() == [5] * 4


def test_narrow_io_changes_the_named_ends_alone(cli, tmp_path):
    model = parse(
        "g (float[4] past, float[4] x) => (float[4] present, float[4] y) { present = Add(past, x) y = Neg(x) }"
    )
    files = save(tmp_path, model, {"past": normal(4), "x": normal(4, seed=1)})
    flags = ["--precision", "float16", "-o", tmp_path / "out.onnx", "--narrow-io"]
    assert cli("fix", *files, *flags, "p*").code == 0
    graph = checked(tmp_path / "out.onnx").graph
    types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    assert types == [TensorProto.FLOAT16, TensorProto.FLOAT] * 2 and len(graph.node) == 4
    done = cli("fix", *files, *flags, "cache*")
    assert done.code == 2 and "There are past, x, present, y" in done.err


def test_a_narrow_input_that_cannot_hold_the_data_is_named(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { y = Log(x) }")
    result = fix(model, np.float32([1e6, 2e6]), tmp_path / "out.onnx", narrow_io="x", **HALF)
    assert result.path is None and "Leave them out of --narrow-io" in result.notes[0]


def test_the_suggested_rewrite_leaves_no_node_wide(cli, tmp_path):
    files = save(tmp_path, *rms_norm())
    assert "--rewrite -o" in cli(*files, "--precision", "float16").out
    done = cli("fix", *files, "--precision", "float16", "--rewrite", "-o", tmp_path / "out.onnx")
    assert "no node kept in float32" in done.words and "Rewrote" in done.out
    assert analyze(tmp_path / "out.onnx", files[1]).verdict == "pass"
