"""Streams and decoders, each beside a plain onnxruntime loop: python -m tests.benchmarks.steps [FOLDER]

FOLDER holds what docs/steps.md says how to make. Whatever it lacks is left out.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

from tests.benchmarks.measure import in_child, product, show
from tests.models import normal, save
from tests.programs.models import LEVEL, START, running_mean

TOKENS = 32


def analysed(scratch, *arguments, code):
    """The report, and what it cost."""
    before = sum(os.times()[2:4])
    cost = product(*arguments, "--json", scratch / "report.json", code=code)
    text = f"{cost.seconds:.0f} s ({sum(os.times()[2:4]) - before:.0f} CPU), {cost.megabytes:,.0f} MB"
    return json.loads((scratch / "report.json").read_text()), cost, text


def streams(scratch):
    files = save(scratch, running_mean(), {"level": LEVEL, "mean": START})
    report, _, text = analysed(scratch, *files, "--state=next=mean", "--steps=4000", "--precision=float16", code=1)
    show(f"4,000 steps that stall: blames {report['culprit']['node']}", text)
    files = save(scratch, running_mean(), {"level": normal(4096, 4)})
    few, many = (analysed(scratch, *files, "--state=next=mean", f"--steps={n}", code=0)[1] for n in (500, 4000))
    figure = f"{few.megabytes:.0f} MB, {many.megabytes:.0f} MB"
    show("A state of 16,384: 500 and 4,000 steps", figure, "within 10%", many.megabytes < 1.1 * few.megabytes)


def silero(model, scratch):
    """On a vowel-like sound that comes and goes."""
    time = np.arange(100 * 512 + 64) / 16000
    phase = 2 * np.pi * np.cumsum(130 + 25 * np.sin(4 * np.pi * time)) / 16000
    formant = 600 + 250 * np.sin(9 * time)
    voice = sum(np.sin(k * phase) * np.exp(-(((130 * k - formant) / 300) ** 2)) for k in range(1, 20))
    sound = 0.1 * voice * np.maximum(np.sin(3 * np.pi * time), 0) + normal(len(time), scale=0.003)
    chunks, rate = np.float32([sound[512 * i : 512 * i + 576] for i in range(100)]), np.array(16000)
    np.savez(scratch / "sound.npz", input=chunks, sr=rate)
    flags = "--state=stateN=state", "--batch-size=1", "--precision=float16", "--save-reference", scratch / "exact.npz"
    *_, text = analysed(scratch, model, scratch / "sound.npz", *flags, code=0)
    show("Silero VAD, 100 steps in float16", text)
    session, state, apart = onnxruntime.InferenceSession(model), np.zeros((2, 1, 128), np.float32), 0
    for chunk, exact in zip(chunks, np.load(scratch / "exact.npz")["output"], strict=True):
        speech, state = session.run(None, {"input": chunk[None], "state": state, "sr": rate})
        apart = max(apart, abs(speech - exact).max())
    show("  the reference against a float32 session", f"{apart:.1e}", "under 1e-4", apart < 1e-4)


def session_tokens(model, data, report):
    """Writes over the report with what a session chooses when it reads the reference's tokens."""
    session, new, chosen = onnxruntime.InferenceSession(model), np.load(data)["input_ids"], []
    outputs, length = [output.name for output in session.get_outputs()], 0
    pasts = (each for each in session.get_inputs() if each.name.startswith("past"))
    caches = {each.name: np.zeros((1, 3, 0, 64), np.float32) for each in pasts}
    for step in json.loads(Path(report).read_text())["steps"]:
        length += new.shape[1]
        feeds = caches | {"input_ids": new, "attention_mask": np.ones((1, length), int)}
        results = dict(zip(outputs, session.run(None, feeds), strict=True))
        caches = {name: results[name.replace("past_key_values", "present")] for name in caches}
        new = np.array([[step["token"]]])
        chosen.append(int(results["logits"][0, -1].argmax()))
    Path(report).write_text(json.dumps(chosen))


def agreement(model, data, scratch, tokens):
    in_child(session_tokens, model, data, scratch / "report.json")
    same = np.equal(json.loads((scratch / "report.json").read_text()), tokens).sum()
    show("  tokens that a real session chooses too", same, f"all {TOKENS}", same == TOKENS)


def decoders(model, quantised, scratch):
    data = model.with_suffix(".npz")
    report, cost, text = analysed(scratch, model, data, f"--decode={TOKENS}", "--precision=float16", code=0)
    show("SmolLM2, 32 tokens in float16", text, "under 60 s and 2.5 GB", cost.seconds < 60 and cost.megabytes < 2384)
    agreement(model, data, scratch, [step["token"] for step in report["steps"]])
    if quantised.exists():
        flags = f"--decode={TOKENS}", "--reference", model, "--metric=top1"
        report, _, text = analysed(scratch, quantised, data, *flags, code=1)
        show(f"Its int4 build: first differs at step {report['first_divergent_step']}", text)
        agreement(quantised, data, scratch, [step["subject_token"] for step in report["steps"]])


if __name__ == "__main__":
    # A child process cannot import it from __main__.
    session_tokens.__module__ = __spec__.name
    with tempfile.TemporaryDirectory() as scratch:
        streams(Path(scratch))
        for folder in map(Path, sys.argv[1:]):
            if (folder / "silero_vad.onnx").exists():
                silero(folder / "silero_vad.onnx", Path(scratch))
            if (folder / "smollm2_cache.onnx").exists():
                decoders(folder / "smollm2_cache.onnx", folder / "smollm2_cache_int4.onnx", Path(scratch))
