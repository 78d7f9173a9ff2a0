"""The smallest set that a test accepts, as far as single removals can tell."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def minimize(items: Sequence[Item], accepts: Callable[[list[Item]], bool]) -> list[Item]:
    """A subset that is accepted, and is not if any one item is dropped. `items` must be accepted.

    Items are dropped in halves, then quarters and so on, last ones first, so put the likeliest first.
    Keeping k of n costs about 2k log2(n / k) tests. A superset of an accepted set need not be accepted,
    so single items are tried again until none can go. Every set that is accepted is smaller than the last.
    """
    kept = list(items)
    refused: set[frozenset[Item]] = set()

    def drop(chunk: list[Item]) -> bool:
        nonlocal kept
        gone = set(chunk)
        rest = [item for item in kept if item not in gone]
        if frozenset(rest) in refused:
            return False
        if accepts(rest):
            kept = rest
            return True
        refused.add(frozenset(rest))
        return False

    def drop_parts(chunk: list[Item]) -> None:
        """For a chunk that cannot go whole."""
        if len(chunk) > 1:
            first, last = chunk[: len(chunk) // 2], chunk[len(chunk) // 2 :]
            if not drop(last):
                drop_parts(last)
            if not drop(first):
                drop_parts(first)

    if kept and not drop(kept):
        drop_parts(kept)
    while sum(drop([item]) for item in kept[::-1]):
        pass
    return kept
