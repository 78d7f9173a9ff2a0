"""Which values matter to the worst element of a failure, and which node magnifies their rounding.

With the cotangent g of a tensor x, |g x| is how far the element moves when x moves by a relative amount.
A node magnifies by the ratio of that before it to that after it: its condition number on this data.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...base import thresholds
from ...base.numerics.error import finite_magnitudes, unravel
from ...base.numerics.formats import Array, is_float
from ...graph.evaluate import Iteration, Rule, Run, Step
from ...graph.model import Node, Value
from ..case import Case
from ..locate.backward import Backward, Cotangents
from .finding import Magnifier
from .ripple import operands_at

# The cotangent of a larger weight costs more than it can tell.
_LARGE = 1 << 22


class Target(NamedTuple):
    """The element that fails: of an output, or of the inputs of a node that makes NaN."""

    position: tuple[int, ...]
    output: str | None = None
    reader: tuple[Node, Iteration] | None = None


class Passage(NamedTuple):
    before: float
    after: float
    magnifier: Magnifier
    inputs: Sequence[Array | None] = ()
    outputs: Sequence[Array | None] = ()
    """The cotangents, kept only at the origin."""


class Sensitivity:
    def __init__(self, case: Case, start: Run, rule: Rule, origin: Node, target: Target) -> None:
        self.at_origin: dict[Iteration, Passage] = {}
        """For the iterations that a derivative leads back to."""
        self._later: list[Passage] = []
        backward = Backward(case, start, rule, {origin})
        backward.dtype = np.float64 if case.format.fraction_bits > 10 else backward.dtype
        _seed(backward, [backward.outputs[target.output]] if target.output else [], target.position)
        for visit in backward.visits():
            step, cotangents = visit.step, visit.cotangents[0] if visit.cotangents else []
            if (step.node, step.iteration) == target.reader:
                _seed(backward, step.inputs, target.position)
            if not any(g is not None and g.any() for g in cotangents):
                continue
            if step.node is origin:
                wanted = [slot for slot, x in enumerate(step.inputs) if is_float(x) and x.size <= _LARGE]
                pullback = backward.pullback(step, wanted)
                inputs: Cotangents = pullback(cotangents) if pullback else [None] * len(step.inputs)
                passage = _passage(step, inputs, cotangents)
                self.at_origin[step.iteration] = passage._replace(inputs=inputs, outputs=list(cotangents))
            elif visit.pullback:
                self._later.append(_passage(step, visit.pulled(0), cotangents))

    def magnifier(self, own: Passage, roundings: float, with_origin: bool) -> Magnifier | None:
        """The first node that has much of the whole path's gain. A later one may only undo a damping in between.

        Only the sensitivity between the origin's and the judge's counts. So a side path does not, and neither
        does an output that is near zero by chance, whose error is worth few `roundings`.
        """
        top = max(own.after, own.before) if with_origin else own.after
        floor = max(top / roundings, (self._later or [own])[0].after, 1e-300)

        def gain(passage: Passage) -> float:
            return min(passage.before, top) / max(passage.after, floor)

        path = self._later[::-1]
        if with_origin:
            path.insert(0, own)
        return next(
            (passage.magnifier for passage in path if gain(passage) > (top / floor) ** thresholds.MAGNIFIER_GAIN), None
        )


def _seed(backward: Backward, values: Sequence[Value], index: tuple[int, ...]) -> None:
    for value in values:
        if is_float(value) and value.size and value.ndim <= len(index):
            seed = np.zeros(value.shape)
            seed[tuple(i % n for i, n in zip(index[len(index) - value.ndim :], value.shape, strict=True))] = 1
            backward.seed(0, value, seed)


@np.errstate(all="ignore")
def _passage(step: Step, inputs: Cotangents, outputs: Cotangents) -> Passage:
    def moves(values: list[Value], cotangents: Cotangents) -> list[Array]:
        pairs = ((x, g) for x, g in zip(values, cotangents, strict=True) if g is not None)
        return [finite_magnitudes(np.multiply(x, g, dtype=np.float64)) for x, g in pairs]

    before, after = moves(step.inputs, inputs), moves(step.outputs, outputs)
    # Roundings are independent, so they add in squares.
    sizes = [np.sqrt(sum(np.vdot(x, x) for x in parts)) for parts in (before, after)]
    gain = float(np.nan_to_num(sizes[0] / sizes[1]))
    operands: tuple[float, ...] = ()
    if (g := outputs[0]) is not None and (same := [x for x in before if x.shape == g.shape]):
        operands = operands_at(step, unravel(int(np.argmax(sum(same))), g.shape), g.shape)
    return Passage(float(sizes[0]), float(sizes[1]), Magnifier(step.node, gain, operands))
