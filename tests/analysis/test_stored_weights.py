"""A converted model's weights as real values, against their formulas."""

import numpy as np
import pytest

from bisect_prec.analysis.oracles.original.weights import Layout, Stored
from bisect_prec.base.numerics.casts import as_stored
from bisect_prec.reference.microsoft.blockwise import PackedMatrix


@pytest.mark.parametrize("groups", [None, np.arange(40) % 3])
def test_a_packed_weight_s_step_is_what_its_last_bit_moves(groups):
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(256, size=(5, 3, 8), dtype=np.uint8), np.float32(rng.normal(size=(5, 3)))
    matrix, flipped = (PackedMatrix(each, scales, None, groups, 40, 5, 16, 4) for each in (codes, codes ^ 0x11))
    np.testing.assert_allclose(matrix.steps(), np.abs(matrix.whole() - flipped.whole()), rtol=1e-6)


@pytest.mark.parametrize("positions", [slice(None), np.array([0, 4, 5, 13, 14])])
def test_a_sample_of_a_transposed_weight_is_in_the_original_s_order(positions):
    original = np.arange(15.0).reshape(3, 5)
    stored = Stored("w", np.ascontiguousarray(original.T), np.asarray)
    sample = Layout(stored, original.shape, is_transposed=True).sample(stored.values, positions)
    np.testing.assert_array_equal(sample, original.ravel()[positions])


def test_every_float16_value_is_stored_with_its_own_bits():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[~np.isnan(halves)]
    assert as_stored(halves.astype(np.float32), np.float16).tobytes() == halves.tobytes()
