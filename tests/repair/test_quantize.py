import itertools
import json
import logging
import re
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
from bisect_prec.repair.quantize.grids import FLOAT, Grid
from bisect_prec.repair.quantize.layers import Layer
from bisect_prec.repair.quantize.recipe import Recipe
from bisect_prec.repair.quantize.script import save_script
from bisect_prec.repair.quantize.search import (
    Result,
    climb,
    coarsest,
    cured,
    highest_within,
    ladder,
    without_needless_cures,
)
from bisect_prec.repair.quantize.worker import Reader
from bisect_prec.report.fix import Choices, Fix, Quantized
from bisect_prec.views.fix import fix_paragraphs
from tests.models import normal, parse, save

pytestmark = pytest.mark.slow

SCHEMES = {
    "static": {"precision": "int8", "scheme": "static"},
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
    assert done.code == 0 and done.out.startswith("PASS") and "Kept In float32: up, down." in done.words
    assert "slightly changed copies" in done.words and "the speed" in done.words and "quantize_static" not in done.out
    assert "\nq.quantize_static(\n" in (tmp_path / "out_quantize.py").read_text()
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


@pytest.mark.parametrize(("width", "is_stored_twice"), [(64, False), (40, True)])
def test_a_table_that_is_tied_to_the_output_layer_stays_tied(width, is_stored_twice, tmp_path):
    table = normal(200, width)
    weights = {"table": table, "t": table.T.copy()} if is_stored_twice else {"table": table}
    transpose = "" if is_stored_twice else "t = Transpose<perm = [1, 0]>(table)"
    body = f"e = Gather(table, ids) {transpose} y = MatMul(e, t)"
    model = parse(f"g (int64[N, 6] ids) => (float[N, 6, 200] y) {{ {body} }}", **weights)
    feeds = {"ids": np.random.default_rng(0).integers(0, 200, (8, 6))}
    result = fix(model, feeds, tmp_path / "out.onnx", precision="int4", metric="l2:0.2")
    onnx.checker.check_model(result.path, full_check=True)
    assert operators(result.path) >= {"GatherBlockQuantized", "MatMulNBits"}
    assert result.bytes_after < table.size and error_of(result.path, model, feeds) < 0.2


def layers_of_falling_weight():
    """Four layers side by side, each of which counts a third as much as the one before it."""
    body = " ".join(f"{y} = MatMul(x, w{y})" for y in "abcd")
    weights = {f"w{y}": normal(128, 64, seed=place) / 3**place for place, y in enumerate("abcd")}
    model = parse(f"g (float[N, 128] x) => (float[N, 64] y) {{ {body} y = Sum(a, b, c, d) }}", **weights)
    return model, {"x": normal(32, 128, seed=9)}


@pytest.mark.parametrize(
    ("scheme", "megabytes", "raised"), [("blocks", 0.0285, "eight_bit"), ("dynamic", 0.09, "excluded")]
)
def test_a_size_is_spent_on_the_layers_that_count(scheme, megabytes, raised, tmp_path):
    model, feeds = layers_of_falling_weight()
    result = fix(model, feeds, tmp_path / "out.onnx", max_size=megabytes, metric="l2:0.2", **SCHEMES[scheme])
    assert 0.9 * megabytes < (tmp_path / "out.onnx").stat().st_size / 1e6 <= megabytes
    assert getattr(result.quantized, raised) == ("a", "b")
    assert [point.bytes for point in result.curve if point.is_written] == [result.bytes_after]


def test_a_size_that_fails_names_one_that_passes_and_each_row_can_be_asked_for(cli, tmp_path):
    files, out = save(tmp_path, *layers_of_falling_weight()), tmp_path / "out.onnx"
    done = cli("fix", *files, "--precision", "int4", "--metric", "l2:0.04", "--max-size", "0.01", "-o", out)
    assert done.code == 1 and "at most 10,000 bytes" in done.words and not out.exists()
    rows = {float(size): float(error) / 4 for size, error in re.findall(r"(0\.\d+) +([\d.]+)% off, limit 4%", done.out)}
    advised = float(re.search(r"--max-size (\S+) passes", done.words)[1])
    assert rows[advised] <= 1
    for size in min(rows), advised:
        result = fix(*files, out, precision="int4", metric="l2:0.4", max_size=size)
        (written,) = (point for point in result.curve if point.is_written)
        assert written.bytes <= size * 1e6 and 10 * written.ratio < 1.06 * rows[size]


def test_rounding_is_fitted_where_the_inputs_move_together(tmp_path):
    model = parse("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=normal(64, 64))
    x = normal(264, 4, seed=1) @ normal(4, 64, seed=2) + normal(264, 64, seed=3, scale=0.05)
    result = fix(model, x[:64], tmp_path / "out.onnx", precision="int4", metric="l2:0.04")
    assert result.ratio_before > 1.5 and not result.quantized.eight_bit
    assert error_of(result.path, model, {"x": x[64:]}) < 0.04


def test_without_a_scheme_int8_is_dynamic_where_static_ranges_fail(tmp_path):
    body = "a = MatMul(x, w) y = LpNormalization(a)"
    model = parse(f"g (float[N, 64] x) => (float[N, 64] y) {{ {body} }}", w=normal(64, 64))
    samples = [normal(4, 64, seed=seed, scale=30 ** (seed % 2)) for seed in range(8)]
    result = fix(model, samples, tmp_path / "out.onnx", precision="int8", metric="cosine:0.999")
    assert result.quantized.scheme == "dynamic" and "MatMulInteger" in operators(result.path)


def test_a_changed_class_is_a_near_tie_or_damage(tmp_path):
    model = parse("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=normal(64, 64, scale=0.2))
    feeds = {"x": normal(400, 64, seed=1)}
    result = fix(model, feeds, tmp_path / "out.onnx", precision="int4", metric="top1:0.3")
    right = run(model.SerializeToString(), feeds)
    gaps = right.max(1) - right[np.arange(400), run(result.path, feeds).argmax(1)]
    expected = Choices(400, np.sum((gaps > 0) & (gaps <= 0.1)), np.sum(gaps > 0.1))
    assert result.quantized.choices == expected and expected.near_ties and expected.damaged


def test_the_script_replaces_only_an_unchanged_one_of_ours(tmp_path):
    model = tmp_path / "out.onnx"
    first = save_script("one = 1\n", model)
    assert save_script("two = 2\n", model) == first and first.read_text().endswith("\ntwo = 2\n")
    first.write_text(edited := first.read_text() + "mine = 3\n")
    assert save_script("one = 1\n", model).name == "out_quantize_2.py" and first.read_text() == edited


@pytest.mark.parametrize(("speeds", "is_slower"), [((0.5, 0.7), True), ((0.5, 1.1), False)])
def test_a_file_is_called_slower_only_beyond_the_spread(speeds, is_slower):
    times = {"seconds_before": 0.006, "seconds_after": 0.01, "seconds_given": 0.004, "speed_range": speeds}
    how = Quantized(scheme="blocks", share=1, timed="token", **times)
    lines = {x.label: x.text for x in fix_paragraphs(Fix(path="a", precision="int4", wide="float32", quantized=how))}
    assert ("Slower" in lines) == is_slower
    assert "10 ms for a token" in lines["Speed"] and "was given takes 4 ms" in lines["Speed"]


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
        ("--precision float16 --max-size 3", "--max-size is for quantising"),
        ("--precision int4 --max-size 0", "positive number of megabytes"),
        ("--precision int4 --max-size nan", "positive number of megabytes"),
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
    result = fix(model, feeds, tmp_path / "out.onnx", **SCHEMES["static"])
    assert result.path is None


def test_nothing_is_written_if_only_a_float_model_would_pass(cli, tmp_path):
    done = cli(
        "fix", *save(tmp_path, *chain()), "--precision", "int8", "--metric", "l2:1e-4", "-o", tmp_path / "o.onnx"
    )
    assert done.code == 1 and "next to nothing" in done.words and "in float32" in done.words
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
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "out.onnx", "out_quantize.py", "weights"]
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
    layers = [Layer(str(place), (), (size, 1), (Grid(8), FLOAT)) for place, size in enumerate(sizes)]
    effects = {(layer.weight, Grid(8)): x for layer, x in zip(layers, noise, strict=True)}
    rungs, tried = ladder(Recipe("dynamic"), layers, effects, least=1000), {}

    def probe(recipe):
        left = [layer for layer in layers if layer.grid_in(recipe) != FLOAT]
        ratio = (sum(effects[layer.weight, Grid(8)] for layer in left) / 100) ** 0.5
        return tried.setdefault(recipe, Result(ratio, ratio, 4 * sum(sizes) - 3 * sum(x.elements for x in left)))

    climb(rungs, probe, 1)
    best = min((recipe for recipe in tried if tried[recipe].ratio <= 1), key=lambda recipe: tried[recipe].bytes)
    assert best.grids == {(str(place), FLOAT) for place in range(1, 20)} and len(tried) <= 3


def test_a_cure_is_undone_when_the_layer_that_needed_it_is_left_out():
    def probe(recipe):
        return Result(*[(0.6 if recipe.reduce_range else 0.4) + (recipe.calibration == "minmax")] * 2, 100)

    plain, cures = recipes.Recipe("static"), {"per_channel": True, "calibration": "percentile:99.999"}
    best = replace(plain, **cures, reduce_range=True, grids=frozenset({("first", FLOAT)}))
    assert without_needless_cures(best, plain, probe) == replace(plain, **cures)


@pytest.mark.parametrize("seed", range(5))
def test_every_rung_is_the_most_accurate_choice_of_its_size(seed):
    rng, grids = np.random.default_rng(seed), (Grid(4, 32), Grid(4, 64), Grid(4, 16), Grid(8, 64), FLOAT)
    layers = [Layer(str(place), (), (64, int(rng.integers(1, 50))), grids) for place in range(4)]
    effects = {(x.weight, grid): rng.random() * grid.block / 2**grid.bits for x in layers for grid in grids[:-1]}
    every = [
        (sum(x.bytes_on(grid) for x, grid in pairs), sum(effects.get((x.weight, grid), 0) for x, grid in pairs))
        for pairs in (list(zip(layers, choice, strict=True)) for choice in itertools.product(grids, repeat=4))
    ]
    rungs = ladder(coarsest(Recipe("blocks", 4), layers, effects), layers, effects, least=0)
    for rung in rungs:
        assert rung.noise == pytest.approx(min(noise for size, noise in every if size <= rung.bytes))
    sizes = {rung.recipe: rung.bytes + 500 for rung in rungs}
    assert [highest_within(rungs, sizes.get, size, overhead=400) for size in sizes.values()] == rungs
