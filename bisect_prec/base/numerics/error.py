"""Error statistics of one tensor against its reference.

"Error" without a qualifier is the worst |got - ref| / (|ref| + size) over the elements, where size is
the reference's typical size. It is relative for large elements and absolute for those near zero.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .formats import BLOCK, Array, Format, as_wider, is_float, widen
from .parallel import PART, leading_parts, on_all_cores
from .sizes import sample_positions

# A histogram's bin i counts errors up to ULP_EDGES[i]. Two more hold the larger and the non-finite ones.
ULP_EDGES = (0.0, 0.5, 1.0, 2.0, 4.0, 16.0, 64.0, 256.0, 4096.0, 65536.0)
_BIN_TOPS = np.array([*ULP_EDGES, np.finfo(np.float64).max])
_HISTOGRAM_SAMPLE = 512


class Deviation(NamedTuple):
    error: float
    position: int
    """Flat index of the element with that error."""
    ratio: float = 0.0
    """The worst |got - ref| / (atol + rtol * |ref|)."""
    l2: float = 0.0
    """||got - ref|| / ||ref||."""
    near: float = 0.0
    far: float = 0.0
    """The errors from `got` to a tensor between the two, and from that to the reference."""


NO_DEVIATION = Deviation(0.0, 0)
MISMATCH = Deviation(np.inf, 0, np.inf, np.inf)


def as_tensor(value: Any) -> Array:
    """Any ONNX value as one array: maps become columns, and a sequence's tensors are joined."""
    if isinstance(value, np.ndarray):
        return widen(value) if value.itemsize == 1 else value
    if isinstance(value, dict):
        return np.array([value[key] for key in sorted(value)])
    if value and all(isinstance(item, dict) and item.keys() == value[0].keys() for item in value) and value[0]:
        return np.stack([[item[key] for item in value] for key in sorted(value[0])], 1)
    items = [as_tensor(item) for item in value or ()]
    if len({item.shape for item in items}) == 1:
        return np.stack(items)
    return np.concatenate([item.ravel() for item in items] or [np.empty(0)])


def are_real(got: Array, reference: Array) -> bool:
    """Whether these are compared by distance. Other tensors must be equal."""
    return is_float(got) or is_float(reference)


def distances(got: Array, reference: Array) -> Array:
    return float64_distances(widen(got), widen(reference))


@np.errstate(invalid="ignore")
def float64_distances(got: Array, reference: Array) -> Array:
    """|got - ref|: zero for equal infinities and NaNs, infinite for any other non-finite pair."""
    distance = np.asarray(np.abs(got - reference), dtype=np.float64)
    if not distance.max(initial=0) < np.inf:
        np.fmin(distance, np.inf, out=distance)
        np.copyto(distance, 0.0, where=(got == reference) | ((got != got) & (reference != reference)))
    return distance


def mask_applies(mask: Array | None, shape: tuple[int, ...]) -> bool:
    return mask is not None and shape[: mask.ndim] == mask.shape


def counted_positions(mask: Array | None, shape: tuple[int, ...]) -> Array:
    """False where a mask, laid over the leading axes of a tensor, is zero."""
    if mask is None or not mask_applies(mask, shape):
        return np.broadcast_to(True, shape)
    return np.broadcast_to((mask != 0).reshape(mask.shape + (1,) * (len(shape) - mask.ndim)), shape)


def same_memory(a: Any, b: Any) -> bool:
    """Two runs that only move a weight get different views of the same values."""
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return a is b
    return (a.ctypes.data, a.shape, a.strides, a.dtype) == (b.ctypes.data, b.shape, b.strides, b.dtype)


def finite_magnitudes(reference: Array) -> Array:
    magnitudes = np.abs(reference.astype(np.float64, copy=False))
    return np.asarray(
        magnitudes if magnitudes.max(initial=0) < np.inf else np.where(magnitudes < np.inf, magnitudes, 0.0)
    )


@np.errstate(all="ignore")
def ratios(distance: Array, bound: Array | float) -> Array:
    """distance / bound, where no distance is within even a bound of zero."""
    return np.asarray(np.fmax(distance / bound, 0.0))


@np.errstate(all="ignore")
def deviation(
    got: Array, reference: Array, size: float, bound: tuple[float, float] | None = None, between: Array | None = None
) -> Deviation:
    """With `bound`, an (rtol, atol) pair, the ratio and the L2 error are filled in too. With a third tensor
    of the same shape `between` them, so are the errors on either side of it, all in one pass over memory."""
    if got is reference and between is None:
        return NO_DEVIATION
    if got.shape != reference.shape:
        return MISMATCH
    if not are_real(got, reference):
        unequal = np.ravel(got != reference)
        return MISMATCH._replace(position=int(unequal.argmax())) if unequal.any() else NO_DEVIATION
    flat_got, flat_reference = got.reshape(-1), reference.reshape(-1)
    flat_between = None if between is None else between.reshape(-1)
    # The default tolerance is rtol * (|ref| + size), so its ratio is the error over rtol.
    rtol, atol = bound or (1.0, size)
    is_scaled_error = rtol > 0 and math.isclose(atol, rtol * size, rel_tol=1e-12)

    def of_block(start: int) -> _Block:
        a, b = as_wider(flat_got[start : start + BLOCK]), as_wider(flat_reference[start : start + BLOCK])
        magnitude = np.abs(b)
        power = float(np.einsum("i,i", b, b))
        if not power < np.inf:
            magnitude = finite_magnitudes(b)
            power = float(np.einsum("i,i", magnitude, magnitude))
        scale = np.add(magnitude, size, out=magnitude if is_scaled_error else None)
        distance, worst, at = _worst(a, b, scale)
        ratio = near = far = 0.0
        if not is_scaled_error:
            magnitude *= rtol
            magnitude += atol
            # fmax passes over the NaN of 0 / 0.
            ratio = float(np.fmax.reduce(np.divide(distance, magnitude, out=magnitude), initial=0.0))
        noise = float(np.einsum("i,i", distance, distance)) if bound else 0.0
        if flat_between is not None:
            middle = as_wider(flat_between[start : start + BLOCK])
            near, far = _worst(a, middle, scale, distance)[1], _worst(middle, b, scale, distance)[1]
        return _Block(worst, start + at, ratio, noise, power, near, far)

    blocks = on_all_cores(of_block, range(0, flat_got.size, BLOCK))
    error, position = max([_Block(), *blocks], key=lambda block: block.error)[:2]
    ratio, noise, signal, near, far = list(zip(_Block(), *blocks, strict=True))[2:]
    l2 = relative_norm(sum(noise), sum(signal))
    return Deviation(error, position, error / rtol if is_scaled_error else max(ratio), l2, max(near), max(far))


class _Block(NamedTuple):
    error: float = 0.0
    position: int = 0
    ratio: float = 0.0
    noise: float = 0.0
    signal: float = 0.0
    near: float = 0.0
    far: float = 0.0


def _worst(a: Array, b: Array, scale: Array, scratch: Array | None = None) -> tuple[Array, float, int]:
    """The distances, unless they go through `scratch`, and the largest scaled one with its position."""
    distance = np.subtract(a, b, out=scratch)
    errors = np.divide(np.abs(distance, out=distance), scale, out=scratch)
    at = int(errors.argmax())
    if errors[at] != errors[at]:
        distance = distances(a, b)
        errors = distance / scale
        at = int(errors.argmax())
    return distance, float(errors[at]), at


def relative_norm(noise: float, signal: float) -> float:
    """The relative L2 error, from the sums of squares of the error and of the reference."""
    if not noise:
        return 0.0
    return float(noise / signal) ** 0.5 if signal and noise < np.inf else np.inf


def decibels(l2: float) -> float:
    """The signal-to-noise ratio for a relative L2 error."""
    return np.inf if l2 == 0 else -20 * float(np.log10(l2))


@np.errstate(all="ignore")
def ulps(got: Any, reference: Any, fmt: Format) -> Array:
    got, reference = np.asarray(got), np.asarray(reference)
    return distances(got, reference) / fmt.spacing(finite_magnitudes(reference))


def ulp_histogram(got: Array, reference: Array, fmt: Format, worst: int = 0) -> tuple[int, ...]:
    """Counts by ULP_EDGES. Of a large tensor, over an even sample and the element at `worst`."""
    chosen = sample_positions(got.size, _HISTOGRAM_SAMPLE)
    if not isinstance(chosen, slice):
        chosen = np.append(chosen[1:], worst)
    errors = ulps(got.reshape(-1)[chosen], reference.reshape(-1)[chosen], fmt)
    bins = _BIN_TOPS.searchsorted(errors)
    return tuple(np.bincount(bins, minlength=len(ULP_EDGES) + 2).tolist())


def finite_range(values: Array) -> tuple[float, float]:
    if values.dtype.kind != "f":
        values = values.astype(np.float64)
    ends = values
    if values.size > 2 * PART and values.flags.c_contiguous:
        ends = np.array(on_all_cores(lambda at: (values[at].min(), values[at].max()), leading_parts(values.shape)))
    low, high = (ends.min(), ends.max()) if values.size else (0.0, 0.0)
    if math.isfinite(low) and math.isfinite(high):
        return float(low), float(high)
    return finite_range(values[np.isfinite(values)])


def unravel(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(position, shape))) if 0 not in shape else ()
