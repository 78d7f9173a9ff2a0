"""Models of one node, and some that break inside a 16-bit kernel."""

import numpy as np

from bisect_prec.api import open_analysis
from bisect_prec.repair.saving.results import tensors_of
from bisect_prec.settings import Settings
from tests.models import normal, parse

X = normal(2, 4, 6, 20)
CHANNELS, LAST = ({"g": normal(n, seed=1), "b": normal(n, seed=2)} for n in (4, 20))


def single(step, x, opset=23, **weights):
    model = parse(f"g (float[{', '.join(map(str, x.shape))}] x) => (float y) {{ y = {step} }}", opset, **weights)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model, x


def emulated(model, x, precision="float16", **settings):
    return tensors_of(open_analysis(model, x, Settings(precision=precision, **settings)), "y")[0]


def counting():
    return single("CumSum(x, axis)", np.ones((1, 4096), "f4"), 17, axis=np.array(1))


def large_variance():
    return single("InstanceNormalization(x, g, b)", normal(2, 4, 16) * 300, 17, **CHANNELS)


def pooled_sum():
    """1,600 values near 70 add up to 112,000."""
    return single("GlobalAveragePool(x)", normal(1, 4, 40, 40) + 70, 17)


def long_product():
    """Terms under 1 are lost once the total is 2,048."""
    return single("MatMul(x, w)", normal(2, 4096, scale=0.02) + 0.9, 17, w=np.ones((4096, 2), "f4"))


def cubic_resize():
    return single('Resize<mode = "cubic">(x, , scales)', normal(1, 2, 4, 4), 17, scales=[1, 1, 2, 2])


def large_boxes():
    """Two boxes of 400 x 400 that are nearly one."""
    model = parse(
        "g (float[1, 2, 4] x) => (int64[N, 3] y) { y = NonMaxSuppression(x, scores, most, overlap) }",
        scores=[[[0.9, 0.8]]],
        most=np.array([5]),
        overlap=[0.5],
    )
    return model, np.float32([[[0, 0, 400, 400], [2, 2, 402, 402]]])
