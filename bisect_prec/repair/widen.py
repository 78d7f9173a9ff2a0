"""Which nodes to keep wide, so that the rest of the model can be narrow."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import Cancelled, InputError
from ..experiment import AS_SUBJECT, Case
from ..graph.evaluate import Engine
from ..graph.model import Model, Node, Values
from ..graph.types import FLOAT_TYPES
from ..judge.judgement import Outcome
from ..numerics.error import finite_range
from ..numerics.formats import Format, is_float
from ..report import Report
from ..search.budget import OutOfBudget
from ..search.subset import minimize
from ..subjects.emulated import Variant


class Kept(NamedTuple):
    nodes: list[str] | None
    """None if no set was found."""
    finished: bool


def search_keep(ordered: Sequence[str], seeds: Sequence[Sequence[str]], passes: Callable[[list[str]], bool]) -> Kept:
    """A passing set from which no node can be dropped. `ordered` has the likeliest nodes first.

    Widening can make things worse, so no result is inferred: every set that is returned was tried.
    If `passes` raises OutOfBudget, Cancelled or KeyboardInterrupt, the best set so far is returned.
    """
    best: list[str] | None = None
    tried: dict[frozenset[str], bool] = {}

    def accepts(nodes: list[str]) -> bool:
        nonlocal best
        if frozenset(nodes) not in tried:
            tried[frozenset(nodes)] = passes(nodes)
        if tried[frozenset(nodes)] and (best is None or len(nodes) < len(best)):
            best = nodes
        return tried[frozenset(nodes)]

    try:
        everything_passes = accepts(list(ordered))
        starts = [[], *([name for name in ordered if name in seed] for seed in map(set, seeds))]
        if everything_passes:
            starts += _doubling(ordered, 2 * max(map(len, starts)))
        any(map(accepts, starts))
        return Kept(best and minimize(best, accepts), True)
    except (OutOfBudget, Cancelled, KeyboardInterrupt):
        if best is None:
            raise
        return Kept(best, False)


def _doubling(ordered: Sequence[str], length: int) -> Iterator[list[str]]:
    length = max(length, 2)
    while length < len(ordered):
        yield list(ordered[:length])
        length *= 2


def evidence(
    model: Model, report: Report, candidates: Collection[str], fmt: Format
) -> tuple[list[str], list[list[str]]]:
    """The candidates from most to least suspect, and the sets to try first."""
    results = report.by_name

    def magnitude(tensor: str) -> float:
        if (
            tensor in model.weights
            and model.weights[tensor].shape in ((), (1,))
            and is_float(value := model.weights[tensor].read())
        ):
            return max(map(abs, finite_range(value)))
        result = results[model.producer[tensor].name] if tensor in model.producer else None
        return max(abs(result.low or 0), abs(result.high or 0)) if result else 0.0

    too_large = [
        node.name
        for node in model.nodes
        if results[node.name].overflows or any(magnitude(name) > fmt.largest for name in (*node.inputs, *node.outputs))
    ]
    blamed = [fault.node for fault in report.faults or filter(None, [report.culprit])]
    cured = [name for fault in report.faults for name in fault.keep]
    seeds = [blamed, cured, too_large, [*cured, *too_large]]
    by_error = sorted(candidates, key=lambda name: -_suspicion(name, report))
    ordered = [name for name in dict.fromkeys((*blamed, *cured, *too_large, *by_error)) if name in candidates]
    return ordered, sorted(seeds, key=len)


def _suspicion(node: str, report: Report) -> float:
    """A node's share of the noise, or half of a producer's, whose rounding it would take on."""
    result = report.by_name[node]
    return max([result.share or 0, *((report.by_name[name].share or 0) / 2 for name in result.producers)])


def with_wide_nodes(case: Case, keep: Collection[str]) -> Outcome:
    """Runs a case as a converted model with the same interface would."""
    model = case.model
    if unknown := set(keep) - model.by_name.keys():
        raise InputError(f"The model has no node {min(unknown)}.")
    rule = case.rule(AS_SUBJECT.but(map(model.by_name.__getitem__, keep), Variant.WIDE))

    def engine(node: Node) -> Engine:
        case.progress("Running", node.index, len(model.nodes))
        return rule(node)

    return case.attempt(lambda: as_declared(case.start(as_declared(case.batch.feeds, model)).finish(engine), model))


def as_declared(values: Values, model: Model) -> Values:
    """Rounded to the types of the model's interface."""
    with np.errstate(all="ignore"):
        return {
            name: FLOAT_TYPES[model.types[name]].round(x) if is_float(x) and model.types[name] in FLOAT_TYPES else x
            for name, x in values.items()
        }
