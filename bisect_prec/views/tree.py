"""The tree of where error accumulates: the guilty path open, and the rest folded."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from rich.text import Text

from ..grouping import Group, group_nodes, members_of, short_name
from ..report import NodeResult, Report
from .marks import error_text, marks_of, plain, ratio_style, strip, worst

_FIGURE = 8


class _Row(NamedTuple):
    guide: str
    items: Sequence[Group | int]
    """Several are folded into one row."""
    is_open: bool = False


def tree_lines(report: Report, width: int, most: int | None) -> list[Text]:
    """At most about `most` lines, or one for every node if that is None."""
    root = group_nodes(report.nodes, PurePath(report.setup.model or "model").stem)
    marks = marks_of(report)
    rows = _choose_rows(root, report, marks, most)
    bars = min(max(width // 5, 8), 40)
    label_width = width - 2 * _FIGURE - bars - 2
    labels = [_label(row, report.nodes, marks, label_width) for row in rows]
    label_width = min(label_width, max(label.cell_len for label in labels) + 2)
    lines = [Text(f"{'':{label_width}}{'total':>{_FIGURE}}{'local':>{_FIGURE}}  {'along the graph'[:bars]}", "dim")]
    for row, label in zip(rows, labels, strict=True):
        nodes = [report.nodes[index] for item in row.items for index in members_of(item)]
        label.truncate(label_width, overflow="ellipsis", pad=True)
        label.append(
            f"{error_text(worst(n.total for n in nodes)):>{_FIGURE}}", ratio_style(worst(n.ratio for n in nodes))
        )
        label.append(f"{error_text(worst(n.local for n in nodes)):>{_FIGURE}}  ")
        lines.append(label + strip(nodes, bars, report))
    return lines


def _choose_rows(root: Group, report: Report, marks: dict[str, str], most: int | None) -> list[_Row]:
    if most is None:
        return list(_rows(root, range(len(report.nodes)), len(report.nodes)))
    position = {node.name: index for index, node in enumerate(report.nodes)}
    wanted = [position[name] for name in marks if name in position][:3]
    if not wanted:
        wanted = [max(range(len(report.nodes)), key=lambda index: report.nodes[index].local or 0)]
    rows: list[_Row] = []
    for count in range(len(wanted), 0, -1):
        for pieces in (12, 6, 3, 2, 1):
            rows = list(_rows(root, wanted[:count], pieces))
            if len(rows) < most:
                return rows
    # A very deep path: keep its end.
    return [rows[0], *[row for row in rows[1:] if row.is_open or members_of(row.items[0]) == wanted[:1]][2 - most :]]


def _rows(group: Group, wanted: Collection[int], pieces: int, guide: str = "", indent: str = "") -> Iterator[_Row]:
    """Children without a wanted node are folded, each run of them into at most `pieces` rows."""
    yield _Row(guide, [group], is_open=True)
    shown: list[tuple[Sequence[Group | int], bool]] = []
    run: list[Group | int] = []
    for child in (*group.children, None):
        if child is not None and not any(index in wanted for index in members_of(child)):
            run.append(child)
            continue
        count = min(pieces, len(run))
        shown += [(run[i * len(run) // count : (i + 1) * len(run) // count], False) for i in range(count)]
        run = []
        if child is not None:
            shown.append(([child], True))
    for position, (items, is_wanted) in enumerate(shown):
        branch, stem = ("└─ ", "   ") if position == len(shown) - 1 else ("├─ ", "│  ")
        if is_wanted and isinstance(items[0], Group):
            yield from _rows(items[0], wanted, pieces, indent + branch, indent + stem)
        else:
            yield _Row(indent + branch, items)


def _label(row: _Row, nodes: Sequence[NodeResult], marks: dict[str, str], width: int) -> Text:
    def name_of(item: Group | int) -> str:
        return item.label if isinstance(item, Group) else short_name(nodes[item])

    first = row.items[0]
    guide = row.guide if len(row.guide) <= width // 2 else "…" + row.guide[-(width // 2) :]
    name, tail = plain(name_of(first)), Text()
    if len(row.items) == 1 and isinstance(first, int):
        node = nodes[first]
        if node.op.lower() not in name.plain.lower():
            name.append_text(plain(f" {node.op}", "dim"))
        if mark := marks.get(node.name):
            name.stylize("bold")
            tail = Text(f" ◀ {mark}", "bold red" if mark == "culprit" else "yellow")
        elif node.source and len(guide) + name.cell_len + len(node.source) + 3 < width:
            tail = plain(f"  {node.source}", "dim")
    elif not row.is_open:
        if len(row.items) > 1:
            name.append_text(plain(f" … {name_of(row.items[-1])}"))
        count = sum(len(members_of(item)) for item in row.items)
        tail = Text(f" ({count:,})", "dim")
    name.truncate(max(width - len(guide) - tail.cell_len, 4), overflow="ellipsis")
    return Text.assemble((guide, "dim"), name, tail)
