"""Fourier transforms. Over real and imaginary parts, the transpose of one is its conjugate."""

import numpy as np

from ..ops.common import along
from ..ops.window import Axis, overlap_add, windows
from ..registry import Array
from .rules import Backward, Linear, Point, derivative


def _complex(x: Array) -> Array:
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def _parts(z: Array, count: int) -> Array:
    return np.stack([z.real, z.imag][:count], -1)


def _conjugate_transform(g: Array, length: int, axis: int) -> Array:
    """The bins that a one-sided transform leaves out are zeros."""
    return np.fft.ifft(_complex(g), length, axis, norm="forward")


@derivative("DFT", convert=False)
def dft(
    at: Point,
    x: Array,
    dft_length: Array | None = None,
    axis: Array | int | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Linear:
    index = int((-2 if at.node.opset >= 20 else 1) if axis is None else np.asarray(axis).item()) % x.ndim
    size = x.shape[index]
    length = at.outputs[0].shape[index] if inverse else size if dft_length is None else dft_length.item()

    def backward(g: Array) -> Array:
        if not inverse:
            z = _conjugate_transform(g, length, index)
        elif onesided:
            # Each bin stands for its mirror image too, unless it is that image.
            z = np.fft.rfft(g[..., 0], axis=index, norm="forward")
            z *= along(at.real(1 + (2 * np.arange(z.shape[index]) % length > 0)), index, z.ndim)
        else:
            z = np.fft.fft(_complex(g), axis=index, norm="forward")
        # The transform cropped or padded its input, so this pads or crops.
        missing = [(0, max(size - z.shape[index], 0) * (i == index)) for i in range(z.ndim)]
        return _parts(np.pad(z, missing).take(np.arange(size), index), x.shape[-1])

    return backward


@derivative("STFT", slots=(0, 2))
def stft(
    at: Point, x: Array, frame_step: Array, window: Array | None = None, frame_length: Array | None = None
) -> Backward:
    signal = x if x.ndim == 2 else _complex(x)
    length = frame_length.item() if frame_length is not None else x.shape[1] if window is None else len(window)
    frames = [Axis(x.shape[1], length, frame_step.item(), 1, 0, 0, at.outputs[0].shape[1])]

    def by_signal(z: Array) -> Array:
        weighted = z if window is None else z * window
        total = overlap_add(iter(np.moveaxis(weighted, -1, 0)), x.shape[:1], frames, z.dtype)
        return _parts(total, 1 + np.iscomplexobj(signal)).reshape(x.shape)

    def by_window(z: Array) -> Array:
        return (z.conj() * windows(signal, frames)).real

    def backward(g: Array) -> dict[int, Array]:
        z = _conjugate_transform(g, length, -1)
        return {slot: by_window(z) if slot else by_signal(z) for slot in at.wanted}

    return backward
