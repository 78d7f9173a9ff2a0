"""Folders that hold a piece of a model with its inputs and its float64 outputs: repros and cuts."""

import platform
import re
import subprocess
import sys
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import metadata, resources
from pathlib import Path
from string import Template

import numpy as np
import onnx
import onnxruntime as ort

from ... import __version__
from ...analysis.case import IN_FLOAT64, Case
from ...backends.emulated.spelled import spelled_out
from ...backends.provider.deployment import Deployment
from ...base.files import check_new_folder, new_folder, size_of
from ...base.numerics.formats import widen
from ...base.phrases import counted, listed, printable
from ...base.search.budget import Budget
from ...data.arrays import member_name
from ...errors import InputError
from ...graph.build import UniqueNames
from ...graph.convert import convert, rounding_opset
from ...graph.cut import at_opset, with_interface
from ...graph.export import export
from ...graph.model import Graph, Model
from ...graph.runtime.sessions import OPTIMIZATION_LEVELS
from ...graph.types import FLOAT_TYPES
from ...judge.judge import Judge
from ...reference.formulas import OPSET
from ...report import Culprit, Report
from ..saving.arrays import write_npz
from .piece import Piece, case_of, record
from .rules import as_script, rules_of
from .shrink import shrink

# How repro.py begins its line when the session raises.
_RAISES = "FAIL onnxruntime raises"


@dataclass(frozen=True)
class Saved:
    """A repro or a cut, as it was written."""

    folder: Path
    nodes: tuple[str, ...]
    """The model's own nodes in it."""
    bytes: int
    fails: bool
    """Whether repro.py showed a fault when it was run on the written files."""
    is_minimal: bool = False

    def __str__(self) -> str:
        minimal = "" if self.is_minimal else " It is not shrunk."
        result = f"repro.py shows the fault.{minimal}"
        if not self.fails:
            result = "repro.py runs them in onnxruntime, which passes on these inputs."
        return (
            f"Wrote {self.folder}: {counted(len(self.nodes), 'node')} ({listed(self.nodes)}), {self.bytes:,} "
            f"bytes. {result}"
        )


def save_shrunk(case: Case, report: Report, folder: Path, seconds: float) -> Saved:
    if report.culprit is None:
        raise InputError("There is no culprit, so there is nothing to reproduce.")
    check_new_folder(folder)
    shrunk = shrink(case, report, Budget("Shrinking", seconds, case.progress))
    try:
        saved = _write(shrunk.piece, case, shrunk.judge, folder, report.culprit)
    except InputError:
        saved = _write(shrunk.unsliced, case, shrunk.judge, folder, report.culprit)
    return replace(saved, is_minimal=shrunk.is_minimal)


def save_cut(case: Case, graph: Graph, folder: Path) -> Saved:
    """These nodes as they are, on the reference's values."""
    check_new_folder(folder)
    values = record(case.by_nodes, graph.inputs, IN_FLOAT64)
    piece = Piece(graph, {name: value for name, value in values.items() if name in (*graph.inputs, *graph.captures)})
    return _write(piece, case, case.study.judge, folder)


def _write(piece: Piece, case: Case, judge: Judge, folder: Path, culprit: Culprit | None = None) -> Saved:
    """With a culprit, the files must show a fault."""
    case.progress("Writing", 0, None)
    model, alone, deployment = _standalone(piece, case), case_of(piece, case, judge), case.backend.deployment
    exported = export(model)
    top = culprit and case.model.by_name[culprit.node].top
    blamed = inside.by_name if top and (inside := case.oracle.inside(top)) else [top and top.name]
    for node in exported.proto.graph.node:
        if culprit and node.name in blamed:
            node.doc_string = f"bisect-prec: {culprit.node}, {culprit.cause}. {culprit.evidence} {culprit.remedy}"
    names = tuple(inner.name for node in piece.graph.nodes for inner in node.walk())
    plain = _plain_names(model)
    _rename(exported.proto.graph, plain)
    with new_folder(folder) as scratch:
        exported.save(scratch / "model.onnx")
        write_npz(scratch / "inputs.npz", ((plain.get(name, name), x) for name, x in piece.feeds.items()))
        write_npz(scratch / "expected.npz", ((plain.get(name, name), widen(x)) for name, x in alone.expected.items()))
        checks, rules, limits = as_script(
            {plain.get(name, name): rules_of(alone.judge, alone.target, name) for name in piece.graph.outputs}
        )
        if limits:
            write_npz(scratch / "limits.npz", limits.items())
        (scratch / "repro.py").write_text(_script(model, plain, checks, rules, deployment), encoding="ascii")
        fails, output = _run_script(scratch, may_crash=bool(alone.whole().raised))
        if _RAISES in output and not alone.whole().raised:
            raise InputError(
                f"onnxruntime cannot run these nodes alone, so nothing was written: {output[:400].strip()}"
            )
        if culprit and not fails:
            raise InputError(
                "The shrunk subgraph fails in the analysis and not on plain onnxruntime, so nothing was written. "
                "`bisect-prec cut` saves the nodes as they are."
            )
        readme = _readme(model, plain, names, case, culprit, output)
        (scratch / "README.md").write_text(readme, encoding="utf-8")
        size = size_of(scratch.iterdir())
    return Saved(folder, names, size, fails)


def _standalone(piece: Piece, case: Case) -> Model:
    """The piece with typed inputs and outputs, and with the backend's roundings as nodes."""
    if sequences := [name for name, value in piece.feeds.items() if not isinstance(value, np.ndarray)]:
        raise InputError(f"{sequences[0]} is a sequence or a map, which inputs.npz cannot hold. Cut at other nodes.")
    outputs = case_of(piece, case, case.study.judge).expected
    model = with_interface(piece.model(case.model), piece.feeds | outputs)
    if case.by_nodes is not case:  # a session computes in the types themselves
        return case.backend.conversion.of(model)
    model = case.oracle.as_stored(model)
    precision = case.emulation.precision
    if kernels := case.emulation.kernels:
        model = at_opset(model, OPSET) if model.opsets.get("", 13) < OPSET else model
        model = spelled_out(model, piece.feeds, case.reference, kernels)
    floats = [
        (node, slot)
        for node in model.nodes
        for slot, name in enumerate(node.inputs)
        if name and model.types[name] in FLOAT_TYPES
    ]
    rounders = [case.format, *(precision.reads(node, slot) for node, slot in floats)]
    opset = max(map(rounding_opset, rounders))
    return convert(
        at_opset(model, opset) if model.opsets.get("", 13) < opset else model, precision, for_deployment=False
    )


def _plain_names(model: Model) -> dict[str, str]:
    """For the inputs and outputs that an .npz cannot name, so that its keys are still the saved model's names."""
    names, ends = UniqueNames(model.types), dict.fromkeys((*model.graph.inputs, *model.graph.outputs))
    unsafe = [name for name in ends if member_name(name) != name and name not in model.weights]
    return {name: names.claim(re.sub(r"%[0-7][0-9A-F]", "_", member_name(name))) for name in unsafe}


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for value in (*graph.input, *graph.output):
        value.name = names.get(value.name, value.name)
    for node in graph.node:
        for tensors in node.input, node.output:
            tensors[:] = [names.get(name, name) for name in tensors]
        for attribute in node.attribute:
            _rename(attribute.g, names)


def _script(model: Model, plain: Mapping[str, str], checks: str, rules: str, deployment: Deployment) -> str:
    """Every value goes in as an ASCII literal, so no name from the model can become code."""
    values = {
        "provider": deployment.provider,
        "plugin": deployment.plugin,
        "provider_options": dict(deployment.options),
        "input_types": {
            plain.get(name, name): onnx.helper.tensor_dtype_to_np_dtype(model.types[name]).name
            for name in model.graph.inputs
        },
        "libraries": [str(path.absolute()) for path in deployment.libraries],
    }
    template = Template(resources.files(__package__).joinpath("script.txt").read_text())
    literals = {name: ascii(value) for name, value in values.items()}
    return template.substitute(literals, checks=checks, rules=rules, level=OPTIMIZATION_LEVELS[deployment.level].name)


def _run_script(folder: Path, may_crash: bool) -> tuple[bool, str]:
    done = subprocess.run([sys.executable, folder / "repro.py"], capture_output=True, text=True, errors="replace")
    if may_crash and done.returncode not in (0, 1):
        return True, f"The process crashes (exit status {done.returncode})."
    if done.returncode not in (0, 1) or "Traceback" in done.stderr:
        reason = done.stderr.strip().splitlines()[-1:] or [f"exit code {done.returncode}"]
        raise InputError(f"onnxruntime cannot run these nodes on their own, so nothing was written: {reason[0][:300]}")
    return done.returncode == 1, done.stdout


def _readme(
    model: Model, plain: Mapping[str, str], names: Sequence[str], case: Case, culprit: Culprit | None, output: str
) -> str:
    """Text from the model appears only in indented code blocks, where Markdown reads nothing."""

    def block(*lines: str) -> str:
        return "\n".join("    " + line for text in lines for line in textwrap.wrap(printable(text), 96))

    def signature(tensor: str) -> str:
        return (
            f"{tensor}: {onnx.helper.printable_type(model.declared[tensor])}"
            if model.declared[tensor].HasField("tensor_type")
            else tensor
        )

    nodes = [case.model.by_name[name] for name in names[:40]]
    parts = [f"# {'Wrong result: ' + culprit.cause if culprit else 'A part of a model'} in {case.backend.facts.name}"]
    if culprit:
        parts.append(block(f"In the full model, at {culprit.node}: {culprit.evidence}", f"Remedy: {culprit.remedy}"))
    parts += [
        "## To reproduce\n\nWith numpy and onnxruntime installed, `python repro.py` exits with 1 while "
        "there is a fault:",
        block(*output.splitlines()),
        "## The graph",
        block(
            *(f"input  {signature(name)}" for name in model.graph.inputs[:20]),
            *(f"{', '.join(n.outputs)} = {n.op}({', '.join(n.inputs)})  # {n.name}" for n in nodes),
            *([f"and {len(names) - len(nodes):,} more nodes"] if len(names) > len(nodes) else []),
            *(f"output {signature(name)}" for name in model.graph.outputs[:20]),
        ),
        "`inputs.npz` holds values recorded in the full model, and `expected.npz` its result in float64.",
    ]
    if plain:
        parts.append("These tensors are renamed in the files, since their names would be paths inside an archive:")
        parts.append(block(*(f"{old} is {new}" for old, new in list(plain.items())[:20])))
    if case.reference is not case.emulation.reference:
        parts.append("That result is the original model's, from before the conversion.")
    if case.by_nodes is not case:
        parts.append(_on_the_session(case.backend.deployment))
    elif len(model.nodes) > len(names):
        parts.append(
            "The other nodes in `model.onnx` only round, since onnxruntime's CPU provider would compute in float32."
        )
    parts.append(
        f"## Versions\n\nonnxruntime {ort.__version__}, onnx {onnx.__version__}, numpy {np.__version__}, "
        f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, bisect-prec {__version__}"
    )
    return "\n\n".join(parts) + "\n"


def _on_the_session(deployment: Deployment) -> str:
    text = f"It runs on {deployment.provider}, with the optimisation level {deployment.level}."
    if not deployment.plugin:
        return text
    package = metadata.packages_distributions()[deployment.plugin][0]
    return f"{text} That provider is from `pip install {package}=={metadata.version(package)}`."
