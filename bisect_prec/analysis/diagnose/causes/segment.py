"""A segment that a converter replaced: its grids, its stored weights, or a node inside that must be opened to see.

No test of a single operator may look at a segment, so this one always answers for it.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from ....backends.emulated.engine import Variant
from ....base import thresholds
from ....base.numerics.error import as_tensor, deviation, finite_range, unravel
from ....base.numerics.formats import Array, is_float
from ....base.numerics.parallel import in_parts
from ....base.numerics.sizes import sample_positions
from ....base.phrases import instead_of, listed, number, relative
from ....graph.evaluate import Iteration
from ....graph.model import Model, Node, Value
from ....graph.roles import PACKED_WEIGHTS, is_quantized
from ....graph.types import FLOAT_TYPES
from ...oracles.original.sides import Sides
from ...oracles.original.weights import Layout, Stored
from ..cure import Cure, Results
from ..finding import Evidence, Finding
from ..inquiry import Inquiry
from ..regridded import Regridded, ThenChanged, result_grid, within_folded_limits
from . import accumulation, quantization
from .accumulation import Ordinary
from .quantization import IN_FLOAT, PER_CHANNEL, by_channel, tried
from .representation import CONVERT_AGAIN

_NO_FLOAT_LIMITS = Variant.NO_OVERFLOW | Variant.NO_UNDERFLOW | Variant.ALL_DIGITS
# A sample of this size gives a median to three digits.
_MEDIAN_OF = 1 << 20


@dataclass(frozen=True)
class Unopened(Ordinary):
    """A segment that must be opened for a diagnosis or, if it is `too_wide`, allows none."""

    too_wide: bool


class _Stored(Evidence):
    is_local = True

    def cure(self, finding: Finding, model: Model, results: Results) -> Cure:
        return {Variant.EXACT: {finding.node}}


@dataclass(frozen=True)
class CoarseWeight(_Stored):
    """A weight of the original that was stored on a grid."""

    tensor: str
    largest: float
    typical: float
    l2: float
    """Of the node's result."""
    end: float | None
    """Of the grid, if it is the clipping that harms."""

    def sentence(self, finding: Finding) -> str:
        moves = f"That alone moves its result by {relative(self.l2)}."
        if self.end is not None:
            sizes = f"{self.tensor} reaches {number(self.largest)}, and its integers end at {number(self.end)}"
            return f"Quantising clips its weights: {sizes}. {moves}"
        sizes = f"{self.tensor} reaches {number(self.largest)}, with a median size of {number(self.typical)}"
        return f"Its weights are rounded too coarsely: {sizes}. {moves}"


@dataclass(frozen=True)
class Biased(_Stored):
    """What a layer gives for an input of zeros."""

    tensor: str
    got: float
    right: float

    def sentence(self, finding: Finding) -> str:
        gives = instead_of(self.got, self.right)
        return f"Its bias {self.tensor} did not fit its integers: on an input of zeros, it gives {gives}."


@dataclass(frozen=True)
class Replaced(_Stored):
    """A segment whose float weights lost too much."""

    l2: float
    nodes: tuple[str, ...]

    def sentence(self, finding: Finding) -> str:
        moves = f"whose stored weights move its result by {relative(self.l2)}"
        return f"The converter replaced it by {listed(self.nodes)}, {moves}."


def find(at: Inquiry) -> Finding | None:
    if not (at.sides and (inside := at.case.oracle.inside(at.node))):
        return None
    unrounded = ThenChanged(at.sides.converted, within_folded_limits(at))
    has_grids = any(is_quantized(node) or node.op in PACKED_WEIGHTS for node in inside.nodes)
    is_computed = at.is_cure(at.run_on(unrounded))
    unopened = replace(at.found("accumulation", Unopened(too_wide=False)), is_fault=at.effect.fails)
    if is_computed and (not has_grids or at.is_cured_by(_NO_FLOAT_LIMITS)):
        return unopened
    if at.sides.spans_layers:
        return at.found("accumulation", Unopened(too_wide=True))
    if is_computed:
        return quantization.find(at) or unopened
    stored, exact = as_tensor((at.rerun(Variant.STORED) or at.ripple.result)[0]), as_tensor(at.origin.outputs[0])
    stored = unrounded.change(stored)
    l2 = deviation(stored, exact, 1.0, (1.0, 1.0)).l2
    found = None
    if has_grids and stored.shape == exact.shape:
        found = _bias(at, stored, exact) or _weight(at, at.sides, l2)
    if not (found or at.stands_out):
        return accumulation.find(at)
    replaced = Replaced(l2, tuple(node.name for node in inside.nodes))
    return replace(found or at.found("representation", replaced, CONVERT_AGAIN), is_fault=at.stands_out)


def _bias(at: Inquiry, stored: Array, exact: Array) -> Finding | None:
    """The error of a bias is still there when the inputs are zero."""
    zeros = [np.zeros_like(x) if is_float(x) else x for x in at.origin.inputs]
    got, right = at.rerun(Variant.STORED, zeros), at.rerun(Variant.EXACT, zeros)
    if not (got and right and is_float(got[0]) and len(_weights(at)) > 1 and got[0].shape == exact.shape):
        return None
    offset = got[0] - right[0]
    if not np.linalg.norm(stored - exact - offset) < thresholds.CURED * np.linalg.norm(stored - exact):
        return None
    index = unravel(int(np.abs(offset).argmax()), offset.shape)
    evidence = Biased(_weights(at)[0], float(got[0][index]), float(right[0][index]))
    return at.found("quantization", evidence, IN_FLOAT)


def _weight(at: Inquiry, sides: Sides, l2: float) -> Finding | None:
    names = _weights(at)
    if not names:
        return None
    name, remedies = names[-1], [IN_FLOAT]
    weight, layout = sides.original.weights[name], sides.rounded.get(name)
    end = _harmful_end(layout, weight) if layout else None
    if layout and weight.ndim > 1:
        after = at.run_on(_WithOtherWeight(at, sides, name, by_channel(weight)))
        if at.is_cure(after):
            remedies.insert(0, tried(PER_CHANNEL, at.effect, after))
    elif any(each.to_real and each.codes.ndim > 1 and _has_one_scale(each) for each in sides.stored):
        # Another node was folded into the weight, so there are no unrounded values to try it with.
        remedies.insert(0, f"{PER_CHANNEL} (not tried)")
    typical = float(np.median(np.abs(weight.flat[sample_positions(weight.size, _MEDIAN_OF)])))
    evidence = CoarseWeight(name, max(map(abs, finite_range(weight))), typical, l2, end)
    return at.found("quantization", evidence, *remedies)


def _harmful_end(layout: Layout, weight: Array) -> float | None:
    """Of the grid, if most of the weight's error is from clipping."""
    errors = in_parts(lambda values, wanted: ((values - wanted) ** 2).astype(np.float32), layout.values, weight)
    is_clipped = in_parts(lambda error, step: error > step**2, errors, layout.as_original(layout.stored.steps))
    if errors[is_clipped].sum() > thresholds.MOSTLY_CLIPPED * errors.sum():
        return float(np.abs(layout.values[is_clipped]).max())
    return None


def _has_one_scale(stored: Stored) -> bool:
    if is_float(stored.codes):
        return False
    steps = stored.steps
    return np.allclose(steps, steps.flat[0], atol=0)


class _WithOtherWeight:
    """The user's segment with all its grids and flaws, plus what another value of one weight changes in its result."""

    def __init__(self, at: Inquiry, sides: Sides, name: str, values: Array) -> None:
        self._last = result_grid(at)
        self._own = Regridded(at.case, [(grid, grid.grid.nearest) for grid in at.grids if grid is not self._last])
        self._before, self._after = sides.faithful, sides.faithful.with_weights({name: values})

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        own, before, after = (each.run(node, inputs, iteration) for each in (self._own, self._before, self._after))
        outputs = [x + (a - b) if is_float(x) else a for x, b, a in zip(own, before, after, strict=True)]
        if self._last:
            outputs[0] = self._last.grid.nearest(outputs[0])
        return outputs


def _weights(at: Inquiry) -> list[str]:
    """The original's, from the smallest to the largest."""
    original = at.case.oracle.replaced(at.node)
    names = {name for node in original.nodes for name in node.inputs if name in original.weights}
    floats = (name for name in names if original.weights[name].elem_type in FLOAT_TYPES)
    return sorted(floats, key=lambda name: (math.prod(original.weights[name].shape), name))
