"""Several faults in one model, and the first screen that shows them."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from bisect_prec import Report, analyze
from bisect_prec.api import open_analysis
from bisect_prec.repair.widen import what_if
from bisect_prec.settings import Settings
from tests.faults import FAULTS, HALF, unary
from tests.models import normal, parse, rms_norm, save

STEPS = {
    "lift": ("lift = Add({}, big) lifted = Sub(lift, big)", "cancellation"),
    "grow": ("grow = Mul({}, huge) growed = Div(grow, huge)", "overflow"),
    "sink": ("low = Mul({}, tiny) sink = Mul(low, tiny) up = Div(sink, tiny) sinked = Div(up, tiny)", "underflow"),
}


def in_a_row(*names):
    tensors = ["x", *(f"{name}ed" for name in names)]
    body = " ".join(STEPS[name][0].format(tensor) for name, tensor in zip(names, tensors, strict=False))
    weights = {"big": 1024, "huge": 60_000, "tiny": 2.0**-13}
    model = parse(f"g (float[8, 16] x) => (float[8, 16] y) {{ {body} y = Neg({tensors[-1]}) }}", **weights)
    return model, {"x": normal(8, 16)}


@pytest.mark.parametrize("order", ["lift grow sink", "sink lift grow", "grow sink lift"])
def test_every_fault_is_found_and_the_most_harmful_leads_in_any_order(order):
    report = analyze(*in_a_row(*order.split()), **HALF)
    assert [(f.node, f.cause) for f in report.faults] == [(n, STEPS[n][1]) for n in ("grow", "sink", "lift")]
    assert report.culprit.node == "grow" and report.noise.ratio < 1


def test_the_screen_lists_the_faults_and_offers_no_tolerance_for_them(cli, tmp_path):
    done = cli(*save(tmp_path, *in_a_row("lift", "sink")), "--precision", "float16", "--rtol", "0.01", "--atol", "0.01")
    assert "Fault 1 sink (Mul)" in done.words and "Fault 2 lift (Add)" in done.words
    assert "With those cured, y passes: " in done.words and "would pass" not in done.words
    assert "gives 0 where" in done.words and "ULPs" not in done.words


def test_a_search_that_runs_out_of_time_says_how_to_give_it_more():
    report = analyze(*in_a_row("lift", "grow", "sink"), **HALF, budget=-1)
    assert len(report.faults) == 1
    assert any("there may be more faults" in note and "raise --budget" in note for note in report.notes)


def stacked_norms(count, then="y = Identity(total)"):
    layer = "s{0} = Pow(x, two) m{0} = ReduceMean(s{0}) r{0} = Sqrt(m{0}) u{0} = Div(x, r{0})"
    body, units = " ".join(map(layer.format, range(count))), ", ".join(f"u{i}" for i in range(count))
    text = f"g (float[N, 16] x) => (float[N, 16] y) {{ {body} total = Sum({units}) {then} }}"
    return parse(text, two=2, huge=60_000), rms_norm()[1]


def test_repeats_of_one_kind_are_one_entry(cli, tmp_path):
    files = save(tmp_path, *stacked_norms(9))
    done = cli(*files, "--precision", "float16", "--json", tmp_path / "r.json")
    faults = Report.load(tmp_path / "r.json").faults
    assert [fault.node for fault in faults] == [f"s{i}" for i in range(9)] and {f.kind for f in faults} == {0}
    assert "overflow in 9 nodes of one kind: Pow" in done.words and "Fault 2" not in done.words


def test_a_later_fault_does_not_make_the_repeats_look_harmless(monkeypatch):
    monkeypatch.setattr("bisect_prec.analysis.diagnose.faults._MOST_ROUNDS", 3)
    model, feeds = stacked_norms(9, "grow = Mul(total, huge) y = Div(grow, huge)")
    report = analyze(model, feeds, precision="float16")
    assert {fault.node for fault in report.faults} == {"grow", *(f"s{i}" for i in range(9))} and report.noise.ratio < 1


@pytest.mark.slow
def test_seventy_faults_that_must_each_be_cured_alone_are_all_listed():
    layers = " ".join(f"up{i} = Add(in{i}, far) down{i} = Sub(up{i}, far)" for i in range(70))
    inputs, results = ", ".join(f"float[8] in{i}" for i in range(70)), ", ".join(f"down{i}" for i in range(70))
    model = parse(f"g ({inputs}) => (float[560] y) {{ {layers} y = Concat<axis = 0>({results}) }}", far=1e7)
    report = analyze(model, {f"in{i}": normal(8, seed=i) for i in range(70)})
    assert {fault.node for fault in report.faults} == {f"up{i}" for i in range(70)} and report.noise.ratio < 1


def test_noise_alone_is_no_fault_and_its_culprit_has_the_largest_share():
    fault = FAULTS["slow_drift"]
    report = analyze(fault.model, fault.feeds, **fault.options)
    assert report.faults == () and report.culprit.node == max(report.nodes, key=lambda node: node.share).name


def test_a_flip_that_exists_only_at_a_cut_is_not_blamed():
    body = """largest = ReduceMax(x) same = Equal(x, largest) pick = Where(same, x, zero)
              lift = Add(x, big) drop = Sub(lift, big) y = Add(drop, pick)"""
    fault = unary(body, normal(4, 8) * 3, HALF, None, "", zero=0, big=4096)
    report = analyze(fault.model, fault.feeds, exhaustive=True, **HALF)
    assert [fault.node for fault in report.faults] == ["lift"]
    assert report.ranking[0].node == "lift"


def test_a_deployed_session_s_fault_inside_a_branch_is_found():
    model = parse(
        """g (float[4, 8] x, bool go) => (float[4, 8] y) {
            y = If(go) <then_branch = a () => (float[4, 8] drop) { lift = Add(x, big) drop = Sub(lift, big) },
                        else_branch = b () => (float[4, 8] other) { other = Neg(x) }>
        }""",
        big=2.0**25,
    )
    culprit = analyze(model, {"x": normal(4, 8), "go": np.array(True)}, deployed=True).culprit
    assert (culprit.node, culprit.cause, culprit.fused_into) == ("lift", "cancellation", None)


@pytest.mark.parametrize("first", ["case", "investigation", "report"])
def test_a_session_gives_the_same_answers_whatever_is_read_first(first):
    settings = Settings(batch_size=1, **HALF)
    session, plain = open_analysis(*rms_norm(), settings), open_analysis(*rms_norm(), settings)
    getattr(session, first)
    assert what_if(session.case, ["square"]) == what_if(plain.case, ["square"]) and session.report == plain.report
    assert session.case.batch.feeds["x"].max() == 300


def unlike_branches(gains):
    """Each loses all of x, at a line of its own. Its harm is its gain."""
    names = ["".join(letters) for letters in itertools.product("abcdefgh", repeat=2)][: len(gains)]
    branch = "up{0} = Add(x, far) down{0} = Sub(up{0}, far) out{0} = Mul(down{0}, gain{0})"
    joined = f"y = Concat<axis = 0>({', '.join(f'out{name}' for name in names)})"
    text = f"g (float[32] x) => (float[N] y) {{ {' '.join(map(branch.format, names))} {joined} }}"
    weights = {f"gain{name}": gain for name, gain in zip(names, gains, strict=True)}
    return parse(text, far=2.0**15, **weights), {"x": normal(32)}, [f"up{name}" for name in names]


def test_only_the_budget_limits_how_many_faults_are_listed(monkeypatch):
    monkeypatch.setattr("bisect_prec.analysis.diagnose.faults._MOST_ROUNDS", 3)
    model, feeds, faulty = unlike_branches([1.0] * 12)
    report = analyze(model, feeds, **HALF)
    assert {fault.node for fault in report.faults} == set(faulty) and report.noise.ratio < 1


@pytest.mark.parametrize("seed", range(3))
def test_a_search_that_is_cut_short_has_found_the_most_harmful(seed, monkeypatch):
    gains = np.ones(24)
    largest = 3 + np.random.default_rng(seed).permutation(21)[:3]
    gains[largest] = 16, 8, 4
    model, feeds, faulty = unlike_branches(gains.tolist())
    # A clock that each trial moves on by a second.
    monkeypatch.setattr("bisect_prec.base.search.budget.time", SimpleNamespace(monotonic=itertools.count().__next__))
    report = analyze(model, feeds, **HALF, budget=7)
    assert len(report.faults) < 12 and [fault.node for fault in report.faults[:3]] == [faulty[i] for i in largest]
    harms = [fault.harm for fault in report.faults[:3]]
    assert harms == pytest.approx(gains[largest] / np.linalg.norm(gains), rel=0.25)


def test_a_fault_that_was_not_reached_does_not_hide_one_that_was_found(monkeypatch):
    """The first column is lost to a cancellation and then again to an underflow, and the second to another."""
    far, tiny, huge = np.zeros(16, "f4"), np.ones(16, "f4"), np.ones(16, "f4")
    far[0], tiny[1], huge[0] = 2000, 1e-4, 1e4
    body = """first = Add(x, far) a = Sub(first, far)
        b = Mul(a, tiny) second = Mul(b, tiny) c = Div(second, tiny) d = Div(c, tiny)
        e = Div(d, huge) third = Div(e, huge) f = Mul(third, huge) y = Mul(f, huge)"""
    model = parse(f"g (float[N, 16] x) => (float[N, 16] y) {{ {body} }}", far=far, tiny=tiny, huge=huge)
    monkeypatch.setattr("bisect_prec.base.search.budget.time", SimpleNamespace(monotonic=itertools.count().__next__))
    report = analyze(model, normal(64, 16), precision="float16", budget=1)
    assert {fault.node for fault in report.faults} == {"first", "second"}
