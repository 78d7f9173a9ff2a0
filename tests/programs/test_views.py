import html
import re

import pytest

from bisect_prec.views.html import render_html
from bisect_prec.views.step_lines import plot_lines
from tests.views.drawn import drifting, generating
from tests.views.keyboard import asynchronous, opened


@pytest.mark.parametrize("count", [8, 4000])
def test_the_plot_rises_with_the_error_and_marks_the_steps_that_fail(count):
    _, *rows, marks, axis = (line.plain[10:] for line in plot_lines(drifting(count), 50, 3))
    heights = [sum(" ▁▂▃▄▅▆▇█".index(cell) for cell in column) for column in zip(*rows, strict=True)]
    assert heights == sorted(heights) and (heights[0], heights[-1]) == (1, 18)
    assert marks == " " * (3 * len(marks) // 4) + "^" * (len(marks) // 4)
    assert axis.split() == ["0", f"{count - 1:,}"] and len(axis) == len(marks) <= 40


@asynchronous
async def test_the_tui_opens_on_the_steps():
    async with opened(generating()) as user:
        assert "Error against step KL divergence" in user.words
        await user.press("z")
        assert 'At step 1, " blue" becomes "<img src=x>[red]' in user.words and "80% against 10%" in user.words
        assert "\x1b" not in user.words
        await user.press("tab")
        assert "Error against step" not in user.words


def test_the_page_has_a_bar_for_each_step():
    bars = re.findall(r'<rect class="level (\w+)".*? height="([\d.]+)"', render_html(drifting(8)))
    assert [colour for colour, _ in bars] == ["green"] * 6 + ["red"] * 2
    heights = [float(height) for _, height in bars]
    assert heights == sorted(set(heights))


def test_tokens_stay_text_on_the_page():
    page = render_html(generating())
    assert f"<del> blue</del><ins>{html.escape('<img src=x>[red]')}" in page
    assert "<img" not in page and "\x1b" not in page
