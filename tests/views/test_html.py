import itertools
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

from bisect_prec import analyze
from bisect_prec.report import Report
from bisect_prec.views.html import render_html
from tests.folders import exports

from . import drawn
from .browser import Browser

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not installed")
    started = Browser(program, tmp_path_factory.mktemp("profile"))
    yield started
    started.close()


@pytest.fixture(params=[1280, 390])
def show(browser, tmp_path, request):
    """Opens a report. Whatever the test then does, the page must raise nothing and ask for nothing."""
    path = tmp_path / "report.html"

    def open_page(report, fragment=""):
        path.write_text(render_html(report), encoding="utf-8")
        browser.open(path, request.param, fragment)
        return browser

    yield open_page
    assert browser.run("document.documentElement.scrollWidth") <= request.param
    assert browser.seen("Runtime.exceptionThrown") == browser.seen("Log.entryAdded") == []
    assert [sent["request"]["url"] for sent in browser.seen("Network.requestWillBeSent")] == [path.as_uri()]


def chosen(page):
    (title,) = page.texts("#detail h3")
    return title.split()[0]


def is_in_view(page, element="document.activeElement"):
    """Neither off the screen nor under the chart."""
    return page.run(f"""{{
        const found = {element}, box = found.getBoundingClientRect();
        [box.top + 3, box.bottom - 3].every(y => found.contains(document.elementFromPoint(box.left + 20, y))) }}""")


def facts(page):
    return dict(zip(page.texts("#detail dt"), page.texts("#detail dd"), strict=True))


def settled(page, expression):
    return page.run(f"new Promise(done => setTimeout(() => done({expression}), 400))")


def test_a_report_of_the_first_release_opens_on_its_culprit(show):
    page = show(drawn.failing())
    assert page.texts("h1") == ["fail net.onnx in float16"]
    assert "y fails in float16: 25% of its elements are outside" in page.texts("#headline")[0]
    assert page.texts(".row[aria-current]") == ["square Pow◀ culpritinfinf"]
    assert facts(page)["cause"] == "overflow: 300^2 = 90,000 is beyond 65,504."
    assert facts(page)["worst"] == "At [1, 3] it gives inf where 90,000 is right"
    assert page.texts(".bin")[:3] == ["06%", "≤0.563%", "≤119%"]
    page.click("#previous", "crossing")
    assert chosen(page) == "mask"
    page.click("#tabs button", "Shares")
    assert "has no shares" in page.texts("#shares")[0]


def test_every_fault_is_reached(show):
    page = show(drawn.faulty())
    assert page.texts("#findings li") == []
    assert page.texts(".hides") == ["◁ 1 fault"] * 2
    page.click("summary", "All 2")
    page.click("#findings li button", "again")
    assert (chosen(page), facts(page)["fault 1"]) == ("again", "2 of 2 nodes of one kind")
    page.click("#next", "fault")
    assert facts(page)["cause"].startswith("cancellation")
    page.click("#tree .row", "block")
    assert page.texts(".hides") == ["◁ culprit"]
    page.click("#culprit")
    assert page.texts("#tree [aria-current] .name") == ["square Pow◀ culprit"]


def test_the_shares_sort_and_the_unknown_comes_last(show):
    page = show(drawn.faulty())
    assert "attention (2)35%0.09%" in page.texts("#tree .row")
    page.click("#tabs button", "Shares")
    assert page.texts("#shares .rows .share")[:6] == ["fault"] * 3 + ["40%", "20%", "15%"]
    assert page.texts("#shares .rows .name")[0].startswith("square")
    assert page.texts("#shares .rows .from")[3:5] == ["a run", "an estimate"]
    page.click("#shares .rows .row", "project")
    assert (facts(page)["weights"], facts(page)["share"]) == ("head.weight", "40% of the noise, with the faults cured")
    page.press("ArrowDown")
    assert chosen(page) == "softmax"
    page.click("#shares .heads button", "share")
    assert page.texts("#shares .rows .share")[-2:] == ["fault", "?"]
    page.click("#shares .heads button", "effect")
    assert page.texts("#shares .rows .effect")[:4] == ["50%", "50%", "0.13%", "0.09%"]
    page.click(".choice", "modules")
    page.click("#shares .rows .row")
    assert chosen(page) == "head"


def test_the_worst_grids_and_the_probes_lead_to_their_nodes(show):
    page = show(drawn.quantised())
    page.click("#tabs button", "Quantised tensors")
    assert page.texts("#grids .rows .error") == ["25%", "3.2%"]
    page.click("#grids .rows .row")
    assert "7% clipped" in facts(page)["quantised"]
    page.click("#tabs button", "Probes")
    page.click("#probes .row", "softmax")
    page.click("#detail button", "scores")
    assert "such as a mask" in facts(page)["error"]


def test_the_chart(show):
    page = show(drawn.faulty())
    (limit,), (cursor,), bars = page.boxes(".limit"), page.boxes("#cursor"), page.boxes("svg .level")
    assert [bar["top"] < limit["top"] for bar in bars] == [False] * 4 + [True] * 2
    assert [mark["bottom"] < page.boxes(".rule")[-1]["top"] for mark in page.boxes("svg .infinite")] == [True] * 3
    assert cursor["top"] >= bars[0]["bottom"]
    assert page.texts(".tick")[0] == "0"
    assert "infinite or NaN" in page.texts("#legend")[0]
    labels = page.boxes("svg text.dim")
    assert min(label["height"] for label in labels) >= 11
    for a, b in itertools.combinations(labels, 2):
        assert (
            min(min(a[end], b[end]) - max(a[start], b[start]) for start, end in (("left", "right"), ("top", "bottom")))
            <= 2
        )
    page.run("document.getElementById('chart').scrollIntoView({block: 'nearest'})")
    before, bar = page.boxes("#chart"), page.boxes("svg .level")[-1]
    page.click_at(bar["x"] + 3, bar["y"] + 3)
    assert (chosen(page), page.boxes("#chart")) == ("project", before)
    page.click("#detail button", "unit")
    assert page.boxes("#chart")[0]["top"] >= 0


def test_search(show):
    page = show(drawn.with_names("node_Transpose_390", "node_Transpose_39", "node_transpose_39"))
    page.click("#search")
    for query, name in [
        ("node_transpose_39", "node_transpose_39"),
        ("node_Transpose_39", "node_Transpose_39"),
        ("norm.py:12", "square"),
        ("logits", "project"),
        ("X.POW(2)", "square"),
    ]:
        page.run("document.getElementById('search').select()")
        page.type(query)
        page.press("Enter")
        assert chosen(page) == name
    page.click("#matches .row", "again")
    assert (chosen(page), page.run("document.getElementById('search').value")) == ("again", "X.POW(2)")
    assert len(page.texts("#matches .rows .row")) == 2


def test_keys_in_the_tree(show):
    page = show(drawn.faulty())
    page.click("#tree .row", "square")
    visited = []
    for key in "ArrowDown ArrowLeft ArrowLeft ArrowUp ArrowRight ArrowRight End Home c".split():
        page.press(key)
        visited.append(chosen(page))
    assert visited == "root block/norm block/norm block/attention block/attention scores head net square".split()


def test_the_page_follows_the_selection_and_the_focus_stays(show):
    page = show(drawn.with_names(*(f"n{count}" for count in range(130))))
    for key in "c", "End", "ArrowRight", "ArrowRight", "End", "Home", "c":
        page.press(key)
        assert is_in_view(page) and page.run("document.activeElement.ariaCurrent"), key
        page.run("scrollTo(0, 1e5)")
    page.click("#next")
    assert page.run("document.activeElement.id") == "next" and is_in_view(page)
    page.click("#search")
    page.type("deep")
    page.press(*["Enter"] * 20)
    assert chosen(page) == "n19" and is_in_view(page, "document.querySelector('#matches [aria-current]')")
    page.click("#tabs button", "Shares")
    assert len(page.texts("#shares .rows .row[tabindex='0']")) == 1
    page.click("#shares .more")
    assert page.run("[...document.querySelectorAll('#shares .rows .row')].indexOf(document.activeElement)") == 100
    assert is_in_view(page)


def test_opening_a_node_shows_its_detail(show):
    page = show(drawn.faulty())
    page.click("#tree .row", "root")
    assert is_in_view(page) and is_in_view(page, "document.querySelector('#detail dd')")


def test_a_weight_that_only_a_cause_names_is_found(show):
    report = drawn.faulty()
    fault = replace(report.faults[-1], evidence="The channels of embed.table share one scale.")
    page = show(replace(report, faults=(*report.faults[:-1], fault)))
    page.click("#search")
    page.type("embed.table")
    page.press("Enter")
    assert chosen(page) == "scale"


def test_tokens_of_several_prompts_keep_their_numbers_whole(show):
    report = drawn.generating()
    tie = replace(report.steps[1], step=0, sample=1, change="near tie", kl=0.059, subject_text=" a_long_token" * 3)
    page = show(replace(report, verdict="inconclusive", steps=(*report.steps, tie), prompts=("The sky", "The sea")))
    page.click("summary", "Every token")
    assert page.texts("#steps tr:last-child td")[::2] == ["1", "0.059", '" blue"', "near tie"]
    assert len({round(box["height"]) for box in page.boxes("#steps td")}) == 1
    assert page.boxes("#steps td")[0]["height"] < 30
    assert page.texts("#steps .key b") == ["KL", "margin"] and page.texts("#verdict") == ["inconclusive"]


def test_a_folder_opens_on_the_fault_in_its_encoder(show, tmp_path):
    (folder := tmp_path / "models").mkdir()
    exports.export(folder, exports.weights(loud_source=exports.SOURCE[3]), "split")
    page = show(analyze(folder, {"input_ids": np.array([exports.SOURCE])}, decode=3, precision="float16"))
    page.press("c")
    assert chosen(page) == "encoder:square" and is_in_view(page)
    assert facts(page)["worst in"] == "step 0"


def test_every_colour_reads_on_the_selected_row(show):
    def luminance(name):
        digits = page.run(f"getComputedStyle(document.body).getPropertyValue('--{name}')")
        parts = (int(pair, 16) / 255 for pair in re.findall(r"\w\w", digits))
        linear = (x / 12.92 if x <= 0.04045 else ((x + 0.055) / 1.055) ** 2.4 for x in parts)
        return sum(weight * x for weight, x in zip((0.2126, 0.7152, 0.0722), linear, strict=True))

    page = show(drawn.faulty())
    for scheme in "dark", "light":
        page.use_scheme(scheme)
        for colour in "text", "dim", "red", "yellow", "green":
            low, high = sorted(map(luminance, (colour, "chosen")))
            # WCAG 2's least contrast for text.
            assert (high + 0.05) / (low + 0.05) >= 4.5, (scheme, colour)


def test_a_node_has_an_address(show):
    page = show(drawn.with_names("a/b #1%"), "#node=a/b%20%231%25")
    assert page.texts("#selection") == ["▲ a/b #1%"]
    page.click("#culprit")
    assert page.run("location.hash") == "#node=square"
    page.press("ArrowLeft")
    assert settled(page, "location.hash") == "#module=block/norm"
    page.run("history.back()")
    assert settled(page, "document.getElementById('selection').textContent") == "▲ a/b #1%"
    page = show(drawn.faulty(), "#node=%zz")
    assert (chosen(page), page.texts("#notice")) == ("square", ["This report has no node %zz."])


def test_nothing_is_cut_or_overprinted_and_terms_are_explained(show):
    page = show(drawn.with_names(*(f"{'a_long_name_' * 6}{count}" for count in (1, 2))))
    assert {"share", "ULPs", "culprit", "local"} <= set(page.texts("#terms dt"))
    page.click("#tree .row", "deep")
    cut = "[...document.querySelectorAll('.name, .figure, .bin > *')].filter(e => e.scrollWidth > e.clientWidth + 1)"
    assert page.run(f"{cut}.map(e => e.textContent)") == []


@pytest.mark.parametrize("name", drawn.ODD_NAMES)
def test_names_stay_text(show, name):
    page, shown = show(drawn.all_called(name)), drawn.ODD_NAMES[name]
    for part in "#headline", "#findings", "#plot", "[aria-current]", "#detail h3", "#detail dl", "footer":
        assert shown in page.texts(part)[0], part
    for tab in "Shares", "Probes":
        page.click("#tabs button", tab)
        assert shown in page.texts(f"#{tab.lower()}")[0]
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
    assert "shows no inner tensors" in page.texts("#plot")[0]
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
