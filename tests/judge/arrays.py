"""The Judge on two plain arrays."""

import numpy as np

from bisect_prec.base.numerics.formats import FLOAT32
from bisect_prec.judge.elementwise import Tolerance
from bisect_prec.judge.judge import Expected, Judge
from bisect_prec.judge.metrics import Metric
from bisect_prec.judge.scales import Scales
from bisect_prec.judge.soundness import LIMITS


def judge_for(reference, *metrics, fmt=FLOAT32, rtol=None, atol=None, mask=None):
    tolerance = Tolerance(fmt, fmt.rtol if rtol is None else rtol, atol)
    expected = Expected({"y": np.asarray(reference)}, Scales(), mask)
    chosen = tuple(Metric.parse(text, 0.1) for text in metrics)
    return Judge({"y": chosen}, LIMITS[fmt.name], tolerance).based_on([expected]), expected


def judged(got, reference, *metrics, **options):
    judge, expected = judge_for(reference, *metrics, **options)
    return judge.outcome({"y": np.asarray(got)}, expected).judgements["y"]
