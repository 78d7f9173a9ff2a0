"""A table gives the result of the same values as arrays, or a message that names the cause."""

import csv
import gzip
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from bisect_prec import InputError, analyze
from bisect_prec.data import table_feeds
from bisect_prec.data.dataset import Dataset
from bisect_prec.data.tables import read_columns
from bisect_prec.graph.load import load_model
from bisect_prec.repair.saving.arrays import save_npz
from bisect_prec.settings import Settings
from tests.faults import HALF
from tests.models import normal, parse, rms_norm, save

BY_NAME = parse(
    """g (float[N, 1] net_income, int64[N] age, string[N, 1] city) => (float[N, 1] y, int64[N] a, string[N, 1] c) {
        y = Mul(net_income, net_income) a = Identity(age) c = Identity(city)
    }"""
)
MATRIX = parse("g (float[N, 3] X) => (float[N, 3] y) { y = Mul(X, X) }")
CLEAN = "net_income,age,city\n1.5,30,Zürich\n300,41,NA\n,52,007\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
VALUES = {"net_income": [[1.5], [300], [np.nan]], "age": [30, 41, 52], "city": [["Zürich"], ["NA"], ["007"]]}
FRAME = pd.DataFrame({"City": ["Zürich", "NA", "007"], "age": [30, 41, 52], "net income": [1.5, 300, None]})


@pytest.fixture
def file(tmp_path):
    def write(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def read(data, model=BY_NAME):
    dataset = Dataset(data, load_model(model), Settings())
    (sample,) = dataset.samples()
    return {name: x.tolist() for name, x in sample.feeds.items()}, " ".join(dataset.notes)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", ",,\n") + ",,,,\n\n   \n",
        CLEAN.replace("net_income,age,city", " Net Income ,AGE,City"),
        CLEAN.replace("1.5,30", ' 1.5E+00 ,"30.0"').replace("\n,", "\n#N/A,"),
        ',city,note,age,net_income\n0,Zürich,"a,\nb",30,1.5\n1,NA,,41,300\n2,007,3,52,nan',
        EUROPEAN.encode("cp1252"),
        EUROPEAN.replace(";", "\t").encode("utf-16"),
        CLEAN.replace(",", ";"),
        CLEAN.replace("1.5", '"1,5"'),
        "\ufeffsep=;\r\n" + EUROPEAN,
        "Sales, 2024\n\n" + EUROPEAN,
        '"Sales\nby city",,\n,,\n' + CLEAN,
    ],
    ids=range(13),
)
def test_a_csv_as_people_save_it(content, file):
    np.testing.assert_equal(read(file(content))[0], VALUES)


def test_every_container(file, tmp_path):
    FRAME.astype({"City": "category", "age": "Int32"}).to_parquet(tmp_path / "data.parquet")
    files = file(CLEAN.replace(",", "\t"), "DATA.TSV"), file(gzip.compress(CLEAN.encode()), "data.csv.gz")
    for data in (*files, tmp_path / "data.parquet", FRAME, FRAME.set_index("age"), pa.table(FRAME)):
        np.testing.assert_equal(read(data)[0], VALUES)


def test_missing_text_is_empty_and_large_integers_are_exact(file):
    values = {"net_income": [[1]], "age": [2**62 + 1], "city": [[""]]}
    assert read(file(f"net_income,age,city\nTRUE,{2**62 + 1},\n"))[0] == values
    assert read(pd.DataFrame({"net_income": [True], "age": [2**62 + 1], "city": [None]}))[0] == values


def test_one_matrix_takes_the_columns_in_order(file):
    rows = [[1, 2, 3], [4, 5, 6.5]]
    for data in (
        file("z,x,y\n1,2,3\n4,5,6.5\n"),
        file(pd.DataFrame(rows).to_csv(), "indexed.csv"),
        file("X[2],label,X[0],X[1]\n3,0,1,2\n6.5,1,4,5\n", "numbered.csv"),
        pd.DataFrame(rows, index=[7, 3], columns=list("abc")).assign(name=["Ann", "Bo"]),
        pd.DataFrame({"label": [0, 1], "X": rows}),
    ):
        assert read(data, MATRIX)[0] == {"X": rows}


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (CLEAN + ",,\n", "1 empty row"),
        ("Report\n\n" + CLEAN, "2 lines above the header"),
        (CLEAN.encode("cp1252"), "was read as Windows-1252"),
        (CLEAN.replace(",NA", ", NA"), "column city has spaces"),
        (CLEAN + "301.5,123,Total\n", "looks like a total"),
    ],
)
def test_what_may_not_be_meant_is_noted(content, note, file):
    assert note in read(file(content))[1] and not read(file(CLEAN))[1]


@pytest.mark.parametrize(
    ("content", "model", "message"),
    [
        (CLEAN.replace(",", "|"), BY_NAME, "It has net_income.age.city.*commas"),
        (EUROPEAN.replace("300", "1.300"), BY_NAME, "net_income has '1.300' in data row 1.*as in -1234,5"),
        (CLEAN.replace(",", ";").replace("1.5", "1.500"), BY_NAME, "net_income has '1.500' in data row 0"),
        (EUROPEAN + "1;2\n", BY_NAME, "Row #5.*semicolons"),
        (CLEAN.replace("300", '"1,300"'), BY_NAME, "net_income has '1,300' in data row 1"),
        (CLEAN.replace("41", ""), BY_NAME, "age has no value in data row 1.*whole number"),
        (CLEAN.replace("41", "41.5"), BY_NAME, "age has '41.5'"),
        (CLEAN.encode("utf-16-le"), BY_NAME, "save it as CSV UTF-8"),
        ("1,5;2;3\n4;5;6\n", MATRIX, "has no header"),
        ("net_income,Age,AGE,city\n1,2,3,x\n", BY_NAME, "2 columns that could be age: Age, AGE"),
        ("net_income,years,city\n1,2,x\n", BY_NAME, "no column for the input age"),
        ("net_income,age,city\n", BY_NAME, "has no rows"),
        ("", BY_NAME, "Empty"),
        ("1.5,2,3\n4,5,6\n", MATRIX, "has no header"),
        ("a,b,c,label\n1,2,3,0\n", MATRIX, r"takes 3 columns, and .* has 4 \(a, b, c, label\)"),
    ],
    ids=range(15),
)
def test_an_ambiguous_file_is_refused(content, model, message, file):
    with pytest.raises(InputError, match=message):
        read(file(content), model)


def test_other_tables_that_cannot_be_used(file):
    for data, message in (
        (FRAME.assign(age=pd.Timestamp("2024-01-02")), "age holds timestamp.*as it was converted for training"),
        (FRAME.assign(age=[1, "two", 3.0]), "column age.*one type"),
        (file(CLEAN, "data.parquet"), "Save it again"),
        (file(b"PK\3\4", "data.xlsx"), "Save its sheet as CSV"),
    ):
        with pytest.raises(InputError, match=message):
            read(data)


@pytest.mark.parametrize("batch", ["N", 4])
def test_a_large_table_is_streamed_in_whole_batches(batch, file, monkeypatch):
    monkeypatch.setattr(table_feeds, "_PIECE_CELLS", 30)
    model = parse(f"g (float[{batch}, 3] X) => (float[{batch}, 3] y) {{ y = Mul(X, X) }}")
    x = normal(50, 3)
    x[[3, 47], 1] = 300
    data = file(pd.DataFrame(x).to_csv())
    lengths = [len(sample.feeds["X"]) for sample in Dataset(data, load_model(model), Settings()).samples()]
    assert lengths == ([10] * 5 if batch == "N" else [12, 12, 12, 12, 2])
    report = analyze(model, data, **HALF)
    assert (report.rows, report.failing_rows) == (50, (3, 47))


@pytest.mark.parametrize("name", ["s.csv", "s.tsv", "s.parquet"])
def test_symptoms_as_a_table_fail_again(name, cli, tmp_path):
    model, feeds = rms_norm()
    files = save(tmp_path, model, feeds)
    assert cli(*files, "--precision", "float16", "--save-symptoms", tmp_path / name).code == 1
    assert read(tmp_path / name, model)[0] == {"x": feeds["x"][1:2].tolist()}
    assert cli(files[0], tmp_path / name, "--precision", "float16").code == 1


def test_text_stays_text_in_a_spreadsheet_and_comes_back(tmp_path):
    texts = ["=1+1", "+1", "-x", "@A1", "\t=1", "'=1", "'tis", 'a,"b"\nc', "Zürich"]
    save_npz(tmp_path / "s.csv", {"=t": np.array(texts, object), "x": np.full((9, 2), -1.5)}.items(), {"x": "ab"})
    with open(tmp_path / "s.csv", encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.reader(stream))
    assert rows[:2] == [["'=t", "a", "b"], ["'=1+1", "-1.5", "-1.5"]]
    assert not any(row[0][0] in "=+-@\t" for row in rows)
    assert read_columns(tmp_path / "s.csv")["=t"].tolist() == texts


def test_what_fits_no_table_leaves_no_file(tmp_path):
    with pytest.raises(InputError, match=r"Save an \.npz"):
        save_npz(tmp_path / "s.csv", [("image", normal(2, 3, 4))])
    assert not list(tmp_path.iterdir())


def test_a_table_as_named_columns(file):
    for source in file(",label,p,name\n0,1,0.25,a\n1,0,,b\n"), pd.read_csv(file(",label,p,name\n0,1,0.25,a\n1,0,,b\n")):
        columns = read_columns(source)
        np.testing.assert_equal(columns, {"label": [1, 0], "p": [0.25, np.nan], "name": ["a", "b"]})
        assert [x.dtype.kind for x in columns.values()] == ["i", "f", "O"]


def test_pyarrow_is_imported_only_for_a_table(tmp_path):
    script = "import sys, bisect_prec; bisect_prec.analyze(*sys.argv[1:]); sys.exit('pyarrow' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, *save(tmp_path, *rms_norm())], check=True)


def test_symptoms_keep_the_table_s_own_names_and_text(cli, file, tmp_path):
    model = save(tmp_path, BY_NAME, {})[0]
    data = file(CLEAN.replace("net_income", "Net income").replace(",NA", ",=1+1"))
    assert cli(model, data, "--precision", "float16", "--save-symptoms", tmp_path / "s.csv").code == 1
    assert (tmp_path / "s.csv").read_text("utf-8-sig") == '"Net income","age","city"\n300,41,"\'=1+1"\n'


@pytest.mark.parametrize("zeros", [0, 1])
def test_an_unknown_category_is_named_with_its_row_and_column(zeros, file, monkeypatch):
    monkeypatch.setattr(table_feeds, "_PIECE_CELLS", 4)
    model = parse(
        f"""g (string[N, 2] X) => (float[N, 1, 2] y) <int64[1] second = {{1}}> {{
            city = Gather<axis = 1>(X, second)
            y = ai.onnx.ml.OneHotEncoder<cats_strings = ["Bern", "Chur"], zeros = {zeros}>(city)
        }}"""
    )
    data = file("born,lives\nGenf,Bern\nSion,Chur\nSion,Chur\nGenf,Genf\nBern,Zug\n")
    named = "the column lives has 'Genf' in data row 3 .from 0., and the model knows only 'Bern', 'Chur'"
    if zeros:
        assert re.search(f"{named}.* in 2 rows", " ".join(analyze(model, data).notes))
    else:
        with pytest.raises(InputError, match=named):
            analyze(model, data)


def test_a_dataframe_in_the_api():
    assert analyze(BY_NAME, FRAME, **HALF).failing_rows == (1,)
    assert analyze(BY_NAME, [FRAME, FRAME], **HALF).failing_rows == (1, 4)


def test_a_streamed_zipmap_is_judged_as_a_lone_batch_is():
    model = parse(
        """g (float[N, 3] X) => (seq(map(string, float)) y) {
            square = Mul(X, X)
            p = Softmax(square)
            y = ai.onnx.ml.ZipMap<classlabels_strings = ["c", "a", "b"]>(p)
        }"""
    )
    x = normal(9000, 3)
    x[[5, 8999]] = 60, 60.01, 0
    streamed, whole = (analyze(model, x, batch_size=size, **HALF) for size in (None, len(x)))
    assert "batches was judged" in streamed.notes[0] and not any("batches" in note for note in whole.notes)
    assert streamed.failing_rows == whole.failing_rows == (5, 8999)
    assert streamed.outputs[0].worst == whole.outputs[0].worst
    assert streamed.outputs[0].ratio == pytest.approx(whole.outputs[0].ratio)
