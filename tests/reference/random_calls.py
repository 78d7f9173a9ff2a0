"""Random calls of other operators that have many attributes, or that changed between opsets."""

from typing import Any

import numpy as np

from .draw import Draw, family
from .single_node import Call


def _recurrent(d: Draw, op: str, gates: int, functions: list[str], **attributes: Any) -> Call:
    direction = d.pick("forward", "reverse", "bidirectional")
    sides, steps, batch, hidden = 1 + (direction == "bidirectional"), 4, 3, 5
    weights = [d.normal(sides, gates * hidden, width) / 2 for width in (2, hidden)]
    optional = [d.normal(sides, 2 * gates * hidden), np.int32(d.ints(batch, 0, steps))]
    optional.append(d.normal(sides, batch, hidden))
    if op == "LSTM":
        optional += [d.normal(sides, batch, hidden), d.normal(sides, 3 * hidden)]
    if d.pick(False, True):
        count = len(functions) * sides
        attributes["activations"] = functions * sides
        attributes["activation_alpha"] = d.uniform(0.1, 0.6, count).tolist()
        attributes["activation_beta"] = d.uniform(0.1, 0.6, count).tolist()
    return Call(
        op, d.normal(steps, batch, 2), *weights, *map(d.maybe, optional),
        opset=d.pick(7, 14, 22), outputs=2 + (op == "LSTM"),
        direction=direction, hidden_size=hidden, clip=d.maybe(0.75), **attributes,
    )  # fmt: skip


def _activation(d: Draw) -> str:
    return d.pick("Affine", "Elu", "HardSigmoid", "LeakyRelu", "Relu", "ScaledTanh", "Softplus", "Softsign")


@family
def rnn(d: Draw) -> Call:
    return _recurrent(d, "RNN", 1, [_activation(d)])


@family
def gru(d: Draw) -> Call:
    functions = [d.pick("Sigmoid", "HardSigmoid"), _activation(d)]
    return _recurrent(d, "GRU", 3, functions, linear_before_reset=d.integer(0, 1))


@family
def lstm(d: Draw) -> Call:
    functions = [d.pick("Sigmoid", "HardSigmoid"), _activation(d), _activation(d)]
    return _recurrent(d, "LSTM", 4, functions, input_forget=d.integer(0, 1))


@family
def pad(d: Draw) -> Call:
    x, opset = d.normal(*d.ints(d.integer(1, 3), 5, 7)), d.pick(7, 11, 19)
    mode = d.pick("constant", "edge", "reflect", "wrap" if opset == 19 else "constant")
    pads = d.ints(2 * x.ndim, -1, 2)
    if opset == 7:
        return Call("Pad", x, opset=7, pads=pads, mode=mode, value=1.5)
    return Call("Pad", x, pads, d.maybe(np.float32(1.5)), opset=opset, mode=mode)


@family
def slice_(d: Draw) -> Call:
    x, starts, ends, axes = d.normal(4, 5, 6), d.ints(2, -8, 8), d.ints(2, -8, 8), d.pick([0, 2], [2, 1])
    if d.pick(False, True):
        return Call("Slice", x, opset=7, starts=starts, ends=ends, axes=d.maybe(axes))
    return Call("Slice", x, starts, ends, axes, [d.pick(-2, -1, 1, 3) for _ in axes], opset=d.pick(10, 13))


@family
def softmax(d: Draw) -> Call:
    op = d.pick("Softmax", "LogSoftmax", "Hardmax")
    return Call(op, d.normal(2, 3, 4), opset=d.pick(7, 11, 13), axis=d.maybe(d.integer(-3, 2)))


@family
def reduction(d: Draw) -> Call:
    name = d.pick("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
    x = d.uniform(1, 4, 2, 3, 4).astype(np.float32 if "Log" in name else d.pick(np.float32, np.int64))
    opset, axes, keepdims = d.pick(7, 11, 13, 18), d.pick(None, [1], [-1, 0]), d.integer(0, 1)
    if opset < (13 if name == "Sum" else 18):
        return Call(f"Reduce{name}", x, opset=opset, axes=axes, keepdims=keepdims)
    return Call(f"Reduce{name}", x, axes, opset=opset, keepdims=keepdims, noop_with_empty_axes=d.integer(0, 1))


@family
def top_k(d: Draw) -> Call:
    x, k, axis = d.normal(4, 5, 6).round(), d.integer(1, 4), d.integer(-3, 2)
    return d.pick(
        Call("TopK", x, opset=7, outputs=2, k=k, axis=axis),
        Call("TopK", x, [k], opset=11, outputs=2, axis=axis, largest=d.integer(0, 1)),
    )


@family
def range_(d: Draw) -> Call:
    start, step = d.integer(-9, 9) / 10, d.pick(0.1, 0.3, 0.7, -0.1, -0.6)
    return Call("Range", *np.float32([start, start + step * d.integer(0, 20), step]))


@family
def grid_sample(d: Draw) -> Call:
    mode, opset = d.pick("nearest", "linear", "cubic"), d.pick(16, 20, 22)
    rank = 2 if mode == "cubic" or opset == 16 else d.integer(2, 3)
    x, grid = d.normal(2, 2, *d.ints(rank, 2, 5)), d.uniform(-3, 3, 2, *[4] * rank, rank)
    return Call(
        "GridSample", x, grid, opset=opset, mode="bi" + mode if opset == 16 and mode != "nearest" else mode,
        padding_mode=d.pick("zeros", "border", "reflection"), align_corners=d.integer(0, 1),
    )  # fmt: skip


@family
def deform_conv(d: Draw) -> Call:
    group, offset_group, stride, dilation = d.ints(4, 1, 2)
    size = (8 - dilation - 1) // stride + 1
    offset, mask = d.normal(2, offset_group * 8, size, size), d.normal(2, offset_group * 4, size, size)
    return Call(
        "DeformConv", d.normal(2, 4, 7, 7), d.normal(6, 4 // group, 2, 2), offset, d.normal(6), d.maybe(mask),
        group=group, offset_group=offset_group, strides=[stride] * 2, dilations=[dilation] * 2,
        pads=[1, 0, 0, 1],
    )  # fmt: skip


def _boxes(d: Draw, count: int) -> np.ndarray:
    corners = d.uniform(-3, 12, count, 2)
    return np.concatenate([corners, corners + d.uniform(0, 10, count, 2)], 1)


@family
def roi_align(d: Draw) -> Call:
    opset = d.pick(10, 16)
    return Call(
        "RoiAlign", d.normal(2, 2, 9, 8), _boxes(d, 3), d.ints(3, 0, 1),
        opset=opset, output_height=d.integer(1, 3), output_width=d.integer(1, 3), mode=d.pick("avg", "max"),
        sampling_ratio=d.integer(0, 2), spatial_scale=d.pick(0.5, 1.0),
        coordinate_transformation_mode=d.maybe("output_half_pixel") if opset == 16 else None,
    )  # fmt: skip


@family
def max_roi_pool(d: Draw) -> Call:
    rois = np.concatenate([np.float32([[0], [1], [1]]), _boxes(d, 3).round()], 1)
    x = d.normal(2, 2, 9, 8)
    return Call("MaxRoiPool", x, rois, pooled_shape=d.ints(2, 1, 7), spatial_scale=d.pick(0.5, 1.0))


@family
def non_max_suppression(d: Draw) -> Call:
    boxes, scores = np.abs(np.stack([_boxes(d, 20), _boxes(d, 20)])), d.normal(2, 2, 20).round(1)
    limits = [d.integer(0, 12)], d.uniform(0, 0.5, 1), d.maybe(np.float32([0.1]))
    return Call("NonMaxSuppression", boxes, scores, *limits, opset=d.pick(10, 11), center_point_box=d.integer(0, 1))


@family
def dft(d: Draw) -> Call:
    inverse, onesided, axis = d.integer(0, 1), d.integer(0, 1), d.pick(1, 2, -2)
    x = d.normal(2, *d.ints(2, 3, 8), 1 + inverse if onesided else d.integer(1, 2))
    # onnxruntime does not crop or pad a one-sided spectrum to fit the length.
    length = d.maybe(2 * x.shape[axis] - d.integer(1, 2) if inverse and onesided else d.integer(3, 10))
    if d.pick(False, True):
        return Call(
            "DFT",
            x,
            length,
            opset=17,
            axis=d.maybe(1) if axis == 1 else axis,
            inverse=inverse,
            onesided=onesided,
        )
    return Call("DFT", x, length, axis, opset=20, inverse=inverse, onesided=onesided)


@family
def stft(d: Draw) -> Call:
    length, onesided = d.integer(4, 9), d.integer(0, 1)
    x = d.normal(2, 30, *d.pick((), (1,), (2 - onesided,)))
    return Call("STFT", x, d.integer(1, 5), d.maybe(d.normal(length)), length, onesided=onesided)


@family
def mel_weight_matrix(d: Draw) -> Call:
    edges = np.float32(d.pick(0, 20, 300)), np.float32(d.pick(4000, 7600))
    return Call("MelWeightMatrix", d.integer(4, 40), d.pick(64, 400), 16000, *edges)


@family
def tfidf(d: Draw) -> Call:
    shortest = d.integer(1, 2)
    return Call(
        "TfIdfVectorizer", d.rng.integers(0, 3, d.pick((12,), (3, 12))),
        mode=d.pick("TF", "IDF", "TFIDF"), min_gram_length=shortest, max_gram_length=d.integer(shortest, 3),
        max_skip_count=d.integer(0, 2), pool_int64s=[0, 2, 0, 1, 1, 1, 2, 0, 1], ngram_counts=[0, 2, 6],
        ngram_indexes=[0, 1, 2, 3, 4], weights=d.maybe(d.uniform(1, 2, 5).tolist()),
    )  # fmt: skip
