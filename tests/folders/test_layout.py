"""Which file of a folder is the model, and what `fix` writes beside it."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

from bisect_prec import InputError, analyze, fix
from bisect_prec.folders.layout import folder_of
from tests.commands import refused
from tests.models import rms_norm

T5 = "encoder_model decoder_model decoder_with_past_model"


@pytest.mark.parametrize(
    ("files", "given", "chosen"),
    [
        ("net", "", "net"),
        ("onnx/model onnx/model_fp16 onnx/model_q4", "", "model"),
        ("onnx/model_q4", "", "model_q4"),
        ("decoder_model decoder_with_past_model decoder_model_merged", "", "decoder_model_merged"),
        (T5, "", T5),
        (f"{T5} decoder_model_merged", "", "encoder_model decoder_model_merged"),
        (f"{T5} decoder_model_merged", "decoder_with_past_model.onnx", T5),
        (f"{T5} encoder_model_q8 decoder_model_merged_q8", "", T5),
        (
            f"{T5} encoder_model_q8 decoder_model_merged_q8",
            "decoder_model_merged_q8.onnx",
            "encoder_model_q8 decoder_model_merged_q8",
        ),
    ],
)
def test_the_files_are_chosen_by_their_names(tmp_path, files, given, chosen):
    (tmp_path / "onnx").mkdir()
    for name in files.split():
        (tmp_path / f"{name}.onnx").touch()
    assert [path.stem for path in folder_of(tmp_path / given, decodes=True).files.values()] == chosen.split()


def test_an_ambiguous_folder_lists_its_choices_unless_genai_names_one(tmp_path, cli):
    for name in "model_q4", "model_fp16":
        (tmp_path / f"{name}.onnx").touch()
    refused(cli(tmp_path), "model_q4.onnx", "model_fp16.onnx")
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"decoder": {"filename": "model_q4.onnx"}}}))
    assert folder_of(tmp_path, decodes=False).first_file.name == "model_q4.onnx"


@pytest.fixture
def hub(tmp_path):
    root, (model, feeds) = tmp_path / "hub", rms_norm()
    for folder in "onnx", "1_Pooling":
        (root / folder).mkdir(parents=True)
    onnx.save(model, root / "onnx/model_q4.onnx")
    onnx.save(model, root / "onnx/model.onnx")
    for name in "config.json", "vocab.txt", "1_Pooling/config.json", "model.safetensors", ".token", "../private.txt":
        (root / name).write_text("{}")
    (root / "link.txt").symlink_to(tmp_path / "private.txt")
    return root, feeds


def test_a_folder_is_written_with_its_side_files_and_nothing_else(hub, tmp_path):
    (root, feeds), out = hub, tmp_path / "half"
    assert "model_q4.onnx" in analyze(root, feeds).notes[0]
    assert fix(root, feeds, out, precision="float16").path == str(out)
    written = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    assert written == {"config.json", "vocab.txt", "1_Pooling/config.json", "onnx/model.onnx"}
    got, right = (onnxruntime.InferenceSession(x / "onnx/model.onnx").run(None, feeds)[0] for x in (out, root))
    assert 0 < np.abs(got - right).max() < 1e-2
    with pytest.raises(InputError, match="not an empty folder"):
        fix(root, feeds, out, precision="float16")


def test_no_folder_appears_when_nothing_passes(hub, tmp_path):
    before = set(tmp_path.iterdir())
    assert fix(*hub, tmp_path / "half", precision="float16", rtol=1e-12, atol=0).path is None
    assert set(tmp_path.iterdir()) == before
