"""The Judge's rules in plain numpy. A repro's script gets the source of those that it needs.

Each says whether an output fails: as a whole, or element by element.
"""

from typing import Any

import numpy as np


def elementwise(got: Any, expected: Any, rtol: float, atol: float) -> Any:
    return ~np.isclose(got, expected, rtol, atol, equal_nan=True)


def l2(got: Any, expected: Any, limit: float, size: float | None = None) -> Any:
    """With a size, each error is relative to its own element plus that."""
    errors = np.where(np.isclose(got, expected, 0, 0, equal_nan=True), 0, got - expected)
    finite = np.where(np.isfinite(expected), abs(expected), 0)
    if size is None:
        return not np.linalg.norm(errors) <= limit * np.linalg.norm(finite)
    return not np.linalg.norm(errors / (finite + size)) <= limit * errors.size**0.5


def cosine(got: Any, expected: Any, limit: float) -> Any:
    return not np.vdot(got, expected) >= limit * np.linalg.norm(got) * np.linalg.norm(expected)


def top1(got: Any, expected: Any, limit: float) -> Any:
    is_clear = ~np.isnan(got).any(-1) & ((got == np.inf).sum(-1) <= 1)
    return np.mean(is_clear & (got.argmax(-1) == expected.argmax(-1))) < limit


def kl(got: Any, expected: Any, limit: float) -> Any:
    given, wanted = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (got, expected))
    return not np.where(np.exp(wanted) == 0, 0, np.exp(wanted) * (wanted - given)).sum(-1).mean() <= limit


def quantile(got: Any, expected: Any, limit: float, ranks: Any) -> Any:
    """`ranks` holds each column's values in the whole data."""
    low, high = (x.reshape(-1, 1, ranks.shape[1]) for x in (np.minimum(got, expected), np.maximum(got, expected)))
    return (((low < ranks) & (ranks < high)).mean(1) > limit).reshape(got.shape) | ~np.isfinite(got)


def default(got: Any, expected: Any, *allowed: Any) -> Any:
    """`allowed` comes in pairs: some elements, and the most that their squared errors may add up to in the
    whole table, in each row, or in each column."""
    errors = np.where(np.isclose(got, expected, 0, 0, equal_nan=True), 0, got - expected)
    wrong = ~np.isfinite(errors)
    for live, most in zip(allowed[::2], allowed[1::2], strict=True):
        squares = np.where(live, errors.reshape(live.shape) ** 2, 0)
        over = squares.sum(tuple(axis for axis in range(3) if most.shape[axis] == 1), keepdims=True) > most
        wrong |= (over & (squares > 0)).reshape(errors.shape)
    return wrong
