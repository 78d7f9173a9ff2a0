"""A module under autocast. Only the last test needs torch, so the others write down what its exporter gives."""

import numpy as np
import onnx
import pytest

from bisect_prec import InputError, analyze
from bisect_prec.extras.pytorch.analysis import under_autocast
from bisect_prec.extras.pytorch.promotion import promoted
from bisect_prec.graph.export import export
from bisect_prec.graph.load import load_model
from bisect_prec.settings import Settings
from tests.models import parse

POSITIONS = np.arange(1750, 1756, dtype=np.float32)[:, None]
FREQUENCIES = [[1, 0.5, 0.3]]


def test_a_fault_is_named_by_its_lines_with_a_remedy_for_torch():
    model = parse(
        """g (float[6, 1] pos) => (bfloat16[6, 3] y) {
            narrow = Cast<to = 16>(pos)
            weight = Cast<to = 16>(f)
            angle = MatMul(narrow, weight)
            y = Cos(angle)
        }""",
        opset=22,
        f=FREQUENCIES,
    )
    for node, line in zip(model.graph.node, (7, 7, 7, 8), strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.stack_trace", value=f'File "rotary.py", line {line}, in forward\n')
    report = under_autocast(load_model(model), {"pos": POSITIONS}, "bfloat16", "cuda", Settings())
    assert (report.verdict, report.setup.subject) == ("fail", "bfloat16 autocast")
    assert report.culprit.remedy.startswith('Run rotary.py:7, rotary.py:8 inside `with torch.autocast("cuda", enabled=')


def test_mixed_types_are_promoted_and_one_cast_sets_the_tolerance():
    model = parse(
        """g (float[6, 1] pos) => (float[6, 3] y, bfloat16[6, 3] z) {
            narrow = Cast<to = 16>(pos)
            product = Mul(narrow, f)
            root = Sqrt(product)
            y = Sqrt(root)
            z = Add(narrow, y)
        }""",
        opset=22,
        f=FREQUENCIES,
    )
    mended = promoted(load_model(model))
    onnx.checker.check_model(export(mended).proto, full_check=True)
    assert (mended.types["product"], mended.types["z"]) == (onnx.TensorProto.FLOAT, onnx.TensorProto.BFLOAT16)
    assert under_autocast(load_model(model), {"pos": POSITIONS}, "bfloat16", "cpu", Settings()).verdict == "pass"


def test_a_full_conversion_is_told_from_autocast():
    model = parse("g (float[6, 1] pos) => (float[6, 1] y) { y = Cos(pos) }")
    assert not analyze(model, POSITIONS, precision="bfloat16").notes
    model.producer_name = "pytorch"
    assert "autocast keeps many in float32" in analyze(model, POSITIONS, precision="bfloat16").notes[0]
    with pytest.raises(InputError, match="for a PyTorch module"):
        analyze(model, POSITIONS, autocast="bfloat16")


def test_a_real_module_fails_as_in_pytorch_and_the_remedy_cures_it():
    torch = pytest.importorskip("torch")

    class Rotary(torch.nn.Module):
        def __init__(self, is_cured):
            super().__init__()
            self.is_cured, self.f = is_cured, torch.nn.Parameter(torch.tensor(FREQUENCIES))

        def forward(self, pos):
            if not self.is_cured:
                return torch.cos(pos @ self.f)
            with torch.autocast("cpu", enabled=False):
                return torch.cos(pos.float() @ self.f)

    module, pos = Rotary(False), torch.from_numpy(POSITIONS)
    report, right = analyze(module, pos, autocast="bfloat16"), Rotary(True)(pos).detach()
    with torch.autocast("cpu", torch.bfloat16):
        got = module(pos).detach()
    assert report.outputs[0].l2 == pytest.approx(float((got - right).norm() / right.norm()), rel=0.01)
    assert report.verdict == "fail" and "test_pytorch.py:" in report.culprit.remedy and module.training
    assert analyze(Rotary(True), {"pos": pos}, autocast="bfloat16").verdict == "pass"
