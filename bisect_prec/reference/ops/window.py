"""The geometry of a kernel that slides over the spatial axes, for convolutions and pools."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from bisect_prec.reference.ops.common import at
from bisect_prec.reference.registry import Array


@dataclass(frozen=True)
class Axis:
    """One spatial axis. Window i reads `i * stride + tap * dilation - before` for each tap."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """The padded length that the windows cover. With ceil_mode it can pass the declared padding."""
        return max(self.count - 1, 0) * self.stride + self.span

    @property
    def positions(self) -> Array:
        """The index in the unpadded input of each tap of each window, as [count, kernel]."""
        starts = np.arange(self.count) * self.stride - self.before
        return starts[:, None] + np.arange(self.kernel) * self.dilation


def plan_axes(
    sizes: Sequence[int],
    kernel: Sequence[int],
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    ceil_mode: int = 0,
) -> list[Axis]:
    rank = len(sizes)
    pads = pads if pads and auto_pad != "VALID" else [0] * (2 * rank)
    columns = sizes, kernel, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:]
    axes = []
    for size, taps, stride, dilation, before, after in zip(*columns, strict=True):
        span = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            total = max((-(-size // stride) - 1) * stride + span - size, 0)
            before, after = split_padding(total, auto_pad)
        room = size + before + after - span
        # Runtimes divide toward zero, so a kernel a little longer than the input still gives one window.
        count = (-(-room // stride) if ceil_mode or room < 0 else room // stride) + 1
        if ceil_mode and (count - 1) * stride >= size + before:
            count -= 1  # No window may start in the padding at the end.
        if count < 0:
            raise ValueError(f"a kernel that spans {span} does not fit an axis of length {size}")
        axes.append(Axis(size, taps, stride, dilation, before, after, count))
    return axes


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """An odd unit goes at the end for SAME_UPPER, and otherwise at the start."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def padded(x: Array, axes: Sequence[Axis], fill: float = 0) -> Array:
    if all(axis.before == 0 and axis.reach <= axis.size for axis in axes):
        return x
    lengths = [max(axis.reach, axis.before + axis.size) for axis in axes]
    result = np.full((*x.shape[: -len(axes)], *lengths), fill, x.dtype)
    result[at(..., *(slice(axis.before, axis.before + axis.size) for axis in axes))] = x
    return result


def windows(x: Array, axes: Sequence[Axis], fill: float = 0) -> Array:
    """Every window of x, as a view of shape [..., *counts, *kernel]."""
    spans = tuple(axis.span for axis in axes)
    view = sliding_window_view(padded(x, axes, fill), spans, tuple(range(-len(axes), 0)))
    starts = (slice(0, axis.count * axis.stride, axis.stride) for axis in axes)
    return view[at(..., *starts, *(slice(None, None, axis.dilation) for axis in axes))]


def taps(x: Array, axes: Sequence[Axis], fill: float = 0) -> Iterator[Array]:
    """For each tap of the kernel in row-major order, what it reads in every window: [..., *counts]."""
    view = windows(x, axes, fill)
    return (view[(..., *tap)] for tap in np.ndindex(*(axis.kernel for axis in axes)))


def overlap_add(
    contributions: Iterator[Array], leading: Sequence[int], axes: Sequence[Axis], dtype: DTypeLike = np.float64
) -> Array:
    """The transpose of `taps`: add each tap's values at the places that it reads, and drop the padding."""
    # A negative `before` means that the result starts ahead of the first window.
    leads = [max(-axis.before, 0) for axis in axes]
    lengths = [lead + max(a.reach, a.before + a.size) for lead, a in zip(leads, axes, strict=True)]
    total = np.zeros((*leading, *lengths), dtype)
    for tap, values in zip(np.ndindex(*(axis.kernel for axis in axes)), contributions, strict=True):
        starts = [lead + t * axis.dilation for lead, t, axis in zip(leads, tap, axes, strict=True)]
        places = (slice(s, s + a.count * a.stride, a.stride) for s, a in zip(starts, axes, strict=True))
        total[at(..., *places)] += values
    return total[at(..., *(slice(max(a.before, 0), max(a.before, 0) + a.size) for a in axes))]
