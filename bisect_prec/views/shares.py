"""The list of shares that the TUI and the HTML page show: one entry for each node, or for each module."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ..report import Effect, Report
from ..report.grouping import Group, members_of
from .marks import error_text, handed_on, has_shares, kinds_of, share_cell, share_of

NO_SHARES = "This report has no shares. They are computed for a failure, and with --rank for a pass."
TRUSTED = 0.8, 1.2


class Entry(NamedTuple):
    """A figure that is unknown is None. A fault's share is infinite, which puts it on top."""

    item: Group | int
    name: str
    share: float | None
    share_text: str
    effect: Effect | None
    error: float | None

    @property
    def effect_text(self) -> str:
        return error_text(self.effect.effect) if self.effect else "?"

    @property
    def basis(self) -> str:
        if self.effect is None:
            return ""
        is_of_a_kind = isinstance(self.item, int) and self.effect.nodes > 1
        return f"all {self.effect.nodes:,}" if is_of_a_kind else basis_of(self.effect)


def basis_of(effect: Effect) -> str:
    return "a run" if effect.measured else "an estimate"


ORDERS: dict[str, Callable[[Entry], float | None]] = {
    "share": lambda entry: entry.share,
    "effect": lambda entry: entry.effect.effect if entry.effect else None,
    "error": lambda entry: entry.error,
    "graph order": lambda entry: -members_of(entry.item)[0],
}


def node_entries(report: Report) -> list[Entry]:
    """The faults come first, in order of harm. Those of one kind were measured together, and share that effect."""
    places = {fault.node: place for place, fault in enumerate(report.faults)}
    items = [(index, node.name) for index, node in enumerate(report.nodes)]
    effects = {effect.node: effect for effect in report.ranking or ()}
    for first, *repeats in kinds_of(report):
        if together := effects.get(first.node):
            effects.update((repeat.node, together) for repeat in repeats)
    return _entries(report, sorted(items, key=lambda item: places.get(item[1], len(places))), effects)


def module_entries(report: Report, root: Group) -> list[Entry]:
    effects = {effect.node: effect for effect in report.module_ranking or ()}
    return _entries(report, [(group, group.name) for group in root.groups() if group.name], effects)


def _entries(report: Report, items: Sequence[tuple[Group | int, str]], effects: Mapping[str, Effect]) -> list[Entry]:
    """Without shares, only what was ranked is listed."""
    is_shared, entries = has_shares(report), []
    for item, name in items:
        if is_shared or name in effects:
            nodes = [report.nodes[index] for index in members_of(item)]
            share = share_of(nodes) if any(node.share is not None for node in nodes) else None
            if isinstance(item, int) and name in report.faulty_nodes:
                share = math.inf
            entries.append(Entry(item, name, share, share_cell(nodes, report), effects.get(name), handed_on(nodes)))
    return entries


def first_order(report: Report) -> str:
    return "share" if has_shares(report) else "effect"


def in_order(entries: Sequence[Entry], order: str) -> list[Entry]:
    """The largest first, and the unknown last."""
    key = ORDERS[order]
    return sorted(entries, key=lambda entry: (key(entry) is None, -(key(entry) or 0)))


def about_shares(report: Report) -> str:
    """What they are shares of, and how far to trust them."""
    if not has_shares(report):
        return "This report has effects, but no shares." if report.ranking else NO_SHARES
    text = f"Shares of the noise at the outputs{', with the faults cured' if report.faults else ''}."
    if report.explained is not None:
        low, high = TRUSTED
        if low <= report.explained <= high:
            text += f" The estimates add up to {report.explained:.0%} of it."
        else:
            text += " The estimates do not add up to it, so trust only what comes from a run."
    if unknown := sum(node.share is None for node in report.nodes):
        text += f" {unknown:,} of {len(report.nodes):,} nodes {'has' if unknown == 1 else 'have'} no known share (?)."
    return text
