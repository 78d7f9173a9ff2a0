"""Seeded random calls, for comparison with onnxruntime.

A family is a function that draws one call which onnxruntime runs. Where its kernel departs from the
specification, a comment says how, and the family leaves that combination out.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .single_node import Call


class Draw:
    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def pick(self, *options: Any) -> Any:
        return options[self.rng.integers(len(options))]

    def integer(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high + 1))

    def ints(self, count: int, low: int, high: int) -> list[int]:
        return self.rng.integers(low, high + 1, count).tolist()

    def normal(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32)

    def uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def maybe(self, value: Any) -> Any:
        return self.pick(None, value)


FAMILIES: list[Callable[[Draw], Call]] = []


def family(function: Callable[[Draw], Call]) -> Callable[[Draw], Call]:
    FAMILIES.append(function)
    return function
