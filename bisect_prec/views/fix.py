"""The result of `fix` in words."""

import json
from collections.abc import Iterator

from ..export.fix import Fix
from ..phrases import counted, listed, number, percent
from .findings import Paragraph, doubts


def fix_paragraphs(fix: Fix) -> Iterator[Paragraph]:
    if fix.path is None:
        yield Paragraph("FAIL", f"No set of wide nodes meets the tolerance in {fix.precision}, so nothing was written.")
        yield from (Paragraph("", note) for note in fix.notes)
        yield from doubts(fix.doubt)
        return
    passes = fix.ratio_after is not None and fix.ratio_after <= 1
    verdict = "FAIL" if not passes else "INCONCLUSIVE" if fix.doubt else "PASS"
    kept = f"{counted(len(fix.keep), 'node')} kept in {fix.wide}" if fix.keep else "no node kept wide"
    yield Paragraph(verdict, f"Wrote {fix.path} in {fix.precision}, with {kept}.")
    yield from doubts(fix.doubt)
    if not fix.finished:
        yield Paragraph(
            "Note", "Unfinished: the search was stopped. This set is verified, but a smaller one may pass too."
        )
    yield Paragraph(
        "Error",
        f"{_times(fix.ratio_before)} with none kept, and {_times(fix.ratio_after or 0)} in the written file, "
        f"with real rounding at each node ({counted(fix.evaluations, 'evaluation')}).",
    )
    if fix.bytes_before and fix.bytes_after:
        share = percent(fix.bytes_after / fix.bytes_before)
        yield Paragraph("Size", f"{fix.bytes_after:,} bytes, which is {share} of {fix.bytes_before:,}.")
        if fix.precision != "float32" and fix.keep != fix.required and fix.bytes_after > 0.9 * fix.bytes_before > 1e5:
            yield Paragraph("", "Most weights stay wide, so little is gained. A looser tolerance would keep fewer.")
    if fix.required:
        yield Paragraph(
            "Note", f"Kept because they compute sizes or have no {fix.precision} form: {listed(fix.required)}."
        )
    yield from (Paragraph("Note", note) for note in fix.notes)
    if fix.keep:
        argument = "nodes_to_exclude" if fix.precision == "int8" else "node_block_list"
        yield Paragraph("Keep", f"{argument}={json.dumps(fix.keep)}", is_command=True)


def _times(ratio: float) -> str:
    return f"{number(ratio, 2)}x the tolerance" if ratio < float("inf") else "Not finite"
