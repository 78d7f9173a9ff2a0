"""Quantization: an integer grid. Each grid at the node is tried alone, and then the remedies for the one that harms."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from ....backends.emulated.engine import Gridded, Variant
from ....base import thresholds
from ....base.numerics.formats import Array
from ....base.numerics.grid import Unrounded, rounded_to_range
from ....base.phrases import number, percent, relative
from ....graph.evaluate import Iteration
from ....graph.model import Model, Node, Value
from ....graph.roles import writes_codes
from ....judge.judgement import Outcome
from ....reference.registry import operator_of
from ....report import Quantization
from ...case import Case
from ...locate.measure import quantization_of
from ...oracles.original.engine import start_of
from ..cure import Cure, Results, path_to
from ..finding import Evidence, Finding
from ..inquiry import Inquiry

Change = Callable[[Array], Array]

IN_FLOAT = "leave this node in float"
PER_CHANNEL = "quantise its weights per channel, in 8 bits"
# After a Softmax, a score this far below the others counts for 1e-5.
_MASKED = 12


@dataclass(frozen=True)
class Coarse(Evidence):
    """The grid that does the harm."""

    is_local = True

    fit: Quantization
    role: Literal["weight", "input", "result"]
    typical: float
    is_requested: bool
    is_masked: bool = False
    row: int | None = None
    """The row of the batch that stretches a shared scale."""

    def sentence(self, finding: Finding) -> str:
        fit = self.fit
        span = f"The {self.role} {fit.tensor} runs from {number(fit.true_low)} to {number(fit.true_high)}"
        step = f"is {number(fit.step)}, beside a median size of {number(self.typical)}"
        if self.is_requested:
            return f"accuracy_level=4 asks for int8 activations. {span}, and the step of its worst block {step}."
        if self.is_masked:
            return f"{span}. That mask constant stretches its grid, whose step {step} for the other values."
        if self.row is not None:
            return f"{span}. All rows share one scale, and row {self.row:,} stretches it: the step {step}."
        if fit.clipping_loss > thresholds.MOSTLY_CLIPPED:
            ends = f"{number(fit.low)} and {number(fit.high)}"
            return f"{span}, and its grid clips {percent(fit.clipped)} of it, at {ends}."
        return f"{span}, and its grid's step {step}."

    def cure(self, finding: Finding, model: Model, results: Results) -> Cure:
        node = finding.node
        return {Variant.EXACT: {node} if writes_codes(node) or not operator_of(node) else path_to(None, node, model)}

    def continues(self, finding: Finding, earlier: Finding, cured: set[Node], model: Model) -> bool:
        if isinstance(earlier.evidence, Coarse) and earlier.evidence.fit.tensor == self.fit.tensor:
            return True  # every reader of a tensor meets the same grid
        return super().continues(finding, earlier, cured, model)


class _OtherGrid(NamedTuple):
    remedy: str
    change: Change
    is_masked: bool = False
    row: int | None = None
    """What it shows about the harmful grid, if it helps."""


def find(at: Inquiry) -> Finding | None:
    grids = [grid for grid in at.case.emulation.grids(at.origin) if quantization_of(grid).sqnr < np.inf]
    if not grids:
        return None
    baseline = at.run_on(_Tampered(at.case)).outputs

    def effect(grid: Gridded, change: Change) -> Outcome:
        return at.run_on(_Tampered(at.case, grid, change), baseline)

    worst, alone = max(((grid, effect(grid, grid.grid.nearest)) for grid in grids), key=lambda pair: pair[1].size)
    if alone.size < thresholds.CURED * at.effect.size / len(grids) and not writes_codes(at.node):
        return None
    typical = float(np.median(np.abs(_unmasked(worst.values))))
    evidence = Coarse(quantization_of(worst), worst.role, typical, worst.is_requested)
    remedies = ["set accuracy_level to 1, which keeps its input in float32" if worst.is_requested else IN_FLOAT]
    for other in _other_grids(worst, at.case.batch.first_row):
        after = effect(worst, other.change)
        if after.size < thresholds.CURED * alone.size:
            remedies.insert(0, tried(other.remedy, alone, after))
            evidence = replace(evidence, is_masked=other.is_masked, row=other.row)
            break
    return replace(at.found("quantization", evidence, *remedies), is_fault=at.stands_out)


def tried(remedy: str, before: Outcome, after: Outcome) -> str:
    return f"{remedy} (tried: the outputs' error from it falls from {relative(before.l2)} to {relative(after.l2)})"


def _other_grids(gridded: Gridded, first_row: int) -> Iterator[_OtherGrid]:
    """For the same tensor, the easiest to get first."""
    values, grid = gridded.values, gridded.grid
    regrid = partial(rounded_to_range, steps=grid.highest - grid.lowest)
    if gridded.is_requested:
        return
    if gridded.role == "weight":
        yield _OtherGrid(PER_CHANNEL, by_channel)
        return
    if mask := _mask_that_fits(values):
        rest, remedy = _unmasked(values), f"use a mask constant of {number(mask)} and calibrate again"
        yield _OtherGrid(remedy, partial(regrid, ends=(rest.min() + mask, rest.max())), is_masked=True)
    if gridded.is_dynamic and values.ndim > 1 and len(values) > 1:
        row = first_row + int(np.abs(values).reshape(len(values), -1).max(1).argmax())
        yield _OtherGrid("run one row at a time", partial(regrid, axis=0), row=row)
    span = float(np.max(grid.step)) * (grid.highest - grid.lowest)
    is_clipped = quantization_of(gridded).clipping_loss > thresholds.MOSTLY_CLIPPED
    if not gridded.is_dynamic and (is_clipped or np.ptp(values) < thresholds.MOSTLY_UNUSED * span):
        yield _OtherGrid("calibrate with minmax on data like this", regrid)
    if values.ndim > 1:
        split = min((partial(regrid, axis=axis) for axis in (-1, 1)), key=partial(_loss, values))
        yield _OtherGrid(
            "give the large channels their own scales, by splitting the tensor or scaling them down", split
        )
    if not gridded.is_dynamic and grid.highest - grid.lowest < 256:
        yield _OtherGrid("quantise this tensor in 16 bits", partial(rounded_to_range, steps=2**16 - 1))


def by_channel(weight: Array) -> Array:
    """In 8 bits, with a symmetric scale for each channel of the first axis or the last."""

    def along(axis: int, x: Array) -> Array:
        top = np.abs(x).max(tuple(each for each in range(x.ndim) if each != axis % x.ndim), keepdims=True)
        return rounded_to_range(x, 254, ends=(-top, top))

    return min((partial(along, axis) for axis in (0, -1)), key=partial(_loss, weight))(weight)


def _loss(values: Array, change: Change) -> float:
    return float(np.abs(change(values) - values).sum())


def _unmasked(values: Array) -> Array:
    """Without the values that lie far below all the others, if there are such."""
    rest = values[values > values.min() / 2]
    return rest if rest.size and values.min() < -thresholds.MASK_APART * max(np.abs(rest).max(), 1) else values


def _mask_that_fits(values: Array) -> float | None:
    rest = _unmasked(values)
    return None if rest is values else -float(math.ceil(np.ptp(rest) + _MASKED))


@dataclass(frozen=True)
class _Tampered:
    """A node in float64 on its stored weights, with no grid but this change of one tensor."""

    case: Case
    gridded: Gridded | None = None
    change: Change = np.asarray

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        if inside := self.case.oracle.inside(node):
            return list(start_of(inside, inputs).finish(lambda _: self).values())
        gridded = self.gridded if self.gridded and self.gridded.node is node else None
        if gridded and not gridded.is_output:
            inputs = [self.change(x) if slot == gridded.slot else x for slot, x in enumerate(inputs)]
        outputs = self.case.emulation.reference.run(node, inputs, iteration)
        if gridded and gridded.is_output and writes_codes(node):
            grid = gridded.grid
            outputs[0] = Unrounded.of(self.change(grid.real(outputs[0])) / grid.step, grid.zero_point)
        elif gridded and gridded.is_output:
            outputs[gridded.slot] = self.change(outputs[gridded.slot])
        return outputs
