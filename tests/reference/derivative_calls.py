"""The nodes whose derivatives are checked: those of the other tests, and the modes that they leave out."""

from collections import defaultdict

import numpy as np
from onnx import TensorProto

from bisect_prec.reference.derivatives import constant

from . import (
    random_calls,  # noqa: F401  (Importing it fills FAMILIES.)
    random_spatial_calls,  # noqa: F401
    test_microsoft,
    test_microsoft_attention,
    test_microsoft_layers,
    test_ml,
    test_ml_trees,
    test_quantize,
)
from .attention_inputs import BIAS, KEY, MASKS, PAST, VALUE, WEIGHTS, X, multi_head
from .differential import Case, integers, ms
from .draw import FAMILIES, Draw
from .formulas import FORMULAS
from .quantized_inputs import A, B, grid, scales, signed, unsigned
from .responses import RESPONSES
from .single_node import Call

DRAWS = 20
d = Draw(0)
normal = d.normal
matrix, cube, image = normal(3, 4), normal(2, 3, 4), normal(2, 4, 5, 5)

PRODUCTS = [(4,), (3, 4), (2, 1, 3, 4)], [(4,), (4, 5), (3, 4, 5)]
EQUATIONS = {
    "bij,bjk->bik": [(2, 3, 4), (2, 4, 5)],
    "...ij, ...kj": [(2, 1, 3, 4), (5, 2, 4)],
    "ij,k->j": [(3, 4), (2,)],
    "ij,ij->i": [(3, 4), (3, 1)],
    "i,ij,j->": [(3,), (3, 4), (4,)],
    "ba": [(3, 4)],
}
heads, packed = normal(2, 4, 3, 6), normal(2, 3, 24)
keys, values, past = normal(2, 2, 5, 6), normal(2, 2, 5, 7), (normal(2, 2, 2, 6), normal(2, 2, 2, 7))
stacked = normal(2, 5, 2, 3, 4)


def batch_first(op, gates, states, **attributes):
    weights = normal(2, 2 * gates, 3), normal(2, 2 * gates, 2), normal(2, 4 * gates)
    inputs = normal(3, 4, 3), *weights, np.int32([4, 2, 0]), *normal(states, 3, 2, 2)
    return Case(op, *inputs, layout=1, direction="bidirectional", hidden_size=2, **attributes)


OTHERS = [
    *(Call(op, cube, normal(3, 1)) for op in ("Add", "Sub", "Mul", "Div", "PRelu")),
    *(Call(op, matrix, normal(2, 1, 4), normal()) for op in ("Sum", "Mean", "Max", "Min")),
    Call("Mod", 5 * matrix, normal(4), fmod=1),
    Call("Pow", matrix, 3),
    Call("Pow", matrix, [2, 1, 0, -1]),
    Call("Clip", matrix, 0.5, -0.5),
    Call("Clip", matrix, None, 0.2),
    Call("Dropout", matrix),
    Call("Range", 0.1, 3.0, 0.7),
    *(Call(op, cube, alpha=0.7, opset=24) for op in ("Celu", "Elu", "Selu", "Swish", "HardSigmoid", "LeakyRelu")),
    *(Call(op, normal(2, 3, 4), axis=1) for op in ("Softmax", "LogSoftmax")),
    Call("ReduceProd", [[0.0, 2, 3], [0, 0, 2], [1, 2, 3]], [1]),
    Call("ReduceSum", 2.0, [0]),
    Call("ReduceL1", matrix, noop_with_empty_axes=1),
    *(Call("CumSum", cube, -2, exclusive=e, reverse=r) for e, r in np.ndindex(2, 2)),
    *(Call("MatMul", normal(*a), normal(*b)) for a in PRODUCTS[0] for b in PRODUCTS[1]),
    Call("Gemm", matrix, normal(5, 4), normal(3, 1), transB=1, beta=0.5),
    *(Call("Einsum", *(normal(*s) for s in shapes), equation=equation) for equation, shapes in EQUATIONS.items()),
    Call("Conv", image, normal(6, 2, 1, 1), group=2),
    Call("Conv", image, normal(6, 2, 3, 2), group=2, dilations=[1, 2], pads=[2, 0, 1, 3]),
    Call("Conv", image, normal(3, 4, 2, 2), pads=[3, 0, 0, 3]),
    Call("Conv", image, normal(3, 4, 2, 2), dilations=[2, 1], auto_pad="SAME_LOWER"),
    Call("Conv", image[:1], normal(3, 4, 3, 3)),
    Call("ConvTranspose", normal(1, 1, 7), normal(1, 1, 2), strides=[3], output_shape=[22]),
    Call("Transpose", cube, perm=[1, 2, 0]),
    Call("Concat", np.zeros((2, 0, 4)), cube, normal(2, 1, 4), axis=-2),
    Call("Split", cube, axis=-1, num_outputs=3, outputs=3),
    Case("Split", cube, axis=1, num_outputs=3, outputs=[1, 2]),
    Call("Gather", cube, [[2, -1], [0, 2]], axis=-2),
    Call("Gather", cube, 1, axis=2),
    Call("Expand", normal(3, 1), [2, 1, 4]),
    *(Call("ScatterND", matrix, [[1], [2], [1]], normal(3, 4), reduction=r) for r in ("none", "max", "min")),
    Call("ScatterElements", matrix, [[2, 2, 1]], normal(1, 3), axis=1, reduction="add"),
    Call("LayerNormalization", cube, normal(3, 4), axis=1, outputs=3, epsilon=0.1),
    Call("RMSNormalization", cube, normal(4), axis=1, opset=23),
    Call("InstanceNormalization", image, normal(4), normal(4)),
    Call("GroupNormalization", image, normal(4), normal(4), num_groups=2),
    Call("BatchNormalization", cube, *d.uniform(1, 2, 4, 3, 4), opset=7, spatial=0),
    Call("MeanVarianceNormalization", image),
    Call("LpNormalization", cube, p=1, axis=1),
    Call("LRN", image, size=2, alpha=0.5),
    Call("AffineGrid", normal(2, 3, 4), [2, 1, 2, 3, 2], align_corners=1),
    *(
        Call("Attention", heads, keys, values, normal(3, 6), *past, opset=23, outputs=4, **attributes)
        for attributes in ({"qk_matmul_output_mode": mode, "softcap": 2.0} for mode in (0, 1, 3))
    ),
    Call("Attention", heads, keys, values, normal(4, 3, 5), opset=23, outputs=4, qk_matmul_output_mode=2),
    Call("Attention", heads, keys, values, np.tri(3, 5, -1, bool), opset=23, scale=0.3),
    Call("Attention", heads, keys, values, None, None, None, [4, 5], opset=24, is_causal=1),
    Call(
        "Attention", packed, normal(2, 5, 12), normal(2, 5, 14), None, *past,
        opset=23, outputs=3, q_num_heads=4, kv_num_heads=2, is_causal=1,
    ),
    Call(
        "RotaryEmbedding", packed, *normal(2, 5, 2), [[0, 4, 4], [1, 2, 0]],
        opset=23, num_heads=4, rotary_embedding_dim=4, interleaved=1,
    ),
    batch_first("RNN", 1, 1, outputs=[1]),
    batch_first("GRU", 3, 1, outputs=1),
    batch_first("LSTM", 4, 2, outputs=3),
    batch_first("LSTM", 4, 2, outputs=[2]),
    multi_head(stacked, None, None, BIAS),
    multi_head(X, stacked[..., 1:, :], None, BIAS),
    multi_head(X, KEY, VALUE, BIAS, MASKS["per key"], normal(1, 2, 5, 5), outputs=4, mask_filter_value=-2.0),
    ms("SkipLayerNormalization", cube, matrix, *normal(3, 4), outputs=4),
    ms("SkipSimplifiedLayerNormalization", cube, matrix, *normal(2, 4), outputs=4),
    ms("FusedMatMul", normal(4, 1, 2, 3), normal(5, 2, 3, 6), transBatchA=1),
    ms(
        "QAttention", unsigned(2, 5, 8), (30 * WEIGHTS).astype(np.int8), BIAS, np.float32(0.01), scales(24),
        MASKS["lengths"].astype(np.int32), np.uint8(120), np.int8(3), PAST, num_heads=2, outputs=2,
    ),
    ms("DynamicQuantizeMatMul", normal(5, 16), B, scales(9), signed(9), normal(9)),
    ms(
        "MatMulNBits", normal(2, 3, 40), unsigned(7, 3, 8), scales(7, 3), unsigned(7, 2), None, normal(7),
        K=40, N=7, block_size=16,
    ),
    ms("GatherBlockQuantized", unsigned(20, 24), np.array([3, 1]), scales(20, 3), block_size=16),
    Case("MatMulInteger", A, B, unsigned(12)),
    Case("QLinearMatMul", A, scales(12), unsigned(12), B, *grid(0.02, 3, np.int8), scales(12), unsigned(12)),
    test_ml.ml("LinearRegressor", matrix / 20, coefficients=[0.3, -1, 1, 1], intercepts=[0.5], post_transform="PROBIT"),
    test_ml_trees.regressor(matrix, n_targets=2, **test_ml_trees.random_trees("target", 2)),
    Case("Cast", 9 * matrix, to=TensorProto.INT32),
    Case("CastLike", 9 * matrix, integers(np.int8, 0, 1, 1)),
]  # fmt: skip


def _by_operator():
    tables = (
        test_microsoft.CASES,
        test_microsoft_attention.CASES,
        test_microsoft_layers.CASES,
        {name: case for name, (case, _) in test_microsoft_layers.FUSED.items()},
        test_ml.SMOOTH,
        test_quantize.EXACT,
        test_quantize.REQUANTISING,
    )
    calls = defaultdict(list)
    for call in (
        *OTHERS,
        *RESPONSES,
        *(call for call, _ in FORMULAS if call.op not in constant.STANDARD),
        *(family(Draw(seed)) for family in FAMILIES for seed in range(DRAWS)),
        *(case for table in tables for case in table.values()),
    ):
        calls[call.op if isinstance(call, Call) else call.model.graph.node[0].op_type].append(call)
    return dict(sorted(calls.items()))


CALLS = _by_operator()
