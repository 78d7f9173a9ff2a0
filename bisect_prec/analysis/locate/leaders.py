"""The few items with the largest effect, found from the modules down."""

import heapq
import itertools
from collections.abc import Callable, Collection

from ...base.search.budget import OutOfBudget
from ...report.grouping import Group, members_of

_MAX_SPLIT = 8

Item = Group | int


def search_effects(
    root: Group, candidates: Collection[int], effect: Callable[[list[int]], float], leaders: int, evaluations: int
) -> tuple[dict[Item, float], bool]:
    """Open the group with the largest effect, until `leaders` nodes outrank every unopened group.

    Returns what was measured, and whether it got that far.
    """

    def members(item: Item) -> list[int]:
        return [index for index in members_of(item) if index in candidates]

    measured: dict[Item, float] = {}
    by_members: dict[tuple[int, ...], float] = {}
    order = itertools.count()
    queue: list[tuple[float, int, Item]] = [(0.0, next(order), root)]
    found = 0
    try:
        while queue and found < leaders:
            item = heapq.heappop(queue)[2]
            if isinstance(item, int):
                found += 1
                continue
            for child in _split([child for child in item.children if members(child)]):
                key = tuple(members(child))
                if key not in by_members:
                    if len(by_members) >= evaluations:
                        raise OutOfBudget
                    by_members[key] = effect(list(key))
                measured[child] = by_members[key]
                if len(key) == 1:
                    measured[key[0]] = by_members[key]
                # Among equals, the newest first, so that a tie goes down to a node and not across.
                heapq.heappush(queue, (-measured[child], -next(order), key[0] if len(key) == 1 else child))
    except OutOfBudget:
        return measured, False
    return measured, True


def _split(children: list[Item]) -> list[Item]:
    if len(children) <= _MAX_SPLIT:
        return children
    middle = len(children) // 2
    return [Group("", "", children[:middle]), Group("", "", children[middle:])]
