"""Whether a graph's gradient is the derivative of its forward output, with both in float64."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ...analysis.case import Case
from ...base.numerics.error import unravel
from ...base.numerics.formats import FLOAT64, Array, Format
from ...errors import InputError
from ...graph.model import Model
from ...graph.types import FORMAT_OF_TYPE
from .differences import Table
from .linearize import SMALL, Direction, Linearization, part_for
from .roles import Gradient, Roles

Finding = Literal["right", "wrong", "unresolved", "zero", "unchecked"]

# By the type that the model is stored in: a gradient's constants, such as 1/sqrt(2 pi), have no more digits.
_RTOL = {"float64": 1e-6, "float32": 1e-5, "float16": 5e-3, "bfloat16": 4e-2}
_DIRECTIONS = 16
# How many suspects are followed up before the result is left open.
_SUSPECTS = 3


@dataclass(frozen=True)
class Entry:
    """The derivative of one forward element, or of a weighted sum of them, by one element of the input."""

    output: str | None
    output_index: tuple[int, ...] | None
    cotangent: Literal["given", "random"] | None
    input_index: tuple[int, ...]
    gradient: float
    differences: float
    error: float
    """Of the differences."""


@dataclass(frozen=True)
class GradientCheck:
    output: str
    finding: Finding
    jacobian: tuple[int, int] | None
    """Its rows and columns, if every entry was compared."""
    directions: int
    compared: int
    """Derivatives that are zero both ways are not counted."""
    wrong: int
    left_out: int
    largest_error: float
    """Among the derivatives that agree, as a share of the tolerance."""
    worst: Entry | None
    step: float
    rtol: float


@dataclass(frozen=True)
class Options:
    step: float | None = None
    rtol: float | None = None
    directions: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for flag, value in ("--step", self.step), ("--formula-rtol", self.rtol):
            if value is not None and not 0 < value < 1:
                raise InputError(f"{flag} is relative, and must lie between 0 and 1.")
        if self.directions is not None and self.directions < 1:
            raise InputError("--directions must be at least 1.")


def stored_format(model: Model, roles: Roles) -> Format:
    """The narrowest type of the inputs and constants that the outputs are computed from."""
    graph = part_for(model, [*roles.forward, *(gradient.output for gradient in roles.gradients)]).graph
    formats = (FORMAT_OF_TYPE.get(model.types[name]) for name in (*graph.inputs, *graph.captures))
    return max((f for f in formats if f and f.name in _RTOL), key=lambda f: f.unit_roundoff, default=FLOAT64)


def check_gradient(case: Case, roles: Roles, gradient: Gradient, options: Options) -> GradientCheck:
    if empty := [name for name in (gradient.output, *roles.forward) if not case.expected[name].size]:
        raise InputError(f"{empty[0]} has no elements on this data, so there is nothing to check. Give other data.")
    point = Linearization(case, roles, gradient, case.batch.feeds, options.seed)
    # This step balances a central difference's truncation error against its rounding error.
    step = options.step or (2 * point.arithmetic.unit_roundoff) ** (1 / 3)
    rtol = options.rtol or _RTOL[stored_format(case.model, roles).name]
    rng, size = np.random.default_rng([options.seed, 1]), point.x.size
    count = options.directions or (0 if size <= SMALL else _DIRECTIONS)
    positions = rng.choice(size, min(count, size), replace=False) if count else np.arange(size)
    directions = [Direction(np.arange(size), rng.normal(size=size) * point.scale) for _ in range(count)]

    entries = point.table([Direction.along(int(position)) for position in positions], step, rtol)
    tables = [entries, *([point.table(directions, step, rtol)] if count else [])]
    worst = None
    is_checked = not any(node.name in case.emulation.reference.unchecked for node in case.model.nodes)
    if is_checked and any(table.differs.any() for table in tables):
        suspects = list(positions[_worst_columns(entries, point.sum_rows)])
        if count:
            for column in _worst_columns(tables[1], point.sum_rows):
                row = _worst_row(tables[1], column, point.sum_rows)
                suspects.append(_narrowed(point, directions[column], row, step, rtol, tables[1].sizes))
        worst = _confirmed(point, suspects, gradient, step, rtol, entries.sizes)

    differing = sum(int(table.differs.sum()) for table in tables)
    compared = sum(int((~table.vanishes).sum()) for table in tables)
    # The last table is the one that covers the whole input.
    is_open = differing or 2 * tables[-1].left_out.sum() > (~tables[-1].vanishes).sum()
    finding: Finding = (
        "wrong"
        if worst
        else "unchecked"
        if not is_checked
        else "unresolved"
        if is_open
        else "right"
        if compared
        else "zero"
    )
    rows = len(entries.claimed) - point.sum_rows if point.by_element else 1
    is_whole = not count and (point.by_element or gradient.kind != "vjp")
    return GradientCheck(
        gradient.output,
        finding,
        jacobian=(rows, size) if is_whole else None,
        directions=count,
        compared=compared,
        wrong=differing if worst else 0,
        left_out=sum(int(table.left_out.sum()) for table in tables) + (0 if worst else differing),
        largest_error=max(_largest_error(table) for table in tables) / rtol,
        worst=worst,
        step=step,
        rtol=rtol,
    )


def _largest_error(table: Table) -> float:
    scale = np.abs(table.slopes) + table.sizes
    counted = table.agrees & (scale > 0)
    return float((table.gaps[counted] / scale[counted]).max(initial=0))


def _wrong_gaps(table: Table, sum_rows: int) -> Array:
    """A single entry of the Jacobian says more than a weighted sum, so the sums count only if no entry differs."""
    gaps = np.where(table.differs, table.gaps, 0)
    if gaps[sum_rows:].any():
        gaps[:sum_rows] = 0
    return gaps


def _worst_columns(table: Table, sum_rows: int) -> Array:
    gaps = _wrong_gaps(table, sum_rows).max(0)
    return np.argsort(-gaps, kind="stable")[: min(_SUSPECTS, np.count_nonzero(gaps))]


def _worst_row(table: Table, column: int, sum_rows: int) -> int:
    return int(_wrong_gaps(table, sum_rows)[:, column].argmax())


def _narrowed(point: Linearization, direction: Direction, row: int, step: float, rtol: float, sizes: Array) -> int:
    """Halve a direction that disagrees, down to one element."""
    while len(direction.positions) > 1:
        middle = math.ceil(len(direction.positions) / 2)
        halves = [Direction(*(part[cut] for part in direction)) for cut in (slice(middle), slice(middle, None))]
        table = point.table(halves, step, rtol, sizes)
        direction = halves[int(np.argmax(table.gaps[row] - np.minimum(table.errors[row], 1e300)))]
    return int(direction.positions[0])


def _confirmed(
    point: Linearization, suspects: list[int], gradient: Gradient, step: float, rtol: float, sizes: Array
) -> Entry | None:
    """The worst entry that differs both here and nearby. Kinks can cancel in the error estimate, but not twice."""
    directions = [Direction.along(int(position)) for position in suspects]
    table = point.table(directions, step, rtol, sizes)
    table.differs[...] &= point.nearby().table(directions, step, rtol, sizes).differs
    if not table.differs.any():
        return None
    column = int(_worst_columns(table, point.sum_rows)[0])
    row = _worst_row(table, column, point.sum_rows)
    output, index = point.element_of(row) or (None, None)
    return Entry(
        output,
        index,
        None if output or gradient.kind != "vjp" else "random" if row else "given",
        unravel(int(suspects[column]), point.x.shape),
        *(float(values[row, column]) for values in (table.claimed, table.slopes, table.errors)),
    )
