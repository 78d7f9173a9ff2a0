"""Nothing of the user's is lost, however the program is called or stopped."""

import json
import os
import signal
import stat
import subprocess
import zipfile

import numpy as np
import onnx
import pytest

from bisect_prec import InputError, analyze
from bisect_prec.base.files import new_folder
from tests.commands import command, refused
from tests.models import normal, parse, rms_norm, save

pytestmark = pytest.mark.slow


@pytest.fixture
def files(tmp_path):
    return save(tmp_path, *rms_norm())


def in_shell(arguments, redirection, folder):
    line = ["sh", "-c", f'"$@" {redirection}', "sh", *command(*arguments)]
    return subprocess.run(line, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(("path", "redirection"), [("/dev/stdout", ">> log"), ("/dev/fd/3", "3>> log")])
def test_a_log_is_appended_to(path, redirection, files, tmp_path):
    (tmp_path / "log").write_text("earlier\n")
    assert in_shell([*files, "--json", path], redirection, tmp_path).returncode == 0
    first, rest = (tmp_path / "log").read_text().split("\n", 1)
    assert (first, json.loads(rest)["verdict"]) == ("earlier", "pass")


def test_json_in_a_pipe_is_alone_there(files, tmp_path):
    done = in_shell([*files, "--json", "/dev/stdout"], "", tmp_path)
    assert json.loads(done.stdout)["verdict"] == "pass" and done.stderr.startswith("PASS")


@pytest.mark.parametrize("redirection", ["2>&-", ">&- 2>&-", "2< /dev/null"])
def test_an_unusable_stderr_changes_no_exit_code(redirection, files, tmp_path):
    assert in_shell(files, redirection, tmp_path).returncode == 0
    done = in_shell([files[0], "nothing.npy"], redirection, tmp_path)
    assert (done.returncode, done.stdout) == (2, "")


@pytest.mark.parametrize("columns", ["1", "25"])
def test_a_narrow_terminal(columns, cli, files, monkeypatch):
    monkeypatch.setenv("COLUMNS", columns)
    assert cli(*files, "--precision", "float16", "--all", "--rank").out.startswith("FAIL")


@pytest.mark.parametrize("exists", [False, True])
def test_of_two_runs_into_one_folder_one_is_refused(exists, tmp_path):
    folder = tmp_path / "repro"
    if exists:
        folder.mkdir()
    with pytest.raises(InputError, match="Choose another"), new_folder(folder) as slow:
        (slow / "model.onnx").write_text("slow")
        with new_folder(folder) as quick:
            (quick / "model.onnx").write_text("quick")
    assert [path.read_text() for path in folder.iterdir()] == ["quick"] and os.listdir(tmp_path) == ["repro"]


def test_a_file_of_another_kind_is_not_replaced(cli, files, tmp_path):
    others = [*save(tmp_path, *rms_norm(), "other"), tmp_path / "notes.txt", tmp_path / "other.csv"]
    for path in others[2:]:
        path.write_text("a,b\n")
    for path in others:
        before = path.read_bytes()
        refused(cli(*files, "--json", path), "exists, and")
        assert path.read_bytes() == before


@pytest.mark.parametrize("flag", ["--json", "--html", "--save-reference"])
def test_an_earlier_output_is_replaced_and_keeps_its_mode(flag, cli, files, tmp_path):
    path = tmp_path / "result"
    assert cli(*files, flag, path).code == 0
    path.chmod(0o600)
    before = path.stat().st_ino
    assert cli(*files, flag, path).code == 0
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and path.stat().st_ino != before


def test_a_loop_of_links(cli, files, tmp_path):
    loop = tmp_path / "loop"
    loop.symlink_to("loop")
    for flags in ["--json", loop], ["--html", loop / "r.html"], ["--repro", loop]:
        refused(cli(*files, *flags), "loop")
    refused(cli(loop), "Cannot read")
    refused(cli(files[0], loop), "Cannot read")


def test_sigterm_leaves_no_scratch(files, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import glob, time, bisect_prec\n"
        "@bisect_prec.register_operator('Sqrt')\n"
        "def sqrt(x):\n"
        "    if glob.glob('.bisect-prec-*'):\n        print('writing', flush=True)\n        time.sleep(60)\n"
        "    return x ** 0.5\n"
    )
    arguments = command(*files, "--plugin", "slow.py", "--save-tensors", "t.npz")
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, cwd=tmp_path) as process:
        assert b"writing\n" in process.stdout
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert set(os.listdir(tmp_path)) - {"__pycache__"} == {"model.npz", "model.onnx", "slow.py"}


@pytest.mark.parametrize("name", ["../../up", "/etc/up", "..\\up", "%2E%2E/up"])
def test_a_tensor_s_name_is_no_path_in_an_archive(name, cli, tmp_path):
    model = parse("g (float[N, 2] x) => (float[N, 2] y) { y = Mul(x, x) }")
    model.graph.input[0].name, model.graph.output[0].name = name, f"{name}/y"
    model.graph.node[0].input[:], model.graph.node[0].output[:] = [name, name], [f"{name}/y"]
    onnx.save(model, tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", 300 + normal(2, 2))
    flags = [word for kind in ("symptoms", "tensors") for word in (f"--save-{kind}", tmp_path / f"{kind}.npz")]
    done = cli(tmp_path / "model.onnx", tmp_path / "x.npy", "--precision", "fp16", *flags, "--repro", tmp_path / "r")
    assert "repro.py shows the fault" in done.words
    for path in tmp_path.rglob("*.npz"):
        with zipfile.ZipFile(path) as archive:
            assert not any(m.startswith("/") or "\\" in m or ".." in m.split("/") for m in archive.namelist())
    report = analyze(model, tmp_path / "symptoms.npz", precision="float16")
    assert report.verdict == "fail" and not any("was taken as" in note for note in report.notes)
