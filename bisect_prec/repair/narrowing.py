"""The repair for a float format: convert the model, and keep few nodes wide."""

import tempfile
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from ..analysis.case import IN_FLOAT64
from ..analysis.locate.shares import shares_of
from ..analysis.readings import worst_reading
from ..base.numerics.formats import FLOAT64
from ..base.search.budget import Budget
from ..base.search.keep import MARGIN, Kept, Level, Unit, search_keep
from ..base.search.subset import minimize
from ..errors import InputError
from ..graph.declared import as_declared
from ..report import MetricResult, Report
from ..report.fix import Fix, Tradeoff
from . import units, wording
from .converted import Written, write
from .draws import Division, Draw
from .widen import Widening

# A search against noise sees this many nudged copies.
_SEARCHED_COPIES = 2


class Narrowing:
    def __init__(self, widening: Widening, report: Report, seconds: float, is_one_file: bool = True) -> None:
        """The report is of the model to convert. A folder is proved as it is saved, and not on this file."""
        self._is_one_file = is_one_file
        self._widening, self._case, self._report = widening, widening.case, report
        self._costs = units.costs_of(self._case.model, widening.candidates)
        self._budget, self._notes = Budget("Trying sets of nodes", seconds, self._case.progress), list[str]()
        self._kept: Kept | None = None
        self._data: Division | None = None
        self._why_nothing = ""
        self._readings: dict[float, MetricResult | None] = {}
        """For each ratio that the search was given."""
        # A model that passes as it is has been fitted to nothing.
        self._is_plain = report.verdict == "pass" and not widening.narrow_io

    def choose(self, data: Division) -> Unit | None:
        self._data, self._is_plain = data, self._is_plain and self._kept is None
        self._kept = kept = Kept(Unit()) if self._is_plain else self._search(data)
        if kept.nodes is None or self._narrows_nothing(kept):
            self._why_nothing = self._why_nothing_passes(kept, data.given)
            return None
        return kept.nodes

    def margin(self, choice: Unit, ratio: float) -> float:
        return 1 if self._is_plain else min(max(MARGIN, 1.1 * ratio), 1)

    def nothing(self, why: str | None = None) -> Fix:
        kept = self._kept or Kept(Unit())
        return Fix(
            precision=self._case.backend.facts.name,
            wide=self._case.emulation.wide.name,
            provider=self._case.backend.provider,
            narrow_io=tuple(self._widening.narrow_io),
            evaluations=self._budget.evaluations,
            finished=kept.finished,
            curve=tuple(
                Tradeoff(len(nodes), sum(map(self._costs.__getitem__, nodes)), ratio, reading=self._readings.get(ratio))
                for nodes, ratio in kept.curve
            ),
            notes=(why or self._why_nothing,),
        )

    def _search(self, data: Division) -> Kept:
        widening, case, budget, seen = self._widening, self._case, self._budget, data.seen

        @cache
        def ratio_on(draw: Draw, nodes: Unit) -> float:
            # The cure of the faults is always tried.
            budget.spend(enforce=budget.evaluations > 0)
            outcome = draw.outcome(widening.trial([*nodes, *widening.required]))
            self._readings[outcome.ratio] = worst_reading(outcome)
            return outcome.ratio

        def ratio(nodes: Unit, limit: float) -> float:
            worst = 0.0
            for draw in seen:
                if (worst := max(worst, ratio_on(draw, nodes))) > limit:
                    break
            return worst

        def levels(cured: Unit) -> list[Level]:
            if len(seen) <= _SEARCHED_COPIES:
                seen.extend(data.nudged(_SEARCHED_COPIES + 1 - len(seen)).draws)
            plan, nodes = widening.plan([*cured, *widening.required]), self._report.nodes
            shares = shares_of(
                case.by_nodes, plan, nodes, Budget("Measuring effects", 0, case.progress), thorough=False
            )
            return units.levels(case.model, self._report, shares, self._costs)

        return search_keep(units.cures(self._report, widening.candidates, case.format), levels, ratio)

    def _narrows_nothing(self, kept: Kept) -> bool:
        """Float64 for every node is a cure of float32, but float32 for every node is the model as it was."""
        is_all = kept.nodes is not None and sum(map(self._costs.__getitem__, kept.nodes)) > 0.9
        is_noise = len(kept.curve) > 1 and not self._report.faults and len(self._costs) > 10
        return is_all and (is_noise or not kept.finished) and self._case.emulation.wide is not FLOAT64

    def write(self, nodes: Unit, path: Path, checker: bool = True) -> Written:
        """The file, with those kinds of node wide too that keep onnxruntime from running it."""
        widening = self._widening
        written = write(widening, [*nodes, *widening.required], path)
        if not (reason := written.failure(self._case, checker, partial(self._prove_ahead, written))):
            return written

        @cache
        def loads(more: Unit) -> bool:
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                keep = [*nodes, *more, *widening.required]
                return not write(widening, keep, Path(folder, path.name)).failure(self._case, checker)

        kinds = list(self._kinds(widening.candidates - nodes, reason))
        start = next((each for each in (kinds[:1], kinds) if loads(Unit().union(*each))), None)
        if start is None:
            # The checker refuses some valid models, and a session may still take them.
            written = self.write(nodes, path, checker=False) if checker else written
            if not checker or not written.failure(self._case, False):
                self._notes.append(wording.on_never_loading(reason, checker))
            return written
        lacking = Unit().union(*minimize(start, lambda rest: bool(rest) and loads(Unit().union(*rest))))
        widening.unloadable += sorted(lacking)
        self._notes.append(wording.on_unloadable([self._case.model.by_name[name] for name in sorted(lacking)], reason))
        return write(widening, [*nodes, *widening.required], path)

    def _prove_ahead(self, written: Written) -> None:
        """Most files load, so the proof need not wait for that."""
        if self._data and self._is_one_file:
            with suppress(InputError):  # it does not load
                self._data.proof_of(written.trial)

    def _kinds(self, names: Unit, reason: str) -> Iterator[Unit]:
        """By operator and mode, with those first that the reason names."""
        kinds: dict[Hashable, set[str]] = defaultdict(set)
        nodes = [node for node in self._case.model.nodes if node.name in names]
        for node in sorted(nodes, key=lambda node: -len(node.op) if node.op in reason else 0):
            kinds[node.domain, node.op, *(x for x in node.attributes.values() if isinstance(x, str))].add(node.name)
        return map(Unit, kinds.values())

    def result(self, nodes: Unit, written: Written) -> Fix:
        def in_order(names: Collection[str]) -> tuple[str, ...]:
            return tuple(node.name for node in self._case.model.nodes if node.name in names)

        return replace(
            self.nothing(),
            keep=in_order(nodes.union(self._widening.required)),
            constants=self._widening.precautions.changed(nodes.union(self._widening.required)),
            required=in_order(set(self._widening.required)),
            notes=(*wording.on_interface(written.model, self._widening), *self._notes),
        )

    def _why_nothing_passes(self, kept: Kept, given: Draw) -> str:
        if kept.nodes is not None or not kept.finished:
            return wording.on_no_cheap_cure(self._case.emulation.wide.name, kept.finished)
        widening, model = self._widening, self._case.model
        trial = widening.trial([*widening.candidates, *widening.required])
        case = max(given.head, key=lambda case: trial(case).ratio).in_full
        by_outputs = case.assess(as_declared(case.expected, model, widening.narrow_io)).fails
        by_inputs = not by_outputs and case.as_deployed(model, self._case.rule(IN_FLOAT64), widening.narrow_io).fails
        reading = self._readings.get(kept.curve[-1][1])
        return wording.on_nothing_passing(widening, case, reading, by_inputs, by_outputs, self._report.faults)
