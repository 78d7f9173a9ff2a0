"""A small set of nodes to keep wide, over a function that gives a set's error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...errors import Cancelled
from .budget import OutOfBudget
from .subset import minimize

Unit = frozenset[str]

# The share of the tolerance that a result may use: with the faults cured, and where noise is bought down.
# The worst element of noise moves by about a third from one draw to the next.
MARGIN, NOISE_MARGIN = 0.85, 0.7
# Dropping nodes one by one from a larger set against noise would only fit luck.
_FEW_UNITS = 12


class Level(NamedTuple):
    """More units to keep, on top of the levels before."""

    units: tuple[Unit, ...]
    left: float
    """The share of the noise that is expected to remain. Zero if it is unknown."""


@dataclass
class Kept:
    nodes: Unit | None = None
    """None if no set was found."""
    finished: bool = True
    curve: list[tuple[Unit, float]] = field(default_factory=list)
    """The sets that were tried against noise, with their errors."""


def search_keep(
    cures: Sequence[Unit], levels: Callable[[Unit], Sequence[Level]], ratio: Callable[[Unit, float], float]
) -> Kept:
    """Cure the faults, buy the noise down if that is not enough, and drop what is then needless.

    `ratio` may stop early once it is over the limit that it is given. Widening can make things worse, so every
    set that is returned was tried. If `ratio` is stopped, the best set so far is returned.
    """
    kept, limit = Kept(), MARGIN

    def error(units: Sequence[Unit]) -> float:
        nodes = Unit().union(*units)
        found = ratio(nodes, limit)
        if found <= limit and (kept.nodes is None or len(nodes) < len(kept.nodes)):
            kept.nodes = nodes
        return found

    try:
        units, fixed = list(cures), list[Unit]()
        if error(units) > limit:
            cured, limit = Unit().union(*units), NOISE_MARGIN
            steps = levels(cured)
            kept.curve.append((cured, error(units)))
            more = _climb(units, steps, error, limit, kept)
            if more is None:
                # No set has room to spare, so take the first that comes near the best.
                limit = min(1.1 * min(found for _, found in kept.curve), 1.0)
                more = [] if error(units) <= limit else _climb(units, steps, error, limit, kept)
            if more is None:
                return kept
            singles = [Unit([name]) for unit in more for name in sorted(unit - cured)]
            units, fixed = ([*units, *singles], []) if len(more) <= _FEW_UNITS else (units, more)
        minimize(units, lambda rest: error([*rest, *fixed]) <= limit)
    except (OutOfBudget, Cancelled, KeyboardInterrupt) as stop:
        if kept.nodes is None and not isinstance(stop, OutOfBudget):
            raise
        kept.finished = False
        if kept.nodes is None:
            # A set without room to spare is better than none.
            passing = [(found, nodes) for nodes, found in kept.curve if found <= 1]
            kept.nodes = min(passing, key=lambda pair: pair[0])[1] if passing else None
    return kept


def _climb(
    cures: list[Unit], levels: Sequence[Level], error: Callable[[Sequence[Unit]], float], limit: float, kept: Kept
) -> list[Unit] | None:
    """The first level that passes. One that is expected to be far from it is not run."""
    units: list[Unit] = []
    last_error, last_left = kept.curve[0][1], 1.0
    for level in levels:
        units += level.units
        if level is not levels[-1] and last_error * level.left > 3 * limit * last_left and last_error < float("inf"):
            continue
        last_error, last_left = error([*cures, *units]), level.left
        point = Unit().union(*cures, *units), last_error
        kept.curve = sorted({**dict(kept.curve), point[0]: point[1]}.items(), key=lambda pair: len(pair[0]))
        if last_error <= limit:
            return units
    return None
