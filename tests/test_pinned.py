"""The answers on the example models, as the release `07363cb` gave them. A change of design must not move them."""

import json
from pathlib import Path

import pytest

from bisect_prec import analyze

FIXTURES = Path(__file__).parent.parent / "fixtures"
PINNED = json.loads((FIXTURES / "answers.json").read_text())


def answers_of(report):
    return {
        "verdict": report.verdict,
        "first_crossing": report.first_crossing and report.first_crossing.node,
        "failing_rows": list(report.failing_rows or ()),
        "faults": [[fault.node, fault.cause, fault.magnifier, list(fault.keep)] for fault in report.faults],
    }


@pytest.mark.parametrize("pinned", PINNED, ids=lambda pinned: f"{pinned['model']}-{pinned['options']}")
def test_the_fixtures_get_the_released_answers(pinned):
    model = FIXTURES / f"{pinned['model']}.onnx"
    report = analyze(model, model.with_suffix(".npy"), **pinned["options"])
    assert answers_of(report) == pinned["answers"]
    assert [output.l2 for output in report.outputs] == pytest.approx(pinned["l2"], rel=0.5)
