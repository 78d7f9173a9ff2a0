"""Shares against effects that numpy works out node by node."""

import numpy as np
import pytest
from scipy.stats import spearmanr

from bisect_prec import analyze
from bisect_prec.analysis.locate import backward
from tests.faults import HALF
from tests.models import loop, normal, parse, save

LAYERS = 25


def half(values):
    return values.astype("f2").astype("f8")


def network(middle="Tanh"):
    """Later errors weigh more, as the gain of each layer is under 1. Its weights are exact in float16."""
    weights = {f"w{i}": half(normal(48, 48, seed=i, scale=0.125)).astype("f4") for i in range(LAYERS)}
    body = " ".join(f"h{i} = MatMul(t{i}, w{i}) t{i + 1} = Tanh(h{i})" for i in range(LAYERS))
    body = body.replace("t13 = Tanh(h12)", f"t13 = {middle}(h12)")
    model = parse(f"g (float[16, 48] t0) => (float[16, 48] t{LAYERS}) {{ {body} }}", **weights)
    return model, half(normal(16, 48)), weights


def by_numpy(x, weights):
    """Each node's effect: the error that it makes in the float16 run, added to the float64 one."""
    steps = {}
    for i, w in enumerate(weights.values()):
        steps |= {f"h{i}": lambda t, w=w: t @ w, f"t{i + 1}": np.tanh}

    def run(changed=None, error=0):
        t = x
        for name, step in steps.items():
            t = step(t) + error * (name == changed)
        return t

    effects, t, exact = {}, x, run()
    for name, step in steps.items():
        effects[name] = np.linalg.norm(run(name, half(step(t)) - step(t)) - exact) / np.linalg.norm(exact)
        t = half(step(t))
    return effects


def test_effects_agree_with_numpy_and_shares_add_up():
    model, x, weights = network()
    report, wanted = analyze(model, x, precision="float16", rank=True), by_numpy(x, weights)
    found = {each.node: each.effect for each in report.ranking}
    ratios = np.array([found[name] / effect for name, effect in wanted.items()])
    assert 0.85 < np.median(ratios) < 1.15 and ratios.min() > 0.3 and ratios.max() < 2.2
    # The effects lie close together, and each processor's order of summation draws the roundings anew.
    assert spearmanr([found[name] for name in wanted], list(wanted.values()), alternative="greater").pvalue < 1e-3
    assert report.explained == pytest.approx(1, abs=0.01)
    assert sum(node.share for node in report.nodes) == pytest.approx(1)
    # A run of its own draws the node's rounding anew.
    assert all(0.6 < each.effect / wanted[each.node] < 1.4 and each.measured for each in report.ranking[:3])


@pytest.mark.parametrize(("limit", "value", "rel"), [("_STRETCH_BYTES", 30_000, 1e-3), ("_MOST_STACKED", 0, 1e-6)])
def test_checkpoints_and_directions_taken_apart_change_no_share(limit, value, rel, monkeypatch):
    model, x, _ = network()
    whole = analyze(model, x, precision="float16", rank=True)
    monkeypatch.setattr(backward, limit, value)
    pieces = analyze(model, x, precision="float16", rank=True)
    assert [node.share for node in pieces.nodes] == pytest.approx([node.share for node in whole.nodes], rel=rel)


def test_a_pass_has_shares_only_with_rank():
    model, x, _ = network()
    report = analyze(model, x, precision="float16")
    assert (report.verdict, report.ranking, report.explained) == ("pass", None, None)


def test_derivatives_lead_through_a_loop():
    model = loop("scaled = Mul(h, rate) next = Sin(scaled)", rate=1.25)
    assert analyze(model, half(normal(4)), precision="float16", rank=True).explained == pytest.approx(1, abs=0.02)


def test_without_a_derivative_runs_are_measured_and_the_rest_is_unknown(cli, tmp_path, monkeypatch):
    real = backward.pullback_of
    monkeypatch.setattr(backward, "pullback_of", lambda r, node, *a: None if node.op == "Sin" else real(r, node, *a))
    model, x, _ = network("Sin")
    report = analyze(model, x, precision="float16", rtol=1e-4, atol=0)
    assert report.explained is None and all(each.measured for each in report.ranking if each.effect)
    assert any(node.share is None for node in report.nodes) and all(node.share != 0 for node in report.nodes)
    command = *save(tmp_path, model, {"t0": x}), "--precision", "float16", "--rtol", "1e-4", "--atol", "0"
    done = cli(*command)
    assert "no derivative of Sin" in done.words and "?" in done.out
    assert cli(*command, "--json", tmp_path / "report.json") == done


def test_nodes_after_a_nan_have_their_shares():
    body = "off = Sub(one, keep) mask = Mul(off, lowest) s = Add(x, mask) p = Softmax(s) h = MatMul(p, w) y = Tanh(h)"
    text = f"g (float[4, 8] x, float[8] keep) => (float[4, 8] y) {{ {body} }}"
    model = parse(text, one=1, lowest=-3.4e38, w=normal(8, 8, seed=1))
    report = analyze(model, {"x": normal(4, 8), "keep": np.float32([1] * 6 + [0] * 2)}, **HALF)
    assert all(report.by_name[name].share > 0 for name in "sphy")
    assert {each.node for each in report.ranking} == {node.name for node in report.nodes}


def test_a_harmless_mask_paints_no_inf_on_the_tree(cli, tmp_path):
    text = "g (float[8, 8] x) => (float[8, 8] y) { s = Add(x, mask) y = Softmax(s) }"
    model = parse(text, mask=np.triu(np.full((8, 8), -3.4e38, np.float32), 1))
    done = cli(*save(tmp_path, model, {"x": normal(8, 8)}), "--precision", "float16")
    assert done.code == 0 and "inf" not in done.out


def test_an_output_without_axes_has_shares():
    model = parse("g (float[64] x) => (float y) { t = Tanh(x) s = ReduceSum<keepdims = 0>(t) y = Exp(s) }")
    report = analyze(model, normal(64, scale=0.3), precision="float16", rank=True)
    assert sum(node.share for node in report.nodes) == pytest.approx(1)
