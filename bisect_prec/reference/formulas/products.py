"""Formulas of matrix products and convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...base.numerics.parallel import leading_parts
from ...errors import Unsupported
from ..microsoft.blockwise import PackedMatrix
from ..ops.conv import transposed_axes
from ..ops.window import Axis, plan_axes
from ..registry import MICROSOFT, Array
from .arithmetic import Arithmetic, Term, by_channel, extended, formula

_UNFOLDED_AT_ONCE = 1 << 24


# In float64, a 4-bit matrix is 16 times its stored size.
_WEIGHTS_AT_ONCE = 1 << 21


@formula("MatMul")
def matmul(do: Arithmetic, a: Term, b: Term) -> Term:
    if len(a.shape) == 1:
        return do("Squeeze", matmul(do, do("Unsqueeze", a, [0]), b), [-min(len(b.shape), 2)])
    if len(b.shape) == 1:
        return do("Squeeze", matmul(do, a, do("Unsqueeze", b, [1])), [-1])
    if not b.values.size:
        raise Unsupported("nothing is summed")
    if len(a.shape) > 2 and len(b.shape) == 2:
        return do("Reshape", do.product(do("Reshape", a, [-1, a.shape[-1]]), b), [*a.shape[:-1], b.shape[1]])
    return do.product(a, b)


@formula("Gemm")
def gemm(
    do: Arithmetic, a: Term, b: Term, c: Term | None = None, *, alpha: float = 1, beta: float = 1, **flips: int
) -> Term:
    a, b = (do("Transpose", x) if flips.get(flip) else x for x, flip in ((a, "transA"), (b, "transB")))
    product = do("Mul", matmul(do, a, b), float(alpha))
    return do("Add", product, do("Mul", c, float(beta))) if c and beta else product


@formula("Einsum")
def einsum(do: Arithmetic, *operands: Term, equation: str) -> Term:
    """A product of two operands, with its result's letters written out."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if len(operands) != 2 or not arrow:
        raise Unsupported("this form of Einsum")
    (a, b), (left, right) = operands, given.split(",")
    # Digits stand for the axes of an ellipsis.
    digits = "0123456789"[: max(len(a.shape) - len(left) + 3, 0)] if "..." in left else ""
    left, right, wanted = (letters.replace("...", digits) for letters in (left, right, wanted))
    sizes = dict(zip(left + right, a.shape + b.shape, strict=False))
    stack, summed = ([c for c in left if c in right and (c in wanted) == is_kept] for is_kept in (True, False))
    rows, columns = ([c for c in wanted if c not in other] for other in (right, left))

    def as_matrices(x: Term, letters: str, *groups: list[str]) -> Term:
        order = [c for group in groups for c in group]
        if sorted(order) != sorted(set(letters)) or x.shape != tuple(sizes.get(c) for c in letters):
            raise Unsupported("an Einsum that broadcasts, or sums one operand alone")
        moved = do("Transpose", x, perm=[letters.index(c) for c in order])
        return do("Reshape", moved, [math.prod(sizes[c] for c in group) for group in groups])

    if len(set(left)) != len(a.shape) or len(set(right)) != len(b.shape) or not (left and right and wanted):
        raise Unsupported("an Einsum that takes a diagonal, or has a scalar")
    y = matmul(do, as_matrices(a, left, stack, rows, summed), as_matrices(b, right, stack, summed, columns))
    letters = stack + rows + columns
    return do("Transpose", do("Reshape", y, [sizes[c] for c in letters]), perm=[letters.index(c) for c in wanted])


@formula("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    do: Arithmetic, a: Term, *given: Term | None, K: int, N: int, block_size: int, bits: int = 4, **how: int
) -> Term:
    """The weights are made real and rounded first."""
    codes, scales, zero_points, groups, bias = (*given, None, None, None)[:5]
    if not (codes and scales and codes.values.size) or how.get("weight_prepacked"):
        raise Unsupported("this form of the weights")
    if do.order.int8_block:
        a = do.constant(_on_int8_grids(a.values, min(do.order.int8_block, K)))
    zero_values, group_values = (term.values if term else None for term in (zero_points, groups))
    weights = PackedMatrix(codes.values, scales.values, zero_values, group_values, K, N, block_size, bits)
    parts = leading_parts(weights.shape, whole=1, size=_WEIGHTS_AT_ONCE)
    y = do("Concat", *(matmul(do, a, do.constant(weights.rows(part).T)) for (part,) in parts), axis=-1)
    return do("Add", y, bias) if bias else y


def _on_int8_grids(x: Array, block: int) -> Array:
    largest = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[-1], block), axis=-1)
    steps = np.repeat(np.where(largest > 0, largest / 127, 1), block, axis=-1)[..., : x.shape[-1]]
    return np.asarray(np.rint(x / steps) * steps)


@formula("Conv")
def conv(do: Arithmetic, x: Term, w: Term, bias: Term | None = None, *, group: int = 1, **geometry: Any) -> Term:
    geometry.pop("kernel_shape", None)
    axes = plan_axes(x.shape[2:], w.shape[2:], **geometry)
    filters = do("Transpose", do("Reshape", w, [group, w.shape[0] // group, w.shape[1], -1]), perm=[0, 1, 3, 2])
    return _filtered(do, x, filters, bias, [axis.positions.T for axis in axes])


@formula("ConvTranspose")
def conv_transpose(do: Arithmetic, x: Term, w: Term, bias: Term | None = None, *, group: int = 1, **how: Any) -> Term:
    geometry: list[Any] = [how.get(name) for name in ("dilations", "output_padding", "output_shape", "pads", "strides")]
    axes = transposed_axes(x.values, w.values, how.get("auto_pad", "NOTSET"), *geometry)
    filters = do("Transpose", do("Reshape", w, [group, w.shape[0] // group, w.shape[1], -1]), perm=[0, 2, 3, 1])
    return _filtered(do, x, filters, bias, [_sources(axis) for axis in axes])


def _sources(axis: Axis) -> Array:
    """For each tap and each place of a ConvTranspose's result, the place of its input, or -1."""
    reach = np.arange(axis.size) + axis.before - np.arange(axis.kernel)[:, None] * axis.dilation
    return np.where(reach % axis.stride, -1, reach // axis.stride)


def _filtered(do: Arithmetic, x: Term, filters: Term, bias: Term | None, reads: Sequence[Array]) -> Term:
    """Tap by tap, with the channels innermost, and the bias last.

    The filters are [group, filter, tap, channel]. For each spatial axis, `reads` holds [tap, result] -> place in x.
    """
    group, width, taps, depth = filters.shape
    batch, size, lengths = x.shape[0], math.prod(x.shape[2:]), [places.shape[1] for places in reads]
    if not math.prod(lengths):
        raise Unsupported("nothing is summed")
    places = flat_places(reads, x.shape[2:])
    flat = extended(do, do("Reshape", x, [batch, group, depth, size]), size + 1, axis=3)
    filters = do("Reshape", filters, [group, width, taps * depth])
    at_once, parts = max(_UNFOLDED_AT_ONCE // (batch * group * depth * taps), 1), []
    for start in range(0, places.shape[1], at_once):
        patches = do("Gather", flat, do.constant(places[:, start : start + at_once]), axis=3)
        patches = do("Reshape", do("Transpose", patches, perm=[0, 1, 3, 2, 4]), [batch, group, taps * depth, -1])
        parts.append(do.product(filters, patches))
    y = do("Reshape", do("Concat", *parts, axis=3), [batch, group * width, *lengths])
    return do("Add", y, by_channel(do, bias, y)) if bias else y


def flat_places(reads: Sequence[Array], sizes: Sequence[int]) -> Array:
    """[tap, result] -> place in the flattened input. What lies outside it reads one place past its end."""
    flat, is_outside = np.zeros((1, 1), np.int64), np.zeros((1, 1), bool)
    for places, size in zip(reads, sizes, strict=True):
        shape, own = (len(flat) * len(places), -1), places[None, :, None, :]
        flat = (flat[:, None, :, None] * size + own).reshape(shape)
        is_outside = (is_outside[:, None, :, None] | (own < 0) | (own >= size)).reshape(shape)
    return np.where(is_outside, math.prod(sizes), flat)
