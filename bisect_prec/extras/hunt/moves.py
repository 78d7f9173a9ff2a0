"""Random moves of an input inside its ranges, for a search that keeps whichever makes the error worse.

Rounding error has no useful derivative, so the moves are blind. Each has a fault that it leads to.
"""

import math

import numpy as np

from ...base.numerics.formats import Array
from ...data.generate import InputSpace
from ...graph.model import Values

Rng = np.random.Generator


def _nudge(values: Array, low: float, high: float, rng: Rng) -> Array:
    """Towards an unlucky rounding, a threshold or a pole, with steps of every size."""
    step = (high - low) * 10 ** rng.uniform(-5, -0.5)
    return values + step * rng.standard_normal(len(values))


def _redraw(values: Array, low: float, high: float, rng: Rng) -> Array:
    return rng.uniform(low, high, len(values))


def _spread(values: Array, low: float, high: float, rng: Rng) -> Array:
    """Towards overflow."""
    middle = low / 2 + high / 2
    return middle + (values - middle) * 10 ** rng.uniform(0, 1)


def _gather(values: Array, low: float, high: float, rng: Rng) -> Array:
    """Towards one value, for cancellation, or towards zero, for underflow."""
    target = rng.choice([low, high, min(max(low, 0.0), high), rng.choice(values)])
    return target + (values - target) * 10 ** rng.uniform(-4, 0)


_MOVES = (_nudge, _nudge, _redraw, _spread, _gather)


def movable_inputs(space: InputSpace) -> list[str]:
    return [name for name, (low, high) in space.ranges.items() if low < high and 0 not in space.shapes[name]]


def _some_positions(shape: tuple[int, ...], rng: Rng) -> Array:
    """A whole row, plane or tensor, since reductions work on those, or else any number of scattered elements."""
    size = math.prod(shape)
    if rng.random() < 0.4:
        block = math.prod(shape[rng.integers(max(len(shape), 1)) :])
        return np.arange(block) + block * int(rng.integers(size // block))
    return rng.choice(size, round(size ** rng.random()), replace=False)


@np.errstate(all="ignore")
def moved(feeds: Values, space: InputSpace, rng: Rng) -> Values:
    """A copy with some elements of one input changed."""
    names = movable_inputs(space)
    name = names[rng.integers(len(names))]
    low, high = space.ranges[name]
    flat = feeds[name].flatten()
    chosen = _some_positions(feeds[name].shape, rng)
    values = np.clip(_MOVES[rng.integers(len(_MOVES))](flat[chosen].astype(np.float64), low, high, rng), low, high)
    stored = (values if space.is_real(name) else np.rint(values)).astype(flat.dtype)
    # Storing a value in the input's type can round it past an end of the range.
    inside = (stored.astype(np.float64) >= low) & (stored.astype(np.float64) <= high)
    flat[chosen[inside]] = stored[inside]
    return feeds | {name: flat.reshape(feeds[name].shape)}
