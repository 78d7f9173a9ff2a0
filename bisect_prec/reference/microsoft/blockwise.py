"""Operators on weights that are quantised in blocks, and packed several to a byte."""

import numpy as np
from numpy.typing import DTypeLike

from bisect_prec.base.numerics.formats import as_wider, widen
from bisect_prec.base.numerics.parallel import leading_parts, on_all_cores
from bisect_prec.base.numerics.products import by_tiles
from bisect_prec.errors import Unsupported
from bisect_prec.reference.ops.quantize import from_grid
from bisect_prec.reference.registry import MICROSOFT, Array, operator


def _unpack(packed: Array, bits: int) -> Array:
    """Split the bytes of the last axis into fields, lowest bits first."""
    if bits not in (2, 4, 8):
        raise Unsupported(f"{bits}-bit weights")
    # Each byte becomes a wider word with one field in each of its bytes, as numpy is slow along an axis of two.
    count = 8 // bits
    words = packed.astype(f"<u{count}")
    spread = words.copy()
    for field in range(1, count):
        spread |= words << (field * (8 - bits))
    spread &= int.from_bytes(bytes([(1 << bits) - 1] * count), "little")
    return np.ascontiguousarray(spread).view(np.uint8)


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Array,
    b: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # How far the kernel may round `a`. The reference does not.
    weight_prepacked: int = 0,
) -> Array:
    if weight_prepacked:
        raise Unsupported("weights that are packed for a GPU kernel")
    y = np.zeros((*a.shape[:-1], N)) + (0.0 if bias is None else bias)
    # An empty matrix stands for a projection that was left out.
    if not b.size:
        return y
    y += PackedMatrix(b, scales, zero_points, g_idx, K, N, block_size, bits).times_transposed(a)
    return y


class PackedMatrix:
    """The weights of MatMulNBits, as [N, K]. In float64, a 4-bit matrix is 16 times its stored size."""

    def __init__(
        self,
        b: Array,
        scales: Array,
        zero_points: Array | None,
        g_idx: Array | None,
        K: int,
        N: int,
        block_size: int,
        bits: int,
    ) -> None:
        self.shape, self._bits, self._block_size = (N, K), bits, block_size
        self._codes, self._scales = b.reshape(N, -1), scales.reshape(N, -1)
        self._zero_points = None if zero_points is None else zero_points.reshape(N, -1)
        self._groups = None if g_idx is None else g_idx[:K]

    def rows(self, part: slice = slice(None), dtype: DTypeLike = np.float64) -> Array:
        """Their real values."""
        codes, scales = _unpack(self._codes[part], self._bits), as_wider(self._scales[part], dtype)
        depth, zero_points = self.shape[1], self._zero_points_of(part, scales.shape[1])
        if self._groups is not None:
            centred = codes[:, :depth].astype(dtype) - zero_points.take(self._groups, 1)
            return np.asarray(centred * scales.take(self._groups, 1), dtype)
        real = codes[:, :depth].astype(dtype)
        # numpy repeats a number faster than it broadcasts one over a short block.
        real -= zero_points.flat[0] if self._zero_points is None else zero_points.repeat(self._block_size, 1)[:, :depth]
        real *= scales.repeat(self._block_size, 1)[:, :depth]
        return real

    def _zero_points_of(self, part: slice, blocks: int) -> Array:
        if self._zero_points is None:
            return np.full((1, blocks), 2.0 ** (self._bits - 1), np.float32)
        given = self._zero_points[part]
        return _unpack(given, self._bits) if given.dtype == np.uint8 else np.asarray(widen(given))

    def whole(self) -> Array:
        real = np.empty(self.shape)
        on_all_cores(lambda at: np.copyto(real[at], self.rows(at[0])), leading_parts(self.shape, whole=1))
        return real

    def steps(self) -> Array:
        """For each weight, the distance to its neighbours on the grid."""
        blocks = np.arange(self.shape[1]) // self._block_size if self._groups is None else self._groups
        return np.asarray(np.abs(as_wider(self._scales, np.float32)).take(blocks, 1))

    def times_transposed(self, left: Array) -> Array:
        """left @ w.T"""
        return by_tiles(left, self.shape[::-1], lambda _, part: self.rows(part, left.dtype).T, "by columns")

    def times(self, left: Array) -> Array:
        """left @ w"""
        return by_tiles(left, self.shape, lambda part, _: self.rows(part, left.dtype), "in whole rows")


@operator("GatherBlockQuantized", domain=MICROSOFT, widen=False)
def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    zero_points: Array | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """Gathers first, so that only the rows in use are unpacked and widened."""
    gather_axis, quantize_axis = gather_axis % data.ndim, quantize_axis % data.ndim
    is_packed = data.dtype == np.uint8
    if is_packed and bits < 8 and not gather_axis < quantize_axis == data.ndim - 1:
        raise Unsupported("packed data that is not quantised along its last axis")
    length, wanted = data.shape[gather_axis], indices.ravel().astype(np.int64)
    in_range = (-length <= wanted) & (wanted < length)
    rows = np.where(in_range, wanted % length, 0)
    block_size = block_size or data.shape[quantize_axis]

    def gathered(table: Array, at: Array) -> Array:
        # "clip" serves a scale that is broadcast along this axis.
        picked = table.take(at, axis=gather_axis, mode="clip")
        return _unpack(picked, bits) if table.dtype == np.uint8 else picked

    values = gathered(data, rows)

    def per_value(table: Array) -> Array:
        if gather_axis == quantize_axis:
            return gathered(table, rows // block_size)
        blocks = np.arange(values.shape[quantize_axis]) // block_size
        return gathered(table, rows).take(blocks, axis=quantize_axis)

    default = np.array(2 ** (bits - 1) if is_packed else 0)
    real = from_grid(values, per_value(scales), default if zero_points is None else per_value(zero_points))
    # Unlike Gather, this gives zeros for an index that is out of range.
    np.moveaxis(real, gather_axis, 0)[~in_range] = 0.0
    return real.reshape(*real.shape[:gather_axis], *indices.shape, *real.shape[gather_axis + 1 :])
