"""Whole data sets: batches, failing rows and symptoms."""

import os
import signal
import threading
from dataclasses import replace

import numpy as np
import pytest

from bisect_prec import InputError, analyze
from bisect_prec.api import open_analysis
from bisect_prec.settings import Settings
from tests.faults import HALF
from tests.models import normal, parse, save

LIMITS = {"rtol": 1e-3, "atol": 1e-3}


def log_odds(rows="N"):
    body = "u = Div(x, top) rest = Sub(one, u) odds = Div(u, rest) y = Log(odds)"
    return parse(f"g (float[{rows}, 2] x) => (float[{rows}, 2] y) {{ {body} }}", top=128, one=1)


def with_a_tail(rows):
    rng = np.random.default_rng(0)
    x = rng.uniform(10, 100, (rows, 2))
    tail = rng.choice(rows, rows // 25, replace=False)
    x[tail, 1] = 128 - 10.0 ** rng.uniform(-4.5, -2, len(tail))
    return x


def failing_by_numpy(x):
    def run(x):
        return np.log(x / 128 / (1 - x / 128))

    return np.flatnonzero(~np.isclose(run(x.astype(np.float32)), run(x), **LIMITS).all(1))


@pytest.mark.parametrize(
    ("fixed", "batch_size"), [("N", None), ("N", 64), ("N", 1), (1, None), (64, None), (500, None)]
)
def test_the_failing_rows_and_the_symptoms_do_not_depend_on_the_batching(fixed, batch_size, cli, tmp_path):
    x = with_a_tail(403)
    expected = failing_by_numpy(x)
    files = save(tmp_path, log_odds(fixed), {"x": x})
    flags = ["--rtol", "1e-3", "--atol", "1e-3", *(["--batch-size", batch_size] if batch_size else [])]
    done = cli(*files, *flags, "--save-symptoms", tmp_path / "s.npz", "--save-reference", tmp_path / "r.npz")
    assert f"{len(expected)} of 403 fail" in done.words and 0 < len(expected) < 16
    np.testing.assert_array_equal(np.load(tmp_path / "s.npz")["x"], x[expected])
    np.testing.assert_allclose(np.load(tmp_path / "r.npz")["y"], np.log(x / (128 - x)), rtol=1e-8)
    assert f"All {len(expected)} fail" in cli(files[0], tmp_path / "s.npz", *flags).words


@pytest.mark.parametrize("options", [{}, {"metric": ["absolute:1e-3", "quantile:1e-4"]}, {"metric": ["l2:1e-5"]}])
def test_default_sizes_and_ranks_come_from_all_the_data_not_from_each_batch(options):
    x = with_a_tail(2000)
    whole, streamed = (analyze(log_odds(), x, batch_size=size, **options) for size in (None, 7))
    assert whole.verdict == "fail" and whole.failing_rows == streamed.failing_rows
    assert streamed.outputs[0].ratio == pytest.approx(whole.outputs[0].ratio)
    assert (streamed.outputs[0].worst, streamed.culprit.node) == (whole.outputs[0].worst, "u")


@pytest.mark.slow
def test_many_rows_are_streamed_without_being_asked():
    x = with_a_tail(300_000)
    report = analyze(log_odds(), x, **LIMITS)
    assert "batches was judged" in report.notes[0]
    assert report.failing_rows == tuple(failing_by_numpy(x))


@pytest.mark.parametrize(
    "mixing",
    ["m = ReduceMean<axes = [0]>(e) y = Sub(e, m)", "m = ReduceMax(e) y = Div(e, m)", "y = CumSum(e, zero)",
     "y = CumSum<reverse = 1>(e, zero)", "y = Transpose(e)", "y = Softmax<axis = 0>(e)"],
)  # fmt: skip
@pytest.mark.parametrize("rows", [2, 5])
def test_no_rows_are_claimed_where_the_model_mixes_them(mixing, rows):
    model = parse(f"g (float[N, N] x) => (float[N, N] y) {{ e = Exp(x) {mixing} }}", zero=np.array(0))
    assert analyze(model, normal(rows, rows), precision="float16", rtol=1e-6).failing_rows is None


def test_strict_sees_a_crossing_that_heals_in_any_batch():
    model = parse("g (float[1, 2] x) => (float[1, 2] y) { square = Mul(x, x) y = Tanh(square) }")
    x = np.float32([[0.3, 0.7], [0.6, 0.9], [300, 300], [0.1, 0.4]])
    report = analyze(model, x, strict=True, **HALF)
    assert (report.verdict, report.culprit.node) == ("fail", "square") and "from row 2" in report.notes[-1]
    assert analyze(model, x[:2], strict=True, **HALF).verdict == "pass"


def test_a_fixed_batch_that_mixes_rows_is_not_filled_up():
    model = parse("g (float[4, 2] x) => (float[4, 2] y) { y = Softmax<axis = 0>(x) }")
    with pytest.raises(InputError, match="mixes its rows"):
        analyze(model, normal(6, 2))


@pytest.mark.parametrize("batch_size", [None, 2])
def test_rows_with_different_culprits_are_told_apart(batch_size):
    model = parse(
        "g (float[N, 1] a, float[N, 1] b) => (float[N, 1] y) "
        "{ s = Mul(a, a) r = Sqrt(s) e = Exp(b) l = Log(e) y = Add(r, l) }"
    )
    feeds = {"a": np.float32([[1], [300], [2], [400], [1]]), "b": np.float32([[1], [1], [2], [1], [20]])}
    report = analyze(model, feeds, batch_size=batch_size, **HALF)
    assert {group.node: group.rows for group in report.row_groups} == {"s": (1, 3), "e": (4,)}


@pytest.mark.slow
def test_a_dask_cluster_gives_the_local_report_also_when_a_worker_is_lost():
    distributed = pytest.importorskip("distributed")
    x, settings = with_a_tail(1500), Settings(batch_size=25, **LIMITS)
    local = open_analysis(log_odds(), x, settings).report
    with (
        distributed.LocalCluster(2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        remote = replace(settings, scheduler=cluster.scheduler_address)
        assert replace(open_analysis(log_odds(), x, remote).report, setup=local.setup) == local

        victim, lost = min(client.run(os.getpid).values()), threading.Event()

        def kill_one_midway(stage, done, total):
            if stage == "Screening batches" and done == 20:
                os.kill(victim, signal.SIGKILL)
                lost.set()

        assert replace(open_analysis(log_odds(), x, remote, kill_one_midway).report, setup=local.setup) == local
        assert lost.is_set()
