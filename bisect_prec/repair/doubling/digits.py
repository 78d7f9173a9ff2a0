"""Recovering the digits that a pipeline's constants lost when they were stored as float32.

Each true constant lies within half a step of the stored one. In that range, one column at a time, a grid is searched
for the values with which the fewest rows are wrong. All the points of a grid run as one batch, in which each row has
its own constants.
"""

import copy
import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from ...analysis.case import Case
from ...base.numerics.formats import FLOAT32, Array
from ...base.search.budget import Budget
from ...data.dataset import Batch
from ...graph.model import Graph, Model
from ...judge.expected import Expected
from .pipeline import Constants, Pipeline, Step

_POINTS, _ZOOMS, _SWEEPS = 13, 20, 3
# A grid is tried on at most this many of the rows that it can affect.
_GRID_ROWS = 100


class Search:
    def __init__(self, pipeline: Pipeline, nodes: Collection[str], table: Case, budget: Budget) -> None:
        """`table` holds independent rows with their truth."""
        self._pipeline, self._table, self._budget = pipeline, table, budget
        model = _with_inputs(pipeline.doubled(nodes, pipeline.float_inputs, {}), list(pipeline.stored))
        self._backend = table.backend.node_by_node.for_file(model)
        self._all = np.arange(table.batch.rows_of(table.judged) or 0)

    def refined(self, constants: Constants, shapes: dict[str, tuple[int, ...]]) -> Constants:
        """`shapes` are those of the original's tensors, on the same rows."""
        ratios = self._ratios(self._all, constants)[0]
        columns = [
            (step, column)
            for step in self._pipeline.steps
            if shapes[step.tensor][:-1] == self._all.shape
            for column in range(min(constants[name].size for name in step.constants))
        ]
        for _ in range(_SWEEPS):
            before = constants
            for step, column in columns:
                if (ratios > 1).any() and self._matters(constants, step, column, ratios):
                    constants, ratios = self._zoomed(constants, step, column, ratios)
            if constants is before:
                break
        return constants

    def _matters(self, constants: Constants, step: Step, column: int, ratios: Array) -> bool:
        """Whether the result of any wrong row depends on these digits."""
        rows, corners = _spread(np.flatnonzero(ratios > 1)), _grid(*_whole_box(step), 2)
        found = self._ratios(rows, self._moved(constants, step, column, corners), len(corners))
        return bool((found != found[0]).any())

    def _zoomed(self, constants: Constants, step: Step, column: int, ratios: Array) -> tuple[Constants, Array]:
        """The middle of the best points is the likeliest to hold on other rows."""
        low, high = _whole_box(step)
        for _ in range(_ZOOMS):
            corners, points = _grid(low, high, 2), _grid(low, high, _POINTS)
            is_wrong = self._ratios(self._all, self._moved(constants, step, column, corners), len(corners)) > 1
            rows = np.flatnonzero(is_wrong.any(0) & ~is_wrong.all(0))
            rows = np.union1d(_spread(rows), _spread(np.flatnonzero(ratios > 1)))
            is_wrong = self._ratios(rows, self._moved(constants, step, column, points), len(points)) > 1
            spacing = (high - low) / (_POINTS - 1)
            best = _most_promising(points, is_wrong, spacing)
            middle = best[np.linalg.norm((best - best.mean(0)) / spacing, axis=1).argmin()]
            moved = self._moved(constants, step, column, middle[None])
            moved = {name: x.reshape(constants[name].shape) for name, x in moved.items()}
            if ((found := self._ratios(self._all, moved)[0]) > 1).sum() < (ratios > 1).sum():
                constants, ratios = moved, found
            low, high = np.maximum(best.min(0) - spacing, low), np.minimum(best.max(0) + spacing, high)
            if not (ratios > 1).any() or (is_wrong == is_wrong[0]).all():
                break
            if (high - low > 0.8 * (_POINTS - 1) * spacing).all():
                # Two constants that make up for each other leave a diagonal. Any part of it may do.
                low[0], high[0] = max(middle[0] - spacing[0], low[0]), min(middle[0] + spacing[0], high[0])
        return constants, ratios

    def _moved(self, constants: Constants, step: Step, column: int, points: Array) -> Constants:
        """One row of the step's constants for each point, which counts steps of float32 from the stored values."""
        moved = dict(constants)
        for name, steps in zip(step.constants, points.T, strict=True):
            stored = self._pipeline.stored[name].flat[column]
            values = stored + steps * FLOAT32.spacing(stored)
            moved[name] = np.tile(constants[name].ravel(), (len(points), 1))
            # Below a power of two, the steps are half as large.
            moved[name][:, column] = np.where(values.astype(np.float32) == stored, values, stored)
        return moved

    def _ratios(self, rows: Array, constants: Constants, points: int = 1) -> Array:
        """Of the error to the tolerance, by point and row."""
        self._budget.spend()
        table, backend, taken = self._table, self._backend, np.tile(rows, points)
        feeds = {name: x[taken] for name, x in table.batch.feeds.items()}
        for name, x in constants.items():
            is_moved = points > 1 and x.shape[:-1] == (points,)
            feeds[name] = np.repeat(x, len(rows), axis=0) if is_moved else x
        case = Case(table.study, Batch(feeds)).knowing(_of_rows(table.target, taken))
        outcome = case.as_deployed(backend.model, lambda node: backend.emulation)
        if outcome.raised:
            return np.full((points, len(rows)), np.inf)
        return np.max([each.row_ratios for each in outcome.judgements.values()], axis=0).reshape(points, -1)


def _most_promising(points: Array, is_wrong: Array, spacing: Array) -> Array:
    """Those with the fewest wrong rows. If a neighbour gets one of these right, a better point may lie between them.

    Rows that sit on a threshold leave only a sliver in which all of them are right.
    """
    is_best = is_wrong.sum(1) == is_wrong.sum(1).min()
    best, patterns = points[is_best], is_wrong[is_best]
    are_near = (np.abs(best[:, None] - points) < 1.5 * spacing).all(-1)
    is_on_a_border = (are_near & (patterns[:, None] & ~is_wrong).any(-1)).any(1)
    return np.asarray(best[is_on_a_border] if is_on_a_border.any() else best)


def _of_rows(target: Expected, rows: Array) -> Expected:
    """Without running the reference on them."""
    scales = copy.copy(target.scales)
    scales.floors = {name: x[rows] for name in target.values if (x := target.scales.floor_of(name)) is not None}
    return Expected({name: x[rows] for name, x in target.values.items()}, scales)


def _with_inputs(model: Model, weights: Sequence[str]) -> Model:
    any_double = helper.make_tensor_type_proto(TensorProto.DOUBLE, None)
    return replace(
        model,
        graph=Graph(model.graph.nodes, [*model.graph.inputs, *weights], model.graph.outputs),
        weights={name: weight for name, weight in model.weights.items() if name not in weights},
        declared=model.declared | dict.fromkeys(weights, any_double),
    )


def _whole_box(step: Step) -> tuple[Array, Array]:
    return np.full(len(step.constants), -0.499), np.full(len(step.constants), 0.499)


def _grid(low: Array, high: Array, points: int) -> Array:
    return np.array(list(itertools.product(*np.linspace(low, high, points).T)))


def _spread(rows: Array) -> Array:
    return rows[:: -(-len(rows) // _GRID_ROWS) or 1]
