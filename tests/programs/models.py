"""A stream and a decoder, each with the plain loops that say what is right."""

import numpy as np
import onnxruntime

from tests.models import normal, parse

VOCABULARY, WIDTH = 24, 8
PROMPT = [3, 17, 5]
PAST = ("past_key_values.0.key", "past_key_values.0.value")
LEVEL, START = np.full((1, 4), -44.3, np.float32), np.full((1, 4), -60, np.float32)
KEEP, TAKE = np.float32(0.9995), np.float32(0.0005)


def running_mean(tail="y = Sub(level, next)", **weights):
    """From -60, float16 rounds each step's update away."""
    return parse(
        f"""g (float[N, 4] level, float[N, 4] mean) => (float[N, 4] y, float[N, 4] next) {{
            old = Mul(mean, keep)
            new = Mul(level, take)
            next = Add(old, new)
            {tail}
        }}""",
        keep=KEEP,
        take=TAKE,
        **weights,
    )


def means(levels, start, dtype):
    mean, found = start.astype(dtype), []
    for level in levels:
        found.append(mean := mean * dtype(KEEP) + level.astype(dtype) * dtype(TAKE))
    return np.float64(found)


def decoder_weights(outlier=0.0):
    weights = {name: normal(WIDTH, WIDTH, seed=seed, scale=0.5) for seed, name in enumerate(("wq", "wk", "wv"))}
    weights |= {"words": normal(VOCABULARY, WIDTH, seed=3), "places": normal(32, WIDTH, seed=4)}
    weights["words"][PROMPT[1], 0] += outlier
    return weights | {"head": normal(WIDTH, VOCABULARY, seed=5)}


def decoder(weights, head_size=WIDTH, more_inputs=""):
    """One head of attention, with Optimum's names. The data for `more_inputs` is never read."""
    key, value = (f'"{name}"' for name in PAST)
    past, present = (f"float[B, 1, {length}, {head_size}]" for length in ("past_length", "total_length"))
    return parse(
        f"""g (int64[B, T] input_ids, int64[B, total_length] attention_mask, int64[B, T] position_ids,
               {past} {key}, {past} {value} {more_inputs})
            => (float[B, T, {VOCABULARY}] logits, {present} "present.0.key", {present} "present.0.value") {{
            word = Gather(words, input_ids)
            place = Gather(places, position_ids)
            x = Add(word, place)
            square = Mul(x, x)
            mean = ReduceMean<axes = [-1]>(square)
            root = Sqrt(mean)
            unit = Div(x, root)
            h = Unsqueeze(unit, axis)
            q = MatMul(h, wq)
            k = MatMul(h, wk)
            v = MatMul(h, wv)
            "present.0.key" = Concat<axis = 2>({key}, k)
            "present.0.value" = Concat<axis = 2>({value}, v)
            keys = Transpose<perm = [0, 1, 3, 2]>("present.0.key")
            scores = MatMul(q, keys)
            counts = CumSum(attention_mask, one)
            columns = Unsqueeze(counts, middle)
            later = Add(position_ids, one)
            rows = Unsqueeze(later, ends)
            seen = LessOrEqual(columns, rows)
            masked = Where(seen, scores, lowest)
            odds = Softmax(masked)
            mixed = MatMul(odds, "present.0.value")
            flat = Squeeze(mixed, axis)
            hidden = Add(flat, unit)
            logits = MatMul(hidden, head)
        }}""",
        axis=np.array([1]),
        one=np.array(1),
        middle=np.array([1, 2]),
        ends=np.array([1, 3]),
        lowest=-1e4,
        **weights,
    )


def next_logits(weights, tokens):
    """In float64, from the whole sequence and without a cache."""
    w = {name: np.float64(x) for name, x in weights.items()}
    x = w["words"][tokens] + w["places"][: len(tokens)]
    x /= np.sqrt((x * x).mean(-1, keepdims=True))
    odds = np.exp((x @ w["wk"]) @ (x[-1] @ w["wq"]))
    return (odds / odds.sum() @ (x @ w["wv"]) + x[-1]) @ w["head"]


def greedy(weights, prompt, count):
    """Each step's logits."""
    tokens, found = list(prompt), []
    for _ in range(count):
        found.append(next_logits(weights, tokens))
        tokens.append(found[-1].argmax())
    return np.array(found)


def in_a_session(path, prompt, tokens, dtype):
    """Each step's logits from onnxruntime, with a cache of this type, when it is made to read these tokens."""
    session, found = onnxruntime.InferenceSession(path), []
    caches, past = [np.zeros((1, 1, 0, WIDTH), dtype)] * 2, 0
    for new in (prompt, *([token] for token in tokens[:-1])):
        places, past = np.arange(past, past + len(new))[None], past + len(new)
        feeds = {"input_ids": np.array([new]), "attention_mask": np.ones((1, past), int), "position_ids": places}
        logits, *caches = session.run(None, feeds | dict(zip(PAST, caches, strict=True)))
        found.append(logits[0, -1])
    return np.array(found)
