import numpy as np
import onnx
import onnxruntime as ort

from bisect_prec.reference import run_reference
from tests.models import normal, parse, save


def test_fix_for_int8_gives_the_nodes_kept_and_a_qdq_model_that_onnxruntime_runs(cli, tmp_path):
    body = "h = MatMul(x, w) up = Add(h, big) down = Sub(up, big) y = MatMul(down, w)"
    model = parse(f"g (float[8, 40] x) => (float[8, 40] y) {{ {body} }}", w=normal(40, 40, scale=0.2), big=500)
    feeds = {"x": normal(8, 40, seed=1)}
    done = cli("fix", *save(tmp_path, model, feeds), "--precision", "int8", "-o", tmp_path / "out.onnx")
    assert "Kept up, down." in done.words
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    weights = [t for t in onnx.load(tmp_path / "out.onnx").graph.initializer if t.dims == [40, 40]]
    assert [t.data_type for t in weights] == [onnx.TensorProto.INT8]
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    (got,) = ort.InferenceSession(tmp_path / "out.onnx", options).run(None, feeds)
    truth = run_reference(model, feeds).outputs["y"]
    assert np.linalg.norm(got - truth) < 0.05 * np.linalg.norm(truth)
