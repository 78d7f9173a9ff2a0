"""Builds a graph and runs it in numpy as it goes, exactly and with rounding. None of this uses the product."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import onnxruntime

from tests.models import parse

STEPS, ROWS, WIDTH = 3, 6, 16
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def _softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


_NUMPY = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power, "MatMul": np.matmul,
    "Exp": np.exp, "Log": np.log, "Sqrt": np.sqrt, "Sin": np.sin, "Cos": np.cos, "Tanh": np.tanh, "Abs": np.abs,
    "Floor": np.floor, "Max": np.maximum, "Greater": np.greater, "Where": np.where, "Softmax": _softmax,
    "Relu": lambda x: np.maximum(x, 0),
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Celu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Cast": lambda x, to: x.astype(np.float64),
    "ArgMax": lambda x, axis, keepdims: x.argmax(axis),
    "Gather": lambda table, index: table[index],
    "Transpose": lambda x, perm: x.transpose(perm),
    "ReduceSum": lambda x, axes: x.sum(tuple(axes), keepdims=True),
    "ReduceMean": lambda x, axes: x.mean(tuple(axes), keepdims=True),
    "ReduceL2": lambda x, axes: np.linalg.norm(x, axis=axes[0], keepdims=True),
    "LayerNormalization": lambda x, w: w * (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5),
}  # fmt: skip


class Tensor(NamedTuple):
    name: str
    exact: np.ndarray
    rounded: np.ndarray


class Builder:
    def __init__(self, precision):
        self.precision, self.limits = precision, ml_dtypes.finfo(DTYPES[precision])
        self.unit = float(self.limits.eps) / 2
        self.lines, self.names, self.weights, self.feeds = [], [], {}, {}
        self.rng, self.harmful = None, False
        """Set for each block, so that one block's draws do not depend on whether another is harmful."""

    def round(self, x):
        return x.astype(DTYPES[self.precision]).astype(np.float64) if x.dtype.kind == "f" else x

    def size(self, sound, harmful):
        """A log-uniform draw from one of two ranges."""
        low, high = harmful if self.harmful else sound
        return low * (high / low) ** self.rng.random()

    def sizes(self, sound, harmful):
        """One for each row. In half of the graphs, only some rows are harmful."""
        usual = sound[0] * (sound[1] / sound[0]) ** self.rng.random()
        is_hit = (self.rng.random((ROWS, 1)) < self.rng.choice([0.3, 1])) | (np.arange(ROWS)[:, None] == 1)
        return np.where(is_hit, self.size(sound, harmful), usual)

    def uniform(self, low, high):
        return self.rng.uniform(low, high, (ROWS, WIDTH))

    def held(self, x):
        """The nearest values that the format holds, so that reading them adds no error."""
        return self.round(np.asarray(x, np.float64))

    def weight(self, x):
        return self._source(self.weights, f"w{len(self.weights)}", x)

    def input(self, x):
        return self._source(self.feeds, f"x{len(self.feeds)}", x)

    def _source(self, table, name, x):
        x = np.asarray(x)
        table[name] = x = x.astype(np.float32) if x.dtype.kind == "f" else x
        exact = x.astype(np.float64) if x.dtype.kind == "f" else x
        return Tensor(name, exact, self.round(exact))

    def node(self, op, text):
        self.names.append(name := f"{op}_{len(self.names)}")
        self.lines.append(f"{name} = {op}{text}")
        return name

    def __call__(self, op, *inputs, on_kernel=False, **attributes):
        """Plain values become weights. With `on_kernel`, the rounded side is onnxruntime's."""
        inputs = [x if isinstance(x, Tensor) else self.weight(x) for x in inputs]
        listed = ", ".join(f"{key} = {value}" for key, value in attributes.items())
        text = f"<{listed}>" * bool(listed) + f"({', '.join(x.name for x in inputs)})"
        exact, rounded = (_NUMPY[op](*(x[side] for x in inputs), **attributes) for side in (1, 2))
        if on_kernel:
            rounded = _on_onnxruntime(op + text, inputs, self.weights)
        return Tensor(self.node(op, text), exact, self.round(rounded))

    def on_grid(self, x, step):
        """The result, and the name of the quantiser."""
        step, zero = self.weight(step), self.weight(np.int8(0))
        codes = self.node("QuantizeLinear", f"({x.name}, {step.name}, {zero.name})")
        name = self.node("DequantizeLinear", f"({codes}, {step.name}, {zero.name})")
        return Tensor(name, x.exact, np.clip(np.rint(x.rounded / step.exact), -128, 127) * step.exact), codes

    def wrapped(self, wrapper, block, h):
        """A Loop or a Scan gives the block one slice of the first axis at a time, which leaves its values the same."""
        if wrapper is None:
            return block(h)
        outer, self.lines, n = self.lines, [], len(self.names)
        if wrapper == "Loop":
            h = h._replace(name=self.node("Gather", f"({h.name}, trip{n})"))
        result = block(h._replace(name=f"slice{n}") if wrapper == "Scan" else h)
        body, self.lines = f"float[?, ?] {result.name}) {{ {' '.join(self.lines)}", outer
        if wrapper == "If":
            other = f"else_branch = no () => (float[?, ?, ?] same{n}) {{ same{n} = Identity({h.name}) }}"
            taken = f"then_branch = yes () => ({body.replace('[?, ?]', '[?, ?, ?]', 1)} }}"
            text = f"<{taken}, {other}>({self.input(True).name})"
        elif wrapper == "Loop":
            head = f"(int64 trip{n}, bool go{n}) => (bool on{n}, "
            text = f"<body = each {head}{body} on{n} = Identity(go{n}) }}>"
            text += f"({self.weight(STEPS).name}, {self.weight(True).name})"
        else:
            text = f"<num_scan_inputs = 1, body = each (float[?, ?] slice{n}) => ({body} }}>({h.name})"
        return result._replace(name=self.node(wrapper, text))

    def model(self, output):
        kinds = {"f": "float", "i": "int64", "b": "bool"}
        inputs = (f"{kinds[x.dtype.kind]}{list(x.shape) if x.ndim else ''} {name}" for name, x in self.feeds.items())
        head = f"g ({', '.join(inputs)}) => (float{list(output.exact.shape)} {output.name})"
        return parse(f"{head} {{ {' '.join(self.lines)} }}", **self.weights)


def _on_onnxruntime(call, inputs, weights):
    x, *others = inputs
    feed = x.rounded.astype(np.float32)
    model = parse(
        f"g (float{list(feed.shape)} {x.name}) => (float y) {{ y = {call} }}",
        **{w.name: weights[w.name] for w in others},
    )
    model.graph.output[0].CopyFrom(onnx.ValueInfoProto(name="y"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {x.name: feed})[0]
