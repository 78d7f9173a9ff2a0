"""The smallest quantised model for a goal, or the best for a size, over functions that write one and judge it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...report import MetricResult
from .effects import Effects
from .grids import FLOAT, Grid
from .layers import Layer
from .recipe import Cure, Recipe

# A cure may cost some speed, so it must take this much off the error.
_GAIN = 0.05
# No probe is spent on saving less than this share of the file.
_CLOSE = 0.015
_GUESSES = 4


class Result(NamedTuple):
    ratio: float
    l2: float
    bytes: int
    reading: MetricResult | None = None

    def is_like(self, other: "Result") -> bool:
        is_close = math.isclose(self.ratio, other.ratio, rel_tol=_GAIN) and (self.ratio > 1) == (other.ratio > 1)
        return is_close and math.isclose(self.bytes, other.bytes, rel_tol=_CLOSE)


Probe = Callable[[Recipe], Result]


class Rung(NamedTuple):
    recipe: Recipe
    noise: float
    """The squared error that is expected to remain."""
    bytes: int
    """Of the layers."""


def cured(recipe: Recipe, cures: Iterable[Cure], probe: Probe, goal: float) -> Recipe:
    """With each cure that helps, until the goal is met."""
    for cure in cures:
        if (before := probe(recipe)).ratio <= goal:
            break
        after = probe(other := cure(recipe))
        by_l2 = after.ratio <= before.ratio and after.l2 < (1 - _GAIN) * before.l2
        recipe = other if by_l2 or after.ratio < (1 - _GAIN) * before.ratio else recipe
    return recipe


def without_needless_cures(best: Recipe, plain: Recipe, probe: Probe) -> Recipe:
    """Fewer bits and clipped ranges cure a few layers. Once those are left out, they only harm the others."""
    for undone in {"reduce_range": plain.reduce_range}, {"calibration": plain.calibration}:
        other = replace(best, **undone)
        best = other if probe(other).ratio < (1 - _GAIN) * probe(best).ratio else best
    return replace(best, grids=plain.grids)


def coarsest(recipe: Recipe, layers: Sequence[Layer], effects: Effects) -> Recipe:
    """With every layer on its smallest grid."""

    def smallest(layer: Layer) -> Grid:
        return min(layer.grids[:-1], key=lambda grid: (layer.bytes_on(grid), effects.get((layer.weight, grid), 0)))

    return _with_grids(recipe, {layer: smallest(layer) for layer in layers})


def _with_grids(recipe: Recipe, grids: dict[Layer, Grid]) -> Recipe:
    return replace(recipe, grids=frozenset((x.weight, grid) for x, grid in grids.items() if grid != x.grids[0]))


class _Step(NamedTuple):
    gain_per_byte: float
    grid: Grid
    bytes: int


def ladder(
    recipe: Recipe, layers: Sequence[Layer], effects: Effects, least: float, room: float = math.inf
) -> list[Rung]:
    """Each rung gives one layer a finer grid: the change that removes most noise for each byte.

    At `least` so many elements stay quantised, and no more than `room` bytes are added.
    """
    grids = {layer: layer.grid_in(recipe) for layer in layers}
    spare = sum(layer.elements for layer in layers if grids[layer] != FLOAT) - least

    def steps_of(layer: Layer) -> list[_Step]:
        """The best comes last."""
        now, steps = grids[layer], []
        for grid in layer.grids:
            gain = effects.get((layer.weight, now), 0.0) - effects.get((layer.weight, grid), 0.0)
            cost = layer.bytes_on(grid) - layer.bytes_on(now)
            if gain > 0 or grid == FLOAT != now:
                steps.append(_Step(gain / max(cost, 1), grid, cost))
        return sorted(steps)

    def rung() -> Rung:
        noise = sum(effects.get((layer.weight, grid), 0.0) for layer, grid in grids.items())
        return Rung(_with_grids(recipe, grids), noise, sum(layer.bytes_on(grid) for layer, grid in grids.items()))

    rungs, steps = [rung()], {layer: steps_of(layer) for layer in layers}
    while open_layers := [layer for layer in layers if steps[layer]]:
        layer = max(open_layers, key=lambda layer: steps[layer][-1].gain_per_byte)
        step = steps[layer].pop()
        if step.bytes > room or (step.grid == FLOAT and layer.elements > spare):
            continue
        if step.grid == FLOAT:
            spare -= layer.elements
        grids[layer], room = step.grid, room - step.bytes
        steps[layer] = steps_of(layer)
        rungs.append(rung())
    return rungs


def highest_within(rungs: Sequence[Rung], size: Callable[[Recipe], int], most: int, overhead: int) -> Rung | None:
    """By the real sizes of few files. `overhead` is a first guess of what a file holds besides its layers."""
    low, high = -1, len(rungs)
    while high - low > 1 and rungs[low + 1].bytes + overhead <= (1 + _CLOSE) * most:
        guess = max((x for x in range(low + 1, high) if rungs[x].bytes + overhead <= most), default=low + 1)
        real = size(rungs[guess].recipe)
        overhead = real - rungs[guess].bytes
        low, high = (guess, high) if 0 < real <= most else (low, guess)
    return rungs[low] if low >= 0 else None


def climb(rungs: Sequence[Rung], probe: Probe, goal: float) -> None:
    """Probe until the lowest rung that meets the goal is known, to within a few bytes."""
    if probe(rungs[0].recipe).ratio <= goal:
        return
    low, high, count = 0, len(rungs), 0
    close = _CLOSE * probe(rungs[0].recipe).bytes
    while high - low > 1 and (high == len(rungs) or rungs[high].bytes - rungs[low + 1].bytes > close):
        if high == len(rungs):
            # Each miss shows that the effects promise too much, so the next guess aims lower.
            guess = _first_under(rungs, low, high, probe, goal * 0.9**count) if count < _GUESSES else high - 1
        else:
            # Every other probe halves the range, in case one layer does the harm that the effects spread.
            guess = _first_under(rungs, low, high, probe, goal) if count % 2 else (low + high) // 2
        # Rungs that cost next to nothing come along.
        while guess + 1 < high and rungs[guess + 1].bytes - rungs[low + 1].bytes <= close / 2:
            guess += 1
        low, high = (low, guess) if probe(rungs[guess].recipe).ratio <= goal else (guess, high)
        count += 1


def _first_under(rungs: Sequence[Rung], low: int, high: int, probe: Probe, goal: float) -> int:
    """The squared ratio is taken to be linear in the noise, between the two ends."""
    top, bottom, floor = min(probe(rungs[low].recipe).ratio, 1e100) ** 2, 0.0, 0.0
    if high < len(rungs):
        bottom, floor = probe(rungs[high].recipe).ratio ** 2, rungs[high].noise
    if math.isinf(probe(rungs[low].recipe).ratio) or rungs[low].noise <= floor:
        return (low + high) // 2
    wanted = floor + (rungs[low].noise - floor) * (goal**2 - bottom) / (top - bottom)
    return next((place for place in range(low + 1, high) if rungs[place].noise <= wanted), high - 1)
