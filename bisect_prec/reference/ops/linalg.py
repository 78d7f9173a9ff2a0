"""Matrix products and determinants."""

import itertools
import math

import numpy as np

from bisect_prec.base.numerics.formats import as_wider, is_float, widen
from bisect_prec.base.numerics.parallel import PART, leading_parts, on_all_cores
from bisect_prec.base.numerics.products import LEAST_TILED, multiplied
from bisect_prec.reference.ops.common import product_terms
from bisect_prec.reference.registry import Array, operator

# In multiplications: less is not worth a second thread.
_SMALL = 1 << 22
_WIDE = 512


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
    if is_float(a) and b.ndim == 2 and b.size >= max(a.size, LEAST_TILED):
        return multiplied(a, b, as_wider)
    if min(a.ndim, b.ndim) < 2 or a.dtype != np.float64 or max(a.size * b.shape[-1], b.size * a.shape[-2]) < _SMALL:
        return a @ for_blas(widen(b))
    result = np.empty((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))
    multiply_into(a, b, result)
    return result


def multiply_into(a: Array, b: Array, out: Array) -> None:
    """In tiles, on all cores."""
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    b = for_blas(as_wider(b, out.dtype))
    # Each tile packs the other matrix again, which must cost little beside the product.
    least = max(PART // max(depth, 1), 64, min(4 * rows, 4 * columns, _WIDE))
    if out.ndim > 2:
        a, b = (np.broadcast_to(x, (*out.shape[:-2], *x.shape[-2:])) for x in (a, b))
    length = max(rows, columns)
    count = 1 if rows * depth * columns < _SMALL else 2 * math.ceil(length / least / 2)
    cuts = [slice(length * i // count, length * (i + 1) // count) for i in range(count)]

    def fill(tile: tuple[tuple[slice, ...], slice]) -> None:
        stack, cut = tile
        if rows > columns:
            np.matmul(a[stack][..., cut, :], b[stack], out=out[stack][..., cut, :])
        else:
            np.matmul(a[stack], b[stack][..., cut], out=out[stack][..., cut])

    stacks = leading_parts((*out.shape, depth), whole=3, size=_SMALL)
    on_all_cores(fill, itertools.product(stacks, cuts))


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
