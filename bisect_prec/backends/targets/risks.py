"""Nodes that pass with float32 inside their kernels, and that a shipped target or a float16 kernel would break."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from ...base import thresholds
from ...base.numerics.error import deviation, finite_range
from ...base.numerics.formats import FLOAT16, Array, is_float
from ...base.phrases import listed, number, relative
from ...errors import Unsupported
from ...graph.evaluate import Step
from ...graph.model import Node, Value
from ...reference.formulas import Order, formula_of
from ..emulated.inside import Rounded
from .kernels import Reader, TargetKernels, on_wrong_kernel
from .target import Target, all_in, name_of, shipped

_PRODUCTS = frozenset({"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose", "MatMulNBits"})
# A running total can pass its result by this much.
_OVERSHOOT = 8
_SAMPLE = 4096


class Risk(NamedTuple):
    kind: Literal["overflows", "nearly overflows", "is ruined", "is wrong when wide too"]
    op: str
    why: str = ""
    """A clause, such as "its sum reaches 115,599"."""


class Risks:
    """Sees the reference's steps, so that one fault does not hide those after it."""

    def __init__(self, target: Target | None) -> None:
        """Without a target, of all the shipped ones."""
        self._own = target
        self._found: dict[str, dict[str, Risk]] = defaultdict(dict)

    @property
    def _devices(self) -> tuple[Target, ...]:
        return (self._own,) if self._own else shipped()

    @cached_property
    def _with_gaps(self) -> set[str]:
        return {name for target in self._devices for gap in target.gaps for name in gap.operators}

    def see(self, exact: Step, read: Reader, in_float32: Callable[[], list[Value]]) -> None:
        """`read` gives the inputs in float16, and `in_float32` the results of a float32 kernel from those."""
        node = exact.node
        is_tried = formula_of(node) and _is_worth_trying(exact)
        if not (is_tried or name_of(node.domain, node.op) in self._with_gaps):
            return
        trial = _Trial(node, read(node, exact.inputs), in_float32) if is_tried else None
        for target in self._devices if self._own else (*self._devices, all_in(FLOAT16)):
            earlier = self._found[target.name].get(node.name)
            if (not earlier or earlier.kind == "nearly overflows") and (risk := _risk_on(target, exact, trial)):
                self._found[target.name][node.name] = risk

    def to_keep_wide(self) -> dict[str, list[str]]:
        """By target. Where an operator overflows once, its nodes that come near would on other data."""
        kept = {}
        for target in self._devices:
            found = self._found[target.name]
            overflowing = {risk.op for risk in found.values() if risk.kind == "overflows"}
            near = [name for name, risk in found.items() if risk.kind == "nearly overflows" and risk.op in overflowing]
            if names := [*self._broken(target), *near]:
                kept[target.name] = names
        return kept

    def _broken(self, target: Target) -> dict[str, Risk]:
        return {
            name: risk for name, risk in self._found[target.name].items() if risk.kind in ("overflows", "is ruined")
        }

    def caveats(self) -> Iterator[str]:
        broken = {target.name: found for target in self._devices if (found := self._broken(target))}
        if broken:
            yield _on_broken_nodes(broken)
        for target in self._devices:
            wrong = {n: risk for n, risk in self._found[target.name].items() if risk.kind == "is wrong when wide too"}
            if wrong:
                yield on_wrong_kernel(target.name, list(wrong), next(iter(wrong.values())).why)
        known = {name for target in self._devices for name in self._broken(target)}
        if others := {name: risk for name, risk in self._broken(all_in(FLOAT16)).items() if name not in known}:
            yield (
                f"A kernel that works in float16 inside would ruin {_described(others)}. "
                "To test such hardware, add --accumulate float16."
            )


def _on_broken_nodes(by_target: dict[str, dict[str, Risk]]) -> str:
    (first, found), *others = by_target.items()
    text = f"The kernels of {first} would break {_described(found)}."
    for target, nodes in others:
        text += (
            f" Those of {target} would break {'the same' if nodes.keys() == found.keys() else listed(list(nodes), 1)}."
        )
    return f"{text} To test that, add --target {first}."


def _described(found: dict[str, Risk]) -> str:
    name, first = next(iter(found.items()))
    return f"{listed(list(found), 1)}: in the first, {first.why}" if len(found) > 1 else f"{name}: {first.why}"


def _risk_on(target: Target, exact: Step, trial: "_Trial | None") -> Risk | None:
    gap = target.gap_for(exact.node, exact.inputs)
    if gap and gap.effect == "raises":
        return Risk("is ruined", exact.node.op, "it raises an error in float16")
    arithmetic = TargetKernels(target).arithmetic(exact.node, exact.inputs) if trial else None
    risk = trial.risk(arithmetic.order) if trial and arithmetic else None
    if gap and gap.effect == "is wrong" and not (risk and risk.kind == "overflows"):
        return Risk("is wrong when wide too", exact.node.op, gap.note)
    return risk


class _Trial:
    """One node's formula in several orders, each run once."""

    def __init__(self, node: Node, inputs: list[Value], in_float32: Callable[[], list[Value]]) -> None:
        self._node, self._inputs, self._in_float32 = node, inputs, in_float32
        self._plain: list[Value] = []
        self._risks: dict[Order, Risk | None] = {}

    def risk(self, order: Order) -> Risk | None:
        if order not in self._risks:
            try:
                self._risks[order] = self._tried(order)
            except (Unsupported, ValueError, IndexError):  # rounded inputs may be refused, which is a fault anywhere
                self._risks[order] = None
        return self._risks[order]

    @np.errstate(all="ignore")
    def _tried(self, order: Order) -> Risk | None:
        self._plain = self._plain or self._in_float32()
        plain, arithmetic = self._plain[0], Rounded(FLOAT16, order)
        if not np.isfinite(plain).all():
            return None
        got = arithmetic.run(self._node, self._inputs)[0]
        op, beyond = self._node.op, arithmetic.beyond
        l2 = deviation(got, plain, 1.0, (1.0, 1.0)).l2 if is_float(plain) else float(not np.array_equal(got, plain))
        if beyond and l2 > FLOAT16.rtol:
            return Risk("overflows", op, f"its {beyond.means} reaches {number(beyond.value)}")
        if is_float(plain) and l2 > thresholds.RUINED_INSIDE:
            return Risk("is ruined", op, f"it would be off by {relative(l2)}")
        return Risk("nearly overflows", op) if arithmetic.peak * thresholds.NEAR_OVERFLOW > FLOAT16.largest else None


def _is_worth_trying(exact: Step) -> bool:
    """Trying every product would cost as much as the model, so those that can neither overflow nor stall are left."""
    op, x, result = exact.node.op, exact.inputs[0], exact.outputs[0]
    if op in ("Softmax", "LogSoftmax"):
        return max(x.shape, default=0) > FLOAT16.largest / _OVERSHOOT
    if op in ("Sum", "Mean") and len(exact.inputs) <= 2:  # one addition rounds as an Add does
        return 2 * _peak(result) > FLOAT16.largest
    if op.endswith("Attention"):
        peaks = [_peak(each) for each in exact.inputs[:2] if is_float(each)]
        return peaks[0] * peaks[-1] * _OVERSHOOT > FLOAT16.largest
    if op not in _PRODUCTS:
        return True
    factor = next(filter(is_float, exact.inputs[1:]), x)
    if not (x.size and factor.size and result.size):
        return False
    if _peak(result) * _OVERSHOOT > FLOAT16.largest:
        return True
    results = _sample(result)
    # A total stops growing at 2,048 times its terms.
    return float(results.sum()) / results.size > 512 * _typical(x) * _typical(factor)


def _typical(values: Array) -> float:
    """Of those that are not zero. A mean of roots is hardly moved by a few outliers."""
    roots = np.sqrt(_sample(values))
    return (float(roots.sum()) / max(int(np.count_nonzero(roots)), 1)) ** 2


def _peak(values: Array) -> float:
    return max(map(abs, finite_range(values)))


def _sample(values: Array) -> Array:
    """Magnitudes at an odd stride, which seldom keeps to one column."""
    flat = values.reshape(-1) if values.flags.c_contiguous else values.flat
    return np.abs(np.asarray(flat[:: values.size // _SAMPLE | 1], np.float32))
