"""Every command that a report suggests runs, and none leads back to one before it."""

import re
import shlex

import numpy as np
import pytest

from bisect_prec.settings import flags_of
from tests.faults import FAULTS, unary
from tests.models import normal, save

_ADD = re.compile(r"\b(?:[Aa]dd|[Uu]se|[Tt]ry|pass with) (--[a-z-]+(?: [a-z\d][\w:=.-]*\w| \d)?)(?=[.,]| --|$)")
_WITHOUT = re.compile(r"Run (?:bisect-prec|it) without (--[a-z-]+)")


def without(words, flag):
    if flag not in words:
        return words
    at = words.index(flag)
    has_value = at + 1 < len(words) and not words[at + 1].startswith("-")
    return words[:at] + words[at + 2 if has_value else at + 1 :]


def suggested(words, done):
    """The line to copy, and what the sentences say to add or to leave out."""
    for line in done.out.splitlines():
        if line.startswith("Try "):
            yield shlex.split(line)[2:]
    for flags in _ADD.findall(done.words):
        yield without(words, flags.split()[0]) + flags.split()
    for flag in _WITHOUT.findall(done.words):
        yield without(without(words[1:] if words[0] == "fix" else words, "-o"), flag)


def follow(cli, words, before=()):
    """Yields each run. A repro ends the path."""
    done = cli(*words)
    assert done.out.startswith(("PASS", "FAIL", "INCONCLUSIVE")), (words, done.err)
    yield words, done
    if "--repro" in words:
        assert "repro.py shows the fault" in done.words
        return
    for following in suggested(words, done):
        assert sorted(following) not in map(sorted, (*before, words)), (words, following)
        yield from follow(cli, following, (*before, words))


@pytest.fixture
def paths(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def from_here(fault, *flags, action=()):
        files = map(str, save(tmp_path, fault.model, fault.feeds))
        return list(follow(cli, [*action, *files, *flags]))

    return from_here


@pytest.mark.parametrize("name", ["square_overflows", "one_pass_variance", "rotary_positions", "index_out_of_range"])
def test_the_fix_that_a_failure_suggests_passes(name, paths):
    (_, found), (words, fixed) = paths(FAULTS[name], *flags_of(FAULTS[name].options))
    assert (found.code, words[0], fixed.code) == (1, "fix", 0)


@pytest.mark.parametrize("flags", [[], ["--precision", "float32"], ["--precision", "float16"]], ids=str)
def test_no_float_format_is_suggested_against_the_model_s_own_grid(flags, paths):
    fault = FAULTS["shared_scale"]
    assert [words[-2] for words, _ in paths(fault, *flags, *flags_of(fault.options))[1:]] == ["--repro"]


def test_a_fix_that_cannot_help_names_the_node_and_sends_nobody_back(paths):
    fault = FAULTS["shared_scale"]
    flags = *flags_of(fault.options), "--precision", "float32", "-o", "out.onnx"
    ((_, done),) = paths(fault, *flags, action=["fix"])
    assert done.code == 1 and "It begins at q (QuantizeLinear). No wider format" in done.words


def test_a_fault_that_float32_has_too_leads_on_to_float64(paths):
    runs = paths(FAULTS["one_pass_variance"], "--precision", "float16")
    assert [done.code for _, done in runs] == [1, 1, 0] and "It begins at square (Mul)" in runs[1][1].words


@pytest.mark.parametrize(
    ("body", "x", "flags"),
    [
        ("p = Sigmoid(x) y = Sub(one, p)", np.linspace(9.2, 10, 20, dtype="f4"), ["--precision", "float16"]),
        ("y = Mul(x, x)", normal(8, 8), ["--precision", "float16", "--metric", "l2:1e-5"]),
        ("half = Cast<to = 10>(x) wide = Cast<to = 1>(half) y = Sub(wide, one)", [1.001, 1.002], []),
        ("y = Mul(x, x)", [1, 2], ["--precision", "float16", "--deployed"]),
        ("y = Mul(x, x)", [1, 2], []),
        ("u = Erf(x) y = Sub(one, u)", [4, 4.5], []),
    ],
)
def test_every_path_of_advice_ends(body, x, flags, paths):
    assert len(paths(unary(body, x, {}, None, "", one=1), *flags)) > 1
