import numpy as np
import pytest
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, DefaultWeightOnlyQuantizer

from bisect_prec.repair.quantize.grids import Feedback, Grid, rounded
from tests.models import normal


def values_of(packed, grid, inputs):
    """By the formula of MatMulNBits."""

    def unpacked(x):
        return ((x[..., None] >> np.arange(0, 8, grid.bits)) % 2**grid.bits).reshape(*x.shape[:-1], -1)

    codes, scales, points = packed
    points = unpacked(points)[:, : scales.shape[1], None] if grid.zero_point else 2 ** (grid.bits - 1)
    return ((unpacked(codes) - points) * scales[..., None]).reshape(len(codes), -1)[:, :inputs].T


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zero_point", [False, True])
def test_rounding_to_the_nearest_is_onnxruntimes(bits, zero_point):
    matrix, grid = normal(80, 7), Grid(bits, 32, zero_point)
    matrix[:32, 0] = 0
    config = DefaultWeightOnlyQuantConfig(32, is_symmetric=not zero_point, bits=bits)
    theirs, ours = DefaultWeightOnlyQuantizer(config).qbits_block_quant(matrix), rounded(matrix, grid)
    assert [x.shape for x in ours] == [x.shape for x in theirs]
    assert values_of(ours, grid, 80) == pytest.approx(values_of(theirs, grid, 80), abs=1e-5)
    assert grid.bytes_for(80, 7) == sum(x.nbytes for x in (theirs if zero_point else theirs[:2]))


@pytest.mark.parametrize("zero_point", [False, True])
def test_feedback_takes_off_about_the_error_that_it_promises(zero_point):
    matrix, grid = normal(80, 200), Grid(4, 32, zero_point)
    inputs = normal(600, 6, seed=1) @ normal(6, 80, seed=2) + normal(600, 80, seed=3, scale=0.5)
    feedback, others = Feedback.of(inputs[:300]), inputs[300:]
    plain, fitted = (
        np.sum((others @ (values_of(rounded(matrix, grid, how), grid, 80) - matrix)) ** 2) for how in (None, feedback)
    )
    assert fitted / plain == pytest.approx(feedback.share_left(others), rel=0.25) and fitted < 0.3 * plain
