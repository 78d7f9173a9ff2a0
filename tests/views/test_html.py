import shutil
from dataclasses import replace

import pytest

from bisect_prec.report import Report
from bisect_prec.views.html import render_html

from . import drawn
from .browser import Browser


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not installed")
    started = Browser(program, tmp_path_factory.mktemp("profile"))
    yield started
    started.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Whatever the test then does, the page must raise nothing and ask for nothing."""
    path = tmp_path / "report.html"

    def open_page(report):
        path.write_text(render_html(report), encoding="utf-8")
        browser.open(path)
        return browser

    yield open_page
    browser.run("0")
    assert browser.seen("Runtime.exceptionThrown") == browser.seen("Log.entryAdded") == []
    assert [sent["request"]["url"] for sent in browser.seen("Network.requestWillBeSent")] == [path.as_uri()]


def chosen(page):
    (title,) = page.texts("#detail h3")
    return title.split()[0]


def test_it_opens_on_the_verdict_and_the_culprit(show):
    page = show(drawn.failing())
    assert page.texts("h1") == ["fail net.onnx in float16"]
    assert "y is 40x over tolerance" in page.texts("#headline")[0]
    assert page.texts(".row[aria-current]") == ["square Pow ◀ culpritinfinf"]
    facts = dict(zip(page.texts("#detail dt"), page.texts("#detail dd"), strict=True))
    assert facts["cause"] == "overflow: 300^2 = 90,000 is beyond 65,504."
    assert facts["worst"] == "inf for 90,000 at [1, 3]"
    assert facts["range"] == "0 to 90,000 in float64: beyond float16's largest, 65,504"
    assert page.texts(".bin")[:3] == ["6%0", "63%≤0.5", "19%≤1"]


def test_only_crossings_rise_above_the_tolerance_line(show):
    page = show(drawn.failing())
    above = page.run("""[...document.querySelectorAll("svg g rect:not(.target)")].map(
        bar => bar.y.baseVal.value < document.querySelector(".tolerance").y1.baseVal.value)""")
    assert above == [False, False, True, True, False, True, True, True, True]


def test_the_tree_folds_and_everything_leads_to_a_node(show):
    page = show(drawn.failing())
    page.click("#tree .row", "norm")
    assert not any("square" in row for row in page.texts("#tree .row"))
    assert "3 nodes, 3 outside the tolerance" in page.texts("#detail dd")
    steps = [
        ("#tree .row", "embed", "embed"),
        ("#tree .row", "scale", "scale"),
        ("#detail button", "scores", "scores"),
        ("#next", "", "square"),
        ("#previous", "", "mask"),
        ("svg g", "unit:", "unit"),
        ("#probes button", "softmax", "softmax"),
    ]
    for selector, text, name in steps:
        page.click(selector, text)
        assert chosen(page) == name
        assert page.texts(".row[aria-current]")[0].startswith(name)
    page.click("#search")
    page.type("MUL")
    assert page.texts(".rows .name") == ["scale Mul", "project MatMul"]
    page.click("#matches .row", "project")
    assert page.texts("#tree [aria-current] .name") == ["project MatMul"]


@pytest.mark.parametrize("name", drawn.ODD_NAMES)
def test_names_stay_text(show, name):
    page, shown = show(drawn.all_called(name)), drawn.ODD_NAMES[name]
    for part in "#headline", "#findings", "#plot", "[aria-current]", "#detail h3", "#detail dl", "#probes", "footer":
        assert shown in page.texts(part)[0], part
    assert page.run("[document.scripts.length, document.images.length]") == [2, 0]
    assert page.run("document.title").endswith("fail in float16")


def test_the_policy_forbids_any_fetch(show):
    page = show(drawn.failing())
    assert page.run("fetch('data:,x').then(() => 'fetched', () => 'refused')") == "refused"
    assert "Content Security Policy" in page.seen("Log.entryAdded")[0]["entry"]["text"]
    page.events[:] = [event for event in page.events if event.get("method") != "Log.entryAdded"]


def test_reports_with_little_to_show(show):
    assert show(Report(verdict="pass")).texts("#verdict") == ["pass"]
    page = show(drawn.without_intermediates())
    assert "shows no intermediates" in page.texts("#plot")[0]
    assert chosen(page) == "square"


def test_a_large_model_builds_only_the_rows_in_sight(show):
    report = drawn.failing()
    many = (replace(report.nodes[0], name=f"n{i}", module=("rest", str(i // 50))) for i in range(4000))
    page = show(replace(report, nodes=(*report.nodes, *many)))
    assert page.run("document.querySelectorAll('#tree .row').length") == 11
    assert page.run("document.querySelectorAll('*').length") < 3000


def test_the_command_line_writes_the_same_page_from_a_run_and_from_its_report(cli, tmp_path):
    fresh, later, saved = tmp_path / "fresh.html", tmp_path / "later.html", tmp_path / "report.json"
    model, data = drawn.rms_norm_files(tmp_path)
    assert cli(model, data, "--precision", "float16", "--json", saved, "--html", fresh).code == 1
    assert cli("view", saved, "--html", later).code == 0
    assert fresh.read_bytes() == later.read_bytes()
    assert b"square (Pow)" in fresh.read_bytes()
    for taken in saved, model:
        assert "would overwrite an input" in cli("view", saved, "--html", taken).err
