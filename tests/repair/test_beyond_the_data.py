"""Written files on inputs that `fix` never saw. The original, in onnxruntime, says what is right."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

from bisect_prec import fix
from bisect_prec.api import open_analysis
from bisect_prec.base.numerics.formats import FLOAT16, FLOAT32
from bisect_prec.graph.convert import convert
from bisect_prec.graph.evaluate import Run
from bisect_prec.graph.limits import Limits
from bisect_prec.graph.load import load_model
from bisect_prec.graph.runtime.kernels import Kernels
from bisect_prec.graph.runtime.precision import AsStored, Mixed, Uniform
from bisect_prec.graph.runtime.rounded import RoundedKernels
from bisect_prec.repair.beyond.precautions import Precautions
from bisect_prec.repair.beyond.reach import unreached
from bisect_prec.settings import Settings
from tests.models import normal, parse, save
from tests.repair.rewriting import HALF, LOWEST, graph, padded, rewrite, untouched

ZERO, ONE, TWO = np.array(0), np.array(1), np.array(2)
NUMBERS = {"i0": ZERO, "i1": ONE, "i2": TWO, "zero": 0, "one": 1, "half": 0.5, "last": np.array([-1])}
MASK = "d = Sub(one, keep); m = Mul(d, c)"
LENGTH = "s = Shape(x); t = Gather(s, i1)"


def assert_agrees(written, model, feeds):
    """Each node runs in a session of its own, so that it really rounds."""
    engine = RoundedKernels(Kernels(written), AsStored(written))
    outputs = Run(written, dict(feeds)).finish(lambda node: engine).values()
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for got, right in zip(outputs, expected, strict=True):
        assert got.shape == right.shape
        assert np.linalg.norm(got - right) <= 0.01 * np.linalg.norm(right)


def narrowed(model, feeds, other, rewritten=None):
    """The nodes that the precautions keep wide. With no others, the model must be right on the other data."""
    loaded = rewritten or load_model(model, Limits())
    precautions = Precautions(loaded, FLOAT16, feeds)
    precision = Mixed(Uniform(FLOAT16), Uniform(FLOAT32), precautions.wide)
    assert_agrees(convert(loaded, precision, True, saturated=precautions.saturated), model, other)
    return " ".join(precautions.wide)


def shipped(model, feeds, other, folder):
    result = fix(model, feeds, folder / "out.onnx", precision="float16")
    assert_agrees(load_model(folder / "out.onnx", Limits()), model, other)
    return result


def constants_of(result):
    return {constant.name for each in result.rewrites for constant in each.constants}


def sequence(body):
    inputs = "float[N, T] x, int64[N, T] mask, int64[N, T] positions"
    return parse(f"g ({inputs}) => (float[N, K] y) {{ {body.replace(';', '')} }}", **NUMBERS)


def tokens(length):
    mask = np.ones((2, length), np.int64)
    return {"x": normal(2, length), "mask": mask, "positions": mask.cumsum(1)}


@pytest.mark.parametrize(
    ("body", "length", "keep"),
    [
        (f"{LENGTH}; f = Cast<to = 1>(t); p = Range(zero, f, one); w = Sin(p); y = Mul(x, w)", 2049, "f p w"),
        (
            f"{LENGTH}; r = Range(i0, t, i1); p = Cast<to = 1>(r); a = Mul(p, half); w = Cos(a); y = Add(x, w)",
            4096,
            "p a w",
        ),
        (f"{LENGTH}; f = Cast<to = 1>(t); m = ReduceMax<axes = [1]>(x); y = Div(m, f)", 66_000, "f y"),
        (f"{LENGTH}; f = Cast<to = 1>(t); r = Reciprocal(f); y = Mul(x, r)", 66_000, "f r y"),
        ("m = Cast<to = 1>(mask); p = CumSum(m, i1); w = Sin(p); y = Mul(x, w)", 4096, "m p w"),
        ("p = Cast<to = 1>(positions); a = Mul(p, half); w = Sin(a); y = Mul(x, w)", 4096, "p a w"),
        (f"{LENGTH}; r = Range(i0, t, i1); p = Cast<to = 1>(r); a = Add(x, p); y = Softmax(a)", 4096, "p a y"),
        (
            "m = Cast<to = 1>(mask); n = ReduceSum(m, last); e = Sub(n, one); i = Cast<to = 7>(e); "
            "y = GatherElements<axis = 1>(x, i)",
            4099,
            "m n e i",
        ),
    ],
)
def test_lengths_and_positions_stay_exact(body, length, keep):
    assert narrowed(sequence(body), tokens(16), tokens(length)) == keep


def test_a_counter_in_a_loop_of_any_length_stays_exact():
    body = "b (int64 i, bool on, float p) => (bool again, float q) { again = Identity(on) q = Add(p, one) }"
    model = parse(f"g (int64 n, bool go) => (float y) {{ y = Loop<body = {body}>(n, go, start) }}", one=1, start=2040)
    go = {"go": np.array(True)}
    assert narrowed(model, go | {"n": TWO}, go | {"n": np.array(60)}) == "q"


@pytest.mark.parametrize(("bound", "keep"), [(1e6, "c y"), (-LOWEST, "")])
def test_a_bound_that_an_input_can_reach_stays(bound, keep):
    feeds = {"x": np.array([2, 30], np.float32)}
    model = graph("c = Clip(x, one, bound); y = Log(c)", feeds, one=1, bound=bound)
    assert narrowed(model, feeds, {"x": feeds["x"] * (1e5 if keep else 1e3)}) == keep


def test_fix_keeps_positions_wide_and_says_why(tmp_path):
    model = sequence("p = Cast<to = 1>(positions); w = Sin(p); y = Mul(x, w)")
    result = shipped(model, tokens(16), tokens(4096), tmp_path)
    assert result.keep == result.required == ("p", "w")
    assert "counts exactly only up to 2,048: p, w." in result.notes[0]


@pytest.mark.parametrize(
    ("shape", "body", "wide"),
    [
        ("N, T, 64", "s = Shape(x); t = Gather(s, i2)", []),
        ("2, 8, 64", LENGTH, []),
        ("N, T, 64", LENGTH, ["f", "r"]),
    ],
)
def test_the_root_of_a_size_widens_no_attention(shape, body, wide):
    text = f"{body.replace(';', '')} f = Cast<to = 1>(t) r = Sqrt(f) d = Div(x, r) y = Softmax(d)"
    model = load_model(parse(f"g (float[{shape}] x) => (float[{shape}] y) {{ {text} }}", **NUMBERS), Limits())
    assert Precautions(model, FLOAT16, {"x": normal(2, 8, 64)}).wide == wide


@pytest.mark.parametrize(
    ("body", "table", "keep"),
    [
        ("y = Log(g)", [100.0, 250, 9e4, 145e3], "g y"),
        ("a = Add(g, one); b = Mul(a, small); y = Relu(b)", [100.0, 250, 9e4, 145e3], "g a b"),
        ("y = ReduceMax(g)", [100.0, 250, 1, 9e4], "g y"),
        ("f = Cast<to = 1>(g); y = Sqrt(f)", [100, 250, 90_000, 145_000], "f y"),
        ("y = Log(g)", [0.5, 0.1, 1e-9, 1e-20], "g y"),
    ],
)
def test_rows_that_the_data_never_looks_up_keep_their_values(body, table, keep):
    feeds, table = {"ids": np.array([0, 1, 1])}, np.array(table, np.float32 if isinstance(table[0], float) else int)
    model = graph(f"g = Gather(table, ids); {body}", feeds, table=table, one=1, small=0.01)
    assert narrowed(model, feeds, {"ids": np.arange(4)}) == keep


def branching(other, **weights):
    branches = (
        f"then_branch = t () => (float[N, 6] u) {{ u = Neg(x) }}, else_branch = e () => (float[N, 6] v) {{ {other} }}"
    )
    feeds = padded() | {"go": np.array(True)}
    return graph(f"y = If<{branches}>(go)", feeds, outputs="float[N, 6] y", one=1, **weights), feeds


@pytest.mark.parametrize(
    ("other", "keep"),
    [
        ("a = Abs(x); b = Mul(a, large); v = Log(b)", "b v"),
        ("d = Sub(one, keep); m = Mul(d, large); s = Sub(x, m); v = Softmax(s)", ""),
    ],
)
def test_a_branch_that_the_data_never_takes_keeps_its_constants(other, keep):
    model, feeds = branching(other, large=1e6)
    assert narrowed(model, feeds, feeds | {"go": np.array(False)}) == keep
    session = open_analysis(model, feeds, Settings(**HALF))
    assert [(each.kind, each.node, each.name) for each in unreached(session.cases())] == [
        ("branch", "y", "else_branch")
    ]


def with_an_empty_row():
    feeds = padded()
    feeds["keep"][2] = 0
    return feeds


@pytest.mark.parametrize(
    "mask",
    [
        "d = Sub(one, keep); m = Mul(d, c); s = Add(x, m)",
        "on = Cast<to = 9>(keep); s = Where(on, x, c)",
        "off = Less(keep, one); m = Where(off, c, zero); s = Add(x, m)",
    ],
)
def test_a_mask_stays_finite_for_a_row_that_only_other_data_masks_throughout(mask):
    model = graph(f"{mask}; y = Softmax(s)", padded(), one=1, zero=0, c=-1e9)
    assert narrowed(model, padded(), with_an_empty_row()) == ""


def test_so_does_a_mask_that_is_made_wide(tmp_path):
    model = graph(f"{MASK}; s = Add(x, m); y = Softmax(s)", padded(), one=1, c=-1e9)
    result = shipped(model, padded(), with_an_empty_row(), tmp_path)
    assert result.keep == ("m",) and "a row that is masked throughout" in result.notes[0]


def test_a_mask_without_a_fault_is_rewritten_to_wipe_out_large_scores():
    body = "off = Less(keep, one); m = Where(off, c, zero); s = Add(x, m); y = Softmax(s)"
    model, other = graph(body, padded(), one=1, zero=0, c=LOWEST), with_an_empty_row()
    other["x"][2] *= 100
    assert narrowed(model, padded(), other, rewrite(model, padded()).after) == ""


@pytest.mark.parametrize(
    "scores",
    [
        "b = Div(far, large); a = Sub(x, b)",
        "b = Clip(far, zero, large); e = Mul(b, small); a = Sub(x, e)",
        "b = Mul(x, large); a = Mul(b, small)",
    ],
)
def test_only_the_mask_moves(scores):
    feeds = padded() | {"x": normal(3, 6, scale=0.1), "far": np.abs(normal(3, 6))}
    model = graph(
        f"{MASK}; {scores}; s = Add(a, m); y = Softmax(s)", feeds, one=1, zero=0, c=-1e9, large=4e4, small=1e-4
    )
    result = rewrite(model, feeds)
    assert constants_of(result) == {"c"}
    assert narrowed(model, feeds, feeds | {"far": feeds["far"] * 2e4}, result.after) == ""


@pytest.mark.parametrize(
    ("body", "where"),
    [
        ("g = Gather(table, ids); s = Add(g, m); y = Softmax(s)", "on other rows of a table"),
        ("g = Mul(x, thousand); s = Add(g, m); y = Softmax(s)", "on inputs that are 8 times larger"),
        ("s = Add(x, m); top = ReduceMax<axes = [1]>(s); a = Abs(top); y = Log(a)", "with a mask of zeros"),
        (
            "y = If<then_branch = t () => (float[N, 6] u) { s = Add(x, m); u = Softmax(s) }, else_branch = e () => "
            "(float[N, 6] v) { g = Mul(x, large); a = Add(g, m); v = Softmax(a) }>(go)",
            "in the else branch of y",
        ),
    ],
)
def test_a_rewrite_that_differs_on_other_inputs_is_declined(body, where):
    feeds = padded() | {"ids": np.zeros((3, 6), np.int64), "go": np.array(True)}
    feeds["x"][1] = [0.1, 0.2, 0.3, 0.4, 3, 3]
    weights = {"one": 1, "c": LOWEST, "table": [1, 2, 3, 4, 5, 3e4], "thousand": 1024, "large": 16384}
    model = graph(f"{MASK}; {body}", feeds, outputs="float[N, K] y", **weights)
    (declined,) = untouched(model, feeds).declined
    assert declined.rule == "mask" and declined.differs.startswith(where)


def test_a_rewrite_that_differs_at_other_shapes_is_declined(monkeypatch):
    monkeypatch.setattr("bisect_prec.repair.rewrite.norms._is_shape_of", lambda *given: True)
    body = "q = Mul(x, x) m = ReduceMean<axes = [1]>(q) r = Sqrt(m) n = Shape(z) e = Expand(r, n) y = Div(x, e)"
    model = parse(f"g (float[1, 4] x, float[N, 4] z) => (float[N, 4] y) {{ {body} }}")
    feeds = {"x": normal(1, 4, scale=900), "z": normal(1, 4)}
    result = rewrite(model, feeds)
    assert result.rules == ["rescaled_root"]
    narrowed(model, feeds, feeds | {"z": normal(3, 4)}, result.after)


def test_a_region_takes_the_bounds_in_attributes_with_it():
    x, weights = normal(8, 8, scale=120), {"w": normal(8, 8, seed=1, scale=100), "v": normal(8, 8, seed=2, scale=0.01)}
    model = graph("p = MatMul(x, w); c = Clip<min = -2e5, max = 2e5>(p); y = MatMul(c, v)", {"x": x}, 10, **weights)
    result = rewrite(model, {"x": x})
    assert constants_of(result) == {"w", "v", "min of c", "max of c"}
    assert narrowed(model, {"x": x}, {"x": 7 * x}, result.after) == ""


def test_the_report_says_what_changed_and_what_was_never_reached(cli, tmp_path):
    feeds = padded() | {"ids": np.zeros((3, 6), np.int64)}
    body = f"{MASK}; g = Gather(table, ids); s = Add(g, m); p = Softmax(s); y = Add(p, tiny)"
    model = graph(body, feeds, one=1, c=LOWEST, table=[1, 2, 3e4], tiny=1e-12)
    options = ["--precision", "float16", "--rewrite", "--json", tmp_path / "fix.json"]
    words = cli("fix", *save(tmp_path, model, feeds), *options, "-o", tmp_path / "out.onnx").words
    assert "The mask rewrite changes the result on other rows of a table, with a mask that" in words
    assert "The constant c, from -3.403e38 to -65,504. The constant tiny, from 1e-12 to 0." in words
    assert "The data never reaches 2 of the 3 rows of table, so" in words
    assert json.loads((tmp_path / "fix.json").read_text())["unreached"][0]["missed"] == 2
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
