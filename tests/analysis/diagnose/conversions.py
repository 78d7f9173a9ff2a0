"""A small network, mistakes to plant in it, and real converters to run on it."""

import onnx
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

from bisect_prec import analyze
from tests.models import normal, parse, save
from tests.quantized import quantized

FEEDS = {"x": normal(32, 32)}
W0, W1 = normal(32, 32, seed=1, scale=0.25), normal(32, 32, seed=3, scale=0.25)
B0, B1 = normal(32, seed=2), normal(32, seed=4)
WEIGHTS = {"w0": W0, "b0": B0, "w1": W1, "b1": B1, "w2": normal(32, 8, seed=5, scale=0.25)}
TEXT = """g (float[N, 32] x) => (float[N, 8] y) {
    fc0 = Gemm(x, w0, b0)  act = LeakyRelu<alpha = 0.3>(fc0)  fc1 = MatMul(act, w1)
    shifted = Add(fc1, b1)  relu = Relu(shifted)  diff = Sub(relu, x)  y = MatMul(diff, w2)
}"""
FORMS = ["float16", "QDQ", "QOperator", "dynamic", "int4"]


def network(old="", new="", **weights):
    return parse(TEXT.replace(old, new), **WEIGHTS | weights)


def converted(form, model, folder, feeds=FEEDS):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    if form == "float16":
        return convert_float_to_float16(model, keep_io_types=True)
    if form == "int4":
        quantizer = MatMulNBitsQuantizer(model, block_size=16)
        quantizer.process()
        return quantizer.model.model
    if form == "dynamic":
        quantization.quantize_dynamic(save(folder, model, feeds)[0], folder / "int8.onnx", reduce_range=True)
        return folder / "int8.onnx"
    options = {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
    return quantized(folder, model, feeds, reduce_range=True, **options)[0]


def beside(original, model, folder, feeds=FEEDS, **options):
    path, data = save(folder, original, feeds, "right")
    return analyze(model, data, reference=str(path), **options)


MISTAKES = {
    "with w1 transposed": (network(w1=W1.T.copy()), {"fc1"}),
    "with w1 multiplied by 2": (network(w1=2 * W1), {"fc1"}),
    "with zeros in b1": (network(b1=0 * B1), {"shifted", "relu"}),
    "without b0": (network("w0, b0", "w0"), {"fc0"}),
    "without relu (Relu)": (
        network("shifted = Add(fc1, b1)  relu = Relu(shifted)", "relu = Add(fc1, b1)"),
        {"relu", "diff"},
    ),
    "with the operands of diff (Sub) swapped": (network("relu, x", "x, relu"), {"diff"}),
    "with Tanh in the place of relu (Relu)": (network("Relu(shifted)", "Tanh(shifted)"), {"relu"}),
}
