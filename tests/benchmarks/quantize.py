"""The files of `fix` beside the usual presets: their size, their speed, and their error on other data.

    python -m tests.benchmarks.quantize FOLDER [smollm2] [reranker] [resnet]

FOLDER holds the exports that docs/quantizing.md lists. Every file is judged here with plain onnxruntime and numpy,
against the float32 original, on data that `fix` was not given.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnxruntime import quantization
from scipy.special import log_softmax
from scipy.stats import spearmanr
from sklearn.datasets import load_sample_images
from tokenizers import Tokenizer

from bisect_prec.repair.quantize.worker import Reader

from . import texts
from .measure import product

ROUNDS, TOKENS = 9, 16


class Language:
    flags = "--decode 32 --precision int4 --max-size 105 --metric kl:0.3"
    presets = ("smollm2_int4", "smollm2_k_quant_mixed")

    def __init__(self, folder, scratch):
        self.data = scratch / "prompts.txt"
        self.data.write_text("\n".join(texts.PROMPTS))
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.others = [self.feeds(tokenizer.encode(text).ids) for text in texts.PROSE]
        self.calibration = [self.feeds(tokenizer.encode(text).ids) for text in texts.PROMPTS]

    @staticmethod
    def feeds(tokens, past=0):
        cache = np.zeros((1, 3, past, 64), np.float32)
        caches = {f"past_key_values.{layer}.{kind}": cache for layer in range(30) for kind in ("key", "value")}
        return {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, past + len(tokens)), np.int64), **caches}

    def timed(self):
        return [self.feeds([100], past) for past in range(16, 16 + TOKENS)]

    def error(self, got, right):
        got, right = (log_softmax(np.concatenate(x, axis=1), -1) for x in (got, right))
        return f"KL {(np.exp(right) * (right - got)).sum(-1).mean():.3f}"


class Reranker:
    flags = "--precision int8 --metric spearman:0.8 --group 6"
    presets = ()

    def __init__(self, folder, scratch):
        given, others = range(0, 30, 2), range(1, 30, 2)
        self.data = scratch / "pairs.tsv"
        self.data.write_text("\n".join(map("\t".join, texts.pairs(given))))
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.enable_padding()
        self.calibration, self.others = list(map(self.feeds, given)), list(map(self.feeds, others))

    def feeds(self, question):
        rows = self._tokenizer.encode_batch(texts.pairs([question]))
        names = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        return {name: np.array([getattr(row, field) for row in rows]) for name, field in names.items()}

    def timed(self):
        return self.others[:2]

    def error(self, got, right):
        ranks = np.mean([spearmanr(a.ravel(), b.ravel())[0] for a, b in zip(got, right, strict=True)])
        return f"{cosine(got, right)}, Spearman {ranks:.3f}"


class Classifier:
    flags = "--precision int8 --metric cosine:0.9995"
    presets = ()

    def __init__(self, folder, scratch):
        rng, photographs = np.random.default_rng(0), load_sample_images().images
        corners = rng.integers((200, 400), size=(24, 2))
        crops = np.stack([photographs[n % 2][y : y + 224, x : x + 224] for n, (y, x) in enumerate(corners)])
        pixels = np.float32((crops / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).transpose(0, 3, 1, 2)
        self.data = scratch / "photographs.npy"
        np.save(self.data, np.ascontiguousarray(pixels[:8]))
        feeds = [{"pixel_values": row[None]} for row in pixels]
        self.calibration, self.others = feeds[:8], feeds[8:]

    def timed(self):
        return self.others[:1]

    def error(self, got, right):
        return cosine(got, right)


TASKS = {"smollm2": Language, "reranker": Reranker, "resnet": Classifier}


def cosine(got, right):
    got, right = (np.concatenate(x, dtype=np.float64).ravel() for x in (got, right))
    return f"Cosine {got @ right / np.linalg.norm(got) / np.linalg.norm(right):.5f}"


def session_of(folder):
    """On one thread, so that the time of the processor is the time of the call, whatever else runs."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(folder / "model.onnx", options)


def seconds_of(session, calls):
    start = time.process_time()
    for feeds in calls:
        session.run(None, feeds)
    return time.process_time() - start


def written_by_onnxruntime(original, task, scratch):
    """With the defaults."""
    for name, arguments in ("quantize_dynamic", ()), ("quantize_static", (Reader(task.calibration),)):
        (scratch / name).mkdir()
        getattr(quantization, name)(original / "model.onnx", scratch / name / "model.onnx", *arguments)
        yield scratch / name


def measure(folder, name, scratch):
    original, ours = folder / name, scratch / "fix"
    task, start = TASKS[name](original, scratch), sum(os.times()[2:4])
    cost = product("fix", original, task.data, *task.flags.split(), "--budget", 600, "-o", ours, code=0)
    print(f"{name} {task.flags}: {cost}, {sum(os.times()[2:4]) - start:.0f} s of CPU", flush=True)
    presets = [folder / preset for preset in task.presets if (folder / preset).exists()]
    reference = session_of(original)
    right = [reference.run(None, feeds)[0] for feeds in task.others]
    for each in (ours, *presets, *written_by_onnxruntime(original, task, scratch)):
        session, calls = session_of(each), task.timed()
        error = task.error([session.run(None, feeds)[0] for feeds in task.others], right)
        speed = np.median([seconds_of(reference, calls) / seconds_of(session, calls) for _ in range(ROUNDS)])
        size = sum(file.stat().st_size for file in each.glob("model.onnx*")) / 1e6
        print(f"  {each.name:24}{size:7.1f} MB{speed:6.1f}x  {error}", flush=True)


def main(folder, *names):
    if len(names) == 1:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(folder), names[0], Path(scratch))
        return
    # A child's peak memory starts at its parent's, so each model gets a new parent.
    for name in names or TASKS:
        subprocess.run([sys.executable, "-m", __spec__.name, folder, name], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
