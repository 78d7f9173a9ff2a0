"""Whatever the rules make of a pattern with one thing changed, it still computes what onnxruntime's original does."""

import zlib

import numpy as np
import onnx
import onnxruntime
import pytest

from bisect_prec.api import open_analysis
from bisect_prec.repair.rewrite.check import Check
from bisect_prec.repair.rewrite.choose import _apply_rules
from bisect_prec.repair.rewrite.faults import Fault
from bisect_prec.repair.rewrite.rules import RULES
from bisect_prec.settings import Settings
from tests.models import normal, parse
from tests.repair.rewriting import HALF, proto_of

MEAN = "ReduceMean<axes = [1]>"
ROOT = f"q = Pow(x, two); m = {MEAN}(q); s = Add(m, eps); r = Sqrt(s)"
PATTERNS = {
    "mask": "d = Sub(one, keep); m = Mul(d, lowest); s = Add(x, m); y = Softmax<axis = 1>(s)",
    "two_pass_variance": f"q = Mul(x, x); a = {MEAN}(q); m = {MEAN}(x); b = Mul(m, m); y = Sub(a, b)",
    "log_of_probability": "p = Softmax<axis = 1>(x); g = Add(p, eps); y = Log(g)",
    "log_of_exponentials": "e = Exp(x); s = ReduceSum<axes = [1]>(e); y = Log(s)",
    "softmax": "e = Exp(x); s = ReduceSum<axes = [1]>(e); y = Div(e, s)",
    "guarded_log": "a = Relu(x); g = Max(a, tiny); y = Log(g)",
    "stored_variance": "h = Mul(x, hundred); y = BatchNormalization(h, gain, gain, gain, variance)",
    "folded_constants": "s = Add(variance, eps); r = Sqrt(s); y = Div(x, r)",
    "guard": "k = Mul(x, keep); n = ReduceL1<axes = [1]>(k); g = Add(n, tiny); y = Div(k, g)",
    "norm_operator": f"c = {MEAN}(x); d = Sub(x, c); {ROOT.replace('(x', '(d')}; u = Div(d, r); y = Mul(u, gain)",
    "rescaled_norm": f"{ROOT}; y = Div(x, r)",
    "rescaled_root": f"{ROOT}; y = Add(r, z)",
    "scale_first": "p = MatMul(x, w); y = Div(p, hundred)",
    "scaled_region": "p = MatMul(x, w); h = Mul(p, hundred); a = Relu(h); y = MatMul(a, shrink)",
}
WEIGHTS = {
    "one": 1,
    "two": 2,
    "three": 3,
    "hundred": 100,
    "eps": 1e-6,
    "tiny": 1e-12,
    "lowest": -1e30,
    "large": 5e4,
    "gain": normal(4, seed=1),
    "variance": [1, 2.5e5, 4, 9e4],
    "w": normal(4, 4, seed=2, scale=500),
    "shrink": normal(4, 4, seed=3, scale=1e-3),
    "planes": np.array([2, 1, 1]),
}
SWAPS = [
    *(("Add", "Sub"), ("Sub", "Add"), ("Mul", "Div"), ("Div", "Mul"), ("Add", "Max"), ("Max", "Min"), ("Relu", "Neg")),
    *(("Mean", "Sum"), ("Sum", "Mean"), ("Mean", "Max"), ("[1]", "[0]"), ("[1]", "[1], keepdims = 0"), ("= 1", "= 0")),
    *(("two", "three"), ("one", "two"), ("eps", "gain"), ("eps", "one"), ("tiny", "gain"), ("hundred", "gain")),
    *(
        ("(x", "(z"),
        (" x)", " z)"),
        ("Mul(x", "Mul(large"),
        ("keep", "z"),
        ("lowest", "variance"),
        ("Softmax", "LogSoftmax"),
    ),
]
# `#` is a result of the pattern.
DETOURS = [
    *("Neg(#)", "Abs(#)", "Expand(#, planes)", "Transpose(#)", "Mul(#, z)", "Div(#, large)", "Add(#, large)"),
    *("Clip<min = -3e5, max = 3e5>(#)", "Clip<min = 0.5>(#)", "Min(#, large)", "Add(#, gain)"),
]


def model_of(lines, outputs=("y",)):
    inputs = "float[N, 4] x, float[N, 4] z, float[N, 4] keep"
    return parse(f"g ({inputs}) => ({', '.join(outputs)}) {{ {' '.join(lines)} }}", 10, **WEIGHTS)


def near_miss(pattern, rng):
    """Another operator, operand or axis, a node in between, or a second reader."""
    lines = pattern.split("; ")
    at = rng.integers(len(lines))
    result, kind = lines[at].split()[0], rng.integers(5)
    swaps = [swap for swap in SWAPS if swap[0] in lines[at]]
    if kind < 2 and swaps:
        lines[at] = lines[at].replace(*swaps[rng.integers(len(swaps))], 1)
    elif kind < 4:
        lines[at] = f"before{lines[at].removeprefix(result)} {result} = {rng.choice(DETOURS).replace('#', 'before')}"
    else:
        return model_of([*lines, f"other = Mul({result}, z)"], ("y", "other"))
    return model_of(lines)


def feeds_of(rng, rows, scale):
    keep = rng.random((rows, 4)) < 0.7
    keep[0] = True
    x, z = rng.normal(size=(2, rows, 4)) * scale
    return {"x": x.astype(np.float32), "z": z.astype(np.float32), "keep": keep.astype(np.float32)}


def outputs_of(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def with_every_rule(model, feeds):
    """As if every node had overflowed and underflowed."""
    session = open_analysis(onnx.shape_inference.infer_shapes(model), feeds, Settings(**HALF))
    check = Check(session.case, session.cases)
    faults = [Fault(node.name, cause) for node in session.model.nodes for cause in ("overflow", "underflow")]
    return _apply_rules(check, faults, check.difference)[0]


def assert_same_on_other_data(model, result, rng):
    for rows, scale in (4, 0.3), (4, 4), (1, 1):
        feeds = feeds_of(rng, rows, scale)
        feeds["keep"][1:2] = 0
        try:
            expected = outputs_of(model, feeds)
        except Exception:  # the change tied the number of rows
            continue
        for got, right in zip(outputs_of(proto_of(result.model), feeds), expected, strict=True):
            assert got.shape == right.shape
            finite = np.isfinite(right)
            typical = np.median(np.abs(right[finite])) if finite.any() else 0
            np.testing.assert_allclose(got[finite], right[finite], rtol=0.02, atol=0.02 * typical + 1e-5)


def test_every_rule_has_a_pattern():
    assert {rule.id for rule in RULES} == PATTERNS.keys()


@pytest.mark.parametrize("rule", PATTERNS)
def test_a_near_miss_keeps_its_function(rule, count=5):
    rng = np.random.default_rng(zlib.crc32(rule.encode()))
    exact = with_every_rule(model_of(PATTERNS[rule].split("; ")), feeds_of(rng, 4, 1))
    assert rule in [rewrite.rule for rewrite in exact.rewrites]
    for _ in range(count):
        model, feeds = near_miss(PATTERNS[rule], rng), feeds_of(rng, 4, 1)
        if rule == "guard":  # it has a fault only where the data makes it act
            feeds["keep"][1] = 0
        assert_same_on_other_data(model, with_every_rule(model, feeds), rng)
