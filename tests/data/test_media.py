"""Text, images and audio become the arrays that the model's own side files describe."""

import json
import sys
import wave
from importlib.util import find_spec

import numpy as np
import onnx
import pandas as pd
import pytest

from bisect_prec import InputError, analyze
from bisect_prec.data.dataset import Dataset
from bisect_prec.graph.load import load_model
from bisect_prec.settings import Settings
from bisect_prec.views.reopen import reopen
from tests.faults import HALF
from tests.models import parse

needs_the_extra = pytest.mark.skipif(not find_spec("transformers"), reason="the extra `media` is not installed")

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "red", "green", "grün", "sky", "user", "bot"]
# Only the padding's row overflows when it is squared in float16.
ENCODER = """g (int64[B, {length}] input_ids, int32[B, {length}] attention_mask, int64[B, {length}] token_type_ids)
    => (float[B, {length}] y) <float[10] table = {{1, 2, 3, 300, 4, 5, 6, 7, 8, 9}}> {{
        x = Gather(table, input_ids)
        y = Mul(x, x)
    }}"""
IMAGE_MODEL = "g (float[B, 3, H, W] image) => (float[B, 3, H, W] y) { y = Mul(image, image) }"
IMAGE_CONFIG = {
    "image_processor_type": "ViTImageProcessor",
    "do_resize": False,
    "image_mean": [0, 0, 0],
    "image_std": [1, 0.5, 0.002],
}
AUDIO_MODEL = "g (float[B, T] input_values) => (float[B, T] y) { y = Neg(input_values) }"
AUDIO_CONFIG = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "sampling_rate": 16000, "do_normalize": False}


def export(folder, graph, **side_files):
    (folder / "onnx").mkdir()
    onnx.save(parse(graph), folder / "onnx/model.onnx")
    for name, content in side_files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder / "onnx/model.onnx"


def text_model(folder, graph=ENCODER, length="S", **config):
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(WORDS)}, "unk_token": "[UNK]"},
    }
    config = {"pad_token": "[PAD]", "tokenizer_class": "PreTrainedTokenizerFast"} | config
    return export(folder, graph.format(length=length), tokenizer=tokenizer, tokenizer_config=config)


def written(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def read(model, data, **options):
    dataset = Dataset(data, load_model(model), Settings(**options))
    return [sample.feeds for sample in dataset.samples()], " ".join(dataset.notes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_each_line_is_a_text(encoding, tmp_path):
    data = written(tmp_path / "texts.TXT", "red\r\n\r\ngrün sky\r\n".encode(encoding))
    (feeds,), _ = read(text_model(tmp_path), data)
    assert feeds["input_ids"].tolist() == [[1, 4, 2, 3], [1, 6, 7, 2]]
    assert feeds["attention_mask"].tolist() == [[1, 1, 1, 0], [1, 1, 1, 1]]


def test_two_columns_are_pairs_with_or_without_a_header(tmp_path):
    model, rows = text_model(tmp_path), "red\tred sky sky\t1\ngreen\tsky\t0\n"
    frame = pd.DataFrame({"q": ["red", "green"], "label": [1, 0], "p": ["red sky sky", "sky"]})
    for data in written(tmp_path / "a.tsv", rows), written(tmp_path / "b.tsv", f"query\tpassage\tlabel\n{rows}"), frame:
        (feeds,), _ = read(model, data)
        assert feeds["input_ids"].tolist() == [[1, 4, 2, 4, 7, 7, 2], [1, 5, 2, 7, 2, 3, 3]]
        assert feeds["token_type_ids"].tolist() == [[0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 1, 0, 0]]
    with pytest.raises(InputError, match=r"3 columns of text \(q, p, more\)"):
        read(model, frame.assign(more="sky"))


def test_texts_are_cut_and_padded_as_the_model_needs(tmp_path):
    data = written(tmp_path / "texts.txt", "red\nsky sky sky green\n")
    (feeds,), notes = read(text_model(tmp_path, length=5, padding_side="left"), data)
    assert feeds["input_ids"].tolist() == [[3, 3, 1, 4, 2], [1, 7, 7, 7, 2]]
    assert "limit of 5 tokens ends 1 text" in notes


def test_a_model_without_a_mask_gets_no_padding(tmp_path):
    model = text_model(tmp_path, "g (int64[B, S] input_ids) => (int64[B, S] y) {{ y = Neg(input_ids) }}")
    samples, _ = read(model, written(tmp_path / "texts.txt", "red\ngreen sky\n"))
    assert [feeds["input_ids"].tolist() for feeds in samples] == [[[1, 4, 2]], [[1, 5, 7, 2]]]


def test_padding_is_not_judged_and_the_report_reopens(tmp_path):
    model, data = text_model(tmp_path), written(tmp_path / "texts.txt", "red\ngreen sky\n" * 6)
    report = analyze(tmp_path, data, **HALF)
    assert report.verdict == "pass" and "Padding was not judged. It is 12% of y." in report.notes
    assert analyze(model, read(model, data)[0], **HALF).verdict == "fail"
    assert reopen(report).dataset.has_text
    written(tmp_path / "tokenizer_config.json", "{}")
    with pytest.raises(InputError, match=r"tokenizer_config\.json has changed"):
        reopen(report)


def test_the_mask_hides_no_classes(tmp_path):
    """There are as many as the longest text has tokens, and the last overflows for the shorter text."""
    graph = """g (int64[B, S] input_ids, int64[B, S] attention_mask) => (float[B, 4] y)
        <float[4] w = {{1, 1, 1, 24000}}, float six = {{6}}, int64[1] axis = {{1}}> {{
            live = Cast<to = 1>(attention_mask)
            count = ReduceSum(live, axis)
            short = Sub(six, count)
            y = Mul(short, w)
        }}"""
    report = analyze(text_model(tmp_path, graph), written(tmp_path / "texts.txt", "red\ngreen sky\n"), **HALF)
    assert report.verdict == "fail" and not any("padding" in note for note in report.notes)


def test_a_model_of_strings_takes_the_lines_themselves(tmp_path):
    model = export(tmp_path, "g (string[N, 1] text) => (string[N, 1] y) { y = Identity(text) }")
    assert read(model, written(tmp_path / "texts.txt", "a b\nc\n"))[0][0]["text"].tolist() == [["a b"], ["c"]]


@needs_the_extra
def test_a_chat_template(tmp_path):
    template = "{% for m in messages %}{{ m.role }} {{ m.content }}{% endfor %}{{ ' bot' if add_generation_prompt }}"
    model, data = text_model(tmp_path), written(tmp_path / "prompts.txt", "red sky\n")
    with pytest.raises(InputError, match="no chat template"):
        read(model, data, chat=True)
    written(tmp_path / "chat_template.jinja", template)
    assert read(model, data, chat=True)[0][0]["input_ids"].tolist() == [[8, 4, 7, 9]]


@needs_the_extra
def test_a_vocabulary_without_tokenizer_json(tmp_path):
    model = export(tmp_path, ENCODER.format(length="S"), tokenizer_config={"tokenizer_class": "BertTokenizer"})
    written(tmp_path / "vocab.txt", "\n".join(WORDS))
    (feeds,), _ = read(model, written(tmp_path / "texts.txt", "RED\ngreen sky\n"))
    assert feeds["input_ids"].tolist() == [[1, 4, 2, 3], [1, 5, 7, 2]]


@needs_the_extra
def test_images_as_cameras_and_editors_save_them(tmp_path):
    from PIL import Image

    model, photos = export(tmp_path, IMAGE_MODEL, preprocessor_config=IMAGE_CONFIG), tmp_path / "photos"
    (photos / "more").mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(100, size=(4, 6, 3), dtype=np.uint8)
    turned = Image.Exif()
    turned[0x0112] = 6  # to be shown a quarter turn clockwise
    Image.fromarray(np.rot90(pixels)).save(photos / "1.png", exif=turned)
    Image.fromarray(pixels).convert("RGBA").save(photos / "2.PNG")
    Image.fromarray(pixels[..., 0].astype(np.uint16) * 257).save(photos / "3.png")
    Image.new("RGB", (8, 8), "blue").save(photos / "more/4.JPG")
    written(photos / "labels.csv", "file,label\n1.png,0\n")
    samples, notes = read(model, photos)
    grey = pixels[..., [0, 0, 0]]
    for feeds, wanted in zip(samples, (pixels, pixels, grey), strict=False):
        np.testing.assert_allclose(feeds["image"][0], np.moveaxis(wanted / 255 / [1, 0.5, 0.002], -1, 0), rtol=1e-6)
    assert len(samples) == 4 and "labels.csv" in notes
    assert analyze(model, photos, **HALF).failing_rows == (3,)
    with pytest.raises(InputError, match=r"Cannot read the image .*5\.jpg"):
        read(model, written(photos / "5.jpg", "<html>"))


@needs_the_extra
def test_each_image_runs_with_all_the_texts(tmp_path):
    from PIL import Image

    graph = """g (int64[T, S] input_ids, float[B, 3, H, W] pixel_values) => (int64[T, S] t, float[B, 3, H, W] i) {{
        t = Neg(input_ids) i = Neg(pixel_values)
    }}"""
    model, labels = text_model(tmp_path, graph), written(tmp_path / "labels.txt", "red\ngreen sky\n")
    written(tmp_path / "preprocessor_config.json", json.dumps(IMAGE_CONFIG))
    for size in 4, 5:
        Image.new("RGB", (size, size)).save(tmp_path / f"{size}.png")
    samples, _ = read(model, [tmp_path / "*.png", labels])
    assert [feeds["pixel_values"].shape[-1] for feeds in samples] == [4, 5]
    assert all(feeds["input_ids"].tolist() == [[1, 4, 2, 3], [1, 5, 7, 2]] for feeds in samples)
    with pytest.raises(InputError, match="takes text"):
        read(model, tmp_path / "4.png")


@needs_the_extra
def test_stereo_audio_at_another_rate(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate)

    with wave.open(str(tmp_path / "call.wav"), "wb") as file:
        file.setparams((2, 2, 44100, 0, "NONE", ""))
        file.writeframes((tone(44100)[:, None] * [24576, 8192]).astype("<i2").tobytes())
    (feeds,), _ = read(export(tmp_path, AUDIO_MODEL, preprocessor_config=AUDIO_CONFIG), tmp_path / "call.wav")
    np.testing.assert_allclose(feeds["input_values"][0, 50:-50], tone(16000)[50:-50] / 2, atol=2e-3)


@needs_the_extra
def test_a_folder_s_code_is_never_run(tmp_path):
    config = {"image_processor_type": "Own", "auto_map": {"AutoImageProcessor": "own.Own"}}
    model = export(tmp_path, IMAGE_MODEL, preprocessor_config=config)
    written(tmp_path / "own.py", f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(InputError, match="own code, which is never run"):
        read(model, written(tmp_path / "a.png", ""))
    assert not (tmp_path / "ran").exists()


def test_what_is_missing_is_named(tmp_path, monkeypatch):
    model, image = export(tmp_path, IMAGE_MODEL), written(tmp_path / "a.png", "")
    with pytest.raises(InputError, match=r"need a preprocessor_config\.json"):
        read(model, image)
    written(tmp_path / "preprocessor_config.json", json.dumps(IMAGE_CONFIG))
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="\n  pip install transformers"):
        read(model, image)
