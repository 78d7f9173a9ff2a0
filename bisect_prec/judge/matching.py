"""Outputs whose rows are a set, such as detections, put in the reference's order."""

import numpy as np

from ..base.numerics.error import are_real, as_tensor, distances
from ..base.numerics.formats import Array
from ..errors import InputError
from ..graph.model import Values

# Matching takes memory by the square of this, and time by its cube.
MOST_ROWS = 5000


def set_shape(expected: Values) -> tuple[int, ...]:
    """The axes up to the rows, from the output with most axes: [K] for [K, 4], and [N, K] for [N, K, 4]."""
    shape = max((as_tensor(value).shape for value in expected.values()), key=len, default=())
    return shape if shape[:1] == (1,) and len(shape) == 2 and len(expected) == 1 else shape[: max(len(shape) - 1, 1)]


@np.errstate(all="ignore")
def may_be_reordered(outputs: Values, expected: Values) -> bool:
    """A quick test, before the slow matching: sorting each column must remove most of some output's error."""
    axis = len(set_shape(expected)) - 1
    for name, value in expected.items():
        got, wanted = as_tensor(outputs[name]), as_tensor(value)
        if got.shape == wanted.shape and got.ndim > axis:
            apart = [
                distances(a, b) if are_real(a, b) else a != b
                for a, b in ((got, wanted), (np.sort(got, axis), np.sort(wanted, axis)))
            ]
            if apart[1].max(initial=0) < apart[0].max(initial=0) / 4:
                return True
    return False


def matched(outputs: Values, expected: Values) -> Values:
    """All the outputs that have those rows move together, so that a score stays with its box."""
    from scipy.optimize import linear_sum_assignment

    leading = set_shape(expected)
    pairs = {name: (as_tensor(outputs[name]), as_tensor(wanted)) for name, wanted in expected.items()}
    pairs = {
        name: (got.reshape(-1, leading[-1], got.size // np.prod(leading)), wanted)
        for name, (got, wanted) in pairs.items()
        if got.shape == wanted.shape and leading and got.shape[: len(leading)] == leading and got.size
    }
    if not pairs:
        return outputs
    if leading[-1] > MOST_ROWS:
        raise InputError(f"--unordered matches up to {MOST_ROWS:,} rows, and there are {leading[-1]:,}. Leave it out.")
    orders = []
    for sample in range(int(np.prod(leading[:-1]))):
        costs = sum(_costs(got[sample], wanted.reshape(got.shape)[sample]) for got, wanted in pairs.values())
        orders.append(linear_sum_assignment(costs)[1])
    order = np.array(orders)[:, :, None]
    return outputs | {n: np.take_along_axis(got, order, 1).reshape(wanted.shape) for n, (got, wanted) in pairs.items()}


@np.errstate(all="ignore")
def _costs(got: Array, wanted: Array) -> Array:
    """For each wanted row and each row given: their squared distance, with each column at its own scale."""
    from scipy.spatial.distance import cdist

    if not are_real(got, wanted):
        # Another label costs as much as a small move, so that a changed one is shown at its own box.
        return np.asarray(0.01 * (wanted[:, None] != got[None]).sum(2))
    got, wanted = (np.clip(np.nan_to_num(x.astype(np.float64), nan=1e100), -1e100, 1e100) for x in (got, wanted))
    sizes = np.abs(wanted).max(0)
    sizes[sizes == 0] = 1
    return np.asarray(np.minimum(cdist(wanted / sizes, got / sizes, "sqeuclidean"), 1e6))
