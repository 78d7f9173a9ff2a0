"""The cause of a failure in a deployed session: the format, or something that the optimiser did."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...backends.provider.deployed import Deployed
from ...base import thresholds
from ...base.search.subset import minimize
from ...errors import CannotProbe
from ...graph.model import Node
from ...report.readings import in_words
from ..locate.bisect import Prober
from ..readings import worst_reading
from ..wording.causes import REPORT_IT
from .causes import diagnose
from .causes.kernel import OfTheKernel
from .finding import Finding


@dataclass(frozen=True)
class Fusion(OfTheKernel):
    deployed: str
    node_by_node: str
    """How the outputs fare, with the graph up to this node run in each way."""
    optimizers: tuple[str, ...]

    def sentence(self, finding: Finding) -> str:
        became = f"{finding.node.op} becomes {finding.fused_into}, and the" if finding.fused_into else "The"
        return (
            f"{became} optimised session {self.deployed} when it runs the model up to here. "
            f"Run one by one, the same nodes do better ({self.node_by_node})."
        )


def diagnose_on_backend(prober: Prober, node: Node) -> Finding:
    """At a node whose probe has run. Single kernels can be looked into, and explain it if they err as much."""
    case, backend, place = prober.case, prober.case.backend, prober.place_of(node)
    if not isinstance(backend, Deployed):
        return diagnose(prober, node)

    def fused_into() -> str | None:
        """A segment stands for several nodes, so its last one is no fusion."""
        return None if case.oracle.inside(node) else backend.fused_into(node)

    alone, probe = prober.by_nodes.outcome(place), prober.outcome(place)
    assert alone and probe
    if alone.size >= thresholds.CURED * probe.size or not probe.fails:
        finding = diagnose(prober.by_nodes, node)
        return replace(finding, fused_into=fused_into()) if finding.is_fault else finding
    before = prober.outcome(place - 1)
    # The session's noise may be larger than that of its kernels alone.
    if before and before.size > thresholds.CURED * probe.size:
        return diagnose(prober.by_nodes, node)

    def passes_without(optimizers: Sequence[str]) -> bool:
        case.progress("Trying optimisers", 0, None)
        try:
            outcome = case.on(replace(case.study, backend=backend.without(optimizers))).run(
                prober.plan.up_to(node.index)
            )
        except CannotProbe:
            return False
        return not outcome.fails or outcome.size < thresholds.OPTIMIZER_CURED * probe.size

    names = backend.optimizers(node)
    cure = minimize(names, passes_without) if passes_without(names) else []
    remedies: tuple[str, ...] = ("lower --opt-level, change the provider's precision options", REPORT_IT)
    if cure:
        remedies = (f"create the session with disabled_optimizers={list(cure)}, which cures it",)
    failure = f"stops ({probe.raised.reason})" if probe.raised else f"fails ({in_words(worst_reading(probe))})"
    evidence = Fusion(failure, in_words(worst_reading(alone)), tuple(cure))
    return Finding("kernel", node, case.format, evidence, remedies, fused_into=fused_into())
