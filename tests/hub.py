"""Public models from the Hugging Face hub, with an input for each."""

from pathlib import Path

import numpy as np
import onnx
import onnx.utils
from huggingface_hub import hf_hub_download

_TOKENS = 12000


def minilm_files(folder, file="model.onnx", tokens=64):
    """all-MiniLM-L6-v2 in the hub's cache, where it is a link, and two padded sequences."""
    rng = np.random.default_rng(0)
    ids = np.zeros((2, tokens), np.int64)
    for row, length in enumerate((22, 5)):
        ids[row, :length] = [101, *rng.integers(1996, _TOKENS, length - 2), 102]
    np.savez(folder / "minilm.npz", input_ids=ids, attention_mask=np.sign(ids), token_type_ids=0 * ids)
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")), folder / "minilm.npz"


def first_layers_of_minilm(model, folder):
    """Two of its six layers, and the rows of its table that `minilm_files` can draw. It is a third of the work."""
    whole = onnx.load(model)
    (table,) = (weight for weight in whole.graph.initializer if "word_embeddings" in weight.name)
    table.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(table)[:_TOKENS], table.name))
    output = whole.graph.output[0]
    output.name = next(
        node for node in whole.graph.node if node.name == "/encoder/layer.1/output/LayerNorm/Add_1"
    ).output[0]
    part = onnx.utils.Extractor(whole).extract_model([x.name for x in whole.graph.input], [output.name])
    onnx.save(part, folder / "minilm.onnx")
    return folder / "minilm.onnx"


def piper_files(folder):
    """A text-to-speech model of 6,423 nodes, with random operators and shapes that depend on values."""
    phonemes = np.random.default_rng(0).integers(14, 60, (1, 8))
    np.savez(folder / "piper.npz", input=phonemes, input_lengths=np.array([8]), scales=np.float32([0.667, 1, 0.8]))
    path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    return Path(path), folder / "piper.npz"
