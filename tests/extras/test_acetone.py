"""Debug files that ACETONE's generated C really wrote. fixtures/against/record_acetone.py records them."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import bisect_prec

from ..models import normal, parse

FIXTURES = Path(__file__).parents[2] / "fixtures" / "against"


def analyze(name, recording=None, model=None, x=None):
    x = FIXTURES / f"{name}.npy" if x is None else x
    return bisect_prec.analyze(
        model or FIXTURES / f"{name}.onnx", x, against=str(recording or FIXTURES / f"{name}.txt")
    )


@pytest.mark.parametrize(("name", "layers"), [("branching", 8), ("channels_last", 6)])
def test_sound_code_agrees_at_every_layer(name, layers):
    report = analyze(name)
    assert (report.verdict, report.first_crossing, report.comparison.compared) == ("pass", None, layers)
    assert max(node.total or 0 for node in report.nodes) < 1e-6


@pytest.mark.parametrize(
    ("name", "layer", "node", "crossing"),
    [
        ("branching", "Conv2D 3", "right", "right"),
        ("channels_last", "Conv2D 2", "net/second/BiasAdd", "net/second/Tanh"),
    ],
)
def test_a_fault_planted_in_the_c_is_found_at_its_layer(name, layer, node, crossing):
    report = analyze(name, FIXTURES / f"{name}_fault.txt")
    found = report.comparison
    assert (report.verdict, found.layer, found.node, found.explanation) == ("fail", layer, node, "logic")
    assert (report.first_crossing.node, report.culprit.node) == (crossing, crossing)
    assert [node.name for node in report.nodes if (node.local or 0) > 1e-5] == [crossing]


def test_acetones_own_gemm_fault_is_found(cli):
    done = cli(FIXTURES / "gemm.onnx", FIXTURES / "gemm.npy", "--against", FIXTURES / "gemm.txt")
    assert done.code == 1
    assert "First at logits (Gemm), which is its Gemm 2" in done.words and "The logic differs." in done.words


def channels_last_weights():
    model = onnx.load(FIXTURES / "channels_last.onnx")
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "MatMul", "Add")]
    return dict(zip("abcdefgh", (arrays[name] for node in layers for name in node.input[1:]), strict=True))


@pytest.mark.parametrize("flattens_planes", [False, True])
def test_the_layout_follows_the_graph_where_the_shape_cannot_tell(flattens_planes):
    """The same network, with its activations channels-last as an unoptimised converter leaves them."""
    weights = channels_last_weights()
    if flattens_planes:
        weights["e"] = weights["e"].reshape(2, 2, 4, 5).transpose(2, 0, 1, 3).reshape(16, 5)
    model = parse(
        f"""g (float[1, 6, 6, 2] x) => (float[1, 3] y) {{
            t0 = Transpose<perm = [0, 3, 1, 2]>(x)  first = Conv(t0, a, b)
            t1 = Transpose<perm = [0, 2, 3, 1]>(first)  relu = Relu(t1)
            t2 = Transpose<perm = [0, 3, 1, 2]>(relu)  second = Conv(t2, c, d)
            t3 = Transpose<perm = [0, 2, 3, 1]>(second)  tanh = Tanh(t3)
            t4 = Transpose<perm = [0, 3, 1, 2]>(tanh)
            pool = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(t4)
            t5 = {"Identity" if flattens_planes else "Transpose<perm = [0, 2, 3, 1]>"}(pool)  flat = Flatten(t5)
            hidden = Gemm(flat, e, f)  active = Relu(hidden)  logits = Gemm(active, g, h)  y = Softmax(logits)
        }}""",
        **weights,
    )
    sound = analyze("channels_last", model=model)
    assert (sound.verdict, sound.first_crossing) == ("pass", None)
    assert analyze("channels_last", FIXTURES / "channels_last_fault.txt", model).comparison.node == "second"


def test_a_recording_that_stops_early_is_judged_on_its_last_layer(tmp_path):
    lines = (FIXTURES / "channels_last_fault.txt").read_text().splitlines(keepends=True)
    for layers, verdict in (1, "pass"), (3, "fail"):
        (tmp_path / "debug_file.txt").write_text("".join(lines[: 2 * layers]))
        report = analyze("channels_last", tmp_path / "debug_file.txt")
        assert report.verdict == verdict
        assert any("the verdict is on the last tensors" in note for note in report.notes)


def test_a_layer_that_could_be_either_of_two_nodes_is_refused(tmp_path):
    lines = (FIXTURES / "branching.txt").read_text().splitlines(keepends=True)
    at = next(i for i, line in enumerate(lines) if line.startswith("Conv2D 3"))
    (tmp_path / "debug_file.txt").write_text("".join(lines[at : at + 2]))
    with pytest.raises(bisect_prec.InputError, match="Conv2D 3 could be"):
        analyze("branching", tmp_path / "debug_file.txt")


def test_parallel_layers_from_keras_are_refused(tmp_path):
    model = parse(
        "g (float[1, 2] x) => (float[1, 2] y) { a = MatMul(x, v)  b = MatMul(x, w)  y = Add(a, b) }",
        v=normal(2, 2),
        w=normal(2, 2, seed=1),
    )
    (tmp_path / "debug_file.txt").write_text("Dense 1 0   \n1 2 \nDense 2 0   \n3 4 \nAdd 3 0   \n4 6 \n")
    with pytest.raises(bisect_prec.InputError, match="Dense 2 could be a or b"):
        analyze("", tmp_path / "debug_file.txt", model, np.ones((1, 2), np.float32))


def test_another_models_file_and_a_garbled_one_are_refused(tmp_path):
    with pytest.raises(bisect_prec.InputError, match="Conv2D 1, with 64 values, matches no node"):
        analyze("branching", FIXTURES / "channels_last.txt")
    (tmp_path / "debug_file.txt").write_text((FIXTURES / "branching.txt").read_text() + "27 0.31 \n")
    with pytest.raises(bisect_prec.InputError, match="more than one sample"):
        analyze("branching", tmp_path / "debug_file.txt")
