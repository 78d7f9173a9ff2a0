"""Two runs of one model side by side, with the second a little ahead on another core."""

from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from typing import NamedTuple

from ..base.numerics.parallel import beside
from .evaluate import Step
from .sizes import elements_in

# A burst ends at this many steps, or when they hold this many elements.
_MOST_STEPS, _MOST_ELEMENTS = 256, 1 << 22
# Under this many elements a step is mostly Python, and two threads would only trade its lock.
_HEAVY_STEP = 1 << 14


Steps = Generator[Step, None, None]


class _Burst(NamedTuple):
    steps: list[Step]
    is_heavy: bool = False
    is_last: bool = True
    error: Exception | None = None


def in_step(first: Iterator[Step], second: Steps) -> Iterator[tuple[Step | None, Step | None]]:
    """Pair the steps of two runs. Where they take different branches or trip counts, one side is None."""
    # Left to a collection, a run that reads ahead might be closed by the very thread that it waits for.
    with closing(second):
        a, b = next(first, None), next(second, None)
        while a or b:
            take_a = a is not None and (b is None or a.key <= b.key)
            take_b = b is not None and (a is None or b.key <= a.key)
            yield (a if take_a else None), (b if take_b else None)
            if take_a:
                a = next(first, None)
            if take_b:
                b = next(second, None)


def read_ahead(steps: Iterator[Step]) -> Iterator[Step]:
    """The same steps and the same error after them, run in bursts.

    A heavy burst runs while the one before it is read. Light ones at least keep their code in the processor's cache.
    """
    burst = _next_burst(steps)
    while not burst.is_last:
        with beside(partial(_next_burst, steps), is_worth_a_thread=burst.is_heavy) as following:
            yield from _emptied(burst.steps)
            burst = following()
    yield from _emptied(burst.steps)
    if burst.error:
        raise burst.error


def _next_burst(steps: Iterator[Step]) -> _Burst:
    taken, elements = list[Step](), 0
    try:
        for step in steps:
            taken.append(step)
            elements += sum(map(elements_in, step.inputs + step.outputs))
            if len(taken) == _MOST_STEPS or elements > _MOST_ELEMENTS:
                return _Burst(taken, elements > _HEAVY_STEP * len(taken), is_last=False)
    except Exception as error:
        return _Burst(taken, error=error)
    return _Burst(taken)


def _emptied(steps: list[Step]) -> Iterator[Step]:
    while steps:
        yield steps.pop(0)
