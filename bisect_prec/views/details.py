"""What the TUI and the HTML page say of one node, one module or one probe, as plain text."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..numerics.error import ULP_EDGES
from ..numerics.formats import FORMATS
from ..phrases import counted, number, percent, shape_text, told_apart
from ..report import Element, NodeResult, Probe, Quantization, Report
from .findings import Paragraph
from .marks import error_text, worst

ULP_LABELS = ("0", *(f"≤{edge:g}" if edge < 1024 else f"≤{edge / 1024:g}k" for edge in ULP_EDGES[1:]), "more", "inf")
PROBES_EXPLAINED = "Each probe runs the graph as the subject up to a node, and in float64 after it."


class Gauge(NamedTuple):
    """Places on a log scale from the format's smallest subnormal, at 0, to its largest value, at 1."""

    normal: float
    reach: float
    """Of the tensor's largest magnitude."""
    smallest: str
    largest: str


def against_tolerance(ratio: float | None) -> str:
    if ratio is None:
        return "not measured"
    if not math.isfinite(ratio):
        return "infinitely over tolerance"
    if ratio > 1:
        return f"{number(ratio, 2 if ratio > 1.1 else 4)}x over tolerance"
    return f"{percent(ratio)} of the tolerance"


def node_facts(node: NodeResult, report: Report) -> Iterator[Paragraph]:
    yield from _findings(node, report)
    if node.total is not None:
        figures = {"total": node.total, "local": node.local, "inherited": node.inherited, "gain": node.gain}
        yield Paragraph("error", ", ".join(f"{name} {error_text(x)}" for name, x in figures.items() if x is not None))
        if node.total:
            yield Paragraph("", f"{against_tolerance(node.ratio)}{_origin(node)}")
    if node.shape is not None:
        inputs = " ".join(map(shape_text, node.input_shapes))
        yield Paragraph("shapes", f"{inputs} → {shape_text(node.shape)} {node.format}, as {node.tensor}".lstrip())
    if node.attributes:
        yield Paragraph("attrs", ", ".join(f"{name}={value}" for name, value in node.attributes.items()))
    if node.source or node.code:
        yield Paragraph("source", "  ".join(filter(None, (node.source, node.code))))
    if node.iteration:
        yield Paragraph("loop", f"The worst iteration is {', '.join(map(str, node.iteration))}.")
    for fit in node.quantization:
        yield Paragraph("grid", _grid(fit))
    for element in node.worst:
        yield Paragraph("worst", element_text(element))
    if node.low is not None and node.high is not None:
        yield Paragraph("range", f"{number(node.low)} to {number(node.high)} in float64{_headroom(node)}")


def _findings(node: NodeResult, report: Report) -> Iterator[Paragraph]:
    culprit, crossing, comparison = report.culprit, report.first_crossing, report.comparison
    if culprit and culprit.node == node.name:
        yield Paragraph("cause", f"{culprit.cause}: {culprit.evidence}")
        yield Paragraph("remedy", culprit.remedy)
    elif culprit and culprit.magnifier == node.name:
        yield Paragraph("shows it", f"This node turns the error of {culprit.node} into the failure.")
    if comparison and comparison.node == node.name and comparison.detail:
        yield Paragraph("differs", comparison.detail)
    if crossing and crossing.node == node.name:
        heals = f" It heals at {crossing.heals_at}." if crossing.heals_at else ""
        yield Paragraph("crossing", f"The first outside the tolerance: {crossing.detail}.{heals}")
    if node.unchecked:
        yield Paragraph("UNCHECKED", f"{node.unchecked}. An error here cannot be seen.")
    for effect in report.ranking or ():
        if effect.node == node.name:
            yield Paragraph("effect", f"{error_text(effect.effect)} at the outputs (relative L2), from this node alone")


def _origin(node: NodeResult) -> str:
    if node.overflows:
        return "; it overflows here"
    if node.local is None or node.inherited is None:
        return ""
    if node.local > 2 * node.inherited:
        return "; most of it arises here"
    return "; most of it is inherited" if node.inherited > 2 * node.local else ""


def _grid(fit: Quantization) -> str:
    return (
        f"{fit.tensor} spans {number(fit.true_low)} to {number(fit.true_high)}, and its grid {number(fit.low)} to "
        f"{number(fit.high)} in steps of {number(fit.step, 2)}: {percent(fit.clipped)} clipped, SQNR {fit.sqnr:.0f} dB"
    )


def _magnitude(node: NodeResult) -> float:
    return max(abs(node.low or 0), abs(node.high or 0))


def _headroom(node: NodeResult) -> str:
    fmt, magnitude = FORMATS.get(node.format or ""), _magnitude(node)
    if fmt is None or not magnitude:
        return ""
    if magnitude > fmt.largest:
        return f": beyond {fmt.name}'s largest, {number(fmt.largest)}"
    if magnitude < fmt.smallest_normal:
        return f": all below {fmt.name}'s smallest normal, {number(fmt.smallest_normal)}"
    return f": {percent(magnitude / fmt.largest)} of {fmt.name}'s largest"


def gauge_of(node: NodeResult) -> Gauge | None:
    fmt, magnitude = FORMATS.get(node.format or ""), _magnitude(node)
    if fmt is None or not 0 < magnitude < math.inf:
        return None
    low, high = math.log(fmt.smallest_subnormal), math.log(fmt.largest)
    normal, reach = ((math.log(x) - low) / (high - low) for x in (fmt.smallest_normal, magnitude))
    return Gauge(normal, reach, number(fmt.smallest_subnormal, 2), number(fmt.largest, 2))


def is_sampled(node: NodeResult) -> bool:
    """Whether the histogram leaves elements out, so that it may lack the worst."""
    return 0 < sum(node.ulps) < math.prod(node.shape or ())


def element_text(element: Element) -> str:
    got, reference = told_apart(element.got, element.reference)
    apart = f" ({number(element.ulps)} ULPs)" if element.ulps is not None and element.ulps < math.inf else ""
    return f"{got} for {reference} at {list(element.index)}{apart}"


def module_facts(name: str, nodes: Sequence[NodeResult], report: Report) -> Iterator[Paragraph]:
    total, local = worst(node.total for node in nodes), worst(node.local for node in nodes)
    outside = f", {sum(node.crosses for node in nodes):,} outside the tolerance" if total is not None else ""
    yield Paragraph("holds", counted(len(nodes), "node") + outside)
    if total is not None:
        yield Paragraph("error", f"at worst, total {error_text(total)} and local {error_text(local)}")
    for effect in report.module_ranking or ():
        if effect.node == name:
            yield Paragraph("effect", f"{error_text(effect.effect)} at the outputs (relative L2), from it alone")


def largest_local(members: Sequence[int], report: Report, most: int = 5) -> list[int]:
    """The nodes of a module that add the most error of their own."""
    adding = (index for index in members if report.nodes[index].local)
    return sorted(adding, key=lambda index: -(report.nodes[index].local or 0))[:most]


def probe_result(probe: Probe) -> str:
    measured = None if probe.ratio is None else against_tolerance(probe.ratio)
    return "; ".join(filter(None, (measured, probe.note)))
