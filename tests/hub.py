"""Public models from the Hugging Face hub, with an input for each."""

from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download


def minilm_files(folder, file="model.onnx", tokens=64):
    """all-MiniLM-L6-v2 in the hub's cache, where it is a link, and two padded sequences."""
    rng = np.random.default_rng(0)
    ids = np.zeros((2, tokens), np.int64)
    for row, length in enumerate((22, 5)):
        ids[row, :length] = [101, *rng.integers(1996, 12000, length - 2), 102]
    np.savez(folder / "minilm.npz", input_ids=ids, attention_mask=np.sign(ids), token_type_ids=0 * ids)
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")), folder / "minilm.npz"


def piper_files(folder):
    """A text-to-speech model of 6,423 nodes, with random operators and shapes that depend on values."""
    phonemes = np.random.default_rng(0).integers(14, 60, (1, 8))
    np.savez(folder / "piper.npz", input=phonemes, input_lengths=np.array([8]), scales=np.float32([0.667, 1, 0.8]))
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    return Path(path), folder / "piper.npz"
