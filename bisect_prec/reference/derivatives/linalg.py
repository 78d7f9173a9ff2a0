"""Matrix products, determinants, inverses and distances."""

import math
import string
from collections.abc import Callable
from functools import partial

import numpy as np

from ...base.numerics.products import multiplied
from ...errors import Unsupported
from ..ops.linalg import for_blas, multiply_into
from ..registry import MICROSOFT, Array
from .rules import EVERY, Backward, BySlot, Linear, Point, derivative, finite

# A larger weight is converted a tile at a time, for each product.
CONVERTED_WHOLE = 1 << 18


def _rows(x: Array) -> Array:
    return for_blas(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))


def _times_matrix(w: Array, g: Array) -> Array:
    # One large product reads the weights once, where numpy would read them for each sample.
    rows = _rows(g)
    result = np.empty((len(rows), w.shape[1]), np.result_type(g, w))
    multiply_into(rows, w, result)
    return result.reshape(*g.shape[:-1], w.shape[1])


def _by_left(at: Point, b: Array) -> Linear:
    """g b^T"""
    if b.ndim > 2:
        transposed = for_blas(at.real(b)).swapaxes(-1, -2)
        return lambda g: for_blas(g) @ transposed
    if b.size <= CONVERTED_WHOLE:
        return partial(_times_matrix, for_blas(at.real(b)).T)
    return lambda g: multiplied(g, b.T, at.real)


def _by_right(at: Point, a: Array, b: Array) -> Linear:
    """a^T g"""
    if b.ndim == 2:
        rows = _rows(at.real(a))
        return lambda g: rows.T @ for_blas(g.reshape(*g.shape[: g.ndim - a.ndim], len(rows), g.shape[-1]))
    transposed = for_blas(at.real(a)).swapaxes(-1, -2)
    return lambda g: transposed @ for_blas(g)


@derivative("MatMul", slots=(0, 1), convert=False, stacks=True)
def matmul(at: Point, a: Array, b: Array) -> Callable[[Array], BySlot]:
    if b.ndim == 1:
        by_column = matmul(at, a, b[:, None])
        return lambda g: {slot: h[..., 0] if slot else h for slot, h in by_column(g[..., None]).items()}
    if a.ndim == 1:
        by_row = matmul(at, a[None], b)
        return lambda g: by_row(g[..., None, :])
    return at.each(lambda: _by_left(at, b), lambda: _by_right(at, a, b))


@derivative("Gemm", slots=(0, 1, 2), convert=False, stacks=True)
def gemm(
    at: Point,
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Callable[[Array], BySlot]:
    product = matmul(at, a.T if transA else a, b.T if transB else b)

    def backward(g: Array) -> BySlot:
        found = product(g if alpha == 1 else alpha * g)
        found = {slot: h.mT if (transA, transB)[slot] else h for slot, h in found.items()}
        return found | ({2: beta * g} if 2 in at.wanted else {})

    return backward


def _subscripts(equation: str, operands: tuple[Array, ...]) -> tuple[list[str], str]:
    """Those of each operand and of the result, with a letter for every axis."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    terms = left.split(",")
    hidden = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    named = [term.replace("...", spare[len(spare) - count :]) for term, count in zip(terms, hidden, strict=True)]
    return named, result.replace("...", spare)


@derivative("Einsum", slots=EVERY, convert=False)
def einsum(at: Point, *operands: Array, equation: str) -> Backward:
    terms, result = _subscripts(equation, operands)

    def by_operand(slot: int) -> Linear:
        # The operand and the result change places. An axis that only the operand has is broadcast.
        own, others = terms[slot], [i for i in range(len(terms)) if i != slot]
        if len(set(own)) < len(own):
            raise Unsupported("a diagonal")
        sources, factors = ",".join([result, *(terms[i] for i in others)]), [at.real(operands[i]) for i in others]
        swapped = f"{sources}->{''.join(letter for letter in own if letter in sources)}"
        alone = [axis for axis, letter in enumerate(own) if letter not in sources]
        return lambda g: np.expand_dims(np.einsum(swapped, g, *factors, optimize=bool(factors)), alone)

    return at.each(*(partial(by_operand, slot) for slot in range(len(operands))))


def _inverse_transposed(x: Array) -> Array:
    try:
        return finite(np.linalg.inv(x).swapaxes(-1, -2))
    except np.linalg.LinAlgError as error:
        raise Unsupported("a singular matrix") from error


@derivative("Det")
def det(at: Point, x: Array) -> Linear:
    # det(x) x^-T
    scale = at.times(np.linalg.det(x)[..., None, None] * _inverse_transposed(x))
    return lambda g: scale(g[..., None, None])


@derivative("Inverse", domain=MICROSOFT)
def inverse(at: Point, x: Array) -> Linear:
    y = _inverse_transposed(x)
    return lambda g: -y @ g @ y


@derivative("CDist", domain=MICROSOFT, slots=(0, 1))
def pairwise_distances(at: Point, a: Array, b: Array, *, metric: str) -> Backward:
    # By a_i, |a_i - b_j|^2 has the slope 2 (a_i - b_j), and the distance has (a_i - b_j) / distance.
    weigh = at.times(2 if metric == "sqeuclidean" else 1 / at.compute()[0])
    # Distances do not depend on the origin, and one among the points keeps the difference from cancelling.
    a, b = a - b.mean(0), b - b.mean(0)
    backward = at.each(
        lambda: lambda w: w.sum(1)[:, None] * a - w @ b, lambda: lambda w: w.sum(0)[:, None] * b - w.T @ a
    )
    return lambda g: backward(weigh(g))
