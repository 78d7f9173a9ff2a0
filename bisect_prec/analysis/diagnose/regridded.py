"""Engines that run a node in float64 with some of its integer grids, or with others in their place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...backends.emulated.engine import Gridded
from ...base.numerics.error import finite_range
from ...base.numerics.formats import Array, is_float
from ...base.numerics.grid import Unrounded
from ...graph.evaluate import Engine, Iteration
from ...graph.model import Node, Value
from ...graph.roles import writes_codes
from ..case import Case
from ..oracles.original.engine import start_of
from .inquiry import Inquiry

Change = Callable[[Array], Array]


@dataclass(frozen=True)
class Regridded:
    """A node on its stored weights, with no grid but these changes of its tensors, in this order."""

    case: Case
    changes: Sequence[tuple[Gridded, Change]] = ()

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        if inside := self.case.oracle.inside(node):
            return list(start_of(inside, inputs).finish(lambda _: self).values())
        changes, inputs = [pair for pair in self.changes if pair[0].node is node], list(inputs)
        for gridded, change in changes:
            if not gridded.is_output:
                inputs[gridded.slot] = change(inputs[gridded.slot])
        outputs = self.case.emulation.reference.run(node, inputs, iteration)
        for gridded, change in changes:
            if gridded.is_output and writes_codes(node):
                grid = gridded.grid
                outputs[0] = Unrounded.of(change(grid.real(outputs[0])) / grid.step, grid.zero_point)
            elif gridded.is_output:
                outputs[gridded.slot] = change(outputs[gridded.slot])
        return outputs


@dataclass(frozen=True)
class ThenChanged:
    """An engine, with a change of its first result."""

    engine: Engine
    change: Change

    def run(self, node: Node, inputs: list[Value], iteration: Iteration) -> list[Value]:
        first, *others = self.engine.run(node, inputs, iteration)
        return [np.asarray(self.change(first)) if is_float(first) else first, *others]


def result_grid(at: Inquiry) -> Gridded | None:
    """The grid that a segment ends with."""
    last = at.grids[-1] if at.grids and at.case.oracle.inside(at.node) else None
    exact = at.origin.outputs[0]
    return last if last and last.role == "result" and is_float(exact) and last.values.shape == exact.shape else None


def within_folded_limits(at: Inquiry) -> Change:
    """A quantiser may drop a Clip and leave its work to the grid. So a segment's grid clips where the original does."""
    gridded = result_grid(at)
    if gridded is None:
        return np.asarray
    grid, (low, high) = gridded.grid, finite_range(at.origin.outputs[0])
    ends = float(np.min(grid.real(grid.lowest))), float(np.max(grid.real(grid.highest)))
    return partial(np.clip, a_min=min(low, ends[0]), a_max=max(high, ends[1]))
