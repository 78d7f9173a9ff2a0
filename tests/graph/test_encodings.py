"""Any encoding that onnx reads gives the same weights here."""

import numpy as np
import onnx
import pytest
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from bisect_prec import analyze
from bisect_prec.graph.load import load_model
from tests.models import normal, parse, rms_norm


def varint(value, spare=0):
    """With spare bytes, which protobuf allows."""
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)] + [0] * spare
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def field(number, body, rng):
    return varint(number << 3 | 2, rng.integers(2)) + varint(len(body), rng.integers(2)) + body


def unknown_fields(number, rng):
    """The group holds a large field with the number that the message itself uses."""
    group = varint(900 << 3 | 3) + field(number, rng.bytes(70_000), rng) + varint(900 << 3 | 4)
    return [group, varint(901 << 3 | 5) + bytes(4), varint(902 << 3 | 1) + bytes(8), varint(903 << 3) + varint(7, 3)]


def shuffled(needed, optional, rng):
    parts = [*needed, *(part for part in optional if rng.random() < 0.5)]
    return b"".join(parts[position] for position in rng.permutation(len(parts)))


def odd_tensor(name, rng):
    dtype = rng.choice([np.float32, np.float64, np.float16, np.int8])
    values = [(rng.normal(size=(300, 300)) * 9).astype(dtype).tobytes() for _ in range(2)]
    elem_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    head = [TensorProto(name=name), TensorProto(dims=[300]), TensorProto(dims=[300]), TensorProto(data_type=elem_type)]
    needed = [*(part.SerializeToString() for part in head), field(TensorProto.RAW_DATA_FIELD_NUMBER, values[0], rng)]
    stale = TensorProto(external_data=[{"key": "location", "value": "gone.bin"}, {"key": "offset", "value": "8"}])
    external = TensorProto(data_location=TensorProto.EXTERNAL, external_data=[{"key": "location", "value": "w.bin"}])
    optional = [
        TensorProto(data_location=TensorProto.DEFAULT).SerializeToString(),
        field(TensorProto.RAW_DATA_FIELD_NUMBER, values[1], rng),
        (external if dtype is np.float32 else stale).SerializeToString(),
        *unknown_fields(TensorProto.RAW_DATA_FIELD_NUMBER, rng),
    ]
    return shuffled(needed, optional, rng)


@pytest.mark.parametrize("seed", range(40))
def test_any_order_defaults_and_repeats_load_as_in_onnx(seed, tmp_path):
    rng = np.random.default_rng(seed)
    model = parse("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    graphs = [model.graph.SerializeToString()]
    for name in "abc":
        weight = field(GraphProto.INITIALIZER_FIELD_NUMBER, odd_tensor(name, rng), rng)
        graphs.append(shuffled([weight], unknown_fields(GraphProto.INITIALIZER_FIELD_NUMBER, rng), rng))
    model.ClearField("graph")
    parts = [model.SerializeToString(), *(field(ModelProto.GRAPH_FIELD_NUMBER, graph, rng) for graph in graphs)]
    (tmp_path / "m.onnx").write_bytes(shuffled(parts, unknown_fields(ModelProto.GRAPH_FIELD_NUMBER, rng), rng))
    normal(300, 300).tofile(tmp_path / "w.bin")

    weights, expected = load_model(tmp_path / "m.onnx").weights, onnx.load(tmp_path / "m.onnx").graph.initializer
    assert len(weights) == len(expected) == 3
    for tensor in expected:
        np.testing.assert_array_equal(weights[tensor.name].read(), numpy_helper.to_array(tensor), strict=True)


def test_a_model_with_external_data_that_was_saved_again(tmp_path):
    model = parse("g (float[2, 200] x) => (float[2, 100] y) { y = MatMul(x, w) }", w=normal(200, 100))
    onnx.save(model, tmp_path / "a.onnx", save_as_external_data=True)
    onnx.save(onnx.load(tmp_path / "a.onnx"), tmp_path / "b.onnx")
    assert analyze(tmp_path / "b.onnx").outputs == analyze(tmp_path / "a.onnx").outputs


@pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
@pytest.mark.parametrize("suffix", [".json", ".txtpb", ".onnxtxt"])
def test_onnx_s_text_formats(suffix, cli, tmp_path):
    model, feeds = rms_norm()
    path = tmp_path / f"m{suffix}"
    onnx.save(model, path)
    assert analyze(path, feeds, precision="float16").culprit.node == "square"
    assert analyze(path, feeds, deployed=True).verdict == "pass"
    path.write_bytes(path.read_bytes()[:200])
    assert "cannot be parsed" in cli(path).err
