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
            _append(model, stream, f"w{layer}", weight * (100 if layer == 40 else 1))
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


HIDDEN, INNER, VOCABULARY, HEADS, TOKENS = 4096, 11008, 32000, 32, 16
_LAYER = """
    {attention_norm}
    q# = MatMul(a#, wq#)  k# = MatMul(a#, wk#)  v# = MatMul(a#, wv#)
    qs# = Reshape(q#, split)  ks# = Reshape(k#, split)  vs# = Reshape(v#, split)
    qh# = Transpose<perm = [1, 0, 2]>(qs#)  kh# = Transpose<perm = [1, 2, 0]>(ks#)
    vh# = Transpose<perm = [1, 0, 2]>(vs#)
    raw# = MatMul(qh#, kh#)  scaled# = Mul(raw#, scale)  masked# = Add(scaled#, causal)  odds# = Softmax(masked#)
    mixed# = MatMul(odds#, vh#)  rows# = Transpose<perm = [1, 0, 2]>(mixed#)  joined# = Reshape(rows#, join)
    attended# = MatMul(joined#, wo#)  h# = Add(x#, attended#)
    {mlp_norm}
    gate# = MatMul(m#, wg#)  up# = MatMul(m#, wu#)  open# = Sigmoid(gate#)  silu# = Mul(gate#, open#)
    inner# = Mul(silu#, up#)  down# = MatMul(inner#, wd#)  x{next} = Add(h#, down#)
"""


def decoder(folder, layers):
    """Llama 7B's shapes in float16, which take 32 layers. The middle layer's `faulty` overflows in its norm."""
    folder, layers, rng = Path(folder), int(layers), np.random.default_rng(0)

    def norm(x, y, is_faulty=False):
        squares = f"big = Mul({x}, gain)  faulty = Mul(big, big)  {y}s = Div(faulty, gain2)"
        return f"""{squares if is_faulty else f"{y}s = Mul({x}, {x})"}  {y}m = ReduceMean<axes = [-1]>({y}s)
            {y}r = Sqrt({y}m)  {y} = Div({x}, {y}r)"""

    blocks = (
        _LAYER.format(attention_norm=norm("x#", "a#"), mlp_norm=norm("h#", "m#", i == layers // 2), next=i + 1).replace(
            "#", str(i)
        )
        for i in range(layers)
    )
    halves = {"scale": 128**-0.5, "causal": np.triu(np.full((TOKENS, TOKENS), -1e4), 1), "gain": 128, "gain2": 128**2}
    model = parse(
        f"""g (int64[{TOKENS}] ids) => (float16[{TOKENS}, {VOCABULARY}] logits) {{
            x0 = Gather(table, ids) {" ".join(blocks)} {norm(f"x{layers}", "last")} logits = MatMul(last, head) }}""",
        split=np.array([TOKENS, HEADS, -1]),
        join=np.array([TOKENS, -1]),
        **{name: np.array(value, np.float16) for name, value in halves.items()},
    )
    shapes = {"table": (VOCABULARY, HIDDEN), "head": (HIDDEN, VOCABULARY)}
    for i in range(layers):
        shapes |= {f"w{kind}{i}": (HIDDEN, HIDDEN) for kind in "qkvo"}
        shapes |= {f"wg{i}": (HIDDEN, INNER), f"wu{i}": (HIDDEN, INNER), f"wd{i}": (INNER, HIDDEN)}
    # Each weight is another window on one pool, since drawing 7e9 numbers takes minutes.
    pool = rng.standard_normal(VOCABULARY * HIDDEN, np.float32)
    table, pool = pool.astype(np.float16), (pool / 96).astype(np.float16)
    with (folder / "decoder.data").open("wb") as stream:
        for name, shape in shapes.items():
            size = shape[0] * shape[1]
            _append(
                model,
                stream,
                name,
                (table if name == "table" else pool)[rng.integers(len(pool) - size + 1) :][:size].reshape(shape),
            )
    save(folder, model, {"ids": rng.integers(VOCABULARY, size=TOKENS)}, "decoder")


def _append(model, stream, name, weight):
    tensor = TensorProto(name=name, data_type=helper.np_dtype_to_tensor_dtype(weight.dtype), dims=weight.shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in ("location", Path(stream.name).name), ("offset", stream.tell()), ("length", weight.nbytes):
        tensor.external_data.add(key=key, value=str(value))
    stream.write(weight.data)
    model.graph.initializer.append(tensor)


def stream(folder):
    """A gain from a slow running mean, which stalls in float16."""
    model = parse(
        """g (float[1, 16] level, float[1, 16] mean) => (float[1, 8] gain, float[1, 16] next) {
            old = Mul(mean, keep)  new = Mul(level, take)  next = Add(old, new)
            centred = Sub(level, next)  scaled = Mul(centred, tenth)
            hidden = MatMul(scaled, w)  active = Tanh(hidden)  logits = MatMul(active, u)  gain = Sigmoid(logits)
        }""",
        keep=0.9995,
        take=0.0005,
        tenth=0.1,
        w=normal(16, 16, seed=1, scale=0.25),
        u=normal(16, 8, seed=2, scale=0.25),
    )
    save(Path(folder), model, {"level": normal(1, 16) - 42, "mean": np.full((1, 16), -60, np.float32)}, "stream")
