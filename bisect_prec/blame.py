"""The part of the pipeline for a subject that can be probed: its faults, its noise, and the culprit of both."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from .diagnose.causes import diagnose
from .diagnose.faults import Fault, Faults, Kind, find_faults
from .diagnose.finding import Finding, Fusion, Unopened
from .diagnose.fusions import diagnose_session
from .experiment import Case
from .graph.model import Graph, Node
from .grouping import group_nodes
from .judge.metrics import ELEMENTWISE, Metric
from .locate.screen import Screening
from .locate.shares import Shares, shares_of
from .locate.trace import Trace, trace
from .report import Culprit, Effect, Noise, Report, RowGroup
from .search.budget import Budget
from .settings import Settings
from .wording import notes
from .wording.causes import evidence_of, remedy_of


def blame(report: Report, screening: Screening, traced: Trace, fails: bool, settings: Settings) -> Report:
    case, faults = screening.case, Faults(noise=traced.outcome)
    others = screening.worst[1:]
    if settings.strict and not fails and (inner := _up_to_the_crossing(case, traced)):
        case, traced, others, fails = inner, replace(traced, outcome=inner.whole()), [], True
    fails = fails and traced.outcome.fails
    while True:
        if fails:
            budget = Budget("Searching for faults", settings.budget, case.progress)
            cases = (Case(case.bench, placed.batch, case.progress) for placed in others)
            faults = find_faults(case, traced, cases, settings.exhaustive, budget)
        findings = [fault.finding for kind in faults.kinds for fault in kind.faults]
        shares = _shares(case, faults, traced, settings) if fails or settings.rank else None
        if fails and not findings:
            findings = [_leader_of_the_noise(faults, shares)]
        segment = next((found for found in findings if isinstance(found.evidence, Unopened)), None)
        if segment is None:
            break
        if segment.evidence == Unopened(too_wide=True):
            return replace(report, probes=faults.probes, notes=(notes.on_wide_segment(segment.node, case),))
        opened = case.bench.on(case.emulation.opened(case.model, segment.node), case.judge)
        traced = trace(case := case.on(opened))
        fails, faults = traced.outcome.fails, Faults(noise=traced.outcome)
        report = replace(
            report,
            nodes=tuple(traced.nodes),
            first_crossing=traced.first_crossing,
            opened=(*report.opened, segment.node.name),
        )

    by_node = shares.by_node() if shares else {}
    if findings and findings[0].is_fault and not faults.kinds:
        faults.kinds, faults.noise = [Kind([Fault(findings[0], {})], [traced.outcome])], None
    listed = tuple(_faults(faults))
    culprit = listed[0] if listed else _culprit(findings[0], by_node.get(findings[0].node)) if findings else None
    if (culprit and faults.boundary and faults.boundary.top.name != case.model.by_name[culprit.node].top.name) or (
        culprit and faults.boundary and faults.boundary.name != culprit.node and "nodes" in case.subject.can
    ):
        culprit = replace(culprit, first_straw=faults.boundary.name)
    noise = faults.noise if listed else None
    report = replace(
        report,
        culprit=culprit,
        faults=listed,
        noise=Noise(noise.worst_output or "", noise.judgements[noise.worst_output or ""].l2, noise.ratio)
        if noise and noise.judgements
        else None,
        probes=faults.probes,
        row_groups=_row_groups(faults, screening) if report.failing_rows else (),
        notes=(*notes.on_probes(faults.probes), *notes.on_faults(faults)),
    )
    return _with_shares(report, shares, faults, settings.rank) if shares else report


def _up_to_the_crossing(case: Case, traced: Trace) -> Case | None:
    """Under --strict, the graph that ends at the first crossing is bisected."""
    node = case.model.by_name[traced.first_crossing.node] if traced.first_crossing else None
    if node is None or node.parent or not (tensor := traced.nodes[node.index].tensor):
        return None
    model, limit = case.model, case.judge.inner_l2_limit
    piece = replace(model, graph=Graph(model.graph.nodes[: model.position[node] + 1], model.graph.inputs, [tensor]))
    judge = replace(case.judge.on([]), outputs={tensor: (ELEMENTWISE if limit is None else Metric("l2", limit),)})
    return Case(case.bench.on(piece, judge), replace(case.batch, real_rows=None), case.progress)


def _shares(case: Case, faults: Faults, traced: Trace, settings: Settings) -> Shares | None:
    if faults.noise is None or "nodes" not in case.subject.can:
        return None
    budget = Budget("Measuring effects", settings.budget, case.progress)
    return shares_of(case, faults.plan(), traced.nodes[: len(case.model.nodes)], budget, settings.rank)


def _leader_of_the_noise(faults: Faults, shares: Shares | None) -> Finding:
    """The node with the largest effect or, where none is known, the last straw."""
    assert faults.first and faults.boundary
    effects = {node: effect for node, effect in shares.effects.items() if effect} if shares else {}
    node: Node = max(effects, key=lambda node: (effects[node], -node.index), default=faults.boundary)
    return (diagnose_session if "optimizers" in faults.first.case.subject.can else diagnose)(faults.first, node)


def _culprit(finding: Finding, share: float | None = None) -> Culprit:
    optimizers = finding.evidence.optimizers if isinstance(finding.evidence, Fusion) else ()
    return Culprit(
        finding.node.name,
        finding.cause,
        evidence_of(finding, share),
        remedy_of(finding),
        magnifier=finding.shown_by.name if finding.shown_by else None,
        iteration=finding.iteration,
        fused_into=finding.fused_into,
        cured_by_disabling=", ".join(optimizers) or None,
    )


def _faults(faults: Faults) -> Iterator[Culprit]:
    for number, kind in enumerate(faults.kinds):
        for fault in kind.faults:
            cured = sorted({node for nodes in fault.cure.values() for node in nodes}, key=lambda node: node.index)
            keep = tuple(node.name for node in cured if not node.bodies)
            yield replace(_culprit(fault.finding), kind=number, harm=max(harm.l2 for harm in kind.harm), keep=keep)


def _row_groups(faults: Faults, screening: Screening) -> tuple[RowGroup, ...]:
    """The rows that each kind of fault breaks alone, unless all break the same."""
    groups = []
    for kind in faults.kinds if len(faults.kinds) > 1 else ():
        harms = ((placed, harm) for placed, harm in zip(screening.worst, kind.harm, strict=False) if harm.judgements)
        rows = [
            placed.first_row + row for placed, harm in harms for row in np.flatnonzero(harm.row_ratios(0) > 1).tolist()
        ]
        groups += [RowGroup(kind.faults[0].finding.node.name, tuple(sorted(rows)))] * bool(rows)
    return tuple(groups) if len({group.rows for group in groups}) > 1 else ()


def _with_shares(report: Report, shares: Shares, faults: Faults, thorough: bool) -> Report:
    by_name = {node.name: share for node, share in shares.by_node().items()}
    effects = {node.name: Effect(node.name, x, measured=node in shares.measured) for node, x in shares.effects.items()}
    modules = []
    for group in list(group_nodes(report.nodes).groups())[1:]:
        own = [effects.get(report.nodes[index].name) for index in group.members]
        if group.name in shares.modules:
            modules.append(Effect(group.name, shares.modules[group.name], len(own), measured=True))
        elif all(own):
            modules.append(
                Effect(
                    group.name, float(np.linalg.norm([each.effect for each in own if each])), len(own), measured=False
                )
            )
    for kind in faults.kinds:
        name = kind.faults[0].finding.node.name
        effects[name] = Effect(name, max(harm.l2 for harm in kind.harm), len(kind.faults), measured=True)
    ranked = (effects[node.name] for node in report.nodes if node.name in effects)
    return replace(
        report,
        explained=None if shares.lacking else shares.explained,
        ranking=tuple(sorted(ranked, key=lambda each: -each.effect)),
        module_ranking=tuple(sorted(modules, key=lambda each: -each.effect)),
        nodes=tuple(replace(node, share=by_name.get(node.name)) for node in report.nodes),
        notes=(*report.notes, *notes.on_shares(shares, thorough)),
    )
