"""The tree of where the error comes from: the paths to the faults and the largest shares open, the rest folded."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from rich.text import Text

from ..report import NodeResult, Report
from ..report.grouping import Group, members_of, short_name, tree_of
from .marks import (
    drift_of,
    drift_style,
    error_cell,
    error_text,
    handed_on,
    has_shares,
    marks_of,
    plain,
    share_bar,
    share_cell,
    strip,
    tree_title,
    worst,
)

Item = Group | int

_FIGURE, _SHARE, _BAR = 8, 6, 6
# A part with less of the error than this is not worth a row of a folded tree.
_SMALL = 0.02
# Rows that are left over go to the other top modules, unless there are too many of those and they have less than this.
_NOTHING = 0.001


class _Row(NamedTuple):
    guide: str
    items: Sequence[Item]
    """Several are folded into one row."""
    is_open: bool = False


def tree_lines(report: Report, width: int, most: int | None) -> list[Text]:
    """At most about `most` lines, or one for every node if that is None."""
    root = tree_of(report)
    marks, is_shared = marks_of(report), has_shares(report)
    rows = _choose_rows(root, report, marks, most)
    bars = min(max(width // 5, 8), 40)
    head = f"{'share':>{_SHARE}} {'':{_BAR}}" if is_shared else ""
    head += f"{'error':>{_FIGURE}}"
    if most is None:
        head += f"{'local':>{_FIGURE}}"
    title = tree_title(report)
    label_width = max(width - len(head) - bars - 2, 12)
    labels = [_label(row, report.nodes, marks, label_width) for row in rows]
    label_width = min(label_width, max(len(title), *(label.cell_len for label in labels)) + 2)
    lines = [Text.assemble((f"{title:{label_width}.{label_width}}", "bold"), (f"{head}  along the graph", "dim"))]
    lines[0].truncate(width)
    for row, line in zip(rows, labels, strict=True):
        nodes = [report.nodes[index] for item in row.items for index in members_of(item)]
        line.truncate(label_width, overflow="ellipsis", pad=True)
        if is_shared:
            line.append(f"{share_cell(nodes, report):>{_SHARE}} ").append(
                f"{share_bar(nodes, _BAR, report):{_BAR}}", "cyan"
            )
        if len(row.items) > 1:
            lines.append(line)
            line.rstrip()
            continue
        drift = handed_on(nodes)
        line.append(f"{error_cell(nodes):>{_FIGURE}}", drift_style(drift, report))
        if most is None:
            line.append(f"{error_text(worst(n.local for n in nodes)):>{_FIGURE}}")
        lines.append(line + Text("  ") + strip(nodes, bars, report))
    return lines


def _choose_rows(root: Group, report: Report, marks: dict[str, str], most: int | None) -> list[_Row]:
    """Give a row to one item after another, with the path to it, while there is room."""
    parents = {child: group for group in root.groups() for child in group.children}
    if most is None or len(parents) + 1 < most:
        return list(_rows(root, parents))
    weights = _weights(report)
    weight = {item: sum(weights[index] for index in members_of(item)) for item in parents}
    position = {node.name: index for index, node in enumerate(report.nodes)}
    firsts = {mark: position[name] for name, mark in reversed(marks.items()) if name in position}
    marked = [firsts[mark] for mark in dict.fromkeys(marks.values()) if mark in firsts.keys() - {"fault 1", "shows it"}]
    heavy = sorted((item for item in parents if weight[item] >= _SMALL), key=lambda item: -weight[item])
    shown: set[Item] = set()
    others = [child for child in root.children if len(root.children) < most or weight[child] >= _NOTHING]
    for item in [*marked, *heavy, *others[:most]] or root.children[:most]:
        path = set()
        while item is not root:
            path.add(item)
            item = parents[item]
        if not shown or sum(1 for _ in _rows(root, shown | path)) < most:
            shown |= path
    rows = list(_rows(root, shown))
    # A very deep path: keep its end.
    path_only = [row for row in rows[1:] if row.is_open or row.items[0] in shown]
    return rows if len(rows) < most else [rows[0], *path_only[2 - most :]]


def _weights(report: Report) -> list[float]:
    """The shares or, without them, each node's part in the growth of the error."""
    if has_shares(report):
        return [node.share or 0.0 for node in report.nodes]
    drifts = {node.name: min(drift_of(node) or 0.0, 1.0) ** 2 for node in report.nodes}
    growth = [max(drifts[n.name] - max(map(drifts.__getitem__, n.producers), default=0), 0) for n in report.nodes]
    total = math.fsum(growth) or 1
    return [each / total for each in growth]


def _rows(group: Group, shown: Collection[Item], guide: str = "", indent: str = "") -> Iterator[_Row]:
    """The children that are not shown share the last row."""
    yield _Row(guide, [group], is_open=True)
    rest = [child for child in group.children if child not in shown]
    parts = [[child] for child in group.children if len(rest) == 1 or child in shown]
    if len(rest) > 1:
        parts.append(rest)
    for items in parts:
        branch, stem = ("└─ ", "   ") if items is parts[-1] else ("├─ ", "│  ")
        if isinstance(first := items[0], Group) and any(child in shown for child in first.children):
            yield from _rows(first, shown, indent + branch, indent + stem)
        else:
            yield _Row(indent + branch, items)


def _label(row: _Row, nodes: Sequence[NodeResult], marks: dict[str, str], width: int) -> Text:
    first = row.items[0]
    guide = row.guide if len(row.guide) <= width // 2 else "…" + row.guide[-(width // 2) :]
    name, tail = plain(first.label if isinstance(first, Group) else short_name(nodes[first])), Text()
    if len(row.items) == 1 and isinstance(first, int):
        node = nodes[first]
        if node.op.lower() not in name.plain.lower():
            name.append_text(plain(f" {node.op}", "dim"))
        if mark := marks.get(node.name):
            name.stylize("bold")
            tail = Text(f" ◀ {mark}", "bold red" if mark.startswith(("culprit", "fault")) else "yellow")
        elif node.source and len(guide) + name.cell_len + len(node.source) + 3 < width:
            tail = plain(f"  {node.source}", "dim")
    elif not row.is_open:
        members = [nodes[index].name for item in row.items for index in members_of(item)]
        name = Text(f"{len(row.items):,} more", "dim") if len(row.items) > 1 else name
        faults = sum(marks.get(member, "").startswith("fault") for member in members)
        tail = Text(f" ({faults:,} faulty)", "red") if faults else Text()
    name.truncate(max(width - len(guide) - tail.cell_len, 4), overflow="ellipsis")
    return Text.assemble((guide, "dim"), name, tail)
