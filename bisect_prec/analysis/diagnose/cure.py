"""The nodes that must run otherwise for a fault to be gone, and the other nodes with the same fault.

A cure lifts only the limit that was hit. Keeping the nodes wide would also hide another fault among them.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace

from ...backends.emulated.engine import Variant
from ...base.numerics.error import finite_range
from ...base.numerics.formats import is_float
from ...graph.model import Model, Node
from ...graph.roles import writes_codes
from ...reference.registry import operator_of
from ...report import NodeResult
from .finding import Biased, CoarseWeight, Finding, Inside, Lost, Miss, Replaced, Squared

Cure = dict[Variant, set[Node]]
Results = Mapping[str, NodeResult]


def cure_for(finding: Finding, model: Model, results: Results) -> Cure:
    node, evidence = finding.node, finding.evidence
    if isinstance(evidence, Miss | Squared | Inside) or finding.cause == "kernel":
        return {Variant.IDEAL: {node}}
    if finding.cause == "overflow":
        return {
            Variant.NO_OVERFLOW: _with_readers(
                node, model, lambda n: abs(extreme_of(results[n.name])) > finding.format.largest
            )
        }
    # The readers would round its result again.
    nodes = _with_readers(node, model, lambda n: n is node or bool((found := operator_of(n)) and found.moves))
    if finding.cause == "quantization" or isinstance(evidence, Replaced):
        return {
            Variant.EXACT: {node}
            if writes_codes(node) or isinstance(evidence, Replaced | CoarseWeight | Biased) or not operator_of(node)
            else nodes
        }
    if last := finding.shown_by:
        feeding = {inner for top in model.ancestors(last.top.outputs) for inner in top.walk()}
        nodes |= _with_readers(node, model, lambda n: n in feeding and n.index < last.index) & feeding | {last}
    return {Variant.NO_UNDERFLOW if finding.cause == "underflow" else Variant.ALL_DIGITS: nodes}


def _with_readers(node: Node, model: Model, passes_on: Callable[[Node], bool]) -> set[Node]:
    found, pending = {node}, [node]
    while pending:
        writer = pending.pop()
        readers = [reader for name in writer.outputs if name for reader in model.consumers.get(name, ())]
        readers += [writer.parent] if writer.parent and not model.results.isdisjoint(writer.outputs) else []
        if passes_on(writer) or writer.bodies:
            pending += set(readers) - found
            found.update(readers)
    return found


def extreme_of(result: NodeResult) -> float:
    return max(result.low or 0.0, result.high or 0.0, key=abs)


def site_of(result: NodeResult) -> Hashable:
    """Its line of source or, without one, its name in any layer."""
    return result.op, result.source or re.sub(r"_?\d+", "", result.name)


def kind_of(finding: Finding, results: Results) -> Hashable:
    return finding.cause, site_of(results[finding.node.name])


def repeats_of(finding: Finding, model: Model, results: Results) -> Iterator[Finding]:
    """The other nodes of its line whose result, or whose weight, overflows in float64 too."""
    lost, site = finding.evidence, site_of(results[finding.node.name])
    if finding.cause != "overflow" or not isinstance(lost, Lost) or lost.role == "input":
        return
    for node in (node for node in model.nodes if node is not finding.node and site_of(results[node.name]) == site):
        tensor, value = node.outputs[0], extreme_of(results[node.name])
        if lost.role == "weight":
            weights = {
                name: x for name in node.inputs if name in model.weights and is_float(x := model.weights[name].read())
            }
            ends = ((name, end) for name, x in weights.items() for end in finite_range(x))
            tensor, value = max(ends, key=lambda pair: abs(pair[1]), default=("", 0.0))
        if abs(value) > finding.format.largest:
            evidence = Lost(lost.role, tensor, value, lost.becomes)
            yield replace(finding, node=node, evidence=evidence, iteration=results[node.name].iteration)
