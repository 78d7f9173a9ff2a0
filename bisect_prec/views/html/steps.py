"""The page's section for a run in steps. It needs no script."""

from collections.abc import Iterator

from ...base.phrases import number
from ...report import Report
from ..steps import about_step, both_texts, curve_of, generated, is_decoding, mark_of, tick_of, token_text
from ..terms import TERMS
from .escape import escaped

_COLUMNS, _TOP, _BOTTOM = 400, 10, 150
_COLOURS = {None: "green", "fails": "red", "damage": "red", "near tie": "yellow"}
_MEANINGS = {None: "passes", "fails": "fails", "damage": "token changed: real damage", "near tie": "near tie"}


def steps_section(report: Report) -> str:
    return "\n".join(['<section id="steps">', *_plot(report), *_tokens(report), "</section>"]) if report.steps else ""


def _plot(report: Report) -> Iterator[str]:
    curve, count = curve_of(report, _COLUMNS), max(step.step for step in report.steps) + 1
    left, width = 13, 86 / len(curve.columns)

    def y(height: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * height, 1)

    worst = ", of the worst prompt" if report.steps[-1].sample else ""
    yield f'<h2>Error against step <span class="dim">{curve.measure}{worst}</span></h2>'
    yield f'<svg role="img" aria-label="The {curve.measure} at each step, on a log scale">'
    for power in range(curve.low, curve.high + 1):
        at = y((power - curve.low) / (curve.high - curve.low))
        yield f'<line class="rule" x1="{left}%" x2="99%" y1="{at}" y2="{at}"/>'
        yield f'<text class="dim" x="{left - 1}%" y="{at + 4}" text-anchor="end">{tick_of(power, report)}</text>'
    for place, (step, error) in enumerate(zip(curve.columns, curve.errors, strict=True)):
        top, bar = min(y(curve.height(error)), _BOTTOM - 1), width * (0.85 if width > 1 else 1.05)
        yield (
            f'<rect class="level {_COLOURS[mark_of(step)]}" x="{left + place * width:.3f}%" width="{bar:.3f}%" '
            f'y="{top}" height="{_BOTTOM - top:.1f}"><title>{escaped(about_step(step, report))}</title></rect>'
        )
    spacing = next(unit * 10**power for power in range(12) for unit in (1, 2, 5) if 8 * unit * 10**power >= count)
    for tick in range(0, count, spacing):
        x = left + 86 * (tick + 0.42) / count
        yield f'<text class="dim" x="{x:.2f}%" y="{_BOTTOM + 16}" text-anchor="middle">{tick:,}</text>'
    marks = [mark for mark in _MEANINGS if mark in map(mark_of, curve.columns)]
    meanings = _MEANINGS | ({None: "same token"} if is_decoding(report) else {})
    keys = (f'<span class="{_COLOURS[mark]}">■</span> {meanings[mark]}' for mark in marks)
    yield f'</svg><p class="key">{" ".join(keys)}</p>'


def _tokens(report: Report) -> Iterator[str]:
    for prompt, steps in generated(report):
        pieces = (
            f'<span class="{_COLOURS[step.change]}" title="{escaped(about_step(step, report))}">'
            f"<del>{escaped(step.text or '')}</del><ins>{escaped(step.subject_text or '?')}</ins></span>"
            if step.change
            else escaped(step.text or "")
            for step in steps
        )
        yield f'<p class="generated"><span class="dim">{escaped(prompt)}</span>{"".join(pieces)}</p>'
        for label, text in both_texts(report, steps):
            yield f'<p class="generated"><span class="dim">{label.strip()}:</span> {escaped(text)}</p>'
    if not is_decoding(report):
        return
    first = 0 if report.steps[-1].sample else 1
    heads = ("prompt", "step", "KL", "margin", "right", "it says", "change")[first:]
    yield "<details><summary>Every token</summary>"
    yield from (f'<p class="key"><b>{term}</b>: {escaped(TERMS[term])}</p>' for term in ("KL", "margin"))
    yield f'<div class="table"><table><tr>{"".join(f"<th>{head}</th>" for head in heads)}</tr>'
    for step in report.steps:
        tokens = token_text(step.token, step.text), token_text(step.subject_token, step.subject_text)
        cells = step.sample, step.step, number(step.kl or 0, 2), number(step.margin or 0, 2), *tokens, step.change or ""
        style = f' class="{_COLOURS[step.change]}"' if step.change else ""
        yield f"<tr{style}>{''.join(f'<td>{escaped(str(cell))}</td>' for cell in cells[first:])}</tr>"
    yield "</table></div></details>"
