"""The Judge on two plain arrays."""

import numpy as np

from bisect_prec.base.numerics.formats import FLOAT32
from bisect_prec.judge.elementwise import Tolerance
from bisect_prec.judge.expected import Expected
from bisect_prec.judge.judge import Judge
from bisect_prec.judge.metrics import parse_metric
from bisect_prec.judge.scales import Scales
from bisect_prec.judge.soundness import LIMITS


def judge_for(reference, *metrics, fmt=FLOAT32, rtol=None, atol=None, mask=None):
    tolerance = Tolerance(fmt, fmt.rtol if rtol is None else rtol, atol)
    expected = Expected({"y": np.asarray(reference)}, Scales(), mask)
    chosen = tuple(parse_metric(text, 0.1) for text in metrics)
    return Judge({"y": chosen}, LIMITS[fmt.name], tolerance).based_on([expected]), expected


def judged(got, reference, *metrics, **options):
    judge, expected = judge_for(reference, *metrics, **options)
    return judge.outcome({"y": np.asarray(got)}, expected).judgements["y"]


def damaged(seed):
    """Columns and rows of mixed sizes, with damage near the limits."""
    rng = np.random.default_rng(seed)
    shape = (rng.integers(1, 20), *rng.integers(1, 12, rng.integers(3)))
    reference = rng.normal(size=shape) * 10.0 ** (rng.integers(-6, 3, shape[-1]) * rng.integers(2))
    reference = np.maximum(reference, 0) if seed % 4 == 0 else reference
    relative, absolute = rng.normal(size=(2, *shape))
    return reference * (1 + relative * 10 ** rng.uniform(-2.3, -1)) + absolute * 1e-5, reference


def with_zeros(seed):
    """Positive values over three decades, of which the smallest have become zero."""
    rng = np.random.default_rng(seed)
    reference = 10 ** rng.uniform(-2.5, 0, (rng.integers(10, 80), *rng.integers(1, 12, rng.integers(2))))
    return np.where(reference < np.quantile(reference, rng.uniform(0, 0.25)), 0, reference), reference
