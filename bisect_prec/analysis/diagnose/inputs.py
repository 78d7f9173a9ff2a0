"""Inputs whose declared type loses too much of the data. No wider arithmetic can help then."""

import numpy as np

from ...base.numerics.formats import is_float
from ...graph.declared import as_declared
from ..case import IN_FLOAT64, Case

# With more, they are tried only all together.
_MOST_TRIED = 32


@np.errstate(all="ignore")
def lossy_inputs(case: Case) -> tuple[str, ...]:
    feeds = case.batch.feeds
    rounded = as_declared({name: x for name, x in feeds.items() if is_float(x)}, case.model)
    changed = [name for name, x in rounded.items() if not np.array_equal(x, feeds[name], equal_nan=True)]

    def fail(*names: str) -> bool:
        return case.run(IN_FLOAT64, case.start(feeds | {name: rounded[name] for name in names})).fails

    if not (changed and fail(*changed)):
        return ()
    return tuple([name for name in changed if 1 < len(changed) <= _MOST_TRIED and fail(name)] or changed)
