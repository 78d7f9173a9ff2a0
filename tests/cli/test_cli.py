"""The first screen, the report's file, and the API."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from rich.cells import cell_len

import bisect_prec
from bisect_prec import InputError, Report, analyze
from bisect_prec import report as report_module
from bisect_prec.cli import console
from bisect_prec.cli.options import ALL
from bisect_prec.repair.widen import what_if
from bisect_prec.report import fix as fix_module
from bisect_prec.settings import Options, Settings, flags_of
from bisect_prec.testing import assert_precise
from bisect_prec.views.reopen import reopen
from tests.faults import FAULTS, HALF
from tests.models import late_overflow, normal, parse, rms_norm, save

DOCS = Path(__file__).parents[2] / "docs"

ROOT = Path(__file__).parents[2]


def long_model(name_of):
    """300 nodes, of which the 212th overflows."""
    body = " ".join(f"t{i + 1} = {'Exp' if i == 212 else 'Abs'}(t{i})" for i in range(300))
    model = parse(f"g (float[2] t0) => (float[2] t300) {{ {body} }}")
    for position, node in enumerate(model.graph.node):
        node.name = name_of(position)
    return model, {"t0": np.float32([1, 20])}


@pytest.mark.parametrize(
    "name_of",
    [
        lambda i: "",
        lambda i: f"/encoder/layer.{i // 30}/attention/part{i // 5 % 6}/op{i}",
        lambda i: "/".join(f"層{i >> shift}" for shift in range(30, -1, -1)),
        lambda i: f"only_{'long_' * 30}module{i}/op",
    ],
    ids=["unnamed", "modules", "deep", "wide"],
)
def test_the_first_screen_fits_and_opens_on_the_culprit(name_of, cli, tmp_path):
    files = save(tmp_path, *long_model(name_of))
    lines = cli(*files, "--precision", "float16").out.splitlines()
    assert lines[0].startswith("FAIL") and len(lines) <= 45
    assert all(cell_len(line) <= 80 for line in lines if "bisect-prec fix" not in line)
    assert sum("◀ culprit" in line for line in lines) == 1
    assert len(cli(*files, "--all").out.splitlines()) > 300


def test_torch_s_metadata_gives_the_module_and_the_source_line():
    model, feeds = rms_norm()
    stack = 'File "/home/a/net.py", line 62, in forward\n    x.pow(2)\n  File "/v/torch/nn/x.py", line 9, in f\n    g()'
    scopes = "['', 'blocks.1', 'blocks.1.norm', 'pow_1']"
    for key, value in ("name_scopes", scopes), ("stack_trace", stack):
        model.graph.node[0].metadata_props.add(key=f"pkg.torch.onnx.{key}", value=value)
    square, mean, *_ = analyze(model, feeds).nodes
    assert (square.module, square.source, square.code) == (("blocks.1", "norm"), "net.py:62", "x.pow(2)")
    assert mean.module == square.module


def test_the_tree_nests_a_loop_s_body(cli, tmp_path):
    out = cli(*save(tmp_path, late_overflow(), {"x": np.ones(4)}), "--precision", "float16").out
    assert "├─ loop (Loop)" in out and "│  ├─ square Mul ◀ culprit" in out and "iteration 2" in out


def test_names_stay_text_in_the_terminal(cli, tmp_path):
    model, feeds = rms_norm()
    model.graph.node[0].name = "[red]x[/]\x1b[2J\n\u202e"
    out = cli(*save(tmp_path, model, feeds), "--precision", "float16", "--rank").out
    assert r"[red]x[/]\x1b[2J\n\u202e" in out and "\x1b" not in out and "\u202e" not in out


def test_colour_only_on_a_terminal_that_wants_it(cli, tmp_path, monkeypatch):
    files = save(tmp_path, *rms_norm())
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b" not in cli(*files).out
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "32m" in cli(*files).out
    monkeypatch.setenv("NO_COLOR", "1")
    assert "32m" not in cli(*files).out


def test_the_suggested_command_works(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = save(Path(), *rms_norm(), name="my model")
    out = cli(*files, "--precision", "float16", "--rtol", "y:0.01", "--metric", "elementwise").out
    (line,) = (line for line in out.splitlines() if line.startswith("Try"))
    assert cli(*shlex.split(line)[2:]).code == 0 and (tmp_path / "my model.float16.onnx").exists()


@pytest.mark.parametrize("name", ["mask_constant", "index_out_of_range", "shared_scale", "shape_changes"])
def test_a_report_is_strict_json_and_loads_whole(name, tmp_path):
    fault = FAULTS[name]
    report = analyze(fault.model, fault.feeds, rank=True, **fault.options)
    report.save(tmp_path / "r.json")
    content = json.loads((tmp_path / "r.json").read_text(), parse_constant=pytest.fail)
    assert content["format"] == 1 and content["culprit"]["node"] == fault.culprit
    assert content.keys() >= {"verdict", "first_crossing", "probes", "nodes", "failing_rows", "ranking"}
    assert repr(Report.load(tmp_path / "r.json")) == repr(report)


def test_a_report_of_format_1_still_opens_whole():
    path = ROOT / "fixtures/report_format_1.json"

    def contains(new, old):
        if isinstance(old, dict):
            return all(contains(new[key], value) for key, value in old.items())
        return len(new) == len(old) and all(map(contains, new, old)) if isinstance(old, list) else new == old

    assert contains(json.loads(Report.load(path).to_json()), json.loads(path.read_text()))


@pytest.mark.parametrize("text", ["", "[]", '{"format": 1}', '{"format": 1, "verdict": "fail", "nodes": [3]}'])
def test_a_file_that_is_no_report_is_refused(text, tmp_path):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(InputError, match="not a bisect-prec report"):
        Report.load(tmp_path / "r.json")


def test_a_saved_report_finds_its_unchanged_model_and_runs_no_code(cli, tmp_path, monkeypatch):
    (tmp_path / "a").mkdir()
    monkeypatch.chdir(tmp_path / "a")
    cli(*save(Path(), *rms_norm()), "--precision", "float16", "--json", "r.json")
    monkeypatch.chdir(tmp_path)
    shutil.move("a", "b")
    report = Report.load("b/r.json")
    session = reopen(report, Path("b/r.json"))
    assert what_if(session.case, ["square"]).ratio > 1 > what_if(session.case, ["square", "mean"]).ratio
    with pytest.raises(InputError, match="--plugin"):
        reopen(replace(report, setup=replace(report.setup, options={"plugins": ["x.py"]})), Path("b/r.json"))
    np.savez("b/model.npz", x=normal(4, 16))
    with pytest.raises(InputError, match=r"model\.npz has changed"):
        reopen(report, Path("b/r.json"))


def test_the_api_gives_the_command_s_report_from_paths_and_from_memory(cli, tmp_path):
    files = save(tmp_path, *rms_norm())
    cli(*files, "--precision", "float16", "--rtol", "0.01", "--atol", "0.01", "--json", tmp_path / "r.json")
    saved = Report.load(tmp_path / "r.json")
    assert analyze(*files, **HALF) == saved == replace(analyze(*rms_norm(), **HALF), setup=saved.setup)


def test_flags_options_and_settings_are_the_same_set():
    assert set(ALL) == set(Options.__annotations__) == {field.name for field in fields(Settings)}
    assert all(getattr(bisect_prec, name) for name in bisect_prec.__all__)


def test_assert_precise_fails_with_the_short_report():
    assert assert_precise(*rms_norm()).verdict == "pass"
    with pytest.raises(AssertionError, match=r"(?s)^FAIL.*Fault 1 +square.*overflow"):
        assert_precise(*rms_norm(), precision="float16")


@pytest.mark.parametrize("arguments", ["--help", "--version", "fix --help", "hunt --help", "gradcheck --help"])
@pytest.mark.slow
def test_help_and_version_load_no_numerical_library(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "bisect_prec", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "bisect-prec" in done.stdout and "numpy" not in done.stderr and "onnx" not in done.stderr


def test_the_help_describes_the_arguments_and_shows_no_markup(cli):
    done = cli("--help")
    assert "MODEL An ONNX" in done.words and "[DATA]" in done.out and "\\[" not in done.out


@pytest.mark.slow
def test_a_pass_loads_nothing_that_diagnoses_or_repairs():
    files = ROOT / "fixtures/rms_norm.onnx", ROOT / "fixtures/rms_norm.npy"
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bisect_prec", *files], capture_output=True, text=True
    )
    needless = "diagnose.causes", "reference.derivatives", "repair.repro", "repair.rewrite", "scipy", "textual"
    assert done.returncode == 0 and [name for name in needless if name in done.stderr] == []


def test_telemetry_is_off_before_onnxruntime_loads():
    script = "import bisect_prec, os, sys; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment).split() == [b"1", b"False"]


def test_the_fixtures_are_what_their_script_writes(tmp_path):
    runpy.run_path(ROOT / "fixtures/make.py")["write"](tmp_path)
    for name in "rms_norm", "variance":
        made, kept = (
            analyze(folder / f"{name}.onnx", folder / f"{name}.npy") for folder in (tmp_path, ROOT / "fixtures")
        )
        assert made.nodes == kept.nodes


@pytest.mark.parametrize("command", ["", "fix", "cut", "view", "hunt", "gradcheck", "measure"])
def test_every_flag_is_in_the_docs(command, cli):
    flags = set(re.findall(r"^  (?:-\w, )?(--[\w-]+)", cli(*command.split(), "--help").out, re.M))
    assert len(flags) > 3 and flags <= set(re.findall(r"--[\w-]+", (DOCS / "cli.md").read_text("utf-8")))


def test_help_groups_the_flags(cli):
    sections = dict(part.split(":\n", 1) for part in cli("--help").out.split("\n\n") if ":\n" in part)
    assert re.findall(r"--\w+", sections["Options"]) == ["--version", "--help"] and "--truth" in sections["What passes"]


def test_every_key_of_a_report_is_in_the_docs():
    kinds = [kind for module in (report_module, fix_module) for kind in vars(module).values() if is_dataclass(kind)]
    documented = set(re.findall(r"`(\w+)`", (DOCS / "report.md").read_text("utf-8")))
    assert {field.name for kind in kinds for field in fields(kind)} <= documented


def test_a_long_run_tells_its_first_fault_before_the_report(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(console, "_LOG_SECONDS", 0)
    done = cli(*save(tmp_path, *rms_norm()), "--precision", "float16")
    assert "Found overflow at square." in done.err.splitlines() and "Found" not in done.out


@pytest.mark.parametrize("name", sorted(FAULTS.keys() - {"chaotic_map"}))
def test_the_screen_is_the_same_without_the_details_of_a_saved_report(cli, tmp_path, name):
    fault = FAULTS[name]
    command = *save(tmp_path, fault.model, fault.feeds), *flags_of(fault.options)
    assert cli(*command) == cli(*command, "--json", tmp_path / "report.json")


def test_a_table_keeps_the_start_of_its_title_beside_wide_figures(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    model = parse("g (float[4, 64] x) => (float[4, 64] y) { y = Neg(x) }")
    done = cli(*save(tmp_path, model, {"x": normal(4, 64, scale=1e-3)}), "--precision", "int8", "--all")
    (title,) = (line for line in done.out.splitlines() if "codes cover" in line)
    assert title.startswith("Worst quantised") and len(title) <= 80
