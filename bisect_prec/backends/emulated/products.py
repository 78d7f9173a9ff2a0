"""A large matrix product with a 16-bit accumulator, at about the cost of one float32 product.

Where the roundings of a sum are independent, their effect is noise of a known variance, which is added to the float32
product. The other sums, which can stall, overflow or underflow, are marked, to be added term by term.
"""

import itertools
import math

import numpy as np

from ...base.numerics.formats import Array, Format
from ...reference.formulas import Order

# The running total is looked at after each of so many parts of a sum.
_PARTS = 4
# The root mean square of one rounding's relative error, in unit roundoffs, for values spread evenly in magnitude.
_ONE_ROUNDING = math.sqrt(1 / (8 * math.log(2)))
# Terms lean to one sign from this share on, and are then rounded alike once the total is so many times their size.
_LEANING, _DWARFED = 0.4, 128
_SAMPLED_TERMS = 64


def noisy_product(a: Array, b: Array, fmt: Format, order: Order) -> tuple[Array, Array]:
    """The product, unrounded, and where it cannot be trusted."""
    terms = a.shape[-1]
    total, mean_square, peak = _running_totals(a, b)
    # Adding zero rounds nothing.
    counts = np.minimum(_nonzero(a, -1), _nonzero(b, -2))
    _, lanes, block = order.layout(terms)
    # Each step adds the variance of rounding the total so far. The lanes share the steps, and are then joined.
    roundings = np.maximum(counts - 1, 0) / np.float32(block * lanes) + np.float32(math.log2(lanes))
    spread = np.sqrt(mean_square * roundings) * np.float32(_ONE_ROUNDING * fmt.unit_roundoff)
    is_suspect = _is_suspect(a, b, peak, fmt) & np.isfinite(total)
    return total + np.where(np.isfinite(spread), spread, 0) * _noise(total), is_suspect


def _running_totals(a: Array, b: Array) -> tuple[Array, Array, Array]:
    """The last of them, their mean square by the trapezoid rule, and the largest square."""
    ends = [a.shape[-1] * part // _PARTS for part in range(_PARTS + 1)]
    parts = (a[..., start:stop] @ b[..., start:stop, :] for start, stop in itertools.pairwise(ends))
    total = next(parts)
    square = total * total
    squares, peak = square.copy(), square.copy()
    for part in parts:
        total += part
        np.multiply(total, total, out=square)
        squares += square
        np.maximum(peak, square, out=peak)
    return total, (squares - square / 2) / _PARTS, np.sqrt(peak)


def _is_suspect(a: Array, b: Array, peak: Array, fmt: Format) -> Array:
    terms = a.shape[-1]
    # By Cauchy and Schwarz, no running total is larger.
    bound = (
        np.sqrt(np.einsum("...k,...k", a, a))[..., None] * np.sqrt(np.einsum("...kn,...kn->...n", b, b))[..., None, :]
    )
    may_overflow = bound + peak > 2 * fmt.largest
    may_underflow = (bound > 0) & (bound < terms * fmt.smallest_normal / 16)
    some = slice(None, None, terms // _SAMPLED_TERMS | 1)
    a, b = a[..., some], b[..., some, :]
    leans = (peak > _LEANING * bound) | (_leaning(a, -1) * _leaning(b, -2) > _LEANING)
    may_stall = leans & (peak > _DWARFED * typical_size(a, -1) * typical_size(b, -2))
    return np.asarray(may_overflow | may_underflow | may_stall)


def typical_size(x: Array, axis: int) -> Array:
    """Of the values that are not zero. A mean of roots is hardly moved by a few outliers."""
    return np.square(np.sqrt(np.abs(x)).sum(axis, keepdims=True) / np.maximum(_nonzero(x, axis), 1))


def _leaning(x: Array, axis: int) -> Array:
    """1 if all that are not zero have one sign, and 0 if half of them have."""
    return np.abs(np.sign(x).sum(axis, keepdims=True)) / np.maximum(_nonzero(x, axis), 1)


def _nonzero(x: Array, axis: int) -> Array:
    return np.asarray((x != 0).sum(axis, np.int32, keepdims=True), np.float32)


def _noise(values: Array) -> Array:
    """Of variance 1, from a hash of each value's bits. So equal sums get equal noise, as they do on a device."""
    hashed = values.view(np.uint32) * np.uint32(0x9E3779B1)
    return hashed.view(np.int32).astype(np.float32) * np.float32(math.sqrt(3) / 2**31)
