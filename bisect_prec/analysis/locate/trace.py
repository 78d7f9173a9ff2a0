"""One pass with the reference and the backend in step, measuring every node's error."""

from dataclasses import dataclass, replace

import numpy as np

from ...base import thresholds
from ...base.phrases import counted
from ...errors import NodeError
from ...graph.evaluate import Run, Step
from ...graph.lockstep import Steps, in_step, read_ahead
from ...graph.model import Node
from ...judge.judgement import Outcome
from ...report import Crossing, NodeResult
from ..case import Case
from .measure import Meter, describe_crossing, outline, worse


@dataclass
class Trace:
    nodes: list[NodeResult]
    outcome: Outcome
    first_crossing: Crossing | None = None
    suspect: Node | None = None
    """A guess at the culprit, to try first."""
    by_nodes: Outcome | None = None
    """Of the run that the nodes' figures are from, if that is another one."""


def trace(case: Case) -> Trace:
    """The nodes' figures are from single kernels, and the outcome is the backend's own."""
    if case.by_nodes is case:
        return _by_nodes(case)
    outcome, traced = case.whole(), _by_nodes(case.by_nodes)
    return replace(traced, outcome=outcome, by_nodes=traced.outcome)


def outlined(case: Case) -> Trace:
    """Without a figure for any node."""
    return Trace([outline(node, case.model) for node in case.model.nodes], case.whole())


def _by_nodes(case: Case) -> Trace:
    model, meter = case.model, Meter(case)
    results: dict[Node, NodeResult] = {}
    crossing: Crossing | None = None
    subject, raised = case.start(), list[NodeError]()

    def record(node: Node, result: NodeResult, detail: str | None = None) -> None:
        nonlocal crossing
        results[node] = result
        if crossing is None and result.crosses:
            crossing = Crossing(node.name, detail or describe_crossing(result), result.iteration)

    for exact, rounded in in_step(case.reference_steps(), _until_it_raises(case, subject, raised)):
        if (
            raised
            and (node := model.by_name[raised[0].node])
            and not (node in results and results[node].ratio == np.inf)
        ):
            record(node, _as_broken(results.get(node), outline(node, model)), f"raises: {raised[0].reason}")
        if exact and rounded and (case.program.is_traced(exact) or exact.path != rounded.path):
            case.progress("Tracing", exact.node.index, len(model.nodes))
            node, known = exact.node, results.get(exact.node)
            if exact.path != rounded.path:
                record(node, _as_broken(known, meter.measure(exact, rounded)), _other_path(exact, rounded))
            else:
                record(node, meter.measure(exact, rounded, known))
    outcome = Outcome({}, raised=raised[0]) if raised else case.assess(subject.outputs)
    nodes = [results.get(node) or outline(node, model) for node in model.nodes]
    if crossing:
        crossing = replace(crossing, heals_at=_heals_at(case, nodes, model.by_name[crossing.node]))
    return Trace(nodes, outcome, crossing, _suspect(case, nodes, outcome))


def _until_it_raises(case: Case, run: Run, raised: list[NodeError]) -> Steps:
    try:
        yield from read_ahead(run.steps(lambda node: case.emulation))
    except NodeError as error:
        raised.append(error)


def _as_broken(known: NodeResult | None, result: NodeResult) -> NodeResult:
    return worse(known, replace(result, total=np.inf, ratio=np.inf))


def _other_path(exact: Step, rounded: Step) -> str:
    assert exact.path and rounded.path
    if exact.node.op == "If":
        return f"takes the {rounded.path[0]}, where float64 takes the {exact.path[0]}"
    return f"runs {counted(rounded.path[1], 'iteration')}, where float64 runs {exact.path[1]:,}"


def _heals_at(case: Case, results: list[NodeResult], node: Node) -> str | None:
    """Follow the crossing through its first readers, to where it is back inside the tolerance."""
    model = case.model
    while model.results.isdisjoint(node.outputs):
        readers = [reader for name in node.outputs if name for reader in model.consumers.get(name, ())]
        readers = [reader for reader in readers if reader.op not in ("Shape", "Size")]
        crossing = [reader for reader in readers if results[reader.index].crosses]
        if not crossing:
            return next((reader.name for reader in readers if results[reader.index].total is not None), None)
        node = crossing[0]
    return None


def _suspect(case: Case, results: list[NodeResult], outcome: Outcome) -> Node | None:
    """Back from the worst output to where its error jumps, and on to where an infinity there was made."""

    def producers(node: Node) -> list[Node]:
        return [case.model.by_name[name] for name in results[node.index].producers]

    def drift(node: Node) -> float:
        return results[node.index].drift or 0.0

    node = case.model.producer.get(outcome.worst_output or "") if outcome.fails else None
    path = [node] if node else []
    while path and (earlier := [each for each in producers(path[-1]) if each.index < path[-1].index]):
        path.append(max(earlier, key=drift))
    if path:
        least = thresholds.FAULT_BEGINS * min(drift(path[0]), 1)
        node = next((each for each in reversed(path) if drift(each) > least), node)
    while node and (worst := next((p for p in producers(node) if results[p.index].total == np.inf), None)):
        node = worst
    return node
