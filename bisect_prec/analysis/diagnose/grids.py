"""The test for an integer grid: each grid at the node is tried alone, and then the remedies for the one that harms."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ...backends.emulated.engine import Gridded
from ...base.numerics.formats import Array
from ...base.numerics.grid import Unrounded, rounded_to_range
from ...graph.evaluate import Iteration
from ...graph.model import Node, Value
from ...graph.roles import writes_codes
from ...judge.judgement import Outcome
from ..case import Case
from ..locate.measure import quantization_of
from ..oracles.original.engine import start_of
from .finding import Coarse, Finding, Remedy
from .inquiry import Inquiry

Change = Callable[[Array], Array]

# After a Softmax, a score this far below the others counts for 1e-5.
_MASKED = 12


def quantization(at: Inquiry) -> Finding | None:
    grids = [grid for grid in at.case.emulation.grids(at.origin) if quantization_of(grid).sqnr < np.inf]
    if not grids:
        return None
    baseline = at.run_on(_Tampered(at.case)).outputs

    def effect(grid: Gridded, change: Change) -> Outcome:
        return at.run_on(_Tampered(at.case, grid, change), baseline)

    worst, alone = max(((grid, effect(grid, grid.grid.nearest)) for grid in grids), key=lambda pair: pair[1].size)
    if alone.size < at.effect.size / (2 * len(grids)) and not writes_codes(at.node):
        return None
    tried = ((remedy, effect(worst, change)) for remedy, change in _remedies(worst))
    remedy, after = next(((r, o.l2) for r, o in tried if o.size < alone.size / 2), (None, None))
    values = worst.values
    evidence = Coarse(
        quantization_of(worst),
        worst.role,
        typical=float(np.median(np.abs(_unmasked(values)))),
        before=alone.l2,
        after=after,
        mask=_mask_that_fits(values) if remedy == "smaller_mask" else None,
        row=at.case.batch.first_row + int(np.abs(values).reshape(len(values), -1).max(1).argmax())
        if remedy == "single_rows"
        else None,
        is_requested=worst.is_requested,
    )
    remedies: list[Remedy] = ["float_activations"] if worst.is_requested else ["leave_in_float"]
    found = at.found("quantization", evidence, *filter(None, [remedy]), *remedies)
    return replace(found, is_fault=at.stands_out)


def _remedies(gridded: Gridded) -> Iterator[tuple[Remedy, Change]]:
    """Other grids for the same tensor, the easiest to get first."""
    values, grid = gridded.values, gridded.grid
    regrid = partial(rounded_to_range, steps=grid.highest - grid.lowest)
    if gridded.is_requested:
        return
    if gridded.role == "weight":
        yield "finer_weights", by_channel
        return
    if mask := _mask_that_fits(values):
        rest = _unmasked(values)
        yield "smaller_mask", partial(regrid, ends=(rest.min() + mask, rest.max()))
    if gridded.is_dynamic and values.ndim > 1 and len(values) > 1:
        yield "single_rows", partial(regrid, axis=0)
    span = float(np.max(grid.step)) * (grid.highest - grid.lowest)
    if not gridded.is_dynamic and (quantization_of(gridded).clipping_loss > 0.5 or np.ptp(values) < span / 2):
        yield "recalibrate", regrid
    if values.ndim > 1:
        yield "split_scales", min((partial(regrid, axis=axis) for axis in (-1, 1)), key=partial(_loss, values))
    if not gridded.is_dynamic and grid.highest - grid.lowest < 256:
        yield "more_bits", partial(rounded_to_range, steps=2**16 - 1)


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
    return rest if rest.size and values.min() < -100 * max(np.abs(rest).max(), 1) else values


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
