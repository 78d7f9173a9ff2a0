"""Old opsets, attribute combinations and corner cases, which the conformance cases leave out."""

import numpy as np
import pytest

from bisect_prec.errors import NodeError

from . import random_calls, random_spatial_calls  # noqa: F401  (Importing them fills FAMILIES.)
from .draw import FAMILIES, Draw
from .single_node import Call

DRAWS = 60
SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -1.0, 2.0]
ACTIVATIONS = (
    "Celu Elu Erf Gelu HardSigmoid HardSwish LeakyRelu Mish Relu Selu Shrink Sigmoid Softplus Softsign ThresholdedRelu"
)
d = Draw(0)

CORNERS = [
    *(Call(op, SPECIAL) for op in ACTIVATIONS.split()),
    *(Call("Dropout", [1.0, 2.0], opset=opset, outputs=2) for opset in (7, 10, 12)),
    Call("Clip", SPECIAL, opset=7, min=-0.5),
    Call("Clip", SPECIAL, None, 1.0),
    Call("Max", SPECIAL, 0.0),
    Call("Pow", SPECIAL, 0.5),
    Call("Pow", [2, 3, -1], [-1, 2, -3]),
    Call("Div", [-7, 7, 2**62 + 1], [2, -2, 1]),
    Call("Softmax", [[-np.inf, 1], [-np.inf, -np.inf], [np.inf, 1]]),
    Call("LogSoftmax", [-np.inf, 1]),
    Call("ReduceLogSumExp", [[-np.inf, -np.inf], [np.inf, 1]], [1]),
    Call("ReduceSum", 2.0, [0]),
    Call("ReduceMean", [-1, -2]),
    Call("TopK", SPECIAL, [3], outputs=2),
    Call("MatMul", [[0.0]], [[np.inf]]),
    Call("MatMul", np.zeros((3, 2, 0)), np.zeros((0, 2))),
    Call("Gemm", [[1.0]], [[1.0]], [np.nan], beta=0.0),
    Call("Det", [[np.nan, 1], [1, 1]]),
    Call("Cast", [-1.5, 300.0], to=2),
    Call("Cast", [0.1, np.nan, 1e10], to=8),
    Call("Cast", ["1.5", "-INF"], to=1),
    Call("Gather", ["a", "b"], 1),
    Call("Unique", ["b", "a", "b"], outputs=4, sorted=0),
    Call("NonZero", 1.0),
    Call("Compress", [1.0, 2.0], [True, False, True]),
    Call("Slice", [1.0, 2.0, 3.0], [-1], [2**63 - 1], [0], [-1]),
    Call("Concat", np.zeros((2, 0, 4)), d.normal(2, 2, 3), axis=1),
    Call("Split", d.normal(6), opset=7, outputs=2, split=[1, 5]),
    Call("Squeeze", d.normal(1, 2, 1), opset=7, axes=[0]),
    Call("Unsqueeze", d.normal(2), opset=11, axes=[-1, 0]),
    Call("Scatter", d.normal(2, 3), [[2], [0]], d.normal(2, 1), opset=9, axis=1),
    Call("Conv", np.zeros((0, 2, 5)), d.normal(3, 2, 3)),
    Call("ConvTranspose", d.normal(1, 1, 7), d.normal(1, 1, 2), strides=[3], output_shape=[22]),
    Call("MaxPool", d.normal(1, 1, 2), kernel_shape=[3], strides=[2]),
    Call("AveragePool", d.normal(1, 1, 2), kernel_shape=[3], strides=[2]),
    Call("BatchNormalization", d.normal(2, 3, 2), *d.uniform(1, 2, 4, 3, 2), opset=7, spatial=0),
    Call("BatchNormalization", d.normal(4, 3), *d.uniform(1, 2, 4, 3), opset=9),
    Call("Resize", d.normal(10), None, np.float32([0.7])),
    Call("Resize", d.normal(1, 3, 3, 2), None, [1.0, 2, 2, 1], mode="linear"),
    Call("AffineGrid", d.normal(1, 2, 3), [1, 1, 1, 2], align_corners=1),
    Call("STFT", d.normal(1, 8, 2), 2, None, 4),
    Call("DFT", d.normal(2, 3, 4, 1), opset=20),
    Call(
        "TfIdfVectorizer", [1, 2, 2], mode="TFIDF", min_gram_length=1, max_gram_length=1, max_skip_count=0,
        pool_int64s=[1, 2], ngram_counts=[0], ngram_indexes=[1, 0], weights=[1.0, 10.0],
    ),
]  # fmt: skip

INVALID = [
    Call("Gather", [1.0, 2.0], 2),
    Call("Gather", [1.0, 2.0], [-3]),
    Call("GatherElements", [1.0, 2.0], [2]),
    Call("GatherND", [[1.0, 2.0]], [[0, 2]]),
    Call("ScatterElements", [1.0, 2.0], [2], [0.0]),
    Call("ScatterND", [1.0, 2.0], [[-3]], [0.0]),
    Call("TopK", [1.0, 2.0], [3], outputs=2),
    Call("Reshape", [1.0, 2.0], [-2]),
    Call("Split", [1.0, 2.0, 3.0], [1, 1], outputs=2),
    Call("Range", 0.0, 1.0, 0.0),
    Call("Resize", [1.0, 2.0], None, [0.0]),
    Call("RoiAlign", d.normal(1, 1, 4, 4), [[0.0, 0, 2, 2]], [-1]),
    Call("RNN", *d.normal(3, 1, 1, 1), None, np.int32([2]), hidden_size=1),
]


def assert_agrees(call):
    for got, expected in zip(call.reference(), call.onnxruntime(), strict=True):
        if expected.dtype == np.float32:
            np.testing.assert_allclose(got, expected.astype(float), 1e-4, 1e-4, err_msg=str(call), strict=True)
        else:
            np.testing.assert_array_equal(got, expected, err_msg=str(call), strict=True)


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_random_calls_agree(family):
    for seed in range(DRAWS):
        assert_agrees(family(Draw(seed)))


@pytest.mark.parametrize("call", CORNERS, ids=lambda call: call.op)
def test_corner_cases_agree(call):
    assert_agrees(call)


@pytest.mark.parametrize("call", INVALID, ids=lambda call: call.op)
def test_invalid_values_raise_in_both(call):
    with pytest.raises(NodeError):
        call.reference()
    with pytest.raises(Exception, match="Non-zero status code"):
        call.onnxruntime()
