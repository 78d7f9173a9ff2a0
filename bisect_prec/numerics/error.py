"""Error statistics of one tensor against its reference.

"Error" without a qualifier is the worst |got - ref| / (|ref| + size) over the elements, where size is
the reference's typical size. It is relative for large elements and absolute for those near zero.
"""

from typing import Any, NamedTuple

import numpy as np

from .formats import BLOCK, Array, Format, is_float, widen
from .tolerance import sample_positions

# A histogram's bin i counts errors up to ULP_EDGES[i]. Two more hold the larger and the non-finite ones.
ULP_EDGES = (0.0, 0.5, 1.0, 2.0, 4.0, 16.0, 64.0, 256.0, 4096.0, 65536.0)


class Deviation(NamedTuple):
    error: float
    position: int
    """Flat index of the element with that error."""
    ratio: float = 0.0
    """The worst |got - ref| / (atol + rtol * |ref|)."""
    l2: float = 0.0
    """||got - ref|| / ||ref||."""


NO_DEVIATION = Deviation(0.0, 0)
MISMATCH = Deviation(np.inf, 0, np.inf, np.inf)


def as_tensor(value: Any) -> Array:
    """Any ONNX value as one array: maps become columns, and a sequence's tensors are joined."""
    if isinstance(value, np.ndarray):
        return widen(value) if value.itemsize == 1 else value
    if isinstance(value, dict):
        return np.array([value[key] for key in sorted(value)])
    items = [as_tensor(item) for item in value or ()]
    if len({item.shape for item in items}) == 1:
        return np.stack(items)
    return np.concatenate([item.ravel() for item in items] or [np.empty(0)])


def are_real(got: Array, reference: Array) -> bool:
    """Whether these are compared by distance. Other tensors must be equal."""
    return is_float(got) or is_float(reference)


def distances(got: Array, reference: Array) -> Array:
    """|got - ref| in float64: zero for equal infinities and NaNs, infinite for any other non-finite pair."""
    distance = np.asarray(np.abs(widen(got) - widen(reference)), dtype=np.float64)
    odd = ~np.isfinite(distance)
    if odd.any():
        a, b = got[odd].astype(np.float64), reference[odd].astype(np.float64)
        distance[odd] = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.inf)
    return distance


def finite_magnitudes(reference: Array) -> Array:
    return np.nan_to_num(np.abs(reference.astype(np.float64, copy=False)), nan=0, posinf=0)


def ratios(distance: Array, bound: Array | float) -> Array:
    """distance / bound, where no distance is within even a bound of zero."""
    return np.divide(distance, bound, out=np.zeros_like(distance), where=distance > 0)


@np.errstate(all="ignore")
def deviation(got: Array, reference: Array, size: float, bound: tuple[float, float] | None = None) -> Deviation:
    """With `bound`, an (rtol, atol) pair, the ratio and the L2 error are filled in too."""
    if got is reference:
        return NO_DEVIATION
    if got.shape != reference.shape:
        return MISMATCH
    if not are_real(got, reference):
        unequal = np.ravel(got != reference)
        return MISMATCH._replace(position=int(unequal.argmax())) if unequal.any() else NO_DEVIATION
    flat_got, flat_reference = got.reshape(-1), reference.reshape(-1)
    error = ratio = noise = signal = 0.0
    position = 0
    for start in range(0, flat_got.size, BLOCK):
        a = flat_got[start : start + BLOCK].astype(np.float64)
        b = flat_reference[start : start + BLOCK].astype(np.float64, copy=False)
        distance, magnitude = np.abs(np.subtract(a, b, out=a), out=a), np.abs(b)
        errors = magnitude + size
        worst = np.divide(distance, errors, out=errors).argmax()
        if errors[worst] != errors[worst]:
            distance, magnitude = distances(flat_got[start : start + BLOCK], b), finite_magnitudes(b)
            errors = distance / (magnitude + size)
            worst = errors.argmax()
        if errors[worst] > error:
            error, position = float(errors[worst]), start + int(worst)
        if bound:
            noise += float(np.einsum("i,i", distance, distance))
            signal += float(np.einsum("i,i", magnitude, magnitude))
            magnitude *= bound[0]
            magnitude += bound[1]
            # fmax passes over the NaN of 0 / 0.
            ratio = float(np.fmax.reduce(np.divide(distance, magnitude, out=magnitude), initial=ratio))
    return Deviation(error, position, ratio, relative_norm(noise, signal))


def relative_norm(noise: float, signal: float) -> float:
    """The relative L2 error, from the sums of squares of the error and of the reference."""
    if not noise:
        return 0.0
    return (noise / signal) ** 0.5 if signal and noise < np.inf else np.inf


def decibels(l2: float) -> float:
    """The signal-to-noise ratio for a relative L2 error."""
    return np.inf if l2 == 0 else -20 * float(np.log10(l2))


@np.errstate(all="ignore")
def ulps(got: Any, reference: Any, fmt: Format) -> Array:
    got, reference = np.asarray(got), np.asarray(reference)
    return distances(got, reference) / fmt.spacing(finite_magnitudes(reference))


def ulp_histogram(got: Array, reference: Array, fmt: Format) -> tuple[int, ...]:
    """Counts by ULP_EDGES, over an even sample of a large tensor."""
    chosen = sample_positions(got.size)
    errors = ulps(got.reshape(-1)[chosen], reference.reshape(-1)[chosen], fmt)
    bins = np.searchsorted((*ULP_EDGES, np.finfo(np.float64).max), errors)
    return tuple(np.bincount(bins, minlength=len(ULP_EDGES) + 2).tolist())


def finite_range(values: Array) -> tuple[float, float]:
    if values.dtype.kind != "f":
        values = values.astype(np.float64)
    low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
    if np.isfinite(low) and np.isfinite(high):
        return float(low), float(high)
    return finite_range(values[np.isfinite(values)])


def unravel(position: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(position, shape))) if 0 not in shape else ()
