"""The smallest set that a test accepts, as far as single removals can tell."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def minimize(items: Sequence[Item], accepts: Callable[[list[Item]], bool]) -> list[Item]:
    """A subset that is accepted, and is not if any one item is dropped. `items` must be accepted.

    Items are dropped from the end, so put the likeliest first. The number dropped at once doubles after a
    success and halves after a failure: keeping k of n costs about 2k log2(n / k) tests, and about n when
    nearly all are needed. A superset of an accepted set need not be accepted, so what remains is tried again
    until nothing more can go. Every set that is accepted is smaller than the last.
    """
    kept = list(items)
    refused: set[frozenset[Item]] = set()
    count = len(kept)
    while True:
        before = end = len(kept)
        while end:
            count = min(count, end)
            rest = kept[: end - count] + kept[end:]
            if frozenset(rest) not in refused and accepts(rest):
                kept, end, count = rest, end - count, 2 * count
            else:
                refused.add(frozenset(rest))
                end, count = (end, count // 2) if count > 1 else (end - 1, 1)
        if len(kept) == before:
            return kept
        count = 1
