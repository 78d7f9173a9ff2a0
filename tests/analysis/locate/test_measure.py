"""The meter leaves out work whose result it knows, and must give what all of the work gives."""

from functools import reduce

import numpy as np
import pytest

from bisect_prec.analysis.locate.measure import Meter, worse
from bisect_prec.analysis.locate.trace import trace
from bisect_prec.api import open_analysis
from bisect_prec.graph.lockstep import in_step
from bisect_prec.settings import Settings
from tests.models import loop, normal, parse


def each_alone(case):
    """Every run of every node, in full and without a memory of the tensor before it."""
    meter, results = Meter(case), {node: [] for node in case.model.nodes}
    for exact, rounded in in_step(case.reference_steps(), case.start().steps(lambda node: case.emulation)):
        meter._latest = None
        results[exact.node].append(meter.measure(exact, rounded))
    return [reduce(worse, iterations) for iterations in results.values()]


MOVES = parse(
    """g (float[4, 6] x) => (float[3, 4] y) {
        a = Exp(x)  b = Reshape(a, cube)  c = Transpose<perm = [2, 0, 1]>(b)  d = Reshape(c, wide)
        e = Slice(d, zero, three)  y = Identity(e)
    }""",
    **{name: np.array(x) for name, x in {"cube": [2, 3, 4], "wide": [6, 4], "zero": [0], "three": [3]}.items()},
)


@pytest.mark.parametrize("in_detail", [False, True])
@pytest.mark.parametrize(
    ("model", "x"),
    [
        (MOVES, normal(4, 6)),
        (loop("a = Sin(h)  next = Add(a, k)", trips=30, k=0.3), normal(4)),
        (loop("a = Mul(h, k)  next = Sub(a, h)", trips=30, k=3.1), normal(4)),
    ],
    ids=["moves", "loop", "overflowing loop"],
)
def test_the_trace_equals_measuring_everything(model, x, in_detail):
    case = open_analysis(model, {"x": x}, Settings(precision="float16"), in_detail=in_detail).survey.screening.case
    nodes = trace(case).nodes
    assert any(node.total for node in nodes)
    assert list(map(repr, nodes)) == list(map(repr, each_alone(case)))
