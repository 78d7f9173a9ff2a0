"""The cause of a failure in a deployed session: the format, or something that the optimiser did."""

from collections.abc import Sequence
from dataclasses import replace

from ...base.search.boundary import find_boundary
from ...base.search.subset import minimize
from ...errors import CannotProbe
from ...graph.model import Node
from ..case import IN_FLOAT64
from ..locate.bisect import Prober
from .causes import diagnose
from .finding import Finding, Fusion, Remedy


def diagnose_session(prober: Prober, node: Node) -> Finding:
    case, subject, place = prober.case, prober.case.backend, prober.place_of(node)
    fused, plain = None if node.bodies else subject.fused_into(node), case.on(case.study.node_by_node())
    by_nodes = Prober(plain, plain.whole())
    here, probe = by_nodes.outcome(place), prober.outcome(place)
    assert here is not None and probe is not None
    if here.size >= probe.size / 2:
        # Node by node, the body of an If or a Loop can be bisected too.
        if node.bodies and here.fails:
            least, before = here.size / 10, place - len(list(node.walk()))
            fails = by_nodes.test(lambda outcome: outcome.fails and outcome.size >= least)
            node = case.model.nodes[find_boundary(fails, before, place)[1]]
        return replace(diagnose(by_nodes, node), fused_into=fused)

    def passes_without(optimizers: Sequence[str], **options: str) -> bool:
        case.progress("Trying optimisers", 0, None)
        other, rest = subject.without(optimizers, **options), case.rule(IN_FLOAT64)
        try:
            outcome = case.attempt(lambda: other.run_prefix(case.start(), case.model.position[node] + 1).finish(rest))
        except CannotProbe:
            return False
        return not outcome.fails or outcome.size < probe.size / 10

    names, is_tf32 = list(subject.optimizers), subject.deployment.uses_tf32 and passes_without((), use_tf32="0")
    cure = minimize(names, passes_without) if not is_tf32 and passes_without(names) else []
    remedies: tuple[Remedy, ...] = ("disable_optimizers",) if cure else ("lower_optimization", "report")
    remedies = ("no_tf32",) if is_tf32 else remedies
    evidence = Fusion(probe.raised or probe.ratio, here.ratio, tuple(cure))
    return Finding("kernel", node, case.format, evidence, remedies, fused_into=fused)
