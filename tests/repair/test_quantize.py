import json
import logging
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime import quantization

from bisect_prec import InputError, fix
from bisect_prec.graph.load import load_model
from bisect_prec.reference import run_reference
from bisect_prec.repair.quantize import recipe as recipes
from bisect_prec.repair.quantize.layers import Layer
from bisect_prec.repair.quantize.recipe import FLOAT, Recipe
from bisect_prec.repair.quantize.search import Result, climb, cured, ladder, without_needless_cures
from bisect_prec.repair.quantize.worker import Reader
from tests.models import normal, parse, save

pytestmark = pytest.mark.slow

SCHEMES = {
    "static": {"precision": "int8"},
    "dynamic": {"precision": "int8", "scheme": "dynamic"},
    "blocks": {"precision": "int4"},
}


def chain(seed=0, opset=17, rows=32, name="a"):
    """The first layer reads one input 300 times the others, with tiny weights for it. No grid suits that."""
    w = normal(64, 64, seed=seed, scale=0.12)
    w[0] /= 300
    model = parse(
        "g (float[N, 64] x) => (float[N, 64] y) { a = MatMul(x, w) r = Relu(a) b = MatMul(r, u) y = MatMul(b, v) }",
        opset,
        w=w,
        u=normal(64, 64, seed=seed + 1, scale=0.12),
        v=normal(64, 64, seed=seed + 2, scale=0.12),
    )
    model.graph.node[0].name = name
    x = normal(rows, 64, seed=9)
    x[:, 0] = 300 * np.sign(x[:, 0])
    return model, {"x": x}


def convolutions():

    w, u = normal(8, 3, 3, 3, scale=0.2), normal(8, 8, 1, 1, seed=1, scale=0.3)
    model = parse(
        """g (float[N, 3, 8, 8] x) => (float[N, 8, 6, 6] y) {
            a = Conv(x, w) r = Relu(a) b = Conv(r, u) s = Add(b, r) t = Relu(s) y = Conv(t, v)
        }""",
        w=w,
        u=u,
        v=normal(8, 8, 1, 1, seed=2, scale=0.3),
    )
    return model, {"x": normal(16, 3, 8, 8, seed=3)}


def run(path, feeds):
    return ort.InferenceSession(path).run(None, feeds)[0]


def error_of(path, model, feeds):
    (truth,) = run_reference(model, feeds).outputs.values()
    return np.linalg.norm(run(path, feeds) - truth) / np.linalg.norm(truth)


def operators(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def test_fix_for_int8_gives_the_nodes_kept_and_a_qdq_model_that_onnxruntime_runs(cli, tmp_path):
    body = "h = MatMul(x, w) up = Add(h, big) down = Sub(up, big) y = MatMul(down, w)"
    model = parse(f"g (float[8, 40] x) => (float[8, 40] y) {{ {body} }}", w=normal(40, 40, scale=0.2), big=500)
    feeds, out = {"x": normal(8, 40, seed=1)}, tmp_path / "out.onnx"
    done = cli("fix", *save(tmp_path, model, feeds), "--precision", "int8", "-o", out, "--json", tmp_path / "out.json")
    assert done.code == 0 and done.out.startswith("PASS") and "Kept up, down." in done.words
    assert "nudged copies" in done.words and "the speed" in done.words and "\nq.quantize_static(\n" in done.out
    result = json.loads((tmp_path / "out.json").read_text())
    assert (result["keep"], result["precision"], result["wide"]) == (["up", "down"], "int8", "float32")
    onnx.checker.check_model(out, full_check=True)
    assert [t.data_type for t in onnx.load(out).graph.initializer if t.dims == [40, 40]] == [onnx.TensorProto.INT8]
    assert error_of(out, model, feeds) < 0.05


@pytest.mark.parametrize(
    ("scheme", "opset", "metric"),
    [("static", 17, "l2:0.05"), ("static", 11, "l2:0.05"), ("dynamic", 17, "l2:0.05"), ("blocks", 17, "l2:0.12")],
)
def test_the_layer_at_fault_is_raised_and_the_script_writes_the_same_model(scheme, opset, metric, tmp_path):
    name = "it's\n\"a\"'], print(1)]"
    model, feeds = chain(opset=opset, name=name)
    out = tmp_path / "out.onnx"
    result = fix(*save(tmp_path, model, feeds), out, metric=metric, **SCHEMES[scheme])
    how = result.quantized
    assert how.scheme == scheme and name in (*how.excluded, *how.eight_bit) and set(how.excluded) <= {name}
    assert result.ratio_before > 1 > result.ratio_after and result.unseen.on == "held out"
    assert result.bytes_after == out.stat().st_size < 0.7 * result.bytes_before
    assert result.bytes_after in [point.bytes for point in result.curve]
    assert error_of(out, model, feeds) == pytest.approx(result.ratio_after * float(metric[3:]), rel=1e-3)
    ours = onnx.load(out)
    out.unlink()
    done = subprocess.run([sys.executable, "-c", how.script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr

    def content(model):
        weights = {t.name: onnx.numpy_helper.to_array(t).tobytes() for t in model.graph.initializer}
        return weights, sorted((n.op_type, *n.input) for n in model.graph.node)

    assert content(onnx.load(out)) == content(ours)


def test_a_scale_for_each_channel_is_tried_before_any_layer_is_left_out(tmp_path):
    gains = np.where(np.arange(64) == 0, 100, 1).astype(np.float32)
    model = parse(
        "g (float[N, 64] x) => (float[N, 64] y) { a = Gemm<transB = 1>(x, w) y = Div(a, gains) }",
        w=normal(64, 64) * gains[:, None],
        gains=gains,
    )
    result = fix(model, {"x": normal(16, 64, seed=1)}, tmp_path / "out.onnx", **SCHEMES["dynamic"])
    assert (result.quantized.options, result.quantized.excluded) == ("dynamic, per channel", ())
    assert "prepared(MODEL" in result.quantized.script


def test_a_mask_gets_no_grid(tmp_path):
    body = "s = MatMul(x, w) m = Mul(pad, low) masked = Add(s, m) p = Softmax(masked) y = MatMul(p, v)"
    model = parse(
        f"g (float[N, 32] x, float[N, 32] pad) => (float[N, 32] y) {{ {body} }}",
        w=normal(32, 32, scale=0.1),
        v=normal(32, 32, seed=1),
        low=-3e38,
    )
    feeds = {"x": normal(64, 32, seed=2), "pad": np.float32(normal(64, 32, seed=3) > 1)}
    result = fix(model, feeds, tmp_path / "out.onnx", precision="int8")
    assert result.keep == ("m", "masked", "p") and not result.quantized.excluded


def test_symmetric_grids_have_no_zero_point(tmp_path):
    fix(*convolutions(), tmp_path / "out.onnx", precision="int8", symmetric=True)
    written = load_model(tmp_path / "out.onnx")
    points = [written.weights[n.inputs[2]].read() for n in written.nodes if n.op.endswith("uantizeLinear")]
    assert points and all(point.dtype == np.int8 and not point.any() for point in points)


def test_a_table_that_is_tied_to_the_output_layer_is_quantised(tmp_path):
    body = "e = Gather(table, ids) t = Transpose<perm = [1, 0]>(table) y = MatMul(e, t)"
    model = parse(f"g (int64[N, 6] ids) => (float[N, 6, 200] y) {{ {body} }}", table=normal(200, 64))
    feeds = {"ids": np.random.default_rng(0).integers(0, 200, (8, 6))}
    result = fix(model, feeds, tmp_path / "out.onnx", precision="int4", metric="l2:0.15")
    assert operators(result.path) == {"GatherBlockQuantized", "MatMulNBits"}
    assert error_of(result.path, model, feeds) < 0.15


def quantised(folder, form, model, feeds):
    original, data = save(folder, model, feeds)
    path = folder / "quantised.onnx"
    if form == "MatMulNBits":
        script = (
            "import sys; from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer as Q; "
            "q = Q(sys.argv[1], block_size=16, is_symmetric=True); q.process(); q.model.save_model_to_file(sys.argv[2])"
        )
        subprocess.run([sys.executable, "-c", script, original, path], check=True, capture_output=True)
    elif form == "MatMulInteger":
        quantization.quantize_dynamic(original, path)
    else:
        layout = quantization.QuantFormat["QDQ" if form == "QuantizeLinear" else "QOperator"]
        quantization.quantize_static(original, path, Reader([feeds]), layout)
    return path, data, original


@pytest.mark.parametrize("form", ["QuantizeLinear", "QLinearMatMul", "MatMulInteger", "MatMulNBits"])
def test_a_model_is_repaired_in_its_own_scheme_and_only_from_its_own_original(form, tmp_path):
    path, data, original = quantised(tmp_path, form, *chain())
    result = fix(path, data, tmp_path / "out.onnx", reference=original, metric="l2:0.12")
    assert result.quantized.repaired and result.ratio_before > 1 > result.ratio_after
    assert form in operators(result.path) and operators(result.path) <= operators(path) | {"MatMul", "Relu"}
    other, _ = save(tmp_path, *chain(seed=5), name="other")
    with pytest.raises(InputError, match="another model: neither"):
        fix(path, data, tmp_path / "out.onnx", reference=other)


def test_the_nodes_between_layers_stay_on_codes(tmp_path):
    path, data, original = quantised(tmp_path, "QLinearConv", *convolutions())
    result = fix(path, data, tmp_path / "out.onnx", reference=original)
    assert operators(result.path) == {"QuantizeLinear", "QLinearConv", "QLinearAdd", "DequantizeLinear"}


def test_what_cannot_be_repaired_is_refused(tmp_path):
    path, data, original = quantised(tmp_path, "MatMulInteger", *chain())
    renamed = parse("g (float[N, 64] x) => (float[N, 64] z) { z = Relu(x) }")
    for model, options, message in [
        (path, {"reference": save(tmp_path, renamed, {}, "renamed")[0]}, "another model: its outputs are z, not y"),
        (path, {"reference": path}, "reference is quantised itself"),
        (path, {"reference": original, "scheme": "static"}, "repaired as it is"),
        (path, {"precision": "int8"}, "add --reference"),
        (original, {"precision": "int8", "reference": original}, "nothing to repair"),
    ]:
        with pytest.raises(InputError, match=message):
            fix(model, data, tmp_path / "out.onnx", **options)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--precision int8 --scheme best", "no scheme best"),
        ("--precision float16 --symmetric", "Add --precision int8"),
        ("--precision int4 --scheme dynamic", "--scheme is for int8"),
        ("--precision int8 --scheme dynamic --symmetric", "always has a zero point"),
        ("--precision int4 --calibration entropy", "is for static int8"),
        ("--precision int8 --rewrite", "--rewrite is for float16"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message, cli, tmp_path):
    done = cli("fix", *save(tmp_path, *chain()), *flags.split(), "-o", tmp_path / "out.onnx")
    assert done.code == 2 and message in " ".join(done.err.split())


@pytest.mark.parametrize("data", [None, normal(3, 64), np.zeros((50, 64), np.float32)])
def test_too_little_calibration_data_is_refused(data, tmp_path):
    with pytest.raises(InputError, match="Too little calibration data"):
        fix(chain()[0], data, tmp_path / "out.onnx", precision="int8")


@pytest.mark.parametrize("calibration", ["percentile:99.99", "entropy"])
def test_the_chosen_calibration_is_used_on_samples_of_several_shapes(calibration, tmp_path):
    model, feeds = convolutions()
    samples = np.split(feeds["x"], [3, 7, 12])
    result = fix(model, samples, tmp_path / "out.onnx", precision="int8", calibration=calibration)
    assert calibration in result.quantized.options and result.unseen.on == "held out"


def test_held_out_rows_are_not_calibrated_on(tmp_path):
    model, feeds = convolutions()
    feeds["x"][3] *= 20
    result = fix(model, feeds, tmp_path / "out.onnx", precision="int8")
    assert result.path is None


def test_nothing_is_written_if_only_a_float_model_would_pass(cli, tmp_path):
    done = cli(
        "fix", *save(tmp_path, *chain()), "--precision", "int8", "--metric", "l2:1e-4", "-o", tmp_path / "o.onnx"
    )
    assert done.code == 1 and "next to nothing" in done.words and "left out" in done.words
    assert not (tmp_path / "o.onnx").exists()
    plain = parse("g (float[N, 64] x) => (float[N, 64] y) { y = Tanh(x) }")
    result = fix(plain, normal(8, 64), tmp_path / "o.onnx", precision="int8")
    assert result.path is None and "None of the model's weights" in result.notes[0]


def branches(taken):
    return parse(
        f"""g (float[N, 32] x) => (float[N, 32] y) {{
            top = ReduceMax<keepdims = 0>(x) flag = Greater(top, zero)
            y = If(flag) <
                then_branch = t () => (float[N, 32] a) {{ a = {taken} }},
                else_branch = e () => (float[N, 32] b) {{ b = MatMul(x, w) }}
            >
        }}""",
        zero=0,
        w=normal(32, 32),
        v=normal(32, 32, seed=1),
    )


@pytest.mark.parametrize("scheme", ["dynamic", "blocks"])
def test_a_branch_that_is_never_taken_stays_in_float(scheme, tmp_path):
    model, x = branches("MatMul(x, v)"), np.abs(normal(8, 32))
    result = fix(model, x, tmp_path / "out.onnx", **SCHEMES[scheme])
    assert "b" in result.keep and "a" not in result.keep and "never takes the branch with b" in result.notes[0]
    assert error_of(result.path, model, {"x": -x}) < 1e-6 < error_of(result.path, model, {"x": x})


def test_a_file_with_nothing_quantised_is_no_pass(cli, tmp_path):
    files = save(tmp_path, branches("Neg(x)"), {"x": normal(8, 32)})
    done = cli("fix", *files, "--precision", "int8", "-o", tmp_path / "out.onnx")
    assert done.code == 0 and "PASS" not in done.out and "nothing quantised" in done.words
    assert "never takes the branch" in done.words


def test_the_quantisers_leave_no_trace_and_only_our_own_file_is_replaced(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, feeds = chain()
    onnx.save(model, "model.onnx", save_as_external_data=True, location="weights")
    handlers = list(logging.getLogger().handlers)
    for options in SCHEMES.values():
        assert fix("model.onnx", feeds, "out.onnx", **options).path
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "out.onnx", "weights"]
    assert capfd.readouterr() == ("", "") and logging.getLogger().handlers == handlers
    onnx.save(convolutions()[0], "theirs.onnx")
    with pytest.raises(InputError, match="did not write it"):
        fix("model.onnx", feeds, "theirs.onnx", precision="int8")


def test_the_range_is_reduced_only_on_a_cpu_that_saturates(monkeypatch):
    def probe(recipe):
        return Result(*[0.5 if recipe.reduce_range else 3] * 2, 100)

    for saturates in False, True:
        monkeypatch.setattr(recipes, "saturates", lambda answer=saturates: answer)
        plain = Recipe("dynamic")
        assert cured(plain, recipes.cures_for(plain, True, True), probe, 1) == replace(
            plain, per_channel=saturates, reduce_range=saturates
        )


def test_layers_go_by_share_per_byte_and_few_files_find_the_smallest():
    sizes, noise = [10_000, *[100] * 99], [50, *(30 / count for count in range(1, 100))]
    layers = [Layer(str(place), (), size, (8, FLOAT)) for place, size in enumerate(sizes)]
    effects = {(layer.weight, 8): x for layer, x in zip(layers, noise, strict=True)}
    rungs, tried = ladder(Recipe("dynamic"), layers, effects, least=1000), {}

    def probe(recipe):
        left = [layer for layer in layers if layer.bits_in(recipe) == 8]
        ratio = (sum(effects[layer.weight, 8] for layer in left) / 100) ** 0.5
        return tried.setdefault(recipe, Result(ratio, ratio, 4 * sum(sizes) - 3 * sum(x.elements for x in left)))

    climb(rungs, probe, 1)
    best = min((recipe for recipe in tried if tried[recipe].ratio <= 1), key=lambda recipe: tried[recipe].bytes)
    assert best.raised == {(str(place), FLOAT) for place in range(1, 20)} and len(tried) <= 3


def test_a_cure_is_undone_when_the_layer_that_needed_it_is_left_out():
    def probe(recipe):
        return Result(*[(0.6 if recipe.reduce_range else 0.4) + (recipe.calibration == "minmax")] * 2, 100)

    plain, cures = recipes.Recipe("static"), {"per_channel": True, "calibration": "percentile:99.999"}
    best = replace(plain, **cures, reduce_range=True, raised=frozenset({("first", 32)}))
    assert without_needless_cures(best, plain, probe) == replace(plain, **cures)
