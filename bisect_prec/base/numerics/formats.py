"""Floating-point formats, and correct rounding to them.

Rounded values are carried in float32 (or float64 for formats wider than that), so that one set of
kernels serves every format.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from . import casts
from .parallel import PART, by_parts, on_all_cores

Array = np.ndarray[Any, Any]

# Elements per block in multi-pass loops: the temporaries of one block stay in the L2 cache.
BLOCK = 1 << 16

_FLOAT_DTYPES = frozenset(map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)))


def is_float(value: object) -> bool:
    """Whether this is a tensor of 16-bit or wider floats. Narrower ones are codes, as integers are."""
    return isinstance(value, np.ndarray) and value.dtype in _FLOAT_DTYPES


@cache
def _is_float8(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize == 1 and "float" in dtype.name


def widen(value: Any) -> Any:
    """Floats as float64, exactly, in sequences too. Other values are returned as they are."""
    if isinstance(value, np.ndarray):
        if value.itemsize >= 8 or not (value.dtype in _FLOAT_DTYPES or _is_float8(value.dtype)):
            return value
        return value.astype(np.float64) if value.size <= casts.FEW else by_parts(as_wider, value)
    return [widen(item) for item in value] if isinstance(value, list) else value


def as_wider(values: Array, dtype: DTypeLike = np.float64) -> Array:
    return (casts.half_as_single(values) if values.dtype == np.float16 else values).astype(dtype, copy=False)


def memory_order(values: Array) -> list[int]:
    """The axes from the slowest to the fastest. Walking a transposed view in this order copies nothing."""
    axes = range(values.ndim)
    return list(axes) if values.flags.c_contiguous else sorted(axes, key=lambda axis: -abs(values.strides[axis]))


def inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class Rounder(Protocol):
    """A set of representable numbers: a float format or an integer grid."""

    @property
    def name(self) -> str: ...

    def round(self, values: Array) -> Array: ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    fraction_bits: int
    min_exponent: int
    largest: float
    rtol: float
    """For judging element by element without --rtol. It is well above what sound networks need in the main."""
    saturates: bool = False

    @property
    def unit_roundoff(self) -> float:
        """The largest relative error of one correct rounding."""
        return 2.0 ** -(self.fraction_bits + 1)

    @property
    def smallest_normal(self) -> float:
        return 2.0**self.min_exponent

    @property
    def smallest_subnormal(self) -> float:
        return 2.0 ** (self.min_exponent - self.fraction_bits)

    @cached_property
    def _max_exponent(self) -> int:
        return int(np.frexp(self.largest)[1]) - 1

    @cached_property
    def _fits_float32(self) -> bool:
        return self._max_exponent <= 127 and self.min_exponent >= -126

    @property
    def _carrier(self) -> DTypeLike:
        return np.float32 if self._fits_float32 else np.float64

    def spacing(self, values: Any) -> Array:
        """The size of one ULP at each value."""
        magnitude = np.minimum(np.maximum(np.abs(values, dtype=np.float64), self.smallest_normal), self.largest)
        return np.ldexp(1.0, np.frexp(magnitude)[1] - 1 - self.fraction_bits)

    def without_overflow(self) -> "Format":
        return replace(self, largest=2.0**900, saturates=False)

    def without_underflow(self) -> "Format":
        return replace(self, min_exponent=-900)

    def round(self, values: Array) -> Array:
        """Round once, to nearest even, straight from the values' own type."""
        if self is FLOAT64 or self is FLOAT32:
            return values.astype(np.float64 if self is FLOAT64 else np.float32, copy=not values.flags.aligned)
        if values.size <= casts.FEW and (cast := _CASTS_OF_FEW.get((self, values.dtype))):
            return cast(np.asarray(values))
        cast = self._cast_for(values)
        with np.errstate(all="ignore"):
            if cast and values.size <= PART:
                return cast(np.asarray(values))
            if 0 < values.size <= casts.FEW and values.flags.c_contiguous:
                return self._round_block(values.reshape(-1)).astype(self._carrier, copy=False).reshape(values.shape)
            order = memory_order(values)
            flat = np.ravel(values.transpose(order))
            rounded = np.empty(flat.size, self._carrier)
            size, round_block = (PART, cast) if cast else (BLOCK, self._round_block)

            def fill(first: int) -> None:
                for start in range(first, min(first + PART, flat.size), size):
                    rounded[start : start + size] = round_block(flat[start : start + size])

            on_all_cores(fill, range(0, flat.size, PART))
        return rounded.reshape([values.shape[axis] for axis in order]).transpose(inverse(order))

    def _cast_for(self, values: Array) -> Callable[[Array], Array] | None:
        """One that gives what `_round_block` does, and sooner."""
        if self is FLOAT16 and values.dtype == np.float16:
            return casts.half_as_single
        if self is FLOAT16 and values.dtype == np.float32:
            return casts.through_float16
        if self is BFLOAT16 and values.dtype in (np.float32, ml_dtypes.bfloat16):
            return casts.through_bfloat16
        return None

    @cached_property
    @np.errstate(all="ignore")
    def _bit_patterns(self) -> dict[int, tuple[Array, ...]]:
        """By a float's size: those of infinity, and of the least and the greatest exponent that count."""
        values = np.inf, self.smallest_normal, 2.0 ** (self._max_exponent + 1)
        return {size: tuple(np.array(x).astype(f"f{size}").view(f"i{size}") for x in values) for size in (4, 8)}

    def _round_block(self, block: Array) -> Array:
        # Adding 1.5 * 2^(e + p - m) to a number with exponent e, in a type with p fraction bits, leaves
        # it m fraction bits, rounded by the hardware. Clamping e from below gives the subnormals.
        single = self._fits_float32 and self._max_exponent < 100 and is_float(block) and block.itemsize <= 4
        block = block.astype(np.float32 if single else np.float64, copy=False)
        exponent_mask, least, most = self._bit_patterns[block.itemsize]
        bits = block.view(exponent_mask.dtype) & exponent_mask
        shifter = bits.view(block.dtype)
        top = shifter.item(bits.argmax())
        # These are powers of two, which order as their bits do, and numpy clips integers faster.
        np.minimum(np.maximum(bits, least, out=bits), most, out=bits)
        shifter *= 1.5 * 2.0 ** ((23 if single else 52) - self.fraction_bits)
        rounded = block + shifter
        rounded -= shifter
        if top >= 2.0**self._max_exponent:
            rounded[np.abs(rounded) > self.largest] = self.largest if self.saturates else np.inf
        return np.copysign(rounded, block, out=rounded)


FLOAT64 = Format("float64", 52, -1022, float(np.finfo(np.float64).max), rtol=1e-9)
FLOAT32 = Format("float32", 23, -126, float(np.finfo(np.float32).max), rtol=5e-4)
TF32 = Format("tf32", 10, -126, (2 - 2.0**-10) * 2.0**127, rtol=0.02)
FLOAT16 = Format("float16", 10, -14, 65504.0, rtol=0.02)
BFLOAT16 = Format("bfloat16", 7, -126, (2 - 2.0**-7) * 2.0**127, rtol=0.15)

_CASTS_OF_FEW: dict[tuple[Format, np.dtype[Any]], Callable[[Array], Array]] = {
    **{(FLOAT16, np.dtype(dtype)): casts.few_through_float16 for dtype in (np.float16, np.float32, np.float64)},
    **{(BFLOAT16, np.dtype(dtype)): casts.through_bfloat16 for dtype in (ml_dtypes.bfloat16, np.float32)},
}

FORMATS = {
    fmt.name: fmt
    for fmt in (
        FLOAT64,
        FLOAT32,
        TF32,
        FLOAT16,
        BFLOAT16,
        Format("float8e4m3fn", 3, -6, 448.0, rtol=0.25, saturates=True),
        Format("float8e4m3fnuz", 3, -7, 240.0, rtol=0.25, saturates=True),
        Format("float8e5m2", 2, -14, 57344.0, rtol=0.4, saturates=True),
        Format("float8e5m2fnuz", 2, -15, 57344.0, rtol=0.4, saturates=True),
    )
}
