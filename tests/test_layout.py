"""The layers of docs/architecture.md, and the commands in the docs."""

import ast
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = [
    "__init__ __main__ cli testing quantizing",
    "views",
    "api",
    "extras",
    "repair",
    "analysis",
    "judge programs backends",
    "reference",
    "data graph folders",
    "report",
    "base errors settings __version__",
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts.split()}


def test_each_layer_imports_only_from_itself_and_below():
    upward = []
    for path in (ROOT / "bisect_prec").rglob("*.py"):
        package = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                base = package[: -node.level] if node.level else ()
                target = [*base, *filter(None, (node.module or "").split(".")), node.names[0].name]
                if target[0] == "bisect_prec" and DEPTH[target[1]] < DEPTH[package[1]]:
                    upward.append(f"{'.'.join(package)} imports {target[1]}")
    assert not upward


# What fixtures/make.py planted: a square that overflows in float16 and ruins a grid, and a variance that is up to
# 20% off in float32. All else passes, and so does whatever `fix` writes.
FAILING = re.compile(
    r"bisect-prec fixtures/(rms_norm\.onnx \S+\.np[yz] .*--precision (float16|int8)|variance\.onnx(?!.*deviation:0\.2))"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{name}.md" for name in "cli data deployed fixing method rewrites tolerances".split())],
)
def test_the_commands_on_the_fixtures_give_their_verdicts(page, cli, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "fixtures", tmp_path / "fixtures")
    monkeypatch.chdir(tmp_path)
    pattern = r"^(?:\$ )?((?:bisect-prec .*fixtures/|python repro/).*)$(?:\n(PASS|FAIL))?"
    commands = [
        found for found in re.findall(pattern, (ROOT / page).read_text("utf-8"), re.M) if "--tui" not in found[0]
    ]
    assert commands
    for line, shown in commands:
        program, *arguments = shlex.split(line, comments=True)
        if program == "python":
            assert subprocess.run([sys.executable, *arguments]).returncode == 1
            continue
        done = cli(*arguments)
        code, word = (1, "FAIL") if FAILING.match(line) else (0, "Cut" if arguments[0] == "cut" else "PASS")
        assert (done.code, done.out.split()[:1], shown or word) == (code, [word], word), line


def test_every_page_is_listed_in_the_readme_and_every_link_leads_somewhere():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    links = {page: re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")) for page in pages}
    assert [link for page in pages for link in links[page] if not (page.parent / link).exists()] == []
    for page in pages:
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)", page.read_text("utf-8")):
            titles = re.findall(r"^#+ (.*)", (page.parent / link if link else page).read_text("utf-8"), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}, page
    assert {page.relative_to(ROOT).as_posix() for page in pages[1:]} <= set(links[pages[0]])


def test_no_threshold_is_defined_twice():
    names = re.findall(r"^(\w+) = ", (ROOT / "bisect_prec/base/thresholds.py").read_text("utf-8"), re.M)
    assert names and [name for name in names if names.count(name) > 1] == []


def test_no_test_file_is_imported_by_another():
    """What tests share lives in helper modules."""
    imports = re.compile(r"^\s*(?:from|import) [\w.]*\btest_\w+", re.M)
    assert [path.name for path in (ROOT / "tests").rglob("*.py") if imports.search(path.read_text("utf-8"))] == []
