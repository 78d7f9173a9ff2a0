"""How a repro's script comes to its verdict. It gets the source of what it needs from here, so this is plain numpy.

A check takes a pair and its limits. It returns which elements fail and, if it is pooled, whether the whole does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...base.numerics.formats import Array
from ...judge.metrics.pair import Pair, as_rows

Found = tuple[Array, bool | None]


def wrong_elements(got: Array, expected: Array, rules: Sequence[tuple[Callable[..., Found], Any]]) -> Array:
    """A row fails only if it fails every rule. If all the rules are pooled, there is one answer for the whole."""
    pair = Pair(got, expected)
    found = [check(pair, *limits) for check, limits in rules]
    wholes = [whole for _, whole in found if whole is not None]
    if len(wholes) == len(found) or not all(wholes):
        return np.asarray(all(wholes))
    rows = np.all([as_rows(wrong).any(1) for wrong, _ in found], 0)
    elements = next(wrong for wrong, whole in found if whole is None)
    return np.asarray(as_rows(elements) & rows[:, None]).reshape(got.shape)


def default(pair: Pair, watched: Array, most_zeros: Array, *allowed: Array) -> Found:
    """Only so many of the watched elements of each column may be zero. `allowed` comes in pairs: some elements,
    and the most that their squared errors may add up to in the whole table, in each row, or in each column."""
    zeros = watched & (pair.got.reshape(-1, watched.shape[1]) == 0)
    wrong = np.isinf(pair.distance) | (zeros & (zeros.sum(0) > most_zeros)).reshape(pair.got.shape)
    for live, most in zip(allowed[::2], allowed[1::2], strict=True):
        squares = np.where(live, pair.distance.reshape(live.shape) ** 2, 0)
        over = squares.sum(tuple(axis for axis in range(3) if most.shape[axis] == 1), keepdims=True) > most
        wrong |= (over & (squares > 0)).reshape(wrong.shape)
    return np.asarray(wrong), None
