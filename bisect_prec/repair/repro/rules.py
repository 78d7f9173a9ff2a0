"""A Judge's rules as data and source for a repro's script."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ...base.numerics.formats import Array, is_float
from ...judge.expected import Expected
from ...judge.judge import Judge
from ...judge.metrics.metric import ByElement, Metric, Pooled
from ...judge.metrics.pair import row_sums
from ...judge.soundness import yardsticks_of
from . import checks

_BY_ELEMENT = """\
def {name}(pair, limit, *constants):
{formulas}
    return np.asarray(errors(pair, *constants) > limit), None
"""
_POOLED = """\
def {name}(pair, limit, *constants):
{formulas}
    sums = np.array([row_sums(each, pair) for each in terms(pair, *constants)])
    return ~(value(*sums) {meets} limit), not value(*sums.sum(1)) {meets} limit
"""


class Rule(NamedTuple):
    metric: Metric | None
    """None for the default verdict."""
    limits: tuple[Any, ...]

    @property
    def name(self) -> str:
        return self.metric.name if self.metric else checks.default.__name__


def rules_of(judge: Judge, expected: Expected, output: str) -> list[Rule]:
    if not is_float(expected.tensor(output)):
        return []
    if not judge.outputs[output]:
        return [Rule(None, tuple(_allowed(judge, expected, output)))]
    return [Rule(metric, (metric.limit, *judge.bases[output].constants[metric])) for metric in judge.outputs[output]]


def _allowed(judge: Judge, expected: Expected, output: str) -> list[Array]:
    basis, (whole, part) = judge.bases[output], judge.limits
    table = expected.table(output, basis.unit)
    allowed = [np.zeros((1, 1), bool), np.zeros(1)]
    if basis.quantities and basis.quantities.fits(table):
        allowed = list(basis.quantities.watched(table))
    for sticks in filter(None, yardsticks_of(table, basis.population)):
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

    plain = {name: [(rule.name, *map(literal, rule.limits)) for rule in own] for name, own in rules.items()}
    sources = list(_sources(checks.wrong_elements))
    for rule in (rule for own in rules.values() for rule in own):
        sources += _check_of(rule.metric) if rule.metric else _sources(checks.default)
    return "\n\n".join(dict.fromkeys(sources)), ascii(plain), arrays


def _check_of(metric: Metric) -> Iterator[str]:
    """A function with the metric's name, around the source of the metric's own formulas."""
    if isinstance(metric, Pooled):
        template, formulas, meets = _POOLED, [metric.terms, metric.value], ">=" if metric.is_score else "<="
        yield from _sources(row_sums)
    else:
        assert isinstance(metric, ByElement)
        template, formulas, meets = _BY_ELEMENT, [metric.errors], ""
    inner = []
    for formula in formulas:
        *needed, own = _sources(formula)
        yield from needed
        inner.append(own.replace("    @staticmethod\n", ""))
    yield template.format(name=metric.name, formulas="\n".join(inner), meets=meets)


def _sources(code: Any) -> Iterator[str]:
    """Of the package's functions and classes that this one names, and last its own."""
    source, scope = inspect.getsource(code), vars(inspect.getmodule(code))
    for node in ast.walk(ast.parse(textwrap.dedent(source))):
        named = scope.get(node.id) if isinstance(node, ast.Name) else None
        is_code = inspect.isfunction(named) or inspect.isclass(named)
        if is_code and named is not code and named.__module__.startswith("bisect_prec."):
            yield from _sources(named)
    yield source
