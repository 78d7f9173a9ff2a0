"""A matrix rounded in blocks, in the layout of MatMulNBits. Each is [inputs, outputs], and a block lies in a column."""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from ...base.numerics.formats import Array

# Of the inputs' mean square. A few hundred rows say little of the weaker directions, and this keeps those in mind.
_DAMPING = 0.3
# So many rows are rounded between two matrix products.
_STRETCH = 32
# A grid may cover only this much of its block's range, if finer steps gain more than the clipped values lose.
_SPANS = (1.0, 0.93, 0.86)


class Grid(NamedTuple):
    bits: int
    block: int = 0
    """How many weights share a scale. 0 outside the scheme of blocks."""
    zero_point: bool = False

    def bytes_for(self, inputs: int, outputs: int) -> int:
        if not self.block:
            return inputs * outputs * self.bits // 8
        blocks = -(-inputs // self.block)
        points = -(-blocks * self.bits // 8) if self.zero_point else 0
        return outputs * (blocks * (self.block * self.bits // 8 + 4) + points)


FLOAT = Grid(32)
"""That of a layer that is left out."""


class Packed(NamedTuple):
    codes: Array
    scales: Array
    zero_points: Array


class Feedback(NamedTuple):
    """How later rows make up for the rounding of earlier ones, as in GPTQ (Frantar et al., 2022).

    With the inputs' second moments H = M D M', where M is upper triangular with a unit diagonal, row k is rounded after
    adding sum_j M[j, k] error[j]. An input x then meets the roundings as M^-1 x, which is shorter than x.
    """

    order: Array
    """The rows with the largest inputs come first, so that most others can make up for them."""
    factor: Array
    energy: Array
    """Each row's mean squared input."""

    @classmethod
    def of(cls, inputs: Array) -> "Feedback":
        moments = inputs.T @ inputs
        moments[np.diag_indices_from(moments)] += _DAMPING * (moments.diagonal().mean() or 1)
        energy = moments.diagonal().copy()
        backwards = np.argsort(energy, kind="stable")
        lower = np.linalg.cholesky(moments[backwards][:, backwards])
        return cls(backwards[::-1], np.ascontiguousarray((lower / lower.diagonal())[::-1, ::-1]), energy)

    def share_left(self, inputs: Array) -> float:
        """Of the squared error that rounding to the nearest would give on these inputs."""
        met = linalg.solve_triangular(self.factor, inputs[:, self.order].T, unit_diagonal=True, check_finite=False)
        return float(np.vdot(met, met) / (np.vdot(inputs, inputs) or 1))


def in_blocks(matrix: Array, block: int) -> Array:
    """As [blocks, block, outputs], filled up with zeros."""
    if lacking := -len(matrix) % block:
        matrix = np.pad(matrix, [(0, lacking), (0, 0)])
    return matrix.reshape(-1, block, matrix.shape[1])


def spanning(low: Array, high: Array, grid: Grid) -> tuple[Array, Array]:
    """The scales and the zero points for ranges that include 0."""
    middle = 2 ** (grid.bits - 1)
    # Without a zero point, the scale's sign gives the value of most magnitude the lowest code, which has no opposite.
    scales = (high - low) / (2 * middle - 1) if grid.zero_point else np.where(high > -low, high, low) / -middle
    if not grid.zero_point:
        return scales, np.full_like(scales, middle)
    return scales, np.rint(-low * _inverse(scales)).clip(0, 2 * middle - 1)


@np.errstate(all="ignore")
def rounded(matrix: Array, grid: Grid, feedback: Feedback | None = None) -> Packed:
    """To the nearest value of a grid that spans its block, or with feedback on a fitted grid."""
    blocks = in_blocks(np.ascontiguousarray(matrix, np.float32), grid.block)
    scales, points = spanning(blocks.min(1, initial=0), blocks.max(1, initial=0), grid)
    codes = np.empty(blocks.shape, np.uint8)
    if feedback:
        energy = in_blocks(feedback.energy[:, None], grid.block)[..., 0]
        for place, block in enumerate(blocks):
            scales[place] = _fitted(block, energy[place], scales[place], points[place], grid)
        codes[:] = points[:, None]
        rows = (-1, matrix.shape[1])
        _round_in_turn(blocks.reshape(rows), scales, points, grid, feedback, codes.reshape(rows))
    else:
        for place, block in enumerate(blocks):
            codes[place] = _steps(block, _inverse(scales[place]), points[place], grid) + points[place]
    return Packed(
        _packed(codes.transpose(2, 0, 1), grid.bits),
        np.ascontiguousarray(scales.T),
        _packed(points.T.astype(np.uint8), grid.bits),
    )


@np.errstate(all="ignore")
def _inverse(scales: Array) -> Array:
    inverse = 1 / scales
    return np.where(np.isfinite(inverse), inverse, 0)


def _steps(values: Array, inverse: Array, points: Array, grid: Grid) -> Array:
    """The nearest codes, counted from the zero point."""
    return np.asarray(np.minimum(np.maximum(np.rint(values * inverse), -points), 2**grid.bits - 1 - points))


def _fitted(block: Array, energy: Array, scales: Array, points: Array, grid: Grid) -> Array:
    tried = np.stack([scales * span for span in _SPANS])
    errors = [energy @ np.square(_steps(block, _inverse(each), points, grid) * each - block) for each in tried]
    return np.asarray(np.take_along_axis(tried, np.argmin(errors, 0)[None], 0)[0])


def _round_in_turn(matrix: Array, scales: Array, points: Array, grid: Grid, feedback: Feedback, codes: Array) -> None:
    order, factor, inverse = feedback.order, feedback.factor, _inverse(scales)
    errors = np.empty((len(order), matrix.shape[1]), np.float32)
    for start in range(0, len(order), _STRETCH):
        rows = order[start : start + _STRETCH]
        wanted = matrix[rows] + factor[:start, start : start + _STRETCH].T @ errors[:start]
        for turn, row in enumerate(rows.tolist(), start):
            block, value = row // grid.block, wanted[turn - start] + factor[start:turn, turn] @ errors[start:turn]
            steps = _steps(value, inverse[block], points[block], grid)
            codes[row], errors[turn] = steps + points[block], matrix[row] - steps * scales[block]


def _packed(codes: Array, bits: int) -> Array:
    """Along the last axis, with the first code in a byte's lowest bits."""
    count = 8 // bits
    packed = np.zeros((*codes.shape[:-1], -(-codes.shape[-1] // count)), np.uint8)
    for place in range(count):
        part = codes[..., place::count]
        packed[..., : part.shape[-1]] |= part << place * bits
    return packed
