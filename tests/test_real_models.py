"""Downloaded models. These tests skip where the hub cannot be reached."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from bisect_prec import Report, analyze, fix
from tests import hub

pytestmark = pytest.mark.slow

HALF = {"precision": "float16", "rtol": 0.02, "atol": 0.02}


def downloaded(fetch, *arguments):
    try:
        return fetch(*arguments)
    except OSError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")


@pytest.fixture
def minilm(tmp_path):
    return downloaded(hub.minilm_files, tmp_path, "model.onnx", 24)


@pytest.fixture
def short_minilm(minilm, tmp_path):
    return hub.first_layers_of_minilm(minilm[0], tmp_path), minilm[1]


def test_minilm_is_sound_in_float32_node_by_node_and_deployed(minilm):
    report = analyze(*minilm)
    assert (report.verdict, report.first_crossing, report.failing_rows) == ("pass", None, ())
    assert analyze(*minilm, deployed=True).verdict == "pass"


def test_minilm_s_mask_constant_is_found_reproduced_and_fixed(short_minilm, cli, tmp_path):
    cli(*short_minilm, "--precision", "float16", "--repro", tmp_path / "repro", "--json", tmp_path / "report.json")
    culprit, repro = Report.load(tmp_path / "report.json").culprit, onnx.load(tmp_path / "repro/model.onnx")
    assert (culprit.node, culprit.cause) == ("/Mul", "overflow")
    assert [node.name for node in repro.graph.node if node.op_type != "Cast"] == ["/Mul"] and repro.ByteSize() < 100_000

    result = fix(*short_minilm, tmp_path / "half.onnx", **HALF)
    assert "/Mul" in result.keep and len(result.keep) <= 3 and result.bytes_after <= 0.55 * result.bytes_before
    feeds = dict(np.load(short_minilm[1]))
    half, single = (ort.InferenceSession(path).run(None, feeds)[0] for path in (result.path, short_minilm[0]))
    np.testing.assert_allclose(half, single, rtol=0.02, atol=0.02)
    assert analyze(result.path, feeds, rtol=0.02, atol=0.02).verdict == "pass"


def test_minilm_after_the_transformer_optimiser_has_no_unchecked_node(short_minilm, tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(short_minilm[0]), "bert", 12, 384, opt_level=0).save_model_to_file(str(tmp_path / "fused.onnx"))
    report = analyze(tmp_path / "fused.onnx", short_minilm[1])
    assert report.verdict == "pass" and "SkipLayerNormalization" in {node.op for node in report.nodes}


def test_quantised_minilm_loses_most_in_the_first_layer_s_output_product(minilm, tmp_path):
    quantized, data = downloaded(hub.minilm_files, tmp_path, "model_quantized.onnx", 24)
    report = analyze(quantized, data, reference=str(minilm[0]), rank=True)
    assert report.ranking[0].node == "/encoder/layer.0/output/dense/MatMul"
    assert report.culprit.cause == "quantization"


def test_minilm_comes_to_about_a_third_of_its_size(short_minilm, tmp_path):
    """A processor whose int8 products saturate keeps one more layer in float32."""
    options = {"precision": "int8", "scheme": "dynamic", "metric": "cosine:0.995", "mask": "attention_mask"}
    result = fix(*short_minilm, tmp_path / "out.onnx", **options)
    assert result.ratio_after <= 1 and result.bytes_after < 0.38 * result.bytes_before
    assert "per channel" in result.quantized.options


def test_piper_has_no_unchecked_node(tmp_path):
    report = analyze(*downloaded(hub.piper_files, tmp_path))
    assert report.verdict == "pass" and not any(node.unchecked for node in report.nodes)
