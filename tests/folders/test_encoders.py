"""An encoder with its decoder, from a folder to a folder."""

import numpy as np
import onnx
import pytest

from bisect_prec import InputError, analyze, fix, save_repro
from tests.folders.exports import SOURCE, START, WORDS, export, greedy, in_sessions, next_logits, weights

DATA = {"input_ids": np.array([SOURCE])}
MANY = {"input_ids": np.random.default_rng(0).integers(1, WORDS, (8, 5))}
TOKENS = greedy(weights(), SOURCE, 6)


def tokens_of(report, sample=0):
    return [step.token for step in report.steps if step.sample == sample]


@pytest.mark.parametrize("layout", ["merged", "split", "uncached"])
def test_the_reference_writes_what_the_formula_does(tmp_path, layout):
    padded = {"input_ids": np.array([SOURCE, [7, 2, 1, 1]]), "attention_mask": np.array([[1] * 4, [1, 1, 0, 0]])}
    report = analyze(export(tmp_path, weights(), layout), padded, decode=6)
    assert (report.verdict, tokens_of(report), tokens_of(report, 1)) == ("pass", TOKENS, greedy(weights(), [7, 2], 6))
    best = np.sort(next_logits(weights(), SOURCE, [START, *TOKENS[:5]]))
    assert report.steps[5].margin == pytest.approx(best[-1] - best[-2], rel=1e-9)


def test_start_forced_banned_and_end_tokens_are_the_folders(tmp_path):
    banned = greedy(weights(), SOURCE, 1, (START, 1))
    wanted = greedy(weights(), SOURCE, 6, (START, 1), banned)
    end = next(token for token in wanted if token != wanted[0])
    export(tmp_path, weights(), forced_bos_token_id=1, suppress_tokens=banned, eos_token_id=[end])
    assert tokens_of(analyze(tmp_path, DATA, decode=6)) == wanted[: wanted.index(end) + 1]


def test_an_open_language_is_the_one_that_the_model_prefers(tmp_path):
    languages = {"<|en|>": 10, "<|de|>": 11, "<|fr|>": 12}
    export(
        tmp_path, weights(), forced_decoder_ids=[[1, None], [2, 13]], lang_to_id=languages, no_timestamps_token_id=14
    )
    language = 10 + int(next_logits(weights(), SOURCE, [START])[10:13].argmax())
    report, start = analyze(tmp_path, DATA, decode=4), [START, language, 13, 14]
    best = np.sort(next_logits(weights(), SOURCE, start))
    assert tokens_of(report) == greedy(weights(), SOURCE, 4, start)
    assert report.steps[0].margin == pytest.approx(best[-1] - best[-2], rel=1e-9)


@pytest.mark.parametrize("layout", ["merged", "split"])
def test_faults_in_both_files_are_found_and_the_written_folder_generates(tmp_path, layout):
    w = weights(loud_source=SOURCE[3], loud_token=TOKENS[0])
    folder, out = export(tmp_path / "t5" / "onnx", w, layout), tmp_path / "half"
    (folder / "tokenizer_config.json").write_text("{}")
    report = analyze(folder, DATA, decode=6, precision="float16")
    assert {(fault.node, fault.cause) for fault in report.faults} == {
        ("encoder:square", "overflow"),
        ("decoder_with_past:square", "overflow"),
    }
    result = fix(folder, DATA, out, decode=6, precision="float16")
    assert result.path and {"encoder:square", "decoder_with_past:square"} <= set(result.keep)
    assert {path.relative_to(out) for path in out.rglob("*")} == {p.relative_to(folder) for p in folder.rglob("*")}
    for path in out.rglob("*.onnx"):
        onnx.checker.check_model(path, full_check=True)
        assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in onnx.load(path).graph.initializer}
    assert in_sessions(out / "onnx", SOURCE[::-1], 6) == greedy(w, SOURCE[::-1], 6)
    assert analyze(out, DATA, decode=6, reference=folder).verdict == "pass"


@pytest.mark.parametrize(
    ("loud", "part"), [({"loud_source": SOURCE[3]}, "encoder"), ({"loud_token": TOKENS[0]}, "decoder_with_past")]
)
def test_a_repro_is_cut_from_the_part_at_fault(tmp_path, loud, part):
    save_repro(export(tmp_path / "t5", weights(**loud)), DATA, tmp_path / "repro", decode=3, precision="float16")
    (model,), (data,) = (list((tmp_path / "repro").glob(name)) for name in ("model.onnx", "in*.npz"))
    assert analyze(model, data, precision="float16").culprit.node == f"{part}:square"


def test_shares_span_the_files(tmp_path):
    report = analyze(export(tmp_path, weights()), DATA, decode=4, precision="float16", rank=True)
    parts = {node.name.split(":")[0] for node in report.nodes if node.share}
    assert parts == {"encoder", "decoder", "decoder_with_past"} and report.explained > 0.8


@pytest.mark.parametrize("options", [{"deployed": True}, {"precision": "float16", "target": "webgpu"}])
def test_other_backends_run_the_parts(tmp_path, options):
    report = analyze(export(tmp_path, weights()), DATA, decode=6, **options)
    assert (report.verdict, [step.subject_token for step in report.steps]) == ("pass", TOKENS)


@pytest.mark.parametrize(("precision", "scheme"), [("int8", "dynamic"), ("int8", "static"), ("int4", None)])
def test_a_quantised_folder_is_written_and_tested_against_its_original(tmp_path, precision, scheme):
    folder, out = export(tmp_path / "t5", weights(), "both"), tmp_path / "int8"
    result = fix(folder, MANY, out, decode=2, precision=precision, scheme=scheme, metric="l2:0.2")
    assert result.quantized.share > 0.5 and "decoder_model.onnx" in " ".join(result.notes)
    assert sorted(path.name for path in out.glob("*.onnx")) == ["decoder_model_merged.onnx", "encoder_model.onnx"]
    report = analyze(out, DATA, decode=1, reference=folder, metric="l2:0.2")
    assert report.verdict == "pass" and 1e-3 < report.steps[0].l2 < 0.2
    assert in_sessions(out, SOURCE, 2)[0] == report.steps[0].subject_token


def test_a_narrow_cache_is_narrow_in_both_branches(tmp_path):
    fix(
        export(tmp_path / "t5", weights()),
        DATA,
        tmp_path / "half",
        decode=3,
        precision="float16",
        narrow_io="*past_key*",
    )
    onnx.checker.check_model(tmp_path / "half/decoder_model_merged.onnx", full_check=True)
    graph = onnx.load(tmp_path / "half/decoder_model_merged.onnx").graph
    narrow = [x.name for x in (*graph.input, *graph.output) if x.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16]
    assert len(narrow) == 4 and all(name.endswith(".key") for name in narrow)


def test_the_first_step_may_read_more_tokens_than_the_later_ones(tmp_path):
    """Both decoders name that size T."""
    folder = export(tmp_path / "t5", weights(), "split", forced_bos_token_id=1)
    result = fix(folder, DATA, tmp_path / "half", decode=3, precision="float16")
    assert result.path and not [note for note in result.notes if "refuses" in note]
    for name in "decoder_model.onnx", "decoder_with_past_model.onnx":
        assert onnx.load(tmp_path / "half" / name).graph.input == onnx.load(folder / name).graph.input


def test_what_cannot_run_says_why(tmp_path):
    folder = export(tmp_path / "t5", weights())
    with pytest.raises(InputError, match="Add --decode"):
        analyze(folder, DATA)
    with pytest.raises(InputError, match="Write a folder"):
        fix(folder, DATA, tmp_path / "half.onnx", decode=2, precision="float16")
    (folder / "generation_config.json").write_text("{}")
    with pytest.raises(InputError, match="decoder_start_token_id"):
        analyze(folder, DATA, decode=2)
    (folder / "generation_config.json").write_text("{")
    with pytest.raises(InputError, match=r"generation_config\.json cannot be read"):
        analyze(folder, DATA, decode=2)
