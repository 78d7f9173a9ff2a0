"""A kernel that works in a 16-bit format inside: its formula, with every step rounded."""

import inspect
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ...base.numerics.error import finite_range
from ...base.numerics.formats import FLOAT16, Array, Format, is_float, widen
from ...errors import Unsupported
from ...graph.model import Node, Value
from ...reference.formulas import OPSET, Arithmetic, Operand, Term, formula_of
from ...reference.registry import find_operator


class Inner(NamedTuple):
    """A value inside a kernel."""

    means: str
    value: float


def by_formula(do: Arithmetic, node: Node, inputs: list[Term | None]) -> list[Term | None]:
    """Raises Unsupported if the operator has no formula for this node."""
    formula = formula_of(node)
    if formula is None or not all(term.values.size for term in inputs[:1] if term and is_float(term.values)):
        raise Unsupported(f"there is no formula of {node.op}")
    context = {"opset": node.opset} if "opset" in inspect.signature(formula).parameters else {}
    result = formula(do, *inputs, **node.attributes, **context)
    results = [result] if isinstance(result, Term) else list(result)
    results += [None] * (len(node.outputs) - len(results))
    if any(name and term is None for name, term in zip(node.outputs, results, strict=False)):
        raise Unsupported(f"the formula of {node.op} does not give its statistics")
    return results[: len(node.outputs)]


class Rounded:
    """The arithmetic of one run of a formula. It remembers the first value that left the format."""

    def __init__(self, fmt: Format) -> None:
        self.format = fmt
        self.beyond: Inner | None = None

    def run(self, node: Node, inputs: list[Value]) -> list[Value]:
        terms = [None if x is None else Term("", x) for x in inputs]
        with np.errstate(all="ignore"):
            return [term and term.values for term in by_formula(self, node, terms)]

    def __call__(self, op: str, *inputs: Operand, means: str = "", **attributes: Any) -> Term:
        operator = find_operator("", op, 64 if op == "AveragePool" else OPSET)
        assert operator
        values = [self.operand(x) for x in inputs]
        if operator.moves:
            return Term("", np.asarray(operator.function(*values, **attributes)))
        # Float32 holds the exact sum or product of two 16-bit values closely enough to round it once.
        exact = np.asarray(operator.function(*(values if op in _IN_FLOAT32 else widen(values)), **attributes))
        return Term("", self._noting(self.format.round(exact), means, lambda: exact))

    def operand(self, x: Operand) -> Array:
        if isinstance(x, Term):
            return x.values
        return np.array(x, np.int64) if isinstance(x, list) else self.format.round(np.array(x))

    def running(self, terms: Term, means: str) -> Term:
        dtype = np.float16 if self.format is FLOAT16 else ml_dtypes.bfloat16
        totals = np.add.accumulate(terms.values.astype(dtype), 0, dtype).astype(np.float32)
        return Term("", self._noting(totals, means, lambda: np.cumsum(terms.values, 0, np.float64)))

    def _noting(self, rounded: Array, means: str, exact: Any) -> Array:
        if means and not self.beyond and not np.isfinite(rounded.sum()):
            extreme = max(finite_range(exact()), key=abs)
            self.beyond = Inner(means, extreme) if abs(extreme) > self.format.largest else None
        return rounded


_IN_FLOAT32 = ("Add", "Sub", "Mul", "Div", "Sqrt", "MatMul")
