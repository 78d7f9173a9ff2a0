"""Searches over prefixes. They know nothing of graphs: a probe is a function of a position."""

from collections.abc import Callable, Iterable

Fails = Callable[[int], bool | None]
"""Whether the prefix that ends at this position fails, or None if it cannot be tried."""


def find_boundary(
    fails: Fails,
    passing: int,
    failing: int,
    hints: Iterable[int] = (),
    is_settled: Callable[[int, int], bool] | None = None,
) -> tuple[int, int]:
    """Narrow a passing and a failing position until only untriable ones lie between them, or the two are settled.

    The probes need not be monotone. Without skips, this takes at most ceil(log2(failing - passing))
    probes, and one more for each hint that lies inside the range when its turn comes.
    """
    skipped: set[int] = set()
    guesses = list(hints)
    while True:
        guesses = [guess for guess in guesses if passing < guess < failing and guess not in skipped]
        position = guesses[0] if guesses else _nearest_to_middle(passing, failing, skipped)
        if position is None or (is_settled and is_settled(passing, failing)):
            return passing, failing
        outcome = fails(position)
        if outcome is None:
            skipped.add(position)
        elif outcome:
            failing = position
        else:
            passing = position


def find_first(fails: Fails, passing: int, failing: int) -> tuple[int, int]:
    """The smallest failing position, and the last passing one before it."""
    for position in range(passing + 1, failing):
        outcome = fails(position)
        if outcome:
            return passing, position
        if outcome is not None:
            passing = position
    return passing, failing


def _nearest_to_middle(low: int, high: int, skipped: set[int]) -> int | None:
    middle = (low + high) // 2
    nearby = (middle + sign * distance for distance in range(high - low) for sign in (1, -1))
    return next((position for position in nearby if low < position < high and position not in skipped), None)
