"""Shrinking a failure: first to few nodes, then to small tensors.

Smaller means fewer nodes, and then fewer elements. A candidate counts only if the same node still makes
it fail, for the same cause.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...analysis.case import AS_SUBJECT, Case
from ...analysis.diagnose.fusions import diagnose_on_backend
from ...analysis.diagnose.inquiry import judged_plainly
from ...analysis.locate.bisect import Prober
from ...backends.emulated.engine import Variant
from ...base.numerics.formats import is_float
from ...base.search.budget import Budget, OutOfBudget
from ...base.search.subset import minimize
from ...errors import InputError
from ...graph.cut import subgraph
from ...graph.model import Model, Node, Values
from ...graph.roles import holds_random, is_size_input
from ...judge.judge import Judge
from ...report import Report
from .piece import Piece, case_of, record

# Weights with fewer elements are not worth slicing.
_SMALL_WEIGHT = 32


class Shrunk(NamedTuple):
    piece: Piece
    unsliced: Piece
    """The same nodes, in case an attribute or a stricter check does not fit the slices."""
    judge: Judge
    """With the typical sizes of the unsliced outputs, so that slicing never tightens the tolerance."""
    is_minimal: bool


def shrink(case: Case, report: Report, budget: Budget) -> Shrunk:
    culprit = report.culprit
    assert culprit is not None
    model, judge = case.model, case.judge
    node = model.by_name[culprit.node]
    others = (model.by_name[name] for fault in report.faults if fault.node != culprit.node for name in fault.keep)
    earlier = AS_SUBJECT.but(others, Variant.EXACT).up_to(node.index - 1)

    def reproduces(piece: Piece, enforce_budget: bool = True) -> bool:
        if not all(isinstance(value, np.ndarray) for value in piece.feeds.values()):
            return False  # inputs.npz cannot hold a sequence
        budget.spend(enforce_budget)
        try:
            return _fails_for(case_of(piece, case, judge), report)
        except InputError:  # the slices do not fit together
            return False

    def cut(nodes: Sequence[Node]) -> Piece:
        graph = subgraph(model, [node, *nodes])
        needed = {*graph.inputs, *graph.captures}
        return Piece(graph, {name: value for name, value in values.items() if name in needed})

    for region in _regions(model, node, report):
        tensors = (name for inner in (node.top, *region) for name in inner.reads)
        values = record(case.by_nodes, tensors, earlier)
        if reproduces(best := cut(region), enforce_budget=False):
            break
    else:
        raise InputError(
            f"No subgraph fails at {culprit.node} for the same cause. Run the analysis again, or save nodes with `cut`."
        )

    def keeps_failing(piece: Piece) -> bool:
        nonlocal best
        if found := reproduces(piece):
            best = piece
        return found

    unsliced = None
    try:
        minimize(
            sorted(region, key=lambda other: abs(other.index - node.index)), lambda nodes: keeps_failing(cut(nodes))
        )
        unsliced, judge = best, case_of(best, case, judge).judge
        slice_values(_sliceable(best, case), lambda sliced: keeps_failing(Piece(best.graph, best.values | sliced)))
    except OutOfBudget:
        return Shrunk(best, unsliced or best, case_of(best, case, judge).judge, False)
    return Shrunk(best, unsliced, judge, True)


def _fails_for(case: Case, report: Report) -> bool:
    culprit, whole = report.culprit, case.whole()
    assert culprit
    if not whole.fails or (whole.raised and not report.raised):
        return False
    prober, node = Prober(case, whole), case.model.by_name[culprit.node]
    if culprit.kind is None:  # noise is no one node's doing, and must only stay noise
        return not judged_plainly(case, whole).fails or diagnose_on_backend(prober, node).cause == culprit.cause
    place = prober.place_of(node)
    here, before = prober.outcome(place), prober.outcome(place - 1)
    if not (here and here.fails) or (before and before.fails and before.size >= here.size / 2):
        return False
    return diagnose_on_backend(prober, node).cause == culprit.cause


def _regions(model: Model, culprit: Node, report: Report) -> Iterator[list[Node]]:
    """Ever larger sets of nodes to go with the culprit. The last is all that the outputs need."""
    top = culprit.top
    reached, after = set(top.outputs), []
    for node in model.graph.nodes[model.position[top] + 1 :]:
        if not reached.isdisjoint(node.reads) and not holds_random(node):
            reached.update(node.outputs)
            after.append(node)
    yield []
    assert report.culprit is not None
    magnifier = model.by_name.get(report.culprit.magnifier or "")
    crossing = next((node for node in after if report.by_name[node.name].crosses), None)
    for end in sorted({node.top for node in (magnifier, crossing) if node} - {top}, key=lambda node: node.index):
        needed = set(model.ancestors(end.outputs))
        yield [node for node in after if node in needed]
    before = [node for node in model.ancestors(top.outputs) if node is not top and not holds_random(node)]
    yield before[-8:] + after[:8]
    yield after
    yield [node for node in model.ancestors(model.graph.outputs) if node is not top and not holds_random(node)]


def _sliceable(piece: Piece, case: Case) -> Values:
    model = case.model
    nodes = [inner for node in piece.graph.nodes for inner in node.walk()]
    sizes = {name for node in nodes for slot, name in enumerate(node.inputs) if is_size_input(node, slot)}
    weights = {name: piece.values.get(name, model.weights[name].read()) for name in piece.graph.captures}
    arrays = {name: value for name, value in piece.feeds.items() if isinstance(value, np.ndarray)}
    lengths = {length for value in arrays.values() for length in value.shape}
    arrays |= {
        name: value
        for name, value in weights.items()
        if value.size > _SMALL_WEIGHT or (is_float(value) and lengths.intersection(value.shape))
    }
    return {name: value for name, value in arrays.items() if name not in sizes and name not in case.oracle.weights}


def slice_values(values: Values, accepts: Callable[[Values], bool]) -> Values:
    """Halve axes for as long as `accepts` holds. Axes of equal length are tried together first, since
    operators need them to agree."""
    while True:
        for axes in _axis_groups(values):
            if smaller := _halve_repeatedly(values, axes, accepts):
                values = smaller
                break
        else:
            return values


def _axis_groups(values: Values) -> list[list[tuple[str, int]]]:
    axes = [(name, axis) for name, x in values.items() for axis in range(-x.ndim, 0) if x.shape[axis] > 1]
    groups: dict[tuple[tuple[str, int], ...], None] = {}
    for length in sorted({values[name].shape[axis] for name, axis in axes}, reverse=True):
        alike = [(name, axis) for name, axis in axes if values[name].shape[axis] == length]
        aligned = [[pair for pair in alike if pair[1] == axis] for _, axis in alike]
        groups.update((tuple(group), None) for group in (alike, *aligned, *([pair] for pair in alike)))
    return [list(group) for group in groups]


def _halve_repeatedly(values: Values, axes: list[tuple[str, int]], accepts: Callable[[Values], bool]) -> Values | None:
    smallest = None
    while (length := values[axes[0][0]].shape[axes[0][1]]) > 1:
        halves = slice(0, length // 2), slice(length // 2, length)
        smaller = next((part for half in halves if accepts(part := _sliced(values, axes, half))), None)
        if smaller is None:
            break
        values = smallest = smaller
    return smallest


def _sliced(values: Values, axes: list[tuple[str, int]], part: slice) -> Values:
    values = dict(values)
    for name, axis in axes:
        values[name] = values[name][(..., part, *[slice(None)] * (-axis - 1))]
    return values
