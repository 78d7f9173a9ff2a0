"""The findings of a report as labelled paragraphs of plain text, for every view to lay out."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import PurePath
from typing import NamedTuple

from ..base.phrases import command, counted, instead_of, listed, number, percent, relative, shape_text, told_apart
from ..report import Culprit, Doubt, Excused, MetricResult, NodeResult, OutputResult, Report, Setup, Soundness
from ..report.readings import in_words
from ..settings import Settings, flags_of
from .marks import culprit_word, is_spread, news_of_a_crossing, ulps_apart
from .shares import TRUSTED
from .steps import place_of_step, sentences
from .truth import is_arithmetic, may_be_doubled, truth_sentences

CULPRIT_LABELS = {"culprit": "Culprit", "largest share": "Largest", "last straw": "Last"}
_BY_ELEMENT = frozenset(("elementwise", "absolute", "quantile"))
# A row or a column that uses more of its limit than this is worth a mention beside a pass.
_NEAR_THE_LIMIT = 0.5


class Paragraph(NamedTuple):
    label: str
    text: str
    is_command: bool = False
    """A line to copy, which must not be broken."""


def headline(report: Report, in_full: bool = False) -> list[str]:
    """The sentences that follow the verdict."""
    subject = report.setup.subject
    worst = report.worst_output
    unchecked = sum(node.unchecked is not None for node in report.nodes)
    lines = [report.undefined] if report.undefined else []
    if report.raised:
        return [*lines, f"The model runs in float64 and stops in {subject}: {report.raised}"]
    if worst and worst.ratio > 1:
        others = [output.name for output in report.outputs if output.ratio > 1 and output is not worst]
        lines += _failure(worst, report, in_full)
        if others:
            lines.append(f"Also failing: {listed(others)}.")
        if report.only_order_differs:
            lines.append("Only the order of its rows differs. If they are a set, add --unordered.")
        return lines
    if report.undefined:
        return lines
    if report.verdict == "inconclusive":
        why = f"{counted(unchecked, 'node')} had no float64 reference" if unchecked else "not all of it was checked"
        why = "onnxruntime cannot load the model" if report.unloadable else why
        return [f"Nothing failed in {subject}, but {why}."]
    if report.verdict == "fail":
        return [f"The outputs pass in {subject}, but a node crosses the tolerance, and --strict is set."]
    if worst is None:
        return ["Every recorded tensor is within the tolerance."]
    which = f"{worst.name} passes" if len(report.outputs) == 1 else f"All {len(report.outputs)} outputs pass"
    if report.truth:
        which += " against the library"
    if not any(output.l2 for output in report.outputs):
        lines = [f"{which} in {subject}, with no error at all."]
    elif len(report.outputs) == 1:
        lines = [f"{which} in {subject}: {_figures(worst, report)}."]
    else:
        lines = [f"{which} in {subject}. Nearest its limit is {worst.name}: {_figures(worst, report)}."]
    if odd := [output.name for output in report.outputs if output.metrics and output.l2 == math.inf]:
        lines.append(f"The metric allows that {listed(odd)} changes shape or is not finite.")
    lines += [_excuse(output.name, output.excused, report) for output in report.outputs if output.excused][:3]
    for output in [output for output in report.outputs if output.failed_metrics][:3]:
        lines.append(
            f"{output.name} fails {listed(output.failed_metrics)} taken alone. With several metrics, only what fails "
            "them all is a failure."
        )
    return lines


def _excuse(name: str, excused: Excused, report: Report) -> str:
    example = excused.example
    shown = f"{_element(example.index, report)} it gives {instead_of(example.got, example.reference)}"
    lost = f"{percent(excused.ruined)} of its values have no digit left: at" if excused.ruined else "At"
    return (
        f"{name} is a probability, so its errors are measured against at least {number(excused.floor)}. "
        f"{lost} {shown}. If such small values matter, add --atol 0."
    )


def _figures(output: OutputResult, report: Report) -> str:
    """Each beside its limit."""
    if found := output.soundness:
        text = in_words(MetricResult("l2", found.error, found.limit))
        text += ", at its worst step" if report.steps[1:] else ""
        if found.part_error / found.part_limit > max(found.error / found.limit, _NEAR_THE_LIMIT):
            text += f" ({in_words(MetricResult(found.part, found.part_error, found.part_limit))})"
        return text
    if output.metrics:
        return "; ".join(map(in_words, output.metrics))
    limits = f"rtol {number(output.rtol)}, atol {number(output.atol, 2)}"
    if output.outside:
        return f"{percent(output.outside)} of its elements are outside {limits}"
    return f"at worst {in_words(output.reading)} ({limits})" if output.reading else f"within {limits}"


def _broken(name: str, found: Soundness, report: Report) -> str:
    subject, when = report.setup.subject, " at its worst step" if report.steps[1:] else ""
    if found.error > found.limit:
        error, limit = relative(found.error), relative(found.limit)
        return f"{name} is off by {error}{when} in {subject}, where noise stays under {limit}."
    if (lost := found.lost) and found.part_error <= found.part_limit:
        where = name if lost.column is None else f"column {lost.column} of {name}"
        return (
            f"{percent(lost.share)} of the values of {where} become 0 in {subject}, where noise does that to "
            f"{percent(lost.limit)} at most."
        )
    return (
        f"A {found.part} of {name} is off by {relative(found.part_error)} in {subject}, where noise stays under "
        f"{relative(found.part_limit)}."
    )


def _element(index: tuple[int, ...], report: Report) -> str:
    """In a run of steps, an output's first axis counts them."""
    if index and index[0] < len(report.steps):
        step = place_of_step(report.steps[index[0]], report)
    elif index and report.truth and report.setup.options.get("state"):
        step = f"step {index[0]:,}"
    else:
        return str(list(index))
    return f"{step}, {list(index[1:])}," if index[1:] else step


def _failure(output: OutputResult, report: Report, in_full: bool) -> Iterator[str]:
    subject, has_faults = report.setup.subject, bool(report.faults or report.truth)
    right = "the library" if report.truth else "float64"
    if output.too_tight:
        yield output.too_tight
    if output.subject_shape is not None:
        got, wanted = shape_text(output.subject_shape), shape_text(output.shape)
        yield f"{output.name} has the shape {got} in {subject}, and {wanted} in {right}."
        return
    worst = output.worst
    is_ruined = bool(worst and (isinstance(worst.got, str) or not math.isfinite(worst.got)))
    # Under a limit of zero, any error has an infinite ratio.
    is_measured = output.ratio < math.inf or (not output.soundness and not is_ruined and output.l2 < math.inf)
    if not is_measured:
        how = f"{'differs' if worst and isinstance(worst.got, str) else 'is infinitely far'} from {right}"
        share = "" if output.metrics or output.soundness else f", and {percent(output.outside)} of it is wrong"
        yield f"{output.name} {'is NaN' if worst and worst.got != worst.got else how} in {subject}{share}."
    elif output.soundness:
        yield _broken(output.name, output.soundness, report)
    else:
        yield f"{output.name} fails in {subject}: {_figures(output, report)}."
    details = []
    # A metric of the whole output has no worst element. The one on record is worst by another rule.
    if worst and (is_ruined or not output.metrics or _BY_ELEMENT.intersection(output.failed_metrics)):
        apart = ulps_apart(worst, output.format) if in_full else ""
        details.append(f"At {_element(worst.index, report)} it gives {instead_of(worst.got, worst.reference)}{apart}.")
    # A tolerance that a fault or real damage passes is no use. The default verdict offers one only without a scale.
    is_damaged = any(step.change == "damage" for step in report.steps)
    if output.passing and not is_damaged and (output.soundness or not has_faults):
        details.append(f"It would pass with {output.passing}.")
    if details:
        yield " ".join(details)


def _rows(rows: Sequence[int], most: int) -> str:
    return f"{'rows' if rows[1:] else 'row'} {listed(rows, most)}"


def _failing(rows: Sequence[int], total: int) -> str:
    if len(rows) == total:
        return f"All {total:,} fail."
    verb = "fail" if rows[1:] else "fails"
    return f"{len(rows):,} of {total:,} {verb} ({percent(len(rows) / total)}): {_rows(rows, 10)}."


def _settings(report: Report) -> Settings:
    return Settings(**{name: x for name, x in report.setup.options.items() if hasattr(Settings(), name)})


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
    settings = _settings(report)
    has_kernels = settings.is_deployed or settings.against or settings.target or settings.accumulate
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


def kinds_of(report: Report) -> list[list[Culprit]]:
    """The faults, with repeats of one kind together, the most harmful first."""
    return [list(faults) for _, faults in groupby(report.faults, lambda fault: fault.kind)]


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
        yield Paragraph("", f"onnxruntime's optimiser turns this node into {culprit.fused_into}.")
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


def _output_name(setup: Setup, kind: str) -> str:
    model = PurePath(setup.model or "")
    return f"{model.name or 'model'}-{kind}" if setup.is_folder else f"{model.stem}.{kind}.onnx"


def next_command(report: Report) -> str | None:
    """`fix` where a wider format can help, and otherwise a repro."""
    setup, options = report.setup, dict(report.setup.options)
    if not setup.model or setup.data is None or options.get("against"):
        return None
    precision = options.pop("precision", None) or setup.precision
    for name in "exhaustive", "rank", "budget":
        options.pop(name, None)
    inputs = [setup.model, *setup.data]
    if may_be_doubled(report):
        return command(["bisect-prec", "fix", *inputs, *flags_of(options), "-o", _output_name(setup, "fixed")])
    if not report.culprit:
        return None
    if options.get("reference"):
        can_repair = setup.on_grids and not (precision or options.keys() & {"strict", "truth"})
        output = _output_name(setup, "repaired")
        return command(["bisect-prec", "fix", *inputs, *flags_of(options), "-o", output]) if can_repair else None
    can_fix = setup.precision in ("float32", "float16", "bfloat16", "int8") and not options.get("strict")
    if precision != "int8" and report.culprit.cause == "quantization":
        can_fix = False  # the model's own grids stay in any float format
    if any(fault.is_wrong_when_wide for fault in report.faults):
        can_fix = False
    if can_fix and precision and not report.lossy_inputs and (report.truth is None or is_arithmetic(report.truth)):
        options.pop("truth", None)
        rewrite = ["--rewrite"] if any(fault.can_rewrite for fault in report.faults) else []
        output = _output_name(setup, "fixed" if precision == "float32" else precision)
        words = ["fix", *inputs, "--precision", precision, *flags_of(options), *rewrite, "-o", output]
    elif options.get("group") and not report.faults:
        return None  # a repro knows no groups, so noise that only reorders one would pass there
    else:
        words = [*inputs, *(["--precision", precision] if precision else []), *flags_of(options), "--repro", "repro"]
    return command(["bisect-prec", *words])
