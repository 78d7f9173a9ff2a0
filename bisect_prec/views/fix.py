"""The result of `fix` in words."""

from collections import defaultdict
from collections.abc import Iterator

from ..base.phrases import counted, listed, megabytes, number, percent, told_apart
from ..report.fix import Doubled, Fix, Quantized, Rewrite
from ..report.readings import in_words
from .findings import Paragraph, doubts

_MOST_LINES = 6
# Under this share of the original's speed, the loss shows in the printed digits.
_SLOWER = 0.95


def fix_paragraphs(fix: Fix) -> Iterator[Paragraph]:
    if fix.path is None:
        most = fix.quantized and fix.quantized.most_bytes
        size = f" of at most {_megabytes(most)}" if most else ""
        yield Paragraph("FAIL", f"No model in {fix.precision}{size} meets the tolerance, so nothing was written.")
        yield from (Paragraph("", note) for note in fix.notes)
        yield from _choices(fix.quantized, "In the most accurate file that was tried")
        yield from _curve(fix)
        yield from doubts(fix.doubt)
        return
    if fix.quantized:
        yield from _quantized(fix, fix.quantized)
        return
    if fix.doubled:
        yield from _doubled(fix, fix.doubled)
        return
    passes = fix.ratio_after is not None and fix.ratio_after <= 1
    verdict = "FAIL" if not passes else "INCONCLUSIVE" if fix.doubt else "PASS"
    kept = f"{counted(len(fix.keep), 'node') if fix.keep else 'no node'} kept in {fix.wide}"
    yield Paragraph(verdict, f"Wrote {fix.path} in {fix.precision}, with {kept}.")
    yield from doubts(fix.doubt)
    for count, rewrite in enumerate(fix.rewrites):
        yield Paragraph("" if count else "Rewrote", f"{rewrite.description} ({_place(rewrite)})")
    for count, rewrite in enumerate(fix.declined):
        text = f"The {rewrite.rule.replace('_', ' ')} rewrite changes the result {rewrite.differs}."
        yield Paragraph("" if count else "Declined", f"{text} ({_place(rewrite)})")
    yield from _constants(fix)
    yield from _errors(fix, f"In {fix.precision} before the fix", "with each node rounded to its type")
    yield from _unreached(fix)
    if fix.bytes_before and fix.bytes_after:
        yield _size(fix.bytes_after, fix.bytes_before)
        if fix.precision != "float32" and fix.keep != fix.required and fix.bytes_after > 0.9 * fix.bytes_before > 1e5:
            yield Paragraph("", f"Most weights stay in {fix.wide}. A looser tolerance would gain more.")
    if fix.narrow_io:
        yield Paragraph("Types", f"These inputs and outputs have 16 bits now: {listed(fix.narrow_io)}.")
    if fix.keep:
        yield Paragraph(
            "Kept",
            f"{listed(fix.keep, 8)}. Do not give this list to another converter: it would put Casts "
            "between these nodes or clamp their constants, and bring the fault back.",
        )
    if len(fix.curve) > 1:
        yield Paragraph(
            "Noise", f"Many small errors add up, so nodes that remove much error for their size stay in {fix.wide}."
        )
        yield from _curve(fix)
    if not fix.finished:
        yield Paragraph("Note", "Unfinished: the search was stopped. This set is verified, but a smaller one may pass.")
    yield from (Paragraph("Note", note) for note in fix.notes)


def _place(rewrite: Rewrite) -> str:
    return ", ".join(filter(None, (listed(rewrite.nodes, 2), rewrite.source)))


def _constants(fix: Fix) -> Iterator[Paragraph]:
    names = defaultdict(list)
    for each in fix.constants:
        change = "from {} to {}".format(*told_apart(each.before, each.after))
        names[change if each.entries == 1 else f"in {each.entries:,} entries, the largest {change}"].append(each.name)
    for count, (change, alike) in enumerate(list(names.items())[:_MOST_LINES]):
        yield Paragraph(
            "" if count else "Changed", f"The {'constants' if alike[1:] else 'constant'} {listed(alike, 3)}, {change}."
        )
    if rest := sum(map(len, list(names.values())[_MOST_LINES:])):
        yield Paragraph("", f"And {counted(rest, 'other constant')}, which --json lists.")
    if any(each.after == 0 for each in fix.constants):
        yield Paragraph("", "If a constant that became 0 guards a division, other data can give 0/0 there.")


def _unreached(fix: Fix) -> Iterator[Paragraph]:
    branches = [
        f"the {each.name.replace('_', ' ')} of {each.node} ({counted(each.total, 'node')})"
        for each in fix.unreached
        if each.kind == "branch"
    ]
    rows = [f"{x.missed:,} of the {x.total:,} rows of {x.name}" for x in fix.unreached if x.kind == "rows"]
    if parts := [*branches, *rows]:
        yield Paragraph("Untried", f"The data never reaches {listed(parts)}, so those were converted without a test.")


def _quantized(fix: Fix, how: Quantized) -> Iterator[Paragraph]:
    share = f"{percent(how.share)} of its weights quantised" if how.share else "nothing quantised"
    if how.is_token:
        yield Paragraph("WRITTEN", f"Wrote {fix.path} with {share}, which says nothing of {fix.precision}.")
    else:
        yield Paragraph("PASS", f"Wrote {fix.path} in {fix.precision} ({how.options}), with {share}.")
        before = "The model that was given" if how.repaired else "Quantised with plain options"
        yield from _errors(fix, before, "in a default onnxruntime session")
    yield from _choices(how, "In the written file")
    if fix.bytes_after:
        yield _size(fix.bytes_after, fix.bytes_before, how.bytes_given)
    yield from _speed(how, "this CPU" if fix.provider in (None, "CPU") else str(fix.provider))
    if how.eight_bit:
        yield Paragraph("Kept", f"In 8 bits: {listed(how.eight_bit)}.")
    if how.excluded:
        yield Paragraph("Kept", f"In float32, as quantising harms them most: {listed(how.excluded)}.")
    if others := [name for name in fix.keep if name not in how.excluded]:
        which = (
            listed(others, 8)
            if len(others) <= 8
            else f"{len(others):,} nodes around the layers, such as masks and norms"
        )
        yield Paragraph("Kept", f"In float32: {which}.")
    yield from _curve(fix)
    if not fix.finished:
        better = "a more accurate one may fit" if how.most_bytes else "a smaller one may pass"
        yield Paragraph("Note", f"Unfinished: the search was stopped. This file is verified, but {better}.")
    yield from (Paragraph("Note", note) for note in fix.notes)
    if how.script_path:
        yield Paragraph("Script", f"{how.script_path} writes the same model again.")


def _size(written: int, original: int | None, given: int | None = None) -> Paragraph:
    sizes = [(original, "the original has"), (given, "the model that was given has")]
    where = " and ".join(f"{who} {_megabytes(size)}" for size, who in sizes if size)
    return Paragraph("Size", f"{_megabytes(written)}{f', where {where}' if where else ''}.")


def _speed(how: Quantized, device: str) -> Iterator[Paragraph]:
    if not (how.seconds_before and how.seconds_after and how.speed_range):
        return
    low, high = how.speed_range
    text = (
        f"{_milliseconds(how.seconds_after)} for a {how.timed}, where the original takes "
        f"{_milliseconds(how.seconds_before)}: {how.seconds_before / how.seconds_after:.1f}x the speed on {device}"
    )
    text += "." if f"{low:.1f}" == f"{high:.1f}" else f" (mostly {low:.1f}x to {high:.1f}x)."
    if how.seconds_given:
        text += f" The model that was given takes {_milliseconds(how.seconds_given)}."
    yield Paragraph("Speed", text)
    if high < _SLOWER:
        yield Paragraph("Slower", f"On {device} the file is slower than its original, so it only saves space.")


def _milliseconds(seconds: float) -> str:
    return f"{number(1000 * seconds)} ms"


def _choices(how: Quantized | None, where: str) -> Iterator[Paragraph]:
    if how and (choices := how.choices) and (changed := choices.near_ties + choices.damaged):
        text = f"{where}, the top class changes for {changed:,} of {counted(choices.total, 'choice')}: "
        yield Paragraph(
            "Choices", f"{text}{counted(choices.near_ties, 'near tie')}, and {choices.damaged:,} by real damage."
        )


def _doubled(fix: Fix, how: Doubled) -> Iterator[Paragraph]:
    yield Paragraph(
        "PASS", f"Wrote {fix.path}, with {counted(len(fix.keep), 'node')} in float64: {listed(fix.keep, 8)}."
    )
    wrong = f"{how.wrong_before:,} of {counted(how.rows, 'row')}" if how.rows else counted(how.wrong_before, "batch")
    text = f"Against the library, {wrong} failed before, and {how.wrong_after or 'none'} in the written file."
    if how.labels_changed is not None:
        text += f" That changes {counted(how.labels_changed, 'label') if how.labels_changed else 'no label'}."
    yield Paragraph("Rows", text)
    if how.held_out:
        rows, before, after = how.held_out
        text = f"Of {counted(rows, 'row')} set aside as a test, {before:,} failed before and {after or 'none'} after."
        if not fix.unseen:
            text += " They were then used too, so expect about that share to fail on new rows."
        yield Paragraph("", text)
    else:
        yield Paragraph("", "No rows were set aside as a test, so other data was not tried.")
    if how.inputs:
        yield Paragraph(
            "Inputs", f"Your code must now feed {listed(how.inputs, 8)} as float64, never rounded to float32."
        )
    if how.digits:
        yield Paragraph(
            "Changed",
            f"The export had rounded its constants to float32. The lost digits of {counted(how.digits, 'constant')} "
            "were recovered from the library's outputs. A new row that lies just at a threshold can still go the "
            "other way, and more data makes that rarer.",
        )
    yield from (Paragraph("Note", note) for note in fix.notes)


def _megabytes(size: int) -> str:
    return f"{megabytes(size)} MB" if size >= 1e6 else f"{size:,} bytes"


def _errors(fix: Fix, before: str, run: str) -> Iterator[Paragraph]:
    if fix.provider:
        run = f"in a {fix.provider} session"
    yield Paragraph("Error", f"{before}: {in_words(fix.reading_before)}.")
    yield Paragraph("", f"The written file, {run}: {in_words(fix.reading_after)}.")
    if not (unseen := fix.unseen):
        yield Paragraph("", "There is too little data to set any aside or to vary it, so other data was not tried.")
        return
    if unseen.on == "held out":
        data = "the quarter of the data that was set aside as a test"
    elif unseen.copies == 1:
        data = "a slightly changed copy of the data"
    else:
        data = f"the worst of {unseen.copies} slightly changed copies of the data"
    yield Paragraph("", f"On {data}: {in_words(unseen.reading)}.")


def _curve(fix: Fix) -> Iterator[Paragraph]:
    if len(fix.curve) < 2:
        return
    errors = [in_words(point.reading) for point in fix.curve]
    data = "These errors are on the data that the search used"
    data += ", so they can differ from those above." if fix.path else "."
    if fix.quantized:
        width = max(map(len, errors))
        yield Paragraph("Tradeoff", f"{'MB':>7}   {'error':{width}}   options", is_command=True)
        for point, error in zip(fix.curve, errors, strict=True):
            options = f"written: {point.options}" if point.is_written else point.options
            yield Paragraph("", f"{megabytes(point.bytes or 0):>7}   {error:{width}}   {options}", is_command=True)
        yield Paragraph("", f"{data} For another size, give its number as --max-size.")
    else:
        yield Paragraph("Tradeoff", f"{'nodes kept':>10}{'of the model':>14}   error", is_command=True)
        for point, error in zip(fix.curve, errors, strict=True):
            yield Paragraph("", f"{point.nodes:>10,}{point.cost:>14.0%}   {error}", is_command=True)
        yield Paragraph("", data)
