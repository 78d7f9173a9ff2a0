"""Operators on weights that are quantised in blocks, and packed several to a byte."""

from collections.abc import Iterator

import numpy as np

from bisect_prec.errors import Unsupported
from bisect_prec.reference.ops.linalg import matmul
from bisect_prec.reference.ops.quantize import from_grid
from bisect_prec.reference.registry import MICROSOFT, Array, operator

# Weights are widened this many at a time: in float64, a 4-bit matrix is 16 times its stored size.
_WEIGHTS_AT_ONCE = 1 << 21


def _unpack(packed: Array, bits: int) -> Array:
    """Split the bytes of the last axis into fields, lowest bits first."""
    if bits not in (2, 4, 8):
        raise Unsupported(f"{bits}-bit weights")
    # One pass for each field: numpy is slow along an axis of two.
    fields = np.empty((*packed.shape, 8 // bits), np.uint8)
    for field in range(8 // bits):
        fields[..., field] = (packed >> (field * bits)) & ((1 << bits) - 1)
    return fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)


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
    for part, weights in weight_rows(b, scales, zero_points, g_idx, K, N, block_size, bits):
        y[..., part] += matmul(a, weights.T)
    return y


def weight_rows(
    b: Array, scales: Array, zero_points: Array | None, g_idx: Array | None, K: int, N: int, block_size: int, bits: int
) -> Iterator[tuple[slice, Array]]:
    """The real weights of MatMulNBits as [N, K], a few rows at a time."""
    b, scales = b.reshape(N, -1), scales.reshape(N, -1)
    if zero_points is None:
        zero_points = np.broadcast_to(2.0 ** (bits - 1), scales.shape)
    elif zero_points.dtype == np.uint8:
        zero_points = _unpack(zero_points.reshape(N, -1), bits)
    zero_points = zero_points.reshape(N, -1)
    blocks = np.arange(K) // block_size if g_idx is None else g_idx[:K]
    width = max(1, _WEIGHTS_AT_ONCE // K)
    for start in range(0, N, width):
        part = slice(start, start + width)
        scale, zero_point = scales[part].take(blocks, axis=1), zero_points[part].take(blocks, axis=1)
        yield part, from_grid(_unpack(b[part], bits)[:, :K], scale, zero_point)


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
