"""Verdicts on whole models: what is judged, what is left out, and when float64 is in doubt."""

import subprocess
import sys

import numpy as np
import pytest

from bisect_prec import InputError, analyze, fix, save_repro
from tests.faults import FAULTS, HALF, SINGLE, report_on, unary
from tests.models import normal, parse, rms_norm, save

VARIANCE = """mean = ReduceMean<axes = [1]>(x)  square = Mul(x, x)  second = ReduceMean<axes = [1]>(square)
              first = Mul(mean, mean)  variance = Sub(second, first)"""
BODIES = [
    f"{VARIANCE}  out = Identity(variance)",
    f"{VARIANCE}  out = Concat<axis = 1>(mean, variance)",
    "centred = Sub(x, one)  out = MatMul(centred, w)",
    "logits = MatMul(x, w)  shifted = Sub(logits, nine)  out = Sigmoid(shifted)",
    "logits = MatMul(x, w)  steep = Mul(logits, nine)  out = Softmax(steep)",
]


def random_case(seed, factor=1):
    rng = np.random.default_rng(seed)
    text = f"g (float[N, 16] x) => (float[N, M] y) {{ {BODIES[seed % len(BODIES)]}  y = Mul(out, factor) }}"
    rows = rng.integers(1, 40)
    x = 1 + rng.normal(size=(rows, 16)) * 10 ** (rng.uniform(-2.6, -0.3) + rng.uniform(0, 0.5, (rows, 1)))
    return parse(text, factor=factor, one=1, nine=9, w=normal(16, 5, seed=seed, scale=0.25)), x.astype(np.float32)


@pytest.mark.parametrize("seed", range(15))
def test_scaling_repeating_and_batching_change_no_verdict_and_symptoms_fail_again(seed, cli, tmp_path):
    model, x = random_case(seed)
    report = analyze(model, x, precision="float16")
    for other in (
        analyze(random_case(seed, 64)[0], x, precision="float16"),
        analyze(model, np.tile(x, (5, 1)), precision="float16"),
        analyze(model, x, precision="float16", batch_size=1 + seed % 4),
    ):
        assert other.verdict == report.verdict
        assert other.outputs[0].ratio == pytest.approx(report.outputs[0].ratio, rel=0.02)
    files = save(tmp_path, model, {"x": x})
    if cli(*files, "--precision", "float16", "--save-symptoms", tmp_path / "s.npz").code:
        assert cli(files[0], tmp_path / "s.npz", "--precision", "float16").code == 1


def test_the_random_cases_both_pass_and_fail():
    assert 3 < sum(analyze(*random_case(seed), precision="float16").exit_code for seed in range(15)) < 12


def test_symptoms_take_along_the_rows_that_show_the_scale(cli, tmp_path):
    model = parse("g (float[N, 12] x) => (float[N, 12] y) { up = Add(x, big) y = Sub(up, big) }", big=[0] * 11 + [8])
    x = np.concatenate([normal(60, 11), np.random.default_rng(0).integers(1, 9, (60, 1)) / 128], 1)
    x[30, 11] += 1 / 256 + 2**-12
    x[:, :11] *= 8
    x[:, 11] = np.where(np.arange(60) == 30, 1 / 256, x[:, 11] * (np.arange(60) % 2 * 2 - 1) / 4 // 2**-7 * 2**-7)
    files = save(tmp_path, model, {"x": x})
    done = cli(*files, "--precision", "float16", "--save-symptoms", tmp_path / "s.npz")
    assert "1 failing row, and 16 others without which they would pass" in done.words
    assert cli(files[0], tmp_path / "s.npz", "--precision", "float16").code == 1


@pytest.mark.parametrize(
    "tail",
    [
        "y = Sigmoid(x)",
        "p = Sigmoid(x) q = Mul(p, scale) y = Transpose(q)",
        "p = Sigmoid(x) y = Concat<axis = 1>(x, p)",
        "n = Neg(x) p = Sigmoid(n) y = Sub(one, p)",
        "y = Softmax(x)",
        "e = Exp(x) total = ReduceSum(e, last) y = Div(e, total)",
    ],
)
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_probability_has_a_scale_of_its_own(tail, precision):
    x = normal(20, 30) - 19
    x[:, 0] += 19 * ("Sigmoid" not in tail)
    fault = unary(tail, x, {}, None, "", scale=64, one=1, last=np.array([1]))
    assert analyze(fault.model, x, precision=precision).verdict == "pass"


def test_one_number_near_zero_fails_and_the_atol_that_is_offered_passes():
    w, x = normal(64, 1, scale=0.125), normal(4000, 64, seed=1)
    model = parse("g (float[N, 64] x) => (float[N, 1] y) { y = MatMul(x, w) }", w=w)
    nearest_zero = x[[np.abs(x @ w).argmin()]]
    assert analyze(model, x, precision="float16").verdict == "pass"
    flag, atol = analyze(model, nearest_zero, precision="float16").outputs[0].passing.split()
    verdicts = [analyze(model, nearest_zero, precision="float16", atol=float(atol) * k).verdict for k in (1, 0.8)]
    assert (flag, verdicts) == ("--atol", ["pass", "fail"])


def test_one_stray_cast_does_not_loosen_the_limit():
    body = "narrow = Cast<to = 16>(x) wide = Cast<to = 1>(narrow) angle = Mul(wide, rates) y = Cos(angle)"
    fault = unary(body, [[937], [625]], {}, None, "", rates=np.geomspace(1e-4, 0.05, 32, dtype="f4"))
    report = analyze(fault.model, fault.feeds)
    assert (report.culprit.node, report.culprit.cause) == ("narrow", "representation")
    assert report.outputs[0].soundness.limit == 5e-4 and report.outputs[0].l2 < 0.03


def test_a_pass_states_the_noise_and_leaves_out_inner_crossings(cli, tmp_path):
    fault = unary("cube = Pow(x, three) y = Tanh(cube)", [50, 0.3], {}, None, "", three=3)
    done = cli(*save(tmp_path, fault.model, fault.feeds), "--precision", "float16")
    got, exact = (np.tanh(x**3).astype("f8") for x in (np.float16([9, 0.3]), np.float32([9, 0.3]).astype("f8")))
    assert f": {np.linalg.norm(got - exact) / np.linalg.norm(exact):.4%} off, limit 3%" in done.words
    assert done.code == 0 and "rossing" not in done.out


MASKED = parse("g (float[N, 4] x, int64[N, 4] keep) => (float[N, 4] y) { y = Sqrt(x) }")


@pytest.mark.parametrize(
    ("x", "keep", "why"),
    [
        (np.full((2, 4), np.nan), 1, "no finite value"),
        (np.ones((0, 4)), 1, "shape [0, 4]"),
        (np.ones((2, 4)), 0, "zero everywhere"),
        ([[1, 1, -1, np.inf]], 1, "makes NaN"),
        ([[1, 1, 1, np.nan], [1, -1, 1, 1]], 1, "makes NaN"),
    ],
)
def test_no_pass_without_a_comparison(x, keep, why, tmp_path):
    feeds = {"x": np.float32(x), "keep": np.full(np.shape(x), keep)}
    for size in None, 1:
        report = analyze(MASKED, feeds, mask="keep", batch_size=size)
        assert report.verdict == "inconclusive" and why in report.undefined
    with pytest.raises(InputError, match="No model can be verified"):
        fix(MASKED, feeds, tmp_path / "out.onnx", mask="keep", precision="float16")


def test_what_was_left_out_is_counted():
    feeds = {"x": np.float32([[1, 2, np.nan, 4], [5, -1, -1, 8]]), "keep": np.array([[1, 1, 1, 1], [1, 0, 0, 0]])}
    report = analyze(MASKED, feeds, mask="keep")
    assert report.verdict == "pass" and "left out 38% of y" in report.notes[0] and "20% of y is NaN" in report.notes[1]


def test_a_model_that_onnxruntime_cannot_load_is_said_to_be_so():
    model, feeds = rms_norm()
    assert not analyze(model, feeds).notes
    model.graph.node[1].name = model.graph.node[0].name
    assert "cannot load this model as stored" in analyze(model, feeds).notes[0]


def two_outputs():
    text = """g (float[N, 16] x) => (float[N, 10] logits, float[N, 16] side) {
        logits = MatMul(x, w)  lift = Add(x, big)  side = Sub(lift, big)
    }"""
    return parse(text, w=normal(16, 10, seed=1), big=4096), normal(16, 16)


def test_only_the_chosen_outputs_are_judged_each_by_its_own_metric(tmp_path):
    case = two_outputs()
    report = analyze(*case, precision="float16", judge="log*", metric="kl")
    assert (report.verdict, [output.name for output in report.outputs]) == ("pass", ["logits"])
    assert "The output side was not judged." in report.notes
    assert fix(*case, tmp_path / "out.onnx", precision="float16", judge=["logits"]).keep == ()

    report = analyze(*case, precision="float16", metric=["log*=kl:1e-3,top1", "side=cosine:0.99"])
    assert [[metric.name for metric in output.metrics] for output in report.outputs] == [["kl", "top1"], ["cosine"]]
    assert report.culprit.node == "lift" and report.outputs[1].passing.startswith("--metric side=cosine:")
    assert analyze(*case, precision="float16", metric="logits=top1").outputs[1].soundness.error > 0.5


def test_a_function_can_be_the_metric(tmp_path):
    def thousandths(got, reference):
        return np.abs(got - reference).max(1) / 1e-3

    model, feeds = rms_norm()
    report = analyze(model, feeds, precision="float16", metric={"y": lambda *pair: thousandths(*pair) / 20})
    assert (report.failing_rows, report.culprit.node) == ((1,), "square")
    assert analyze(model, feeds, metric=[thousandths]).verdict == "pass"
    assert analyze(model, feeds, metric=lambda got, reference: False).verdict == "fail"
    assert '"metric": "thousandths"' in analyze(model, feeds, metric=thousandths).to_json()
    assert save_repro(model, feeds, tmp_path / "repro", precision="float16", metric=thousandths).fails
    with pytest.raises(InputError, match="ZeroDivisionError"):
        analyze(model, feeds, metric=lambda got, reference: 1 / 0)


def test_a_metric_that_fails_beside_one_that_passes_is_named(cli, tmp_path):
    done = cli(*save(tmp_path, *rms_norm()), "--metric", "l2:1e-12", "--metric", "top1")
    assert done.code == 0 and "y fails l2 taken alone" in done.words


@pytest.mark.parametrize("tail", ["y = ReduceSum(x, last)", "y = ReduceSum<keepdims = 0>(x, last)"])
def test_top1_refuses_an_output_without_classes(tail):
    fault = unary(tail, normal(5, 3), {}, None, "", last=np.array([1]))
    with pytest.raises(InputError, match="needs classes"):
        analyze(fault.model, fault.feeds, metric="top1")


@pytest.mark.parametrize("batched", [False, True])
def test_detections_in_another_order(batched, cli, tmp_path):
    text = """g (float[6] x, float[6, 4] all) => (float[3] scores, float[3, 4] boxes) {
        logits = Mul(x, one)  scores, best = TopK(logits, three)  boxes = Gather(all, best)
    }"""
    if batched:
        text = text.replace("float[3", "float[1, 3").replace("[6] x", "[1, 6] x")
    feeds = {"x": np.float32([1, 8.001, 3, 8.003, 5, 0]), "all": normal(6, 4)}
    files = save(tmp_path, parse(text, one=1, three=np.array([3])), feeds)
    done = cli(*files, "--precision", "float16")
    assert done.code == 1 and "add --unordered" in done.words
    assert cli(*files, "--precision", "float16", "--unordered").code == 0

    feeds["x"][[0, 4]] = 5.0001, 5.0002  # now another box makes the cut
    files = save(tmp_path, parse(text, one=1, three=np.array([3])), feeds)
    assert "--unordered" not in cli(*files, "--precision", "float16").out
    assert cli(*files, "--precision", "float16", "--unordered").code == 1


def test_fix_and_the_analysis_pool_batches_alike(tmp_path):
    model = parse("g (float[N, 2] x) => (float[N, 2] y) { y = Mul(x, one) }", one=1)
    x = np.tile(np.float32([1, 2]), (100, 1))
    x[37] = 8.001, 8.003
    options = {"precision": "float16", "metric": "top1:0.98", "batch_size": 20}
    assert analyze(model, x, **options).verdict == "pass"
    assert fix(model, x, tmp_path / "out.onnx", **options).keep == ()
    x[[38, 70]] = x[37]
    assert fix(model, x, tmp_path / "out.onnx", **options).keep == ("y",)


@pytest.mark.parametrize(("metric", "rule"), [("top1", "top1"), ("kl:1e-9", "kl"), ((), "default")])
@pytest.mark.slow
def test_a_repro_keeps_the_metric(metric, rule, tmp_path):
    fault = unary("y = Mul(x, big)", [[8.001, 8.003]], {}, None, "", big=1e4 if rule == "default" else 1)
    folder = save_repro(fault.model, fault.feeds, tmp_path / "repro", precision="float16", metric=metric).folder
    assert f"[('{rule}'" in (folder / "repro.py").read_text()
    np.savez(folder / "inputs.npz", x=np.float32([[1, 2]])[:, : np.load(folder / "inputs.npz")["x"].size])
    np.savez(folder / "expected.npz", y=np.load(folder / "inputs.npz")["x"] * (1e4 if rule == "default" else 1))
    assert subprocess.run([sys.executable, folder / "repro.py"]).returncode == 0


def gaussian_process():
    """Close points make the weights huge, with alternating signs."""
    centres = np.linspace(0, 1, 12)
    weights = np.linalg.solve(np.exp(-2 * (centres[:, None] - centres) ** 2) + 1e-12 * np.eye(12), normal(12, 1))
    text = (
        "g (float[N, 1] t) => (float[N, 1] y) { d = Sub(t, c) s = Mul(d, d) e = Mul(s, k) b = Exp(e) y = MatMul(b, w) }"
    )
    return parse(text, c=np.float32(centres), k=-2, w=np.float32(weights)), np.linspace(0.1, 0.9, 16)[:, None]


def test_weights_that_were_ruined_at_export_raise_doubt_in_fix_too(cli, tmp_path):
    model, t = gaussian_process()
    assert analyze(model, t).doubt.kind == "weights"
    files = save(tmp_path, model, {"t": np.float32(t)})
    assert "again in double" in cli(*files).words and "keep these nodes" not in cli(*files).words
    done = cli("fix", *files, "-o", tmp_path / "out.onnx")
    assert done.code == 2 and done.out.startswith("INCONCLUSIVE") and "again in double" in done.words


def test_chaos_is_unstable_in_any_format():
    text = """g (float[3] x) => (float[3] y) {
        y = Loop(trips, , x) <body = b (int64 i, bool go, float[3] h) => (bool again, float[3] next) {
            again = Identity(go)  rest = Sub(one, h)  both = Mul(h, rest)  next = Mul(both, four)
        }>
    }"""
    kinds = [
        analyze(parse(text, trips=np.array(n), one=1, four=4), np.float32([0.1, 0.3, 0.6])).doubt for n in (25, 80)
    ]
    assert [doubt and doubt.kind for doubt in kinds] == [None, "unstable"]


def test_in_an_unstable_model_the_first_rounding_is_tried_first():
    steps = "".join(f"r{i} = Sub(one, h{i})  b{i} = Mul(h{i}, r{i})  h{i + 1} = Mul(b{i}, four) " for i in range(80))
    model = parse(f"g (float[3] h0) => (float[3] h80) {{ {steps} }}", one=1, four=4)
    report = analyze(model, np.float32([0.1, 0.3, 0.6]))
    assert report.doubt.kind == "unstable" and report.culprit.node == report.nodes[0].name and len(report.probes) <= 3


@pytest.mark.parametrize("name", sorted(FAULTS.keys() - {"chaotic_map"}))
def test_planted_faults_raise_no_doubt(name):
    assert report_on(name).doubt is None


def test_an_ordinary_network_and_values_on_a_threshold_raise_no_doubt():
    body = "h = MatMul(x, w) t = Tanh(h) y = MatMul(t, w)"
    network = unary(body, normal(8, 80), {}, None, "", w=normal(80, 80, scale=0.1))
    on_steps = unary(
        "q = Mul(x, four) f = Floor(q) up = Add(f, big) y = Sub(up, big)", [0.25, 0.75], {}, None, "", four=4, big=1e9
    )
    for fault, options in (network, SINGLE | {"rtol": 1e-9, "atol": 0}), (on_steps, SINGLE):
        report = analyze(fault.model, fault.feeds, **options)
        assert (report.verdict, report.doubt) == ("fail", None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"judge": "logit"}, "matches no output. The model has logits, side"),
        ({"metric": "z*=l2"}, "matches no output. The model has logits, side"),
        ({"judge": "side", "metric": "logits=kl"}, "--judge leaves out"),
        ({"precission": "float16"}, "no option precission. Choose from precision, "),
        ({"rtol": "0.1"}, "rtol takes float"),
        ({"batch_size": 2.5}, "batch_size takes int"),
        ({"metric": [0.1]}, "metric takes str"),
        ({"strict": "no"}, "strict takes bool"),
        ({"plugins": "x.py"}, "plugins takes Sequence"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        analyze(*two_outputs(), **HALF | options)


def test_arguments_of_the_wrong_type():
    model, x = two_outputs()
    for call in (lambda: analyze(model.graph, x), lambda: analyze(model, 3), lambda: fix(model, x, None)):
        with pytest.raises(InputError):
            call()
