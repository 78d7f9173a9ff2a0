"""Small graphs for the rewrite rules, and what every rewritten one must meet."""

from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime

import bisect_prec
from bisect_prec.api import open_analysis
from bisect_prec.graph.export import export
from bisect_prec.graph.model import Model
from bisect_prec.repair.rewrite import can_rewrite, rewritten
from bisect_prec.report.fix import Rewrite
from bisect_prec.settings import Settings
from tests.models import normal, parse

HALF = {"precision": "float16", "rtol": 0.02, "atol": 0.02}
SINGLE = {"precision": "float32", "rtol": 1e-4, "atol": 1e-4}
LOWEST = float(np.finfo(np.float32).min)
LAST, FIRST = np.array([-1]), np.array([0])


class Result(NamedTuple):
    before: Model
    after: Model
    rewrites: tuple[Rewrite, ...]
    declined: tuple[Rewrite, ...]
    has_faults: bool
    offered: bool

    @property
    def ops(self):
        return [node.op for node in self.after.nodes]

    @property
    def rules(self):
        return [rewrite.rule for rewrite in self.rewrites]


def graph(body, feeds, opset=17, outputs="y", **weights):
    """The first axis of every input is dynamic, and the outputs' shapes are inferred."""
    kinds = {"f": "float", "b": "bool", "i": "int64"}
    shapes = {name: f"[{', '.join(['N', *map(str, x.shape[1:])])}]" if x.ndim else "" for name, x in feeds.items()}
    inputs = ", ".join(f"{kinds[x.dtype.kind]}{shapes[name]} {name}" for name, x in feeds.items())
    lines = body.replace("; ", "\n")
    model = parse(f"g ({inputs}) => ({outputs}) {{ {lines} }}", opset, **weights)
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def rewrite(model, feeds, options=HALF):
    session = open_analysis(model, feeds, Settings(**options))
    faults = session.investigation.faults
    after, rewrites, declined = rewritten(session.case, faults, session.cases)
    return Result(
        session.model,
        after,
        rewrites,
        declined,
        bool(faults),
        any(can_rewrite(fault, session.model) for fault in faults),
    )


def proto_of(model):
    exported = export(model)
    for tensor in exported.proto.graph.initializer:
        if tensor.name in exported.held:
            tensor.CopyFrom(onnx.numpy_helper.from_array(exported.held[tensor.name].read(), tensor.name))
    return exported.proto


def run(model, feeds, tensors=("y",)):
    """These tensors of a loaded model, from onnxruntime."""
    proto = proto_of(model)
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors if name not in model.graph.outputs)
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(list(tensors), feeds)


def cured(model, feeds, expected, options=HALF):
    """Rewrite, and check that the result is valid, computes `expected`, and passes in the narrow format."""
    result = rewrite(model, feeds, options)
    assert result.rewrites
    assert result.offered or not result.has_faults
    assert result.after.graph.inputs == result.before.graph.inputs
    assert result.after.graph.outputs == result.before.graph.outputs
    assert result.after.opsets[""] <= max(result.before.opsets[""], 18)
    proto = proto_of(result.after)
    onnx.checker.check_model(proto, full_check=True)
    got = onnxruntime.InferenceSession(proto.SerializeToString()).run(["y"], feeds)[0]
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=options["rtol"] / 4, atol=options["atol"] / 4)
    report = bisect_prec.analyze(proto, feeds, **options)
    assert (report.verdict, report.faults) == ("pass", ())
    return result


def untouched(model, feeds, options=HALF):
    result = rewrite(model, feeds, options)
    assert result.has_faults and result.rewrites == ()
    assert result.after is result.before
    return result


def spiked(*shape, value=300):
    x = normal(*shape)
    x[(1,) * len(shape)] = value
    return x


def wide(x):
    return x.astype(np.float64)


def rms(x, epsilon=1e-6, axis=-1):
    return wide(x) / np.sqrt(np.mean(wide(x) ** 2, axis, keepdims=True) + epsilon)


def layer_norm(x, epsilon=1e-6):
    return rms(wide(x) - wide(x).mean(-1, keepdims=True), epsilon)


def padded():
    keep = np.ones((3, 6), np.float32)
    keep[1, 4:] = 0
    return {"x": normal(3, 6), "keep": keep}
