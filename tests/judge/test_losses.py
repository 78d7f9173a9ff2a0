"""Small values that are lost, which each would be excused alone."""

import numpy as np
import pytest

from bisect_prec import analyze, fix, save_repro
from bisect_prec.base.numerics.formats import BFLOAT16, FLOAT16, FLOAT32
from tests.judge.arrays import judged, with_zeros
from tests.models import normal, parse, save


def over_decades(*shape):
    return 10 ** np.random.default_rng(0).uniform(-4.5, -1.7, shape)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("shape", [(20, 1), (200,), (5000, 1), (100, 3), (1, 300), (4, 50, 1), (6, 20, 16)], ids=str)
def test_a_quarter_of_the_values_of_one_sign_may_not_become_zero(shape, sign):
    reference = sign * over_decades(*shape)
    lost = abs(reference) < np.quantile(abs(reference), 0.25)
    judgement = judged(np.where(lost, 0, reference), reference, fmt=FLOAT16)
    assert judgement.tally.ratio < 1 < judgement.ratio and judgement.worst.got == 0
    assert not (judgement.by_row() > 1)[~lost.reshape(shape[0], -1).any(1)].any()


@pytest.mark.parametrize(("fmt", "noise"), [(FLOAT32, 3e-5), (FLOAT16, 0.01), (BFLOAT16, 0.06)])
@pytest.mark.parametrize("shape", [(5, 1), (12, 1), (40, 3), (4000, 1), (1, 1000), (30, 64)], ids=str)
def test_noise_before_a_relu_or_a_coarse_difference_makes_no_more_zeros_than_are_allowed(fmt, noise, shape):
    for rng in map(np.random.default_rng, range(15)):
        exact = rng.normal(size=shape) + rng.normal(size=shape[-1])
        clipped = np.maximum(exact + noise * rng.normal(size=shape), 0), np.maximum(exact, 0)
        coarse = abs(np.rint(exact / (3 * noise)) * 3 * noise), abs(exact)
        for got, reference in clipped, coarse:
            zeros = judged(got, reference, fmt=fmt).zeros
            assert zeros is None or zeros.ratio == 0


def test_the_tails_of_a_kernel_may_underflow():
    reference = np.exp(-((np.random.default_rng(0).normal(size=(50, 40)) * 5) ** 2))
    got = reference.astype(np.float16)
    assert (got == 0).mean() > 0.25 and judged(got, reference, fmt=FLOAT16).ratio < 1


def test_scaling_and_repeating_change_no_count_of_zeros():
    ratios = []
    for got, reference in map(with_zeros, range(30)):
        ratios.append(judged(got, reference, fmt=FLOAT16).zeros.ratio)
        for change in (lambda x: x * 2.0**-40), (lambda x: np.repeat(x, 7, 0)):
            assert judged(change(got), change(reference), fmt=FLOAT16).zeros.ratio == pytest.approx(ratios[-1])
    assert min(ratios) == 0 and max(ratios) > 1


def test_a_square_that_underflows_in_one_column_is_found_in_any_batches_reproduced_and_fixed(cli, tmp_path):
    model = parse(
        """g (float[N, 1] x, float[N, 1] mean) => (float[N, 2] y) {
            square = Mul(x, x)  length = Sqrt(square)  y = Concat<axis = 1>(mean, length)
        }"""
    )
    feeds = {"x": np.float32(over_decades(200, 1)), "mean": normal(200, 1, scale=0.005)}
    lost = tuple(np.flatnonzero(np.float16(feeds["x"]) ** 2 == 0))
    for size in None, 30:
        report = analyze(model, feeds, precision="float16", batch_size=size)
        assert (report.failing_rows, report.culprit.node, report.culprit.cause) == (lost, "square", "underflow")
    done = cli(*save(tmp_path, model, feeds), "--precision", "float16")
    assert f"{len(lost) / 2:.0f}% of the values of column 1 of y become 0 in float16" in done.words
    assert save_repro(model, feeds, tmp_path / "repro", precision="float16").fails
    assert "square" in fix(model, feeds, tmp_path / "out.onnx", precision="float16").keep


COMPLEMENT = "g (float[N, 1] x) => (float[N, 1] y) { p = Sigmoid(x) y = Sub(one, p) }"


@pytest.mark.parametrize(("ordinary", "share"), [(0, "100%"), (10, "75%")])
def test_a_pass_says_what_the_scale_of_a_probability_excused_and_its_flag_fails(ordinary, share, cli, tmp_path):
    x = np.float32(np.concatenate([np.linspace(-1, 1, ordinary), np.linspace(9.2, 10, 30)]))[:, None]
    arguments = *save(tmp_path, parse(COMPLEMENT, one=1), {"x": x}), "--precision", "float16"
    for done in cli(*arguments), cli(*arguments, "--batch-size", 7):
        # 1 / (1 + e^9.2) = 1.010e-4
        assert f"{share} of its values have no digit left: at [{ordinary}, 0] it gives 0 where 1.01e-4 is" in done.words
        assert done.code == 0 and "add --atol 0." in done.words
    assert cli(*arguments, "--atol", 0).code == 1


def test_nothing_is_said_of_a_far_tail_or_of_a_sum_that_is_zero_on_paper():
    softmax = parse("g (float[N, 50] x) => (float[N, 50] y) { y = Softmax(x) }")
    centred = parse(
        """g (float[N, 50] x) => (float[N, 1] y) {
            mean = ReduceMean<axes = [1]>(x)  centred = Sub(x, mean)  y = ReduceMean<axes = [1]>(centred)
        }"""
    )
    background = parse("g (float[N, 50] x) => (float[N, 50] y) { low = Sub(x, far) y = Sigmoid(low) }", far=20)
    for model, precision in (softmax, "float16"), (centred, "float16"), (background, "float32"):
        report = analyze(model, normal(20, 50, scale=8), precision=precision)
        assert (report.verdict, report.outputs[0].excused) == ("pass", None)
