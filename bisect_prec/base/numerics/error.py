"""Error statistics of one tensor against its reference.

"Error" without a qualifier is the worst |got - ref| / (|ref| + size) over the elements, where size is
the reference's typical size. It is relative for large elements and absolute for those near zero.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from .casts import FEW
from .formats import BLOCK, Array, Format, as_wider, is_float, widen
from .parallel import PART, leading_parts, on_all_cores
from .sizes import sample_positions

# A histogram's bin i counts errors up to ULP_EDGES[i]. Two more hold the larger and the non-finite ones.
ULP_EDGES = (0.0, 0.5, 1.0, 2.0, 4.0, 16.0, 64.0, 256.0, 4096.0, 65536.0)
_BIN_TOPS = np.array([*ULP_EDGES, np.finfo(np.float64).max])
_HISTOGRAM_SAMPLE = 512
_ONE_THREAD = 8192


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
    if a is b:
        return True
    if a.shape != b.shape or a.strides != b.strides or a.dtype != b.dtype:
        return False
    # Addresses are slow to ask for.
    return (not a.size or np.may_share_memory(a, b)) and a.ctypes.data == b.ctypes.data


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
    got, reference = got.reshape(-1), reference.reshape(-1)
    between = None if between is None else between.reshape(-1)
    # The default tolerance is rtol * (|ref| + size), so its ratio is the error over rtol.
    rtol, atol = bound or (1.0, size)
    is_scaled_error = rtol > 0 and math.isclose(atol, rtol * size, rel_tol=1e-12)
    own_bound = None if is_scaled_error else (rtol, atol)
    if 0 < got.size <= BLOCK:
        error, position, ratio, noise, signal, near, far = _of_block(got, reference, between, size, own_bound)
    else:

        def of_block(start: int) -> _Block:
            at = slice(start, start + BLOCK)
            block = _of_block(got[at], reference[at], None if between is None else between[at], size, own_bound)
            return block._replace(position=start + block.position)

        blocks = [_Block(), *on_all_cores(of_block, range(0, got.size, BLOCK))]
        error, position = max(blocks, key=lambda block: block.error)[:2]
        ratios, noises, signals, nears, fars = list(zip(*blocks, strict=True))[2:]
        ratio, noise, signal, near, far = max(ratios), sum(noises), sum(signals), max(nears), max(fars)
    l2 = relative_norm(noise, signal) if bound else 0.0
    return Deviation(error, position, error / rtol if is_scaled_error else ratio, l2, near, far)


class _Block(NamedTuple):
    error: float = 0.0
    position: int = 0
    ratio: float = 0.0
    noise: float = 0.0
    signal: float = 0.0
    near: float = 0.0
    far: float = 0.0


def _of_block(
    got: Array, reference: Array, between: Array | None, size: float, bound: tuple[float, float] | None
) -> _Block:
    """Results overwrite the arrays that are no longer needed, so that all stay in the processor's cache."""
    a, b = as_wider(got), as_wider(reference)
    magnitude, signal = np.abs(b), _sum_of_squares(b)
    if not signal < np.inf:
        magnitude = finite_magnitudes(b)
        signal = _sum_of_squares(magnitude)
    is_spare = a is not got and between is None
    distance = np.subtract(a, b, out=a if is_spare else None)
    np.abs(distance, out=distance)
    noise = _sum_of_squares(distance)
    if noise != noise:
        distance = distances(got, reference)
        noise = _sum_of_squares(distance)
    ratio = near = far = 0.0
    if bound:
        limit = magnitude * bound[0]
        limit += bound[1]
        # fmax passes over the NaN of 0 / 0.
        ratio = float(np.fmax.reduce(np.divide(distance, limit, out=limit), initial=0.0))
    scale = np.add(magnitude, size, out=magnitude)
    errors = np.divide(distance, scale, out=distance)
    at = int(errors.argmax())
    error = errors.item(at)
    if between is not None:
        middle = as_wider(between)
        near, far = _worst(a, middle, scale, errors), _worst(middle, b, scale, errors)
    if not error > 0:
        error, at = 0.0, 0
    return _Block(error, at, ratio, noise, signal, near, far)


def _sum_of_squares(values: Array) -> float:
    """BLAS would share a longer vector among threads, and the sum would depend on their number."""
    if values.size <= _ONE_THREAD:
        return float(values.dot(values))
    rows, rest = divmod(values.size, _ONE_THREAD)
    whole, last = values[rest:].reshape(rows, _ONE_THREAD), values[:rest]
    return float(sum(np.vecdot(whole, whole).tolist()) + last.dot(last))


def _worst(a: Array, b: Array, scale: Array, scratch: Array) -> float:
    """The largest scaled distance."""
    errors = np.divide(np.abs(np.subtract(a, b, out=scratch), out=scratch), scale, out=scratch)
    worst = errors.item(errors.argmax())
    if worst != worst:
        worst = (distances(a, b) / scale).max()
    return float(worst) if worst > 0 else 0.0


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


def ulps_apart(got: float, reference: float, fmt: Format) -> float:
    """As `ulps`, for one element."""
    if not (math.isfinite(got) and math.isfinite(reference)):
        return float(ulps(got, reference, fmt))
    magnitude = min(max(abs(reference), fmt.smallest_normal), fmt.largest)
    return abs(got - reference) / math.ldexp(1.0, math.frexp(magnitude)[1] - 1 - fmt.fraction_bits)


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
    if not values.size:
        return 0.0, 0.0
    if values.size <= FEW:  # a reduction takes longer to set up
        low, high = values.item(values.argmin()), values.item(values.argmax())
    elif values.size > 2 * PART and values.flags.c_contiguous:
        ends = np.array(on_all_cores(lambda at: (values[at].min(), values[at].max()), leading_parts(values.shape)))
        low, high = ends.min(), ends.max()
    else:
        low, high = values.min(), values.max()
    if math.isfinite(low) and math.isfinite(high):
        return float(low), float(high)
    return finite_range(values[np.isfinite(values)])


def unravel(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(position, shape))) if 0 not in shape else ()
