"""Which patches the faults call for, and which of those leave the model's results alone."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...analysis.case import Case
from ...analysis.diagnose.finding import Finding
from ...base.phrases import counted
from ...graph.model import Model, Node
from ...graph.modules import origin_of
from ...report.fix import Rewrite
from .check import Check
from .faults import Fault, faults_of
from .opset import raised
from .patch import Patch, patched
from .rules import RULES, Rule
from .view import View

_Difference = Callable[[Model, Sequence[Patch]], str | None]


class Rewritten(NamedTuple):
    model: Model
    """Still in its own types."""
    rewrites: tuple[Rewrite, ...] = ()
    declined: tuple[Rewrite, ...] = ()
    """Those that failed their check, for faults that no other rule cured."""


class _Chosen(NamedTuple):
    patch: Patch
    faults: list[Fault]
    """Empty for a repeat."""
    leader: Node
    """The node of the first fault at its line."""


def can_rewrite(finding: Finding, model: Model) -> bool:
    """Whether some rule fits the graph around this fault. Nothing is run, so its check may still fail."""
    view = View(model, finding.format)
    faults = faults_of(view, [finding])
    return any(any(_chosen(rule, view, faults)) for rule in RULES)


def rewritten(case: Case, faults: Sequence[Finding], others: Callable[[], Iterable[Case]]) -> Rewritten:
    """The model without the faults that a rule cures. `others` gives all the batches."""
    if any(case.oracle.inside(node) for node in case.model.nodes):
        return Rewritten(case.model)
    check = Check(case, others)
    wanted = faults_of(check.view, faults)
    result, patches = _apply_rules(check, wanted, lambda model, patches: None)
    if patches and check.difference(result.model, patches):
        result, _ = _apply_rules(check, wanted, check.difference)
    return result


def _apply_rules(check: Check, faults: list[Fault], difference: _Difference) -> tuple[Rewritten, list[Patch]]:
    view, original = check.view, check.view.model
    rewrites, patches, declined = list[Rewrite](), list[Patch](), dict[Fault, Rewrite]()
    for rule in RULES:
        model, kept, refused = _accepted(view.model, list(_chosen(rule, view, faults)), difference)
        for each, where in refused:
            (rewrite,) = _described(rule, [each], original, each.patch.opset)
            for fault in each.faults:
                declined.setdefault(fault, replace(rewrite, differs=where))
        if kept:
            rewrites += _described(rule, kept, original, view.opset)
            patches += (each.patch for each in kept)
            faults = [fault for fault in faults if not any(fault in each.faults for each in kept)]
            view = check.view_of(model)
    left = dict.fromkeys(declined[fault] for fault in faults if fault in declined)
    return Rewritten(view.model, tuple(rewrites), tuple(left)), patches


def _chosen(rule: Rule, view: View, faults: Sequence[Fault]) -> Iterator[_Chosen]:
    """The patches that cure a fault, then the repeats at the same lines. No two of them touch the same node."""
    model = view.model
    left = [fault for fault in faults if fault.cause in rule.causes and fault.node in model.by_name]
    touched: set[Node] = set()
    leaders: dict[Hashable, Node] = {}
    unused = []

    def claim(patch: Patch) -> bool:
        nodes = {model.by_name[name] for name in patch.replaced}
        is_free = touched.isdisjoint(nodes)
        touched.update(nodes if is_free else ())
        return is_free

    for node in model.nodes if rule.is_identity and left else [model.by_name[fault.node] for fault in left]:
        is_wanted = rule.is_identity or any(fault.node == node.name for fault in left)
        is_plain = not node.domain and not node.is_size and node.outputs and view.is_float(node.outputs[0])
        if not (is_wanted and is_plain and (patch := rule.match(view, node))):
            continue
        names = {each.name for each in patch.cures}
        cured = [fault for fault in left if fault.is_among(names)]
        if not cured:
            unused.append(patch)
        elif claim(patch):
            left = [fault for fault in left if not fault.is_among(names)]
            first = model.by_name[cured[0].node]
            # The repeats of a pattern are alike, whichever of their nodes has the fault.
            start = min(patch.cures, key=lambda node: node.index) if rule.is_identity else first
            yield _Chosen(patch, cured, leaders.setdefault(_site(start, model), first))
    for patch in unused if leaders and rule.is_identity else ():
        sites = (_site(node, model) for node in sorted(patch.cures, key=lambda node: node.index))
        if (leader := next((leaders[site] for site in sites if site in leaders), None)) and claim(patch):
            yield _Chosen(patch, [], leader)


def _site(node: Node, model: Model) -> Hashable:
    """Its line of source or, without one, its name in any layer."""
    return node.op, origin_of(node, model).source or re.sub(r"_?\d+", "", node.name)


def _accepted(
    model: Model, chosen: list[_Chosen], difference: _Difference
) -> tuple[Model, list[_Chosen], list[tuple[_Chosen, str]]]:
    """All the patches if they agree together, and otherwise those that halving finds to. Then the others, and why."""
    base = raised(model, max(each.patch.opset for each in chosen)) if chosen else None
    kept, refused, pending = list[_Chosen](), [], [chosen]
    while base and pending:
        group = pending.pop()
        if not any(each.faults for each in (*kept, *group)):
            continue
        patches = [each.patch for each in (*kept, *group)]
        trial = patched(base, patches)
        if (where := difference(trial, patches)) is None:
            model, kept = trial, [*kept, *group]
        elif len(group) > 1:
            pending += group[len(group) // 2 :], group[: len(group) // 2]
        else:
            refused.append((group[0], where))
    return model, kept, refused


def _described(rule: Rule, kept: list[_Chosen], original: Model, opset: int) -> Iterator[Rewrite]:
    for leader in dict.fromkeys(each.leader for each in kept):
        group = [each for each in kept if each.leader is leader]
        text, needed = group[0].patch.description, max(each.patch.opset for each in group)
        if len(group) > 1:
            text += f" Did likewise in {counted(len(group) - 1, 'other place')}."
        if needed > opset:
            text += f" That raised the opset from {opset} to {needed}."
            opset = needed
        nodes = tuple(dict.fromkeys(fault.node for each in group for fault in each.faults))
        constants = tuple(dict.fromkeys(constant for each in group for constant in each.patch.constants()))
        yield Rewrite(rule.id, nodes, text, origin_of(original.by_name[leader.name], original).source, constants)
