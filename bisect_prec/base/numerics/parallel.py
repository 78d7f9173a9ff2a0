"""Large arrays in parts, on all cores.

How work is cut depends on shapes alone, so no result depends on the number of cores or on timing.
"""

import contextlib
import contextvars
import itertools
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np

_Part = TypeVar("_Part")
_Result = TypeVar("_Result")

PART = 1 << 17
"""Elements: enough to pay for waking a thread, and few enough to stay in its cache."""

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Beyond this many, they wait for Python's lock and for memory.
_HELPERS = min(_CORES, 8) - 1
_pool = ThreadPoolExecutor(max(_HELPERS, 1), "bisect-prec")


def on_all_cores(work: Callable[[_Part], _Result], parts: Iterable[_Part]) -> list[_Result]:
    """As `map`. The caller works too, and waits only for parts that have begun, so calls can nest."""
    pending = list(enumerate(parts))[::-1]
    if len(pending) == 1:
        return [work(pending[0][1])]
    results: list[Any] = [None] * len(pending)
    errors: dict[int, BaseException] = {}

    def take_parts() -> None:
        while not errors:
            try:
                place, part = pending.pop()
            except IndexError:
                return
            try:
                results[place] = work(part)
            except BaseException as error:
                errors[place] = error

    helpers = [_offer(take_parts) for _ in range(min(_HELPERS, len(pending) - 1))]
    take_parts()
    wait([helper for helper in helpers if not helper.cancel()])
    if errors:
        raise errors[min(errors)]
    return results


def _offer(work: Callable[[], _Result]) -> Future[_Result]:
    """To the pool, which may never get to it. The caller holds the work until it has cancelled it or waited for it."""
    # A cancelled task waits in the pool's queue, and must not keep its arrays alive there.
    future, task = Future[_Result](), weakref.ref(work)

    def run() -> None:
        if future.set_running_or_notify_cancel() and (wanted := task()):
            _settle(future, wanted)

    # The system may allow no more threads. The task is in the queue even then, for those that exist.
    with contextlib.suppress(RuntimeError):
        _pool.submit(contextvars.copy_context().run, run)  # numpy keeps its error state in the context
    return future


def _settle(future: Future[_Result], work: Callable[[], _Result]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


@contextlib.contextmanager
def beside(work: Callable[[], _Result], is_worth_a_thread: bool = True) -> Iterator[Callable[[], _Result]]:
    """Begin the work on a free core, and give the function that gets its result. It is over when the block ends.

    A core that has such work takes no parts from `on_all_cores`, so there are never more threads than cores.
    """
    begun = _offer(work) if is_worth_a_thread and _HELPERS else None

    def result() -> _Result:
        return work() if begun is None or begun.cancel() else begun.result()

    try:
        yield result
    finally:
        if begun and not begun.cancel():
            wait([begun])


def in_background(work: Callable[[], _Result]) -> Future[_Result]:
    """For work that only waits, as for another process. An exit does not wait for it."""
    future = Future[_Result]()
    try:
        threading.Thread(target=_settle, args=(future, work), daemon=True).start()
    except RuntimeError:  # the system may allow no more threads
        _settle(future, work)
    return future


def leading_parts(shape: Sequence[int], whole: int = 0, size: int = PART) -> list[tuple[slice, ...]]:
    """Indices that cut an array into parts of about this size, and leave its last `whole` axes whole."""
    cut = range(len(shape) - whole)
    steps = [max(size // max(math.prod(shape[axis + 1 :]), 1), 1) for axis in cut]
    slices = ([slice(i, i + step) for i in range(0, shape[axis], step)] for axis, step in zip(cut, steps, strict=True))
    return list(itertools.product(*slices))


def by_parts(function: Callable[..., np.ndarray[Any, Any]], *arrays: Any, whole: int = 0) -> np.ndarray[Any, Any]:
    """For a function that keeps the broadcast shape, and mixes values only within the last `whole` axes."""
    for x in arrays:
        if x.size >= 2 * PART:
            break
    else:
        return function(*arrays)
    if not all(type(x) is np.ndarray and x.flags.c_contiguous for x in arrays):
        return function(*arrays)
    views = np.broadcast_arrays(*arrays)
    if not views[0].size:
        return function(*arrays)
    result = np.empty(views[0].shape, function(*(x[(slice(1),) * x.ndim] for x in arrays)).dtype)

    def fill(part: tuple[slice, ...]) -> None:
        if isinstance(function, np.ufunc):
            function(*(x[part] for x in views), out=result[part])
        else:
            result[part] = function(*(x[part] for x in views))

    on_all_cores(fill, leading_parts(result.shape, whole))
    return result


def in_parts(function: Callable[..., np.ndarray[Any, Any]], *arrays: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """As `by_parts` for arrays of one shape in any layout, so that no temporary is ever of the full size."""
    first = arrays[0]
    if first.size < 2 * PART:
        return np.asarray(function(*arrays))
    if first.flags.f_contiguous and not first.flags.c_contiguous:
        return in_parts(function, *(x.T for x in arrays)).T
    result = np.empty(first.shape, function(*(x[(slice(1),) * x.ndim] for x in arrays)).dtype)
    on_all_cores(lambda at: np.copyto(result[at], function(*(x[at] for x in arrays))), leading_parts(first.shape))
    return result
