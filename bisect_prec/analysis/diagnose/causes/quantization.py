"""Quantization: an integer grid. Each grid at the node is tried alone, and then the remedies for the one that harms."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from ....backends.emulated.engine import Gridded, Variant
from ....base import thresholds
from ....base.numerics.formats import Array
from ....base.numerics.grid import rounded_to_range
from ....base.numerics.parallel import in_parts
from ....base.numerics.sizes import sample_positions
from ....base.phrases import number, percent, relative
from ....graph.model import Model, Node
from ....graph.roles import writes_codes
from ....judge.judgement import Outcome
from ....reference.registry import has_trait, operator_of
from ....report import Quantization
from ...locate.measure import quantization_of
from ...wording.causes import cancelled, formula, named, times
from ..cure import Cure, Results, path_to
from ..finding import Evidence, Finding, Magnifier
from ..inquiry import Inquiry
from ..regridded import Change, Regridded, result_grid, within_folded_limits
from ..ripple import operands_at
from .cancellation import SUBTRACT_FIRST

IN_FLOAT = "leave this node in float"
PER_CHANNEL = "quantise its weights per channel, in 8 bits"
# After a Softmax, a score this far below the others counts for 1e-5.
_MASKED = 12


class _Nan(NamedTuple):
    """The node that makes NaN of a grid's values."""

    node: Node
    operands: tuple[float, ...]
    zeroed: float
    """The share of the tensor that the grid rounds to 0."""

    def sentence(self) -> str:
        worked_out = formula(self.node, self.operands)
        text = f"{named(self.node)} then gives NaN{f', from {worked_out}' if worked_out else ''}."
        return f"That rounds {percent(self.zeroed)} of it to 0, and {text}" if self.zeroed else text


# Two ways to round a weight are compared on this many of its elements.
_COMPARED = 1 << 18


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
    nan: _Nan | None = None

    def sentence(self, finding: Finding) -> str:
        text = self._grid()
        if magnifier := finding.magnifier:
            text += f" {cancelled(magnifier)} That magnifies this rounding {times(magnifier.gain)}."
        return f"{text} {self.nan.sentence()}" if self.nan else text

    def _grid(self) -> str:
        fit = self.fit
        span = f"The {self.role} {fit.tensor} runs from {number(fit.true_low)} to {number(fit.true_high)}"
        step = f"steps of {number(fit.step)}, where the median size is {number(self.typical)}"
        if self.is_requested:
            return f"accuracy_level=4 asks for int8 activations. {span}, and its worst block is rounded to {step}."
        if self.is_masked:
            return f"{span}. That mask constant stretches its scale, so the other values are rounded to {step}."
        if self.row is not None:
            return f"{span}. All rows share one scale, and row {self.row:,} stretches it to {step}."
        if fit.clipping_loss > thresholds.MOSTLY_CLIPPED:
            ends = f"{number(fit.low)} and {number(fit.high)}"
            return f"{span}, and quantising clips {percent(fit.clipped)} of it, at {ends}."
        return f"{span}, and is rounded to {step}."

    def cure(self, finding: Finding, model: Model, results: Results) -> Cure:
        node = finding.node
        return {Variant.EXACT: {node} if writes_codes(node) or not operator_of(node) else path_to(None, node, model)}

    def continues(self, finding: Finding, earlier: Finding, cured: set[Node], model: Model) -> bool:
        if isinstance(earlier.evidence, Coarse) and earlier.evidence.fit.tensor == self.fit.tensor:
            return True  # every reader of a tensor meets the same grid
        if earlier.cause == "conversion" and self.fit.clipping_loss > thresholds.MOSTLY_CLIPPED:
            # The grid was calibrated on the wrong function's values, and only clips those of the cured one.
            return earlier.node.top in model.ancestors(finding.node.top.outputs)
        return super().continues(finding, earlier, cured, model)


class _OtherGrid(NamedTuple):
    remedy: str
    change: Change
    is_masked: bool = False
    row: int | None = None
    """What it shows about the harmful grid, if it helps."""


def find(at: Inquiry) -> Finding | None:
    last, limit = result_grid(at), within_folded_limits(at)
    folded = [(last, limit)] if last else []
    grids = [grid._replace(values=limit(grid.values)) if grid is last else grid for grid in at.grids]
    grids = [grid for grid in grids if quantization_of(grid).sqnr < np.inf]
    if not grids:
        return None
    baseline = at.run_on(Regridded(at.case, folded)).outputs

    def effect(*changes: tuple[Gridded, Change]) -> Outcome:
        return at.run_on(Regridded(at.case, [*folded, *changes]), baseline)

    own = [(grid, grid.grid.nearest) for grid in grids]
    worst, alone = max(((change[0], effect(change)) for change in own), key=lambda pair: pair[1].size)
    least = thresholds.CURED * at.effect.size
    # It can take two grids to do the harm, as for 0 / 0.
    if not (writes_codes(at.node) or alone.size >= least / len(grids) or effect(*own).size >= least):
        return None
    typical = float(np.median(np.abs(_unmasked(worst.values))))
    evidence = Coarse(quantization_of(worst), worst.role, typical, worst.is_requested, nan=_nan(at, worst))
    remedies = ["set accuracy_level to 1, which keeps its input in float32" if worst.is_requested else IN_FLOAT]
    for other in _other_grids(worst, at.case.batch.first_row):
        after = effect((worst, other.change))
        if after.size < thresholds.CURED * alone.size:
            remedies.insert(0, tried(other.remedy, alone, after))
            evidence = replace(evidence, is_masked=other.is_masked, row=other.row)
            break
    if magnifier := _cancellation(at, worst):
        remedies.insert(-1, SUBTRACT_FIRST)
    found = at.found("quantization", evidence, *remedies)
    return replace(found, magnifier=magnifier, is_fault=at.stands_out)


def _cancellation(at: Inquiry, gridded: Gridded) -> Magnifier | None:
    """The sum that makes a fault of a grid which fits its tensor."""
    is_clipped = quantization_of(gridded).clipping_loss > thresholds.MOSTLY_CLIPPED
    if is_clipped or at.size_in_roundings < thresholds.ORDINARY_NODE:
        return None
    magnifier = at.magnifier_of(thresholds.GRID_ROUNDOFF, is_inside=not gridded.is_output)
    is_cancelled = magnifier and has_trait(magnifier.node, "adds") and magnifier.gain >= thresholds.GRID_MAGNIFIED
    return magnifier if is_cancelled else None


def _nan(at: Inquiry, gridded: Gridded) -> _Nan | None:
    if not at.ripple.first_nan:
        return None
    nan = at.ripple.first_nan[0]
    operands = tuple(got for got, _ in nan.operands)
    if nan.node is at.node:
        read = at.origin._replace(inputs=at.case.emulation.all_read(at.node, at.origin.inputs))
        operands = operands_at(read, nan.position, np.shape(read.outputs[0]))
    is_zeroed = (gridded.grid.nearest(gridded.values) == 0) & (gridded.values != 0)
    return _Nan(nan.node, operands, float(is_zeroed.mean()))


def tried(remedy: str, before: Outcome, after: Outcome) -> str:
    if before.l2 == np.inf:
        return f"{remedy} (tried: the outputs are then finite, and their error from it is {relative(after.l2)})"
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

    def along(axis: int) -> Array:
        others = tuple(each for each in range(weight.ndim) if each != axis % weight.ndim)
        top = np.maximum(weight.max(others, keepdims=True), -weight.min(others, keepdims=True))
        return np.broadcast_to(top, weight.shape)

    def rounded(values: Array, top: Array) -> Array:
        return rounded_to_range(values, 254, ends=(-top, top))

    at = sample_positions(weight.size, _COMPARED)
    best = min(along(0), along(-1), key=lambda top: _loss(weight.flat[at], partial(rounded, top=top.flat[at])))
    return in_parts(lambda values, top: rounded(values, top).astype(weight.dtype), weight, best)


def _loss(values: Array, change: Change) -> float:
    return float(np.abs(change(values) - values).sum())


def _unmasked(values: Array) -> Array:
    """Without the values that lie far below all the others, if there are such."""
    rest = values[values > values.min() / 2]
    return rest if rest.size and values.min() < -thresholds.MASK_APART * max(np.abs(rest).max(), 1) else values


def _mask_that_fits(values: Array) -> float | None:
    rest = _unmasked(values)
    return None if rest is values else -float(math.ceil(np.ptp(rest) + _MASKED))
