"""Every backend, program, oracle and action together, on one planted fault: a square that overflows float16."""

import itertools
import subprocess
import sys
from dataclasses import fields
from typing import get_type_hints

import numpy as np
import onnx
import pytest

from bisect_prec import InputError, analyze, fix, save_repro
from bisect_prec.settings import Options, Settings
from tests.models import normal, parse
from tests.programs.models import PROMPT, decoder, decoder_weights, greedy

SQUARING = {"square", "mean"}


def norm(stream):
    """An RMS norm of the input plus a state, which the stream updates. Returns the model, its data and its truth."""
    w, x = normal(16, 16, seed=1, scale=0.25), normal(12, 16)
    x[7, 3] = 300
    model = parse(
        """g (float[N, 16] x, float[N, 16] state) => (float[N, 16] y, float[N, 16] next) {
            joined = Add(x, state)
            square = Mul(joined, joined)
            mean = ReduceMean<axes = [-1]>(square)
            root = Sqrt(mean)
            next = Div(joined, root)
            y = MatMul(next, w)
        }""",
        w=w,
    )
    state, rows = np.zeros(16), []
    for row in np.float64(x):
        joined = row + state
        rows.append(joined / np.sqrt(np.mean(joined**2)))
        state = rows[-1] if stream else state
    return model, {"x": x} if stream else {"x": x, "state": 0 * x}, {"y": np.array(rows) @ w}


def decoding():
    weights = decoder_weights(outlier=300)
    return decoder(weights), {"input_ids": np.array([PROMPT])}, {"logits": greedy(weights, PROMPT, 3)}


PROGRAMS = {
    "once": (lambda: norm(stream=False), {}),
    "stream": (lambda: norm(stream=True), {"state": "next=state", "batch_size": 1}),
    "decoding": (decoding, {"decode": 3}),
}
# The CPU provider computes float16 in float32, so it is in the tests of its own below.
BACKENDS = {"emulated": {}, "target": {"target": "webgpu"}, "provider": None}
CELLS = [
    pytest.param(backend, program, marks=[pytest.mark.slow] if backend == "provider" else [])
    for backend, program in itertools.product(BACKENDS, PROGRAMS)
]


@pytest.fixture
def cell(request, tmp_path):
    """For a backend and a program: the model's path, the data, the truth and the options."""

    def make(backend, program):
        build, options = PROGRAMS[program]
        model, data, truth = build()
        onnx.save(model, tmp_path / "model.onnx")
        kernels = request.getfixturevalue("webgpu") if backend == "provider" else BACKENDS[backend]
        return tmp_path / "model.onnx", data, truth, options | kernels

    return make


def in_float16(path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(path), keep_io_types=True), path.with_name("half.onnx"))
    return path.with_name("half.onnx")


@pytest.mark.parametrize("oracle", ["float64", "original", "library"])
@pytest.mark.parametrize(("backend", "program"), CELLS)
def test_the_fault_is_found_with_the_shares_of_the_rest(backend, program, oracle, cell):
    path, data, truth, options = cell(backend, program)
    if oracle == "original":
        report = analyze(in_float16(path), data, reference=str(path), **options)
    else:
        report = analyze(path, data, precision="float16", truth=truth if oracle == "library" else None, **options)
    assert report.verdict == "fail" and [(fault.node, fault.cause) for fault in report.faults] == [
        ("square", "overflow")
    ]
    assert report.noise.ratio < 1 and sum(node.share or 0 for node in report.nodes) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("rewrite", [False, True])
@pytest.mark.parametrize(("backend", "program"), CELLS)
def test_a_written_file_analysed_again_has_the_figure_that_fix_gave(backend, program, rewrite, cell, tmp_path):
    path, data, _, options = cell(backend, program)
    result = fix(path, data, tmp_path / "out.onnx", precision="float16", rewrite=rewrite, metric="l2:0.03", **options)
    assert bool(result.rewrites) if rewrite else set(result.keep) >= SQUARING
    again = analyze(result.path, data, reference=str(path), metric="l2:0.03", **options)
    assert again.verdict == "pass" and max(o.ratio for o in again.outputs) == pytest.approx(
        result.ratio_after, rel=0.02
    )


@pytest.mark.parametrize(("backend", "program"), CELLS)
def test_the_repro_fails_on_plain_onnxruntime(backend, program, cell, tmp_path):
    path, data, _, options = cell(backend, program)
    saved = save_repro(path, data, tmp_path / "repro", precision="float16", **options)
    done = subprocess.run([sys.executable, saved.folder / "repro.py"], capture_output=True, text=True)
    assert "square" in saved.nodes and done.returncode == 1 and "FAIL" in done.stdout


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("scheme", ["static", "dynamic"])
def test_a_quantised_file_analysed_again_has_the_figure_that_fix_gave(program, scheme, cell, tmp_path):
    path, data, _, options = cell("emulated", program)
    data, options = (
        ({"input_ids": np.arange(12).reshape(4, 3)} if program == "decoding" else data),
        options | {"metric": "l2:0.9"},
    )
    result = fix(path, data, tmp_path / "out.onnx", precision="int8", scheme=scheme, **options)
    again = analyze(result.path, data, reference=str(path), deployed=True, **options)
    assert result.quantized.share > 0.2 and max(o.ratio for o in again.outputs) == pytest.approx(
        result.ratio_after, rel=0.02
    )


@pytest.mark.parametrize("program", PROGRAMS)
def test_simulated_int8_is_calibrated_on_every_call(program, cell):
    path, data, _, options = cell("emulated", program)
    report = analyze(path, data, precision="int8", **options)
    grids = [grid for node in report.nodes for grid in node.quantization]
    assert (
        max(grid.high for grid in grids) == pytest.approx(300**2, rel=0.05) and report.culprit.cause == "quantization"
    )


@pytest.mark.parametrize("program", ["once", "stream"])
def test_another_implementation_gets_faults_and_causes(program, cell, tmp_path):
    path, data, _, options = cell("emulated", program)
    np.save(tmp_path / "w.npy", normal(16, 16, seed=1, scale=0.25))
    (tmp_path / "other.py").write_text(f"""
import numpy as np
def run(x, state):
    with np.errstate(all="ignore"):
        joined = x.astype("f2") + state.astype("f2")
        square = joined * joined
        mean = square.astype("f4").mean(-1, keepdims=True).astype("f2")
        next = joined / np.sqrt(mean)
        y = (next.astype("f4") @ np.load({str(tmp_path / "w.npy")!r}).astype("f2")).astype("f2")
    return dict(joined=joined, square=square, mean=mean, next=next, y=y)
""")
    report = analyze(path, data, precision="float16", against=f"{tmp_path / 'other.py'}:run", **options)
    assert [(fault.node, fault.cause) for fault in report.faults] == [("square", "overflow")]
    assert report.noise.ratio < 1 and sum(node.share or 0 for node in report.nodes) == pytest.approx(1)
    assert report.first_divergent_step == (7 if program == "stream" else None)


def test_a_mask_leaves_out_positions_of_every_step():
    model = parse(
        "g (float[N, 4] x, int64[N] live, float[N, 4] s) => (float[N, 4] y, float[N, 4] t) { y = Mul(x, x) t = Neg(s) }"
    )
    steps = [{"x": np.float32([[1, 2, 3, 4], [300, 1, 1, 1]]), "live": np.array([1, 0])}] * 3
    options = {"precision": "float16", "state": "t=s", "judge": "y"}
    assert analyze(model, steps, **options).verdict == "fail"
    assert analyze(model, steps, mask="live", **options).verdict == "pass"


def test_the_cpu_session_finds_both_faults_that_single_kernels_do():
    lift = "up{0} = Add({1}, far) down{0} = Sub(up{0}, far)"
    body = f"{lift.format('', 'x')} e = Sin(x) {lift.format('_b', 'e')} y = Add(down, down_b)"
    model = parse(f"g (float[64] x) => (float[64] y) {{ {body} }}", far=3e6)
    plain, session = (analyze(model, normal(64), rank=True, deployed=deployed) for deployed in (False, True))
    assert len(session.faults) == 2 and session.faults == plain.faults and session.ranking == plain.ranking
    assert {node.provider for node in session.nodes} == {"CPU"}


@pytest.mark.parametrize(
    "options",
    [{"deployed": True, "against": "x.npz"}, {"provider": "CPU", "target": "cuda"}, {"truth": "x.npz", "strict": True}],
)
def test_what_has_no_meaning_is_refused_with_a_reason(options):
    with pytest.raises(InputError, match=r"does not work with --\w+: .{20,}\. Leave one out"):
        analyze(*norm(stream=False)[:2], **options)


def test_the_keywords_of_the_api_are_the_settings():
    assert get_type_hints(Options).keys() == {field.name for field in fields(Settings)}


def test_a_mostly_wide_model_that_fails_by_float32_s_limits_says_how_to_allow_its_float16():
    body = "half = Cast<to = 10>(x) small = Sin(half) back = Cast<to = 1>(small) y = MatMul(back, w)"
    model = parse(f"g (float[8, 64] x) => (float[8, 64] y) {{ {body} }}", w=normal(64, 64, seed=1))
    data = normal(8, 64, scale=10)
    report = analyze(model, data)
    assert report.verdict == "fail" and any("add --metric l2:0.03" in note for note in report.notes)
    assert analyze(model, data, metric="l2:0.03").verdict == "pass"
