"""A mixed-precision model that passes: search for the nodes to keep wide, write it, and verify the file."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import InputError
from ..experiment import IN_FLOAT64, Case
from ..files import new_file
from ..graph.convert import convert, handles_containers
from ..graph.cut import at_opset
from ..graph.evaluate import Run
from ..graph.export import export
from ..graph.load import load_model
from ..graph.model import Model, Node
from ..graph.roles import is_size_input
from ..graph.schemas import signature_of
from ..graph.types import FLOAT_TYPES, TYPE_OF_FORMAT
from ..jsonform import to_json
from ..judge.judgement import Outcome, pooled
from ..numerics.formats import BFLOAT16, FLOAT64, Format
from ..phrases import listed, number
from ..reference.engine import Reference
from ..repair.widen import as_declared, evidence, search_keep, with_wide_nodes
from ..report import FORMAT, Doubt, Report
from ..runtime.kernels import Kernels
from ..runtime.precision import AsStored, Mixed, Uniform
from ..runtime.sessions import runs_opset
from ..search.budget import Budget
from ..subjects.emulated import Emulated
from ..subjects.paired.match import SEGMENT
from ..subjects.subject import Facts


@dataclass(frozen=True, kw_only=True)
class Fix:
    format: int = FORMAT
    path: str | None = None
    """The model that was written, or None if nothing meets the tolerance."""
    precision: str
    wide: str
    keep: tuple[str, ...] = ()
    """Every node that stays wide, as `node_block_list` and `nodes_to_exclude` take them."""
    required: tuple[str, ...] = ()
    """Those among them that have no narrow form."""
    evaluations: int = 0
    finished: bool = True
    """False if the search was stopped, so that a smaller set may pass too."""
    ratio_before: float = 0.0
    ratio_after: float | None = None
    """The error over the tolerance: with no node kept, and of the written file."""
    bytes_before: int | None = None
    bytes_after: int | None = None
    notes: tuple[str, ...] = ()
    doubt: Doubt | None = None
    """Set if float64 is no truth to verify against."""

    def to_json(self) -> str:
        return json.dumps(to_json(self), allow_nan=False)


def raised_for(model: Model, facts: Facts) -> tuple[Model, list[str]]:
    """The model at an opset that has this precision, and what to tell the user about that."""
    precision = facts.precision
    if (precision or facts.format.name) not in ("float32", "float16", "bfloat16", "int8"):
        raise InputError(f"A model cannot be written in {facts.name}. Use float32, float16, bfloat16 or int8.")
    current = wanted = model.opsets.get("", 13)
    notes = []
    if precision == "int8":
        wanted = max(current, 13)
    elif precision == "bfloat16":
        notes.append("onnxruntime's CPU provider has few bfloat16 kernels, so this model needs another provider.")
        # The lowest opset at which as many of its operators as ever have the type.
        newer = [opset for opset in range(max(current, 13), 64) if runs_opset("", opset)]
        kinds = {node.op: node for node in model.nodes if not node.domain and _has_floats(node, model)}
        wanted = min(newer, key=lambda opset: sum(_lacks(node, model, BFLOAT16, opset) for node in kinds.values()))
    if wanted == current:
        return model, notes
    try:
        return at_opset(model, wanted), [f"The opset was raised from {current} to {wanted}, for {precision}.", *notes]
    except InputError:
        if current < 13:
            raise
        return model, [
            f"The opset could not be raised to {wanted}, so operators without {precision} stay wide.",
            *notes,
        ]


def _has_floats(node: Node, model: Model) -> bool:
    return any(model.types[name] in FLOAT_TYPES for name in (*node.inputs, *node.outputs) if name)


def _lacks(node: Node, model: Model, fmt: Format, opset: int | None = None) -> bool:
    """Whether the operator's schema has no such type for a float input, or for its first output."""
    signature = signature_of(node, opset)
    floats = [slot for slot, name in enumerate(node.inputs) if name and model.types[name] in FLOAT_TYPES]
    if node.bodies or signature is None:
        return not node.bodies and node.domain != SEGMENT
    slots = [signature.input(slot) for slot in floats if not is_size_input(node, slot)]
    slots += [signature.output(0)] if node.outputs[0] and model.types[node.outputs[0]] in FLOAT_TYPES else []
    return any(TYPE_OF_FORMAT[fmt] not in slot.types for slot in slots)


class Fixer:
    def __init__(self, case: Case, report: Report, cases: Callable[[], Iterable[Case]]) -> None:
        """`case` is the worst batch, and `cases` gives all of them."""
        self._case, self._report, self._cases = case, report, cases
        self._model, self._narrow = case.model, case.emulation
        self._wide, self._hardest = case.emulation.wide, case
        fmt = case.format
        floats = [node for node in self._model.nodes if not node.bodies and _has_floats(node, self._model)]
        floats = [node for node in floats if node.op not in ("Shape", "Size")]
        self._required = [
            node.name
            for node in floats
            if fmt.fraction_bits < 23 and (node.is_size or handles_containers(node) or _lacks(node, self._model, fmt))
        ]
        self._candidates = {node.name: None for node in floats if not node.is_size and node.name not in self._required}

    def fix(self, path: Path, seconds: float) -> Fix:
        budget = Budget("Trying sets of nodes", seconds, self._case.progress)
        unwidened = self._drop_nodes_without_a_wide_kernel()
        ordered, seeds = evidence(self._model, self._report, self._candidates, self._case.format)
        has_result = False

        def passes(nodes: list[str]) -> bool:
            nonlocal has_result
            # The budget only ends a search that has something to show.
            budget.spend(enforce=has_result)
            passed = not self._on_all_data(lambda case: with_wide_nodes(case, [*nodes, *self._required])).fails
            has_result |= passed
            return passed

        kept = search_keep(ordered, seeds, passes)
        if kept.nodes is None:
            return self._result(
                notes=(self._why_nothing_passes(self._hardest, unwidened),), evaluations=budget.evaluations
            )
        result = self._write(kept.nodes, path, only_if_it_passes=True)
        why = "The set that passes in emulation fails as a written file. Loosen the tolerance a little."
        return replace(
            result, evaluations=budget.evaluations, finished=kept.finished, notes=() if result.path else (why,)
        )

    def _on_all_data(self, run: Callable[[Case], Outcome], in_full: bool = False) -> Outcome:
        """Pooled, as the analysis judges. A row that fails settles it, so the hardest batch so far goes first."""
        first = run(self._hardest)
        if first.fails_in_any_company and not in_full:
            return first
        outcomes = []
        for case in self._cases():
            outcomes.append(replace(first if case is self._hardest else run(case), outputs=None))
            if outcomes[-1].fails_in_any_company and not in_full:
                self._hardest = case
                return outcomes[-1]
        return pooled(outcomes)

    def save(self, keep: Collection[str], path: Path) -> Fix:
        """Write the model with exactly these nodes wide, whether it passes or not."""
        self._drop_nodes_without_a_wide_kernel()
        return self._write([name for name in keep if name in self._candidates], path, only_if_it_passes=False)

    def _drop_nodes_without_a_wide_kernel(self) -> list[str]:
        if self._wide is not FLOAT64:
            return []
        wide = Emulated(self._narrow.reference, Uniform(FLOAT64))
        self._case.attempt(
            lambda: self._case.start().finish(lambda node: self._narrow if self._narrow.inside(node) else wide)
        )
        lacking = [
            name
            for name in self._candidates
            if name in wide.without_kernel or _lacks(self._model.by_name[name], self._model, FLOAT64)
        ]
        for name in lacking:
            del self._candidates[name]
        return lacking

    def _write(self, nodes: Collection[str], path: Path, only_if_it_passes: bool) -> Fix:
        self._case.progress("Writing and verifying", 0, None)
        keep = sorted({*nodes, *self._required}, key=lambda name: self._model.by_name[name].index)
        stored = self._narrow.as_stored(self._model, frozenset(keep))
        is_same = stored.types is self._model.types
        precision = Mixed(self._narrow.precision if is_same else AsStored(stored), Uniform(self._wide), keep)
        try:
            with new_file(path) as scratch:
                export(convert(stored, precision, for_deployment=True)).save(scratch)
                ratio = self._verify(load_model(scratch, self._model.limits))
                size = sum(file.stat().st_size for file in scratch.parent.iterdir())
                if ratio > 1 and only_if_it_passes:
                    raise _Rejected
        except _Rejected:
            return self._result()
        return self._result(
            path=str(path), keep=tuple(keep), required=tuple(self._required), ratio_after=ratio, bytes_after=size
        )

    def _verify(self, written: Model) -> float:
        """The written model as stored, with real rounding at each node, against the original in float64."""
        original = self._narrow.reference
        engine = Emulated(Reference(Kernels(written, original.kernels.libraries), original.seed), AsStored(written))

        def rule(node: Node) -> Emulated:
            self._case.progress("Verifying", node.index, len(written.nodes))
            return engine

        def judged(case: Case) -> Outcome:
            run = Run(written, as_declared(case.batch.feeds, written))
            return case.attempt(lambda: run.finish(rule))

        return self._on_all_data(judged, in_full=True).ratio

    def _why_nothing_passes(self, case: Case, unwidened: list[str]) -> str:
        wide = self._wide.name
        outcome = with_wide_nodes(case, [*self._candidates, *self._required])
        text = f"Even with every node in {wide}, the error is {number(outcome.ratio, 2)} times the tolerance."
        feeds = as_declared(case.batch.feeds, self._model)
        if case.attempt(lambda: Run(self._model, feeds).finish(case.rule(IN_FLOAT64))).fails:
            return (
                f"{text} The model's input types already lose the digits. Declare them wider, or shift the data first."
            )
        if case.assess(as_declared(case.expected, self._model)).fails:
            return f"{text} The model's output types cannot hold the result that closely. Loosen the tolerance."
        if unwidened:
            return (
                f"{text} onnxruntime has no float64 form of {listed(unwidened)}. Write that step with other operators."
            )
        return f"{text} Run bisect-prec without --precision to find that fault, or loosen the tolerance."

    def _result(self, **fields: object) -> Fix:
        before = max((output.ratio for output in self._report.outputs), default=0.0)
        base = Fix(
            precision=self._case.subject.facts.name,
            wide=self._wide.name,
            doubt=self._report.doubt,
            ratio_before=float("inf") if self._report.raised else before,
        )
        return replace(base, **fields)  # type: ignore[arg-type]


class _Rejected(Exception):
    """Leaves a new file's block without moving the file into place."""
