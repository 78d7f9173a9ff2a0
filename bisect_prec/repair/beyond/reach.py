"""The branches, and the rows of tables, that the data never reaches."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ...analysis.case import Case
from ...base.numerics.formats import Array
from ...graph.evaluate import Run
from ...graph.model import Model, Node
from ...graph.types import FLOAT_TYPES
from ...report.fix import Unreached


class Lookup(NamedTuple):
    node: Node
    table: str
    axis: int
    rows: int


def lookups_of(model: Model) -> Iterator[Lookup]:
    """The nodes that pick rows of a float weight by indices that are not constant."""
    for node in model.nodes:
        if node.op == "Gather" and node.inputs[1] not in model.weights:
            table, axis = node.inputs[0], node.attributes.get("axis", 0)
            if table in model.weights and model.types[table] in FLOAT_TYPES:
                yield Lookup(node, table, axis, model.weights[table].shape[axis])


def unreached(cases: Iterable[Case]) -> tuple[Unreached, ...]:
    """The cases are single calls of one model. Each runs in float64, as far as its last table or branch."""
    seen: dict[str, Array] = {}
    taken: set[tuple[Node, str]] = set()
    lookups: dict[Node, Lookup] = {}
    controls: list[Node] = []
    for case in cases:
        model, engine = case.model, case.emulation.reference
        lookups = {lookup.node: lookup for lookup in lookups_of(model)}
        controls = [node for node in model.nodes if node.bodies]
        if not (lookups or controls):
            break
        stop = 1 + max(model.position[node] for node in (*lookups, *controls))
        for step in Run(model, dict(case.batch.feeds)).steps(lambda node, engine=engine: engine, stop):  # type: ignore[misc]
            case.progress("Finding what the data reaches", step.node.index, len(model.nodes))
            if step.path and step.path[1]:
                taken.add((step.node, step.path[0]))
            if lookup := lookups.get(step.node):
                seen.setdefault(lookup.table, np.zeros(lookup.rows, bool))[step.inputs[1] % lookup.rows] = True
    return (*_branches(controls, taken), *_rows(lookups.values(), seen))


def _branches(controls: list[Node], taken: set[tuple[Node, str]]) -> Iterator[Unreached]:
    for node in controls:
        has_run = node.parent is None or any(
            node in body.nodes and (node.parent, name) in taken for name, body in node.parent.bodies.items()
        )
        for name, body in node.bodies.items():
            if has_run and (node, name) not in taken and body.nodes:
                count = sum(1 for each in body.nodes for _ in each.walk())
                yield Unreached("branch", node.name, name, count, count)


def _rows(lookups: Iterable[Lookup], seen: dict[str, Array]) -> Iterator[Unreached]:
    for lookup in {lookup.table: lookup for lookup in lookups}.values():
        if lookup.table in seen and (missed := int(np.sum(~seen[lookup.table]))):
            yield Unreached("rows", lookup.node.name, lookup.table, missed, lookup.rows)
