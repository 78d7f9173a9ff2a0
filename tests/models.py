"""Small models in ONNX's text format."""

import numpy as np
import onnx
import onnx.parser

_HEADER = '<ir_version: 10, opset_import: ["" : {opset}, "ai.onnx.ml" : 3, "com.microsoft" : 1, "local" : 1]>'


def parse(text, opset=17, **weights):
    """A node without a name gets its first output's. Keyword arrays become initializers, float32 by default."""
    model = onnx.parser.parse_model(_HEADER.format(opset=opset) + text)
    for name, value in weights.items():
        array = value if isinstance(value, np.ndarray) else np.array(value, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    _name_nodes(model.graph)
    return model


def _name_nodes(graph):
    for node in graph.node:
        node.name = node.name or node.output[0]
        for attribute in node.attribute:
            _name_nodes(attribute.g)


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng(seed).normal(size=shape) * scale).astype(np.float32)


def rms_norm():
    """Fails in float16 at `square`, on row 1 alone."""
    model = parse(
        """g (float[N, 16] x) => (float[N, 4] y) {
            square = Pow(x, two)
            mean = ReduceMean<axes = [-1]>(square)
            guarded = Add(mean, epsilon)
            root = Sqrt(guarded)
            unit = Div(x, root)
            y = MatMul(unit, w)
        }""",
        two=2,
        epsilon=1e-6,
        w=normal(16, 4, seed=1, scale=0.25),
    )
    x = normal(4, 16)
    x[1, 3] = 300
    return model, {"x": x}


def save(folder, model, feeds, name="model"):
    """The paths of the model and of its data."""
    onnx.save(model, folder / f"{name}.onnx")
    np.savez(folder / f"{name}.npz", **feeds)
    return folder / f"{name}.onnx", folder / f"{name}.npz"


def loop(body, trips=12, **weights):
    return parse(
        f"""g (float[4] x) => (float[4] y) {{
            loop = Loop(trips, , x) <body = body (int64 i, bool go, float[4] h) => (bool again, float[4] next) {{
                again = Identity(go)  {body}
            }}>
            y = Neg(loop)
        }}""",
        trips=np.array(trips),
        **weights,
    )


def late_overflow():
    return loop("grown = Mul(h, ten) square = Mul(grown, grown) next = Sqrt(square)", trips=4, ten=10)
