"""Inputs whose declared type loses too much of the data. No wider arithmetic can help then."""

import numpy as np

from ...base.numerics.formats import is_float
from ...graph.types import FLOAT_TYPES
from ..case import IN_FLOAT64, Case

# With more, they are tried only all together.
_MOST_TRIED = 32


@np.errstate(all="ignore")
def lossy_inputs(case: Case) -> tuple[str, ...]:
    feeds = case.batch.feeds
    formats = {name: FLOAT_TYPES.get(case.model.types[name]) for name, x in feeds.items() if is_float(x)}
    rounded = {name: fmt.round(feeds[name]) for name, fmt in formats.items() if fmt}
    changed = [name for name, x in rounded.items() if not np.array_equal(x, feeds[name], equal_nan=True)]

    def fail(*names: str) -> bool:
        return case.run(IN_FLOAT64, case.start(feeds | {name: rounded[name] for name in names})).fails

    if not (changed and fail(*changed)):
        return ()
    return tuple([name for name in changed if 1 < len(changed) <= _MOST_TRIED and fail(name)] or changed)
