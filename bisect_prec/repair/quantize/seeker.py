"""Which files to try: the scheme, its cures, and then the layers' grids, for a tolerance or for a size."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...base.search.keep import MARGIN, NOISE_MARGIN
from .effects import Effects, effects_in_blocks, effects_of
from .parts import Parts
from .recipe import Recipe, cures_for
from .scope import Scope
from .search import Rung, climb, coarsest, cured, highest_within, ladder, without_needless_cures
from .timing import speeds
from .trials import Trials

# Static int8 runs on more devices, so dynamic must have under this share of its error or of its time.
_CLEARLY_LESS = 0.8
# A shorter call is mostly overhead.
_LEAST_SECONDS = 1e-3
# Of the room that is left, this much is given out. The rest is for what a layer adds to the graph.
_FILL = 0.98


class Seeker:
    def __init__(self, trials: Trials, parts: Parts, least: dict[str, float], most_bytes: int | None) -> None:
        """By scheme, at `least` so many elements stay quantised."""
        self._trials, self._parts, self._least, self._most_bytes = trials, parts, least, most_bytes
        self.effects: dict[str, Effects] = {}
        """By scheme, once they were needed."""

    def best(self, scope: Scope) -> Recipe | None:
        """Of the files so far: the smallest that passes or, for a size, the most accurate."""
        results = {x: result for x, result in self._trials.settled.items() if x.scheme == scope.plain.scheme}
        if self._most_bytes:
            fitting = [x for x, result in results.items() if result.ratio <= 1 and result.bytes <= self._most_bytes]
            return min(fitting, key=results.__getitem__, default=None)
        for limit in _goal(scope.plain), MARGIN, 1:
            if passing := [x for x, result in results.items() if result.ratio <= limit]:
                return min(passing, key=lambda x: results[x].bytes)
        return None

    def in_order(self, scopes: Sequence[Scope]) -> Sequence[Scope]:
        """Static comes first, unless dynamic is clearly more accurate where that is needed, or clearly faster."""
        if len(scopes) == 1:
            return scopes
        static, dynamic = scopes
        # onnxruntime's dynamic convolutions are slower than float ones.
        if 2 * dynamic.elements("Conv") > dynamic.elements() or not dynamic.layers or not static.layers:
            return scopes
        recipes = [self._cured(scope, may_calibrate=False) for scope in (dynamic, static)]
        ours, theirs = map(self._trials.probe, recipes)
        if self._most_bytes or theirs.ratio > _goal(static.plain):
            is_better = ours.ratio < _CLEARLY_LESS * theirs.ratio or (
                ours.ratio <= theirs.ratio and ours.l2 < _CLEARLY_LESS * theirs.l2
            )
        else:
            is_better = ours.ratio <= _goal(dynamic.plain) and self._is_faster(*recipes)
        return scopes[::-1] if is_better else scopes

    def search(self, scope: Scope) -> None:
        plain, probe, goal = scope.plain, self._trials.probe, _goal(scope.plain)
        recipe = self._cured(scope, may_calibrate=plain.calibration == "minmax")
        if not probe(recipe).bytes:
            return
        if self._most_bytes:
            self._fill(scope, recipe, self._most_bytes)
            best = self.best(scope)
            if best and (simpler := self._simpler(best, plain)):
                self._fill(scope, simpler, self._most_bytes)
            if best:
                return
        # Without a file of that size, this still shows which size would do.
        if plain.scheme == "blocks" or probe(recipe).ratio > goal:
            climb(self._ladder(scope, recipe), probe, goal)
            best = self.best(scope)
            if best and probe(best).ratio <= goal and (simpler := self._simpler(best, plain)):
                climb(self._ladder(scope, simpler), probe, goal)

    def _simpler(self, best: Recipe, plain: Recipe) -> Recipe | None:
        simpler = without_needless_cures(best, plain, self._trials.probe)
        return None if simpler == replace(best, grids=plain.grids) else simpler

    def _cured(self, scope: Scope, may_calibrate: bool) -> Recipe:
        """For a size, every cure that helps is welcome, but for the one of blocks, which costs most of their speed."""
        plain = scope.plain
        cures = cures_for(plain, scope.elements("MatMul", "Gemm") > 0, may_calibrate)
        goal = _goal(plain)
        if self._most_bytes:
            goal = 1 if plain.scheme == "blocks" else 0
        return cured(plain, cures, self._trials.probe, goal)

    def _is_faster(self, recipe: Recipe, other: Recipe) -> bool:
        timed = speeds(self._trials, [self._trials.file(each).path for each in (other, recipe)])
        return bool(timed) and timed[0].seconds > _LEAST_SECONDS and timed[1].low > 1 / _CLEARLY_LESS

    def _fill(self, scope: Scope, recipe: Recipe, most: int) -> None:
        """A rung of the ladder that a search for a tolerance climbs, and then the smaller steps that still fit."""
        trials, rungs = self._trials, self._ladder(scope, recipe)
        overhead = trials.size(recipe) - sum(layer.bytes_on(layer.grid_in(recipe)) for layer in scope.layers)
        rung = highest_within(rungs, trials.size, most, overhead) or rungs[0]
        trials.probe(rung.recipe)
        if (room := most - trials.size(rung.recipe)) > 0:
            scheme = recipe.scheme
            rest = ladder(rung.recipe, scope.layers, self.effects[scheme], self._least[scheme], _FILL * room)
            trials.probe((highest_within(rest, trials.size, most, most - room - rung.bytes) or rung).recipe)

    def _ladder(self, scope: Scope, recipe: Recipe) -> list[Rung]:
        if recipe.scheme not in self.effects:
            self.effects[recipe.scheme] = self._effects(scope, recipe)
        effects = self.effects[recipe.scheme]
        fitted = recipe.scheme == "blocks" and self._trials.rounding.fits_any
        start = coarsest(replace(recipe, fitted=fitted), scope.layers, effects)
        return ladder(start, scope.layers, effects, self._least[recipe.scheme])

    def _effects(self, scope: Scope, recipe: Recipe) -> Effects:
        if recipe.scheme == "blocks":
            if self._parts.are_given:  # a fit to random inputs could harm the real ones
                self._trials.rounding.watch(self._parts.seen)
            return effects_in_blocks(self._parts.sample(), scope.layers, self._trials.rounding)
        effects: Effects = defaultdict(float)
        for case in self._parts.sample():
            for key, effect in effects_of(case, scope.layers, recipe).items():
                effects[key] += effect
        return effects


def _goal(recipe: Recipe) -> float:
    """Static ranges and fitted roundings suit their own data best."""
    return MARGIN if recipe.scheme == "dynamic" else NOISE_MARGIN
