from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console

from bisect_prec import analyze
from bisect_prec.report import Culprit, Effect, MetricResult
from bisect_prec.report.readings import in_words
from bisect_prec.views.details import Details, probe_result
from bisect_prec.views.findings import Paragraph
from bisect_prec.views.shares import node_entries
from bisect_prec.views.terminal import report_lines
from tests.models import parse, save

from . import drawn


def screen(report, every_node=False):
    return [line.plain for line in report_lines(report, Console(width=80), every_node)]


def words(report, every_node=False):
    return " ".join(" ".join(screen(report, every_node)).split())


@pytest.mark.parametrize(
    ("reading", "text"),
    [
        (("l2", 0.005, 0.03), "0.5% off, limit 3%"),
        (("l2", 0.03002, 0.03), "3.002% off, limit 3%"),
        (("row", 0.2, 0.15), "a row 20% off, limit 15%"),
        (("kl", 0.0451, 0.1), "KL 0.045, limit 0.1"),
        (("top1", 31 / 32, 0.99, 32), "31 of 32 labels agree, at least 99% needed"),
        (("top1", 0.5, 1.0), "50% of the labels agree, all needed"),
        (("cosine", 0.999871, 0.999), "cosine 0.99987, at least 0.999 needed"),
        (("sqnr", 31.2, 40.0), "SQNR 31 dB, at least 40 dB needed"),
        (("l2", drawn.INF, 0.03), "NaN or infinite error"),
    ],
)
def test_a_figure_stands_beside_its_limit(reading, text):
    assert in_words(MetricResult(*reading)) == text


def test_a_crowded_screen_keeps_the_answer_and_says_what_it_left_out():
    steps, report = drawn.generating(), drawn.quantised()
    notes = tuple(f"Note {count} {'is long ' * 12}" for count in range(15))
    report = replace(report, steps=steps.steps, prompts=steps.prompts, notes=notes)
    assert len(screen(report)) <= 45
    for part in "FAIL", "Fault 1", "cancellation at scale", "Try bisect-prec", "◀ culprit", "other notes, the text":
        assert part in words(report)
    assert "Note 14" in words(report, every_node=True) and "Worst quantised" in words(report, every_node=True)


def test_a_fault_has_no_share_to_make_it_look_harmless():
    (row,) = (line for line in screen(drawn.faulty()) if "◀ culprit" in line)
    assert row.split("◀ culprit")[1].split()[0] == "fault"


def test_the_repeats_of_a_fault_are_listed_with_the_harm_of_their_kind():
    report = drawn.faulty()
    report = replace(report, ranking=(*report.ranking, Effect("again", 1e-5, measured=False)))
    assert [(entry.effect_text, entry.basis) for entry in node_entries(report)[:2]] == [("50%", "all 2")] * 2


def test_a_fault_that_another_hides_says_so():
    report = drawn.faulty()
    hidden = replace(report.by_name["again"], overflows=False, total=1.0, local=0.0, inherited=1.0)
    facts = {label: text for label, text, _ in Details(report).of_node(hidden)}
    assert "Another fault" in facts["hidden"] and facts[""] == "inherited 100%, gain 2"


def test_spread_error_is_said_first_and_has_no_culprit():
    leader = Culprit("project", "accumulation", "Ordinary.", "Loosen it.")
    ranking = (Effect("project", 1e-3, measured=False),)
    text = words(replace(drawn.faulty(), culprit=leader, faults=(), noise=None, ranking=ranking, explained=0.67))
    assert "is right. Spread No one node is at fault" in text
    assert "an estimated 40%" in text and "67% of the error" in text and "culprit" not in text.lower()


def test_real_damage_gets_no_looser_metric_and_only_changed_steps_are_marked():
    report = drawn.generating()
    output = replace(report.outputs[0], metrics=(MetricResult("kl", 0.75, 0.1),), passing="--metric kl:0.8")
    report = replace(report, outputs=(output,), steps=tuple(replace(step, ratio=2.0) for step in report.steps))
    assert words(report).startswith("FAIL y fails in float16: KL 0.75, limit 0.1. Tokens")
    assert [line.split() for line in screen(report) if "changed" in line] == [["changed", "▲"]]


def test_a_fault_against_the_truth_of_a_stream_names_its_step():
    model = parse("g (float[4] x, float[4] h) => (float[4] y, float[4] h2) { h2 = Add(h, x) y = Mul(h2, h2) }")
    x = np.full((20, 4), 15, np.float32)
    report = analyze(model, {"x": x}, state="h2=h", truth={"y": np.cumsum(x, 0) ** 2}, precision="float16")
    # 18 * 15 = 270 is the first sum whose square is beyond 65,504.
    assert "(Mul), step 17" in words(report) and "iteration" not in words(report)
    assert "At step 17, [0], it gives inf where 72,900 is right" in words(report)


def test_logits_that_are_nan_have_no_divergence_to_print():
    report = drawn.generating()
    ruined = replace(report.steps[1], kl=drawn.INF, subject_token=None)
    text = words(replace(report, steps=(report.steps[0], ruined)))
    assert "At 1 step, the logits are NaN or infinite" in text and "KL divergence of" not in text


def test_a_node_and_a_probe_give_their_errors_beside_their_limits():
    model = parse("g (float[1] x) => (float[1] y) { y = Relu(x) }")
    report = analyze(model, np.float32([2049]), precision="float16", metric="l2:1e-4")
    # 2,049 becomes 2,048, which is 0.049% off.
    assert probe_result(report.probes[0]) == "0.049% off, limit 0.01%"
    assert Paragraph("error", "0.049% off as a whole, limit 0.01%") in Details(report).of_node(report.nodes[0])
    by_element = drawn.faulty()
    facts = {label: text for label, text, _ in Details(by_element).of_node(by_element.by_name["softmax"])}
    assert facts["at worst"].startswith("an element 0.1% off, limit 2%")


def test_what_is_said_of_saved_files_fits_the_screen_too(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("bisect_prec.views.terminal._MOST_LINES", 32)
    body = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(60))
    model = parse(f"g (float[N, 4] x) => (float[N, 4] y) {{ t0 = Mul(x, x) {body} y = Sqrt(t60) }}")
    files = save(tmp_path, model, {"x": np.full((2, 4), 300, np.float32)})
    monkeypatch.chdir(tmp_path)
    flags = "--precision", "float16", "--save-symptoms", "rows.npz", "--save-tensors", "all.npz"
    done = cli(*(file.name for file in files), *flags)
    assert "Symptoms" in done.out and len(done.out.splitlines()) <= 32


def test_labels_that_differ_have_no_size_of_error():
    model = parse("g (float[1, 2] x) => (int64[1, 1] y) { y = ArgMax<axis = 1>(x) }")
    assert screen(analyze(model, np.float32([[2048, 2049]]), precision="float16"))[-1].split()[-2] == "differs"
