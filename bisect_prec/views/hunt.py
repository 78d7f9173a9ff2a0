"""The result of `hunt` in words."""

from collections.abc import Iterator
from typing import NamedTuple

from ..base.phrases import counted, instead_of, listed, percent
from ..extras.hunt.search import Found, Hunt, PushSearch, SeedSearch
from ..report import Report
from ..report.readings import in_words
from .findings import Paragraph
from .headline import headline
from .marks import subject_of


class Replays(NamedTuple):
    seed: str | None
    """The command for the worst seed."""
    pushed: str | None
    """The command for the pushed input, if it was saved."""


def hunt_paragraphs(hunt: Hunt, report: Report, replays: Replays) -> Iterator[Paragraph]:
    seeds = hunt.seeds
    yield Paragraph(report.verdict.upper(), _answer(hunt, report))
    stopped = f" --budget ended the search before all {seeds.asked:,}." if seeds.tried < seeds.asked else ""
    yield Paragraph("Inputs", f"Seeds {seeds.first} to {seeds.first + seeds.tried - 1}: {hunt.inputs}.{stopped}")
    if seeds.failing:
        yield Paragraph("Failing", f"{listed(seeds.failing, 10)}.")
    if seeds.one_ulp:
        yield Paragraph("Last bit", _one_ulp(seeds))
    if seeds.undefined:
        yield Paragraph(
            "No answer",
            f"float64 itself gives NaN or raises for {counted(len(seeds.undefined), 'seed')}, counted as neither pass "
            f"nor fail: {listed(seeds.undefined, 10)}. For the first, {seeds.why_undefined} Check --val-range.",
        )
    if seeds.worst and replays.seed:
        yield Paragraph("Worst", f"Seed {seeds.worst.seed}: {_described(seeds.worst)}")
        yield Paragraph("  replay", replays.seed, is_command=True)
    if hunt.pushed:
        yield from _pushed(hunt.pushed, replays.pushed)


def _answer(hunt: Hunt, report: Report) -> str:
    seeds, subject = hunt.seeds, subject_of(report)
    judged = seeds.tried - len(seeds.undefined)
    among = counted(judged, "seed") + (" with a float64 answer" if seeds.undefined else "")
    if seeds.failing:
        again = "" if report.verdict == "fail" else " The worst did not fail when it was run again."
        return f"{len(seeds.failing):,} of {among} failed in {subject} ({percent(seeds.failure_rate or 0)}).{again}"
    if not judged:
        return "float64 has no answer for any seed, so nothing was tested."
    none = f"None of {among} failed in {subject}"
    if hunt.only_pushed_fails:
        return f"{none}, but an input pushed further within the ranges did."
    if seeds.undefined:
        return f"{none}, but {len(seeds.undefined):,} more could not be judged."
    if report.verdict != "pass":
        return f"{none}. {headline(report)[0]}"
    # The rate at which so many passes in a row have a chance of 5%.
    return f"{none}, so fewer than {percent(1 - 0.05 ** (1 / judged))} of such inputs do (95% confidence)."


def _one_ulp(seeds: SeedSearch) -> str:
    if seeds.one_ulp < len(seeds.failing):
        return f"{seeds.one_ulp:,} of the {len(seeds.failing):,} failing seeds are off only in the last bit."
    return (
        "Every failure is only in the last bit of the output's format. The tolerance asks for more than the "
        "format can be relied on to give: loosen it, or use a wider format."
    )


def _pushed(pushed: PushSearch, replay: str | None) -> Iterator[Paragraph]:
    moves, worst = counted(pushed.tried, "move"), pushed.worst
    if worst is None:
        yield Paragraph("Pushed", f"{moves} within the ranges found nothing worse than that seed.")
    else:
        one_ulp = " It fails only in the last bit." if worst.one_ulp else ""
        yield Paragraph("Pushed", f"After {moves} within the ranges: {_described(worst)}{one_ulp}")
        if replay:
            yield Paragraph("  replay", replay, is_command=True)
        elif worst.fails:
            yield Paragraph("", "No seed gives this input. Add --save-pushed FILE.npz to keep it.")
    if pushed.undefined:
        yield Paragraph("", f"Dropped {pushed.undefined:,} that float64 has no answer for: {pushed.why_undefined}")


def _described(found: Found) -> str:
    output = found.output
    if output is None:
        return f"{found.raised}."
    if output.subject_shape is not None:
        return f"{output.name} has the wrong shape."
    text = f"{output.name} {'fails' if found.fails else 'passes'}: {in_words(output.reading)}."
    if worst := output.worst:
        text += f" At {list(worst.index)} it gives {instead_of(worst.got, worst.reference)}."
    return text
