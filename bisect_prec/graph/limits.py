"""Bounds on what a model may ask for, so that a damaged or hostile one ends with a message."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import InputError
from ..settings import Settings


@dataclass(frozen=True)
class Limits:
    max_elements: float = Settings.max_elements
    max_iterations: float = Settings.max_iterations
    max_depth: int = Settings.max_depth


class LimitError(InputError):
    """A limit was passed. The message names the flag that raises it."""


def check_elements(count: float, limits: Limits, what: str) -> None:
    if count > limits.max_elements:
        raise LimitError(
            f"{what} would hold {count:,.0f} elements, over the limit of {limits.max_elements:,}. "
            "If that is intended, raise it with --max-elements."
        )


def _product(dims: Any) -> float:
    return math.prod(float(dim) for dim in np.ravel(dims))


def _broadcast(*shapes: Sequence[int]) -> float:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return _product([0 if 0 in dims else max(dims) for dims in zip(*padded, strict=True)])


def _resized(x: Any, *rest: Any, **_: Any) -> float:
    target = next(value for value in reversed(rest) if value is not None and value.size)
    return _product(target) * (1 if target.dtype.kind == "i" else x.size)


def _padded(x: Any, pads: Any = None, *_: Any, **attributes: Any) -> float:
    amounts = np.reshape(attributes["pads"] if pads is None else pads, (2, -1)).sum(0, dtype=float)
    return _product(amounts + x.shape) if len(amounts) == x.ndim else _product(amounts + 1)


_BROADCASTING = "Add Sub Mul Div Pow Mod Min Max Sum Mean Where Equal Less Greater And Or Xor PRelu"

# The output size of each operator that can make a huge tensor from small ones.
_OUTPUT_SIZE: dict[str, Callable[..., float]] = {
    "ConstantOfShape": lambda shape, **_: _product(shape),
    "Expand": lambda x, shape: _broadcast(x.shape, shape.tolist()),
    "Tile": lambda x, repeats: x.size * _product(repeats),
    "Range": lambda start, limit, delta, **_: (limit.item() - start.item()) / delta.item(),
    "OneHot": lambda indices, depth, _, **__: indices.size * _product(depth),
    "Gather": lambda x, indices, axis=0: x.size / x.shape[axis] * indices.size,
    "MatMul": lambda a, b: _broadcast(a.shape[:-2], b.shape[:-2]) * a.shape[-2] * b.shape[-1] * (b.ndim > 1),
    "Resize": _resized,
    "Upsample": _resized,
    "Pad": _padded,
    **dict.fromkeys(("RandomNormal", "RandomUniform"), lambda shape, **_: _product(shape)),
    **dict.fromkeys(("HannWindow", "HammingWindow", "BlackmanWindow"), lambda length, **_: _product(length)),
    **dict.fromkeys(
        _BROADCASTING.split(),
        lambda *xs, **_: _broadcast(*(x.shape for x in xs)) if math.prod(x.size for x in xs) > 1000 else 0,
    ),
}


def expected_elements(op: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> float:
    """The size of a node's output before it is allocated, or 0 where that needs no check."""
    if op not in _OUTPUT_SIZE:
        return 0
    try:
        return _OUTPUT_SIZE[op](*inputs, **attributes)
    except (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError):
        return 0  # malformed inputs: the operator itself says what is wrong with them
