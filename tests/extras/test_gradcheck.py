import json

import numpy as np
import pytest

from ..models import normal, parse, save


@pytest.fixture
def gradcheck(cli, tmp_path):
    def call(model, feeds, *flags):
        files = save(tmp_path, parse(model) if isinstance(model, str) else model, feeds)
        done = cli("gradcheck", *files, *flags, "--json", tmp_path / "result.json")
        return done, None if done.err else json.loads((tmp_path / "result.json").read_text())

    return call


def lq(rows, columns, flipped=False):
    """A = L Q by Gram-Schmidt, with its vector-Jacobian product. `flipped` adds dQ Q^T where it must be subtracted."""
    k = min(rows, columns)
    lines = []
    for i in range(k):
        # The same row operations turn A into Q, and the identity into the inverse of L.
        lines.append(f"v{i}_0 = MatMul(pick{i}, A) e{i}_0 = Identity(unit{i})")
        for j in range(i):
            lines.append(f"""c{i}_{j} = Gemm<transB = 1>(v{i}_{j}, q{j})
                s{i}_{j} = Mul(c{i}_{j}, q{j}) v{i}_{j + 1} = Sub(v{i}_{j}, s{i}_{j})
                t{i}_{j} = Mul(c{i}_{j}, r{j}) e{i}_{j + 1} = Sub(e{i}_{j}, t{i}_{j})""")
        lines.append(f"n{i} = ReduceL2(v{i}_{i}) q{i} = Div(v{i}_{i}, n{i}) r{i} = Div(e{i}_{i}, n{i})")
    text = f"""g (float[{rows}, {columns}] A, float[{rows}, {k}] dL, float[{k}, {columns}] dQ)
        => (float[{rows}, {k}] L, float[{k}, {columns}] Q, float[{rows}, {columns}] dA) {{
        {" ".join(lines)}
        Q = Concat<axis = 0>({", ".join(f"q{i}" for i in range(k))})
        inverse = Concat<axis = 0>({", ".join(f"r{i}" for i in range(k))})
        projected = Gemm<transB = 1>(A, Q)
        L = Trilu<upper = 0>(projected)
        below = Mul(dL, is_below)
        from_below = Gemm<transA = 1>(below, A)
        all_dQ = Add(dQ, from_below)
        above = Sub(dL, below)
        left = Gemm<transA = 1>(L, above)
        right = Gemm<transB = 1>(all_dQ, Q)
        M = {"Add" if flipped else "Sub"}(left, right)
        lower = Trilu<upper = 0>(M)
        transposed = Transpose(lower)
        upper = Trilu(transposed, one)
        symmetric = Add(lower, upper)
        inner = Gemm(symmetric, Q, all_dQ)
        top = Gemm<transA = 1>(inverse, inner)
        padded = MatMul(pad, top)
        dA = Gemm(below, Q, padded)
    }}"""
    weights = {f"pick{i}": np.eye(rows)[[i]].tolist() for i in range(k)}
    weights |= {f"unit{i}": np.eye(k)[[i]].tolist() for i in range(k)}
    weights |= {"is_below": [[i >= k] for i in range(rows)], "pad": np.eye(rows, k).tolist(), "one": np.array(1)}
    feeds = {"A": normal(rows, columns, seed=1), "dL": normal(rows, k, seed=2), "dQ": normal(k, columns, seed=3)}
    return parse(text, **weights), feeds


def numpy_lq(a):
    q, r = np.linalg.qr(a.T)
    signs = np.sign(np.diag(r))
    return {"L": r.T * signs, "Q": (q * signs).T}


SHAPES = pytest.mark.parametrize("shape", [(3, 3), (2, 4), (4, 2)], ids=["square", "wide", "tall"])


@SHAPES
def test_a_right_lq_gradient_passes(gradcheck, shape):
    model, feeds = lq(*shape)
    done, result = gradcheck(model, feeds)
    (check,) = result["formula"]
    assert done.code == 0 and check["left_out"] == 0
    assert check["jacobian"] == [feeds["dL"].size + feeds["dQ"].size, feeds["A"].size]
    assert "with respect to A, with the cotangent dL for L, dQ for Q" in done.words


@SHAPES
def test_a_flipped_sign_is_named_by_its_worst_jacobian_entry(gradcheck, shape):
    import onnxruntime

    model, feeds = lq(*shape, flipped=True)
    done, result = gradcheck(model, feeds)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    entries = {}
    for output in "LQ":
        for index in np.ndindex(feeds[f"d{output}"].shape):
            cotangents = {name: np.zeros_like(feeds[name]) for name in ("dL", "dQ")}
            cotangents[f"d{output}"][index] = 1
            (claimed,) = session.run(["dA"], feeds | cotangents)
            for position in np.ndindex(shape):
                step = np.zeros(shape)
                step[position] = 1e-6
                change = numpy_lq(feeds["A"] + step)[output] - numpy_lq(feeds["A"] - step)[output]
                entries[output, index, position] = claimed[position], change[index] / 2e-6
    worst = result["formula"][0]["worst"]
    claimed, true = entries[worst["output"], tuple(worst["output_index"]), tuple(worst["input_index"])]
    assert abs(claimed - true) == pytest.approx(max(abs(a - b) for a, b in entries.values()), rel=1e-4)
    assert (worst["gradient"], worst["differences"]) == pytest.approx((claimed, true), rel=1e-4, abs=1e-6)
    assert done.code == 1 and "Wrong formula" in done.out and result["rounding"]["verdict"] == "pass"
    assert f"d {worst['output']}{worst['output_index']} / d A{worst['input_index']} is" in done.words


@pytest.mark.parametrize("gap", [1e-4, 1e-8, 1e-12, 1e-15])
def test_an_ill_conditioned_lq_is_never_a_wrong_formula(gradcheck, gap):
    model, feeds = lq(2, 3)
    feeds["A"] = np.array([[1, 2, 3], [1, 2 + gap, 3 - gap]])
    _, result = gradcheck(model, feeds)
    assert result["formula"][0]["finding"] == ("right" if gap == 1e-4 else "unresolved")


def elementwise(body, **weights):
    return parse(f"g (float[N] x) => (float[N] y, float[N] dx) {{ {body} }}", **weights)


def test_rounding_is_told_from_a_wrong_formula_and_bisected(gradcheck):
    # 1 - cos(x) cancels in float32.
    model = elementwise("s = Sin(x) y = Sub(x, s) c = Cos(x) dx = Sub(one, c)", one=1)
    done, result = gradcheck(model, {"x": np.float32([1e-3, 2e-3, 3e-3])})
    assert done.code == 1 and "The formula is right, but rounding in float32" in done.words
    assert (result["rounding"]["culprit"]["node"], result["rounding"]["culprit"]["cause"]) == ("c", "cancellation")


RELU = "y = Relu(x) dx = Sign(y)"


def test_kinks_are_left_out_and_counted(gradcheck):
    done, result = gradcheck(elementwise(RELU), {"x": np.float32([0, 1e-7, 1, 2, -1])})
    assert done.code == 0 and (result["formula"][0]["left_out"], result["formula"][0]["compared"]) == (1, 4)
    assert "Left out: 1 at a kink" in done.words


@pytest.mark.parametrize(
    "body, x, finding",
    [
        (RELU, [0, 0, 1], "unresolved"),
        (RELU, [-1, -2], "zero"),
        ("y = Abs(x) dx = Sign(x)", [0], "unresolved"),
        ("y = Sign(x) dx = Sub(x, x)", [0], "unresolved"),
        # Two kinks that cancel, so that the function is smooth.
        ("m = Neg(x) a = Relu(x) b = Relu(m) y = Sub(a, b) s = Sign(x) dx = Abs(s)", [0, 1], "unresolved"),
        # Even float64 absorbs the step.
        ("a = Add(x, huge) y = Sub(a, huge) dx = Div(x, x)", [1, 2], "unresolved"),
        ("a = Mul(x, huge) y = Sin(a) c = Cos(a) dx = Mul(c, huge)", [1, 2], "unresolved"),
    ],
)
def test_points_that_prove_nothing_are_not_passed_or_accused(gradcheck, body, x, finding):
    done, result = gradcheck(elementwise(body, huge=1e20), {"x": np.float32(x)})
    assert result["formula"][0]["finding"] == finding and done.code != 0 and "Wrong" not in done.out


def test_a_gradient_that_is_nan_at_smooth_points_is_wrong(gradcheck):
    body = "y = Abs(x) r = Sqrt(x) dx = Div(r, r)"
    done, result = gradcheck(elementwise(body), {"x": np.float32([1, -2])})
    worst = result["formula"][0]["worst"]
    assert done.code == 1 and (worst["input_index"], worst["gradient"]) == ([1], "nan")


def test_one_wrong_element_of_a_large_input_is_found_along_random_directions(gradcheck):
    x, factors = normal(5000), np.ones(5000, np.float32)
    body = "y = Sin(x) c = Cos(x) dx = Mul(c, factors)"
    done, result = gradcheck(elementwise(body, factors=factors), {"x": x})
    assert done.code == 0 and (result["formula"][0]["directions"], result["formula"][0]["jacobian"]) == (16, None)

    factors[3210] = -1
    done, result = gradcheck(elementwise(body, factors=factors), {"x": x})
    worst = result["formula"][0]["worst"]
    assert done.code == 1 and worst["input_index"] == [3210] and worst["differences"] == pytest.approx(np.cos(x[3210]))


@pytest.mark.parametrize(
    "kind, dtype, factor, flags, finding",
    [
        ("float16", np.float16, 1 / 3, (), "right"),
        ("float", np.float32, 1 / 3, (), "right"),
        ("float", np.float32, 0.3333, (), "wrong"),
        ("float", np.float32, 0.3333, ("--formula-rtol", 1e-3, "--step", 1e-4), "right"),
        ("double", np.float64, 0.333332, (), "wrong"),
    ],
)
def test_the_tolerance_follows_the_stored_type(gradcheck, kind, dtype, factor, flags, finding):
    text = f"""g ({kind}[3] x) => ({kind}[3] y, {kind}[3] dx) {{
        s = Sin(x) y = Div(s, three) c = Cos(x) dx = Mul(c, third)
    }}"""
    model = parse(text, three=np.array(3, dtype), third=np.array(factor, dtype))
    _, result = gradcheck(model, {"x": np.array([0.1, 0.2, 0.3], dtype)}, *flags)
    assert result["formula"][0]["finding"] == finding


def test_roles_follow_from_shapes_alone(gradcheck):
    model = """g (float[2, 3] a, float[3, 4] b, float[2, 4] c) => (float[3, 4] p, float[2, 4] q, float[2, 3] r) {
        q = MatMul(a, b) r = Gemm<transB = 1>(c, b) p = Gemm<transA = 1>(a, c)
    }"""
    feeds = {"a": normal(2, 3), "b": normal(3, 4), "c": normal(2, 4)}
    assert "Name each with --gradient OUTPUT=INPUT" in gradcheck(model, feeds)[0].err
    done, result = gradcheck(model, feeds, "--forward", "q")
    assert done.code == 0 and result["roles"]["cotangents"] == {"q": "c"}
    assert [(g["output"], g["wrt"]) for g in result["roles"]["gradients"]] == [("p", "b"), ("r", "a")]

    model = "g (float[3] a) => (float[3] p, float q) { q = ReduceSumSquare<keepdims = 0>(a) p = Add(a, a) }"
    done, _ = gradcheck(model, {"a": normal(3)})
    assert done.code == 0 and "p is read as the gradient of q with respect to a" in done.words


@pytest.mark.parametrize("transpose, code", [("Transpose", 0), ("Identity", 1)])
def test_a_whole_jacobian(gradcheck, transpose, code):
    text = f"g (float[3] x) => (float[3] y, float[3, 3] jacobian) {{ y = MatMul(x, w) jacobian = {transpose}(w) }}"
    done, result = gradcheck(parse(text, w=normal(3, 3)), {"x": normal(3)})
    assert done.code == code and result["formula"][0]["jacobian"] == [3, 3]


def test_a_gradient_for_a_weight(gradcheck):
    text = "g (float[3] x) => (float loss, float[3] w_grad) { loss = MatMul(x, w) w_grad = Identity(x) }"
    done, result = gradcheck(parse(text, w=normal(3, seed=1)), {"x": normal(3)})
    assert done.code == 0 and result["roles"]["gradients"] == [{"output": "w_grad", "wrt": "w", "kind": "scalar"}]


def test_a_gradient_that_forgets_its_cotangent_is_wrong(gradcheck):
    model = "g (float[3] x, float[3] dy) => (float[3] y, float[3] dx) { y = Exp(x) dx = Exp(x) }"
    feeds = {"x": normal(3), "dy": np.ones(3, np.float32)}
    assert gradcheck(model, feeds)[0].code == 1
    assert gradcheck(model, feeds, "--sum")[0].code == 0


@pytest.mark.parametrize(
    "flags, message",
    [
        ((), "Name each with --gradient OUTPUT=INPUT"),
        (("--gradient", "q"), "as in --gradient q=a"),
        (("--gradient", "z"), "z, which is no float output"),
        (("--gradient", "q=z"), "z, which is no float input"),
        (("--gradient", "q", "--forward", "q"), "Check --forward and --gradient"),
        (("--gradient", "q=a", "--cotangent", "p=b"), "b cannot be the cotangent of p"),
        (("--gradient", "q=a", "--step", 0), "--step is relative"),
    ],
)
def test_unclear_roles_stop_with_the_flags_that_settle_them(gradcheck, flags, message):
    model = "g (float[3] a, float[3] b) => (float[3] p, float[3] q) { p = Mul(a, b) q = Identity(b) }"
    feeds = {"a": normal(3), "b": normal(3, seed=1)}
    done, _ = gradcheck(model, feeds, *flags)
    assert done.code == 2 and message in done.err
    assert gradcheck(model, feeds, "--gradient", "q=a")[0].code == 0
