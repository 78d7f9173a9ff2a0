"""Which values matter to the worst element of a failure, and which node magnifies their rounding.

With the cotangent g of a tensor x, |g x| is how far the element moves when x moves by a relative amount.
A node magnifies by the ratio of that before it to that after it: its condition number on this data.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..experiment import Case
from ..graph.evaluate import Iteration, Rule, Run, Step
from ..graph.model import Node, Value
from ..locate.backward import Backward, Cotangents
from ..numerics.error import unravel
from ..numerics.formats import Array, is_float
from .finding import Magnifier
from .ripple import operands_at

# The cotangent of a larger weight costs more than it can tell.
_LARGE = 1 << 22


class Target(NamedTuple):
    """The element that fails: of an output, or of the inputs of a node that makes NaN."""

    position: tuple[int, ...]
    output: str | None = None
    reader: tuple[Node, Iteration] | None = None


class _Passage(NamedTuple):
    before: float
    after: float
    magnifier: Magnifier


class Sensitivity:
    def __init__(self, case: Case, start: Run, rule: Rule, origin: Step, target: Target) -> None:
        self.inputs: Cotangents = [None] * len(origin.inputs)
        self.outputs: Cotangents = [None] * len(origin.outputs)
        """The cotangents at the origin. They are None where no derivative leads back to it."""
        self._later: list[_Passage] = []
        self._own = _Passage(0.0, 0.0, Magnifier(origin.node, 0.0, ()))
        backward = Backward(case, start, rule, {origin.node})
        backward.dtype = np.float64 if case.format.fraction_bits > 10 else backward.dtype
        _seed(backward, [backward.outputs[target.output]] if target.output else [], target.position)
        for visit in backward.visits():
            step, cotangents = visit.step, visit.cotangents[0] if visit.cotangents else []
            if (step.node, step.iteration) == target.reader:
                _seed(backward, step.inputs, target.position)
            if any(g is not None for g in cotangents) and step.key == origin.key:
                wanted = [slot for slot, x in enumerate(step.inputs) if is_float(x) and x.size <= _LARGE]
                pullback = backward.pullback(step, wanted)
                self.outputs, self.inputs = list(cotangents), pullback(cotangents) if pullback else self.inputs
                self._own = _passage(step, self.inputs, self.outputs)
            elif any(g is not None for g in cotangents) and visit.pullback:
                self._later.append(_passage(step, visit.pullback(cotangents), cotangents))

    @property
    def is_known(self) -> bool:
        return any(g is not None and g.any() for g in self.outputs)

    def magnifier(self, roundings: float, with_origin: bool) -> Magnifier | None:
        """The node with the largest gain, if that is much of the whole path's.

        Only the sensitivity between the origin's and the judge's counts. So a side path does not, and neither
        does an output that is near zero by chance, whose error is worth few `roundings`.
        """
        top = max(self._own.after, self._own.before * with_origin)
        floor = max(top / roundings, (self._later or [self._own])[0].after, 1e-300)

        def gain(passage: _Passage) -> float:
            return min(passage.magnifier.gain, min(passage.before, top) / max(passage.after, floor))

        best = max([*self._later, *[self._own] * with_origin], key=gain, default=None)
        return best.magnifier if best and gain(best) >= max(4, min(top / floor, 1e9) ** 0.4) else None


def _seed(backward: Backward, values: Sequence[Value], index: tuple[int, ...]) -> None:
    for value in values:
        if is_float(value) and value.size and value.ndim <= len(index):
            seed = np.zeros(value.shape)
            seed[tuple(i % n for i, n in zip(index[len(index) - value.ndim :], value.shape, strict=True))] = 1
            backward.seed(0, value, seed)


@np.errstate(all="ignore")
def _passage(step: Step, inputs: Cotangents, outputs: Cotangents) -> _Passage:
    def moves(values: list[Value], cotangents: Cotangents) -> list[Array]:
        pairs = ((x, g) for x, g in zip(values, cotangents, strict=True) if g is not None)
        return [np.nan_to_num(np.abs(np.multiply(x, g, dtype=np.float64)), posinf=0) for x, g in pairs]

    def total(parts: list[Array], norm: Callable[[Array], float]) -> np.float64:
        return np.float64(sum(map(norm, parts)))

    before, after = moves(step.inputs, inputs), moves(step.outputs, outputs)
    # Squares suit a product's independent roundings, and a plain sum suits a value that is broadcast.
    sizes = [np.sqrt(total(parts, lambda x: float(np.vdot(x, x)))) for parts in (before, after)]
    gain = float(np.nan_to_num(min(sizes[0] / sizes[1], total(before, np.sum) / total(after, np.sum))))
    operands: tuple[float, ...] = ()
    if gain > 2 and (g := outputs[0]) is not None and (same := [x for x in before if x.shape == g.shape]):
        operands = operands_at(step, unravel(int(np.argmax(sum(same))), g.shape), g.shape)
    return _Passage(float(sizes[0]), float(sizes[1]), Magnifier(step.node, gain, operands))
