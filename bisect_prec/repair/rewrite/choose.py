"""Which patches the faults call for, and which of those leave the model's float64 results alone."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from ...analysis.case import Case
from ...analysis.diagnose.finding import Finding
from ...analysis.diagnose.lost import Lost
from ...base.numerics.error import finite_range
from ...base.numerics.formats import is_float
from ...base.phrases import counted
from ...errors import NodeError
from ...graph.evaluate import Rule as EngineRule
from ...graph.evaluate import Run
from ...graph.model import Model, Node
from ...graph.modules import origin_of
from ...graph.runtime.kernels import Kernels
from ...reference.engine import Reference
from ...report.fix import Rewrite
from .opset import raised
from .patch import Patch, patched
from .regions import ends_of
from .rules import RULES, Rule
from .view import Peaks, View

# All the rewrites together may use up this much of the tolerance.
_MARGIN = 0.1


class _Chosen(NamedTuple):
    patch: Patch
    faults: list[Finding]
    """Empty for a repeat."""
    leader: Node
    """The node of the first fault at its line."""


def can_rewrite(finding: Finding, model: Model) -> bool:
    """Whether some rule fits the graph around this fault. Nothing is run, so its check may still fail."""
    view = View(model, finding.format)
    faults = _with_squares(view, [finding])
    return any(any(_chosen(rule, view, faults)) for rule in RULES)


def rewritten(
    case: Case, faults: Sequence[Finding], others: Callable[[], Iterable[Case]]
) -> tuple[Model, tuple[Rewrite, ...]]:
    """The model, still in its own types, without the faults that a rule cures. `others` gives all the batches."""
    if any(case.oracle.inside(node) for node in case.model.nodes):
        return case.model, ()
    data = _Data(case, others)
    model, rewrites = _apply_rules(data, faults, lambda model: True)
    return (model, rewrites) if not rewrites or data.agrees(model) else _apply_rules(data, faults, data.agrees)


class _Data:
    """Float64 runs of a changed model on all the batches."""

    def __init__(self, case: Case, others: Callable[[], Iterable[Case]]) -> None:
        self.case, self._others = case, others

    def _cases(self) -> Iterator[Case]:
        return chain([self.case], (case for case in self._others() if case is not self.case))

    def _in_float64(self, model: Model, stage: str) -> EngineRule:
        own = self.case.emulation.reference
        reference = Reference(Kernels(model, own.kernels.libraries), own.seed)

        def rule(node: Node) -> Reference:
            self.case.progress(stage, node.index, len(model.nodes))
            return reference

        return rule

    def agrees(self, model: Model) -> bool:
        rule = self._in_float64(model, "Checking the rewrites")
        for case in self._cases():
            # Beside an original model the reference has other weights, and no rewrite is to blame for those.
            own = case.emulation.reference
            baseline = None if case.reference is own else case.start().finish(self._in_float64(case.model, "Running"))
            if not case.attempt(partial(Run(model, dict(case.batch.feeds)).finish, rule), baseline).ratio <= _MARGIN:
                return False
        return True

    def peaks(self, model: Model) -> Peaks:
        rule, peaks = self._in_float64(model, "Measuring ranges"), dict[str, float]()
        try:
            for step in (step for case in self._cases() for step in Run(model, dict(case.batch.feeds)).steps(rule)):
                read = zip(step.node.inputs, step.inputs, strict=True)
                given = ((name, x) for name, x in read if name not in model.producer and name not in model.weights)
                for name, value in chain(given, zip(step.node.outputs, step.outputs, strict=True)):
                    if is_float(value):
                        peaks[name] = max(peaks.get(name, 0.0), *map(abs, finite_range(value)))
        except NodeError:  # an earlier patch is wrong, which its check will show
            return {}
        return peaks


def _apply_rules(
    data: _Data, faults: Sequence[Finding], agrees: Callable[[Model], bool]
) -> tuple[Model, tuple[Rewrite, ...]]:
    original, rewrites = data.case.model, list[Rewrite]()
    view = View(original, data.case.format, data.peaks)
    faults = _with_squares(view, faults)
    for rule in RULES:
        model, kept = _accepted(view.model, list(_chosen(rule, view, faults)), agrees)
        if kept:
            rewrites += _described(rule, kept, original, view.opset)
            cured = {id(fault) for each in kept for fault in each.faults}
            faults = [fault for fault in faults if id(fault) not in cured]
            view = View(model, view.format, data.peaks)
    return view.model, tuple(rewrites)


def _with_squares(view: View, faults: Sequence[Finding]) -> list[Finding]:
    """The square of a result that overflows does so too, though the first fault hides it."""
    known, hidden = {fault.node.name for fault in faults}, dict[Node, Finding]()
    for fault in faults:
        if fault.cause == "overflow" and isinstance(fault.evidence, Lost) and fault.evidence.role == "result":
            for end in ends_of(view, fault.node):
                if end and end.name not in known and view.power(end.outputs[0], 2):
                    hidden.setdefault(end, replace(fault, node=end))
    return [*faults, *hidden.values()]


def _chosen(rule: Rule, view: View, faults: Sequence[Finding]) -> Iterator[_Chosen]:
    """The patches that cure a fault, then the repeats at the same lines. No two of them touch the same node."""
    model = view.model
    left = [fault for fault in faults if fault.cause in rule.causes and fault.node.name in model.by_name]
    touched: set[Node] = set()
    leaders: dict[Hashable, Node] = {}
    unused = []

    def claim(patch: Patch) -> bool:
        nodes = {model.by_name[name] for name in patch.replaced}
        is_free = touched.isdisjoint(nodes)
        touched.update(nodes if is_free else ())
        return is_free

    for node in model.nodes if rule.is_identity and left else [model.by_name[fault.node.name] for fault in left]:
        is_wanted = rule.is_identity or any(fault.node.name == node.name for fault in left)
        is_plain = not node.domain and not node.is_size and node.outputs and view.is_float(node.outputs[0])
        if not (is_wanted and is_plain and (patch := rule.match(view, node))):
            continue
        names = {each.name for each in patch.cures}
        cured = [fault for fault in left if _is_among(fault, names)]
        if not cured:
            unused.append(patch)
        elif claim(patch):
            left = [fault for fault in left if not _is_among(fault, names)]
            first = model.by_name[cured[0].node.name]
            yield _Chosen(patch, cured, leaders.setdefault(_site(first, model), first))
    for patch in unused if leaders and rule.is_identity else ():
        sites = (_site(node, model) for node in sorted(patch.cures, key=lambda node: node.index))
        if (leader := next((leaders[site] for site in sites if site in leaders), None)) and claim(patch):
            yield _Chosen(patch, [], leader)


def _is_among(fault: Finding, names: set[str]) -> bool:
    """Digits that are lost upstream only matter at the node that cancels the others."""
    is_cancelled = fault.cause == "cancellation" and fault.shown_by and fault.shown_by.name in names
    return fault.node.name in names or bool(is_cancelled)


def _site(node: Node, model: Model) -> Hashable:
    """Its line of source or, without one, its name in any layer."""
    return node.op, origin_of(node, model).source or re.sub(r"_?\d+", "", node.name)


def _accepted(model: Model, chosen: list[_Chosen], agrees: Callable[[Model], bool]) -> tuple[Model, list[_Chosen]]:
    """All the patches if they agree together, and otherwise those that halving finds to."""
    base = raised(model, max(each.patch.opset for each in chosen)) if chosen else None
    kept: list[_Chosen] = []
    pending = [chosen]
    while base and pending:
        group = pending.pop()
        if not any(each.faults for each in (*kept, *group)):
            continue
        trial = patched(base, [each.patch for each in (*kept, *group)])
        if agrees(trial):
            model, kept = trial, [*kept, *group]
        elif len(group) > 1:
            pending += group[len(group) // 2 :], group[: len(group) // 2]
    return model, kept


def _described(rule: Rule, kept: list[_Chosen], original: Model, opset: int) -> Iterator[Rewrite]:
    for leader in dict.fromkeys(each.leader for each in kept):
        group = [each for each in kept if each.leader is leader]
        text, needed = group[0].patch.description, max(each.patch.opset for each in group)
        if len(group) > 1:
            text += f" Did likewise in {counted(len(group) - 1, 'other place')}."
        if needed > opset:
            text += f" That raised the opset from {opset} to {needed}."
            opset = needed
        nodes = tuple(dict.fromkeys(fault.node.name for each in group for fault in each.faults))
        yield Rewrite(rule.id, nodes, text, origin_of(original.by_name[leader.name], original).source)
