"""Whether the first axis is a batch of independent samples."""

import numpy as np

from ...base import thresholds
from ...base.numerics.error import as_tensor, deviation
from ...base.numerics.formats import Array, is_float
from ...errors import NodeError
from ...judge.elementwise import size_at_scale
from ..case import IN_FLOAT64, Case


def independent_rows(case: Case) -> int | None:
    """How many rows the batch has, or None if the model mixes them or has none.

    Half of the rows are moved, and the others replaced. Each moved row must give the same result.
    """
    feeds, expected = case.batch.feeds, case.judged
    rows = case.batch.rows_of(expected)
    if rows is None or rows < 2:
        return rows
    kept = np.arange(1, rows, 2)
    for disturb in (True, False):
        shuffled = feeds | {name: _shuffled(feeds[name], kept, disturb) for name in case.batch.inputs_with(rows)}
        try:
            outputs = case.start(shuffled).finish(case.rule(IN_FLOAT64))
        except NodeError:  # the disturbed values were indices
            continue
        tolerance = (
            thresholds.ROW_UNCHANGED_IN_FLOAT32 if case.emulation.reference.unchecked else thresholds.ROW_UNCHANGED
        )
        same = (
            _moved_with(
                as_tensor(outputs[name]), as_tensor(expected[name]), kept, tolerance, case.target.scales.terms.get(name)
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
        others = np.delete(np.arange(len(values)), kept - 1)
        signs = np.resize([1.0, -1.0], len(others)).reshape(-1, *[1] * (values.ndim - 1))
        result[others] = result[others] * 3 * signs + 1
    return result


def _moved_with(got: Array, expected: Array, kept: Array, tolerance: float, scale: float | None) -> bool:
    if got.shape != expected.shape:
        return False
    size = size_at_scale(expected, scale) if is_float(expected) else 1.0
    return deviation(got[kept - 1], expected[kept], size).error <= tolerance
