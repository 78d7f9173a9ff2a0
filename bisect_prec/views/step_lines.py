"""A run in steps as lines of text, for the terminal and the TUI."""

import math

from rich.console import Console
from rich.text import Text

from ..base.phrases import number, printable
from ..report import Report
from .marks import BARS, plain
from .steps import both_texts, curve_of, generated, is_decoding, mark_of, marked, tick_of, token_text

_AXIS, _WIDEST_BAR, _PROMPT_END = 10, 4, 60
_KEY = "[a→b]: after the right text so far, the model picks b where a is right."
_STYLES = {None: "green", "fails": "red", "damage": "red", "near tie": "yellow"}
_MARKERS: dict[str | None, str] = {"damage": "▲", "near tie": "△"}


def plot_lines(report: Report, width: int, rows: int) -> list[Text]:
    """Error against step, on a log scale."""
    room = max(width - _AXIS, 10)
    curve, last = curve_of(report, room), max(step.step for step in report.steps)
    each = min(room // len(curve.columns), _WIDEST_BAR)
    levels = [math.ceil(8 * rows * curve.height(error)) for error in curve.errors]
    styles = [_STYLES[mark_of(step)] for step in curve.columns]
    worst = ", worst prompt" if report.steps[-1].sample else ""
    lines = [Text.assemble(("Error against step", "bold"), (f"  {curve.measure}{worst}, log scale", "dim"))]
    for row in reversed(range(rows)):
        label = tick_of(curve.high if row else curve.low, report) if row in (0, rows - 1) else ""
        cells = ((" " + BARS)[min(max(level - 8 * row, 0), 8)] * each for level in levels)
        lines.append(Text.assemble((f"{label:>{_AXIS - 1}} ", "dim"), *zip(cells, styles, strict=True)))
    # A step can fail and keep its token, so the row of marks shows one thing or the other.
    label, markers = "changed", [_MARKERS.get(step.change, "") for step in curve.columns]
    if not any(markers):
        label, markers = "fails", ["^" * each if step.ratio > 1 else "" for step in curve.columns]
    if any(markers):
        cells = (marker.ljust(each) for marker in markers)
        lines.append(Text.assemble((f"{label:>{_AXIS - 1}} ", "dim"), *zip(cells, styles, strict=True)))
    final = f"{last:,}".rjust(max(each * len(levels) - 1, 3)) if last else ""
    legend = [f"{marker} {mark}" for mark, marker in _MARKERS.items() if mark in map(mark_of, curve.columns)]
    axis = f"{'step':>{_AXIS - 1}} 0{final}"
    start, key = _AXIS + 4, "  ".join(legend)
    if axis[start : start + len(key) + 2].isspace():
        axis = axis[:start] + key + axis[start + len(key) :]
    return [*lines, Text(axis, "dim")]


def text_lines(report: Report, console: Console, width: int, most: int | None = None) -> list[Text]:
    """The reference's text, with the backend's token beside each one that changes."""
    shown, lines = list(generated(report))[:most], list[Text]()
    if any(step.change for _, steps in shown for step in steps):
        lines += Text(_KEY, "dim").wrap(console, width)
    for prompt, steps in shown:
        end = prompt if len(prompt) <= _PROMPT_END else "…" + prompt[-_PROMPT_END:]
        pieces = ((marked(step), f"bold {_STYLES[step.change]}" if step.change else "") for step in steps)
        label = f"Text {steps[0].sample}" if steps and report.prompts[1:] else "Text"
        rows = [(label, Text.assemble((printable(end), "dim"), *pieces))]
        rows += [(side, Text(printable(text))) for side, text in both_texts(report, steps)]
        for label, text in rows:
            body = text.wrap(console, max(width - _AXIS, 20))
            lines += [Text.assemble((("" if i else label).ljust(_AXIS), "bold"), line) for i, line in enumerate(body)]
    return lines


def table_lines(report: Report) -> list[Text]:
    """Every token."""
    if not is_decoding(report):
        return []
    lines = [Text(f"{'step':>6}{'KL':>9}{'margin':>9}  token", "bold")]
    for step in report.steps:
        place = f"{step.sample}:{step.step}" if report.steps[-1].sample else step.step
        figures = f"{place:>6}{number(step.kl or 0, 2):>9}{number(step.margin or 0, 2):>9}"
        change = f" → {token_text(step.subject_token, step.subject_text)}, {step.change}" if step.change else ""
        style = _STYLES[step.change] if step.change else ""
        lines.append(plain(f"{figures}  {token_text(step.token, step.text)}{change}", style))
    return lines
