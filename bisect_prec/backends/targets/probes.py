"""Models of one node, with inputs that are designed to show what a kernel does inside."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from ...base.numerics.formats import Array
from ...graph.model import Values
from ...reference.registry import MICROSOFT
from .shapes import Shapes


class Design(NamedTuple):
    """The mean and the spread of the first input, and of the other factors."""

    first: tuple[float, float]
    others: tuple[float, float]


NOISE = Design((0, 1), (0, 1))
"""The last bits of a sum of noise give its order away."""
DESIGNS = (
    NOISE,
    Design((1, 0.1), (1, 0.1)),  # a long sum stalls
    Design((30, 30), (0, 1)),  # a sum or an exponential overflows, and no square does
    Design((300, 400), (0, 1)),  # a square overflows
    Design((0, 150), (0, 150)),  # attention's products overflow before they are scaled
    Design((0, 600), (0, 600)),  # and after that
)


@dataclass(frozen=True)
class Probe:
    op: str
    inputs: tuple[tuple[int, ...] | Array | None, ...]
    """A shape is filled in by each design, and an array is a constant."""
    attributes: dict[str, Any] = field(default_factory=dict)
    domain: str = ""
    opset: int = 18
    when: Shapes | None = None
    outputs: int = 1

    def model(self, dtype: DTypeLike) -> onnx.ModelProto:
        elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        names = ["" if x is None else f"in{slot}" for slot, x in enumerate(self.inputs)]
        fed, constants = [], []
        for name, x in zip(names, self.inputs, strict=True):
            if isinstance(x, tuple):
                fed.append(helper.make_tensor_value_info(name, elem_type, x))
            elif x is not None:
                constants.append(onnx.numpy_helper.from_array(x.astype(dtype) if x.dtype == np.float64 else x, name))
        results = [helper.make_tensor_value_info(f"out{slot}", elem_type, None) for slot in range(self.outputs)]
        node = helper.make_node(self.op, names, [y.name for y in results], domain=self.domain, **self.attributes)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(MICROSOFT, 1)]
        graph = helper.make_graph([node], "probe", fed, results, constants)
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def feeds(self, design: Design, dtype: DTypeLike) -> Values:
        rng = np.random.default_rng(0)
        return {
            f"in{slot}": rng.normal(*(design.others if slot else design.first), x).astype(np.float16).astype(dtype)
            for slot, x in enumerate(self.inputs)
            if isinstance(x, tuple)
        }


def _reductions() -> list[Probe]:
    probes = []
    for kind in "Sum Mean L1 L2 SumSquare LogSum LogSumExp".split():
        usual = Probe(f"Reduce{kind}", ((32, 4096), np.array([1])))
        probes += [
            usual,
            replace(usual, inputs=((2048, 16), np.array([1])), when="many short sums"),
            replace(usual, inputs=((4096, 32), np.array([0])), when="leading axes"),
        ]
    return [
        *probes,
        Probe("GlobalAveragePool", ((1, 32, 64, 64),)),
        Probe("GlobalAveragePool", ((1, 64, 10, 10),), when="short sums"),
        Probe("AveragePool", ((1, 8, 96, 96),), {"kernel_shape": [64, 64], "strides": [32, 32]}),
        Probe("AveragePool", ((1, 8, 16, 16),), {"kernel_shape": [7, 7]}, when="short sums"),
        Probe("CumSum", ((1, 4096), np.array(1))),
        Probe("Sum", ((256,),) * 8),
        Probe("Mean", ((256,),) * 8),
    ]


def _products() -> list[Probe]:
    rng, (columns, terms, block) = np.random.default_rng(0), (16, 2048, 32)
    codes = rng.integers(0, 256, (columns, terms // block, block // 2), np.uint8)
    weights = codes, rng.uniform(0.01, 0.1, (columns, terms // block))
    how = {"K": terms, "N": columns, "block_size": block, "bits": 4}
    return [
        Probe("MatMul", ((8, 4096), (4096, 8))),
        Probe("MatMul", ((1, 4096), (4096, 64)), when="one row"),
        Probe("Gemm", ((8, 4096), (4096, 8))),
        Probe("Conv", ((1, 256, 4, 6), (8, 256, 3, 3))),
        Probe("ConvTranspose", ((1, 1024, 2, 2), (1024, 4, 2, 2)), {"strides": [2, 2]}),
        Probe("Einsum", ((8, 4096), (4096, 8)), {"equation": "ik,kj->ij"}),
        Probe("MatMulNBits", ((8, terms), *weights), how, MICROSOFT),
        Probe("MatMulNBits", ((1, terms), *weights), how, MICROSOFT, when="one row"),
        Probe("MatMulNBits", ((8, terms), *weights), how | {"accuracy_level": 4}, MICROSOFT, when="int8 activations"),
    ]


def _norms() -> list[Probe]:
    rows, scale, image, channels = (4, 2048), np.ones(2048), (1, 4, 48, 48), (np.ones(4), np.zeros(4))
    return [
        Probe("LayerNormalization", (rows, scale)),
        Probe("SimplifiedLayerNormalization", (rows, scale)),
        Probe("RMSNormalization", (rows, scale), opset=23),
        Probe("SkipLayerNormalization", ((1, *rows), (1, *rows), scale), domain=MICROSOFT),
        Probe("SkipSimplifiedLayerNormalization", ((1, *rows), (1, *rows), scale), domain=MICROSOFT),
        Probe("InstanceNormalization", (image, *channels)),
        Probe("InstanceNormalization", ((2, *image[1:]), *channels), when="several samples"),
        Probe("GroupNormalization", (image, *channels), {"num_groups": 2}, opset=21),
        Probe("BatchNormalization", (image, *channels, np.full(4, 0.3), np.full(4, 0.7))),
        Probe("LpNormalization", (rows,)),
        Probe("LRN", (image,), {"size": 3}),
        Probe("Softmax", ((16, 4096),)),
        Probe("LogSoftmax", ((16, 4096),)),
        Probe("Softplus", (rows,)),
    ]


def _attention() -> list[Probe]:
    """Two heads of 32 features. A few tokens attend to a long past, and many tokens to each other."""
    probes = []
    kinds: list[tuple[int, int, Shapes | None]] = [(4, 508, None), (64, 0, "many tokens")]
    for tokens, past, when in kinds:
        new, cache = (1, tokens, 64), (1, 2, past, 32) if past else None
        keys, lengths = (
            (1, past + tokens, 64),
            (np.array([past + tokens - 1], np.int32), np.array(past + tokens, np.int32)),
        )
        weights = np.random.default_rng(0).normal(0, 0.1, (64, 192)), np.zeros(192)
        heads, grouped = {"num_heads": 2}, {"num_heads": 2, "kv_num_heads": 2}
        probes += [
            Probe("Attention", (new, keys, keys), {"q_num_heads": 2, "kv_num_heads": 2}, opset=23, when=when),
            Probe("Attention", (new, *weights), heads, MICROSOFT, when=when),
            Probe("MultiHeadAttention", (new, keys, keys), heads, MICROSOFT, when=when),
            Probe("GroupQueryAttention", (new, new, new, cache, cache, *lengths), grouped, MICROSOFT, 18, when, 3),
        ]
    return probes


def _others() -> list[Probe]:
    image, twice = (1, 4, 16, 16), np.array([1, 1, 2, 2], np.float32)
    functions = "Abs Cos Elu Erf Exp HardSigmoid HardSwish LeakyRelu Log Mish Relu Selu Sigmoid Sin Sqrt Tanh".split()
    gates = np.random.default_rng(0).normal(0, 0.01, (2, 1, 64, 16))
    return [
        *(Probe(op, (image,)) for op in functions),
        *(Probe(op, (image, image)) for op in ("Add", "Sub", "Mul", "Div", "PRelu")),
        *(Probe(op, (image,), domain=MICROSOFT) for op in ("Gelu", "FastGelu", "QuickGelu")),
        *(Probe("Resize", (image, None, twice), {"mode": mode}) for mode in ("linear", "nearest", "cubic")),
        Probe("Gelu", (image,), opset=20),
        Probe("Pow", (image, np.array(2.0))),
        Probe("MaxPool", (image,), {"kernel_shape": [2, 2]}),
        Probe("GlobalMaxPool", (image,)),
        Probe("ReduceMax", (image, np.array([1]))),
        Probe("GridSample", (image, (1, 8, 8, 2))),
        Probe("LSTM", ((8, 2, 16), *gates), {"hidden_size": 16}),
        Probe("GRU", ((8, 2, 16), *gates[:, :, :48]), {"hidden_size": 16}),
    ]


def all_probes() -> list[Probe]:
    """An operator's usual probe comes before those for other shapes."""
    return [*_reductions(), *_products(), *_norms(), *_attention(), *_others()]
