import json
import os

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from bisect_prec import InputError, analyze, fix
from bisect_prec.graph.export import export
from bisect_prec.graph.load import load_model
from bisect_prec.reference import run_reference
from tests.faults import BRAIN, FAULTS, HALF, SINGLE
from tests.graph.test_control_flow import late_overflow
from tests.models import normal, parse, rms_norm, save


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


def test_bfloat16_raises_the_opset_for_conv_and_says_so(tmp_path):
    model = parse("g (float[1, 2, 6, 6] x) => (float[1, 2, 4, 4] y) { y = Conv(x, w) }", w=normal(2, 2, 3, 3))
    result = fix(model, normal(1, 2, 6, 6, seed=1), tmp_path / "out.onnx", precision="bfloat16")
    written = checked(result.path)
    assert result.keep == () and "raised from 17 to 22" in result.notes[0]
    assert written.graph.initializer[0].data_type == TensorProto.BFLOAT16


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
    assert f"node_block_list={json.dumps(result['keep'])}" in done.out and len(result["keep"]) == 6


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
