"""Large convolutions are unfolded a block at a time. The size of a block must not change the result."""

import numpy as np
import pytest

from bisect_prec.reference.ops import conv

from . import random_spatial_calls
from .draw import Draw


@pytest.mark.parametrize("block", [1, 200, 3000])
@pytest.mark.parametrize("family", [random_spatial_calls.conv, random_spatial_calls.conv_transpose])
def test_blocks_give_the_same_result(monkeypatch, family, block):
    calls = [family(Draw(seed)) for seed in range(40)]
    whole = [call.reference()[0] for call in calls]
    monkeypatch.setattr(conv, "BLOCK", block)
    monkeypatch.setattr(conv, "DEPTHWISE_BLOCK", block)
    for call, expected in zip(calls, whole, strict=True):
        np.testing.assert_allclose(call.reference()[0], expected, rtol=0, atol=1e-13, strict=True)
