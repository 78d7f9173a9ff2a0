"""The part of the pipeline for a backend that can be probed: its faults, its noise, and the culprit of both."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..base.frozen import with_fields
from ..base.progress import News
from ..base.search.budget import Budget
from ..graph.model import Graph, Node
from ..programs.stepped import Stepped
from ..report import Culprit, Effect, Report, RowGroup
from ..report.grouping import group_nodes
from ..settings import Settings
from .case import Case
from .diagnose.causes.kernel import Miss
from .diagnose.causes.quantization import Coarse
from .diagnose.causes.segment import Unopened
from .diagnose.faults import Fault, Faults, GoOn, Kind, find_faults
from .diagnose.finding import Finding
from .diagnose.fusions import Fusion, diagnose_on_backend
from .diagnose.options import curing_option
from .investigation import Investigation
from .locate.screen import Placed, Screening
from .locate.shares import Shares, shares_of
from .locate.trace import Trace, trace
from .readings import noise_of
from .wording import notes
from .wording.causes import evidence_of, remedy_of

_UNSEARCHED = (
    "No culprit is named: the outputs pass, and the model cannot be cut at a crossing inside a body or a step."
)


def blame(
    report: Report, screening: Screening, traced: Trace, fails: bool, settings: Settings, with_shares: bool
) -> Investigation:
    case, others = screening.case, screening.worst[1:]
    told = set[tuple[str, str]]()
    # Where float64 itself is unstable, every rounding is a fault, and no cure means anything.
    if is_unstable := bool(report.doubt and report.doubt.kind == "unstable"):
        traced = replace(traced, suspect=next((n for n in case.model.nodes if traced.nodes[n.index].total), None))

    def go_on(fault: Finding) -> bool:
        if (fault.cause, fault.node.op) not in told:
            told.add((fault.cause, fault.node.op))
            case.progress(News(f"Found {fault.cause} at {fault.node.name}."), 0, None)
        return not is_unstable

    if settings.strict and not fails and (inner := _up_to_the_crossing(case, traced)):
        case, traced, others, fails = inner, replace(traced, outcome=inner.whole()), [], True
    is_unsearched = settings.strict and not fails and bool(traced.first_crossing)
    faults, shares, leader = _search(case, traced, others, fails, settings, with_shares, go_on)
    while leader and (segment := _unopened(faults, leader)):
        if segment.evidence == Unopened(too_wide=True):
            return Investigation(
                replace(report, probes=faults.probes, notes=(notes.on_wide_segment(segment.node, case),))
            )
        case = case.on(case.study.on(case.oracle.opened(case.model, segment.node), case.judge))
        traced, opened = trace(case), (*report.opened, segment.node.name)
        report = replace(report, nodes=tuple(traced.nodes), first_crossing=traced.first_crossing, opened=opened)
        faults, shares, leader = _search(case, traced, others, fails, settings, with_shares, go_on)
    listed = tuple(_faults(faults, case))
    faulty = {fault.node for fault in listed}
    share = shares.by_node().get(leader.node) if shares and leader else None
    culprit = listed[0] if listed else _culprit(leader, share) if leader else None
    if culprit and leader and faults.boundary and faults.boundary is not leader.node:
        culprit = replace(culprit, first_straw=faults.boundary.name)
    report = replace(
        report,
        culprit=culprit,
        faults=listed,
        # What a fault pushes out of range is no harmless mask.
        nodes=tuple(replace(node, drift=node.l2) if node.name in faulty else node for node in report.nodes),
        noise=noise_of(faults.noise) if listed and faults.noise else None,
        probes=faults.probes,
        row_groups=_row_groups(faults, screening) if report.failing_rows else (),
        notes=(*report.notes, *notes.on_probes(faults.probes), *notes.on_faults(faults)),
    )
    if is_unsearched:
        report = replace(report, notes=(*report.notes, _UNSEARCHED))
    report = _with_shares(report, shares, faults, settings.rank) if shares else report
    return Investigation(report, tuple(faults.findings), faults.plan())


def _search(
    case: Case, traced: Trace, others: list[Placed], fails: bool, settings: Settings, with_shares: bool, go_on: GoOn
) -> tuple[Faults, Shares | None, Finding | None]:
    """The faults, the shares of the noise that is left, and the culprit."""
    if not (fails and traced.outcome.fails):
        faults = Faults(noise=traced.outcome)
        return faults, _shares(case, faults, traced, settings) if settings.rank else None, None
    cases = (Case(case.study, placed.batch, case.progress) for placed in others)
    budget = Budget("Searching for faults", settings.budget, case.progress)
    faults = find_faults(case, traced, cases, settings.exhaustive, budget, go_on)
    shares = _shares(case, faults, traced, settings) if with_shares else None
    if faults.kinds:
        return faults, shares, faults.findings[0]
    leader = _leader_of_the_noise(faults, shares)
    if leader.is_fault:
        faults.kinds, faults.noise = [Kind([Fault(leader, {})], [traced.outcome])], None
    return faults, shares, leader


def _unopened(faults: Faults, leader: Finding) -> Finding | None:
    return next((found for found in (*faults.findings, leader) if isinstance(found.evidence, Unopened)), None)


def _up_to_the_crossing(case: Case, traced: Trace) -> Case | None:
    """Under --strict, the graph that ends at the first crossing is bisected."""
    node = case.model.by_name[traced.first_crossing.node] if traced.first_crossing else None
    if node is None or node.parent or case.program.is_stepped:
        return None
    if not (tensor := traced.nodes[node.index].tensor):
        return None
    model = case.model
    piece = replace(model, graph=Graph(model.graph.nodes[: model.position[node] + 1], model.graph.inputs, [tensor]))
    judge = case.judge.of_crossing(tensor)
    return Case(case.study.on(piece, judge), replace(case.batch, real_rows=None), case.progress)


def _shares(case: Case, faults: Faults, traced: Trace, settings: Settings) -> Shares | None:
    if faults.noise is None:
        return None
    budget = Budget("Measuring effects", settings.budget, case.progress)
    program, name, step = case.program, faults.noise.worst_output, None
    if isinstance(program, Stepped) and name and faults.noise.fails:
        program = program.only_at(name, int(faults.noise.judgements[name].by_row().argmax()))
        case, step = Case(case.study, replace(case.batch, program=program), case.progress), program.count - 1
    shares = shares_of(case.by_nodes, faults.plan(), traced.nodes[: len(case.model.nodes)], budget, settings.rank)
    return replace(shares, step=step)


def _leader_of_the_noise(faults: Faults, shares: Shares | None) -> Finding:
    """The node with the largest effect or, where none is known, the last straw."""
    assert faults.first and faults.boundary
    effects = {node: effect for node, effect in shares.effects.items() if effect} if shares else {}
    node: Node = max(effects, key=lambda node: (effects[node], -node.index), default=faults.boundary)
    return diagnose_on_backend(faults.first, node)


def _culprit(finding: Finding, share: float | None = None) -> Culprit:
    optimizers = finding.evidence.optimizers if isinstance(finding.evidence, Fusion) else ()
    return Culprit(
        finding.node.name,
        finding.cause,
        evidence_of(finding, share),
        remedy_of(finding),
        magnifier=finding.shown_by.name if finding.shown_by else None,
        iteration=finding.iteration,
        row=finding.evidence.row if isinstance(finding.evidence, Coarse) else None,
        fused_into=finding.fused_into,
        cured_by_disabling=", ".join(optimizers) or None,
        is_wrong_when_wide=isinstance(finding.evidence, Miss) and finding.evidence.is_right_when_wide is False,
    )


def _faults(faults: Faults, case: Case) -> Iterator[Culprit]:
    for number, kind in enumerate(faults.kinds):
        harm, option = max(harm.l2 for harm in kind.harm), curing_option(case, faults, kind)
        for fault in kind.faults:
            cured = sorted({node for nodes in fault.cure.values() for node in nodes}, key=lambda node: node.index)
            keep = tuple(node.name for node in cured if not node.bodies)
            culprit = replace(_culprit(fault.finding), kind=number, harm=harm, keep=keep)
            if option:
                culprit = replace(
                    culprit, remedy=f"{culprit.remedy} {option}", provider_option=f"{option.key}={option.value}"
                )
            yield culprit


def _row_groups(faults: Faults, screening: Screening) -> tuple[RowGroup, ...]:
    """The rows that each kind of fault breaks alone, unless all break the same."""
    groups = []
    for kind in faults.kinds if len(faults.kinds) > 1 else ():
        harms = ((placed, harm) for placed, harm in zip(screening.worst, kind.harm, strict=False) if harm.judgements)
        rows = [
            placed.first_row + row for placed, harm in harms for row in np.flatnonzero(harm.row_ratios(0) > 1).tolist()
        ]
        if rows:
            groups.append(RowGroup(kind.faults[0].finding.node.name, tuple(sorted(rows))))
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
        nodes=tuple(with_fields(node, share=by_name.get(node.name)) for node in report.nodes),
        notes=(*report.notes, *notes.on_shares(shares, thorough)),
    )
