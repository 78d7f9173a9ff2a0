"""Shares against runs of single nodes: python -m tests.benchmarks.shares MODEL DATA PRECISION"""

import sys

import numpy as np
from scipy.stats import spearmanr

from bisect_prec.api import open_analysis
from bisect_prec.settings import Settings
from tests.benchmarks.measure import product, show

SAMPLE = 30


def effect_alone(case, node):
    """The outputs' relative L2 error when float64 is given this node's local error, as the subject makes it."""
    subject = case.start().advance(lambda _: case.emulation, case.model.position[node])
    step = next(subject.steps(lambda _: case.emulation))
    exact = case.reference.run(node, step.inputs, ())
    with np.errstate(all="ignore"):
        errors = [
            np.nan_to_num(got - wanted, posinf=0, neginf=0) for got, wanted in zip(step.outputs, exact, strict=True)
        ]
    run = case.reference_at(case.model.position[node] + 1)
    for name, error in zip(node.outputs, errors, strict=True):
        if name in run.values:
            run.values[name] = run.values[name] + error
    return case.assess(run.finish(lambda _: case.reference)).l2


if __name__ == "__main__":
    model, data, precision = sys.argv[1:]
    cost = product(model, data, "--precision", precision, "--rank", code=0)
    show("--rank", cost, "30 s, 1.5 GB", cost.seconds < 30 and cost.megabytes < 1500)
    session = open_analysis(model, data, Settings(precision=precision, rank=True))
    report, case = session.report, session.case
    show("explained", f"{report.explained:.3f}", "0.8 to 1.2", 0.8 <= report.explained <= 1.2)
    estimates = {each.node: each.effect for each in report.ranking if each.effect and not each.measured}
    names = np.random.default_rng(0).choice(sorted(estimates), SAMPLE, replace=False)
    nodes = sorted((case.model.by_name[name] for name in names), key=lambda node: node.index)
    ours, runs = np.array([(estimates[node.name], effect_alone(case, node)) for node in nodes]).T
    correlation = spearmanr(ours, runs).statistic
    show(f"rank correlation, {SAMPLE} of {len(estimates)} nodes", f"{correlation:.3f}", "0.8", correlation >= 0.8)
    show("estimate over run: quartiles", np.percentile(ours / runs, [25, 50, 75]).round(2))
