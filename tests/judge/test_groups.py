"""Rankings within groups of rows, against scipy's."""

import numpy as np
import pytest
from scipy.stats import spearmanr

from bisect_prec import InputError, analyze
from bisect_prec.api import open_analysis
from bisect_prec.repair.draws import Division, Draw
from bisect_prec.settings import Settings
from tests.models import normal, parse

# float16 has steps of 0.5 near 1000, so close scores tie.
SCORER = parse("g (float[N, 1] x) => (float[N, 1] y) { y = Add(x, bias) }", bias=[1000])
X = 2 * normal(60, 1)


def scores(x):
    return (x.astype("f2") + np.float16(1000)).astype(float)


@pytest.mark.parametrize("batch_size", [None, 7])
def test_spearman_is_the_mean_within_groups(batch_size):
    report = analyze(SCORER, X, precision="float16", metric="spearman:0.999", group=5, batch_size=batch_size)
    each = np.array(
        [spearmanr(a, b).statistic for a, b in zip(scores(X).reshape(-1, 5), X.reshape(-1, 5), strict=True)]
    )
    assert report.outputs[0].metrics[0].value == pytest.approx(each.mean()) and report.verdict == "fail"
    assert report.failing_rows == tuple(np.flatnonzero(np.repeat(each < 0.999, 5))) and report.culprit.node == "y"


def test_without_groups_it_ranks_the_last_axis():
    model, x = parse("g (float[N, 6] x) => (float[N, 6] y) { y = Add(x, bias) }", bias=[1000]), X.reshape(-1, 6)
    each = [spearmanr(a, b).statistic for a, b in zip(scores(x), x, strict=True)]
    (metric,) = analyze(model, x, precision="float16", metric="spearman").outputs[0].metrics
    assert metric.value == pytest.approx(np.mean(each))
    assert analyze(model, x, metric="spearman:1").verdict == "pass"


def test_top1_picks_the_best_row_of_a_group():
    x = X / 4
    agreeing = np.mean(scores(x).reshape(-1, 5).argmax(1) == x.reshape(-1, 5).argmax(1))
    (metric,) = analyze(SCORER, x, precision="float16", metric="top1", group=5).outputs[0].metrics
    assert metric.value == pytest.approx(agreeing) and agreeing < 1


def test_groups_are_held_out_whole():
    analysis = open_analysis(SCORER, np.arange(60.0)[:, None], Settings(group=5))
    data = Division(Draw(analysis.cases))
    data.hold_out(analysis.dataset, seed=0)
    (held,) = data.held_out.draws[0].head
    groups = held.batch.feeds["x"].reshape(-1, 5) // 5
    assert len(groups) == 3 and (groups == groups[:, :1]).all()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (SCORER, {}, "add --group N"),
        (SCORER, {"group": 7}, "leaves 4 rows over from groups of 7"),
        (SCORER, {"group": 0}, "at least 2"),
        (parse("g (float[4, 1] x) => (float[4, 1] y) { y = Neg(x) }"), {"group": 5}, "4 rows at a time"),
    ],
)
def test_what_cannot_be_ranked(model, options, message):
    with pytest.raises(InputError, match=message):
        analyze(model, X, metric="spearman", **options)
