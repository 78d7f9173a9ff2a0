"""A tiny encoder and decoder in Optimum's files, with the plain loops that say what is right."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from tests.models import normal, parse

WORDS, WIDTH, START = 16, 8, 0
SOURCE = [3, 9, 5, 12]
OWN, CROSSED = '"present.0.decoder.key"', '"present.0.encoder.key"'
_PAST = f'float[B, P, {WIDTH}] "past_key_values.0.decoder.key", float[B, S, {WIDTH}] "past_key_values.0.encoder.key"'
_NORM = "square = Mul(x, x)  mean = ReduceMean<axes = [-1]>(square)  root = Sqrt(mean)  unit = Div(x, root)"


def weights(loud_source=None, loud_token=None):
    """The square of a loud word overflows in float16."""
    found = {name: normal(WIDTH, WIDTH, seed=seed, scale=0.5) for seed, name in enumerate(("we", "wk", "wc"))}
    found |= {"sources": normal(WORDS, WIDTH, seed=3), "words": normal(WORDS, WIDTH, seed=4)}
    for table, word in ("sources", loud_source), ("words", loud_token):
        if word is not None:
            found[table][word] *= 400
    return found | {"head": normal(WIDTH, WORDS, seed=7)}


def _encoder(w):
    return parse(
        f"""g (int64[B, S] input_ids, int64[B, S] attention_mask) => (float[B, S, {WIDTH}] last_hidden_state) {{
            x = Gather(sources, input_ids)  {_NORM}  last_hidden_state = MatMul(unit, we)
        }}""",
        sources=w["sources"],
        we=w["we"],
    )


def _decoder(w, with_past):
    inputs = _PAST if with_past else f"float[B, S, {WIDTH}] encoder_hidden_states"
    outputs = f"float[B, Q, {WIDTH}] {OWN}" + ("" if with_past else f", float[B, S, {WIDTH}] {CROSSED}")
    crossed = '"past_key_values.0.encoder.key"' if with_past else CROSSED
    caches = f"{OWN} = MatMul(unit, wk)  {CROSSED} = MatMul(encoder_hidden_states, wc)"
    if with_past:
        caches = f'key = MatMul(unit, wk)  {OWN} = Concat<axis = 1>("past_key_values.0.decoder.key", key)'
    return parse(
        f"""g (int64[B, S] encoder_attention_mask, int64[B, T] input_ids, {inputs})
            => (float[B, T, {WORDS}] logits, {outputs}) {{
            x = Gather(words, input_ids)  {_NORM}  {caches}
            history = ReduceMean<axes = [1]>({OWN})
            query = Add(unit, history)
            keys = Transpose<perm = [0, 2, 1]>({crossed})
            scores = MatMul(query, keys)
            wide = Unsqueeze(encoder_attention_mask, axis)
            live = Cast<to = 9>(wide)
            masked = Where(live, scores, lowest)
            odds = Softmax(masked)
            mixed = MatMul(odds, {crossed})
            hidden = Add(query, mixed)
            logits = MatMul(hidden, head)
        }}""",
        axis=np.array([1]),
        lowest=-1e4,
        **{name: w[name] for name in ("words", "wk", "head", *(() if with_past else ("wc",)))},
    )


def _merged(first, later):
    """As in Optimum, the later branch gives an empty dummy for what follows from the encoder."""
    dummy = onnx.numpy_helper.from_array(np.zeros((0, 1, WIDTH), np.float32))
    nodes = [*later.graph.node, helper.make_node("Constant", [], [CROSSED.strip('"')], value=dummy)]
    bodies = {
        "else_branch": helper.make_graph(first.graph.node, "no_past", [], first.graph.output),
        "then_branch": helper.make_graph(nodes, "with_past", [], first.graph.output),
    }
    choice = helper.make_node("If", ["use_cache_branch"], [x.name for x in first.graph.output], **bodies)
    flag = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    inputs = [*first.graph.input, *later.graph.input[2:], flag]
    graph = helper.make_graph([choice], "merged", inputs, first.graph.output, first.graph.initializer)
    return helper.make_model(graph, opset_imports=first.opset_import, ir_version=first.ir_version)


def export(folder, w, layout="merged", variant="", **generation):
    """`layout` is merged, split, both, or uncached."""
    first, later = _decoder(w, False), _decoder(w, True)
    files = {"encoder_model": _encoder(w)}
    if layout != "merged":
        files["decoder_model"] = first
    if layout in ("split", "both"):
        files["decoder_with_past_model"] = later
    if layout in ("merged", "both"):
        files["decoder_model_merged"] = _merged(first, later)
    folder.mkdir(parents=True, exist_ok=True)
    for name, model in files.items():
        onnx.save(model, folder / f"{name}{variant}.onnx")
    root = folder.parent if folder.name == "onnx" else folder
    (root / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": START} | generation))
    return root


def next_logits(w, source, tokens):
    """In float64, without a cache."""
    w = {name: np.float64(x) for name, x in w.items()}
    encoded, unit = (x / np.sqrt((x * x).mean(-1, keepdims=True)) for x in (w["sources"][source], w["words"][tokens]))
    keys, query = encoded @ w["we"] @ w["wc"], unit[-1] + (unit @ w["wk"]).mean(0)
    odds = np.exp(keys @ query)
    return (query + odds / odds.sum() @ keys) @ w["head"]


def greedy(w, source, count, start=(START,), banned=()):
    tokens = list(start)
    for _ in range(count):
        logits = next_logits(w, source, tokens)
        logits[list(banned)] = -np.inf
        tokens.append(int(logits.argmax()))
    return tokens[len(start) :]


def in_sessions(folder, source, count):
    """The tokens that onnxruntime writes from these files, when it is called as Optimum calls it."""
    sessions = {path.stem: onnxruntime.InferenceSession(path) for path in folder.glob("*.onnx")}
    mask, tokens = np.ones((1, len(source)), np.int64), [START]
    (hidden,) = sessions["encoder_model"].run(None, {"input_ids": np.array([source]), "attention_mask": mask})
    own = crossed = np.zeros((1, 0, WIDTH), np.float32)
    for step in range(count):
        session = (
            sessions.get("decoder_model_merged") or sessions["decoder_with_past_model" if step else "decoder_model"]
        )
        feeds = {
            "input_ids": np.array([tokens[-1:]]),
            "encoder_attention_mask": mask,
            "encoder_hidden_states": hidden,
            "past_key_values.0.decoder.key": own,
            "past_key_values.0.encoder.key": crossed,
            "use_cache_branch": np.array([step > 0]),
        }
        logits, own, *rest = session.run(None, {x.name: feeds[x.name] for x in session.get_inputs()})
        crossed = crossed if step else rest[0]
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[1:]
