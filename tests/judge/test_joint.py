"""A metric of all outputs at once, as the docs' own example."""

import re
from pathlib import Path

import numpy as np
import pytest

from bisect_prec import InputError, analyze, register_metric
from bisect_prec.judge.metrics import REGISTERED
from tests.commands import refused
from tests.models import parse, save

# It keeps the scores over 0.1, which float16 takes one more for.
DETECTOR = parse(
    """g (float[K, 4] corners, float[K] confidence) => (float[M, 4] boxes, float[M] scores) {
        square = Mul(corners, corners)
        all = Sqrt(square)
        kept = GreaterOrEqual(confidence, least)
        boxes = Compress<axis = 0>(all, kept)
        scores = Compress<axis = 0>(confidence, kept)
    }""",
    least=0.1,
)
CORNERS = np.array([[10, 20, 30, 40], [50, 60, 70, 300], [1, 2, 3, 4]], np.float32)


@pytest.fixture(autouse=True)
def forget_the_metrics():
    yield
    REGISTERED.clear()


@pytest.fixture
def flags(tmp_path):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text("utf-8")
    (tmp_path / "detections.py").write_text(re.search(r"# detections\.py\n(.*?)```", page, re.S)[1])
    return "--precision", "float16", "--plugin", tmp_path / "detections.py", "--metric", "confident_boxes:2"


def test_only_confident_detections_count(flags, cli, tmp_path):
    files = save(tmp_path, DETECTOR, {"corners": CORNERS, "confidence": np.array([0.9, 0.2, 0.09999])})
    assert cli(*files, *flags[:2]).code == 1
    done = cli(*files, *flags)
    assert done.code == 0 and "confident_boxes 0, limit 2" in done.words


def test_it_leads_the_search_and_fix(flags, cli, tmp_path):
    files = save(tmp_path, DETECTOR, {"corners": CORNERS, "confidence": np.array([0.9, 0.8, 0.09999])})
    done = cli(*files, *flags)
    assert done.code == 1 and "square" in done.words and "confident_boxes" in done.words
    assert cli("fix", *files, *flags, "-o", tmp_path / "m.onnx").code == 0
    refused(cli(*files, *flags, "--metric", "l2"), "no other metric")


def test_errors_by_row_and_a_function_that_raises():
    @register_metric
    def finite(got, reference):
        return np.isfinite(got["y"]).all(axis=1) | (reference["weight"][:, 0] == 0)

    model = parse(
        "g (float[N, 1] x, float[N, 1] w) => (float[N, 1] y, float[N, 1] weight) { y = Mul(x, x) weight = Abs(w) }"
    )
    data = {"x": np.array([[300.0], [1], [400]]), "w": np.array([[0.0], [1], [1]])}
    assert analyze(model, data, precision="float16", metric=finite).failing_rows == (2,)
    with pytest.raises(InputError, match=r"finite cannot be used \(KeyError: 'weight'\).* hold y by name"):
        analyze(model, data, metric="finite", judge="y")
