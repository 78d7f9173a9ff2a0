"""Random convolutions, pools and resizes."""

from typing import Any

import numpy as np

from .draw import Draw, family
from .single_node import Call


def _window(d: Draw, kernel: list[int], dilated: bool = True) -> dict[str, Any]:
    rank = len(kernel)
    auto_pad = d.pick(None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    # onnxruntime refuses or ignores dilations when it pads to the same size.
    dilations = d.ints(rank, 1, 2) if dilated and auto_pad in (None, "VALID") else None
    pads = None if auto_pad else [d.integer(0, size - 1) for size in kernel * 2]
    return {"auto_pad": auto_pad, "dilations": dilations, "pads": pads, "strides": d.ints(rank, 1, 3)}


@family
def conv(d: Draw) -> Call:
    rank, group, depth, width = d.ints(4, 1, 3)
    kernel = d.ints(rank, 1, 3)
    x, w = d.normal(2, group * depth, *d.ints(rank, 5, 8)), d.normal(group * width, depth, *kernel)
    bias = d.maybe(d.normal(len(w)))
    return Call("Conv", x, w, bias, opset=d.pick(7, 11, 22), group=group, **_window(d, kernel))


@family
def conv_transpose(d: Draw) -> Call:
    rank, group, depth, width = d.ints(4, 1, 3)
    kernel = d.ints(rank, 1, 3)
    x, w = d.normal(2, group * depth, *d.ints(rank, 4, 6)), d.normal(group * depth, width, *kernel)
    window = _window(d, kernel)
    window["output_padding"] = d.maybe([d.integer(0, stride - 1) for stride in window["strides"]])
    if d.pick(False, False, True):
        full = (np.array(x.shape[2:]) - 1) * window["strides"] + kernel
        window |= {"output_shape": (full - d.ints(rank, 0, 3)).tolist(), "pads": None}
    bias = d.maybe(d.normal(group * width))
    return Call("ConvTranspose", x, w, bias, opset=d.pick(7, 11, 22), group=group, **window)


def _pool(d: Draw, op: str, opset: int, ceil_since: int, dilated_since: int, **attributes: Any) -> Call:
    kernel = d.ints(d.integer(1, 3), 1, 3)
    x = d.normal(2, 2, *d.ints(len(kernel), 5, 8)).round(1)  # Rounded, so that maxima tie.
    window = _window(d, kernel, opset >= dilated_since)
    if (window["auto_pad"] or "").startswith("SAME"):
        window["strides"] = np.minimum(window["strides"], kernel).tolist()
    ceil_mode = d.integer(0, 1) if opset >= ceil_since else None
    return Call(op, x, opset=opset, kernel_shape=kernel, ceil_mode=ceil_mode, **window, **attributes)


@family
def max_pool(d: Draw) -> Call:
    return _pool(d, "MaxPool", d.pick(8, 10, 12, 22), 10, 10, outputs=d.integer(1, 2), storage_order=d.integer(0, 1))


@family
def average_pool(d: Draw) -> Call:
    return _pool(d, "AveragePool", d.pick(7, 10, 11, 19, 22), 10, 19, count_include_pad=d.integer(0, 1))


@family
def lp_pool(d: Draw) -> Call:
    return _pool(d, "LpPool", d.pick(7, 11, 18), 18, 18, p=d.integer(1, 3))


TRANSFORMS = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"


def _scales_or_sizes(d: Draw, x: np.ndarray) -> tuple[Any, Any]:
    if d.pick(False, True):
        return None, [*x.shape[:2], *d.ints(x.ndim - 2, 1, 25)]
    return np.float32([1, 1, *(d.pick(0.3, 0.5, 0.7, 1, 1.05, 1.2, 1.7, 2, 3) for _ in x.shape[2:])]), None


@family
def resize_nearest(d: Draw) -> Call:
    x = d.normal(1, 2, *d.ints(d.integer(1, 3), 4, 20))
    opset, transform = d.pick((11, "tf_half_pixel_for_nn"), *((19, name) for name in TRANSFORMS))
    rule = d.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    # Opset 11 takes an empty tensor for an unused region or scale.
    scales, sizes = _scales_or_sizes(d, x)
    return Call(
        "Resize", x, [], [] if scales is None else scales, sizes,
        opset=opset, coordinate_transformation_mode=transform, nearest_mode=rule,
    )  # fmt: skip


@family
def resize_interpolated(d: Draw) -> Call:
    mode, antialias = d.pick("linear", "cubic"), d.integer(0, 1)
    x = d.normal(1, 2, *d.ints(2 if mode == "cubic" else d.integer(2, 3), 4, 12))
    return Call(
        "Resize", x, None, *_scales_or_sizes(d, x),
        mode=mode, antialias=antialias, coordinate_transformation_mode=d.pick(*TRANSFORMS),
        cubic_coeff_a=d.pick(-0.5, -0.75), exclude_outside=d.integer(0, 1) if mode == "cubic" else 0,
    )  # fmt: skip


@family
def resize_crop(d: Draw) -> Call:
    # onnxruntime ignores the region along an axis that keeps its length.
    sizes = [d.pick(1, 3, 4, 9) for _ in range(2)]
    return Call(
        "Resize", d.normal(1, 2, 6, 7), d.uniform(-0.2, 1.2, 4), None, sizes,
        axes=[2, 3], mode=d.pick("nearest", "linear", "cubic"),
        coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=5.0,
    )  # fmt: skip


@family
def resize_keeping_aspect(d: Draw) -> Call:
    # onnxruntime ignores the policy for negative axes.
    return Call(
        "Resize", d.normal(1, 2, *d.ints(2, 6, 14)), None, None, d.ints(2, 3, 20),
        axes=d.pick([2, 3], [3, 2]), mode=d.pick("nearest", "linear"),
        keep_aspect_ratio_policy=d.pick("not_larger", "not_smaller"),
    )  # fmt: skip


@family
def old_resize(d: Draw) -> Call:
    x, opset, mode = d.normal(1, 2, *d.ints(2, 4, 10)), d.pick(7, 9, 10), d.pick("nearest", "linear")
    scales = [1.0, 1.0, *(d.pick(1.0, 1.3, 2.0, 2.5, 0.7 if opset == 10 else 3.0) for _ in range(2))]
    if opset == 7:
        return Call("Upsample", x, opset=7, scales=scales, mode=mode)
    return Call("Resize" if opset == 10 else "Upsample", x, np.float32(scales), opset=opset, mode=mode)
