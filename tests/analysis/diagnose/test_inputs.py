"""Where the input's own type loses the digits, the report names it and offers no fix."""

import numpy as np
import pytest

from bisect_prec import analyze
from tests.models import parse, save


def elapsed():
    body = "since = Sub(time, start)  y = Mul(since, rate)"
    return parse(f"g (float[N] time, float[N] rate) => (float[N] y) {{ {body} }}", start=2.0**30)


@pytest.mark.parametrize(("step", "named"), [(10.5, ("time",)), (128, ())])
def test_only_the_input_that_float32_cannot_hold_is_named(step, named):
    report = analyze(elapsed(), {"time": 2.0**30 + step * np.arange(1, 9), "rate": np.full(8, 0.1)})
    assert report.lossy_inputs == named and (report.verdict == "fail") == bool(named)


def test_no_fix_is_offered(cli, tmp_path):
    done = cli(*save(tmp_path, elapsed(), {"time": 2.0**30 + 10.5 * np.arange(1, 9), "rate": np.full(8, 0.1)}))
    assert "Rounding time to the model's input type" in done.words and "bisect-prec fix" not in done.words
