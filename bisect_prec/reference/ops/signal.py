"""Fourier transforms, windows and the mel filter bank. A last axis of 2 holds a complex number."""

from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.lib.stride_tricks import sliding_window_view

from bisect_prec.reference.ops.common import stored, working_dtype
from bisect_prec.reference.registry import Array, operator

HAMMING_ALPHA = stored(0.54)
HAMMING_BETA = stored(0.46)


def _from_parts(x: Array) -> Array:
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"the last axis has length {x.shape[-1]}, not 1 (real) or 2 (complex)")
    return (x if x.shape[-1] == 1 else np.ascontiguousarray(x).view(np.complex128))[..., 0]


def _to_parts(z: Array) -> Array:
    return np.stack([z.real, z.imag], -1)


def _forward(signal: Array, length: int | None, axis: int, onesided: int) -> Array:
    if onesided and not np.iscomplexobj(signal):
        return _to_parts(np.fft.rfft(signal, length, axis))
    spectrum = np.fft.fft(signal, length, axis)
    return _to_parts(spectrum.take(range(spectrum.shape[axis] // 2 + 1), axis) if onesided else spectrum)


@operator("DFT", traits=["sums"])
def dft(
    x: Array,
    dft_length: Array | None = None,
    axis: Array | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Array:
    default_axis = -2 if opset >= 20 else 1
    index = normalize_axis_index(default_axis if axis is None else np.asarray(axis).item(), x.ndim)
    length = None if dft_length is None else dft_length.item()
    signal = _from_parts(x)
    if not inverse:
        return _forward(signal, length, index, onesided)
    if onesided:
        return np.fft.irfft(signal, length, index)[..., None]
    return _to_parts(np.fft.ifft(signal, length, index))


@operator("STFT", traits=["sums"])
def stft(
    x: Array,
    frame_step: Array,
    window: Array | None = None,
    frame_length: Array | None = None,
    *,
    onesided: int = 1,
) -> Array:
    # PyTorch's exporter leaves out the last axis of a real signal, and onnxruntime accepts that.
    signal = x if x.ndim == 2 else _from_parts(x)
    length = signal.shape[1] if window is None else len(window)
    if frame_step.item() < 1:
        raise ValueError(f"the frame step is {frame_step.item()}")
    frames = sliding_window_view(signal, length if frame_length is None else frame_length.item(), 1)
    frames = frames[:, :: frame_step.item()]
    return _forward(frames if window is None else frames * window, None, -1, onesided)


def _window(shape: Callable[[Array], Array]) -> Callable[..., Array]:
    """A window from its formula in s = sin^2(pi n / N), where the cosine form cancels at the ends."""

    def window(size: Array, *, output_datatype: int = 1, periodic: int = 1) -> Array:
        period = size.item() if periodic else size.item() - 1
        n = np.arange(size.item())
        s = np.sin(np.pi * np.minimum(n, period - n) / period) ** 2
        return shape(s).astype(working_dtype(output_datatype))

    return window


# With t = 2 pi n / N: 1/2 - 1/2 cos t, 25/46 - 21/46 cos t, and 0.42 - 0.5 cos t + 0.08 cos 2t.
operator("HannWindow")(_window(lambda s: s))
operator("HammingWindow")(_window(lambda s: (2 + 21 * s) / 23))
operator("BlackmanWindow")(_window(lambda s: s * (9 + 16 * s) / 25))


@operator("HammingWindow", since=29)
def hamming_window(
    size: Array,
    *,
    alpha: float = HAMMING_ALPHA,
    beta: float = HAMMING_BETA,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Array:
    window = _window(lambda s: alpha - beta + 2 * beta * s)
    return window(size, output_datatype=output_datatype, periodic=periodic)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    bands: Array,
    dft_length: Array,
    sample_rate: Array,
    lower_hertz: Array,
    upper_hertz: Array,
    *,
    output_datatype: int = 1,
) -> Array:
    # Equal steps in mel are equal steps in log(1 + f / 700). ONNX stops one step short of the upper edge.
    low, high = np.log1p(lower_hertz.item() / 700), np.log1p(upper_hertz.item() / 700)
    hertz = 700 * np.expm1(np.linspace(low, high, bands.item() + 2, endpoint=False))
    hertz[0] = lower_hertz.item()
    edges = np.floor((dft_length.item() + 1) * hertz / sample_rate.item())
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(dft_length.item() // 2 + 1)[:, None]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return np.where(bins == peak, 1, np.maximum(slopes, 0)).astype(working_dtype(output_datatype))
