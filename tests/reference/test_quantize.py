"""Quantised operators: against onnxruntime with rounding, and against the float formula without."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, parser

from bisect_prec.reference.ops.quantize import dynamic_quantize_linear, quantize_linear
from bisect_prec.reference.registry import find_operator

from .differential import Case, checked_outputs, integers, ms, normal
from .quantized_inputs import BIAS, F32, I8, U8, A, B, grid, scales, signed, unsigned
from .single_node import run_onnxruntime

X = normal(4, 6, 5)


IMAGE, FILTERS, GEOMETRY = unsigned(2, 4, 7, 7), signed(6, 2, 3, 3), {"group": 2, "pads": [1, 0, 2, 1]}
CONV_INPUTS = (*grid(), FILTERS, scales(6), np.zeros(6, I8), *grid(0.31), integers(np.int32, -999, 999, 6))
OTHER = (unsigned(16, seed=1), *grid(0.0117, 90))

EXACT = {
    "QuantizeLinear ties and ends": Case("QuantizeLinear", F32([-1, 1, 3, 5, 999, -999, np.inf, np.nan]), *grid(2, 3)),
    "QuantizeLinear 10": Case("QuantizeLinear", X, F32(0.01), version=10),
    "QuantizeLinear per axis": Case("QuantizeLinear", X, scales(5), signed(5), axis=-1),
    "QuantizeLinear blocked": Case("QuantizeLinear", X, scales(4, 2, 5), signed(4, 2, 5), block_size=4),
    "QuantizeLinear output_dtype": Case("QuantizeLinear", X, F32(2**-14), output_dtype=TensorProto.INT16),
    "DequantizeLinear 10": Case("DequantizeLinear", A, *grid(), version=10),
    "DequantizeLinear int32": Case("DequantizeLinear", BIAS, scales(9), axis=0),
    "DequantizeLinear blocked": Case("DequantizeLinear", B, scales(16, 3), signed(16, 3), block_size=4),
    **{
        f"DynamicQuantizeLinear {name}": Case("DynamicQuantizeLinear", x, outputs=3)
        for name, x in {"mixed": X, "positive": abs(X), "negative": -abs(X), "zeros": 0 * X}.items()
    },
    "MatMulInteger": Case("MatMulInteger", unsigned(2, 3, 16), B),
    "MatMulInteger per column": Case("MatMulInteger", A, B, U8(7), signed(9)),
    "ConvInteger": Case("ConvInteger", IMAGE, unsigned(6, 2, 3, 3), U8(9), U8(130), **GEOMETRY),
    "microsoft QuantizeLinear": ms("QuantizeLinear", X, scales(6), signed(6), axis=1),
    "microsoft DequantizeLinear": ms("DequantizeLinear", A, *grid()),
    "QGemm to float": ms("QGemm", A, *grid(), B, scales(9), np.zeros(9, I8), BIAS, alpha=0.5),
    "MatMulIntegerToFloat": ms("MatMulIntegerToFloat", A, B, F32(0.1), scales(9), U8(5), signed(9), normal(9)),
    "MatMulIntegerToFloat swapped": ms("MatMulIntegerToFloat", A, B, scales(9), F32(0.1)),
}

REQUANTISING = {
    "QLinearMatMul": Case("QLinearMatMul", A, *grid(), B, scales(9), signed(9), *grid(0.37)),
    "QLinearConv": Case("QLinearConv", IMAGE, *CONV_INPUTS, strides=[2, 1], **GEOMETRY),
    "QLinearConv channels last": ms("QLinearConv", unsigned(2, 7, 7, 4), *CONV_INPUTS, channels_last=1, group=2),
    "QGemm": ms("QGemm", A.T, *grid(), B.T, scales(9), signed(9), BIAS, *grid(0.37), transA=1, transB=1),
    "QLinearAdd": ms("QLinearAdd", A, *grid(), *OTHER, *grid(0.0271)),
    "QLinearAdd without a zero point": ms("QLinearAdd", A, *grid(), *OTHER, F32(0.0271)),
    "QLinearMul": ms("QLinearMul", A, *grid(), *OTHER, *grid(0.0271)),
    "QLinearSigmoid": ms("QLinearSigmoid", A, *grid(), *grid(1 / 256, 0)),
    "QLinearLeakyRelu": ms("QLinearLeakyRelu", A, *grid(), *grid(0.0171, 30), alpha=0.2),
    **{
        f"QLinearSoftmax {opset}": ms(
            "QLinearSoftmax", unsigned(9, 4, 3), *grid(), *grid(1 / 256, 0), axis=1, opset=opset
        )
        for opset in (11, 13)
    },
    "QLinearConcat": ms("QLinearConcat", *grid(), A, *grid(), A, *grid(0.0117, 90), axis=-1, fed=[2]),
    "QLinearWhere": ms("QLinearWhere", A > 99, A, *grid(), *OTHER, *grid(0.0271), fed=[1]),
    **{
        f"QLinearAveragePool {last} {padded}": ms(
            "QLinearAveragePool",
            IMAGE,
            *grid(),
            *grid(0.0171),
            kernel_shape=[3, 3],
            pads=[1, 1, 1, 1],
            channels_last=last,
            count_include_pad=padded,
        )
        for last in (0, 1)
        for padded in (0, 1)
    },
    **{
        f"QLinearGlobalAveragePool {last}": ms(
            "QLinearGlobalAveragePool", IMAGE, *grid(), *grid(0.0071), channels_last=last
        )
        for last in (0, 1)
    },
}


@pytest.mark.parametrize("name", EXACT)
def test_matches_onnxruntime(name):
    EXACT[name].assert_matches_onnxruntime()


@pytest.mark.parametrize("name", REQUANTISING)
def test_requantising_matches_onnxruntime_but_for_ties(name):
    REQUANTISING[name].assert_matches_onnxruntime(steps=1)


@pytest.mark.parametrize("name", REQUANTISING)
def test_unrounded_values_pass_through_in_float64(name):
    case = REQUANTISING[name]
    node = case.model.graph.node[0]
    function = find_operator(node.domain, node.op_type, 21).function
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in case.model.graph.initializer}
    weights = {key: x.astype(np.float64) if x.dtype == F32 else x for key, x in weights.items()}
    ((fed, codes),) = case.feeds.items()
    direction = normal(*codes.shape).astype(np.float64)

    def unrounded(step):
        values = weights | {fed: codes + step * direction}
        return function(*(values.get(key) for key in node.input), rounding=False, **attributes)

    start = unrounded(0.0)
    assert np.abs(np.clip(start, 0, 255) - case.reference()[0]).max() <= 0.5 + 1e-9
    fine, coarse = (unrounded(1e-9) - start) / 1e-9, (unrounded(1e-5) - start) / 1e-5
    assert np.abs(fine - coarse).max() < 1e-2 * np.abs(coarse).max()


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("stored", ["INT4", "UINT4", "FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2"])
def test_narrow_types(stored, saturate):
    model = parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        narrow (float[N] x) => (float[N] y) <float scale = {{0.25}}, {stored.lower()} zero = {{0}}> {{
            codes = QuantizeLinear <saturate = {saturate if "FLOAT" in stored else 1}> (x, scale, zero)
            y = DequantizeLinear(codes, scale, zero)
        }}""")
    x = np.concatenate([normal(50), 30 * normal(20), F32([1e6, -1e6])])
    zero_point = np.zeros((), getattr(ml_dtypes, stored.lower().replace("8e", "8_e")))
    codes = quantize_linear(x, np.array(0.25), zero_point, saturate=saturate)
    assert codes.dtype == zero_point.dtype
    got = Case("DequantizeLinear", codes, F32(0.25), zero_point, fed=[]).reference()[0]
    np.testing.assert_array_equal(got, run_onnxruntime(model, {"x": x})[0])


@pytest.mark.parametrize(
    ("zero_point", "expected"),
    [
        (U8(10), [-590, 10.2, 610]),
        (U8(0), [0, 0.2, 600]),
        (I8(-128), [-128, -127.8, 472]),
        (I8(0), [-600, 0.2, 600]),
        (U8(255), [-345, 255.2, 855]),
        (None, [0, 0.2, 600]),
    ],
)
def test_without_rounding_only_a_floor_at_real_zero_is_kept(zero_point, expected):
    got = quantize_linear(np.array([-300, 0.1, 300]), np.array(0.5), zero_point, rounding=False)
    np.testing.assert_allclose(got, expected, rtol=1e-15)


def test_dynamic_quantisation_without_rounding_loses_nothing():
    # The zero point rounds to 0, so a clamp would lose the negative value.
    x = np.array([-1e-3, 1 / 3, 7.0])
    y, scale, zero_point = dynamic_quantize_linear(x, rounding=False)
    assert (zero_point.dtype, zero_point) == (U8, 0)
    np.testing.assert_allclose(y * scale, x, rtol=1e-15)


@pytest.mark.parametrize("product", ["MatMulInteger", "ConvInteger"])
def test_integer_products_of_unrounded_values_are_float64(product):
    x, w = normal(1, 1, 3, 3).astype(np.float64) / 3, signed(1, 1, 3, 3)
    codes, scale, zero_point = dynamic_quantize_linear(x, rounding=False)
    got = find_operator("", product, 21).function(codes, w, zero_point) * scale
    np.testing.assert_allclose(got, x @ w if product == "MatMulInteger" else (x * w).sum(), rtol=1e-12)


def test_a_pair_in_a_graph_is_the_identity():
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        pair (float[N] x) => (float[N] y) <float scale = {0.1}, int8 zero = {3}> {
            codes = QuantizeLinear(x, scale, zero)
            y = DequantizeLinear(codes, scale, zero)
        }""")
    x = np.array([-99.0, 1 / 3, 99.0])
    np.testing.assert_allclose(checked_outputs(model, {"x": x})[0], x, rtol=1e-14)


def test_zero_points_per_row():
    zero_points = unsigned(12)
    expected = (A.astype(int) - zero_points[:, None]) @ B
    np.testing.assert_array_equal(Case("MatMulInteger", A, B, zero_points).reference()[0], expected)


def test_dynamic_quantize_matmul_does_not_round_its_input():
    a, b_scale, b_zero_point, bias = normal(5, 16), scales(9), signed(9), normal(9)
    case = ms("DynamicQuantizeMatMul", a, B, b_scale, b_zero_point, bias)
    case.assert_matches_onnxruntime(tolerance=0.1)
    expected = a.astype(np.float64) @ ((B - b_zero_point.astype(np.float64)) * b_scale) + bias
    np.testing.assert_allclose(case.reference()[0], expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("zero_points", ["none", "packed", "float"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_matmul_n_bits(bits, zero_points):
    # 40 inputs make two blocks and a half.
    given = {"none": None, "packed": unsigned(7, -(-3 * bits // 8)), "float": normal(7, 3)}[zero_points]
    inputs = (normal(2, 3, 40), unsigned(7, 3, 2 * bits), scales(7, 3), given, None, normal(7))
    case = ms("MatMulNBits", *inputs, K=40, N=7, bits=bits, block_size=16)
    case.assert_float64()
    if bits == 4 or zero_points != "float":
        case.assert_matches_onnxruntime(tolerance=1e-4)


def test_matmul_n_bits_with_reordered_groups():
    packed, groups = unsigned(7, 1), integers(np.int32, 0, 1, 32)
    weights = (normal(3, 32), unsigned(7, 2, 8), scales(7, 2))
    with_floats, with_packed = (
        ms("MatMulNBits", *weights, zero_points, groups, K=32, N=7, block_size=16)
        for zero_points in (np.hstack([packed % 16, packed // 16]).astype(F32), packed)
    )
    with_floats.assert_matches_onnxruntime()
    # onnxruntime ignores packed zero points when groups are reordered.
    np.testing.assert_array_equal(with_packed.reference(), with_floats.reference())


def test_matmul_n_bits_ignores_the_accuracy_level():
    inputs = (normal(3, 32), unsigned(7, 1, 16), scales(7, 1))
    exact, coarse = (ms("MatMulNBits", *inputs, K=32, N=7, block_size=32, accuracy_level=n) for n in (0, 4))
    np.testing.assert_array_equal(coarse.reference(), exact.reference())


INDICES = np.array([[3, -1], [0, 17]])


@pytest.mark.parametrize("with_zero_points", [False, True])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_gather_packed_blocks(bits, with_zero_points):
    zero_points = unsigned(20, -(-3 * bits // 8)) if with_zero_points else None
    inputs = (unsigned(20, 6 * bits), INDICES, scales(20, 3), zero_points)
    case = ms("GatherBlockQuantized", *inputs, bits=bits, block_size=16, fed=[1, 2])
    case.assert_matches_onnxruntime()
    case.assert_float64()


@pytest.mark.parametrize("quantize_axis", [0, -1])
@pytest.mark.parametrize("gather_axis", [0, 1])
def test_gather_int4_blocks(gather_axis, quantize_axis):
    blocks = (2, 24) if quantize_axis == 0 else (20, 2)
    data, zero_points = integers(ml_dtypes.int4, -8, 7, 20, 24), integers(ml_dtypes.int4, -8, 7, *blocks)
    inputs = (data, np.array([[3, -1], [99, 17]]), scales(*blocks), zero_points)
    axes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis}
    ms("GatherBlockQuantized", *inputs, block_size=16, fed=[1], **axes).assert_matches_onnxruntime()
