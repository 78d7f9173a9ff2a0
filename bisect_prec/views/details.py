"""What the TUI and the HTML page say of one node, one module or one probe, as plain text."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..base.numerics.error import ULP_EDGES
from ..base.numerics.formats import FORMATS
from ..base.phrases import counted, instead_of, listed, number, percent, relative, shape_text
from ..report import Effect, Element, NodeResult, OutputResult, Probe, Quantization, Report
from ..report.readings import in_words
from .findings import Paragraph, iteration_text
from .marks import error_text, grid_error, handed_on, has_shares, kinds_of, marks_of, share_text, ulps_apart, worst

ULP_LABELS = ("0", *(f"≤{edge:g}" if edge < 1024 else f"≤{edge / 1024:g}k" for edge in ULP_EDGES[1:]), "more", "inf")
PROBES_EXPLAINED = "Each probe runs the model as tested up to a node and in float64 after it, and judges the outputs."
# A fault that adds less than this part of the error that it inherits does not show in its figures.
_HIDDEN = 0.1


class Gauge(NamedTuple):
    """Places on a log scale from the format's smallest subnormal, at 0, to its largest value, at 1."""

    normal: float
    reach: float
    """Of the tensor's largest magnitude."""
    smallest: str
    largest: str


def output_result(output: OutputResult) -> str:
    """Earlier releases saved no reading."""
    is_old = output.reading is None and output.subject_shape is None
    return f"{relative(output.l2)} off" if is_old else in_words(output.reading)


class Details:
    def __init__(self, report: Report) -> None:
        self._report, self._has_shares = report, has_shares(report)
        self.marks = marks_of(report)
        self._effects = {effect.node: effect for effect in report.ranking or ()}
        self._module_effects = {effect.node: effect for effect in report.module_ranking or ()}
        self._faults = {
            fault.node: (fault, count, f"{place:,} of {len(kind):,} nodes of one kind" if kind[1:] else "")
            for count, kind in enumerate(kinds_of(report), 1)
            for place, fault in enumerate(kind, 1)
        }

    def of_node(self, node: NodeResult) -> Iterator[Paragraph]:
        yield from self._blame(node)
        yield from self._findings(node)
        yield from self._share([node], self._effects.get(node.name), is_fault=node.name in self._faults)
        if self._is_hidden(node):
            yield Paragraph("hidden", "Another fault has already ruined its inputs. It shows once that one is cured.")
            node = replace(node, local=None)
        yield from _errors(node, self._report.setup.inner_l2_limit)
        if node.iteration:
            yield Paragraph("worst in", iteration_text(node.iteration, self._report))
        yield from _description(node)

    def _is_hidden(self, node: NodeResult) -> bool:
        """The figures are of the run with no fault cured, in which a later fault may add nothing."""
        if node.name not in self._faults or len(self._faults) < 2 or node.overflows:
            return False
        return node.local is not None and node.local < _HIDDEN * (node.inherited or 0)

    def of_module(self, name: str, nodes: Sequence[NodeResult]) -> Iterator[Paragraph]:
        faults = [node.name for node in nodes if node.name in self._faults]
        yield Paragraph("holds", counted(len(nodes), "node"))
        if faults:
            yield Paragraph("faults", listed(faults, 3))
        yield from self._share(nodes, self._module_effects.get(name))
        if (error := handed_on(nodes)) is None:
            yield Paragraph("error", "not measured")
        else:
            local = error_text(worst(node.local for node in nodes))
            yield Paragraph("error", f"{relative(error)} at its end; the worst local error is {local}")

    def hidden_mark(self, nodes: Sequence[NodeResult]) -> str:
        """What to write beside a folded module."""
        if any(self.marks.get(node.name) == "culprit" for node in nodes):
            return "culprit"
        faults = sum(node.name in self._faults for node in nodes)
        return counted(faults, "fault") if faults else ""

    def leaders(self, members: Sequence[int], most: int = 5) -> list[int]:
        """The nodes of a module with the largest shares or, without shares, the largest local errors."""
        nodes = self._report.nodes
        sizes = {index: (nodes[index].share if self._has_shares else nodes[index].local) or 0 for index in members}
        return sorted(filter(sizes.__getitem__, members), key=lambda index: -sizes[index])[:most]

    def _blame(self, node: NodeResult) -> Iterator[Paragraph]:
        culprit = self._report.culprit
        fault, count, place = self._faults.get(node.name, (culprit, 0, ""))
        if fault and fault.node == node.name:
            if place:
                yield Paragraph(f"fault {count}", place)
            yield Paragraph("cause", f"{fault.cause}: {fault.evidence}")
            if not self._report.doubt:
                yield Paragraph("remedy", fault.remedy)
        for shown in self._report.faults or filter(None, [culprit]):
            if shown.magnifier == node.name:
                yield Paragraph("shows it", f"This node turns the error of {shown.node} into the failure.")

    def _findings(self, node: NodeResult) -> Iterator[Paragraph]:
        crossing, comparison = self._report.first_crossing, self._report.comparison
        if comparison and comparison.node == node.name and comparison.detail:
            yield Paragraph("differs", comparison.detail)
        if crossing and crossing.node == node.name:
            heals = f" It heals at {crossing.heals_at}." if crossing.heals_at else ""
            yield Paragraph("crossing", f"The first outside the tolerance: {crossing.detail}.{heals}")
        if node.unchecked:
            yield Paragraph("UNCHECKED", f"{node.unchecked}. An error here cannot be seen.")

    def _share(self, nodes: Sequence[NodeResult], effect: Effect | None, is_fault: bool = False) -> Iterator[Paragraph]:
        cured = ", with the faults cured" if self._faults else ""
        if self._has_shares and not is_fault:
            share = share_text(nodes)
            yield Paragraph("share", "unknown" if share == "?" else f"{share} of the noise{cured}")
        if effect:
            whose = f", from the {effect.nodes:,} nodes of its kind" if is_fault and effect.nodes > 1 else ""
            basis = "measured" if effect.measured else "estimated" + (", once it is cured" if is_fault else "")
            size = relative(effect.effect) if math.isfinite(effect.effect) else "infinite or NaN"
            yield Paragraph("effect", f"{size} at the outputs{whose} ({basis})")


def _errors(node: NodeResult, l2_limit: float | None) -> Iterator[Paragraph]:
    if node.drift is not None:
        text = f"{relative(node.drift)} off as a whole" if math.isfinite(node.drift) else "infinite or NaN"
        if math.isfinite(node.drift) and (node.total == math.inf or node.drift < (node.l2 or 0)):
            text += f", without the elements that {node.format} cannot hold, such as a mask"
        yield Paragraph("error", text if l2_limit is None else f"{text}, limit {relative(l2_limit)}")
    elif node.total is None:
        yield Paragraph("error", "not measured")
    if node.total is None:
        return
    label = "error" if node.drift is None else "at worst"
    yield Paragraph(label, f"{_worst_element(node.total, node.ratio if l2_limit is None else None)}{_origin(node)}")
    parts = [
        f"{name} {relative(x)}" for name, x in (("local", node.local), ("inherited", node.inherited)) if x is not None
    ]
    if node.gain is not None:
        parts.append(f"gain {number(node.gain, 2)}")
    if node.total and parts:
        yield Paragraph("", ", ".join(parts))


def _worst_element(total: float, ratio: float | None) -> str:
    """Its limit is the error at which the ratio would be 1."""
    if not math.isfinite(total):
        return "an element is infinitely far off"
    if not total:
        return "no error at all"
    text = f"an element {relative(total)} off"
    return f"{text}, limit {relative(total / ratio)}" if ratio else text


def _description(node: NodeResult) -> Iterator[Paragraph]:
    if node.shape is not None:
        inputs = " ".join(map(shape_text, node.input_shapes))
        yield Paragraph("shapes", f"{inputs} → {shape_text(node.shape)} {node.format}, as {node.tensor}".lstrip())
    if node.weights:
        yield Paragraph("weights", listed(node.weights, 8))
    if node.attributes:
        yield Paragraph("attrs", ", ".join(f"{name}={value}" for name, value in node.attributes.items()))
    if node.source or node.code:
        yield Paragraph("source", "  ".join(filter(None, (node.source, node.code))))
    for fit in node.quantization:
        yield Paragraph("quantised", _grid(fit))
    for element in node.worst:
        yield Paragraph("worst", element_text(element, node.format))
    if node.low is not None and node.high is not None:
        yield Paragraph("range", f"{number(node.low)} to {number(node.high)} in float64{_headroom(node)}")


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
        f"{fit.tensor} spans {number(fit.true_low)} to {number(fit.true_high)}, and its codes {number(fit.low)} to "
        f"{number(fit.high)} in steps of {number(fit.step, 2)}: {percent(fit.clipped)} clipped, "
        f"error {grid_error(fit)} (SQNR {fit.sqnr:.0f} dB)"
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
    share = magnitude / fmt.largest
    return f": {percent(share) if share >= 1e-4 else 'under 0.01%'} of {fmt.name}'s largest"


def gauge_of(node: NodeResult) -> Gauge | None:
    fmt, magnitude = FORMATS.get(node.format or ""), _magnitude(node)
    if fmt is None or not 0 < magnitude < math.inf:
        return None
    low, high = math.log(fmt.smallest_subnormal), math.log(fmt.largest)
    normal, reach = ((math.log(x) - low) / (high - low) for x in (fmt.smallest_normal, magnitude))
    return Gauge(normal, reach, number(fmt.smallest_subnormal, 2), number(fmt.largest, 2))


def is_sampled(node: NodeResult) -> bool:
    """Whether the histogram counts only a sample and the worst element."""
    return 0 < sum(node.ulps) < math.prod(node.shape or ())


def element_text(element: Element, format: str | None) -> str:
    return (
        f"At {list(element.index)} it gives {instead_of(element.got, element.reference)}{ulps_apart(element, format)}"
    )


def probe_result(probe: Probe) -> str:
    if probe.note or probe.ratio is None:
        return probe.note or ""
    # Earlier releases saved only the ratio.
    is_old = probe.reading is None and math.isfinite(probe.ratio)
    return f"{number(probe.ratio, 3)} times the limit" if is_old else in_words(probe.reading)
