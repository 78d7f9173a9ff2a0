"""Which rows the tree shows, in which order, and where its cursor is. Nothing here draws."""

from collections.abc import Callable
from typing import NamedTuple

from ...report import NodeResult, Report
from ...report.grouping import Group, members_of, tree_of
from ..details import Details
from ..marks import drift_of, handed_on, has_shares, limit_of, share_of, worst

Item = Group | int
# A node is quiet under this share of the noise or, without shares, this part of the limit.
_QUIET_SHARE, _QUIET_ERROR = 0.001, 0.25


class Row(NamedTuple):
    item: Item
    guide: str


class Outline:
    def __init__(self, report: Report) -> None:
        self.order = "graph order"
        self.hides_quiet = False
        self.rows: list[Row] = []
        self.cursor = 0
        self._open = {""}
        self._positions: dict[str | int, int] = {}
        self.load(report)

    def load(self, report: Report) -> None:
        """Take another report on the same nodes, keeping the folds and the cursor."""
        self.report, self.details = report, Details(report)
        self.marks, self.has_shares, self._limit = self.details.marks, has_shares(report), limit_of(report)
        self.modules = tree_of(report)
        effects = {effect.node: effect.effect for effect in report.ranking or ()}
        self._keys: dict[str, Callable[[list[NodeResult]], float | None] | None] = {
            "graph order": None,
            **({"share": share_of} if self.has_shares else {}),
            "error": handed_on,
            "local error": lambda nodes: worst(node.local for node in nodes),
            "gain": lambda nodes: worst(node.gain for node in nodes),
        }
        if effects:
            self._keys["effect"] = lambda nodes: worst(effects.get(node.name) for node in nodes)
        if self.order not in self._keys:
            self.order = "graph order"
        self._arrange()

    @property
    def item(self) -> Item:
        return self.rows[self.cursor].item

    @property
    def members(self) -> list[int]:
        return members_of(self.item)

    def is_open(self, group: Group) -> bool:
        return group.name in self._open

    def move(self, rows: int) -> None:
        self.cursor = min(max(self.cursor + rows, 0), len(self.rows) - 1)

    def reveal(self, item: Item) -> None:
        """Put the cursor on a node or a module, opening all that holds it."""
        key = _key(item) if _key(item) in self._parents else ""
        if key not in self._positions:
            holder = self._parents.get(key)
            while holder:
                self._open.add(holder.name)
                holder = self._parents.get(holder.name)
            self._list_rows()
        self.cursor = self._positions[key]

    def toggle(self) -> None:
        if isinstance(self.item, Group):
            self._open ^= {self.item.name}
            self._list_rows()

    def step_in(self) -> None:
        if isinstance(self.item, Group) and self.is_open(self.item):
            self.move(1)
        else:
            self.toggle()

    def step_out(self) -> None:
        if isinstance(self.item, Group) and self.is_open(self.item):
            self.toggle()
        else:
            self.reveal(self._parents.get(_key(self.item), self._root))

    def next_order(self) -> None:
        orders = list(self._keys)
        self.order = orders[(orders.index(self.order) + 1) % len(orders)]
        self._arrange()

    def toggle_quiet(self) -> None:
        self.hides_quiet = not self.hides_quiet
        self._arrange()

    def _arrange(self) -> None:
        self._root = self._arranged(self.modules, self.hides_quiet)
        self._parents = {_key(child): group for group in self._root.groups() for child in group.children}
        item = self.item if self.rows else self._root
        self._list_rows()
        self.reveal(item)

    def _list_rows(self) -> None:
        self.rows = []
        self._add_rows(self._root, "", "")
        self._positions = {_key(row.item): position for position, row in enumerate(self.rows)}

    def _arranged(self, group: Group, hide: bool) -> Group:
        """A module's quiet children become one more module, so that they are counted and can be opened."""
        children, nodes = group.children, self.report.nodes
        if key := self._keys[self.order]:
            children = sorted(children, key=lambda child: -(key([nodes[index] for index in members_of(child)]) or 0))
        shown: list[Item] = []
        quiet: list[Item] = []
        for child in children:
            is_hidden = hide and all(map(self._is_quiet, members_of(child)))
            arranged = self._arranged(child, hide and not is_hidden) if isinstance(child, Group) else child
            (quiet if is_hidden else shown).append(arranged)
        if quiet:
            shown.append(Group("… quiet", f"{group.name or group.label} (its quiet nodes)", quiet))
        return Group(group.label, group.name, shown)

    def _is_quiet(self, index: int) -> bool:
        node = self.report.nodes[index]
        size, most = (node.share, _QUIET_SHARE) if self.has_shares else (drift_of(node), _QUIET_ERROR * self._limit)
        return size is not None and size <= most and node.name not in self.marks

    def _add_rows(self, item: Item, guide: str, indent: str) -> None:
        self.rows.append(Row(item, guide))
        if isinstance(item, Group) and self.is_open(item):
            for child in item.children:
                branch, stem = ("└ ", "  ") if child is item.children[-1] else ("├ ", "│ ")
                self._add_rows(child, indent + branch, indent + stem)


def _key(item: Item) -> str | int:
    """Modules are made anew for each order, so they are known by name."""
    return item.name if isinstance(item, Group) else item
