"""Whether the first axis is a batch of independent samples."""

import numpy as np

from ..errors import NodeError
from ..experiment import Case
from ..graph.evaluate import Run
from ..graph.model import Values
from ..judge.elementwise import size_at_scale
from ..numerics.error import as_tensor, deviation
from ..numerics.formats import Array, is_float

# Far above float64's noise, and low enough to see one row's share of a mean over a million.
_UNCHANGED = 1e-9


def shared_rows(feeds: Values, outputs: Values) -> int | None:
    """The length of the first axis, if all outputs and at least one input agree on it."""
    lengths = {as_tensor(value).shape[:1] for value in outputs.values()}
    if len(lengths) != 1 or not (length := lengths.pop()):
        return None
    return length[0] if batched_inputs(feeds, length[0]) else None


def batched_inputs(feeds: Values, rows: int) -> list[str]:
    return [name for name, value in feeds.items() if isinstance(value, np.ndarray) and value.shape[:1] == (rows,)]


def independent_rows(case: Case) -> int | None:
    """How many rows the batch has, or None if the model mixes them or has none.

    Half of the rows are moved, and the others replaced. Each moved row must give the same result.
    """
    feeds, expected = case.batch.feeds, case.judged
    rows = shared_rows(feeds, expected)
    if rows is None or rows < 2:
        return rows
    kept = np.arange(1, rows, 2)
    for disturb in (True, False):
        shuffled = feeds | {name: _shuffled(feeds[name], kept, disturb) for name in batched_inputs(feeds, rows)}
        try:
            outputs = Run(case.model, shuffled, usual_trips=case.usual_trips).finish(case.in_float64)
        except NodeError:  # the disturbed values were indices
            continue
        tolerance = 1e-4 if case.bench.unchecked else _UNCHANGED
        same = (
            _moved_with(
                as_tensor(outputs[name]), as_tensor(expected[name]), kept, tolerance, case.scales.terms.get(name)
            )
            for name in expected
        )
        return rows if all(same) else None
    return None


def _shuffled(values: Array, kept: Array, disturb: bool) -> Array:
    """The kept rows move up one place, and altered copies of them fill the other places."""
    result = values[np.resize(np.repeat(kept, 2), len(values))]
    if disturb and is_float(result):
        result = result.astype(np.float64)
        others = np.setdiff1d(np.arange(len(values)), kept - 1)
        signs = np.resize([1.0, -1.0], len(others)).reshape(-1, *[1] * (values.ndim - 1))
        result[others] = result[others] * 3 * signs + 1
    return result


def _moved_with(got: Array, expected: Array, kept: Array, tolerance: float, scale: float | None) -> bool:
    if got.shape != expected.shape:
        return False
    size = size_at_scale(expected, scale) if is_float(expected) else 1.0
    return deviation(got[kept - 1], expected[kept], size).error <= tolerance
