"""Reading ahead changes neither the steps, nor their order, nor where an error comes."""

import inspect
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from bisect_prec.base.numerics import parallel
from bisect_prec.base.numerics.parallel import beside, in_background
from bisect_prec.graph import lockstep
from bisect_prec.graph.evaluate import Step


def steps(sizes, made, error=None):
    for place, size in enumerate(sizes):
        made.append(place)
        yield Step((place,), None, (), [], [np.broadcast_to(0.0, size)])
    if error:
        raise error


@pytest.mark.parametrize("seed", range(20))
def test_the_same_steps_come_before_the_error(seed):
    rng = np.random.default_rng(seed)
    sizes, read = 2 ** rng.integers(rng.integers(1, 24), size=rng.integers(600)), []
    with pytest.raises(ValueError, match="last"):
        for step in lockstep.read_ahead(steps(sizes, [], ValueError("last"))):
            read.append(step.key[0])
    assert read == list(range(len(sizes)))


def test_huge_steps_are_only_one_ahead_and_stop_with_their_reader():
    made = []
    ahead = lockstep.read_ahead(steps([1 << 30] * 50, made))
    for place in range(5):
        assert next(ahead).key == (place,) and len(made) <= place + 2
    ahead.close()
    assert len(made) <= 6


def test_work_beside_is_done_once_and_its_error_reaches_the_caller():
    threads = []
    with beside(lambda: threads.append(threading.current_thread()) or 7, is_worth_a_thread=False) as result:
        assert not threads and result() == 7
    assert threads == [threading.current_thread()]
    with pytest.raises(ZeroDivisionError), beside(lambda: 1 / 0) as result:
        result()
    with pytest.raises(ZeroDivisionError):
        in_background(lambda: 1 / 0).result()


def test_work_that_was_queued_without_a_thread_is_not_done_again_later(monkeypatch):
    queued, done = [], []

    def submit(*task):
        queued.append(task)
        raise RuntimeError("can't start new thread")

    def work():
        done.append(1)

    monkeypatch.setattr(parallel, "_pool", SimpleNamespace(submit=submit))
    monkeypatch.setattr(parallel, "_HELPERS", 1)
    with beside(work) as result:
        result()
    (run, task), *others = queued
    run(task)
    assert (done, others) == ([1], [])


@pytest.mark.parametrize("failing", ["the first run", "the reader"])
def test_an_error_closes_the_run_that_reads_ahead(failing):
    ahead = lockstep.read_ahead(steps([1 << 30] * 50, []))
    with pytest.raises(ValueError, match=failing) as held:
        for _ in lockstep.in_step(steps([1, 1], [], ValueError("the first run")), ahead):
            if failing == "the reader":
                raise ValueError(failing)
    # The traceback still holds every frame, as one in a cycle does.
    assert held.tb and inspect.getgeneratorstate(ahead) == inspect.GEN_CLOSED
