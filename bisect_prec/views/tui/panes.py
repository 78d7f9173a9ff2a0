"""The lines of the detail panes."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from ...base.phrases import counted, listed, percent
from ...report import NodeResult, OutputResult, Report
from ...report.grouping import Group
from .. import details, step_lines
from ..findings import Paragraph, findings
from ..headline import headline
from ..links import Links
from ..marks import BARS, VERDICT_STYLES, drift_of, drift_style, error_text, plain, share_text
from ..steps import sentences
from .heatmap import HeatMap
from .lines import HIGHLIGHT, link

_LABEL = 10
_LISTED = 6
_LABEL_STYLES = {
    "cause": "bold red",
    "Culprit": "bold red",
    "Fault": "bold red",
    "fault": "bold red",
    "UNCHECKED": "bold yellow reverse",
}


class Trial(NamedTuple):
    """A what-if that has been run."""

    nodes: frozenset[int]
    wide: str
    ratio: float
    outputs: tuple[OutputResult, ...]
    raised: str | None


class Panes:
    def __init__(self, report: Report, links: Links, console: Console) -> None:
        self._report, self._links, self._console = report, links, console
        self._details = details.Details(report)

    def node(self, index: int, width: int) -> list[Text]:
        node = self._report.nodes[index]
        title = Text.assemble(plain(node.name, "bold"), plain(f"  {node.op}", "cyan"))
        if (module := "/".join(node.module)) not in node.name:
            title.append_text(plain(f"  in {module}", "dim"))
        lines = [*self._wrapped(title, width), *self._paragraphs(self._details.of_node(node), width)]
        lines += _gauge(node, width)
        lines += _histogram(node, width)
        lines += self._listed("reads", self._links.producers[index], self._error, width)
        return lines + self._listed("feeds", self._links.consumers[index], self._error, width)

    def module(self, group: Group, width: int) -> list[Text]:
        facts = self._details.of_module(group.name, [self._report.nodes[index] for index in group.members])
        return [
            *self._wrapped(plain(group.name or group.label, "bold"), width),
            *self._paragraphs(facts, width),
            *self._listed("adds most", self._details.leaders(group.members), _own_part, width),
        ]

    def heat_map(self, heat: HeatMap, width: int, height: int) -> list[Text]:
        caption = self.note(heat.caption(), width)
        room = height - len(caption)
        room = max(room - len(heat.worst), min(room, 14))
        worst = (
            Paragraph("" if rank else "worst", details.element_text(e, heat.format))
            for rank, e in enumerate(heat.worst)
        )
        return [*caption, *heat.lines(width, room), *self._paragraphs(worst, width)]

    def probes(self, cursor: int | None, width: int) -> list[Text]:
        if not self._report.probes:
            return self.note("Nothing was bisected. Only a failure is.", width)
        lines = self.note(details.PROBES_EXPLAINED, width)
        results = [details.probe_result(probe) for probe in self._report.probes]
        room = min(max(map(len, results)), width // 2)
        for count, (probe, result) in enumerate(zip(self._report.probes, results, strict=True), 1):
            index = self._links.index[probe.node]
            line = Text.assemble(
                (f"{count:>3} ", "dim"),
                (f"{probe.verdict:<8}", VERDICT_STYLES.get(probe.verdict, "dim")),
                plain(f"{result:<{room}} "),
                (f"{probe.index:>5} ", "dim"),
            )
            line.append_text(self._link(index, width - line.cell_len))
            lines.append(Text.assemble(line, style=HIGHLIGHT) if index == cursor else line)
        return lines

    def findings(self, width: int) -> list[Text]:
        report = self._report
        top = Paragraph(report.verdict.upper(), " ".join(headline(report)))
        lines, kinds = self._paragraphs([top], width), iter(enumerate(self._links.kinds))
        for paragraph in findings(report):
            lines += self._paragraphs([paragraph], width)
            if paragraph.label.startswith("Fault"):
                lines.append(self._way_to(*next(kinds), width))
        return lines

    def steps(self, width: int, height: int) -> list[Text]:
        report = self._report
        parts = (
            step_lines.plot_lines(report, width, min(max(height // 3, 3), 10)),
            self._paragraphs((Paragraph(label, text) for label, text in sentences(report)), width),
            step_lines.text_lines(report, self._console, width),
            step_lines.table_lines(report),
        )
        return [line for part in parts if part for line in (Text(), *part)][1:]

    def _way_to(self, kind: int, faults: Sequence[int], width: int) -> Text:
        line = Text.assemble((f"{'  go to':{_LABEL}}", "dim"))
        if faults[1:]:
            return line + link(f"any of the {len(faults):,}", None, f"repeats({kind})", width - _LABEL)
        return line + self._link(faults[0], width - _LABEL)

    def what_if(self, wide: frozenset[int], trials: Sequence[Trial], width: int) -> list[Text]:
        """The newest trial comes first."""
        lines = []
        if not wide:
            lines += self.note("Mark nodes or modules with m. Then w runs them in the next wider format.", width)
        elif not (trials and trials[-1].nodes == wide):
            lines += self._paragraphs([Paragraph("marked", f"{self._names(wide)}. Press w to try them.")], width)
        for trial in reversed(trials):
            worst = max(trial.outputs, key=lambda output: output.ratio, default=None)
            result = details.output_result(worst) if worst and not trial.raised else f"It stops: {trial.raised}"
            told = [Paragraph("FAIL" if trial.ratio > 1 else "PASS", f"{result}, with these in {trial.wide}:")]
            told.append(Paragraph("", self._names(trial.nodes)))
            if trial is trials[-1]:
                told += map(self._change, trial.outputs)
            lines += self._paragraphs(told, width)
        if trials:
            lines += self.note(
                "Measured on the traced batch. e writes the marks as a model, and checks it on all the data.", width
            )
        return lines

    def note(self, text: str, width: int) -> list[Text]:
        return self._wrapped(plain(text, "dim"), width)

    def _change(self, output: OutputResult) -> Paragraph:
        now = f"{output.name}: {details.output_result(output)}"
        before = next((old for old in self._report.outputs if old.name == output.name), None)
        was = f" (was {details.output_result(before)})" if before else ""
        return Paragraph("output", now + was)

    def _names(self, indices: frozenset[int]) -> str:
        names = [self._report.nodes[index].name for index in sorted(indices)]
        return f"{counted(len(names), 'node')} ({listed(names)})"

    def _link(self, index: int, width: int) -> Text:
        name = self._report.nodes[index].name
        return link(name, self._details.marks.get(name), f"go({index})", width)

    def _error(self, node: NodeResult) -> Text:
        return Text(f"{error_text(drift_of(node)):<8}", drift_style(drift_of(node), self._report))

    def _listed(
        self, label: str, indices: Sequence[int], figure: Callable[[NodeResult], Text], width: int
    ) -> list[Text]:
        lines: list[Text] = []
        for index in indices[:_LISTED]:
            line = Text.assemble((f"{'' if lines else label:{_LABEL}}", "dim"), figure(self._report.nodes[index]))
            lines.append(line + self._link(index, width - line.cell_len))
        if len(indices) > _LISTED:
            lines.append(Text(f"{'':{_LABEL}}and {len(indices) - _LISTED:,} more", "dim"))
        return lines

    def _paragraphs(self, paragraphs: Iterable[Paragraph], width: int) -> list[Text]:
        lines = []
        for label, text, is_command in paragraphs:
            style = VERDICT_STYLES.get(label.lower()) or _LABEL_STYLES.get(label.rstrip(" 0123456789"), "dim")
            indent = max(_LABEL, len(label) + 1)
            for position, line in enumerate(self._wrapped(plain(text, "cyan" if is_command else ""), width - indent)):
                lines.append(Text.assemble((f"{'' if position else label:{indent}}", style), line))
        return lines

    def _wrapped(self, text: Text, width: int) -> list[Text]:
        return [text] if text.cell_len <= width else list(text.wrap(self._console, max(width, 8)))


def _own_part(node: NodeResult) -> Text:
    return Text(f"{error_text(node.local) if node.share is None else share_text([node]):<8}")


def _gauge(node: NodeResult, width: int) -> list[Text]:
    gauge = details.gauge_of(node)
    if gauge is None:
        return []
    cells = min(width - _LABEL - len(gauge.smallest) - len(gauge.largest) - 4, 40)
    style = "red" if gauge.reach > 1 else "yellow" if gauge.reach < gauge.normal else "green"
    line = Text.assemble(" " * _LABEL, (f"{gauge.smallest} ", "dim"))
    for cell in range(cells):
        is_subnormal = cell / cells < gauge.normal
        reached = cell / cells <= gauge.reach
        line.append(("┅" if is_subnormal else "━") if reached else "·", style if reached else "dim")
    return [Text.assemble(line, "┫", ("▶" if gauge.reach > 1 else "", "bold red"), (f" {gauge.largest}", "dim"))]


def _histogram(node: NodeResult, width: int) -> list[Text]:
    """A bin that holds anything gets a bar, because one bad element is enough to fail."""
    counts, heads = node.ulps, [node.format or "", "ULPs*" if details.is_sampled(node) else "ULPs"]
    total, cell = sum(counts), min((width - _LABEL) // len(details.ULP_LABELS), 6)
    if not total:
        return []
    bins = list(zip(details.ULP_LABELS, counts, strict=False))
    if cell < 5:
        return [
            Text.assemble((f"{'' if position else 'ULPs':{_LABEL}}", "dim"), f"{label:>5} {percent(count / total)}")
            for position, (label, count) in enumerate(item for item in bins if item[1])
        ]
    lines, rows = [], len(heads)
    for row, head in zip(reversed(range(rows)), heads, strict=True):
        line = Text.assemble((f"{head:{_LABEL}.{_LABEL - 1}}", "dim"))
        for label, count in bins:
            filled = min(math.ceil(8 * rows * count / max(counts)) - 8 * row, 8)
            line.append(
                (BARS[filled - 1] if filled > 0 else " ") * (cell - 1) + " ", "red" if label == "inf" else "cyan"
            )
        lines.append(line)
    shares = ("" if not count else "<1%" if count < total / 100 else f"{count / total:.0%}" for _, count in bins)
    lines.append(Text(" " * _LABEL + "".join(f"{label:{cell}}" for label, _ in bins)))
    lines.append(Text(" " * _LABEL + "".join(f"{share:{cell}}" for share in shares), "dim"))
    if details.is_sampled(node):
        lines.append(Text(" " * _LABEL + "* of a sample, and the worst element", "dim"))
    return lines
