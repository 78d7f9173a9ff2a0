import json
import shlex

import numpy as np
import onnx
import pytest

from bisect_prec.report import Report

from ..models import normal, parse, rms_norm, save

SQUARE = "g (float[2] x) => (float[2] y) { y = Mul(x, x) }"
HALF = ("--precision", "float16")


@pytest.fixture
def hunt(cli, tmp_path):
    def call(model, *flags):
        onnx.save(parse(model) if isinstance(model, str) else model, tmp_path / "model.onnx")
        done = cli("hunt", tmp_path / "model.onnx", *flags, "--json", tmp_path / "hunt.json")
        return done, None if done.err else json.loads((tmp_path / "hunt.json").read_text())

    return call


@pytest.fixture
def replay(cli, tmp_path):
    def call(command):
        cli(*shlex.split(command)[1:], "--json", tmp_path / "replay.json")
        return json.loads((tmp_path / "replay.json").read_text())

    return call


def drawn(seed, low, high, size=2):
    return np.random.default_rng(seed).uniform(low, high, size).astype(np.float32)


def test_finds_exactly_the_seeds_that_overflow_and_bisects_one(hunt, replay, tmp_path):
    done, result = hunt(SQUARE, *HALF, "--val-range", "[0,270]", "--seed", 5, "--seeds", 60)
    with np.errstate(over="ignore"):
        overflowing = [s for s in range(5, 65) if np.isinf(drawn(s, 0, 270).astype(np.float16) ** 2).any()]
    seeds = result["hunt"]["seeds"]
    assert done.code == 1 and 0 < len(overflowing) < 30
    assert seeds["failing"] == overflowing and seeds["failure_rate"] == len(overflowing) / 60
    assert f"{len(overflowing)} of 60 seeds failed" in done.words and "Last bit" not in done.out
    assert Report.load(tmp_path / "hunt.json").culprit.cause == "overflow"
    assert result["hunt"]["replay"]["seed"] in done.out
    assert replay(result["hunt"]["replay"]["seed"])["outputs"] == result["outputs"]


NOISY = "g (float[8] x) => (float[8] y) { r = RandomNormalLike(x) s = Add(x, r) y = Exp(s) }"
PRODUCT = parse("g (float[N, 8] x) => (float[N, 4] y) { h = MatMul(x, w) y = Tanh(h) }", w=normal(8, 4))


@pytest.mark.parametrize(
    "model, flags",
    [
        (NOISY, (*HALF, "--rtol", 1e-3, "--atol", 0)),
        (
            PRODUCT,
            ("--precision", "int8", "--input-shapes", "x:[2,8]", "--val-range", "x:[-1,1]", "--metric", "l2:0.01"),
        ),
        (PRODUCT, ("--deployed", "--rtol", 1e-8, "--atol", 0)),
    ],
    ids=["random operator", "int8", "deployed"],
)
def test_both_replays_give_the_worst_element_that_the_search_saw(hunt, replay, tmp_path, model, flags):
    done, result = hunt(model, *flags, "--seeds", 20, "--push", 40, "--save-pushed", tmp_path / "pushed.npz")
    figures = result["hunt"]
    assert done.code == 1 and figures["bisected"] == "seed" and figures["seeds"]["worst"]["seed"] != 0
    assert figures["pushed"]["worst"]["ratio"] > figures["seeds"]["worst"]["ratio"]
    assert replay(figures["replay"]["seed"])["outputs"] == [figures["seeds"]["worst"]["output"]]
    assert replay(figures["replay"]["pushed"])["outputs"] == [figures["pushed"]["worst"]["output"]]


SUM_OF_SQUARES = "g (float[32] x) => (float[1] y) { y = ReduceSumSquare(x) }"


def test_pushing_finds_an_overflow_that_no_seed_does(hunt, tmp_path):
    flags = (*HALF, "--val-range", "[-50.1,50.1]", "--seeds", 30, "--push", 600)
    done, result = hunt(SUM_OF_SQUARES, *flags, "--save-pushed", tmp_path / "pushed.npz")
    x = np.load(tmp_path / "pushed.npz")["x"].astype(np.float64)
    assert np.abs(x).max() <= 50.1 and np.square(x).sum() > 65504
    assert done.code == 1 and result["hunt"]["seeds"]["failing"] == [] and result["hunt"]["bisected"] == "pushed"
    assert result["culprit"]["cause"] == "overflow"
    assert "None of 30 seeds failed in float16, but an input pushed further" in done.words

    unsaved, _ = hunt(SUM_OF_SQUARES, *flags)
    assert unsaved.code == 1 and "No seed gives this input. Add --save-pushed" in unsaved.words


def test_pushing_does_not_fail_a_sound_model_by_shrinking_its_output(hunt):
    model = "g (float[4, 8] x) => (float[4, 8] y) { mean = ReduceMean<axes = [1]>(x) y = Sub(x, mean) }"
    done, result = hunt(model, "--seeds", 5, "--push", 600)
    assert done.code == 0 and result["hunt"]["pushed"]["tried"] == 600


def test_pushed_integers_stay_in_their_range(hunt, tmp_path):
    model = "g (int64[4] n) => (float[4] y) { x = Cast<to = 1>(n) y = Sqrt(x) }"
    hunt(model, *HALF, "--val-range", "[3,5000]", "--seeds", 3, "--push", 80, "--save-pushed", tmp_path / "pushed.npz")
    n = np.load(tmp_path / "pushed.npz")["n"]
    assert n.dtype == np.int64 and n.min() >= 3 and n.max() <= 5000


def test_says_when_the_failures_are_one_ulp(hunt):
    tight = (*HALF, "--rtol", 1e-4, "--atol", 1e-4, "--seeds", 30, "--push", 0)
    done, _ = hunt("g (float[2] x) => (float[2] y) { y = Sqrt(x) }", *tight)
    assert done.code == 1 and "Every failure is only in the last bit" in done.words

    _, result = hunt(SQUARE, *tight)
    count = 0
    for seed in result["hunt"]["seeds"]["failing"]:
        x = drawn(seed, 0, 1)
        exact = x.astype(np.float64) ** 2
        error = np.abs(x.astype(np.float16) ** 2 - exact)
        count += (error <= np.maximum(np.spacing(exact.astype(np.float16)), 1e-4 + 1e-4 * exact)).all()
    assert result["hunt"]["seeds"]["one_ulp"] == count < len(result["hunt"]["seeds"]["failing"])


def test_a_sound_model_passes(hunt):
    done, result = hunt(rms_norm()[0], "--val-range", "[-2,2]", "--seeds", 50, "--push", 100)
    assert done.code == 0 and result["verdict"] == "pass" and result["culprit"] is None
    assert "None of 50 seeds failed" in done.words


def test_seeds_that_are_nan_in_float64_are_no_passes(hunt):
    model = "g (float[2] x) => (float[2] y) { y = Sqrt(x) }"
    done, result = hunt(model, "--val-range", "[-0.1,1]", "--seeds", 40, "--push", 0)
    negative = [seed for seed in range(40) if drawn(seed, -0.1, 1).min() < 0]
    assert done.code == 2 and result["verdict"] == "inconclusive"
    assert result["hunt"]["seeds"]["undefined"] == negative and "y (Sqrt) makes NaN" in done.words

    done, result = hunt(model, "--val-range", "[-2,-1]", "--seeds", 3)
    assert done.code == 2 and result["hunt"]["seeds"]["failure_rate"] is None and "nothing was tested" in done.words


def test_seeds_that_raise_in_float64_are_no_passes(hunt):
    model = parse("g (int64[1] i) => (float[1] y) { y = Gather(table, i) }", table=[1, 2, 3])
    done, result = hunt(model, "--val-range", "[0,3]", "--seeds", 20, "--push", 20)
    outside = [seed for seed in range(20) if np.random.default_rng(seed).integers(0, 4, 1) == 3]
    assert done.code == 2 and result["hunt"]["seeds"]["undefined"] == outside and "y (Gather) raised" in done.words

    done, _ = hunt(model, "--val-range", "[5,9]", "--seeds", 5)
    assert done.code == 2 and "no answer for any of 5 seeds" in done.err


def test_the_budget_ends_the_search(hunt):
    done, result = hunt(SQUARE, "--seeds", 10**9, "--budget", -1)
    assert result["hunt"]["seeds"]["tried"] == 1 and "--budget ended the search" in done.words
    assert "--budget" not in result["hunt"]["replay"]["seed"]


@pytest.mark.parametrize(
    "flags, message",
    [
        (("--seeds", 0), "--seeds must be at least 1"),
        (("--input-shapes", "x:[6]"), "one batch a seed"),
        (("--push", 0, "--save-pushed", "x.npz"), "nothing for --save-pushed"),
    ],
)
def test_bad_flags(hunt, flags, message):
    done, _ = hunt(SQUARE, *flags)
    assert done.code == 2 and message in done.err


def test_pushing_a_logit_to_zero_does_not_fail_a_sound_model(cli, tmp_path):
    model = parse("g (float[1, 16] x) => (float[1, 4] y) { y = MatMul(x, w) }", w=normal(16, 4, seed=1))
    path, _ = save(tmp_path, model, {})
    assert cli("hunt", path, "--val-range", "[-1,1]", "--seeds", 20, "--push", 1000).code == 0
