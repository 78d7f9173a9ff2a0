"""A cure is the nodes that must run otherwise for a fault to be gone. These are the pieces that the causes share."""

import re
from collections.abc import Callable, Hashable, Mapping

from ...backends.emulated.engine import Variant
from ...folders.joined import in_its_file
from ...graph.model import Model, Node
from ...reference.registry import operator_of
from ...report import NodeResult

Cure = dict[Variant, set[Node]]
Results = Mapping[str, NodeResult]


def path_to(last: Node | None, node: Node, model: Model) -> set[Node]:
    """The node, the readers that would round its result again, and all that lie between it and `last`."""
    nodes = with_readers(node, model, lambda n: n is node or bool((found := operator_of(n)) and found.moves))
    if last:
        feeding = {inner for top in model.ancestors(last.top.outputs) for inner in top.walk()}
        nodes |= with_readers(node, model, lambda n: n in feeding and n.index < last.index) & feeding | {last}
    return nodes


def with_readers(node: Node, model: Model, passes_on: Callable[[Node], bool]) -> set[Node]:
    found, pending = {node}, [node]
    while pending:
        writer = pending.pop()
        readers = [reader for name in writer.outputs if name for reader in model.consumers.get(name, ())]
        if writer.parent and not model.results.isdisjoint(writer.outputs):
            readers.append(writer.parent)
        if passes_on(writer) or writer.bodies:
            pending += set(readers) - found
            found.update(readers)
    return found


def extreme_of(result: NodeResult) -> float:
    return max(result.low or 0.0, result.high or 0.0, key=abs)


def site_of(result: NodeResult) -> Hashable:
    """Its line of source or, without one, its name in any layer, and in either of two decoders."""
    return result.op, result.source or re.sub(r"_?\d+", "", in_its_file(result.name))
