"""Files timed side by side, on the calls that their user spends most time in."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...backends.provider.host import timings
from ...base.child import Raised
from .trials import Trials

_MOST_CALLS = 8


class Speed(NamedTuple):
    seconds: float
    """The median, for one call."""
    low: float
    high: float
    """The middle half of the rounds had between these multiples of the first file's speed."""


def speeds(trials: Trials, paths: Sequence[Path]) -> list[Speed]:
    """The calls are those that the last file gets. Empty if a file cannot be timed."""
    calls = trials.calls_to(paths[-1])
    if not calls:
        return []
    # A decoder reads its prompt once, and then makes token after token with the part that runs last.
    part = calls[-1][0]
    feeds = [feeds for own, feeds in calls[1:] or calls if own is part]
    spread = feeds[:: -(-len(feeds) // _MOST_CALLS)]
    backend, sources = trials.backend, [trials.stored(path, part) for path in paths]
    try:
        rounds = np.array(timings(backend.child, backend.deployment, sources, spread))
    except Raised:
        return []
    return [Speed(float(np.median(own)), *np.quantile(rounds[0] / own, [0.25, 0.75]).tolist()) for own in rounds]
