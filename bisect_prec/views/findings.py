"""The findings of a report as labelled paragraphs of plain text, for every view to lay out."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..base.phrases import listed, percent, relative, told_apart
from ..report import Culprit, Doubt, NodeResult, Report
from ..report.readings import in_words
from .marks import culprit_word, is_spread, kinds_of, news_of_a_crossing
from .next_command import next_command
from .shares import TRUSTED
from .steps import sentences
from .truth import truth_sentences

CULPRIT_LABELS = {"culprit": "Culprit", "largest share": "Largest", "last straw": "Last"}
_KERNEL_OPTIONS = ("deployed", "provider", "provider_options", "opt_level", "against", "target", "accumulate")


class Paragraph(NamedTuple):
    label: str
    text: str
    is_command: bool = False
    """A line to copy, which must not be broken."""


def _rows(rows: Sequence[int], most: int) -> str:
    return f"{'rows' if rows[1:] else 'row'} {listed(rows, most)}"


def _failing(rows: Sequence[int], total: int) -> str:
    if len(rows) == total:
        return "Both fail." if total == 2 else f"All {total:,} fail."
    verb = "fail" if rows[1:] else "fails"
    return f"{len(rows):,} of {total:,} {verb} ({percent(len(rows) / total)}): {_rows(rows, 10)}."


def iteration_text(iteration: tuple[int, ...], report: Report | None) -> str:
    """In a run of steps, the first entry is the step."""
    parts = []
    if report and report.steps_were_searched:
        parts, iteration = [f"step {iteration[0]:,}"], iteration[1:]
    if iteration:
        parts.append(f"iteration {', '.join(map(str, iteration))}")
    return ", ".join(parts)


def place_of(node: NodeResult, iteration: tuple[int, ...] = (), report: Report | None = None) -> str:
    """Such as `node_pow_5 (Pow) in block.1/layer_norm, modeling_t5.py:66`."""
    text = f"{node.name} ({node.op})"
    module = "/".join(node.module)
    if module and module not in node.name:
        text += f" in {'/'.join(node.module[-3:])}"
    if iteration:
        text += f", {iteration_text(iteration, report)}"
    return f"{text}, {node.source}" if node.source else text


def findings(report: Report, most_faults: int | None = None) -> Iterator[Paragraph]:
    if report.culprit and is_spread(report):
        yield Paragraph("Spread", _spread(report, report.culprit))
    yield from (Paragraph(label, text) for label, text in sentences(report))
    yield from (Paragraph(label, text) for label, text in truth_sentences(report))
    if report.comparison:
        yield from _comparison(report)
    if report.culprit:
        yield from _blame(report, report.culprit, most_faults)
    if not report.doubt and (line := next_command(report)):
        yield Paragraph("Try", line, is_command=True)
    yield from doubts(report.doubt)
    if crossing := news_of_a_crossing(report):
        heals = f"; it heals at {crossing.heals_at}" if crossing.heals_at else ""
        text = f"{place_of(report.by_name[crossing.node], crossing.iteration, report)}: {crossing.detail}{heals}"
        yield Paragraph("Crossing", f"First at {text}")
    if report.verdict == "pass" and (overflows := [node.name for node in report.nodes if node.overflows]):
        yield Paragraph("Overflow", f"In {listed(overflows, 3)}. The outputs pass all the same.")
    if report.failing_rows and (report.rows or 0) > 1:
        yield Paragraph("Rows", _failing(report.failing_rows, report.rows or 0))
    if report.row_groups:
        groups = [f"{group.node} breaks {_rows(group.rows, 3)}" for group in report.row_groups]
        yield Paragraph("", f"Their faults differ. Of the rows that were searched, {'; '.join(groups)}.")
    if unchecked := [node for node in report.nodes if node.unchecked]:
        yield Paragraph(
            "UNCHECKED",
            f"{listed([node.name for node in unchecked])}: {unchecked[0].unchecked}. The reference ran onnxruntime's "
            "kernel there, so an error in it cannot be seen. Add a float64 function with --plugin.",
        )
    for note in report.notes:
        yield Paragraph("Note", note)
    has_kernels = any(map(report.setup.options.get, _KERNEL_OPTIONS))
    if report.verdict == "pass" and not (has_kernels or report.setup.subject.endswith("autocast")):
        yield Paragraph("Note", _to_test_a_session(report))


def _spread(report: Report, leader: Culprit) -> str:
    text, share = "No one node is at fault: many small errors add up.", report.by_name[leader.node].share
    if share is None:
        return text
    is_estimate = any(effect.node == leader.node and not effect.measured for effect in report.ranking or ())
    text += f" The largest share is {'an estimated ' if is_estimate else ''}{percent(share)}."
    low, high = TRUSTED
    if report.explained is not None and not low <= report.explained <= high:
        text += f" The estimates add up to {report.explained:.0%} of the error, so their order is rough."
    return text


def _to_test_a_session(report: Report) -> str:
    """The CPU provider computes narrow formats in float32, so its session would only send the user back here."""
    if report.setup.format in ("float32", "float64"):
        return "The nodes ran one by one. To test them as onnxruntime optimises them, add --deployed."
    return f"{report.setup.format} was emulated on the CPU. To test a real device, name it with --provider."


def _blame(report: Report, culprit: Culprit, most: int | None) -> Iterator[Paragraph]:
    kinds = kinds_of(report)
    for count, (first, *repeats) in enumerate(kinds[:most], 1):
        node = report.by_name[first.node]
        if repeats:
            site = ", ".join(filter(None, (node.op, node.source)))
            yield Paragraph(f"Fault {count}", f"{first.cause} in {len(repeats) + 1:,} nodes of one kind: {site}")
            yield Paragraph("  first", place_of(replace(node, source=None), first.iteration, report))
        else:
            yield Paragraph(f"Fault {count}", place_of(node, first.iteration, report))
        yield from _diagnosis(report, first)
    if rest := [f"{kind[0].cause} at {kind[0].node}" for kind in kinds[most or len(kinds) :]]:
        yield Paragraph("More", f"{listed(rest, 3)}. --all shows every fault.")
    if not kinds:
        label = CULPRIT_LABELS[culprit_word(report)]
        yield Paragraph(label, place_of(report.by_name[culprit.node], culprit.iteration, report))
        yield from _diagnosis(report, culprit)
    if any(probe.verdict == "skipped" for probe in report.probes):
        yield Paragraph("Uncertain", "This rests on a search that had to skip probes. The note below says which.")
    if noise := report.noise:
        left = in_words(noise.reading) if noise.reading else f"{relative(noise.l2)} off"
        verdict = "passes" if noise.ratio <= 1 else "still fails"
        cured = "those" if report.faults[1:] else "that"
        yield Paragraph("Noise", f"With {cured} cured, {noise.output} {verdict}: {left if noise.l2 else 'no error'}.")
    if names := report.lossy_inputs:
        yield Paragraph(
            "Inputs",
            f"Rounding {listed(names)} to the model's input type fails the outputs alone, even with float64 after it. "
            "Subtract an offset before the model sees it, or export with a double input.",
        )


def _diagnosis(report: Report, culprit: Culprit) -> Iterator[Paragraph]:
    if code := report.by_name[culprit.node].code:
        yield Paragraph("  code", code)
    yield Paragraph("  cause", f"{culprit.cause}: {culprit.evidence}")
    if culprit.fused_into and culprit.fused_into not in culprit.evidence:
        # The operator's domain, such as com.ms.internal.nhwc, is onnxruntime's own affair.
        yield Paragraph("", f"onnxruntime runs this node inside its own {culprit.fused_into.rpartition('.')[2]}.")
    if culprit.first_straw and report.faults and not report.noise:
        yield Paragraph("", f"The outputs already fail after {culprit.first_straw}, but by far less.")
    if not report.doubt:
        yield Paragraph("  remedy", culprit.remedy)


def doubts(doubt: Doubt | None) -> Iterator[Paragraph]:
    if doubt is None:
        return
    moves = f"{doubt.output} moves by {relative(doubt.l2)} in float64"
    if doubt.worst:
        moves += (
            f" (from {' to '.join(told_apart(doubt.worst.reference, doubt.worst.got))} at {list(doubt.worst.index)})"
        )
    if doubt.kind == "unstable":
        yield Paragraph("Doubt", f"The result is unstable: {moves} when the inputs change in their last float64 bit.")
        yield Paragraph("  remedy", "No format will do. Use a better-conditioned formula, or judge another output.")
    else:
        yield Paragraph(
            "Doubt", f"The weights have lost the digits: {moves} when they move within their {doubt.format} rounding."
        )
        wider = "double" if doubt.format == "float32" else "float32"
        yield Paragraph("  remedy", f"Wider arithmetic cannot restore them. Export the model again in {wider}.")


def _comparison(report: Report) -> Iterator[Paragraph]:
    comparison = report.comparison
    assert comparison is not None
    if comparison.node in report.by_name:
        layer = f", which is its {comparison.layer}" if comparison.layer else ""
        yield Paragraph("Differs", f"First at {place_of(report.by_name[comparison.node])}{layer}")
    # The first fault says the same below.
    said = report.culprit.evidence if report.culprit else ""
    if detail := (comparison.detail or "").removeprefix(said).strip():
        yield Paragraph("  why" if comparison.node else "Compared", detail)
    pairs = (
        ("it against float64", comparison.it_vs_float64),
        ("onnxruntime against float64", comparison.onnxruntime_vs_float64),
        ("it against onnxruntime", comparison.it_vs_onnxruntime),
    )
    if errors := [f"{name} {relative(error)}" for name, error in pairs if error is not None]:
        yield Paragraph("  errors", f"In the worst element: {', '.join(errors)}.")
