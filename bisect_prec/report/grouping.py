"""Nodes as a tree of modules. The views show it, and the ranking searches it from the top."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath

from . import NodeResult, Report

# A model without modules is shown as runs of nodes, ten times shorter at each level.
_RUNS = 10


@dataclass(eq=False)
class Group:
    label: str
    name: str
    """The whole path."""
    children: list["Group | int"] = field(default_factory=list)
    """Groups and node indices, in the order of their first nodes."""

    @cached_property
    def members(self) -> list[int]:
        return sorted(index for child in self.children for index in members_of(child))

    def groups(self) -> Iterator["Group"]:
        yield self
        for child in self.children:
            if isinstance(child, Group):
                yield from child.groups()


def members_of(item: Group | int) -> list[int]:
    return item.members if isinstance(item, Group) else [item]


def short_name(node: NodeResult) -> str:
    """The node's name without the module path that it may repeat."""
    prefix = "/".join(node.module) + "/"
    return node.name.lstrip("/").removeprefix(prefix) or node.name


def tree_of(report: Report) -> Group:
    """Its root has the model's name."""
    return group_nodes(report.nodes, PurePath(report.setup.model or "model").stem)


def group_nodes(nodes: Sequence[NodeResult], label: str = "model") -> Group:
    root = Group(label, "")
    groups: dict[tuple[str, ...], Group] = {(): root}
    for index, path in enumerate(_paths(nodes)):
        for depth in range(1, len(path) + 1):
            if path[:depth] not in groups:
                groups[path[:depth]] = Group(path[depth - 1], "/".join(path[:depth]))
                groups[path[: depth - 1]].children.append(groups[path[:depth]])
        groups[path].children.append(index)
    if len(groups) == 1:
        root.children = _in_runs(range(len(nodes)))
    root.children = [_without_chains(child) for child in root.children]
    if len(root.children) == 1 and isinstance(only := root.children[0], Group) and not any(n.parent for n in nodes):
        root.children = only.children
    return root


def _paths(nodes: Sequence[NodeResult]) -> list[tuple[str, ...]]:
    """An If, Loop or Scan is a group that holds its body, and last itself."""
    holders = {node.parent for node in nodes}
    inside: dict[str | None, tuple[str, ...]] = {None: ()}
    modules: dict[str | None, tuple[str, ...]] = {None: ()}
    paths = []
    for node in reversed(nodes):
        outer = modules.get(node.parent, ())
        own = node.module[len(outer) :] if node.module[: len(outer)] == outer else node.module
        path = inside.get(node.parent, ()) + own
        if node.name in holders:
            path = inside[node.name] = (*path, f"{short_name(node)} ({node.op})")
            modules[node.name] = node.module
        paths.append(path)
    return paths[::-1]


def _in_runs(indices: range) -> list[Group | int]:
    if len(indices) <= 2 * _RUNS:
        return list(indices)
    length = _RUNS ** max(1, math.ceil(math.log10(len(indices) / 2)) - 1)
    runs = [indices[start : start + length] for start in range(0, len(indices), length)]
    labels = [f"nodes {run[0]}–{run[-1]}" for run in runs]
    return [Group(label, label, _in_runs(run)) for label, run in zip(labels, runs, strict=True)]


def _without_chains(item: Group | int) -> Group | int:
    """A module that holds only one other is shown with it, as a/b."""
    if isinstance(item, int):
        return item
    while len(item.children) == 1 and isinstance(only := item.children[0], Group):
        item = Group(f"{item.label}/{only.label}", only.name, only.children)
    item.children = [_without_chains(child) for child in item.children]
    return item
