"""Figures as the messages show them."""

import numpy as np
import pytest

from bisect_prec.base.phrases import relative


@pytest.mark.parametrize(
    ("error", "in_a_sentence", "in_a_column"),
    [
        (0, "0", "0"),
        (1.08, "108%", "108%"),
        (0.0034, "0.34%", "0.34%"),
        (9.3e-5, "0.0093%", "0.0093%"),
        (9.1e-7, "0.000091%", "9.1e-5%"),
        (1.2e-16, "1.2e-14%", "1e-14%"),
        (12_000, "1,200,000%", "1.2e6%"),
        (np.inf, "inf", "inf"),
    ],
)
def test_a_relative_error_is_in_percent_at_any_size(error, in_a_sentence, in_a_column):
    assert (relative(error), relative(error, room=7)) == (in_a_sentence, in_a_column)


def test_it_reads_back_as_the_error():
    for error in 10 ** np.random.default_rng(0).uniform(-30, 30, 500):
        assert float(relative(error).replace(",", "").removesuffix("%")) == pytest.approx(100 * error, rel=0.05)
