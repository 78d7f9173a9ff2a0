"""Matrix products and determinants."""

import math

import numpy as np

from bisect_prec.numerics.formats import is_float, widen
from bisect_prec.reference.ops.common import product_terms
from bisect_prec.reference.registry import Array, operator

_WIDENED_AT_ONCE = 1 << 19


def for_blas(x: Array) -> Array:
    """A matrix or stack that BLAS accepts. On other strides numpy may fall back on a plain loop."""
    if x.ndim < 2 or (x.itemsize in x.strides[-2:] and min(x.strides[-2:]) > 0):
        return x
    return np.ascontiguousarray(x)


@operator("MatMul", widen=False, terms=product_terms)
def matmul(a: Array, b: Array) -> Array:
    if a.ndim > 2 and b.ndim == 2:
        # One large product reads the weights once, where numpy would read them for each sample.
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return matmul(rows, b).reshape(*a.shape[:-1], b.shape[1])
    a = for_blas(widen(a))
    if b.ndim == 2 and b.dtype != np.float64 and b.size > 8 * _WIDENED_AT_ONCE:
        # A vocabulary-sized weight is widened a few columns at a time, and never held whole in float64.
        step = max(_WIDENED_AT_ONCE // len(b), 256)
        return np.concatenate([a @ widen(b[:, start : start + step]) for start in range(0, b.shape[1], step)], -1)
    return a @ for_blas(widen(b))


@operator("Gemm", widen=False, terms=product_terms)
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    result = matmul(a.T if transA else a, b.T if transB else b)
    if alpha != 1:
        result = alpha * result
    # As in BLAS, beta = 0 means that C is not read, even if it holds NaN.
    if c is not None and beta != 0:
        result = result + np.broadcast_to(c if beta == 1 else beta * widen(c), result.shape)
    return result if is_float(a) else result.astype(a.dtype)


def _einsum_terms(result: Array, *operands: Array, equation: str) -> int:
    """The lengths of the axes whose letters the result lacks."""
    given, arrow, kept = equation.replace(" ", "").partition("->")
    lengths: dict[str, int] = {}
    for letters, x in zip(given.split(","), operands, strict=True):
        head, _, tail = letters.partition("...")
        lengths.update([*zip(head, x.shape, strict=False), *zip(tail[::-1], x.shape[::-1], strict=False)])
    return math.prod(n for letter, n in lengths.items() if (letter not in kept if arrow else given.count(letter) > 1))


@operator("Einsum", terms=_einsum_terms)
def einsum(*operands: Array, equation: str) -> Array:
    result = np.einsum(equation.replace(" ", ""), *operands, optimize=len(operands) > 1)
    return np.asarray(result, operands[0].dtype)


@operator("Det", traits=["sums"])
def det(x: Array) -> Array:
    # LAPACK can take a NaN pivot for a singular matrix and answer 0.
    return np.where(np.isnan(x).any((-2, -1)), np.nan, np.linalg.det(x))
