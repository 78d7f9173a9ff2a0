"""Nodes and modules by measured effect: the outputs' error when only they run as the subject."""

import heapq
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ..experiment import Case
from ..grouping import Group, group_nodes, members_of
from ..phrases import counted
from ..report import Effect, NodeResult
from ..search.budget import Budget, OutOfBudget

LEADERS = 5
MAX_EVALUATIONS = 100
# A model with no more rounding nodes than this has every one measured.
_SMALL = 40
_MAX_SPLIT = 8

Item = Group | int


class Ranking(NamedTuple):
    nodes: tuple[Effect, ...]
    modules: tuple[Effect, ...]
    note: str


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


def rank(case: Case, nodes: Sequence[NodeResult], seconds: float) -> Ranking:
    model, budget = case.model, Budget("Ranking", seconds, case.progress)
    candidates = {case.place_of(node) for node in model.nodes if nodes[node.index].local != 0 and not node.bodies}

    def effect(indices: list[int]) -> float:
        budget.spend()
        chosen = [model.nodes[index] for index in indices]
        return case.attempt(lambda: case.reference_at(model.position[chosen[0]]).finish(case.only(chosen))).l2

    leaders = len(candidates) if len(candidates) <= _SMALL else LEADERS
    measured, finished = search_effects(group_nodes(nodes), candidates, effect, leaders, MAX_EVALUATIONS)
    ordered = sorted(measured.items(), key=lambda pair: (-pair[1], members_of(pair[0])[0]))
    single = tuple(Effect(nodes[item].name, value) for item, value in ordered if isinstance(item, int))
    modules = tuple(
        Effect(item.name, value, len(item.members)) for item, value in ordered if isinstance(item, Group) and item.name
    )
    note = f"The ranking measured {len(single):,} of the {counted(len(candidates), 'node')} that round, in "
    note += f"{counted(budget.evaluations, 'run')} (the budget is {MAX_EVALUATIONS} runs or {seconds:g} s)."
    if not finished:
        note += " The budget ran out, so a node that was not measured may belong at the top."
    elif len(single) < len(candidates):
        note += f" The others are in modules with less effect than the first {LEADERS}."
    return Ranking(single, modules, note)
