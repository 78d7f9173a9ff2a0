"""A Judge's rules as data and source for a repro's script."""

import inspect
from typing import Any

import numpy as np

from ...base.numerics.formats import Array, is_float
from ...judge.judge import Expected, Judge
from ...judge.metrics import Metric, as_rows
from ...judge.soundness import yardsticks_of
from . import checks

Rule = tuple[Any, ...]
"""The name of a function of `checks`, and its arguments."""


def rules_of(judge: Judge, expected: Expected, output: str) -> list[Rule]:
    if not is_float(expected.tensor(output)):
        return []
    return [_rule(judge, expected, output, metric) for metric in judge.outputs[output] or [None]]


def _rule(judge: Judge, expected: Expected, output: str, metric: Metric | None) -> Rule:
    basis, tolerance = judge.bases[output], judge.tolerance_for(output)
    if metric is None:
        return "default", *_allowed(judge, expected, output)
    if metric.name == "quantile":
        rows = as_rows(expected.tensor(output))
        fits = basis.ranks is not None and basis.ranks.shape[1] == rows.shape[1]
        return "quantile", metric.limit, basis.ranks if fits else rows
    return {
        "elementwise": ("elementwise", tolerance.rtol, tolerance.atol_for(basis.size)),
        "absolute": ("elementwise", 0.0, metric.limit),
        "sqnr": ("l2", metric.l2_limit),
        "rms": ("l2", metric.limit, basis.rms_size),
    }.get(metric.name, (metric.name, metric.limit))


def _allowed(judge: Judge, expected: Expected, output: str) -> list[Array]:
    basis, (whole, part), allowed = judge.bases[output], judge.limits, []
    for sticks in filter(None, yardsticks_of(expected.table(output, basis.unit), basis.population)):
        for axes, limit, sizes in ((1, 2), whole, sticks.samples), (2, part, sticks.rows), (1, part, sticks.columns):
            most = (limit * sizes * basis.unit) ** 2 * sticks.live.sum(axes, keepdims=True)
            allowed += [sticks.live, most.sum(keepdims=True) if axes == (1, 2) else most]
    return allowed


def as_script(rules: dict[str, list[Rule]]) -> tuple[str, str, dict[str, Array]]:
    """The source of the functions, a literal of the rules, and the arrays that it names."""
    arrays: dict[str, Array] = {}

    def literal(argument: Any) -> Any:
        if not isinstance(argument, np.ndarray):
            return float(argument)
        arrays[f"limit_{len(arrays)}"] = argument
        return f"limit_{len(arrays) - 1}"

    plain = {name: [(check, *map(literal, rest)) for check, *rest in own] for name, own in rules.items()}
    used = dict.fromkeys(rule[0] for own in rules.values() for rule in own)
    return "\n\n".join(inspect.getsource(getattr(checks, name)) for name in used), ascii(plain), arrays
