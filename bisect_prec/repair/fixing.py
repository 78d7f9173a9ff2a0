"""The steps of `fix`: search for the nodes to keep wide, write the file, and prove it before it appears."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from ..analysis.case import IN_FLOAT64
from ..analysis.locate.shares import shares_of
from ..base.files import new_file
from ..base.numerics.formats import FLOAT64
from ..base.search.budget import Budget
from ..base.search.keep import MARGIN, Kept, Level, Unit, search_keep
from ..base.search.subset import minimize
from ..graph.evaluate import Run
from ..report import Report
from ..report.fix import Fix, Tradeoff, Verified
from . import units
from . import wording as fixes
from .converted import Written, write
from .draws import Draw, Unseen, held_out, nudged
from .widen import Widening, as_declared

# Each round searches on all the data that the ones before it failed on.
_ROUNDS = 3
# Nudged copies: for a result far inside the tolerance, for one near it, and for a search against noise.
_FEW_COPIES, _COPIES, _SEARCHED_COPIES = 2, 4, 2


class _Rejected(Exception):
    """Leaves a new file's block without moving the file into place."""


class Fixer:
    def __init__(self, widening: Widening, report: Report, given: Draw) -> None:
        """The report is of the model to convert. The data is judged by the original, if that was rewritten."""
        self._widening, self._case, self._report, self._given = widening, widening.case, report, given
        self._costs = units.costs_of(self._case.model, widening.candidates)
        self._seeds, self._notes = itertools.count(), list[str]()
        self._base = Fix(
            precision=self._case.backend.facts.name,
            wide=self._case.emulation.wide.name,
            narrow_io=tuple(widening.narrow_io),
        )

    def save(self, keep: Collection[str], path: Path) -> Fix:
        """Write the model with exactly these nodes wide, whether it passes or not."""
        chosen = self._widening.candidates & set(keep)
        with new_file(path) as scratch:
            written = self._loadable(chosen, scratch)
            return self._result(chosen, path, written, self._given.ratio(written.trial, in_full=True))

    def fix(self, path: Path, seconds: float) -> Fix:
        budget = Budget("Trying sets of nodes", seconds, self._case.progress)
        first, unseen = held_out(self._given)
        seen = [first]
        # A model that passes as it is has been fitted to nothing.
        is_plain = self._report.verdict == "pass" and not self._widening.narrow_io
        for _ in range(_ROUNDS):
            kept = Kept(Unit()) if is_plain else self._search(seen, budget)
            curve = (Tradeoff(len(nodes), sum(map(self._costs.__getitem__, nodes)), x) for nodes, x in kept.curve)
            self._base = replace(self._base, evaluations=budget.evaluations, finished=kept.finished, curve=tuple(curve))
            if kept.nodes is None or self._narrows_nothing(kept):
                return replace(self._base, notes=(self._why_nothing_passes(kept),))
            try:
                with new_file(path) as scratch:
                    written = self._loadable(kept.nodes, scratch)
                    ratio = self._given.ratio(written.trial, in_full=True)
                    unseen = unseen or self._nudged(_FEW_COPIES if ratio < 0.5 else _COPIES)
                    other = max((draw.ratio(written.trial, in_full=True) for draw in unseen.draws), default=0.0)
                    if ratio > 1 or (other > min(max(MARGIN, 1.1 * ratio), 1) and not is_plain):
                        raise _Rejected
                    self._notes += [fixes.on_failing_elsewhere(other)] if other > 1 else []
                    verified = Verified(unseen.kind, len(unseen.draws), other) if unseen.draws else None
                    return replace(self._result(kept.nodes, path, written, ratio), unseen=verified)
            except _Rejected:
                assert unseen
                seen, unseen, is_plain = [*unseen.draws, *seen], None, False
        return replace(self._base, notes=(fixes.on_rejection(ratio, other),))

    def _nudged(self, copies: int) -> Unseen:
        return nudged(self._given, list(itertools.islice(self._seeds, copies)))

    def _search(self, seen: list[Draw], budget: Budget) -> Kept:
        widening, case = self._widening, self._case

        @cache
        def ratio_on(draw: Draw, nodes: Unit) -> float:
            # The cure of the faults is always tried.
            budget.spend(enforce=budget.evaluations > 0)
            return draw.ratio(widening.trial([*nodes, *widening.required]))

        def ratio(nodes: Unit, limit: float) -> float:
            worst = 0.0
            for draw in seen:
                if (worst := max(worst, ratio_on(draw, nodes))) > limit:
                    break
            return worst

        def levels(cured: Unit) -> list[Level]:
            seen.extend(self._nudged(_SEARCHED_COPIES + 1 - len(seen)).draws if len(seen) <= _SEARCHED_COPIES else ())
            plan, nodes = widening.plan([*cured, *widening.required]), self._report.nodes
            shares = shares_of(case, plan, nodes, Budget("Measuring effects", 0, case.progress), thorough=False)
            return units.levels(case.model, self._report, shares.by_node(), self._costs)

        return search_keep(units.cures(self._report, widening.candidates, case.format), levels, ratio)

    def _narrows_nothing(self, kept: Kept) -> bool:
        """Float64 for every node is a cure of float32, but float32 for every node is the model as it was."""
        is_all = kept.nodes is not None and sum(map(self._costs.__getitem__, kept.nodes)) > 0.9
        is_noise = len(kept.curve) > 1 and not self._report.faults and len(self._costs) > 10
        return is_all and (is_noise or not kept.finished) and self._case.emulation.wide is not FLOAT64

    def _loadable(self, nodes: Unit, path: Path, checker: bool = True) -> Written:
        """The file, with those kinds of node wide too that keep onnxruntime from running it."""
        widening = self._widening
        written = write(widening, [*nodes, *widening.required], path)
        if not (reason := written.failure(checker)):
            return written

        @cache
        def loads(more: Unit) -> bool:
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                keep = [*nodes, *more, *widening.required]
                return not write(widening, keep, Path(folder, path.name)).failure(checker)

        kinds = list(self._kinds(widening.candidates - nodes, reason))
        start = next((each for each in (kinds[:1], kinds) if loads(Unit().union(*each))), None)
        if start is None:
            # The checker refuses some valid models, and a session may still take them.
            written, notes = self._loadable(nodes, path, checker=False) if checker else written, self._notes
            notes += [fixes.on_never_loading(reason, checker)] * (not checker or not written.failure(False))
            return written
        lacking = Unit().union(*minimize(start, lambda rest: bool(rest) and loads(Unit().union(*rest))))
        widening.unloadable += sorted(lacking)
        self._notes.append(fixes.on_unloadable([self._case.model.by_name[name] for name in sorted(lacking)], reason))
        return write(widening, [*nodes, *widening.required], path)

    def _kinds(self, names: Unit, reason: str) -> Iterator[Unit]:
        """By operator and mode, with those first that the reason names."""
        kinds: dict[Hashable, set[str]] = defaultdict(set)
        nodes = [node for node in self._case.model.nodes if node.name in names]
        for node in sorted(nodes, key=lambda node: -len(node.op) * (node.op in reason)):
            kinds[node.domain, node.op, *(x for x in node.attributes.values() if isinstance(x, str))].add(node.name)
        return map(Unit, kinds.values())

    def _result(self, nodes: Unit, path: Path, written: Written, ratio: float) -> Fix:
        def in_order(names: Collection[str]) -> tuple[str, ...]:
            return tuple(node.name for node in self._case.model.nodes if node.name in names)

        return replace(
            self._base,
            path=str(path),
            keep=in_order(nodes.union(self._widening.required)),
            required=in_order(set(self._widening.required)),
            constants=self._widening.precautions.changed(nodes.union(self._widening.required)),
            ratio_after=ratio,
            bytes_after=written.bytes,
            notes=(*fixes.on_interface(written.model, self._widening), *self._notes),
        )

    def _why_nothing_passes(self, kept: Kept) -> str:
        if kept.nodes is not None or not kept.finished:
            return fixes.on_no_cheap_cure(self._base.wide, kept.finished)
        widening, model = self._widening, self._case.model
        trial = widening.trial([*widening.candidates, *widening.required])
        case = max(self._given.head, key=lambda case: trial(case).ratio)
        feeds, rule = as_declared(case.batch.feeds, model, widening.narrow_io), self._case.rule(IN_FLOAT64)
        return fixes.on_nothing_passing(
            widening,
            kept.curve[-1][1],
            by_inputs=case.attempt(lambda: Run(model, feeds).finish(rule)).fails,
            by_outputs=case.assess(as_declared(case.expected, model, widening.narrow_io)).fails,
        )
