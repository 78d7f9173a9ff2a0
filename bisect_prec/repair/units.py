"""The sets of nodes that are kept wide together: the cures of the faults, then what buys noise down cheaply."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from itertools import groupby

from ..analysis.diagnose.cure import extreme_of, site_of
from ..analysis.locate.shares import Shares
from ..base.numerics.formats import Format
from ..base.search.keep import Level, Unit
from ..graph.model import Model, Node
from ..reference.registry import operator_of
from ..report import Report

# A repeat within this factor of the format's largest value would overflow on other data.
_HEADROOM = 8
_COSTS = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)


def cures(report: Report, candidates: Collection[str], fmt: Format) -> list[Unit]:
    """A lone fault's nodes one by one. Repeats of one kind go together, by their line of source."""
    units: list[Unit] = []
    for _, group in groupby(report.faults, lambda fault: fault.kind):
        faults = list(group)
        names = [name for fault in faults for name in (fault.node, *fault.keep)]
        sites: dict[Hashable, set[str]] = defaultdict(set)
        for name in names:
            sites[site_of(report.by_name[name]) if faults[1:] else name].add(name)
        for node in report.nodes if faults[1:] and faults[0].cause == "overflow" else ():
            touched = (node, *map(report.by_name.__getitem__, node.producers))
            if site_of(node) in sites and max(abs(extreme_of(each)) for each in touched) * _HEADROOM > fmt.largest:
                sites[site_of(node)].add(node.name)
        units += (frozenset(name for name in site if name in candidates) for site in sites.values())
    return list(dict.fromkeys(filter(None, units)))


def costs_of(model: Model, candidates: Collection[str]) -> dict[str, float]:
    """What keeping each node costs, as a share of the model: half by its weights, and half by count."""
    sizes = dict.fromkeys(candidates, 0.0)
    for name, weight in model.weights.items():
        readers = [node.name for node in model.consumers.get(name, ()) if node.name in sizes]
        for reader in readers:
            sizes[reader] += math.prod(weight.shape) / len(readers)
    total = sum(sizes.values())
    return {name: (size / total + 1 / len(sizes)) / 2 if total else 1 / len(sizes) for name, size in sizes.items()}


def levels(model: Model, report: Report, found_shares: Shares, costs: Mapping[str, float]) -> list[Level]:
    """Ever more nodes, in order of share per cost, up to all. Without shares, large local errors go first."""
    shares = found_shares.by_node()
    units = {name: _unit_of(model.by_name[name], model) & costs.keys() for name in costs}

    def worth(name: str) -> tuple[float, float, int]:
        node = model.by_name[name]
        suspicion = math.inf if report.by_name[name].overflows else found_shares.local.get(node, 0.0)
        return -shares.get(node, 0) / sum(costs[each] for each in units[name]), -suspicion, node.index

    found: list[Level] = []
    kept, added, cost, left = set[str](), list[Unit](), 0.0, 1.0
    for name in sorted(costs, key=worth):
        new, left = units[name] - kept, left - shares.get(model.by_name[name], 0)
        before, cost, kept = cost, cost + sum(costs[each] for each in new), kept | new
        if new:
            added.append(frozenset(new))
        if any(before < step <= cost for step in _COSTS) or (new and len(kept) == len(costs)):
            found.append(Level(tuple(added), math.sqrt(max(left, 0)) if shares else 0.0))
            added = []
    return found


def _unit_of(node: Node, model: Model) -> set[str]:
    """A narrow reader would round the result after all. A weight comes through the nodes that only move it."""
    found, pending = {node.name}, [node]
    while pending:
        writer = pending.pop()
        readers = (reader for name in writer.outputs if name for reader in model.consumers.get(name, ()))
        for reader in readers:
            if reader.name not in found and _moves(reader):
                pending.append(reader)
            found.add(reader.name)
    for name in node.inputs:
        chain: list[str] = []
        while (mover := model.producer.get(name)) and _moves(mover):
            chain, name = [*chain, mover.name], mover.inputs[0]
        found.update(chain if name in model.weights else ())
    return found


def _moves(node: Node) -> bool:
    return bool((operator := operator_of(node)) and operator.moves)
