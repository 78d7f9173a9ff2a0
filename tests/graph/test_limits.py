"""What is too large is refused before it is allocated, and few files are open at once."""

import json
import zipfile

import numpy as np
import onnx
import pytest

from bisect_prec import InputError, analyze
from bisect_prec.backends.provider import deployed
from bisect_prec.errors import CannotProbe
from bisect_prec.graph.load import load_model
from bisect_prec.graph.sizes import expected_elements
from tests.commands import limited
from tests.models import loop, normal, parse, rms_norm, save

pytestmark = pytest.mark.slow

pytest.importorskip("resource")

CANCELS = "g (float[64] x) => (float[64] y) { high = Add(x, far) low = Sub(high, far) y = Neg(low) }"


def on_a_column(body, rows=60_000, **weights):
    model = parse(f"g (float[N, 1] x) => (float[M, K] y) {{ t = Transpose(x) {body} }}", **weights)
    return model, {"x": normal(rows, 1)}


def doublings(count):
    return "v0 = Neg(x)" + "".join(f" v{i + 1} = Concat<axis = 0>(v{i}, v{i})" for i in range(count))


@pytest.mark.parametrize(
    "body",
    [
        "y = Mul(x, t)",
        "y = Gemm(x, t)",
        'y = Einsum<equation = "ij,jk->ik">(x, t)',
        "b = GreaterOrEqual(x, t) y = Cast<to = 1>(b)",
        "u = Unsqueeze(x, axes) y = Conv<pads = [30000, 30000, 30000, 30000]>(u, kernel)",
        "y = Expand(x, shape)",
        "y = Range(zero, far, step)",
        'y = Resize(x, "", scales)',
    ],
)
def test_every_operator_is_refused_before_it_allocates(body, tmp_path):
    weights = {"axes": np.array([0, 1]), "kernel": normal(1, 1, 1, 1), "shape": np.array([60_000] * 2)}
    model, feeds = on_a_column(body, **weights, zero=0, far=1e9, step=0.25, scales=[60_000, 1])
    done = limited(*save(tmp_path, model, feeds))
    assert done.code == 2 and "over the limit of 1,000,000,000" in done.err and "--max-elements" in done.err


def test_what_shape_inference_cannot_foresee_is_refused_afterwards():
    model, feeds = on_a_column("y = com.microsoft.FusedMatMul(x, t)", rows=20)
    with pytest.raises(InputError, match="400 elements, over the limit of 399"):
        analyze(model, feeds, max_elements=399)


def test_a_size_follows_the_values_that_it_depends_on():
    model = load_model(parse("g (int64[2] shape) => (float[N, M] y) { y = ConstantOfShape(shape) }"))
    assert [expected_elements(model.nodes[0], [np.array([n, 3])], model) for n in (2, 10**9)] == [6, 3 * 10**9]


def within_the_flag_but_not_in_memory(folder):
    return save(folder, *on_a_column("y = Mul(x, t)", rows=20_000)), "GB of memory"


def repeated_concat(folder):
    return save(folder, *on_a_column(doublings(40) + " y = Neg(v40)", rows=1)), "GB of memory"


def many_large_tensors(folder):
    copies = [f"v{i}" for i in range(200)]
    body = "".join(f"{name} = Mul(x, t) " for name in copies) + f"y = Sum({', '.join(copies)})"
    return save(folder, *on_a_column(body, rows=2000)), "GB of memory"


def gathering_loop(folder):
    body = "b (int64 i, bool go) => (bool on, float[N, N] z) { on = Identity(go) z = Mul(x, t) }"
    model, feeds = on_a_column(f'y = Loop(trips, "") <body = {body}>', rows=500, trips=np.array(50_000))
    return save(folder, model, feeds), "GB of memory"


def doubling_functions(folder):
    header = '<domain: "local", opset_import: ["" : 17, "local" : 1]>'
    text = f"g (float[1] x) => (float[1] y) {{ y = local.f22(x) }} {header} f0 (a) => (b) {{ b = Neg(a) }}"
    text += "".join(f"{header} f{i + 1} (a) => (c) {{ b = local.f{i}(a) c = local.f{i}(b) }}" for i in range(22))
    return save(folder, parse(text), {"x": normal(1)}), "8,388,607 calls, over the limit of 100,000"


def huge_archive(folder):
    model, data = save(folder, *rms_norm())
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive, archive.open("x.npy", "w") as stream:
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (2**30, 16)})
        stream.write(bytes(1 << 20))
    return (model, data), "--max-elements"


def long_loop(folder):
    return save(folder, loop("next = Neg(h)", trips=2**62), {"x": normal(4)}), "--max-iterations"


def deep_nesting(folder):
    body = "v0 = Neg(x)"
    for level in range(1, 27):
        branches = (
            f"then_branch = t () => (float[1] v{level - 1}) {{ {body} }}, else_branch = e () => (float[1] w) "
            f"{{ w = Abs(x) }}"
        )
        body = f"v{level} = If(yes) <{branches}>"
    model = parse(f"g (float[1] x) => (float[1] v26) {{ {body} }}", yes=np.array(True))
    return save(folder, model, {"x": normal(1)}), "--max-depth"


@pytest.mark.parametrize(
    "make",
    [
        *(within_the_flag_but_not_in_memory, repeated_concat, many_large_tensors, gathering_loop),
        *(doubling_functions, huge_archive, long_loop, deep_nesting),
    ],
)
def test_a_limit_is_named_with_its_flag_before_memory_runs_out(make, tmp_path):
    files, words = make(tmp_path)
    done = limited(*files)
    assert done.code == 2 and words in done.err and "--max-" in done.err, done.err


def test_each_limit_can_be_moved(cli, tmp_path):
    assert cli(*deep_nesting(tmp_path)[0], "--max-depth", 30).code == 0
    files = save(tmp_path, loop("next = Neg(h)", trips=12), {"x": normal(4)})
    assert [cli(*files, "--max-iterations", limit).code for limit in (11, 12)] == [2, 0]
    assert [cli(*files, "--max-elements", limit).code for limit in (3, 4)] == [2, 0]


def test_300_samples_with_256_files(tmp_path):
    onnx.save(
        parse("g (float[N, K] x) => (float[N] y) { y = ReduceSumSquare<axes = [1], keepdims = 0>(x) }"), tmp_path / "m"
    )
    (tmp_path / "samples").mkdir()
    for position in range(300):
        np.save(tmp_path / f"samples/{position}.npy", np.full((1, 1 << 14), 3 if position == 290 else 0.5, "f4"))
    done = limited(tmp_path / "m", tmp_path / "samples", "--precision", "float16", "--json", "/dev/stdout")
    assert json.loads(done.out)["failing_rows"] == [290]


def test_300_weights_with_256_files_skip_no_probe(tmp_path):
    steps = [f"v{i + 1} = Add(v{i}, w{i})" for i in range(300)]
    steps[290] = "high = Add(v290, far) v291 = Sub(high, far)"
    weights = {f"w{i}": normal(1 << 14, seed=i) for i in range(300)}
    model = parse(f"g (float[16384] v0) => (float[16384] v300) {{ {' '.join(steps)} }}", **weights, far=1e9)
    done = limited(*save(tmp_path, model, {"v0": normal(1 << 14)}), "--deployed", "--json", "/dev/stdout")
    report = json.loads(done.out)
    assert report["culprit"]["node"] == "high" and all(probe["verdict"] != "skipped" for probe in report["probes"])


def test_a_result_that_rests_on_prefixes_that_do_not_load_says_so(cli, tmp_path, monkeypatch):
    files = save(tmp_path, parse(CANCELS, far=1e9), {"x": normal(64)})

    def refused(*_):
        raise CannotProbe("too many open files")

    assert "load alone" not in cli(*files, "--deployed").words
    monkeypatch.setattr(deployed, "exported", refused)
    done = cli(*files, "--deployed")
    assert done.code == 1 and "does not load alone (too many open files)" in done.words
