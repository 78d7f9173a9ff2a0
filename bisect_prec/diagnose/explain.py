"""Each cause in words: the numbers that show it, and what to change."""

from typing import Any, NamedTuple

import numpy as np

from ..errors import NodeError
from ..graph.model import Node, Value
from ..numerics.error import are_real, as_tensor, decibels, distances, finite_magnitudes, ulps, unravel
from ..numerics.formats import FLOAT32, Array, Format, is_float, widen
from ..phrases import counted, number, percent, told_apart
from ..report import Cause, Quantization
from ..subjects.subject import Rounding
from .gains import Cancellation, Gain
from .ripple import Change, Operands

_LAST_STRAW = " It is only the last straw: --rank shows which nodes add most."
_SYMBOLS = {"Add": " + ", "Sub": " - ", "Mul": " * ", "Div": " / ", "Pow": "^"}
_FUNCTIONS = frozenset("Exp Log Sqrt Sin Cos Tan Acos Asin Atanh Acosh Sinh Cosh Reciprocal Sigmoid Softplus".split())
_SQUARING = frozenset(
    "ReduceL2 ReduceSumSquare LpNormalization LayerNormalization RMSNormalization InstanceNormalization "
    "GroupNormalization SimplifiedLayerNormalization Normalizer".split()
)


class Explanation(NamedTuple):
    cause: Cause
    evidence: str
    remedy: str
    magnifier: Node | None = None


class Miss(NamedTuple):
    """The element where a kernel is furthest from the correctly rounded result."""

    slot: int
    position: tuple[int, ...]
    got: Any
    ideal: Any
    ulps: float | None


def overflowing(rounding: Rounding) -> Array:
    fmt = rounding.format
    return np.asarray(finite_magnitudes(rounding.values) >= fmt.largest + fmt.spacing(fmt.largest) / 2)


def underflowing(rounding: Rounding) -> Array:
    return np.asarray((finite_magnitudes(rounding.values) < rounding.format.smallest_normal) & inexact(rounding))


@np.errstate(all="ignore")
def inexact(rounding: Rounding) -> Array:
    return np.asarray(distances(rounding.format.round(rounding.values), rounding.values) > 0)


@np.errstate(all="ignore")
def worst_miss(got: list[Value], ideal: list[Value], fmt: Format) -> Miss | None:
    misses = []
    for slot, (a, b) in enumerate(zip(map(as_tensor, got), map(as_tensor, ideal), strict=True)):
        if a.shape != b.shape:
            return Miss(slot, (), f"shape {list(a.shape)}", f"shape {list(b.shape)}", None)
        if a.size:
            apart = ulps(a, b, fmt) if are_real(a, b) else np.asarray(a != b)
            index = unravel(int(apart.argmax()), a.shape)
            if apart[index]:
                misses.append(
                    Miss(slot, index, a.item(index), b.item(index), float(apart[index]) if are_real(a, b) else None)
                )
    return max(misses, key=lambda miss: miss.ulps or np.inf, default=None)


def overflow(rounding: Rounding, path: list[Change], raised: NodeError | None) -> Explanation:
    fmt = rounding.format
    index = unravel(int(finite_magnitudes(rounding.values).argmax()), rounding.values.shape)
    text = f"{_value_at(rounding, index)} is beyond {fmt.name}'s largest value, {number(fmt.largest)}"
    # The first NaN, or else the node where the infinity turns into a wrong finite number.
    ruined = next((change for change in path if change.got != change.got), None)
    finite = next((c for c in path if c.source and c.source.error == np.inf and c.error < np.inf), None)
    after = ruined or finite
    if raised:
        text += f", and {raised}"
    elif after and after.node is rounding.node:
        text += f", and {_formula(after.node, _rounded(after.operands, fmt)) or 'the result'} is NaN"
    elif after:
        text += f". {after.node.name} then gives {' for '.join(told_apart(after.got, after.exact))}"
    remedy = {
        "weight": f"Use a constant that fits, such as {number(np.copysign(1e4, rounding.values[index]))} for a mask, "
        f"or keep this node in {_wider(fmt)}.",
        "input": f"Scale the values down before this node, or keep it in {_wider(fmt)}.",
        "result": f"Keep this node, and those that read its result, in {_wider(fmt)}, or scale its input down.",
    }[rounding.role]
    if rounding.role == "weight" and rounding.values.size > 1 and abs(rounding.values[index]) < 1e8:
        remedy = f"Scale the weight down, or keep this node in {_wider(fmt)}."
    return Explanation("overflow", text + ".", remedy, after.node if after else None)


@np.errstate(all="ignore")
def overflow_inside(node: Node, inputs: list[Value], got: Value, ideal: Value) -> Explanation | None:
    """A kernel that squares its input in float32, where the result itself would fit."""
    if node.op not in _SQUARING or not is_float(inputs[0]):
        return None
    largest = float(finite_magnitudes(inputs[0]).max(initial=0))
    if largest**2 > FLOAT32.largest:
        text = f"The kernel squares {number(largest)}, which is beyond float32's largest value."
        return Explanation("overflow", text, "Divide by the largest magnitude before this node.")
    if largest**2 < FLOAT32.smallest_normal:
        text = f"The kernel squares {number(largest)}, which is below float32's smallest normal value."
        return Explanation("underflow", text, "Divide by the largest magnitude before this node.")
    return None


def underflow(rounding: Rounding, gain: Gain | None, preferred: tuple[int, ...] | None) -> Explanation:
    fmt, lost = rounding.format, underflowing(rounding)
    if preferred is None or not lost[preferred]:
        preferred = unravel(int(np.where(lost, np.abs(widen(rounding.values)), np.inf).argmin()), lost.shape)
    text = (
        f"{_value_at(rounding, preferred)} becomes {number(fmt.round(rounding.values[preferred][None]).item())} in "
        f"{fmt.name}, whose smallest normal value is {number(fmt.smallest_normal)}.{_then(gain)}"
    )
    remedy = f"Scale the values up, or keep this node and the next in {_wider(fmt)}."
    if rounding.role == "weight" and rounding.values.size == 1:
        remedy = (
            f"Raise the constant to {number(fmt.smallest_normal)} or more, or keep this node and the next in "
            f"{_wider(fmt)}."
        )
    elif gain and gain.change.node.op == "Log":
        remedy = "Stay in the log domain: use LogSoftmax, Softplus or ReduceLogSumExp, not the Log of a tiny value."
    return Explanation("underflow", text, remedy, gain.change.node if gain else None)


def quantization(fit: Quantization, is_significant: bool) -> Explanation:
    span = f"{fit.tensor} runs from {number(fit.true_low)} to {number(fit.true_high)}"
    if fit.clipping_loss > 0.5:
        text = f"{span}, and its grid clips {percent(fit.clipped)} of it, at {number(fit.low)} and {number(fit.high)}"
        remedy = "Calibrate on data that covers these values, with minmax, or leave this node in float."
    else:
        text = f"{span}, so its grid's step is {number(fit.step)}, too coarse for its smaller values"
        remedy = "Give values of different sizes their own scales, clip outliers, or leave this node in float."
    text += f" (SQNR {number(fit.sqnr)} dB).{'' if is_significant else _LAST_STRAW}"
    return Explanation("quantization", text, remedy)


def quantized_weights(l2: float, is_significant: bool) -> Explanation:
    return Explanation(
        "quantization",
        f"The grid of its weights is too coarse: the result moves by {percent(l2)} (SQNR {number(decibels(l2))} dB)."
        + ("" if is_significant else _LAST_STRAW),
        "Quantise the weights per channel or in smaller blocks, with more bits, or leave this node in float.",
    )


def kernel(node: Node, miss: Miss, fmt: Format, gain: Gain | None) -> Explanation:
    got, ideal = told_apart(*(x if isinstance(x, float) else str(x) for x in (miss.got, miss.ideal)))
    apart = f", {number(miss.ulps)} ULPs away" if miss.ulps is not None and np.isfinite(miss.ulps) else ""
    later = gain if gain and gain.change.node is not node else None
    return Explanation(
        "kernel",
        f"onnxruntime's {node.op} gives {got} where a correctly rounded one gives {ideal}{apart}.{_then(later)}",
        "The format is not the limit. Write this step with other operators, or report it to onnxruntime with --repro.",
        later.change.node if later else None,
    )


def kernel_raises(node: Node, reason: str) -> Explanation:
    text = f"onnxruntime's {node.op} refuses inputs that the operator allows: {reason}"
    return Explanation("kernel", text, "Write this step with other operators, or report it to onnxruntime.")


def long_sum(node: Node, terms: int, miss: Miss) -> Explanation:
    got, ideal = told_apart(miss.got, miss.ideal)
    return Explanation(
        "absorption",
        f"{node.op} adds {terms:,} terms to a growing float32 total, which drops their last digits: {got} for "
        f"{ideal}, {number(miss.ulps or 0)} ULPs away.",
        "Sum in two stages (reshape, then reduce twice), or in float64.",
    )


def discontinuity(flip: Change, fmt: Format, roundings: list[Rounding], raised: NodeError | None) -> Explanation:
    got, exact = told_apart(*(x if isinstance(x, float) else str(x) for x in (flip.got, flip.exact)))
    place = f" at {list(flip.index)}" if flip.index else ""
    text = f"After rounding to {fmt.name}, {flip.node.name} ({flip.node.op}) gives {got} instead of {exact}{place}"
    moved = [told_apart(new, old) for new, old in flip.operands if new != old]
    if moved:
        text += f", as it reads {moved[0][0]} for {moved[0][1]}"
    if raised:
        text += f". Then {raised}"
    remedy = f"Keep the values that decide this in {_wider(fmt)} or in integers, or accept ties going either way."
    return Explanation("discontinuity", text + ".", remedy, flip.node)


def stopped(raised: NodeError, node: Node) -> Explanation:
    remedy = "Keep the values that this node reads in a wider format or in integers."
    return Explanation("discontinuity", f"After rounding, {raised}.", remedy, node)


def cancellation(found: Cancellation, fmt: Format) -> Explanation:
    node, operands, factor = found
    what = f"{node.name} ({node.op}) sums terms that nearly cancel"
    if len(operands) == 2 and node.op in ("Add", "Sub"):
        (_, a), (_, b) = operands
        shown = told_apart(abs(a), abs(b))
        what = f"{node.name} takes the difference of {shown[0]} and {shown[1]}"
        what += f", where {fmt.name} values are {number(float(fmt.spacing(a)))} apart"
    return Explanation(
        "cancellation",
        f"{what}. That magnifies this node's rounding {_times(factor)}.",
        f"Subtract the common part before anything is rounded, or keep these nodes in {_wider(fmt)}.",
        node,
    )


def absorption(small: float, large: float, fmt: Format, gain: Gain | None) -> Explanation:
    return Explanation(
        "absorption",
        f"{number(small)} is added to {number(large)}, where {fmt.name} values are "
        f"{number(float(fmt.spacing(large)))} apart, so its digits are lost.{_then(gain)}",
        f"Combine the small terms first, or keep the sum in {_wider(fmt)}.",
        gain.change.node if gain else None,
    )


def representation(rounding: Rounding, gain: Gain | None, preferred: tuple[int, ...] | None) -> Explanation:
    fmt, values = rounding.format, rounding.values
    with np.errstate(all="ignore"):
        rounded = fmt.round(values)
        moved = distances(rounded, values)
    index = preferred if preferred is not None and moved[preferred] else unravel(int(moved.argmax()), moved.shape)
    before, after = told_apart(float(values[index]), float(rounded[index]))
    return Explanation(
        "representation",
        f"The {rounding.role} {rounding.tensor} holds {before}, which becomes {after} in {fmt.name}, where values "
        f"are {number(float(fmt.spacing(values[index])))} apart.{_then(gain)}",
        f"Shift or scale these values before they are rounded, or keep this part in {_wider(fmt)}.",
        gain.change.node if gain else None,
    )


def amplification(gain: Gain | None, overall: float, nodes: int, fmt: Format) -> Explanation:
    text = f"An ordinary {fmt.name} rounding grows {_times(overall)} over the next {counted(nodes - 1, 'node')}."
    if gain:
        text = f"This node's {fmt.name} rounding is ordinary.{_then(gain)}"
    remedy = f"Keep the path from here to there in {_wider(fmt)}, or use a better-conditioned formula."
    return Explanation("amplification", text, remedy, gain.change.node if gain else None)


def accumulation(effect: float, whole: float, fmt: Format) -> Explanation:
    text = f"No single node is at fault: ordinary {fmt.name} roundings add up"
    if np.isfinite(whole) and np.isfinite(effect):
        role = "is only the last straw" if effect <= 1 else "is no worse than a rounding must be"
        text += (
            f" to {number(whole, 2)} times the tolerance. This one {role}, and by itself moves the outputs by "
            f"{number(effect, 2)} times the tolerance"
        )
    remedy = f"Loosen the tolerance, or keep more of the model in {_wider(fmt)}. --rank shows which parts add most."
    return Explanation("accumulation", text + ".", remedy)


def _wider(fmt: Format) -> str:
    return "float64" if fmt.fraction_bits >= FLOAT32.fraction_bits else "float32"


def _times(factor: float) -> str:
    return f"{number(float(f'{factor:.2g}'))} times" if np.isfinite(factor) else "without bound"


def _then(gain: Gain | None) -> str:
    if gain is None:
        return ""
    change = gain.change
    got, exact = told_apart(*(x if isinstance(x, float) else str(x) for x in (change.got, change.exact)))
    grows = f"magnifies that {_times(gain.factor)}, and " if np.isfinite(gain.factor) else "then "
    return f" {change.node.name} ({change.node.op}) {grows}gives {got} for {exact}."


def _rounded(operands: Operands, fmt: Format) -> list[float]:
    return [float(fmt.round(np.array(new))) for new, _ in operands]


def _formula(node: Node, operands: list[float]) -> str | None:
    shown = [number(x, 4) for x in operands]
    if node.op in _SYMBOLS and len(shown) == 2:
        return _SYMBOLS[node.op].join(f"({x})" if node.op == "Pow" and x[0] == "-" else x for x in shown)
    return f"{node.op.lower()}({shown[0]})" if node.op in _FUNCTIONS and len(shown) == 1 else None


def _value_at(rounding: Rounding, index: tuple[int, ...]) -> str:
    """Such as `412.3^2 = 169,991` or `The weight value -3.4e38`."""
    value = number(float(rounding.values[index]))
    if rounding.role != "result":
        return f"The {rounding.role} value {value}"
    if rounding.node.op in _SYMBOLS or rounding.node.op in _FUNCTIONS:
        operands = [float(np.broadcast_to(x, rounding.values.shape)[index]) for x in rounding.inputs]
        return f"{_formula(rounding.node, operands)} = {value}"
    return f"The result {value}"
