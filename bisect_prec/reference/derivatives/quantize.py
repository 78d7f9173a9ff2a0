"""Quantised operators, straight through.

A code is a real number in units of its grid. Rounding has slope 1, and saturation has slope 0. Scales and zero
points are constants, even where the model computes them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from ...base.numerics.formats import is_float
from ...errors import Unsupported
from ..microsoft.blockwise import PackedMatrix
from ..ops.quantize import along_axis, per_row
from ..registry import MICROSOFT, Array
from . import activations, elementwise, moves, pool
from .attention import projected_attention
from .conv import conv
from .linalg import gemm, matmul
from .rules import EVERY, Backward, BySlot, Linear, Point, by_slot, derivative, filled, unchanged

Maybe = Array | None


class Codes(NamedTuple):
    """An input, with real = (code - zero_point) * scale. With neither, it is passed on as it is."""

    slot: int
    scale: Maybe = None
    zero_point: Maybe = None

    def read(self, at: Point) -> Maybe:
        x = at.inputs[self.slot] if self.slot < len(at.inputs) else None
        if x is None or (self.scale is None and self.zero_point is None):
            return at.real(x) if x is not None and is_float(x) else x
        centred = at.real(x) if self.zero_point is None else at.real(x) - at.real(self.zero_point)
        return centred if self.scale is None else centred * at.real(self.scale)


def _quantising(at: Point, scale: Array, zero_point: Maybe = None) -> Linear:
    # A code at the end of the grid may be rounded or saturated. Only the unrounded one can tell.
    codes, zero = at.compute(rounding=False)[0], 0 if zero_point is None else at.real(zero_point)
    dtype = tensor_dtype_to_np_dtype(at.reference.model.types[at.node.outputs[0]])
    limits = ml_dtypes.iinfo(dtype) if "int" in dtype.name else ml_dtypes.finfo(dtype)
    lowest, highest = float(limits.min), float(limits.max)
    # A grid that begins at real zero clamps there even without rounding.
    free = np.asarray((codes != zero) | (zero != lowest))
    if at.outputs[0].dtype != np.float64:  # A run that skipped the rounding did not saturate either.
        free &= (lowest - 0.5 <= codes) & (codes <= highest + 0.5)
    return at.times(free / at.real(scale))


def _on_codes(
    at: Point, rule: Callable[..., Backward], operands: list[Codes], *grid: Maybe, **attributes: Any
) -> Backward:
    """A float rule between dequantising its operands and quantising to a scale and a zero point, if given."""
    leave = _quantising(at, *grid) if grid and grid[0] is not None else unchanged  # type: ignore[arg-type]
    inner = rule(at.inner(*(x.slot for x in operands)), *(x.read(at) for x in operands), **attributes)
    enter = {
        i: unchanged if x.scale is None else at.times(x.scale) for i, x in enumerate(operands) if x.slot in at.wanted
    }

    def backward(g: Array, *others: Maybe) -> BySlot:
        found = by_slot(inner(leave(g), *others))
        return {operands[i].slot: enter[i](h) for i, h in found.items() if i in enter}

    return backward


def _triples(inputs: tuple[Any, ...], *slots: int) -> list[Codes]:
    """Operands that are each followed by their scale and their zero point."""
    return [Codes(slot, *inputs[slot + 1 : slot + 3]) for slot in slots]


def _rows(parameter: Maybe) -> Maybe:
    return None if parameter is None else per_row(parameter)


@derivative("QuantizeLinear", convert=False, stacks=True)
@derivative("QuantizeLinear", domain=MICROSOFT, convert=False, stacks=True)
def quantize(at: Point, x: Array, *grid: Array, axis: int, block_size: int) -> Linear:
    return _quantising(at, *(along_axis(parameter, x.shape, axis, block_size) for parameter in grid))


@derivative("DequantizeLinear", convert=False, stacks=True)
@derivative("DequantizeLinear", domain=MICROSOFT, convert=False, stacks=True)
def dequantize(at: Point, x: Array, scale: Array, zero_point: Maybe = None, *, axis: int, block_size: int) -> Linear:
    return at.times(along_axis(scale, x.shape, axis, block_size))


@derivative("DynamicQuantizeLinear", convert=False, stacks=True)
def dynamic_quantize(at: Point, x: Array) -> Linear:
    # The grid spans the input, so nothing saturates.
    return at.times(1 / at.real(at.compute()[1] if at.outputs[1] is None else at.outputs[1]))


@derivative("MatMulInteger", slots=(0, 1), stacks=True)
def matmul_integer(at: Point, a: Array, b: Array, a_zero_point: Maybe = None, b_zero_point: Maybe = None) -> Backward:
    return _on_codes(at, matmul, [Codes(0, None, _rows(a_zero_point)), Codes(1, None, b_zero_point)])


@derivative("QLinearMatMul", slots=(0, 3), stacks=True)
def qlinear_matmul(at: Point, *inputs: Array) -> Backward:
    operands = [Codes(0, *map(per_row, inputs[1:3])), *_triples(inputs, 3)]
    return _on_codes(at, matmul, operands, *map(per_row, inputs[6:]))


def _scaled_product(at: Point, a: Array, b: Array, bias: Maybe, *, scale: Array) -> Backward:
    multiply, rescale = matmul(at, a, b), at.times(scale)
    return lambda g: multiply(rescale(g)) | {2: g}


@derivative("MatMulIntegerToFloat", domain=MICROSOFT, slots=(0, 1, 6), stacks=True)
def matmul_integer_to_float(at: Point, a: Array, b: Array, a_scale: Array, b_scale: Array, *others: Maybe) -> Backward:
    a_zero_point, b_zero_point = filled(others, 2)
    operands = [Codes(0, None, _rows(a_zero_point)), Codes(1, None, b_zero_point), Codes(6)]
    return _on_codes(at, _scaled_product, operands, scale=a_scale * b_scale)


@derivative("DynamicQuantizeMatMul", domain=MICROSOFT, slots=(0, 1, 4), stacks=True)
def dynamic_quantize_matmul(
    at: Point, a: Array, b: Array, b_scale: Array, b_zero_point: Maybe = None, bias: Maybe = None
) -> Backward:
    return _on_codes(at, _scaled_product, [Codes(0), Codes(1, None, b_zero_point), Codes(4)], scale=b_scale)


@derivative("QGemm", domain=MICROSOFT, slots=(0, 3, 6), stacks=True)
def qgemm(at: Point, *inputs: Array, alpha: float, transA: int, transB: int) -> Backward:
    # The bias is on the grid of the sums, so alpha scales it too.
    b = Codes(3, *(_rows(parameter) if transB else parameter for parameter in inputs[4:6]))
    operands = [*_triples(inputs, 0), b, Codes(6, inputs[1] * inputs[4])]
    return _on_codes(at, gemm, operands, *inputs[7:], alpha=alpha, beta=alpha, transA=transA, transB=transB)


@derivative("MatMulNBits", domain=MICROSOFT, slots=(0, 1, 5), convert=False, stacks=True)
def matmul_n_bits(
    at: Point, a: Array, b: Array, *others: Any, K: int, N: int, block_size: int, bits: int, weight_prepacked: int
) -> Backward:
    at.refuse(1)
    if weight_prepacked or bits not in (2, 4, 8):
        raise Unsupported("weights that the reference cannot unpack")
    if not b.size or 0 not in at.wanted:
        return lambda g: {5: g}
    scales, zero_points, g_idx = filled(others, 3)
    weights = PackedMatrix(b, scales, zero_points, g_idx, K, N, block_size, bits)
    return lambda g: {0: weights.times(g), 5: g}


@derivative("GatherBlockQuantized", domain=MICROSOFT, convert=False)
def gather_block_quantized(at: Point, *inputs: Array) -> Backward:
    raise Unsupported("packed codes")


def _in_layout(
    rule: Callable[..., Backward], at: Point, x: Array, *others: Array, channels_last: int = 0, **attributes: Any
) -> Backward:
    if not channels_last:
        return rule(at, x, *others, **attributes)
    inner = rule(at, np.moveaxis(x, -1, 1), *others, **attributes)
    return lambda g: {
        slot: h if slot else np.moveaxis(h, 1, -1) for slot, h in by_slot(inner(np.moveaxis(g, -1, 1))).items()
    }


def _per_filter(parameter: Maybe, w: Array) -> Maybe:
    return None if parameter is None else along_axis(parameter, w.shape, 0)


@derivative("ConvInteger", slots=(0, 1))
def conv_integer(
    at: Point, x: Array, w: Array, x_zero_point: Maybe = None, w_zero_point: Maybe = None, **geometry: Any
) -> Backward:
    return _on_codes(at, conv, [Codes(0, None, x_zero_point), Codes(1, None, _per_filter(w_zero_point, w))], **geometry)


@derivative("QLinearConv", slots=(0, 3, 8))
@derivative("QLinearConv", domain=MICROSOFT, slots=(0, 3, 8))
def qlinear_conv(at: Point, *inputs: Array, **geometry: Any) -> Backward:
    filters = Codes(3, *(_per_filter(parameter, inputs[3]) for parameter in inputs[4:6]))
    operands = [*_triples(inputs, 0), filters, Codes(8, inputs[1] * inputs[4])]
    return _on_codes(at, partial(_in_layout, conv), operands, *inputs[6:8], **geometry)


def _global_average(at: Point, x: Array) -> Linear:
    return at.times(x.shape[0] * x.shape[1] / x.size)


def _softmax(at: Point, x: Array, *, axis: int, opset: int) -> Linear:
    return activations.softmax(at, x, axis=axis if opset >= 13 else activations.axes_from(axis, x))


def _qlinear(name: str, rule: Callable[..., Backward], *slots: int) -> None:
    """For an operator whose inputs are operands at these slots, and then the output's scale and zero point."""

    @derivative(f"QLinear{name}", domain=MICROSOFT, slots=slots)
    def qlinear(at: Point, *inputs: Array, **attributes: Any) -> Backward:
        return _on_codes(at, rule, _triples(inputs, *slots), *inputs[slots[-1] + 3 :], **attributes)


_qlinear("Add", elementwise.total, 0, 3)
_qlinear("Mul", elementwise.mul, 0, 3)
_qlinear("Sigmoid", lambda at, x: at.times(activations.logistic(x)), 0)
_qlinear("LeakyRelu", lambda at, x, alpha: at.times(activations.leaky_relu(x, alpha)), 0)
_qlinear("Softmax", _softmax, 0)
_qlinear("AveragePool", partial(_in_layout, pool.average_pool), 0)
_qlinear("GlobalAveragePool", partial(_in_layout, _global_average), 0)


@derivative("QLinearConcat", domain=MICROSOFT, slots=EVERY[2::3])
def qlinear_concat(at: Point, *inputs: Array, axis: int) -> Backward:
    return _on_codes(at, moves.concat, _triples(inputs, *range(2, len(inputs), 3)), *inputs[:2], axis=axis)


@derivative("QLinearWhere", domain=MICROSOFT, slots=(1, 4))
def qlinear_where(at: Point, *inputs: Array) -> Backward:
    return _on_codes(at, elementwise.where, [Codes(0), *_triples(inputs, 1, 4)], *inputs[7:])


@derivative("QAttention", domain=MICROSOFT, slots=(0, 1, 2, 8), several=True)
def quantised_attention(at: Point, *inputs: Array, **attributes: Any) -> Backward:
    x_zero_point, w_zero_point = filled(inputs[6:], 2)
    operands = [Codes(0, inputs[3], x_zero_point), Codes(1, inputs[4], w_zero_point), Codes(2), Codes(5), Codes(8)]
    return _on_codes(at, projected_attention, operands, **attributes)
