import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from bisect_prec import InputError, analyze, register_operator
from bisect_prec.graph.load import load_model
from bisect_prec.reference import run_reference
from bisect_prec.reference.registry import OPERATORS
from tests.models import late_overflow, loop, normal, parse


def test_the_report_names_the_body_s_node_and_the_iteration():
    report = analyze(late_overflow(), np.float32([0.1, 0.2, 0.3, 0.4]), precision="float16")
    assert (report.first_crossing.node, report.first_crossing.iteration) == ("square", (2,))
    assert (report.culprit.node, report.culprit.cause, report.culprit.iteration) == ("square", "overflow", (2,))
    assert [(node.name, node.parent) for node in report.nodes[-3:]] == [("next", "loop"), ("loop", None), ("y", None)]


def test_a_running_sum_that_stalls_is_absorption_not_cancellation():
    culprit = analyze(loop("next = Add(h, one)", trips=500, one=1), np.full(4, 2000), precision="float16").culprit
    assert (culprit.node, culprit.cause) == ("next", "absorption")


def test_another_branch_is_a_discontinuity():
    model = parse(
        """g (float x) => (float y) {
            scaled = Mul(x, one)  above = Greater(scaled, one)
            branch = If(above) <then_branch = a () => (float up) { up = Add(x, one) },
                                else_branch = b () => (float down) { down = Sub(x, one) }>
            y = Neg(branch)
        }""",
        one=1,
    )
    report = analyze(model, np.array(1.0001, np.float32), precision="float16")
    assert (report.culprit.node, report.culprit.cause) == ("scaled", "discontinuity")
    assert report.by_name["y"].crosses and report.by_name["up"].total is None


@pytest.mark.parametrize(("start", "step", "limit"), [(0, 0.1, 2.9985), (2040, 1, 2100)], ids=["one_more", "endless"])
def test_another_trip_count_is_a_discontinuity(start, step, limit):
    model = parse(
        """g (float x) => (int64[N] y) {
            total, y = Loop(, , x) <body = body (int64 i, bool go, float h) => (bool again, float next, int64 seen) {
                next = Add(h, step)  again = Less(next, limit)  seen = Identity(i)
            }>
        }""",
        step=step,
        limit=limit,
    )
    report = analyze(model, np.array(start, np.float32), precision="float16")
    assert (report.verdict, report.culprit.node, report.culprit.cause) == ("fail", "next", "discontinuity")


def test_scan_is_looked_into():
    model = parse(
        """g (float[5, 2] x) => (float[5, 2] y) {
            last, y = Scan(zero, x) <num_scan_inputs = 1,
                                     body = b (float[2] h, float[2] row) => (float[2] n, float[2] o) {
                n = Add(h, row)  o = Exp(n)
            }>
        }""",
        zero=[0, 0],
    )
    x = np.full((5, 2), 3, np.float32)
    np.testing.assert_allclose(run_reference(model, {"x": x}).outputs["y"], np.exp(np.cumsum(x, 0, "f8")), 1e-15)
    crossing = analyze(model, x, precision="float16").first_crossing
    assert (crossing.node, crossing.iteration) == ("o", (3,))


def test_local_functions_are_inlined_under_their_caller_s_name():
    model = parse(
        """g (float[2] x) => (float[2] y) { first = local.Shift<by = 1.0>(x)  y = local.Shift<by = 1e7>(first) }
        <domain: "local", opset_import: ["" : 17]>
        Shift <by> (a) => (b) { k = Constant<value_float: float = @by>()  [up] c = Add(a, k)  [down] b = Sub(c, k) }"""
    )
    report = analyze(model, np.float32([0.3, 0.6]))
    assert [node.name for node in report.nodes] == ["first/up", "first/down", "y/up", "y/down"]
    assert report.culprit.node == "y/up"


def test_sequences_and_optionals_carry_the_rounding():
    model = parse(
        """g (float[2] x) => (seq(float) y) {
            maybe = Optional(x)  value = OptionalGetElement(maybe)  big = Exp(value)
            empty = SequenceEmpty()  one = SequenceInsert(empty, value)  y = SequenceInsert(one, big)
        }"""
    )
    assert analyze(model, np.float32([1, 2]), precision="float16").verdict == "pass"
    assert analyze(model, np.float32([1, 12]), precision="float16").culprit.node == "big"


def test_sparse_initializers_are_weights():
    model = parse("g (float[2, 2] x) => (float[2, 2] y) { y = Add(x, w) }")
    values, indices = numpy_helper.from_array(np.float32([5, 7]), "w"), numpy_helper.from_array(np.array([1, 2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 2]))
    assert run_reference(model, {"x": np.zeros((2, 2))}).outputs["y"].tolist() == [[0, 5], [7, 0]]


@pytest.mark.parametrize("options", [{}, {"precision": "float16"}, {"deployed": True}])
def test_every_run_shares_one_random_draw(options):
    model = parse("g (float[50] x) => (float[50] y) { noise = RandomNormalLike(x) y = Add(x, noise) }")
    report = analyze(model, normal(50), **options)
    assert report.verdict == "pass" and report == analyze(model, normal(50), **options)
    assert report.outputs != analyze(model, normal(50), seed=1, **options).outputs


def test_a_random_node_in_a_loop_draws_anew_each_iteration():
    model = loop("noise = RandomUniformLike(h) next = Sub(noise, h)", trips=2)
    assert np.abs(run_reference(model, {"x": np.zeros(4)}).outputs["y"]).min() > 0


def test_unsorted_unnamed_and_duplicate_nodes_get_a_stable_order_and_unique_names():
    model = parse("g (float[2] x) => (float[2] y) { y = Add(a, b) a = Neg(c) b = Abs(x) c = Exp(x) }")
    for node, name in zip(model.graph.node, ["same", "same", "", "same_2"], strict=True):
        node.name = name
    nodes = load_model(model).nodes
    assert [(node.op, node.name) for node in nodes] == [
        ("Abs", "Abs_0"),
        ("Exp", "same_2"),
        ("Neg", "same"),
        ("Add", "same_3"),
    ]


def test_an_operator_without_float64_is_unchecked_until_one_is_registered(monkeypatch):
    model = parse("g (float[3] x) => (float[3] y) { y = Softsign(x) }")
    analyze(model, normal(3))
    monkeypatch.setitem(OPERATORS, ("", "Softsign"), [])
    report = analyze(model, normal(3))
    assert report.verdict == "inconclusive" and "no float64 Softsign" in report.nodes[0].unchecked

    register_operator("Softsign")(lambda x: x / (1 + np.abs(x)))
    report = analyze(model, normal(3))
    assert report.verdict == "pass" and 0 < report.nodes[0].total < 1e-6


@pytest.mark.parametrize(
    ("known", "cause"),
    [({}, "amplification"), ({"traits": ["adds"]}, "cancellation"), ({"terms": lambda *_: 2}, "cancellation")],
)
def test_a_plugin_that_says_it_sums_is_diagnosed_as_a_sum(known, cause, monkeypatch):
    monkeypatch.setitem(OPERATORS, ("local", "Minus"), [])
    register_operator("Minus", "local", lambda cotangent, a, b: (cotangent, -cotangent), **known)(lambda a, b: a - b)
    model = parse("g (float[8] x) => (float[8] y) { square = Mul(x, x) y = local.Minus(square, c) }", c=9e6)
    culprit = analyze(model, 3000 + normal(8, scale=0.01)).culprit
    assert (culprit.node, culprit.magnifier, culprit.cause) == ("square", "y", cause)


@pytest.mark.parametrize(
    ("known", "message"),
    [
        ({"traits": ["add"]}, "no trait add. Choose from picks, sums, adds"),
        ({"traits": "adds"}, "are a list"),
        ({"terms": 2}, "are a function"),
    ],
)
def test_unusable_traits_are_refused(known, message):
    with pytest.raises(InputError, match=message):
        register_operator("Minus", "local", **known)


def test_an_operator_that_nothing_runs_is_refused_with_the_flags_to_use():
    model = parse("g (float[3] x) => (float[3] y) { y = local.Mystery(x) }")
    with pytest.raises(InputError, match=r"--custom-ops.*--plugin"):
        analyze(model, normal(3))


def test_the_model_in_memory_is_not_changed():
    model = late_overflow()
    before = model.SerializeToString()
    analyze(model, normal(4), precision="float16")
    assert model.SerializeToString() == before
    onnx.checker.check_model(model)


def test_a_long_chain_needs_no_recursion():
    body = " ".join(f"t{i + 1} = Neg(t{i})" for i in reversed(range(1200)))
    report = analyze(parse(f"g (float[1] t0) => (float[1] y) {{ y = Exp(t1200) {body} }}"), np.float32([99]))
    assert report.culprit.node == "y" and len(report.nodes) == 1201
