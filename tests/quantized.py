"""Models as onnxruntime's own quantiser writes them."""

import numpy as np
from onnxruntime import quantization

from tests.models import normal, parse, save


def cnn():
    model = parse(
        """g (float[N, 3, 12, 12] x) => (float[N, 10] y) {
            c1 = Conv(x, w1, b1)  r1 = Relu(c1)  p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r1)
            c2 = Conv(p, w2)  r2 = Relu(c2)  flat = Flatten(r2)  logits = Gemm(flat, w3)  y = Softmax(logits)
        }""",
        w1=normal(8, 3, 3, 3, seed=1, scale=0.2),
        b1=normal(8, seed=2, scale=0.1),
        w2=normal(8, 8, 3, 3, seed=3, scale=0.15),
        w3=normal(72, 10, seed=4, scale=0.1),
    )
    return model, {"x": normal(16, 3, 12, 12)}


def quantized(folder, model, feeds, **options):
    original, data = save(folder, model, feeds)
    batches = iter([feeds])
    reader = type("Reader", (), {"get_next": lambda self: next(batches, None)})()
    quantization.quantize_static(original, folder / "int8.onnx", reader, **options)
    return folder / "int8.onnx", data, str(original)


def attention(constant):
    model = parse(
        """g (float[6, 8] x, float[6, 8] hidden) => (float[6, 4] y) {
            scores = MatMul(x, w)  mask = Mul(hidden, lowest)  masked = Add(scores, mask)
            p = Softmax(masked)  y = MatMul(p, v)
        }""",
        w=normal(8, 8, seed=1, scale=0.6),
        v=normal(8, 4, seed=2),
        lowest=constant,
    )
    return model, {"x": normal(6, 8), "hidden": np.tile(np.float32([0] * 6 + [1] * 2), (6, 1))}


def loud_channel():
    """One channel of the depthwise convolution is dead, and its weights are 300 times the others'."""
    alive = np.float32([0, 1, 1, 1]).reshape(4, 1, 1, 1)
    first = normal(4, 3, 3, 3, seed=1, scale=0.2) * alive
    second = normal(4, 1, 3, 3, seed=2, scale=0.3) * (300 - 299 * alive)
    model = parse(
        """g (float[N, 3, 10, 10] x) => (float[N, 5, 6, 6] y) {
            c1 = Conv(x, first)  r1 = Relu(c1)  c2 = Conv<group = 4>(r1, second)  r2 = Relu(c2)  y = Conv(r2, third)
        }""",
        first=first,
        second=second,
        third=normal(5, 4, 1, 1, seed=3),
    )
    return model, {"x": normal(8, 3, 10, 10)}


def one_pass_norm():
    body = """square = Mul(x, x)  moment = ReduceMean<axes = [-1]>(square)  mean = ReduceMean<axes = [-1]>(x)
        centre = Mul(mean, mean)  variance = Sub(moment, centre)  size = Abs(variance)  y = MatMul(size, w)"""
    return parse(f"g (float[N, 32] x) => (float[N, 8] y) {{ {body} }}", w=normal(1, 8, seed=1))
