"""The models that the scale benchmark makes for itself."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.models import normal, parse, save

WIDTH, LAYERS = 4096, 64


def large(folder):
    """64 layers of 64 MB in one external file. Layer 40's result overflows float16."""
    folder, rng = Path(folder), np.random.default_rng(0)
    body = " ".join(f"h{i} = MatMul(t{i}, w{i}) t{i + 1} = Tanh(h{i})" for i in range(LAYERS))
    body = body.replace("t41 = Tanh(h40)", "root = Sqrt(square) unit = Div(h40, root) t41 = Tanh(unit)")
    body = body.replace("root =", "square = ReduceSumSquare<axes = [1]>(h40) root =")
    model = parse(f"g (float[4, {WIDTH}] t0) => (float[4, {WIDTH}] t{LAYERS}) {{ {body} }}")
    with (folder / "large.data").open("wb") as stream:
        for layer in range(LAYERS):
            weight = (rng.random((WIDTH, WIDTH), np.float32) - 0.5) * np.float32((12 / WIDTH) ** 0.5)
            tensor = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=weight.shape)
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in ("location", "large.data"), ("offset", stream.tell()), ("length", weight.nbytes):
                tensor.external_data.add(key=key, value=str(value))
            stream.write((weight * (100 if layer == 40 else 1)).tobytes())
            model.graph.initializer.append(tensor)
    (folder / "large.onnx").write_bytes(model.SerializeToString())
    np.save(folder / "large.npy", normal(4, WIDTH))


def deep(folder, nodes, rows):
    """Blocks of MatMul, Add, Tanh and a residual. Any run in float16 fails a tolerance of 1e-5."""
    nodes, rows, rng = int(nodes), int(rows), np.random.default_rng(0)
    graph_nodes, weights, x = [], [], "x"
    for block in range(nodes // 4):
        names = [f"/block.{block}/{part}" for part in ("MatMul", "Add", "Tanh", "Mean")]
        weights += [(f"w{block}", rng.normal(0, 0.05, (32, 32))), (f"b{block}", rng.normal(0, 0.3, 32))]
        steps = [
            ("MatMul", x, f"w{block}"),
            ("Add", names[0], f"b{block}"),
            ("Tanh", names[1]),
            ("Mean", names[2], "x"),
        ]
        graph_nodes += [
            helper.make_node(op, inputs, [name], name) for name, (op, *inputs) in zip(names, steps, strict=True)
        ]
        x = names[-1]
    model = parse("g (float[N, 32] x) => (float[N, 32] y) { y = Identity(x) }")
    model.graph.node[0].input[0] = x
    graph_nodes.append(model.graph.node.pop())
    model.graph.node.extend(graph_nodes)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(value), name) for name, value in weights)
    save(Path(folder), model, {"x": normal(rows, 32)}, f"deep_{nodes}_{rows}")


def quantile_scaler(folder):
    """A million float64 rows through a scaler whose tail float32 cannot follow, and numpy's own list of them."""
    centre, w = np.float32([0, 0, 14, 0]), np.float32([[0.1], [-0.2], [1], [0.1]])
    body = """u = Div(x, top)  rest = Sub(one, u)  odds = Div(u, rest)  logit = Log(odds)
              centred = Sub(logit, centre)  score = MatMul(centred, w)  y = Sigmoid(score)"""
    model = parse(f"g (float[N, 4] x) => (float[N, 1] y) {{ {body} }}", top=128, one=1, centre=centre, w=w)
    rng = np.random.default_rng(0)
    x = rng.uniform(12, 115, (1_000_000, 4))
    x[rng.choice(len(x), 100, replace=False), 2] = 128 - 10 ** rng.uniform(-4.8, -3.5, 100)

    def run(x):
        return 1 / (1 + np.exp(-(np.log(x / 128 / (1 - x / 128)) - centre) @ w))

    save(Path(folder), model, {"x": x}, "scaler")
    np.save(Path(folder, "failing.npy"), x[~np.isclose(run(x.astype(np.float32)), run(x), 1e-3, 1e-3).all(1)])
