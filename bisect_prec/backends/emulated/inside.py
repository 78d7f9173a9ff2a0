"""A kernel that works in a 16-bit format inside: its formula, with every step rounded."""

import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ...base.numerics.error import finite_range
from ...base.numerics.formats import FLOAT16, Array, Format, is_float, widen
from ...errors import Unsupported
from ...graph.model import Node, Value
from ...reference.formulas import OPSET, Arithmetic, Operand, Order, Term, formula_of
from ...reference.formulas.arithmetic import total
from ...reference.registry import find_operator
from .products import noisy_product

_IN_FLOAT32 = ("Add", "Sub", "Mul", "Div", "Sqrt")
EXACT_UP_TO = 1 << 20
"""In multiplications. A product of up to so many is summed term by term, in about 20 ms."""
_TERMS_AT_ONCE = 1 << 20
# From so many totals side by side, a loop over the terms is faster than numpy's 16-bit arithmetic.
_WIDE_ROW = 1024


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


def flushed(values: Array, fmt: Format) -> Array:
    return np.where(np.abs(values) < fmt.smallest_normal, 0, values)


class Rounded:
    """The arithmetic of one run of a formula. It remembers the first value that left the format."""

    def __init__(self, fmt: Format, order: Order, flushes: bool = False, exact_up_to: int = EXACT_UP_TO) -> None:
        self.format, self.order, self._flushes, self._exact_up_to = fmt, order, flushes, exact_up_to
        self.beyond: Inner | None = None
        self.peak = 0.0
        """The largest magnitude among the values that have a name."""

    def run(self, node: Node, inputs: list[Value]) -> list[Value]:
        terms = [None if x is None else Term("", x) for x in inputs]
        with np.errstate(all="ignore"):
            return [term and term.values for term in by_formula(self, node, terms)]

    def __call__(self, op: str, *inputs: Operand, means: str = "", **attributes: Any) -> Term:
        operator = find_operator("", op, OPSET)
        assert operator
        values = [self.operand(x) for x in inputs]
        if operator.moves or op in ("Concat", "Pad"):
            return Term("", np.asarray(operator.function(*values, **attributes)))
        # Float32 holds the exact sum or product of two 16-bit values closely enough to round it once.
        exact = np.asarray(operator.function(*(values if op in _IN_FLOAT32 else widen(values)), **attributes))
        return Term("", self._noting(self._round(exact), means, lambda: exact))

    def operand(self, x: Operand) -> Array:
        if isinstance(x, Term):
            return x.values
        return np.array(x, np.int64) if isinstance(x, list) else self._round(np.array(x))

    def constant(self, values: Array) -> Term:
        return Term("", self._round(values) if is_float(values) else values)

    def running(self, terms: Term, means: str) -> Term:
        if terms.values[0].size < _WIDE_ROW:
            dtype = np.float16 if self.format is FLOAT16 else ml_dtypes.bfloat16
            totals = np.add.accumulate(self._round(terms.values).astype(dtype), 0, dtype).astype(np.float32)
        else:
            totals = self._round(np.ascontiguousarray(terms.values))
            for step in range(1, len(totals)):
                totals[step] = self._round(totals[step - 1] + totals[step])
        return Term("", self._noting(totals, means, lambda: np.cumsum(terms.values, 0, np.float64)))

    def product(self, a: Term, b: Term) -> Term:
        stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        (rows, depth), columns = a.shape[-2:], b.shape[-1]
        if depth != b.shape[-2]:
            raise ValueError(f"cannot multiply the shapes {list(a.shape)} and {list(b.shape)}")
        if math.prod(stack) * rows * depth * columns <= self._exact_up_to:
            result = np.empty((*stack, rows, columns), np.float32)
            chosen = np.ones(result.shape, bool)
        else:
            factors = a.values.astype(np.float32, copy=False), b.values.astype(np.float32, copy=False)
            noisy, chosen = noisy_product(*factors, self.format, self.order)
            result = self._round(noisy)
        left = np.broadcast_to(a.values, (*stack, rows, depth))
        right = np.broadcast_to(b.values.swapaxes(-1, -2), (*stack, columns, depth))
        places, at_once = np.flatnonzero(chosen), max(_TERMS_AT_ONCE // depth, 1)
        for start in range(0, len(places), at_once):
            *batch, row, column = np.unravel_index(places[start : start + at_once], result.shape)
            terms = Term("", left[(*batch, row)] * right[(*batch, column)])
            result[(*batch, row, column)] = total(self, terms, [1], "running total").values[:, 0]
        return Term("", result)

    def _round(self, values: Array) -> Array:
        rounded = self.format.round(values)
        return flushed(rounded, self.format) if self._flushes else rounded

    def _noting(self, rounded: Array, means: str, exact: Callable[[], Array]) -> Array:
        if not means or self.beyond or not rounded.size:
            return rounded
        peak = float(np.maximum(rounded.max(), -rounded.min()))
        self.peak = max(self.peak, peak)
        if not math.isfinite(peak):
            extreme = max(finite_range(exact()), key=abs)
            self.beyond = Inner(means, extreme) if abs(extreme) > self.format.largest else None
        return rounded
