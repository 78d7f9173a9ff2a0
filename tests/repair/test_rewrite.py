"""Each rule on variants of its pattern, and on near misses. Expected values are numpy formulas in float64."""

import json
from dataclasses import asdict

import numpy as np
import onnx
import pytest
from scipy import special

import bisect_prec
from bisect_prec.base.phrases import number
from bisect_prec.repair.rewrite import opset as opsets
from bisect_prec.repair.rewrite.check import Check
from tests.models import normal, parse
from tests.repair.rewriting import (
    FIRST,
    HALF,
    LAST,
    LOWEST,
    SINGLE,
    cured,
    graph,
    layer_norm,
    padded,
    proto_of,
    rewrite,
    rms,
    run,
    spiked,
    untouched,
    wide,
)


@pytest.mark.parametrize(
    "mask",
    [
        "drop = Sub(one, keep); m = Mul(drop, lowest); s = Add(x, m)",
        "drop = Sub(one, keep); m = Mul(billion, drop); s = Sub(x, m)",
        "drop = Sub(one, keep); c = Cast<to = 1>(double); m = Mul(drop, c); s = Add(x, m)",
        "drop = Sub(one, keep); n = Shape(x); c = Expand(lowest, n); m = Mul(drop, c); s = Add(x, m)",
        "drop = Sub(one, keep); c = Constant<value = float {-1e30}>(); m = Mul(drop, c); s = Add(x, m)",
        "drop = Sub(one, keep); n = Shape(x); c = ConstantOfShape<value = float[1] {-1e30}>(n); m = Mul(drop, c); "
        "s = Add(x, m)",
        "on = Greater(keep, zero); c = Where(on, zero, lowest); m = Mul(c, keep); a = Add(m, c); s = Add(x, a)",
    ],
)
def test_a_mask_constant_moves_into_range(mask):
    feeds = padded()
    constants = {"one": 1, "zero": 0, "lowest": LOWEST, "billion": 1e9, "double": np.array(-1e20)}
    model = graph(f"{mask}; y = Softmax(s)", feeds, **constants)
    result = cured(model, feeds, special.softmax(np.where(feeds["keep"], feeds["x"], -np.inf), -1))
    assert result.rules == ["mask"]
    assert [name for name in result.after.by_name if name != "y/Max"] == list(result.before.by_name)


def test_masks_that_are_added_all_move_and_their_sum_fits():
    feeds = padded()
    sums = "; ".join(f"m{i} = Mul(drop, lowest); s{i + 1} = Add(s{i}, m{i})" for i in range(8))
    model = graph(f"drop = Sub(one, keep); s0 = Relu(x); {sums}; y = Softmax(s8)", feeds, one=1, lowest=-1e30)
    result = cured(model, feeds, special.softmax(np.where(feeds["keep"], np.maximum(feeds["x"], 0), -np.inf), -1))
    assert [each.description for each in result.rewrites] == [
        "Moved the mask constant from -1e30 to -5,000, and gave all masked scores one value."
    ]


def test_another_reader_of_the_mask_constant_keeps_it():
    feeds = padded()
    body = "drop = Sub(one, keep); m = Mul(drop, lowest); s = Add(x, m); y = Softmax(s); z = Max(x, lowest)"
    model = graph(body, feeds, outputs="y, z", one=1, lowest=LOWEST)
    after = cured(model, feeds, special.softmax(np.where(feeds["keep"], feeds["x"], -np.inf), -1)).after
    assert after.weights[after.by_name["z"].inputs[1]].read() == LOWEST


def test_a_row_that_is_masked_throughout_stays_uniform():
    feeds = padded()
    feeds["keep"][2] = 0
    model = graph("drop = Sub(one, keep); m = Mul(drop, c); s = Add(x, m); y = Softmax(s)", feeds, one=1, c=LOWEST)
    assert "Max" in cured(model, feeds, special.softmax(np.where(feeds["keep"], feeds["x"], -1e30), -1)).ops


def test_a_mask_stays_as_large_as_suits_the_format():
    feeds, options = padded(), {"precision": "bfloat16", "rtol": 0.1, "atol": 0.1}
    model = graph("drop = Sub(one, keep); m = Mul(drop, c); s = Add(x, m); y = Softmax(s)", feeds, one=1, c=LOWEST)
    result = cured(model, feeds, special.softmax(np.where(feeds["keep"], feeds["x"], -np.inf), -1), options)
    assert result.rewrites[0].description.startswith("Moved the mask constant from -3.4e38 to -1e37")


def test_a_large_constant_that_masks_nothing_stays():
    feeds = padded()
    assert not untouched(graph("m = Mul(keep, c); y = Add(x, m)", feeds, c=-1e9), feeds).offered


@pytest.mark.parametrize(
    ("guard", "raised"),
    [
        ("g = Max(length, tiny)", "6.1e-5"),
        ("g = Add(tiny, length)", "6.1e-5"),
        ("c = Clip(length, tiny); n = Shape(x); g = Expand(c, n)", "6.1e-5"),
        ("c = Cast<to = 1>(tiny); g = Max(length, c)", "6.1e-5"),
        ("square = Mul(length, length); s = Add(square, tiny); g = Sqrt(s)", "6e-8"),
    ],
)
def test_a_guard_is_raised_to_what_the_format_holds(guard, raised):
    x = normal(4, 8)
    x[2] = 0
    model = graph(f"length = ReduceL2<axes = [1]>(x); {guard}; y = Div(x, g)", {"x": x}, tiny=1e-12)
    result = cured(model, {"x": x}, x / np.maximum(np.linalg.norm(wide(x), axis=1, keepdims=True), 1e-12))
    assert [(number(x.before, 2), number(x.after, 2)) for x in result.rewrites[0].constants] == [("1e-12", raised)]


@pytest.mark.parametrize("tiny", [1e-12, 1e-6])
def test_a_guard_that_is_squared_is_raised_further(tiny):
    x = 2 + np.abs(normal(4, 8))
    x[2] = 0
    model = graph("g = Max(x, tiny); square = Mul(g, g); y = Div(x, square)", {"x": x}, tiny=tiny)
    assert "0.0078" in cured(model, {"x": x}, x / np.maximum(wide(x), tiny) ** 2).rewrites[0].description


def test_a_guard_leaves_small_rows_of_other_data_alone():
    x = normal(4, 8)
    x[2] = 0
    model = graph("length = ReduceL1<axes = [1]>(x); g = Add(length, tiny); y = Div(x, g)", {"x": x}, tiny=1e-12)
    expected = x / (np.abs(wide(x)).sum(1, keepdims=True) + 1e-12)
    np.testing.assert_allclose(run(cured(model, {"x": x}, expected).after, {"x": x / 1e5})[0], expected, rtol=1e-5)


def test_a_guard_that_sets_the_result_is_not_raised():
    x = np.abs(normal(4, 8))
    x[2] = 0
    untouched(graph("g = Add(x, tiny); y = Pow(g, power)", {"x": x}, tiny=1e-12, power=0.05), {"x": x})


@pytest.mark.parametrize(("op", "guarded"), [("Max", np.maximum), ("Add", np.add)])
def test_the_guard_of_a_logarithm_moves_after_it(op, guarded):
    x = np.abs(normal(4, 8))
    x[2] = 0
    model = graph(f"g = {op}(x, tiny); y = Log(g)", {"x": x}, tiny=1e-10)
    assert cured(model, {"x": x}, np.log(guarded(wide(x), 1e-10))).rules == ["guarded_log"]


NORM = {"two": 2, "one": 1, "eps": 1e-6, "half": -0.5, "width": 16, "gain": normal(16, seed=2), "last": LAST}
RMS = "square = Pow(x, two); mean = ReduceMean<axes = [-1]>(square); sum = Add(mean, eps); root = Sqrt(sum)"


@pytest.mark.parametrize("square", ["square = Pow(x, two)", "square = Mul(x, x)"])
@pytest.mark.parametrize(
    "rest",
    [
        "mean = ReduceMean<axes = [-1]>(square); s = Add(mean, eps); root = Sqrt(s); unit = Div(x, root)",
        "mean = ReduceMean<axes = [2]>(square); s = Add(eps, mean); r = Sqrt(s); i = Reciprocal(r); unit = Mul(i, x)",
        "mean = ReduceMean<axes = [2]>(square); s = Add(mean, eps); r = Sqrt(s); i = Div(one, r); unit = Mul(x, i)",
        "total = ReduceSum(square, last); m = Div(total, width); s = Add(m, eps); i = Pow(s, half); unit = Mul(x, i)",
        "c = Cast<to = 11>(square); m = ReduceMean<axes = [-1]>(c); mean = Cast<to = 1>(m); s = Add(mean, eps); "
        "root = Sqrt(s); unit = Div(x, root)",
    ],
)
def test_an_rms_norm_is_rescaled_at_its_own_opset(square, rest):
    x = spiked(2, 3, 16)
    model = graph(f"{square}; {rest}; scaled = Mul(gain, unit); y = Neg(scaled)", {"x": x}, **NORM)
    result = cured(model, {"x": x}, -rms(x) * NORM["gain"])
    assert (result.rules, result.rewrites[0].nodes, result.after.opsets[""]) == (["rescaled_norm"], ("square",), 17)


def test_an_rms_norm_becomes_the_operator_where_the_opset_has_it():
    x = spiked(2, 3, 16)
    root = RMS.replace("<axes = [-1]>(square)", "(square, last)")
    body = f"{root}; u = Div(x, root); scaled = Mul(gain, u); y = Neg(scaled)"
    result = cured(graph(body, {"x": x}, 23, **NORM), {"x": x}, -rms(x) * NORM["gain"])
    assert [(node.name, node.op) for node in result.after.nodes] == [("scaled", "RMSNormalization"), ("y", "Neg")]


@pytest.mark.parametrize(("width", "scale"), [(4096, 6), (100_000, 300)])
def test_the_sum_inside_a_mean_of_squares_fits(width, scale):
    """Real kernels hold it in float16, and CUDA the count too."""
    x = np.sign(normal(2, width)) * scale
    result = cured(graph(f"{RMS}; y = Div(x, root)", {"x": x}, **NORM), {"x": x}, rms(x))
    (total,) = [node for node in result.after.nodes if node.op in ("ReduceMean", "ReduceSum")]
    assert run(result.after, {"x": x}, total.inputs)[0].sum(-1).max() < 65504
    assert total.op == "ReduceSum" or width < 65504


def test_the_sum_inside_an_average_is_scaled_down():
    x = 50 + normal(1, 2, 64, 64)
    result = cured(graph("y = GlobalAveragePool(x)", {"x": x}), {"x": x}, wide(x).mean((2, 3), keepdims=True))
    assert 8 * run(result.after, {"x": x}, result.after.by_name["y"].inputs)[0].sum((2, 3)).max() < 65504


@pytest.mark.parametrize("opset", [11, 17])
def test_a_layer_norm_becomes_the_operator_with_its_scale_and_bias(opset):
    x = spiked(4, 16, value=900)
    centred = RMS.replace("Pow(x", "Pow(d")
    body = f"m = ReduceMean<axes = [-1]>(x); d = Sub(x, m); {centred}; u = Div(d, root); v = Mul(u, gain); "
    model = graph(f"{body}y = Add(v, gain)", {"x": x}, opset, **NORM)
    result = cured(model, {"x": x}, (layer_norm(x) + 1) * NORM["gain"])
    assert (result.ops, result.after.opsets[""]) == (["LayerNormalization"], 17)


@pytest.mark.parametrize(
    ("body", "formula"),
    [
        (f"{RMS.replace('[-1]', '[1]')}; y = Div(x, root)", lambda x: rms(x, axis=1)),
        (
            "q = Mul(x, x); s = ReduceSum(q, last); r = Sqrt(s); g = Max(r, eps); y = Div(x, g)",
            lambda x: x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-6),
        ),
        (
            "s = ReduceSumSquare<axes = [-1], keepdims = 0>(x); u = Unsqueeze(s, last); g = Max(u, eps); r = Sqrt(g); "
            "y = Div(x, r)",
            lambda x: x / np.sqrt(np.maximum(np.sum(x**2, -1, keepdims=True), 1e-6)),
        ),
    ],
)
@pytest.mark.parametrize("value", [300, 60000])
def test_a_norm_without_an_operator_is_rescaled(body, formula, value):
    x = spiked(2, 3, 16, value=value)
    x[0, 0] = 0
    result = cured(graph(body, {"x": x}, **NORM), {"x": x}, formula(wide(x)))
    assert (result.rules, result.after.opsets[""]) == (["rescaled_norm"], 17)


def test_a_layer_norm_whose_mean_loses_its_digits_becomes_the_operator():
    x = np.round(normal(4, 16)) + 600
    body = f"m = ReduceMean<axes = [-1]>(x); d = Sub(x, m); {RMS.replace('Pow(x', 'Pow(d')}; y = Div(d, root)"
    options = HALF | {"rtol": 0.05, "atol": 0.05}
    assert cured(graph(body, {"x": x}, **NORM), {"x": x}, layer_norm(x), options).ops == ["LayerNormalization"]


def test_a_model_that_is_stored_in_float16_keeps_its_types():
    x = spiked(4, 16).astype(np.float16)
    halves = {name: np.array(NORM[name], np.float16) for name in ("two", "eps")}
    lines = RMS.replace("; ", "\n")
    model = parse(f"g (float16[N, 16] x) => (float16[N, 16] y) {{ {lines} y = Div(x, root) }}", **halves)
    after = cured(model, {"x": x}, rms(x), {"rtol": 0.02, "atol": 0.02}).after
    assert {after.types[name] for name in after.by_name["y"].inputs} == {onnx.TensorProto.FLOAT16}


def test_a_norm_that_overflows_float32_is_rescaled():
    x = spiked(4, 16, value=1e25)
    result = rewrite(graph(f"{RMS}; y = Div(x, root)", {"x": x}, **NORM), {"x": x}, SINGLE)
    assert result.rules == ["rescaled_norm"]
    assert bisect_prec.analyze(proto_of(result.after), {"x": x}, **SINGLE).verdict == "pass"


def test_a_norm_is_rescaled_where_a_newer_opset_would_lose_a_kernel(monkeypatch):
    monkeypatch.setattr(opsets, "_has_kernel", lambda op, opset: op != "Neg" or opset < 17)
    x = spiked(4, 16, value=900)
    body = (
        f"m = ReduceMean<axes = [-1]>(x); d = Sub(x, m); {RMS.replace('Pow(x', 'Pow(d')}; u = Div(d, root); y = Neg(u)"
    )
    result = cured(graph(body, {"x": x}, 13, **NORM), {"x": x}, -layer_norm(x))
    assert (result.rules, result.after.opsets[""]) == (["rescaled_norm"], 13)


def test_a_root_with_another_reader_is_rescaled_alone():
    x = spiked(4, 16)
    result = cured(graph(f"{RMS}; y = Div(x, root)", {"x": x}, outputs="y, root", **NORM), {"x": x}, rms(x))
    assert result.rules == ["rescaled_root"]
    assert result.after.by_name["y"].inputs == ["x", "root"]


def test_a_distance_is_rescaled():
    x = spiked(4, 16)
    body = "d = Sub(x, gain); q = Mul(d, d); s = ReduceSum<keepdims = 0>(q, last); y = Sqrt(s)"
    cured(graph(body, {"x": x}, **NORM), {"x": x}, np.linalg.norm(wide(x) - NORM["gain"], axis=-1))


@pytest.mark.parametrize(
    ("body", "outputs"), [(RMS, "y, square"), (f"{RMS}; z = Sin(square)", "y, z"), (RMS.replace("two", "three"), "y")]
)
def test_a_near_miss_is_no_norm(body, outputs):
    x = np.abs(spiked(4, 16))
    model = graph(f"{body}; y = Div(x, root)", {"x": x}, outputs=outputs, three=3, **NORM)
    assert not untouched(model, {"x": x}).offered


def test_an_epsilon_that_is_also_an_input_is_no_constant():
    x = spiked(4, 16)
    model = graph(f"{RMS}; y = Div(x, root)", {"x": x}, **NORM)
    model.graph.input.append(onnx.helper.make_tensor_value_info("eps", onnx.TensorProto.FLOAT, []))
    assert not {"norm_operator", "rescaled_norm"} & set(rewrite(model, {"x": x}).rules)


def three_norms():
    """Only the first overflows. The second is from the same line, and the third from another."""
    x = spiked(4, 16)
    layers = [
        f"q{i} = Pow({source}, two); m{i} = ReduceMean<axes = [-1]>(q{i}); s{i} = Add(m{i}, eps); r{i} = Sqrt(s{i}); "
        f"u{i} = Div({source}, r{i})"
        for i, source in enumerate(["x", "u0", "u1"])
    ]
    model = graph(f"{'; '.join(layers)}; y = Neg(u2)", {"x": x}, **NORM)
    for node in model.graph.node:
        line = 7 if node.name[-1] in "01" else 9
        node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=f'File "/a/net.py", line {line}, in f\n  x')
    return model, {"x": x}


def test_repeats_at_the_same_line_are_rewritten_as_one_and_keep_their_metadata():
    model, feeds = three_norms()
    result = cured(model, feeds, -rms(feeds["x"]))
    assert [name for name in result.after.by_name if "/" not in name] == ["u0", "u1", "q2", "m2", "s2", "r2", "u2", "y"]
    for node in result.after.nodes:
        assert node.proto.metadata_props == result.before.by_name[node.name.split("/")[0]].proto.metadata_props
    (entry,) = json.loads(json.dumps([asdict(each) for each in result.rewrites]))
    assert (entry["nodes"], entry["source"]) == (["q0"], "net.py:7")
    assert "1 other place" in entry["description"]


def test_rewrites_that_agree_are_checked_in_one_run(monkeypatch):
    checked, difference = [], Check.difference
    monkeypatch.setattr(Check, "difference", lambda *given: checked.append(given) or difference(*given))
    rewrite(*three_norms())
    assert len(checked) == 1


def test_only_the_rewrite_that_changes_the_result_is_dropped():
    x = np.abs(normal(4, 8))
    x[2] = 0
    body = "g = Max(x, tiny); y = Div(x, g); h = Add(x, tiny); z = Pow(h, power)"
    result = rewrite(graph(body, {"x": x}, outputs="y, z", tiny=1e-12, power=0.05), {"x": x})
    assert [each.nodes for each in result.rewrites] == [("g",)]


def test_every_batch_is_checked():
    x = np.abs(normal(8, 4))
    x[1], x[6] = 0, 1e-3
    model = graph("g = Max(x, tiny); q = Mul(g, g); y = Div(x, q)", {"x": x}, tiny=1e-12)
    assert rewrite(model, {"x": x}, HALF | {"batch_size": 2}).rewrites[0].description.endswith("to 2.4e-4.")


@pytest.mark.parametrize(
    "control",
    [
        "y = If<then_branch = t () => (float[N, 16] u) {{ {}; u = Div(x, root) }}, "
        "else_branch = e () => (float[N, 16] v) {{ v = Neg(x) }}>(go)",
        "y = Loop<body = b (int64 i, bool on, float[N, 16] h) => (bool again, float[N, 16] u) "
        "{{ again = Identity(on); {}; u = Div(x, root) }}>(trips, go, x)",
    ],
)
def test_a_norm_in_a_body(control):
    feeds = {"x": spiked(4, 16), "go": np.array(True)}
    model = graph(control.format(RMS), feeds, outputs="float[N, 16] y", trips=np.array(2), **NORM)
    after = cured(model, feeds, rms(feeds["x"])).after
    assert after.by_name["u/ReduceMax"].parent.name == "y"


VARIANCE = "q = Mul(x, x); a = ReduceMean<axes = [1]>(q); m = ReduceMean<axes = [1]>(x); b = Mul(m, m); y = Sub(a, b)"


@pytest.mark.parametrize(
    ("body", "formula"),
    [
        (VARIANCE, lambda x: x.var(1, keepdims=True)),
        (VARIANCE.replace("[1]", "[-1], keepdims = 0").replace("Mul(m, m)", "Pow(m, two)"), lambda x: x.var(1)),
        (
            "q = Pow(x, two); s = ReduceSum(q, last); a = Div(s, width); t = ReduceSum(x, last); m = Div(t, width); "
            "b = Mul(m, m); y = Sub(a, b)",
            lambda x: x.var(1, keepdims=True),
        ),
        (
            "a = ReduceSumSquare<axes = [1]>(x); t = ReduceSum(x, last); q = Mul(t, t); b = Div(q, width); "
            "y = Sub(a, b)",
            lambda x: 16 * x.var(1, keepdims=True),
        ),
        (
            "z = Neg(x); q = Mul(x, z); a = ReduceMean<axes = [1]>(q); m = ReduceMean<axes = [1]>(x); "
            "n = ReduceMean<axes = [1]>(z); b = Mul(n, m); y = Sub(a, b)",
            lambda x: -x.var(1, keepdims=True),
        ),
    ],
)
def test_a_one_pass_variance_is_made_two_pass(body, formula):
    x = normal(4, 16) + 3000
    assert cured(graph(body, {"x": x}, **NORM), {"x": x}, formula(wide(x)), SINGLE).rules == ["two_pass_variance"]


def test_a_layer_norm_with_a_one_pass_variance_keeps_its_mean():
    x = normal(4, 16) + 100
    body = f"{VARIANCE.replace('y =', 'v =')}; s = Add(v, eps); r = Sqrt(s); d = Sub(x, m); y = Div(d, r)"
    assert "m" in cured(graph(body, {"x": x}, **NORM), {"x": x}, layer_norm(x), SINGLE).after.by_name


def test_means_over_other_axes_are_no_variance():
    x = normal(16, 16, scale=1e-3) + 3000
    model = graph(VARIANCE.replace("[1]>(x)", "[0]>(x)"), {"x": x})
    assert not untouched(model, {"x": x}, SINGLE).offered


SPELLED = "e = Exp(x); s = ReduceSum(e, last); p = Div(e, s)"


@pytest.mark.parametrize(
    ("body", "opset", "formula", "op"),
    [
        (f"{SPELLED}; y = Identity(p)", 17, lambda x: special.softmax(x, -1), "Softmax"),
        (
            "e = Exp(x); f = Exp(x); s = ReduceSum(f, first); i = Reciprocal(s); y = Mul(i, e)",
            17,
            lambda x: special.softmax(x, 0),
            "Softmax",
        ),
        ("e = Exp(x); s = ReduceSum<axes = [1]>(e); y = Div(e, s)", 11, lambda x: special.softmax(x, 1), "ReduceMax"),
        ("e = Exp(x); s = ReduceSum(e); y = Div(e, s)", 18, special.softmax, "ReduceMax"),
        ("e = Exp(x); s = Add(one, e); y = Div(e, s)", 17, special.expit, "Sigmoid"),
        ("e = Exp(x); s = Add(e, one); y = Log(s)", 17, lambda x: np.logaddexp(0, x), "Softplus"),
        (
            "e = Exp(x); s = ReduceSum<keepdims = 0>(e, last); y = Log(s)",
            18,
            lambda x: special.logsumexp(x, -1),
            "ReduceLogSumExp",
        ),
        (f"{SPELLED}; y = Log(p)", 17, lambda x: special.log_softmax(x, -1), "LogSoftmax"),
        ("p = Softmax<axis = 1>(x); y = Log(p)", 17, lambda x: special.log_softmax(x, 1), "LogSoftmax"),
        (
            "p = Softmax(x); g = Gather<axis = 2>(p, first); y = Log(g)",
            17,
            lambda x: special.log_softmax(x, -1)[..., :1],
            "LogSoftmax",
        ),
        (
            "p = Softmax(x); g = Add(p, tiny); y = Log(g)",
            17,
            lambda x: np.log(special.softmax(x, -1) + 1e-9),
            "LogSoftmax",
        ),
        ("n = Neg(x); p = Sigmoid(n); y = Log(p)", 17, lambda x: -np.logaddexp(0, x), "Softplus"),
        ("p = Sigmoid(x); q = Sub(one, p); y = Log(q)", 17, lambda x: -np.logaddexp(0, x), "Softplus"),
    ],
)
def test_exponentials_and_their_logarithms_become_stable(body, opset, formula, op):
    x = spiked(2, 3, 4, value=20)
    model = graph(body, {"x": x}, opset, last=LAST, first=FIRST, one=1, tiny=1e-9)
    assert op in cured(model, {"x": x}, formula(wide(x))).ops


def test_probabilities_stay_for_their_other_reader():
    x = spiked(4, 8, value=200)
    model = graph("p = Softmax(x); y = Log(p)", {"x": x}, outputs="y, p")
    assert cured(model, {"x": x}, special.log_softmax(wide(x), -1), SINGLE).ops == ["Softmax", "LogSoftmax"]


@pytest.mark.parametrize(
    ("body", "outputs"),
    [(SPELLED, "p, e"), ("e = Exp(x); a = Abs(x); f = Exp(a); s = ReduceSum(f, last); p = Div(e, s)", "p")],
)
def test_a_near_miss_is_no_softmax(body, outputs):
    x = spiked(4, 8, value=20)
    assert not untouched(graph(body, {"x": x}, outputs=outputs, last=LAST), {"x": x}).offered


def large_product():
    return {"q": 100 + normal(4, 16, scale=10), "k": 100 + normal(4, 16, seed=1, scale=10)}


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose(k); s = MatMul(q, t); y = Mul(quarter, s)",
        "s = Gemm<transB = 1>(q, k); y = Div(s, four)",
        's = Einsum<equation = "id,jd->ij">(q, k); n = Shape<start = 1>(q); f = Cast<to = 1>(n); r = Sqrt(f); '
        "y = Div(s, r)",
    ],
)
def test_a_scale_moves_before_the_product(body):
    feeds = large_product()
    result = cured(graph(body, feeds, quarter=0.25, four=4), feeds, wide(feeds["q"]) @ feeds["k"].T / 4)
    assert result.rules == ["scale_first"]
    assert {(n.name, n.op) for n in result.after.nodes} == {(n.name, n.op) for n in result.before.nodes}


def test_a_product_that_is_an_output_is_not_scaled():
    feeds = large_product()
    model = graph("s = Gemm<transB = 1>(q, k); y = Div(s, four)", feeds, outputs="y, s", four=4)
    assert not untouched(model, feeds).offered


@pytest.mark.parametrize(
    ("body", "variance", "rule"),
    [
        ("y = BatchNormalization<epsilon = 1e-12>(x, gain, gain, mean, variance)", 2.5e5, "stored_variance"),
        ("y = BatchNormalization<epsilon = 1e-12>(x, gain, gain, mean, variance)", 1e-8, "stored_variance"),
        (
            "s = Add(variance, eps); r = Sqrt(s); d = Sub(x, mean); u = Div(d, r); v = Mul(u, gain); y = Add(v, gain)",
            2.5e5,
            "folded_constants",
        ),
    ],
)
def test_a_stored_variance_is_folded(body, variance, rule):
    variances, gain = np.array([1, variance, 4], np.float32), np.array([1, 2, 3], np.float32)
    x = normal(8, 3) * np.sqrt(variances)
    model = graph(body, {"x": x}, gain=gain, mean=[0, 0, 1], variance=variances, eps=1e-12)
    assert cured(model, {"x": x}, ((x - [0, 0, 1]) / np.sqrt(wide(variances) + 1e-12) + 1) * gain).rules == [rule]


def test_a_variance_that_is_fed_is_not_folded():
    feeds = {"x": normal(3, 3, scale=500), "variance": np.full(3, 2.5e5, np.float32)}
    model = graph("y = BatchNormalization(x, gain, gain, gain, variance)", feeds, gain=[1, 2, 3])
    untouched(model, feeds)


STREAM = {"w": normal(16, 16, seed=1, scale=300), "ones": np.ones(16, np.float32), "bias": normal(16, scale=1e4)}


@pytest.mark.parametrize(
    ("end", "formula"),
    [
        ("y = LayerNormalization<epsilon = 1e9>(h, ones)", lambda h: layer_norm(h, 1e9)),
        (f"{RMS.replace('Pow(x', 'Pow(h')}; y = Div(h, root)", rms),
        ("r = Relu(h); t = Transpose(r); y = Mul(t, small)", lambda h: np.maximum(h, 0).T * 1e-5),
        ("y = MatMul(h, shrink)", lambda h: h * 1e-5),
        ("a = Abs(h); s = ReduceSum(a, last); y = Div(a, s)", lambda h: np.abs(h) / np.abs(h).sum(-1, keepdims=True)),
        ("y = BatchNormalization(h, tiny, ones, bias, ones)", lambda h: (h - STREAM["bias"]) * 1e-5 + 1),
    ],
)
def test_a_region_is_scaled_down_up_to_the_nodes_that_make_it_small(end, formula):
    x = normal(4, 16, scale=50)
    small = {"small": 1e-5, "shrink": np.eye(16, dtype=np.float32) * 1e-5, "tiny": STREAM["ones"] * 1e-5}
    model = graph(f"f = Gemm(x, w, bias); h = Add(x, f); {end}", {"x": x}, **STREAM, **NORM, **small)
    result = cured(model, {"x": x}, formula(x + wide(x) @ STREAM["w"] + STREAM["bias"]))
    assert result.rules[-1] == "scaled_region"
    assert result.after.by_name["f"].inputs[0] == "x", "the weights take the factor"


def test_a_reader_that_needs_the_true_value_gets_it_back_if_it_fits():
    x = normal(4, 16, scale=50)
    body = "f = MatMul(x, w); y = LayerNormalization(f, ones); c = Clip(f, low, two); z = Tanh(c)"
    model = graph(body, {"x": x}, outputs="y, z", low=-2, **STREAM, **NORM)
    assert "c" in cured(model, {"x": x}, layer_norm(wide(x) @ STREAM["w"])).after.producer


@pytest.mark.parametrize(
    ("end", "formula"),
    [
        ("y = ReduceMean<axes = [1]>(q)", lambda q: q.mean(1, keepdims=True)),
        ("s = Add(q, one); y = Log(s)", lambda q: np.log(q + 1)),
        ("t = Transpose(q); s = Add(t, one); y = Sqrt(s)", lambda q: np.sqrt(q.T + 1)),
    ],
)
def test_squares_are_scaled_up_to_a_mean_a_logarithm_or_a_root(end, formula):
    x = spiked(4, 16)
    assert cured(graph(f"q = Pow(x, two); {end}", {"x": x}, **NORM), {"x": x}, formula(wide(x) ** 2)).rules == [
        "scaled_region"
    ]


def test_a_sum_that_is_divided_later_is_scaled():
    x = 100 + normal(2, 2048)
    model = graph("s = ReduceSum(x, last); y = Div(s, count)", {"x": x}, last=LAST, count=2048)
    cured(model, {"x": x}, wide(x).mean(-1, keepdims=True))


@pytest.mark.parametrize(("more", "outputs"), [("z = Sin(f)", "y, z"), ("z = Neg(f)", "y, z")])
def test_a_region_whose_large_values_are_needed_is_not_scaled(more, outputs):
    x = normal(4, 16, scale=50)
    model = graph(f"f = MatMul(x, w); y = LayerNormalization(f, ones); {more}", {"x": x}, outputs=outputs, **STREAM)
    assert not untouched(model, {"x": x}).offered


def test_a_large_weight_is_scaled_when_it_is_read():
    x, w = normal(4, 256, scale=50), normal(256, 256, seed=1, scale=100)
    model = graph("f = MatMul(x, w); y = LayerNormalization(f, ones)", {"x": x}, w=w, ones=np.ones(256, np.float32))
    after = cured(model, {"x": x}, layer_norm(wide(x) @ w)).after
    weight = after.weights[after.by_name["f"].inputs[1]]
    weight.read()[:] = 0
    assert np.array_equal(weight.read(), w / 32)
