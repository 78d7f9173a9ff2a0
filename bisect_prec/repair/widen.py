"""Which nodes to keep wide, so that the rest of the model can be narrow."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import Cancelled, InputError
from ..experiment import Case
from ..graph.convert import Precision
from ..graph.evaluate import Engine, Run
from ..graph.model import Model, Node, Values
from ..graph.types import FLOAT_TYPES
from ..judge.judgement import Outcome
from ..numerics.error import finite_range
from ..numerics.formats import FLOAT32, FLOAT64, Format, is_float
from ..progress import Progress, silent
from ..report import Report
from ..runtime.precision import Uniform
from ..search.budget import OutOfBudget
from ..search.subset import minimize
from ..subjects.emulated import Emulated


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
    culprit = report.culprit
    blamed = [culprit.node] if culprit else []
    if culprit and culprit.magnifier:
        first, last = model.by_name[culprit.node], model.by_name[culprit.magnifier]
        between = model.ancestors(last.top.outputs)
        blamed += [inner.name for node in between for inner in node.walk() if first.index < inner.index <= last.index]
    seeds = [blamed[:1], blamed, too_large, [*blamed, *too_large]]
    by_error = sorted(candidates, key=lambda name: -_suspicion(model.by_name[name], model, report))
    ordered = [name for name in dict.fromkeys((*blamed[:1], *too_large, *blamed, *by_error)) if name in candidates]
    return ordered, sorted(seeds, key=len)


def _suspicion(node: Node, model: Model, report: Report) -> float:
    """A node's own error, times the gain that it meets next, or a neighbour's if that is larger."""
    result = report.by_name[node.name]
    readers = [report.by_name[reader.name] for name in node.outputs for reader in model.consumers.get(name, ()) if name]
    gain = max((reader.gain or 1 for reader in readers), default=1)
    inherited = (report.by_name[name].local or 0 for name in result.producers)
    return max([(result.local or 0) * max(gain, 1), *(error / 2 for error in inherited)])


class Widening:
    """Runs a case with some nodes wide, as a converted model with the same interface would."""

    def __init__(self, case: Case) -> None:
        narrow = case.bench.emulation
        is_single = case.bench.format in (FLOAT32, FLOAT64) and not case.bench.on_grids
        self.format = FLOAT64 if is_single else FLOAT32
        self.precision: Precision = Uniform(self.format)
        self._narrow = narrow
        self.engine: Engine = (
            Emulated(narrow.reference, self.precision) if isinstance(narrow, Emulated) else case.bench.reference
        )

    def outcome(self, case: Case, keep: Collection[str], progress: Progress = silent) -> Outcome:
        names, model = frozenset(keep), case.model
        if unknown := names - model.by_name.keys():
            raise InputError(f"The model has no node {min(unknown)}.")
        run = Run(model, as_declared(case.batch.feeds, model), usual_trips=case.usual_trips)

        def rule(node: Node) -> Engine:
            progress("Running", node.index, len(model.nodes))
            return self.engine if node.name in names else self._narrow

        return case.attempt(lambda: as_declared(run.finish(rule), model))


def as_declared(values: Values, model: Model) -> Values:
    """Rounded to the types of the model's interface."""
    with np.errstate(all="ignore"):
        return {
            name: FLOAT_TYPES[model.types[name]].round(x) if is_float(x) and model.types[name] in FLOAT_TYPES else x
            for name, x in values.items()
        }
