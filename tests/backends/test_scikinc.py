"""C that scikinC really generates, compiled with gcc: a QuantileTransformer with normal output, then a network."""

import shutil
import subprocess
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

import bisect_prec

from ..models import normal, parse

scikinC = pytest.importorskip("scikinC", reason="scikinC is not installed")
preprocessing = pytest.importorskip("sklearn.preprocessing")
pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="scikinC's code needs gcc's C++ front end")

WEIGHTS = [normal(4, 8, seed=1, scale=0.5), normal(8, seed=2), normal(8, 2, seed=3), normal(2, seed=4)]
LOOSE = {"rtol": 1e-3, "atol": 1e-3}


def as_onnx(quantiles, weights):
    """No converter has the normal output, so this inverts erf by Newton's method from a rough first guess."""
    newton = "\n".join(
        f"""e{i} = Erf(t{i})  miss{i} = Sub(e{i}, centred)  square{i} = Mul(t{i}, t{i})  slope{i} = Exp(square{i})
        scaled{i} = Mul(miss{i}, slope{i})  step{i} = Mul(scaled{i}, half_root_pi)  t{i + 1} = Sub(t{i}, step{i})"""
        for i in range(3)
    )
    count, features = quantiles.shape
    return parse(
        f"""g (float[N, {features}] x) => (float[N, 2] y) {{
            column = Unsqueeze(x, last)  past = Sub(column, starts)  share = Div(past, widths)
            inside = Clip(share, zero, one)  rank = ReduceMean<axes = [2], keepdims = 0>(inside)
            uniform = Clip(rank, least, most)  twice = Mul(uniform, two)  centred = Sub(twice, one)
            rest = Sub(one, uniform)  both = Mul(uniform, rest)  bell = Mul(both, four)  log = Log(bell)
            half = Div(log, two)  middle = Add(half, bend)  high = Mul(middle, middle)  tail = Div(log, a)
            gap = Sub(high, tail)  root = Sqrt(gap)  under = Sub(root, middle)  positive = Abs(under)
            size = Sqrt(positive)  sign = Sign(centred)  t0 = Mul(size, sign)
            {newton}
            z = Mul(t3, root_two)
            first = Gemm(z, w0, b0)  hidden = Tanh(first)  y = Gemm(hidden, w1, b1)
        }}""",
        last=np.array([2]),
        starts=quantiles[: count - 1].T.tolist(),
        widths=np.diff(quantiles, axis=0).T.tolist(),
        zero=0,
        one=1,
        two=2,
        four=4,
        least=1e-7,
        most=1 - 1e-7,
        a=0.147,
        bend=2 / (np.pi * 0.147),
        half_root_pi=np.pi**0.5 / 2,
        root_two=2**0.5,
        **dict(zip(("w0", "b0", "w1", "b1"), weights, strict=True)),
    )


class Dense:
    """What scikinC reads of a Keras layer, so that the tests need no TensorFlow."""

    def __init__(self, name, kernel, bias, activation):
        self.name, self.kernel, self.output_shape = name, kernel, (None, len(bias))
        self.get_weights = lambda: (kernel, bias)
        self.activation = activation


class Sequential(SimpleNamespace):
    pass


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("scikinc"), np.random.default_rng(0)
    scaler = preprocessing.QuantileTransformer(n_quantiles=50, output_distribution="normal")
    scaler.fit(rng.lognormal(size=(5000, 4)))
    onnx.save(as_onnx(scaler.quantiles_, WEIGHTS), folder / "model.onnx")
    for name, c_type, activation in ("float", "float", "tanh"), ("double", "double", "tanh"), ("relu", "float", "relu"):
        network = Sequential(layers=[Dense("a", *WEIGHTS[:2], activation), Dense("b", *WEIGHTS[2:], "linear")])
        code = scikinC.convert({"scaler": scaler, "network": network}, float_t=c_type)
        code += '\nextern "C" FLOAT_T *model(FLOAT_T *y, FLOAT_T *x) { FLOAT_T z[4]; return network(y, scaler(z, x)); }'
        (folder / f"{name}.C").write_text(code)
        subprocess.run(["g++", "-shared", "-fPIC", "-o", f"{name}.so", f"{name}.C"], cwd=folder, check=True)
    x = rng.lognormal(sigma=0.7, size=(300, 4)).astype(np.float32)
    return SimpleNamespace(folder=folder, scaler=scaler, x=x, model=folder / "model.onnx")


def test_the_onnx_model_is_scikit_learns(built, cli):
    hidden = np.tanh(built.scaler.transform(built.x.astype(float)) @ WEIGHTS[0] + WEIGHTS[1])
    np.save(built.folder / "truth.npy", hidden @ WEIGHTS[2] + WEIGHTS[3])
    report = bisect_prec.analyze(built.model, built.x, against=str(built.folder / "truth.npy"), rtol=1e-5, atol=1e-5)
    assert report.verdict == "pass"


@pytest.mark.parametrize("c_type", ["float", "double"])
def test_generated_code_passes_in_either_type(built, c_type):
    report = bisect_prec.analyze(built.model, built.x, against=f"{built.folder}/{c_type}.so:model", **LOOSE)
    assert (report.verdict, report.rows, report.failing_rows) == ("pass", 300, ())
    assert any(f"with {c_type} elements" in note for note in report.notes)


def test_another_activation_is_logic(built):
    report = bisect_prec.analyze(built.model, built.x, against=f"{built.folder}/relu.so:model", **LOOSE)
    assert (report.verdict, report.comparison.explanation, report.culprit) == ("fail", "logic", None)


def test_only_the_rows_in_the_scalers_tail_fail_and_by_rounding(built):
    x, top = built.x.copy(), built.scaler.quantiles_[-2:, 0]
    tail = np.arange(5, 300, 30)
    x[tail, 0] = top[1] - np.diff(top) * np.linspace(2e-5, 1e-4, len(tail))
    report = bisect_prec.analyze(built.model, x, against=f"{built.folder}/float.so:model", **LOOSE)
    assert report.failing_rows and set(report.failing_rows) <= set(tail)
    assert report.comparison.explanation == "rounding"


def test_the_wrong_function_is_refused(built):
    with pytest.raises(bisect_prec.InputError, match="seems to read only those of 4 floats"):
        bisect_prec.analyze(built.model, built.x, against=f"{built.folder}/float.so:scaler")
