"""A saved report opens or is refused cleanly, whatever number stands in it."""

import json
from dataclasses import replace

import pytest

from bisect_prec.report import Soundness
from tests.views import drawn


def with_figure(value, keys, figure):
    if isinstance(value, list):
        return [with_figure(item, keys, figure) for item in value]
    if isinstance(value, dict):
        return {
            key: figure if isinstance(item, float) and keys(key) else with_figure(item, keys, figure)
            for key, item in value.items()
        }
    return value


@pytest.mark.parametrize("figure", ["inf", "-inf", "nan", 1e308, -1.0, 5e-324])
def test_odd_figures(figure, cli, tmp_path):
    report = replace(drawn.quantised(), steps=drawn.generating().steps)
    sound = replace(report.outputs[0], soundness=Soundness(0.5, 0.03, "row", 1.0, 0.15))
    content = json.loads(replace(report, outputs=(sound,)).to_json())
    to_scale = "share", "total", "drift", "limit", "rtol"
    codes = []
    for keys in *(key.__eq__ for key in to_scale), lambda key: key not in to_scale:
        (tmp_path / "report.json").write_text(json.dumps(with_figure(content, keys, figure)))
        done = cli("view", tmp_path / "report.json", "--all", "--html", tmp_path / "report.html")
        assert done.out.startswith("FAIL") if done.code == 0 else "is damaged" in done.err
        codes.append(done.code)
    assert (codes[0], codes[-1]) == (0 if figure == 5e-324 else 2, 0)
