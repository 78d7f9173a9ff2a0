"""The smallest quantised model that meets a goal, over a function that writes one and judges it."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from .effects import Effects
from .layers import Layer
from .recipe import FLOAT, Cure, Recipe

# A cure may cost some speed, so it must take this much off the error.
_GAIN = 0.05
# No probe is spent on saving less than this share of the file.
_CLOSE = 0.015
_GUESSES = 4


class Result(NamedTuple):
    ratio: float
    l2: float
    bytes: int


Probe = Callable[[Recipe], Result]


class Rung(NamedTuple):
    recipe: Recipe
    noise: float
    """The squared error that is expected to remain."""
    bytes: float
    """Added to those of the first rung."""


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
    return replace(best, raised=plain.raised)


def ladder(recipe: Recipe, layers: Sequence[Layer], effects: Effects, least: float) -> list[Rung]:
    """Each rung gives one more layer its next step up: the one that removes most noise for each byte.

    At `least` so many elements stay quantised.
    """
    bits = {layer: layer.steps[0] for layer in layers}
    spare = sum(layer.elements for layer in layers) - least

    def step_of(layer: Layer) -> tuple[int, float, float]:
        now = bits[layer]
        up = layer.steps[layer.steps.index(now) + 1]
        gain = effects.get((layer.weight, now), 0.0) - effects.get((layer.weight, up), 0.0)
        return up, gain, layer.elements * (up - now) / 8

    def noise() -> float:
        return sum(effects.get((layer.weight, width), 0.0) for layer, width in bits.items())

    rungs = [Rung(recipe, noise(), 0)]
    while True:
        steps = {layer: step_of(layer) for layer in layers if bits[layer] < FLOAT}
        allowed = [layer for layer, (up, _, _) in steps.items() if up < FLOAT or layer.elements <= spare]
        if not allowed:
            return rungs
        layer = max(allowed, key=lambda layer: steps[layer][1] / steps[layer][2])
        bits[layer], _, cost = steps[layer]
        spare -= layer.elements * (bits[layer] == FLOAT)
        recipe = replace(recipe, raised=recipe.raised | {(layer.weight, bits[layer])})
        rungs.append(Rung(recipe, noise(), rungs[-1].bytes + cost))


def climb(rungs: Sequence[Rung], probe: Probe, goal: float) -> None:
    """Probe until the lowest rung that meets the goal is known, to within a few bytes. The first one fails."""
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
