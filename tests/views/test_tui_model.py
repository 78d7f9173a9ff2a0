"""The TUI's actions that need the model."""

import asyncio
import threading

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from bisect_prec.api import open_analysis
from bisect_prec.errors import InputError
from bisect_prec.report import NodeResult, Report
from bisect_prec.settings import Settings
from bisect_prec.views.tui.heatmap import HeatMap

from . import drawn
from .keyboard import asynchronous, opened

pytestmark = pytest.mark.slow

NODE = NodeResult("node", "Add", format="float16")


@pytest.fixture
def session(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, data = drawn.rms_norm_files(tmp_path)
    return open_analysis(model.name, [data.name], Settings(precision="float16"))


@asynchronous
async def test_what_if_and_export(session):
    async with opened(session.report, session, size=(140, 36)) as user:
        await user.press("w")
        assert "Mark a node" in user.words
        # The next node rounds the square to float16 again, and so does each up to the root.
        await user.press("m", "w")
        await user.wait()
        assert user.main.trials[-1].ratio > 1
        await user.press(*"jmjmjm")
        assert "4 nodes (square, mean, guarded, root). Press w" in " ".join(
            " ".join(line.plain for line in user.main.detail.lines).split()
        )
        await user.press("w")
        await user.wait()
        assert [line.plain[:4] for line in user.main.detail.lines if line.plain[:4].isupper()] == ["PASS", "FAIL"]
        await user.press("e", "enter")
        await user.wait()
        assert "Wrote model.mixed.onnx in float16, with 4 nodes kept in float32. It passes" in user.words
        await user.press("M")
        assert "● wide" not in user.words
    feeds = dict(np.load("model.npz"))
    mixed, original = (ort.InferenceSession(name).run(None, feeds)[0] for name in ("model.mixed.onnx", "model.onnx"))
    np.testing.assert_allclose(mixed, original, atol=0.01)
    graph = onnx.shape_inference.infer_shapes(onnx.load("model.mixed.onnx")).graph
    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    written = {node.name: types.get(node.output[0]) for node in graph.node}
    assert (written["root"], written["unit"]) == (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


@asynchronous
async def test_repros(session, tmp_path):
    async with opened(session.report, session) as user:
        await user.press("R")
        assert "Save square with the recorded inputs" in user.words
        await user.press("escape", "r")
        assert "a minimal repro of the culprit" in user.words
        await user.press("enter")
        await user.wait()
        await user.press("G", "r")
        await user.answer("repro")
        await user.wait()
        await user.press("k", "j")
        assert "repro already exists" in user.words
        await user.press("escape")
        assert "? help" in user.lines[-1]
        await user.press("r", "enter")
        await user.wait()
        assert [text.split(":")[0] for text in user.main.written] == ["Wrote repro", "Wrote repro-2"]
    (minimal,) = np.load(tmp_path / "repro/inputs.npz").values()
    assert minimal.size == 1
    assert abs(minimal.item()) > 65504**0.5
    assert {node.op_type for node in onnx.load(tmp_path / "repro-2/model.onnx").graph.node} - {"Cast"} == {"MatMul"}


@asynchronous
async def test_a_new_tolerance(session):
    async with opened(session.report, session) as user:
        await user.press("j", "m")
        for wrong in "tight", "-1", "1 2 3":
            await user.press("t")
            await user.answer(wrong)
            assert f"{wrong} is not a tolerance" in user.words
        await user.press("t")
        await user.answer("0 100")
        await user.wait()
        assert user.lines[0].startswith("PASS")
        assert (user.at, user.main.wide, user.main.report.setup.atol) == ("mean", {1}, 100)
        assert "◀ culprit" not in user.words
        await user.press("t")
        await user.answer("")
        await user.wait()
        assert user.main.report == session.report


@pytest.mark.parametrize("keys", [["m", "w"], ["t", "enter"], ["r", "enter"], ["e", "enter"], ["2"]])
@asynchronous
async def test_work_runs_in_the_background_and_can_be_cancelled(session, tmp_path, keys):
    reached, released = threading.Event(), threading.Event()
    async with opened(session.report, session) as user:
        progress = user.main.jobs._progress

        def held(*arguments):
            progress("Held", 1, 2)
            reached.set()
            released.wait(30)
            progress(*arguments)

        user.main.jobs._progress = held
        await user.press(*keys)
        assert await asyncio.to_thread(reached.wait, 30)
        if keys != ["2"]:
            await user.press("r")
            assert "One job runs at a time" in user.words
            await user.press("j")
            assert user.at == "mean"
            assert "held 1 of 2. Esc cancels." in user.words
        await user.press("escape")
        released.set()
        await user.wait()
        assert "Cancelled." in user.words
        assert (user.main.trials, user.main.jobs.analysis) == ([], session)
        assert sorted(path.name for path in tmp_path.iterdir()) == ["model.npz", "model.onnx"]
        await user.press("c", "2")
        await user.wait()
        assert "[4, 16] x: axis 1 across" in user.words


@asynchronous
async def test_a_saved_report_finds_its_model_or_says_what_is_missing(session, tmp_path):
    session.report.save("report.json")
    data = (tmp_path / "model.npz").read_bytes()
    (tmp_path / "model.npz").unlink()
    async with opened(Report.load("report.json"), None, tmp_path / "report.json", (140, 36)) as user:
        for content, expected in (None, "model.npz is missing"), (data + b" ", "model.npz has changed"):
            if content:
                (tmp_path / "model.npz").write_bytes(content)
            await user.press("2")
            await user.wait()
            assert expected in user.words
        (tmp_path / "model.npz").write_bytes(data)
        await user.press("2")
        await user.wait()
        assert "At [1, 3] it gives inf where 90,000 is right" in user.words
        await user.press("x")
        assert "x: axis 0 across, y: axis 1 down" in user.words
        await user.press("G")
        async with asyncio.timeout(30):
            while "[4, 4] x:" not in user.words:
                await user.pilot.pause(0.05)
        assert "inf where 90,000" not in user.words


@pytest.mark.parametrize("name", list(drawn.ODD_NAMES)[::2])
@asynchronous
async def test_names_stay_text_in_the_results_of_jobs(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    model, data = drawn.rms_norm_files(tmp_path, name)
    session = open_analysis(model, [str(data)], Settings(precision="float16"))
    async with opened(session.report, session) as user:
        await user.press("r", "enter")
        await user.wait()
        assert f"Wrote repro: 1 node ({drawn.ODD_NAMES[name]})" in user.words


def marked_cells(heat, width=80, height=30):
    """The rows and columns that do not show as exact."""
    rows = [line.plain.split()[1] for line in heat.lines(width, height)[1:-1]]
    return {(y, x) for y, row in enumerate(rows) for x, cell in enumerate(row) if cell != "·"}


def test_the_heat_map_puts_an_error_where_it_is():
    reference = np.ones((3, 20, 70))
    got = reference.copy()
    got[2, 5, 61] = 1.5
    heat = HeatMap(NODE, got, reference)
    assert marked_cells(heat) == {(5, 61)}
    assert marked_cells(heat, width=13, height=6) == {(1, 8)}
    assert "█ ≤25%" in heat.lines(80, 30)[-1].plain
    assert [(e.index, e.got, e.reference, e.ulps) for e in heat.worst] == [((2, 5, 61), 1.5, 1.0, 512)]
    heat.next_axis(0)
    assert heat.axes == (2, 1)
    assert marked_cells(heat, width=23, height=72) == {(61, 5)}
    heat.next_axis(0)
    assert marked_cells(heat, width=22) == {(2, 5)}
    mask = np.ones((3, 20))
    mask[2, 5] = 0
    assert marked_cells(HeatMap(NODE, got, reference, mask)) == set()


@pytest.mark.parametrize(
    ("got", "reference", "worst"),
    [
        (np.array(np.nan), np.array(1.0), [()]),
        (np.array([np.inf, 1e-30, 2.0]), np.array([np.inf, 0.0, 1.0]), [(2,), (1,)]),
        (np.array(["a", "b"], object), np.array(["a", "c"], object), [(1,)]),
        (np.array([[True, False]]), np.array([[True, False]]), []),
    ],
)
def test_the_heat_map_of_unusual_tensors(got, reference, worst):
    heat = HeatMap(NODE, got, reference)
    heat.next_axis(1)
    assert [element.index for element in heat.worst] == worst
    assert bool(marked_cells(heat)) == bool(worst)


@pytest.mark.parametrize(("got", "reference", "message"), [((2,), (3,), "cannot be paired"), ((0,), (0,), "empty")])
def test_some_tensors_have_no_heat_map(got, reference, message):
    with pytest.raises(InputError, match=message):
        HeatMap(NODE, np.ones(got), np.ones(reference))
