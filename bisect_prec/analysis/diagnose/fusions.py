"""The cause of a failure in a deployed session: the format, or something that the optimiser did."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...base import thresholds
from ...base.phrases import number, percent
from ...base.search.boundary import find_boundary
from ...base.search.subset import minimize
from ...errors import CannotProbe, NodeError
from ...graph.model import Node
from ..case import IN_FLOAT64
from ..locate.bisect import Prober
from ..wording.causes import NO_TF32, REPORT_IT
from .causes import diagnose
from .causes.kernel import OfTheKernel
from .finding import Finding


@dataclass(frozen=True)
class Fusion(OfTheKernel):
    deployed: float | NodeError
    node_by_node: float
    """The prefix's error over its tolerance."""
    optimizers: tuple[str, ...]

    def sentence(self, finding: Finding) -> str:
        became = f"{finding.node.op} becomes {finding.fused_into}, and the" if finding.fused_into else "The"
        if isinstance(self.deployed, NodeError):
            result = f"raises ({self.deployed.reason})"
        else:
            result = f"is {number(self.deployed, 2)} times over the tolerance"
        alone = f"Node by node, it uses {percent(self.node_by_node)} of the tolerance."
        return f"{became} prefix that ends here {result}. {alone}"


def diagnose_session(prober: Prober, node: Node) -> Finding:
    case, subject, place = prober.case, prober.case.backend, prober.place_of(node)
    fused, plain = None if node.bodies else subject.fused_into(node), case.on(case.study.node_by_node())
    by_nodes = Prober(plain, plain.whole())
    here, probe = by_nodes.outcome(place), prober.outcome(place)
    assert here is not None and probe is not None
    if here.size >= thresholds.CURED * probe.size:
        # Node by node, the body of an If or a Loop can be bisected too.
        if node.bodies and here.fails:
            least, before = thresholds.FAULT_BEGINS * here.size, place - len(list(node.walk()))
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
        return not outcome.fails or outcome.size < thresholds.OPTIMIZER_CURED * probe.size

    names, is_tf32 = list(subject.optimizers), subject.deployment.uses_tf32 and passes_without((), use_tf32="0")
    cure = minimize(names, passes_without) if not is_tf32 and passes_without(names) else []
    remedies: tuple[str, ...] = ("lower --opt-level, change the provider's precision options", REPORT_IT)
    if is_tf32:
        remedies = (NO_TF32,)
    elif cure:
        remedies = (f"create the session with disabled_optimizers={list(cure)}, which cures it",)
    evidence = Fusion(probe.raised or probe.ratio, here.ratio, tuple(cure))
    return Finding("kernel", node, case.format, evidence, remedies, fused_into=fused)
