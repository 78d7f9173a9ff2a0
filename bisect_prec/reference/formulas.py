"""What a kernel does inside, as steps that can each be rounded.

A formula takes an `Arithmetic`, then the node's inputs and attributes as its operator does. Each step is a standard
operator of opset 18, so the same formula can be run or written into a repro. docs/hardware.md states the orders.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..errors import Unsupported
from ..graph.model import Node
from .registry import MICROSOFT, Array

OPSET = 18
BLOCK = 16
"""A product adds this many terms, or channels, exactly before it rounds, as a tensor core does."""


class Term(NamedTuple):
    name: str
    values: Array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape


Operand = Term | float | list[int]
Formula = Callable[..., Any]


class Arithmetic(Protocol):
    def __call__(self, op: str, *inputs: Operand, means: str = "", **attributes: Any) -> Term:
        """One operator, rounded. `means` names its result for a message."""

    def running(self, terms: Term, means: str) -> Term:
        """The totals along the first axis, term by term."""


_FORMULAS: dict[tuple[str, str], Formula] = {}


def formula_of(node: Node) -> Formula | None:
    return _FORMULAS.get((node.domain, node.op))


def _formula(*names: str, domain: str = "") -> Callable[[Formula], Formula]:
    def register(function: Formula) -> Formula:
        _FORMULAS.update(dict.fromkeys(((domain, name) for name in names), function))
        return function

    return register


def _total(do: Arithmetic, x: Term, axes: Sequence[int], means: str = "sum") -> Term:
    """In row-major order. The axes are kept, with length 1."""
    summed = sorted(axis % len(x.shape) for axis in axes)
    kept = [1 if axis in summed else length for axis, length in enumerate(x.shape)]
    order = [*summed, *(axis for axis in range(len(kept)) if axis not in summed)]
    totals = do.running(do("Reshape", do("Transpose", x, perm=order), [-1, math.prod(kept)]), means)
    return do("Reshape", do("Gather", totals, [-1]), kept)


def _mean(do: Arithmetic, x: Term, axes: Sequence[int], means: str = "sum") -> Term:
    return do("Mul", _total(do, x, axes, means), 1 / math.prod(x.shape[axis] for axis in axes))


def _squares(do: Arithmetic, x: Term) -> Term:
    return do("Mul", x, x, means="square")


def _reduction(name: str, steps: Callable[[Arithmetic, Term, Sequence[int]], Term]) -> None:
    @_formula(name)
    def reduced(do: Arithmetic, x: Term, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Term:
        chosen = np.ravel(axes.values if isinstance(axes, Term) else axes or []).astype(int).tolist()
        if not x.shape or (noop_with_empty_axes and not chosen):
            raise Unsupported("nothing is summed")
        result = steps(do, x, chosen := chosen or list(range(len(x.shape))))
        return result if keepdims else do("Squeeze", result, chosen)


_reduction("ReduceSum", _total)
_reduction("ReduceMean", _mean)
_reduction("ReduceL1", lambda do, x, axes: _total(do, do("Abs", x), axes))
_reduction("ReduceSumSquare", lambda do, x, axes: _total(do, _squares(do, x), axes, "sum of squares"))
_reduction("ReduceL2", lambda do, x, axes: do("Sqrt", _total(do, _squares(do, x), axes, "sum of squares")))
_reduction("ReduceLogSum", lambda do, x, axes: do("Log", _total(do, x, axes)))
_reduction("ReduceLogSumExp", lambda do, x, axes: do("Log", _total(do, do("Exp", x, means="exponential"), axes)))


@_formula("CumSum")
def cumulative(do: Arithmetic, x: Term, axis: Term, *, exclusive: int = 0, reverse: int = 0) -> Term:
    order = list(range(len(x.shape)))
    order[0], order[axis.values.item()] = order[axis.values.item()], order[0]
    terms = do("Transpose", x, perm=order)
    backwards = list(range(terms.shape[0]))[::-1]
    terms = do("Gather", terms, backwards) if reverse else terms
    if exclusive:
        terms = do("Pad", terms, [1, *[0] * (len(order) - 1)] + [0] * len(order))
        terms = do("Slice", terms, [0], [-1])
    totals = do.running(terms, "running total")
    return do("Transpose", do("Gather", totals, backwards) if reverse else totals, perm=order)


def _added(do: Arithmetic, parts: Iterable[Term]) -> Term:
    return reduce(lambda total, part: do("Add", total, part, means="running total"), parts)


@_formula("Sum")
def total(do: Arithmetic, *terms: Term) -> Term:
    return do("Identity", _added(do, terms))


@_formula("Mean")
def mean(do: Arithmetic, *terms: Term) -> Term:
    return do("Mul", _added(do, terms), 1 / len(terms))


@_formula("GlobalAveragePool")
def global_average(do: Arithmetic, x: Term) -> Term:
    return _mean(do, x, range(2, len(x.shape)))


@_formula("AveragePool")
def average(do: Arithmetic, x: Term, **geometry: Any) -> Term:
    size = float(math.prod(geometry["kernel_shape"]))
    return do("Div", do("Mul", do("AveragePool", x, **geometry), size, means="window's sum"), size)


def _blocks(length: int) -> Iterable[tuple[list[int], list[int]]]:
    return (([start], [start + BLOCK]) for start in range(0, length, BLOCK))


@_formula("MatMul")
def matmul(do: Arithmetic, a: Term, b: Term) -> Term:
    inner = [max(len(b.shape) - 2, 0)]
    parts = ((do("Slice", a, *ends, [-1]), do("Slice", b, *ends, inner)) for ends in _blocks(a.shape[-1]))
    return _added(do, (do("MatMul", *pair, means="partial sum") for pair in parts))


@_formula("Gemm")
def gemm(
    do: Arithmetic, a: Term, b: Term, c: Term | None = None, *, alpha: float = 1, beta: float = 1, **flips: int
) -> Term:
    a, b = (do("Transpose", x) if flips.get(flip) else x for x, flip in ((a, "transA"), (b, "transB")))
    product = do("Mul", matmul(do, a, b), float(alpha))
    return do("Add", product, do("Mul", c, float(beta))) if c else product


@_formula("Conv")
def conv(do: Arithmetic, x: Term, w: Term, bias: Term | None = None, **geometry: Any) -> Term:
    blocks = _blocks(x.shape[1]) if geometry.get("group", 1) == 1 else [([0], [x.shape[1]])]
    parts = ((do("Slice", x, *ends, [1]), do("Slice", w, *ends, [1])) for ends in blocks)
    result = _added(do, (do("Conv", *pair, means="partial sum", **geometry) for pair in parts))
    return do("Add", result, _by_channel(do, bias, result)) if bias else result


def _by_channel(do: Arithmetic, values: Term, like: Term) -> Term:
    return do("Reshape", values, [-1] + [1] * (len(like.shape) - 2))


def _normalised(do: Arithmetic, x: Term, axes: Sequence[int], epsilon: float, centres: bool = True) -> Term:
    x = do("Sub", x, _mean(do, x, axes)) if centres else x
    return do("Div", x, do("Sqrt", do("Add", _mean(do, _squares(do, x), axes, "sum of squares"), epsilon)))


def _affine(do: Arithmetic, x: Term, scale: Term, bias: Term | None) -> Term:
    return do("Add", do("Mul", x, scale), bias) if bias else do("Mul", x, scale)


def _from(axis: int, x: Term) -> range:
    return range(axis % len(x.shape), len(x.shape))


@_formula("LayerNormalization")
def layer_norm(
    do: Arithmetic, x: Term, scale: Term, bias: Term | None = None, *, axis: int = -1, epsilon: float = 1e-5, **_: int
) -> Term:
    return _affine(do, _normalised(do, x, _from(axis, x), epsilon), scale, bias)


@_formula("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(do: Arithmetic, x: Term, scale: Term, *, axis: int = -1, epsilon: float = 1e-5, **_: int) -> Term:
    return do("Mul", _normalised(do, x, _from(axis, x), epsilon, centres=False), scale)


@_formula("SkipLayerNormalization", domain=MICROSOFT)
def skip_norm(do: Arithmetic, x: Term, skip: Term, scale: Term, *biases: Term | None, epsilon: float = 1e-12) -> Any:
    beta, bias = (*biases, None, None)[:2]
    both = _added(do, filter(None, (x, skip, bias)))
    return layer_norm(do, both, scale, beta, epsilon=epsilon), None, None, both


@_formula("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_norm(do: Arithmetic, x: Term, skip: Term, scale: Term, *bias: Term | None, epsilon: float = 1e-12) -> Any:
    both = _added(do, filter(None, (x, skip, *bias)))
    return rms_norm(do, both, scale, epsilon=epsilon), None, None, both


@_formula("InstanceNormalization")
def instance_norm(do: Arithmetic, x: Term, scale: Term, bias: Term, *, epsilon: float = 1e-5) -> Term:
    unit = _normalised(do, x, _from(2, x), epsilon)
    return _affine(do, unit, _by_channel(do, scale, x), _by_channel(do, bias, x))


@_formula("GroupNormalization")
def group_norm(
    do: Arithmetic, x: Term, scale: Term, bias: Term, *, num_groups: int, epsilon: float = 1e-5, **_: int
) -> Term:
    unit = _normalised(do, do("Reshape", x, [x.shape[0], num_groups, -1]), [2], epsilon)
    unit = do("Reshape", unit, [x.shape[0], scale.shape[0], -1])
    return do("Reshape", _affine(do, unit, _by_channel(do, scale, unit), _by_channel(do, bias, unit)), list(x.shape))


@_formula("LpNormalization")
def lp_norm(do: Arithmetic, x: Term, *, axis: int = -1, p: int = 2) -> Term:
    size = (
        do("Sqrt", _total(do, _squares(do, x), [axis], "sum of squares"))
        if p == 2
        else _total(do, do("Abs", x), [axis])
    )
    return do("Div", x, do("Max", size, 2.0**-24))


@_formula("Softplus")
def softplus(do: Arithmetic, x: Term) -> Term:
    return do("Log", do("Add", do("Exp", x, means="exponential"), 1.0))


def _shifted(do: Arithmetic, x: Term, axis: int | None, opset: int) -> tuple[Term, Term, Term]:
    """The scores less their largest, their exponentials, and the total of those."""
    axes = [-1 if axis is None else axis] if opset >= 13 else list(_from(1 if axis is None else axis, x))
    powers = do("Exp", shifted := do("Sub", x, do("ReduceMax", x, axes)))
    return shifted, powers, _total(do, powers, axes)


@_formula("Softmax")
def softmax(do: Arithmetic, x: Term, *, opset: int, axis: int | None = None) -> Term:
    return do("Div", *_shifted(do, x, axis, opset)[1:])


@_formula("LogSoftmax")
def log_softmax(do: Arithmetic, x: Term, *, opset: int, axis: int | None = None) -> Term:
    shifted, _, total = _shifted(do, x, axis, opset)
    return do("Sub", shifted, do("Log", total))


@_formula("Attention")
def attention(
    do: Arithmetic, q: Term, k: Term, v: Term, mask: Term | None = None, *past: Term | None, **how: Any
) -> Term:
    """Without a cache or a cap on the scores."""
    if any(past) or how.get("softcap"):
        raise Unsupported("this form of attention")
    is_flat = len(q.shape) == 3
    if is_flat:
        heads = how["q_num_heads"], how["kv_num_heads"], how["kv_num_heads"]
        split = (do("Reshape", x, [*x.shape[:2], count, -1]) for x, count in zip((q, k, v), heads, strict=True))
        q, k, v = (do("Transpose", x, perm=[0, 2, 1, 3]) for x in split)
    shared = [head * k.shape[1] // q.shape[1] for head in range(q.shape[1])]
    k, v = (do("Gather", x, shared, axis=1) for x in (k, v))
    scores = matmul(do, q, do("Transpose", k, perm=[0, 1, 3, 2]))
    scores = do("Mul", scores, float(how.get("scale", q.shape[-1] ** -0.5)))
    if mask:
        scores = do("Where", mask, scores, -math.inf) if mask.values.dtype == bool else do("Add", scores, mask)
    if how.get("is_causal"):
        scores = do("Add", scores, do("Trilu", do("Expand", -math.inf, list(scores.shape[2:])), [1]))
    y = matmul(do, softmax(do, scores, opset=OPSET), v)
    return do("Reshape", do("Transpose", y, perm=[0, 2, 1, 3]), [y.shape[0], y.shape[2], -1]) if is_flat else y
