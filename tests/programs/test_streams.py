import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

import bisect_prec
from bisect_prec import analyze
from tests.commands import refused
from tests.models import normal, parse, save
from tests.programs.models import LEVEL, START, means, running_mean

STALLING = {"precision": "float16", "state": "next=mean", "rtol": 0.001, "atol": 0, "judge": "next"}
DATA = {"level": LEVEL, "mean": START}


@pytest.fixture(autouse=True)
def every_stream_is_long(monkeypatch):
    monkeypatch.setattr("bisect_prec.analysis.steps.survey._LONG_STREAM", 0)


def test_a_state_that_stalls_fails_at_the_step_where_a_plain_loop_does():
    exact, half = (means([LEVEL] * 16, START, dtype) for dtype in (np.float64, np.float16))
    failing = (abs(half - exact) > 0.001 * abs(exact)).any((1, 2))
    report = analyze(running_mean(), DATA, steps=16, **STALLING)
    assert [step.ratio > 1 for step in report.steps] == failing.tolist()
    assert report.first_divergent_step == failing.argmax() > 5
    errors = np.linalg.norm(half - exact, axis=(1, 2)) / np.linalg.norm(exact, axis=(1, 2))
    assert [step.l2 for step in report.steps] == pytest.approx(errors)
    assert report.culprit.node in ("old", "next")
    assert (half[-1] == half[-2]).all() and any("stalls" in note and "100% of mean" in note for note in report.notes)
    assert analyze(running_mean(), DATA, steps=1, **STALLING).verdict == "pass"


def test_samples_are_steps_that_repeat_and_the_first_state_is_zeros(cli, tmp_path):
    levels = normal(3, 4, scale=100)
    files, saved = save(tmp_path, running_mean(), {"level": levels}), tmp_path / "reference.npz"
    done = cli(*files, "--state", "next=mean", "--batch-size", 1, "--steps", 7, "--save-reference", saved)
    assert done.code == 0 and "None of the 7 steps fails" in done.words and "zeros: mean [1, 4]" in done.words
    exact = means([levels[step % 3, None] for step in range(7)], 0 * START, np.float64)
    np.testing.assert_allclose(np.load(saved)["next"], exact, rtol=1e-12)


def test_a_state_may_grow():
    model = parse("""g (float[1, 2] x, float[T, 2] seen) => (float[1, 2] y, float[U, 2] all) {
        all = Concat<axis = 0>(seen, x)
        y = ReduceL1<axes = [0]>(all)
    }""")
    data = {"x": np.float32([[1, 15000]])}
    report = analyze(model, data, state="all=seen", steps=6, precision="float16")
    assert report.first_divergent_step == 65504 // 15000
    assert (report.culprit.node, report.culprit.cause) == ("y", "overflow")


def test_a_long_stream_is_searched_in_its_first_steps_and_its_cure_is_judged_on_all():
    report = analyze(running_mean(), DATA, steps=330, **STALLING)
    assert report.culprit.node in ("old", "next") and report.culprit.iteration[0] < 100
    assert len(report.steps) == 330 and report.noise.ratio < 1
    assert any("shows the first" in note for note in report.notes)


def test_a_fault_that_shows_only_late_is_still_found():
    model = parse(
        """g (float[2] x, float[1] count) => (float[2] early, float[1] late, float[1] next) {
            next = Add(count, stride)
            shifted = Add(x, large)
            early = Sub(shifted, large)
            square = Mul(next, next)
            late = Div(next, square)
        }""",
        stride=32,
        large=2048,
    )
    # Until step 7 the square fits, and the error is that of the cancellation.
    report = analyze(model, {"x": np.float32([0.3, 0.4])}, state="next=count", steps=10, precision="float16")
    assert report.first_divergent_step == 0
    assert {fault.node for fault in report.faults} == {"shifted", "square"}


@pytest.mark.parametrize("steps", [16, 40])
def test_the_fixed_model_passes_in_a_real_loop(steps, tmp_path):
    fix = bisect_prec.fix(running_mean(), DATA, tmp_path / "fixed.onnx", steps=steps, **STALLING)
    assert {"old", "next"} <= set(fix.keep) and "y" not in fix.keep
    session, mean = onnxruntime.InferenceSession(fix.path), START
    for exact in means([LEVEL] * steps, START, np.float64):
        (mean,) = session.run(["next"], {"level": LEVEL, "mean": mean})
        np.testing.assert_allclose(mean, exact, rtol=0.001)


def test_no_nodes_cure_a_state_that_is_stored_too_narrow(tmp_path):
    path = tmp_path / "fixed.onnx"
    fix = bisect_prec.fix(running_mean(), DATA, path, narrow_io="mean", steps=16, **STALLING)
    assert fix.path is None and not path.exists()


def test_the_repro_holds_the_steps(tmp_path):
    bisect_prec.save_repro(running_mean(), DATA, tmp_path / "repro", steps=16, **STALLING)
    expected = np.load(tmp_path / "repro/expected.npz")["next/steps"]
    np.testing.assert_allclose(expected[:, 0, 0], means([LEVEL] * 16, START, np.float64)[:, 0, 0])
    assert subprocess.run([sys.executable, tmp_path / "repro/repro.py"], capture_output=True).returncode == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--state mean=next", ["input first", "--state next=mean"]),
        ("--state nxt=mean", ["does not name", "level (float32 [N, 4])", "--state next=mean"]),
        ("--state total=mean", ["total (float32 [N, 1]) does not fit", "--state next=mean"]),
        ("--state next=mean --state y=mean", ["from both"]),
        ("--steps 3", ["needs a state", "--state next=mean"]),
        ("--state next=mean --steps 0", ["at least 1"]),
        ("--state next=mean --scheduler here", ["--state does not work with --scheduler"]),
        ("--decode 3", ["no input input_ids", "level, mean", "next=mean"]),
    ],
)
def test_bad_input(flags, words, cli, tmp_path):
    model = running_mean("y = Sub(level, next) total = ReduceMean<axes = [1]>(y)")
    model.graph.output.extend(parse("g () => (float[N, 1] total) {}").graph.output)
    refused(cli(*save(tmp_path, model, DATA), *flags.split()), *words)


@pytest.mark.parametrize("metric", [(), "l2:0.03"])
def test_good_steps_do_not_dilute_a_bad_one(metric):
    """Near 256, float16 is 0.25 apart, which is noise of 0.25 / sqrt(12) = 7% on values near 1."""
    model = parse(
        """g (float[1, 256] x, float[1, 1] far, float[1, 1] s) => (float[1, 256] y, float[1, 1] t) {
            up = Add(x, far) y = Sub(up, far) t = Neg(s)
        }"""
    )
    steps = [{"x": normal(1, 256, seed=step), "far": np.float32([[260 if step == 19 else 0]])} for step in range(20)]
    report = analyze(model, steps, precision="float16", state="t=s", judge="y", metric=metric)
    assert (report.verdict, report.first_divergent_step, report.culprit.node) == ("fail", 19, "up")
    assert report.outputs[0].ratio == pytest.approx(0.25 / 12**0.5 / 0.03, rel=0.15)
