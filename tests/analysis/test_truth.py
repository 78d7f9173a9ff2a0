"""--truth: the verdict is against the library, and the blame goes to the export, a column or the arithmetic."""

import json
import shlex
from dataclasses import replace

import numpy as np
import onnx
import pandas as pd
import pytest

from bisect_prec import InputError, Report, analyze, fix
from bisect_prec.views.next_command import next_command
from bisect_prec.views.reopen import reopen
from bisect_prec.views.terminal import short_report
from tests.faults import HALF
from tests.models import normal, parse, rms_norm, save

EPOCH, CLOSE = 1_700_000_000, {"rtol": 0, "atol": 1e-3}
# float32 stores the first as it is, and moves the second down by 40.
EXACT, MOVED = EPOCH + 128 * 8, EPOCH + 128 * 8 + 40


def classifier(threshold=EXACT, rows="N"):
    """Late customers get a probability of 0.9. Its classes are not in sorted order."""
    return parse(
        f"""g (float[{rows}, 3] X) => (int64[N] label, seq(map(string, float)) scores) {{
            when = Gather<axis = 1>(X, second)
            late = Greater(when, threshold)
            both = Where(late, high, low)
            label = ArgMax<axis = 1, keepdims = 0>(both)
            scores = ai.onnx.ml.ZipMap<classlabels_strings = ["yes", "no"]>(both)
        }}""",
        second=np.array([1]),
        threshold=threshold,
        high=[0.125, 0.875],
        low=[0.75, 0.25],
    )


def customers(offset=0):
    when = EPOCH + 7.0 * np.arange(300) - offset
    return pd.DataFrame({"age": np.arange(300) % 60 + 0.1, "joined": when, "spend": normal(300).astype(float)})


def library(threshold=EXACT):
    return lambda data: np.where(np.asarray(data)[:, 1:2] > threshold, [0.125, 0.875], [0.75, 0.25])


def really_wrong(threshold):
    when = customers().joined.to_numpy()
    return tuple(np.flatnonzero((when > threshold) != (when.astype("f4") > np.float32(threshold))).tolist())


def words(report):
    return " ".join(short_report(report).split())


@pytest.mark.parametrize(("rows", "batch_size"), [("N", None), ("N", 32), (7, None)])
def test_the_rows_and_the_column_whose_rounding_breaks_them(rows, batch_size):
    report = analyze(classifier(rows=rows), customers(), truth=library(), batch_size=batch_size)
    wrong, (column,) = really_wrong(EXACT), report.truth.columns
    assert (report.verdict, report.rows, report.failing_rows) == ("fail", 300, wrong) and len(wrong) == 9
    assert (report.truth.export.rows, report.truth.run.rows, report.truth.by_inputs) == (0, 9, 9)
    assert (column.name, column.index, column.step, column.rounded) == ("joined", 1, 128, 9)
    assert report.culprit is None and "Subtract 1,700,000,000 from joined" in words(report)


def test_a_threshold_that_the_export_moved_is_traced_to_its_column():
    data = customers().astype("f4").astype(float)
    report = analyze(classifier(EXACT - 40), data, truth=library(EXACT - 40))
    (column,) = report.truth.columns
    assert report.truth.run.rows == 0 and report.truth.by_export == len(report.failing_rows) > 0
    assert (column.name, column.rounded, column.within_steps) == ("joined", 0, report.truth.by_export)
    assert "goes either way" in words(report) and "`fix`" not in words(report)


def test_both_remedies_cure_it():
    offset = analyze(classifier(MOVED), customers(), truth=library(MOVED)).truth.columns[0].offset
    assert analyze(classifier(MOVED - offset), customers(offset), truth=library(MOVED - offset)).verdict == "pass"
    double = parse("g (double[N, 3] X) => (double[N, 3] y) { y = Sub(X, start) }", start=np.array(float(EPOCH)))
    report = analyze(double, customers(), truth=(customers() - EPOCH).to_numpy(), **CLOSE)
    assert (report.verdict, report.setup.subject) == ("pass", "float64 as stored")


def test_no_offset_is_offered_where_it_cannot_help():
    data = customers()
    data.loc[0, "joined"] = 0
    report = analyze(classifier(), data, truth=library())
    assert report.truth.columns[0].offset is None and "Run `fix` with the same --truth" in words(report)


def test_a_library_that_rounds_alike_is_right():
    rounding = library()
    report = analyze(classifier(), customers(), truth=lambda data: rounding(data.astype("f4")))
    assert (report.verdict, report.failing_rows, report.culprit) == ("pass", (), None)
    assert report.truth.export.rows == report.truth.run.rows == 9 and "the two cancel" in words(report)


def test_another_formula_blames_no_column_and_no_node():
    report = analyze(classifier(), customers(), truth=library(EXACT + 700))
    assert report.truth.unexplained > 60 and report.culprit is None and "computes something else" in words(report)
    assert not analyze(classifier(), customers(), truth=library()(customers())[:, ::-1]).truth.columns


def test_arithmetic_is_bisected_and_the_offered_fix_works(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = save(tmp_path, *rms_norm())
    cli(*files, "--save-reference", "truth.npz")
    cli(*files, "--truth", "truth.npz", "--precision", "float16", "--json", "r.json")
    report = Report.load("r.json")
    assert (report.failing_rows, report.culprit.node, report.truth.by_arithmetic) == ((1,), "square", 1)
    assert cli(*shlex.split(next_command(report))[1:]).code == 0
    assert cli("model.float16.onnx", files[1], "--truth", "truth.npz").code == 0
    files = save(tmp_path, classifier(), {"X": customers().to_numpy()})
    np.save("truth.npy", library()(customers()))
    done = cli(*files, "--truth", "truth.npy")
    assert done.code == 1 and "X[:, 1] reaches" in done.words and "bisect-prec fix" in done.words
    assert "feed X as float64" in cli("fix", *files, "--truth", "truth.npy", "-o", "double.onnx").words


def test_a_row_that_the_library_rounds_alike_is_not_bisected():
    model = parse(
        """g (float[N, 2] x) => (float[N, 2] y) {
            a, b = Split<axis = 1>(x)
            first = Mul(a, a) root = Sqrt(first) second = Mul(b, b) other = Sqrt(second)
            y = Concat<axis = 1>(root, other)
        }"""
    )
    x = np.ones((6, 2), "f4")
    x[[0, 1], 0], x[4, 1] = 300, 300
    report = analyze(model, x, truth=np.where([True, False] & (x > 1), np.inf, x), **HALF)
    assert report.failing_rows == (4,) and [fault.node for fault in report.faults] == ["second"]


def test_a_model_that_mixes_its_rows():
    model = parse(
        "g (float[N, 3] X) => (float[3] y) { m = ReduceMax<axes = [0], keepdims = 0>(X) y = Sub(m, s) }",
        s=EPOCH * np.eye(3, dtype="f4")[1],
    )
    parts = [customers()[:100].to_numpy(), customers()[100:].to_numpy()]
    report = analyze(model, parts, truth=lambda x: x.max(0) - [0, EPOCH, 0], **CLOSE)
    assert (report.verdict, report.failing_rows) == ("fail", None)
    assert [column.name for column in report.truth.columns] == ["X[:, 1]"]


def test_every_form_of_truth(tmp_path):
    scores = library()(customers())
    label, classes = scores.argmax(1), pd.DataFrame({"no": scores[:, 1], "yes": scores[:, 0]})
    np.save(tmp_path / "t.npy", scores)
    np.savez(tmp_path / "named.npz", label=label, scores=scores, spare=np.zeros(2))
    np.savez(tmp_path / "bare.npz", scores.astype("f4"))
    classes.to_csv(tmp_path / "classes.csv")
    pd.DataFrame({"Label": label, "scores[1]": scores[:, 1], "scores[0]": scores[:, 0]}).to_parquet(
        tmp_path / "t.parquet"
    )
    maps = [{"yes": yes, "no": no} for yes, no in scores]
    forms = [*tmp_path.iterdir(), scores, (label, scores), {"scores": scores}, classes, pd.DataFrame(scores), maps]
    forms += [label, label.astype(float), pd.Series(label), label.tolist(), scores[:, 1], scores[:, None]]
    for truth in forms:
        assert analyze(classifier(), customers(), truth=truth).failing_rows == really_wrong(EXACT)


def test_a_function_gets_the_data_as_it_was_given(tmp_path):
    seen, data = [], customers()
    data.to_csv(tmp_path / "data.csv")
    for given in data, [data[:100], data[100:]], tmp_path / "data.csv":
        report = analyze(classifier(), given, truth=lambda x: seen.append(x) or library()(x))
        assert report.failing_rows == really_wrong(EXACT) and report.setup.data is None
    assert seen[0] is data and len(seen) == 4 and seen[3].tolist() == data.to_numpy().tolist()
    json.loads(report.to_json())


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        (np.full((299, 2), 0.5), "has 299 rows for scores, and the data gives at least 300"),
        (np.full((301, 2), 0.5), "has 301 rows for scores, and the data gives 300"),
        (np.full((300, 3), 0.5), r"shape \[300, 3\], and the model has label \[rows\], scores \[rows, 2\]"),
        ({"scores": np.ones((2, 300))}, r"shape \[2, 300\] for scores, and the model gives \[rows, 2\]"),
        ({"a": [1], "b": [2]}, "has a, b, and the model has label.*Name the arrays"),
        (customers(), "has the columns age, joined, spend.*Name each column"),
        ({"label": ["yes"] * 300}, "has text for label, such as 'yes'"),
        ({"label": np.full(300, 0.5)}, "has 0.5 for label, which is int64"),
        ((1, 2, 3), "is 3 arrays"),
        (object(), "holds object"),
        (lambda data: data.missing, "raised AttributeError.*one DataFrame"),
        (lambda data: None, "holds NoneType"),
        ("absent.npz", "no file absent.npz for --truth"),
    ],
    ids=range(13),
)
def test_a_truth_that_cannot_be_used(truth, message):
    with pytest.raises(InputError, match=message):
        analyze(classifier(), customers(), truth=truth)


def test_what_does_not_go_with_truth(tmp_path):
    with pytest.raises(InputError, match="does not work with --strict"):
        analyze(classifier(), customers(), truth=library(), strict=True)
    with pytest.raises(InputError, match="--truth does not work with `fix` for integers"):
        fix(classifier(), customers(), tmp_path / "m.onnx", truth=library(), precision="int8")


def test_a_truth_with_few_digits_or_gaps_is_noted():
    model, x = parse("g (float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }"), normal(40, 2).astype(float)
    assert "seems rounded to 0.01" in words(analyze(model, x, truth=(-x).round(2), **CLOSE))
    assert "1.2% of y is missing" in words(analyze(model, x, truth=np.where(x == x[3, 1], np.nan, -x)))
    assert "seems rounded" not in words(analyze(classifier(), customers(), truth=library()))


@pytest.fixture
def files(tmp_path):
    onnx.save(classifier(), tmp_path / "m.onnx")
    customers().to_csv(tmp_path / "data.csv", index=False)
    np.save(tmp_path / "truth.npy", library()(customers()))
    return tmp_path / "m.onnx", tmp_path / "data.csv", "--truth", tmp_path / "truth.npy"


def test_a_saved_report_reopens_and_the_truth_is_never_replaced(files, cli, tmp_path):
    done = cli(*files, "--json", tmp_path / "r.json", "--html", tmp_path / "r.html")
    assert cli("view", tmp_path / "r.json", "--text").out == done.out
    assert "joined reaches" in (tmp_path / "r.html").read_text("utf-8")
    report = Report.load(tmp_path / "r.json")
    reopened = reopen(report)
    assert reopened.changed(replace(reopened.settings, rtol=0, atol=1e-3)).report.failing_rows == report.failing_rows
    assert cli(*files, "--save-reference", files[-1]).code == 2
    np.save(files[-1], np.zeros(3))
    with pytest.raises(InputError, match=r"truth\.npy has changed"):
        reopen(report)


@pytest.mark.parametrize("name", ["s.csv", "s.npz"])
def test_symptoms_carry_their_truth(name, files, cli, tmp_path):
    cli(*files, "--save-symptoms", tmp_path / name, "--batch-size", 150)
    done = cli(files[0], tmp_path / name, "--truth", tmp_path / name)
    assert done.code == 1 and "All 9 fail" in done.words and "9 are broken by rounding the inputs" in done.words
    assert name == "s.npz" or list(pd.read_csv(tmp_path / name)) == ["age", "joined", "spend", "scores[0]", "scores[1]"]


def test_columns_that_there_was_no_time_for():
    report = analyze(classifier(), customers(), truth=library(), budget=0)
    assert report.failing_rows == really_wrong(EXACT) and not report.truth.columns and "Time ran out" in words(report)


def test_a_missing_value_that_the_library_treats_otherwise():
    data = customers().assign(joined=lambda frame: frame.joined.where(frame.index % 50 > 0) // 128 * 128)
    report = analyze(classifier(), data, truth=library()(data.fillna(np.inf)))
    assert report.failing_rows == tuple(range(0, 300, 50)) and report.truth.missing == ("joined",)
    assert "lack a value for joined" in words(report)


def test_a_subject_that_stops_on_one_batch():
    model = parse("g (float[N, 1] x) => (float[N, 1] y) { i = Cast<to = 7>(x) y = Gather(w, i) }", w=list(range(9)))
    x = np.array([[1], [8.4], [8.99999999]])
    report = analyze(model, x, truth=np.floor(x), batch_size=1)
    assert report.raised and report.failing_rows == (2,) and report.truth.columns[0].name == "x"
    assert "Run in float32, it stops" in words(report)
