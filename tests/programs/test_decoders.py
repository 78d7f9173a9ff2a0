import json

import numpy as np
import onnx
import pytest
from onnx import helper

import bisect_prec
from bisect_prec import InputError, analyze
from bisect_prec.analysis.steps import walk
from bisect_prec.api import open_analysis
from bisect_prec.base.phrases import command
from bisect_prec.graph.load import load_model
from bisect_prec.programs.feedback import as_flags, parse_states
from bisect_prec.settings import Settings
from tests.commands import refused
from tests.models import normal, parse, save
from tests.programs.models import PAST, PROMPT, VOCABULARY, decoder, decoder_weights, greedy, in_a_session, next_logits

DATA = {"input_ids": np.array([PROMPT])}


def merged(model):
    """As Optimum merges them: one branch for the prompt, and one for the tokens after it."""

    def branch(prefix):
        graph = onnx.compose.add_prefix_graph(model.graph, prefix, rename_inputs=False, rename_initializers=False)
        for node in graph.node:
            node.input[:] = [
                name.removeprefix(prefix) if name.removeprefix(prefix) in outer else name for name in node.input
            ]
        return helper.make_graph(graph.node, prefix, [], graph.output)

    outer = {each.name for each in (*model.graph.input, *model.graph.initializer)}
    branches = {"then_branch": branch("cached/"), "else_branch": branch("first/")}
    del model.graph.node[:]
    model.graph.input.append(helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1]))
    outputs = [output.name for output in model.graph.output]
    model.graph.node.append(helper.make_node("If", ["use_cache_branch"], outputs, "choice", **branches))
    return model


def with_tokenizer(folder, words=None):
    words = words or [f"w{token}" for token in range(VOCABULARY)]
    model = {"type": "WordLevel", "vocab": {word: token for token, word in enumerate(words)}, "unk_token": words[0]}
    text = json.dumps(
        {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    )
    (folder / "tokenizer.json").write_text(text)


def damaged_pair(folder):
    """A model whose head has other weights than its original's. Its files, the original's, and both weights."""
    weights = decoder_weights()
    other = weights | {"head": weights["head"] + normal(*weights["head"].shape, seed=6, scale=0.4)}
    return save(folder, decoder(other), DATA), save(folder, decoder(weights), DATA, "original")[0], weights, other


@pytest.mark.parametrize("form", [decoder, lambda w: decoder(w, head_size="D"), lambda w: merged(decoder(w))])
def test_the_reference_chooses_the_tokens_of_a_model_without_a_cache(form):
    weights = decoder_weights()
    exact = greedy(weights, PROMPT, 8)
    report = analyze(form(weights), DATA, decode=8, precision="float16")
    assert (report.verdict, report.first_divergent_step) == ("pass", None)
    assert [step.token for step in report.steps] == exact.argmax(1).tolist()
    assert [step.margin for step in report.steps] == pytest.approx(np.diff(np.sort(exact))[:, -1])
    assert not any("positions" in note for note in report.notes)


def test_both_branches_of_a_merged_decoder_are_measured():
    report = analyze(merged(decoder(decoder_weights())), DATA, decode=3, precision="float16")
    assert report.by_name["first/logits"].l2 > 0 and report.by_name["cached/logits"].l2 > 0


def test_a_merged_decoder_has_faults_in_both_branches_and_a_repro_of_one_step(cli, tmp_path, monkeypatch):
    # The first two steps alone show only one of the faults.
    monkeypatch.setattr("bisect_prec.analysis.steps.survey._LONG_STREAM", 0)
    files = save(tmp_path, merged(decoder(decoder_weights(outlier=300))), DATA)
    done = cli(*files, "--decode", 6, "--precision", "float16", "--repro", tmp_path / "repro")
    assert done.code == 1 and "cached/square (Mul), step 1" in done.words and "first/square (Mul), step 0" in done.words
    assert "repro.py shows the fault" in done.words and "--rewrite" in done.words


def test_each_padded_row_is_a_prompt():
    weights, data = decoder_weights(), {"input_ids": [PROMPT, [0, 9, 4]], "attention_mask": [[1, 1, 1], [0, 1, 1]]}
    report = analyze(decoder(weights), {name: np.array(x) for name, x in data.items()}, decode=4)
    for sample, prompt in enumerate((PROMPT, [9, 4])):
        tokens = [step.token for step in report.steps if step.sample == sample]
        assert tokens == greedy(weights, prompt, 4).argmax(1).tolist()


def test_a_note_tells_the_prompt_of_the_tree_from_that_of_the_worst_value(tmp_path):
    (path, _), original, _, _ = damaged_pair(tmp_path)
    seen = set()
    for first in range(1, 12):
        report = analyze(
            path, {"input_ids": np.array([[1, first], [2, first], [3, first]])}, decode=3, reference=original
        )
        (note,) = (note for note in report.notes if "Each of the 3 prompts" in note)
        pointed_at = report.steps[report.outputs[0].worst.index[0]].sample
        is_shown = f"(prompt {pointed_at})" in note
        assert is_shown != note.endswith(f"The worst single value is in prompt {pointed_at}.")
        seen.add(is_shown)
    assert seen == {True, False}


def test_both_sides_read_the_reference_tokens(tmp_path):
    files, original, weights, other = damaged_pair(tmp_path)
    exact = greedy(weights, PROMPT, 12)
    tokens = exact.argmax(1)
    got = np.array([next_logits(other, [*PROMPT, *tokens[:step]]) for step in range(12)])
    p, q = (x - np.logaddexp.reduce(x, 1, keepdims=True) for x in (exact, got))
    report = analyze(*files, decode=12, reference=original, metric="top1")
    assert (report.verdict, report.culprit.node) == ("fail", "logits")
    assert [step.subject_token for step in report.steps] == got.argmax(1).tolist()
    assert report.first_divergent_step == (got.argmax(1) != tokens).argmax()
    assert [step.kl for step in report.steps] == pytest.approx((np.exp(p) * (p - q)).sum(1), rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(("lead", "change"), [(1e-5, "near tie"), (2.0, "damage")])
def test_a_changed_token_is_a_near_tie_or_damage(lead, change, tmp_path):
    weights = decoder_weights()
    exact = next_logits(weights, PROMPT)
    best, rival = exact.argmax(), exact.argmin()
    weights["head"][:, rival] = weights["head"][:, best] * (1 - lead / exact[best])
    swapped = weights | {"head": weights["head"].copy()}
    swapped["head"][:, [best, rival]] = weights["head"][:, [rival, best]]
    original, _ = save(tmp_path, decoder(weights), DATA)
    (step,) = analyze(decoder(swapped), DATA, decode=1, reference=original).steps
    assert (step.token, step.subject_token, step.change) == (best, rival, change)


@pytest.mark.parametrize("rewrite", [False, True])
def test_fix_cures_an_overflow_and_gives_a_float16_cache(rewrite, tmp_path):
    weights = decoder_weights(outlier=300)
    options = {"decode": 6, "precision": "float16"}
    report = analyze(decoder(weights), DATA, **options)
    assert (report.culprit.node, report.culprit.cause) == ("square", "overflow")
    fix = bisect_prec.fix(decoder(weights), DATA, tmp_path / "m.onnx", rewrite=rewrite, narrow_io="past*", **options)
    assert ("square" in fix.keep) != rewrite and {*PAST, "present.0.key"} < set(fix.narrow_io)
    exact = greedy(weights, PROMPT, 6)
    np.testing.assert_allclose(in_a_session(fix.path, PROMPT, exact.argmax(1), np.float16), exact, atol=0.1)


def test_an_export_that_ignores_its_cache_for_positions_is_pointed_out():
    model = decoder(decoder_weights())
    model.graph.node[1].input[1] = "local"
    restart = "g () => () { first = ReduceMin(position_ids) local = Sub(position_ids, first) }"
    for node in reversed(parse(restart).graph.node):
        model.graph.node.insert(0, node)
    assert any("handles positions" in note for note in analyze(model, DATA, decode=4).notes)


def test_without_decode_the_caches_start_empty(cli, tmp_path):
    weights, saved = decoder_weights(), tmp_path / "reference.npz"
    done = cli(*save(tmp_path, decoder(weights, head_size="D"), DATA), "--save-reference", saved)
    assert done.code == 0 and "2 caches started empty" in done.words and "--decode" in done.words
    np.testing.assert_allclose(np.load(saved)["logits"][0, -1], next_logits(weights, PROMPT))


def test_prompts_are_read_and_shown_as_text(cli, tmp_path):
    (model, _), original, weights, other = damaged_pair(tmp_path)
    with_tokenizer(tmp_path)
    tokens = greedy(weights, PROMPT, 12).argmax(1)
    chosen = [next_logits(other, [*PROMPT, *tokens[:step]]).argmax() for step in range(12)]
    text = " ".join(f"w{a}" if a == b else f"[w{a}→w{b}]" for a, b in zip(tokens, chosen, strict=True))
    done = cli(model, "--prompt", "w3 w17 w5", "--prompt", "w9", "--decode", 12, "--reference", original, "--all")
    right, own = (" ".join(f"w{token}" for token in greedy(x, PROMPT, 12).argmax(1)) for x in (weights, other))
    assert "→" in text and f"Text 0 w3 w17 w5 {text} right {right} it says {own} Text 1 w9" in done.words


@pytest.mark.parametrize(
    ("more_inputs", "flags", "words"),
    [
        (
            ", float[B, S, 8] encoder_hidden_states",
            "DATA --decode 2",
            ["encoder_hidden_states", f"present.0.key={PAST[0]}"],
        ),
        (", float[B, 8] style", "DATA --decode 2", ["no rule for its input style", "--state"]),
        ("", "--decode 2 --prompt a", ["tokenizer.json"]),
        ("", "DATA --decode 2 --prompt a", ["either"]),
        ("", "--decode 2", ["either"]),
        ("", "--prompt a", ["Add --decode"]),
        ("", "DATA --decode 2 --steps 2", ["--decode does not work with --steps"]),
        ("", "DATA --decode 40", ["At step 30 of prompt 0", "float64"]),
    ],
)
def test_bad_input(more_inputs, flags, words, cli, tmp_path):
    model, data = save(tmp_path, decoder(decoder_weights(), more_inputs=more_inputs), DATA)
    refused(cli(model, *(data if flag == "DATA" else flag for flag in flags.split())), *words)


def test_a_broken_tokenizer_matters_only_to_a_prompt(cli, tmp_path):
    model, data = save(tmp_path, decoder(decoder_weights()), DATA)
    (tmp_path / "tokenizer.json").write_text("<html>")
    refused(cli(model, "--decode", 2, "--prompt", "a"), "cannot be read")
    assert cli(model, data, "--decode", 2).code == 0


def with_states_of_every_kind(window):
    """As onnxruntime-genai exports LFM2, Gemma 2 and Qwen3: a convolution, and attention with norms over a window."""
    cache = "float[B, 1, past_sliding_length, kv_cache_dim]"
    return parse(
        f"""g (int64[B, T] input_ids, int64[B, total] attention_mask, int64 num_logits_to_keep,
               float[B, 16, 2] "past.0.conv", {cache} "past_key_values.1.key", {cache} "past_key_values.1.value")
            => (float[B, K, 24] logits, float[B, 16, 2] "present.0.conv",
                {cache} "present.1.key", {cache} "present.1.value") {{
            words = Gather(table, input_ids)
            channels = Transpose<perm = [0, 2, 1]>(words)
            mixed, "present.0.conv" = com.microsoft.CausalConvWithState(channels, filters, , "past.0.conv")
            x = Transpose<perm = [0, 2, 1]>(mixed)
            counts = ReduceSum<keepdims = 0>(attention_mask, one)
            lengths = Cast<to = 6>(counts)
            ends = Sub(lengths, one32)
            most = ReduceMax<keepdims = 0>(lengths)
            y, "present.1.key", "present.1.value" = com.microsoft.GroupQueryAttention<
                num_heads = 1, kv_num_heads = 1, local_window_size = {window}, sliding_window_cache = 1
            >(x, x, words, "past_key_values.1.key", "past_key_values.1.value", ends, most, , , , , , , , gain, gain)
            start = Mul(num_logits_to_keep, back)
            last = Slice(y, start, far, one)
            logits = MatMul(last, head)
        }}""",
        **{name: np.array([x]) for name, x in (("one", 1), ("back", -1), ("far", 99))},
        one32=np.array(1, np.int32),
        table=normal(24, 16),
        filters=normal(16, 1, 3, seed=1),
        gain=normal(16, seed=2),
        head=normal(16, 24, seed=3),
    )


def test_states_that_keep_their_size_and_norms_inside_attention():
    tokens, margins = list(PROMPT), []
    for _ in range(6):
        words = np.float64(normal(24, 16))[tokens]
        padded = np.pad(words, ((2, 0), (0, 0)))
        x = sum(padded[tap : tap + len(words)] * normal(16, 1, 3, seed=1)[:, 0, tap] for tap in range(3))
        x *= normal(16, seed=2) / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        odds = np.exp(x[-4:] @ x[-1] / 4)
        logits = odds / odds.sum() @ words[-4:] @ normal(16, 24, seed=3)
        tokens.append(logits.argmax())
        margins.append(np.diff(np.sort(logits))[-1])
    report = analyze(with_states_of_every_kind(4), DATA, decode=6)
    assert (report.verdict, [step.token for step in report.steps]) == ("pass", tokens[3:])
    np.testing.assert_allclose([step.margin for step in report.steps], margins, rtol=1e-9)


def test_a_model_that_cannot_start_says_what_stopped_it():
    with pytest.raises(InputError, match="cannot hold a window of 0"):
        analyze(with_states_of_every_kind(0), DATA, decode=2)


def test_a_pattern_feeds_back_all_the_states_that_it_matches():
    states = parse_states(
        ["present.*.key=past_key_values.*.key", "present*conv=past*conv"], load_model(with_states_of_every_kind(4))
    )
    assert states == {"past_key_values.1.key": "present.1.key", "past.0.conv": "present.0.conv"}
    assert as_flags({f"past.{n}": f"present.{n}" for n in range(5)}) == command(["--state", "present.*=past.*"])


def test_decoding_stops_at_the_end_token_beside_the_model(tmp_path):
    tokens = greedy(decoder_weights(), PROMPT, 8).argmax(1).tolist()
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": {"eos_token_id": tokens[2]}}))
    report = analyze(*save(tmp_path, decoder(decoder_weights()), DATA), decode=8, precision="float16")
    assert [step.token for step in report.steps] == tokens[: tokens.index(tokens[2]) + 1]


@pytest.mark.parametrize("is_causal", [True, False])
def test_drafted_tokens_count_only_if_one_pass_agrees(is_causal, monkeypatch):
    """Without its causal mask, one pass lets a token see later ones, and the cache does not."""
    weights = decoder_weights()
    model = decoder(weights)
    if not is_causal:
        next(node for node in model.graph.node if node.op_type == "Softmax").input[0] = "scores"
    stages, options = set(), Settings(decode=6, precision="float16")
    stepped = open_analysis(model, {"input_ids": np.array([PROMPT])}, options).report
    monkeypatch.setattr("bisect_prec.analysis.steps.draft._LEAST_BYTES", 0)
    monkeypatch.setattr(walk, "_in_float64", lambda *given, run=walk._in_float64: stages.add("steps") or run(*given))
    drafted = open_analysis(model, {"input_ids": np.array([PROMPT])}, options).report
    assert ("steps" in stages) != is_causal
    assert [step.token for step in drafted.steps] == [step.token for step in stepped.steps]
    assert [step.l2 for step in drafted.steps] == pytest.approx([step.l2 for step in stepped.steps])


def test_a_rejected_draft_uses_up_no_recording(monkeypatch, tmp_path):
    model = decoder(decoder_weights())
    next(node for node in model.graph.node if node.op_type == "Softmax").input[0] = "scores"
    calls = open_analysis(model, DATA, Settings(decode=4)).case.calls()
    for step, call in enumerate(calls):
        np.savez(tmp_path / f"{step}.npz", **{name: np.float32(x) for name, x in call.expected.items()})
    monkeypatch.setattr("bisect_prec.analysis.steps.draft._LEAST_BYTES", 0)
    report = analyze(model, DATA, decode=4, against=str(tmp_path))
    assert (report.verdict, len(report.steps)) == ("pass", 4)


def test_text_has_the_same_positions_in_all_three_streams():
    model = decoder(decoder_weights())
    (streams,) = parse(
        "g (int64[3, B, T] position_ids) => (int64[B, T] last) { last = Gather(position_ids, two) }"
    ).graph.node
    for node in model.graph.node:
        node.input[:] = ["last" if name == "position_ids" else name for name in node.input]
    model.graph.node.insert(0, streams)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(2), "two"))
    model.graph.input[2].CopyFrom(
        onnx.helper.make_tensor_value_info("position_ids", onnx.TensorProto.INT64, [3, "B", "T"])
    )
    tokens = greedy(decoder_weights(), PROMPT, 5).argmax(1).tolist()
    assert [step.token for step in analyze(model, DATA, decode=5).steps] == tokens
