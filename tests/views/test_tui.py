"""All that needs only a report. UPDATE_SNAPSHOTS=1 rewrites the snapshots."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from textual import events

from bisect_prec.report import NodeResult, Report, Setup
from bisect_prec.views.profile import columns_for, columns_of
from bisect_prec.views.tui.plot import plot_lines

from . import drawn
from .keyboard import asynchronous, opened

pytestmark = pytest.mark.slow


async def visits(user, keys):
    places = []
    for key in keys:
        await user.press(key)
        places.append(user.at)
    return places


@pytest.mark.parametrize(
    ("name", "size", "keys"), [("small", (80, 24), ""), ("large", (140, 36), ""), ("help", (80, 24), "?")]
)
@asynchronous
async def test_snapshot(name, size, keys):
    async with opened(drawn.faulty(), size=size) as user:
        await user.press(*keys)
        screen, path = "\n".join(user.lines) + "\n", Path(__file__).parent / "snapshots" / f"{name}.txt"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(screen, encoding="utf-8")
    assert screen == path.read_text(encoding="utf-8")


@asynchronous
async def test_it_opens_on_the_culprit_and_the_detail_follows_the_cursor():
    async with opened(drawn.failing()) as user:
        assert user.at == "square"
        assert user.rows == [
            "net/",
            "embed/",
            "mask",
            "block/",
            "attention/",
            "norm/",
            "square",
            "root",
            "unit",
            "head/",
        ]
        assert "overflow: 300^2 = 90,000" in user.words
        assert await visits(user, ["j", "down", "up", "h", "left", "k", "l", "right", "j"]) == (
            "root unit root norm/ norm/ attention/ attention/ scores softmax".split()
        )
        assert "square" not in user.rows
        assert "0.1% off, limit 2%; most of it arises here local 0.09%, inherited 0.01%" in user.words
        assert "axis=-1" in user.words
        assert await visits(user, "Gjgk") == ["head/", "head/", "net/", "net/"]
        assert "holds 9 nodes" in user.words
        await user.press("q")
        assert user.app.return_code == 0


@asynchronous
async def test_following_the_error():
    async with opened(drawn.failing()) as user:
        assert await visits(user, "]][fc") == ["mask", "square", "mask", "mask", "square"]
        assert await visits(user, "oouuuu") == ["root", "unit", "root", "square", "softmax", "scores"]
        assert await visits(user, "uubb") == ["mask", "mask", "scores", "softmax"]
        await user.press("o")
        assert "Consumers 2 nodes" in user.words
        assert (await visits(user, ["j", "enter"]))[-1] == "unit"
        assert (await visits(user, ["i", "escape"]))[-1] == "unit"
        assert await visits(user, "ppp") == ["project", "softmax", "square"]
        assert "2 pass 0.05 times the limit 4 softmax" in user.words


@asynchronous
async def test_search():
    async with opened(drawn.failing()) as user:
        await user.press("/", *"mul", "enter")
        assert user.at == "scale"
        assert await visits(user, "nnN") == ["project", "scale", "project"]
        await user.press("/", *"qj", "enter")
        assert "Search 0 nodes" in user.words
        await user.press("escape")
        assert user.at == "project"


@asynchronous
async def test_sorting_and_hiding_keep_the_cursor():
    async with opened(drawn.failing()) as user:
        await user.press("s", "s")
        assert user.rows == [
            "net/",
            "mask",
            "block/",
            "norm/",
            "square",
            "unit",
            "root",
            "attention/",
            "head/",
            "embed/",
        ]
        await user.press("s", "s", ".")
        assert (user.at, user.rows[1], user.rows[-1]) == ("square", "mask", "… quiet/")
        await user.press("u")
        assert user.rows[3:7] == ["attention/", "scores", "… quiet/", "softmax"]
        await user.press(".")
        assert user.at == "softmax"
        assert "… quiet/" not in user.rows


@asynchronous
async def test_the_mouse():
    async with opened(drawn.failing(), size=(140, 36)) as user:
        await user.click("softmax")
        assert user.at == "softmax"
        await user.click("head")
        assert (user.at, user.rows[-1]) == ("head/", "head/")
        await user.click("head (1)")
        assert user.rows[-1] == "project"
        await user.click("▸ embed")
        assert "lookup" in user.rows
        await user.click("△")
        assert user.at == "mask"
        await user.click("Probes")
        await user.click("square ◀ culprit")
        assert (user.main.pane, user.at) == ("Probes", "square")


@asynchronous
async def test_a_small_screen_reaches_all_of_the_detail():
    async with opened(drawn.failing()) as user:
        assert "feeds" not in user.words
        await user.press("J", "J")
        assert "feeds inf root" in user.words
        for _ in range(4):
            user.main.detail.post_message(events.MouseScrollUp(None, 0, 0, 0, 0, 0, False, False, False))
        await user.pilot.pause()
        assert "cause overflow" in user.words
        await user.press("z")
        assert "cause overflow" in user.words
        assert "feeds inf root" in user.words
        assert "square Pow ◀ culprit" in user.words


@pytest.mark.parametrize("name", drawn.ODD_NAMES)
@asynchronous
async def test_names_stay_text(name):
    async with opened(drawn.all_called(name), size=(240, 40)) as user:
        # The tree and the detail, the probes, the findings, the marks, the consumers, and a prompt.
        for keys, least in ("", 10), ("3", 4), ("4", 8), ("6", 3), ("5m", 4), ("o", 4), (["enter", "r"], 1):
            await user.press(*keys)
            assert user.words.count(drawn.ODD_NAMES[name]) >= least, keys
            assert all(line.isprintable() for line in user.lines)


@pytest.mark.parametrize(
    ("report", "size", "shown"),
    [
        (drawn.without_intermediates(), (80, 24), "shows no inner tensors"),
        (drawn.faulty(), (30, 12), "FAIL"),
        (Report(verdict="pass"), (80, 24), "PASS"),
        (drawn.failing(), (9, 5), "FAIL"),
    ],
)
@asynchronous
async def test_every_key_is_safe_where_there_is_little_to_show(report, size, shown):
    async with opened(report, size=size) as user:
        assert shown in user.words
        await user.press(*"cf]u", "i", "escape", *"F}{><Sv>ps.Gl3456x1zz")
        await user.wait()
        assert user.app.is_running
        assert shown in user.words


def test_the_plot_tells_the_limit_infinity_and_the_unknown_apart():
    errors = [0.0, 1e-9, 0.00999, 0.01, 0.010001, 0.5, float("inf"), None]
    nodes = tuple(NodeResult(str(error), "Add", drift=error) for error in errors)
    report = Report(verdict="fail", nodes=nodes, setup=Setup(rtol=0.01))
    for height in 4, 8:
        lines = [line.plain for line in plot_lines(report, 10 + len(nodes), height)]
        line = next(line for line in lines if "limit" in line)
        assert [cell if cell in "_░" else "bar" for cell in line[10:]] == [*"____", "bar", "bar", "░", "_"]
        assert (lines[0][10:], lines[-2][-1]) == ("      ∞ ", "?")


@asynchronous
async def test_every_fault_is_reached():
    async with opened(drawn.faulty(), size=(140, 36)) as user:
        assert "embed ◁ 1 fault" in user.words
        assert await visits(user, "}}}{FF") == ["again", "scale", "square", "scale", "square", "scale"]
        assert "cancellation: 1,023 and 1,024 cancel." in user.words
        await user.press("4")
        await user.click("any of the 2")
        await user.press("down", "enter", "1")
        assert "fault 1 2 of 2 nodes of one kind" in user.words
        await user.press("c", "h", "h")
        assert "norm ◁ culprit" in user.words


@asynchronous
async def test_the_list_of_shares():
    async with opened(drawn.faulty(), size=(140, 36)) as user:
        assert await visits(user, ">>>>><") == ["square", "again", "scale", "project", "softmax", "project"]
        assert "40% 50% 0.13% a run project" in user.words
        assert "? inf ? root" in user.words
        assert user.main.shares.entries[-1].name == "root"
        assert (await visits(user, "S>"))[-1] == "square"
        assert (await visits(user, "v>"))[-1] == "head/"
        await user.click("module  (")
        assert user.main.shares.order == "graph order"


@asynchronous
async def test_a_mask_is_no_error_and_shares_add_up():
    async with opened(drawn.faulty(), size=(140, 36)) as user:
        assert user.lines[1].count("∞") == 38  # three nodes of ten
        for row in "attention (2) 35% █▍ 0.09%", "mask Where 0 0", "block (5) ≥45%", "root Sqrt ? inf":
            assert row in user.words
        await user.press("s")
        assert user.rows[1] == "block/"
        await user.press("/", *"logits", "enter")
        assert user.at == "project"
        assert "weights head.weight" in user.words
        await user.press("/")
        assert user.app.screen.query_one("Input").value == "logits"


@pytest.mark.parametrize(("count", "columns"), [(1, 7), (3, 70), (70, 70), (71, 70), (372, 69)])
def test_a_lone_spike_is_drawn_where_its_cursor_is(count, columns):
    quiet = [NodeResult("", "Add", drift=0.1)] * count
    for index in range(count):
        nodes = [*quiet[:index], replace(quiet[0], drift=5.0), *quiet[index + 1 :]]
        shown = [column for column, worst in enumerate(columns_for(nodes, columns)) if worst.node == index]
        assert shown == list(columns_of(index, count, columns)) != []


def test_a_saved_report_opens_without_onnxruntime(tmp_path):
    drawn.failing().save(tmp_path / "report.json")
    script = """
import sys
import bisect_prec.cli.view, bisect_prec.views.html
from bisect_prec.report import Report
from bisect_prec.views.tui import Explorer

async def browse(pilot):
    await pilot.press(*"j345m")
    pilot.app.exit(pilot.app.main.pane)

pane = Explorer(Report.load(sys.argv[1])).run(headless=True, auto_pilot=browse)
print(pane, {"onnx", "onnxruntime"} & {*sys.modules})
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "report.json"], capture_output=True, text=True)
    assert done.stdout == "What-if set()\n", done.stderr


def test_without_a_terminal_it_says_so(cli, tmp_path):
    drawn.failing().save(tmp_path / "report.json")
    for arguments in ("view", tmp_path / "report.json"), (*drawn.rms_norm_files(tmp_path), "--tui"):
        done = cli(*arguments)
        assert (done.code, done.out) == (2, "")
        assert "needs a terminal" in done.err
