"""Nodes that pass with float32 inside their kernels, and that a shipped target or a float16 kernel would break."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ...base.numerics.error import deviation, finite_range
from ...base.numerics.formats import FLOAT16, Array, is_float
from ...base.phrases import listed, number, relative
from ...errors import Unsupported
from ...graph.evaluate import Step
from ...graph.model import Node, Value
from ...reference.formulas import Order, formula_of
from ..emulated.inside import Inner, Rounded
from ..emulated.products import typical_size
from .kernels import Reader, TargetKernels
from .target import Target, all_in, shipped

_RUINED = 0.1
_PRODUCTS = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", "MatMulNBits"})
# A running total can pass its result by this much.
_OVERSHOOT = 8
_SAMPLE = 4096


class Risk(NamedTuple):
    why: str
    """A clause, such as "its sum reaches 115,599"."""
    is_cured_by_widening: bool = True


class Risks:
    """Sees the reference's steps, so that one fault does not hide those after it."""

    def __init__(self) -> None:
        self._found: dict[str, dict[str, Risk]] = {}

    def see(self, exact: Step, read: Reader, in_float32: Callable[[], list[Value]]) -> None:
        """`read` gives the inputs in float16, and `in_float32` the results of a float32 kernel from those."""
        node = exact.node
        is_tried = formula_of(node) and _is_worth_trying(exact)
        trial = _Trial(node, read(node, exact.inputs), in_float32) if is_tried else None
        for target in (*shipped(), all_in(FLOAT16)):
            found = self._found.setdefault(target.name, {})
            if node.name not in found and (risk := _risk_on(target, exact, trial)):
                found[node.name] = risk

    def to_keep_wide(self) -> dict[str, list[str]]:
        """By shipped target."""
        by_target = {target.name: self._found.get(target.name, {}) for target in shipped()}
        return {
            target: names
            for target, found in by_target.items()
            if (names := [name for name, risk in found.items() if risk.is_cured_by_widening])
        }

    def caveats(self) -> Iterator[str]:
        named: dict[str, list[str]] = {}
        for target in shipped():
            if found := self._found.get(target.name):
                named.setdefault(_described(found), []).append(target.name)
        for what, targets in named.items():
            yield f"The kernels of {' and '.join(targets)} would break {what}. To test that, add --target {targets[0]}."
        known = {name for target in shipped() for name in self._found.get(target.name, ())}
        if others := {name: risk for name, risk in self._found.get(FLOAT16.name, {}).items() if name not in known}:
            yield (
                f"A kernel that works in float16 inside would ruin {_described(others)}. "
                "To test such hardware, add --accumulate float16."
            )


def _described(found: dict[str, Risk]) -> str:
    name, first = next(iter(found.items()))
    return f"{listed(list(found), 3)}: in {name}, {first.why}" if len(found) > 1 else f"{name}: {first.why}"


def _risk_on(target: Target, exact: Step, trial: "_Trial | None") -> Risk | None:
    gap = target.gap_for(exact.node, exact.inputs)
    if gap and gap.effect == "raises":
        return Risk("it raises an error in float16")
    arithmetic = TargetKernels(target).arithmetic(exact.node, exact.inputs) if trial else None
    if trial and arithmetic and (risk := trial.risk(arithmetic.order)):
        return risk
    if gap and gap.effect == "is wrong":
        return Risk("such a node gave wrong results when it was measured", is_cured_by_widening=False)
    return None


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

    def _tried(self, order: Order) -> Risk | None:
        self._plain = self._plain or self._in_float32()
        plain, arithmetic = self._plain[0], Rounded(FLOAT16, order)
        if not np.isfinite(plain).all():
            return None
        got = arithmetic.run(self._node, self._inputs)[0]
        if not is_float(plain):
            return _overflowing(arithmetic.beyond) if arithmetic.beyond and not np.array_equal(got, plain) else None
        l2 = deviation(got, plain, 1.0, (1.0, 1.0)).l2
        if arithmetic.beyond and l2 > FLOAT16.rtol:
            return _overflowing(arithmetic.beyond)
        return Risk(f"it would be off by {relative(l2)}") if l2 > _RUINED else None


def _overflowing(beyond: Inner) -> Risk:
    return Risk(f"its {beyond.means} reaches {number(beyond.value)}")


def _is_worth_trying(exact: Step) -> bool:
    """Trying every product would cost as much as the model, so those that can neither overflow nor stall are left."""
    op, x, result = exact.node.op, exact.inputs[0], exact.outputs[0]
    if op in ("Softmax", "LogSoftmax"):
        return max(x.shape, default=0) > FLOAT16.largest / _OVERSHOOT
    if op.endswith("Attention"):
        peaks = [_peak(each) for each in exact.inputs[:2] if is_float(each)]
        return peaks[0] * peaks[-1] * _OVERSHOOT > FLOAT16.largest
    if op not in _PRODUCTS:
        return True
    factor = next(each for each in exact.inputs[1:] if is_float(each))
    if not (x.size and factor.size and result.size):
        return False
    term = typical_size(_sample(x), 0).item() * typical_size(_sample(factor), 0).item()
    # A total stops growing at 2,048 times its terms.
    return _peak(result) * _OVERSHOOT > FLOAT16.largest or np.abs(_sample(result)).mean() > 512 * term


def _peak(values: Array) -> float:
    return max(map(abs, finite_range(values)))


def _sample(values: Array) -> Array:
    """At an odd stride, which seldom keeps to one column."""
    return np.asarray(values.flat[:: values.size // _SAMPLE | 1], np.float32)
