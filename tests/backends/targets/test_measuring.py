"""Measuring a device, and the emulation and the kernel cause beside real WebGPU kernels."""

import numpy as np
import pytest

from bisect_prec import analyze
from bisect_prec.backends.provider.deployment import Deployment
from bisect_prec.backends.targets import probes
from bisect_prec.backends.targets.device import Device
from bisect_prec.backends.targets.measuring import measure_target
from bisect_prec.backends.targets.target import load_target
from bisect_prec.errors import CannotProbe
from tests.models import normal

from .nodes import cubic_resize, emulated, long_product, pooled_sum, single

HALF = {"precision": "float16"}


def usual_probes(*ops):
    return [probe for probe in probes.all_probes() if probe.op in ops and not probe.when]


class InNumpy:
    """It flushes, sums in 8 lanes, has a wrong Exp and a Tanh that raises, and lacks Sin from opset 22."""

    name = about = "numpy"

    def takes(self, model):
        return model.graph.node[0].op_type != "Sin" or model.opset_import[0].version < 22

    @np.errstate(all="ignore")
    def run(self, model, feeds):
        op = model.graph.node[0].op_type
        if op == "Tanh":
            raise CannotProbe("no shader")
        kernels = {"Mul": np.multiply, "Sin": np.sin, "Exp": np.exp2, "ReduceSum": self._in_lanes}
        results = (kernels[op](*each.values()) for each in feeds)
        return [np.where(np.abs(y) < 2.0**-14, 0, y) for y in results]

    def _in_lanes(self, x):
        lanes = np.cumsum(x.reshape(len(x), -1, 8), 1, x.dtype)[:, -1]
        for half in 4, 2, 1:
            lanes = lanes[:, :half] + lanes[:, half:]
        return lanes


def test_the_order_the_flushing_and_the_gaps_of_a_known_device_are_found():
    target = measure_target(InNumpy(), usual_probes("ReduceSum", "Exp", "Sin", "Tanh"))
    (kernel,) = target.kernels
    assert target.flushes and (kernel.works_in, kernel.block, kernel.lanes) == ("float16", 1, 8)
    assert [(*gap.operators, gap.effect, gap.from_opset) for gap in target.gaps] == [
        ("Exp", "is wrong", 1),
        ("Sin", "runs on the CPU", 22),
        ("Tanh", "raises", 1),
    ]


def test_the_command_writes_a_file_that_loads_and_finds_float32_on_the_cpu(cli, monkeypatch, tmp_path):
    few = usual_probes("MatMul", "ReduceMean")
    monkeypatch.setattr(probes, "all_probes", lambda: few)
    assert cli("measure", "--provider", "CPU", "-o", tmp_path / "cpu.json").code == 0
    target = load_target(tmp_path / "cpu.json")
    assert [(kernel.operators, kernel.works_in) for kernel in target.kernels] == [(("ReduceMean", "MatMul"), "float32")]
    assert cli("measure", "-o", tmp_path / "none.json").code == 2


def test_the_shipped_file_is_what_webgpu_measures_as(webgpu):
    def orders(target):
        return {op: kernel.order for kernel in target.kernels for op in kernel.operators if not kernel.when}

    device = Device(Deployment.choose("WebGPU", {}, "all"))
    measured, shipped = measure_target(device, usual_probes("Conv", "ReduceMean", "Resize")), load_target("webgpu")
    assert len(orders(measured)) == 3 and orders(measured).items() <= orders(shipped).items()
    assert [(gap.effect, gap.attributes) for gap in measured.gaps] == [("raises", {"mode": "cubic"})]


def test_a_padded_conv_is_emulated_bit_for_bit_and_a_large_one_in_the_size_of_its_error(webgpu):
    for size, is_exact in (6, True), (32, False):
        x, w = normal(1, 32, size, size).astype("f2"), normal(16, 32, 3, 3, seed=1).astype("f2")
        made = single("Conv<pads = [1, 1, 1, 1]>(x, w)", x.astype("f4"), 17, w=w.astype("f4"))
        ours, real = emulated(*made, target="webgpu"), emulated(*made, **webgpu)
        errors = [np.linalg.norm(y - emulated(*made, "float32")) for y in (ours, real)]
        assert np.array_equal(ours, real) if is_exact else 0.8 < errors[0] / errors[1] < 1.25


def wrong_attention():
    given = {"k": normal(1, 64, 64, seed=1), "v": normal(1, 64, 64, seed=2)}
    return single("com.microsoft.MultiHeadAttention<num_heads = 2>(x, k, v)", normal(1, 64, 64), 17, **given)


@pytest.mark.parametrize(
    ("make", "cause", "words"),
    [
        (pooled_sum, "overflow", "its largest sum of 112,"),
        (long_product, "absorption", "works in float16"),
        (cubic_resize, "kernel", "in float32"),
        (wrong_attention, "kernel", "float32 kernel is wrong too"),
    ],
)
def test_on_real_kernels_a_format_s_limit_is_told_from_a_bug(make, cause, words, webgpu):
    report = analyze(*make(), **HALF, **webgpu)
    if make is wrong_attention and report.verdict == "pass":
        pytest.skip("this driver's attention is right")
    assert report.culprit.cause == cause and words in f"{report.culprit.evidence} {report.culprit.remedy}"
    assert not any("--target" in note for note in report.notes)
