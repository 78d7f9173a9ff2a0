"""The result of `fix` in words."""

from collections.abc import Iterator

from ..export.fix import Fix
from ..phrases import counted, listed, number, percent
from .findings import Paragraph, doubts


def fix_paragraphs(fix: Fix) -> Iterator[Paragraph]:
    if fix.path is None:
        yield Paragraph("FAIL", f"No model in {fix.precision} meets the tolerance, so nothing was written.")
        yield from (Paragraph("", note) for note in fix.notes)
        yield from _curve(fix)
        yield from doubts(fix.doubt)
        return
    passes = fix.ratio_after is not None and fix.ratio_after <= 1
    verdict = "FAIL" if not passes else "INCONCLUSIVE" if fix.doubt else "PASS"
    kept = f"{counted(len(fix.keep), 'node')} kept in {fix.wide}" if fix.keep else "no node kept wide"
    yield Paragraph(verdict, f"Wrote {fix.path} in {fix.precision}, with {kept}.")
    yield from doubts(fix.doubt)
    for count, rewrite in enumerate(fix.rewrites):
        place = ", ".join(filter(None, (listed(rewrite.nodes, 2), rewrite.source)))
        yield Paragraph("" if count else "Rewrote", f"{rewrite.description} ({place})")
    yield from _errors(fix)
    if fix.bytes_before and fix.bytes_after:
        share = percent(fix.bytes_after / fix.bytes_before)
        yield Paragraph("Size", f"{fix.bytes_after:,} bytes, which is {share} of {fix.bytes_before:,}.")
        if fix.precision != "float32" and fix.keep != fix.required and fix.bytes_after > 0.9 * fix.bytes_before > 1e5:
            yield Paragraph("", "Most weights stay wide, so little is gained. A looser tolerance would keep fewer.")
    if fix.narrow_io:
        yield Paragraph("Narrow", f"The interface has {fix.precision} for {listed(fix.narrow_io)}.")
    if fix.keep:
        yield Paragraph(
            "Kept",
            f"{listed(fix.keep, 8)}. Only the written file is safe: given this list, other converters put Casts "
            "between these nodes or clamp their constants, and bring the fault back.",
        )
    if len(fix.curve) > 1:
        yield Paragraph("Noise", "It is from many roundings, so it was bought down in order of share per cost.")
        yield from _curve(fix)
    if not fix.finished:
        yield Paragraph("Note", "Unfinished: the search was stopped. This set is verified, but a smaller one may pass.")
    yield from (Paragraph("Note", note) for note in fix.notes)


def _errors(fix: Fix) -> Iterator[Paragraph]:
    after = f"{_times(fix.ratio_after or 0)} in the written file, with real rounding at each node"
    yield Paragraph("Error", f"{_times(fix.ratio_before).capitalize()} as it was, and {after}.")
    if not (unseen := fix.unseen):
        yield Paragraph("", "The data is too little to hold out or to nudge, so other data was not tried.")
        return
    copies = f"at most on {unseen.copies} nudged {'copies' if unseen.copies > 1 else 'copy'} of the data"
    data = copies if unseen.on == "nudged" else "on the quarter of the data that was held out of the search"
    warning = " So it passes by luck. Loosen the tolerance." * (unseen.ratio > 1)
    yield Paragraph("", f"{_times(unseen.ratio).capitalize()} {data}.{warning}")


def _curve(fix: Fix) -> Iterator[Paragraph]:
    if len(fix.curve) > 1:
        yield Paragraph("Trade", f"{'wide nodes':>10}{'of the model':>14}   error", is_command=True)
        for point in fix.curve:
            yield Paragraph("", f"{point.nodes:>10,}{point.cost:>14.0%}   {_times(point.ratio)}", is_command=True)


def _times(ratio: float) -> str:
    return f"{number(ratio, 2)}x the tolerance" if ratio < float("inf") else "not finite"
