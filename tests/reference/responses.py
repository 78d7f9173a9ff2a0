"""Calls that must answer a change of 1e-11 in each float input. Every such input affects an output."""

import numpy as np

from .single_node import Call

rng = np.random.default_rng(1)


def normal(*shape):
    return rng.standard_normal(shape)


def recurrent(op, gates, *more_inputs, outputs=2):
    weights = normal(2, 2 * gates, 3), normal(2, 2 * gates, 2), normal(2, 4 * gates)
    inputs = normal(4, 2, 3) / 2, *weights, np.int32([4, 2]), normal(2, 2, 2), *more_inputs
    return Call(op, *inputs, outputs=outputs, direction="bidirectional", hidden_size=2)


matrix, image = normal(3, 4), normal(1, 4, 4, 4)

RESPONSES = [
    Call("AffineGrid", normal(1, 2, 3), [1, 1, 3, 3]),
    Call("Attention", *normal(3, 1, 2, 3, 5), normal(3, 6), *normal(2, 1, 2, 3, 5), opset=23, softcap=3.0),
    Call("Cast", matrix, to=10),
    Call("CastLike", matrix, np.float32(0)),
    Call("CausalConvWithState", normal(1, 2, 4), normal(2, 1, 3), normal(2), normal(1, 2, 2), opset=27),
    Call("CenterCropPad", matrix, [2, 6]),
    Call("Clip", matrix, -0.5, 0.5),
    Call("Clip", matrix, opset=7, min=-0.5),
    Call("Col2Im", normal(1, 4, 4), [3, 3], [2, 2]),
    Call("Compress", matrix, [True, False, True], axis=0),
    Call("Concat", matrix, matrix, axis=0),
    Call("Conv", image, normal(4, 1, 3, 3), normal(4), group=4, pads=[1] * 4),
    Call("DeformConv", image, normal(2, 4, 2, 2), normal(1, 8, 3, 3), normal(2), normal(1, 4, 3, 3)),
    Call("DepthToSpace", image, blocksize=2),
    Call("DequantizeLinear", np.int8([3, -7]), 0.3),
    Call("Dropout", matrix, 0.3, True),
    Call("Dropout", matrix, opset=10),
    Call("DynamicQuantizeLinear", matrix, outputs=3),
    Call("Expand", matrix, [2, 3, 4]),
    Call("Flatten", image),
    Call("Gather", matrix, [2, 0]),
    Call("GatherElements", matrix, [[2, 0, 1, 1]]),
    Call("GatherND", matrix, [[2, 0]]),
    Call("GlobalAveragePool", image),
    Call("GlobalLpPool", image),
    Call("GlobalMaxPool", image),
    Call("GridSample", image, normal(1, 3, 3, 2), mode="cubic", padding_mode="reflection"),
    Call("GroupNormalization", image, normal(2), normal(2), opset=18, num_groups=2),
    Call("BatchNormalization", image, *rng.uniform(1, 2, (4, 4)), opset=9),
    Call("Identity", matrix),
    Call("LayerNormalization", matrix, normal(4), normal(4), outputs=3),
    Call(
        "LinearAttention", *normal(3, 1, 3, 4), normal(1, 2, 2, 2), *normal(2, 1, 3, 2),
        opset=27, outputs=2, q_num_heads=2, kv_num_heads=2,
    ),
    Call("MaxPool", image, kernel_shape=[2, 2]),
    Call("MaxRoiPool", image, np.float32([[0, 0, 0, 3, 3]]), pooled_shape=[2, 2]),
    Call("MaxUnpool", normal(1, 1, 2), [[[1, 2]]], kernel_shape=[2], strides=[2]),
    Call("NegativeLogLikelihoodLoss", matrix, [0, 3, 1], rng.uniform(1, 2, 4)),
    Call("OneHot", [0, 2], 3, normal(2)),
    Call("Pad", matrix, [1, 0, 0, 1], 0.3),
    Call("Pad", matrix, opset=7, pads=[1, 0, 0, 1], mode="reflect"),
    Call("Reshape", matrix, [-1]),
    Call("Resize", image, None, None, [1, 4, 3, 7], mode="cubic", antialias=1),
    Call("Resize", image, np.float32([1, 1, 2, 2]), opset=10, mode="linear"),
    Call("ReverseSequence", matrix, [1, 2, 3, 3]),
    Call("RoiAlign", image, [[0.3, 0.4, 3.1, 2.6]], [0], output_height=2),
    Call("RotaryEmbedding", image, *normal(2, 1, 4, 2), opset=23),
    Call("Scatter", matrix, [[2, 0, 1, 1]], normal(1, 4), opset=9),
    Call("ScatterElements", matrix, [[2, 0, 1, 1]], normal(1, 4), reduction="mul"),
    Call("ScatterND", matrix, [[1], [1]], normal(2, 4), reduction="add"),
    Call("SimplifiedLayerNormalization", matrix, normal(4)),
    Call("Slice", matrix, [1], [3]),
    Call("SpaceToDepth", image, blocksize=2),
    Call("Split", matrix, [1, 2], outputs=2),
    Call("Squeeze", image),
    Call("TensorScatter", image, normal(1, 4, 1, 4), [2], opset=24),
    Call("Tile", matrix, [2, 1]),
    Call("TopK", matrix, [2], outputs=2),
    Call("Transpose", matrix),
    Call("Trilu", matrix),
    Call("Unsqueeze", matrix, [0]),
    Call("Where", matrix > 0, matrix, normal(4)),
    recurrent("RNN", 1),
    recurrent("GRU", 3),
    recurrent("LSTM", 4, normal(2, 2, 2), normal(2, 6), outputs=3),
]  # fmt: skip

# A tensor that goes in and out of every kind of container.
CONTAINERS = """
    <ir_version: 10, opset_import: ["": 21]>
    containers (float[2, 3] x) => (float[2, 3] y) <int64 zero = {0}> {
        rows = SplitToSequence(x)
        joined = ConcatFromSequence<axis = 0>(rows)
        single = SequenceConstruct(joined)
        pair = SequenceInsert(single, x, zero)
        rest = SequenceErase(pair, zero)
        item = SequenceAt(rest, zero)
        wrapped = Optional(item)
        y = OptionalGetElement(wrapped)
    }
"""
