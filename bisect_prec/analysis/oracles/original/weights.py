"""The weights of a converted model as real values, and whether they are roundings of the original's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import ml_dtypes
import numpy as np

from ....base import thresholds
from ....base.numerics.error import distances
from ....base.numerics.formats import Array, is_float, widen
from ....base.numerics.parallel import in_parts
from ....graph.model import Model, Node
from ....graph.roles import INTEGER_PRODUCTS, PACKED_WEIGHTS
from ....reference.microsoft.blockwise import PackedMatrix
from ....reference.ops.quantize import along_axis, from_grid


class _Slots(NamedTuple):
    scales: tuple[int, ...]
    """A bias is on the grid of the sums, whose step is the product of two scales."""
    zero_point: int | None


# By the operator and the input that holds the codes.
_GRIDS = {
    ("DequantizeLinear", 0): _Slots((1,), 2),
    ("DynamicQuantizeMatMul", 1): _Slots((2,), 3),
    ("MatMulIntegerToFloat", 1): _Slots((3,), 5),
    ("QAttention", 1): _Slots((4,), 7),
    ("QLinearConv", 8): _Slots((1, 4), None),
    ("QGemm", 6): _Slots((1, 4), None),
    **{(op, 1): _Slots((), 3) for op in INTEGER_PRODUCTS},
    **{
        (op, slot): _Slots((slot + 1,), slot + 2)
        for op in ("QLinearConv", "QLinearMatMul", "QGemm", "QLinearAdd", "QLinearMul")
        for slot in (0, 3)
    },
}


@dataclass(frozen=True, eq=False)
class Stored:
    """Floats, or codes with the function that makes real values of them."""

    name: str
    codes: Array
    to_real: Callable[[Array], Array] | None
    """None where only the operator knows how."""
    bits: int = 8
    """Of each code that is packed into a byte."""
    own_steps: Callable[[], Array] | None = None
    """Where they can be had without a second copy of the values."""

    @cached_property
    def values(self) -> Array:
        assert self.to_real
        return self.to_real(self.codes)

    @property
    def steps(self) -> Array:
        return self.own_steps() if self.own_steps else self._to_neighbours

    @cached_property
    def _to_neighbours(self) -> Array:
        assert self.to_real
        step_type = np.float32 if self.codes.itemsize == 1 else np.float64
        neighbours = self.to_real(self.flipped(np.True_))
        return in_parts(lambda a, b: distances(a, b).astype(step_type), neighbours, self.values)

    @cached_property
    def _is_emptied(self) -> bool:
        """A quantiser gives a tensor of zeros any step at all, so that has no grid to speak of."""
        return self.codes.itemsize == 1 and self.to_real is not None and not self.values.any()

    def flipped(self, where: Array | np.bool_) -> Array:
        """The codes with their last bit changed, which moves each to a neighbour on its grid."""
        if self._is_emptied:
            return self.codes
        raw = self.codes.view(f"u{self.codes.itemsize}")
        last_bits = raw.dtype.type(sum(1 << bit for bit in range(0, 8, self.bits)))
        if is_float(self.codes):
            where = where & np.isfinite(self.values)
        return np.where(where, raw ^ last_bits, raw).view(self.codes.dtype)

    def _is_near(self, original: Array) -> Array:
        def is_near(values: Array, steps: Array, wanted: Array) -> Array:
            return np.asarray(distances(values, wanted) <= thresholds.ROUNDED_STEPS * steps)

        return in_parts(is_near, self.values, self.steps, original)

    def rounds(self, original: Array) -> Array:
        """Where it is a rounding of these values, or what is left of one that is out of its range."""
        assert self.to_real
        if self._is_emptied:
            return np.asarray(original == 0)
        is_near = self._is_near(original)
        if "int" in self.codes.dtype.name and not is_near.all():
            limits = ml_dtypes.iinfo(self.codes.dtype)
            ends = [self.to_real(np.full_like(self.codes, end)) for end in (limits.min, limits.max)]
            return self._is_near(
                in_parts(lambda a, b, x: np.clip(x, np.minimum(a, b), np.maximum(a, b)), *ends, original)
            )
        if not is_float(self.codes):
            return is_near
        # Converters clamp to limits of their own, such as 10,000 and 1e-7, so anything far out on that side counts.
        info, size, stored = ml_dtypes.finfo(self.codes.dtype), np.abs(original), np.abs(self.values)
        largest, smallest = float(info.max), float(info.smallest_normal)
        is_large = (size > largest) & (stored > largest**0.5) & (original * self.values > 0)
        is_small = (size > 0) & (size < smallest) & (stored < smallest**0.5)
        return np.asarray(is_near | is_large | is_small)


class Layout(NamedTuple):
    """A stored weight in the shape of an original one."""

    stored: Stored
    shape: tuple[int, ...]
    is_transposed: bool

    def as_original(self, values: Array) -> Array:
        return values.reshape(self.shape[::-1]).T if self.is_transposed else values.reshape(self.shape)

    @property
    def values(self) -> Array:
        return self.as_original(self.stored.values)

    def sample(self, values: Array, positions: Array | slice) -> Array:
        """As `as_original(values).flat[positions]`, which may copy them all."""
        if self.is_transposed:
            rows, columns = np.divmod(
                np.arange(values.size) if isinstance(positions, slice) else positions, self.shape[1]
            )
            positions = columns * self.shape[0] + rows
        return np.asarray(values.flat[positions])

    def rounds(self, original: Array) -> Array:
        as_stored = (original.T if self.is_transposed else original).reshape(self.stored.values.shape)
        return self.as_original(self.stored.rounds(as_stored))


def layouts_of(weights: list[Stored], original: Array) -> Iterator[Layout]:
    for stored in weights:
        if stored.to_real and stored.values.size == original.size:
            yield Layout(stored, original.shape, False)
            if original.ndim == 2:
                yield Layout(stored, original.shape, True)


def stored_weights(piece: Model) -> list[Stored]:
    """All that a converter may have rounded. Zero points, sizes and indices are exact."""
    found: dict[str, Stored] = {}
    for node in piece.nodes:
        for slot, name in enumerate(node.inputs):
            # A Gather may look codes up before they are dequantised.
            writer = piece.producer.get(name)
            if writer and writer.op == "Gather" and node.op == "DequantizeLinear" and slot == 0:
                name = writer.inputs[0]
            if name in piece.weights and (stored := _stored(piece, node, slot, name)):
                found[name] = stored
    return list(found.values())


def _stored(piece: Model, node: Node, slot: int, name: str) -> Stored | None:
    codes = np.asarray(piece.weights[name].read())
    given = [piece.weights[each].read() if each in piece.weights else None for each in node.inputs]
    given += [None] * (9 - len(given))
    if not codes.size:
        return None
    if is_float(codes):
        return Stored(name, codes, widen)
    if node.op in PACKED_WEIGHTS and slot == (1 if node.op == "MatMulNBits" else 0):
        bits = node.attributes.get("bits", 4) if codes.dtype == np.uint8 else 8
        return _packed(name, codes, node, given, bits)
    if slots := _GRIDS.get((node.op, slot)):
        return Stored(name, codes, _dequantizer(piece, node, slots, given, codes.shape))
    is_matrix_of_codes = codes.itemsize == 1 and codes.ndim > 1 and codes.dtype != bool
    return Stored(name, codes, None) if is_matrix_of_codes else None


def _packed(name: str, codes: Array, node: Node, given: list[Array | None], bits: int) -> Stored:
    scales, zero_points, groups = given[2:5]
    if node.op != "MatMulNBits" or scales is None:
        return Stored(name, codes, None, bits)
    depth, width, block_size = (node.attributes[key] for key in ("K", "N", "block_size"))

    def matrix(packed: Array) -> PackedMatrix:
        return PackedMatrix(packed, scales, zero_points, groups, depth, width, block_size, bits)

    return Stored(name, codes, lambda packed: matrix(packed).whole().T, bits, lambda: matrix(codes).steps().T)


def _dequantizer(
    piece: Model, node: Node, slots: _Slots, given: list[Array | None], shape: tuple[int, ...]
) -> Callable[[Array], Array] | None:
    factors = [given[slot] for slot in slots.scales] or [_scale_after(piece, node)]
    if any(factor is None for factor in factors):
        return None
    scale = widen(factors[0]) * (widen(factors[1]) if len(factors) > 1 else 1.0)
    zero_point = None if slots.zero_point is None else given[slots.zero_point]
    axis = 0 if "Conv" in node.op or node.attributes.get("transB") else -1
    if node.op == "DequantizeLinear":
        axis = node.attributes.get("axis", 1)
    try:
        step, offset = (
            along_axis(np.asarray(x), shape, axis, node.attributes.get("block_size", 0))
            for x in (scale, 0 if zero_point is None else zero_point)
        )
        np.broadcast_to(step, shape)
    except (ValueError, IndexError):  # the scales are not those of one axis of this tensor
        return None
    return lambda codes: np.asarray(from_grid(codes, step, offset))


def _scale_after(piece: Model, product: Node) -> Array | None:
    """The sums of an integer product are multiplied by its input's dynamic scale times its weight's."""
    quantizer = piece.producer.get(product.inputs[0])
    if not (quantizer and quantizer.op == "DynamicQuantizeLinear"):
        return None
    readers = piece.consumers.get(quantizer.outputs[1], ())
    names = [name for node in readers if node.op == "Mul" for name in node.inputs if name in piece.weights]
    return piece.weights[names[0]].read() if len(names) == 1 else None
