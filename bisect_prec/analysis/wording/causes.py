"""A Finding in words: the numbers that show it, and what to change."""

from collections.abc import Sequence
from typing import Any, assert_never

import numpy as np

from ...base.numerics.formats import FLOAT32, Format
from ...base.phrases import instead_of, listed, number, percent, relative, told_apart
from ...errors import NodeError
from ...graph.model import Node
from ..diagnose import finding as data
from ..diagnose.finding import Changed, Finding, Lost, Remedy

_SYMBOLS = {"Add": " + ", "Sub": " - ", "Mul": " * ", "Div": " / ", "Pow": "^"}
_REMEDIES: dict[Remedy, str] = {
    "widen": "keep this node, and those that read its result, in {wider}",
    "widen_path": "keep the nodes from here to {there} in {wider}",
    "scale_down": "scale these values down",
    "scale_up": "scale these values up",
    "fit_mask": "use a constant that fits, such as -10,000 for a mask",
    "raise_constant": "raise the constant to {normal} or more",
    "log_domain": "stay in the log domain: use LogSoftmax, Softplus or ReduceLogSumExp, not the Log of a tiny value",
    "normalise_first": "divide by the largest magnitude before this node",
    "recalibrate": "calibrate with minmax on data like this{seen}",
    "split_scales": "give the large channels their own scales, by splitting the tensor or scaling them down{seen}",
    "finer_weights": "quantise its weights per channel, in 8 bits{seen}",
    "smaller_mask": "use a mask constant of {mask} and calibrate again{seen}",
    "single_rows": "run one row at a time{seen}",
    "more_bits": "quantise this tensor in 16 bits{seen}",
    "widen_kernel": "keep this node in float32",
    "no_tf32": "turn TF32 off, with the CUDA provider's option use_tf32=0",
    "reduce_range": "quantise with reduce_range=True, as this processor adds pairs of int8 products in 16 bits",
    "float_activations": "set accuracy_level to 1, which keeps its input in float32",
    "leave_in_float": "leave this node in float",
    "other_operators": "write this step with other operators",
    "report": "report it to onnxruntime with --repro",
    "sum_in_stages": "sum in two stages (reshape, then reduce twice), or in float64",
    "integers": "keep the values that decide this in {wider} or in integers",
    "accept_ties": "accept ties going either way",
    "subtract_first": "subtract the common part before anything is rounded",
    "small_terms_first": "combine the small terms first",
    "shift": "shift or scale these values before they are rounded",
    "reformulate": "use a better-conditioned formula",
    "convert_again": "convert the model again without changing this part",
    "loosen": "loosen the tolerance",
    "widen_leaders": "keep the nodes with the largest shares in {wider}",
    "disable_optimizers": "create the session with disabled_optimizers={optimizers}, which cures it",
    "lower_optimization": "lower --opt-level, change the provider's precision options",
}


def remedy_of(finding: Finding) -> str:
    fmt, evidence = finding.format, finding.evidence
    text = ", or ".join(_REMEDIES[remedy] for remedy in finding.remedies).format(
        wider="float64" if fmt.fraction_bits >= FLOAT32.fraction_bits else "float32",
        there=finding.shown_by.name if finding.shown_by else "the outputs",
        seen=_seen(evidence),
        mask=number(evidence.mask or 0) if isinstance(evidence, data.Coarse) else "",
        normal=number(fmt.smallest_normal * 1.001),
        optimizers=list(evidence.optimizers) if isinstance(evidence, data.Fusion) else [],
    )
    return f"{text[:1].upper()}{text[1:]}."


def _seen(evidence: data.Evidence) -> str:
    if not isinstance(evidence, data.Coarse | data.CoarseWeight) or evidence.after is None:
        return ""
    return f" (tried: the outputs' error from it falls from {relative(evidence.before)} to {relative(evidence.after)})"


def evidence_of(finding: Finding, share: float | None = None) -> str:
    """`share` is the node's, where it leads the noise."""
    text = _evidence(finding) + _magnified(finding)
    if finding.is_fault:
        return text
    if share is None:
        return f"{text} Many roundings add up, and this node is only the last straw."
    if share > 0.5:
        return f"{text} It makes {percent(share)} of the squared error."
    return f"{text} Many roundings add up. This one has the largest share, {percent(share)} of the squared error."


def _evidence(finding: Finding) -> str:
    node, fmt = finding.node, finding.format
    match finding.evidence:
        case Lost() as lost:
            return _lost(finding, lost) + _then(lost.then, node, fmt)
        case data.Inside(beyond, got, ideal):
            why = "its squares underflow" if finding.cause == "underflow" else "its totals drop the small terms' digits"
            why = f"its {beyond.means} of {number(beyond.value)} overflows" if beyond else why
            return f"Its kernel works in {fmt.name}, where {why}, so it gives {instead_of(got, ideal)}."
        case data.Squared(value):
            limit = "beyond float32's largest" if value > 1 else "below float32's smallest normal"
            return f"The kernel squares {number(value)}, which is {limit} value."
        case data.Miss(got, ideal, ulps, terms):
            got, ideal = _pair(got, ideal)
            apart = f", {number(ulps)} ULPs away" if ulps is not None and np.isfinite(ulps) else ""
            if terms:
                adds = f"{node.op} adds {terms:,} terms to a growing float32 total"
                return f"{adds}, which drops their last digits: {got} for {ideal}{apart}."
            return f"onnxruntime's {node.op} gives {got} where a correctly rounded one gives {ideal}{apart}."
        case NodeError(reason=reason):
            return f"onnxruntime's {node.op} refuses inputs that the operator allows: {reason}"
        case data.Coarse() as coarse:
            return _grid(coarse)
        case data.CoarseWeight(tensor, largest, typical, l2):
            sizes = f"{tensor} reaches {number(largest)}, with a median size of {number(typical)}"
            return f"The grid of its weights is too coarse: {sizes}. That alone moves its result by {relative(l2)}."
        case data.Biased(tensor, got, right):
            return f"Its bias {tensor} did not fit its grid: on an input of zeros, it gives {instead_of(got, right)}."
        case data.Absorbed(small, large):
            return f"{number(small)} is added to {number(large)}, where {_spacing(large, fmt)}, so its digits are lost."
        case data.Flipped(None, raised):
            return f"After rounding to {fmt.name}, {raised}."
        case data.Flipped(Changed() as flip, raised):
            got, exact = _pair(flip.got, flip.exact)
            place = f" at {list(flip.position)}" if flip.position else ""
            moved = [f", as it reads {' for '.join(told_apart(a, b))}" for a, b in flip.operands if a != b][:1]
            text = f"After rounding to {fmt.name}, {_named(flip.node)} gives {got} instead of {exact}{place}"
            return f"{text}{''.join(moved)}{f'. Then {raised}' if raised else ''}."
        case data.Grown(roundings):
            return _grown(finding, roundings)
        case data.Replaced(l2, nodes):
            return f"The converter replaced it by {listed(nodes)}, which even in float64 is off by {relative(l2)}."
        case data.Fusion(deployed, node_by_node, _):
            became = f"{node.op} becomes {finding.fused_into}, and the" if finding.fused_into else "The"
            result = (
                f"raises ({deployed.reason})"
                if isinstance(deployed, NodeError)
                else f"is {number(deployed, 2)} times over the tolerance"
            )
            alone = f"Node by node, it uses {percent(node_by_node)} of the tolerance."
            return f"{became} prefix that ends here {result}. {alone}"
        case data.Ordinary() | data.Unopened() | data.Flipped():
            return f"Its {fmt.name} rounding is ordinary."
        case unknown:
            assert_never(unknown)


def _lost(finding: Finding, lost: Lost) -> str:
    fmt, value = finding.format, number(lost.value)
    formula = _formula(finding.node, lost.operands)
    what = f"{formula} = {value}" if formula else f"The {lost.role} value {value}"
    if lost.by_converter:
        before, after = told_apart(lost.value, lost.becomes)
        why = {"overflow": f", as {fmt.name} ends at {number(fmt.largest)}"}.get(finding.cause, "")
        return f"The converter changed the weight {lost.tensor} from {before} to {after}{why}."
    if finding.cause == "overflow":
        what = f"The weight {lost.tensor} holds {value}, which" if lost.role == "weight" else what
        return f"{what} is beyond {fmt.name}'s largest value, {number(fmt.largest)}."
    if finding.cause == "underflow":
        normal = number(fmt.smallest_normal)
        return f"{what} becomes {number(lost.becomes)} in {fmt.name}, whose smallest normal value is {normal}."
    before, after = told_apart(lost.value, lost.becomes)
    return f"The {lost.role} {lost.tensor} holds {before}, which becomes {after}, as {_spacing(lost.value, fmt)} there."


@np.errstate(all="ignore")
def _then(later: Changed | NodeError | None, node: Node, fmt: Format) -> str:
    if not isinstance(later, Changed):
        return f" Then {later}." if later else ""
    if later.node is node:
        operands = [float(fmt.round(np.array(got))) for got, _ in later.operands]
        return f" So {_formula(node, operands) or 'the result'} is NaN."
    got, exact = _pair(later.got, later.exact)
    return f" {later.node.name} then gives {got} where {exact} is right."


def _grown(finding: Finding, roundings: float) -> str:
    fmt, magnifier = finding.format, finding.magnifier
    if magnifier is None:
        return f"One ordinary {fmt.name} rounding grows {_times(roundings)} on its way to the outputs, at no one node."
    if finding.cause == "amplification":
        return f"This node's {fmt.name} rounding is ordinary."
    if len(magnifier.operands) != 2:
        return f"{_named(magnifier.node)} sums terms that nearly cancel."
    a, b = map(abs, magnifier.operands)
    return f"{magnifier.node.name} takes the difference of {' and '.join(told_apart(a, b))}, where {_spacing(a, fmt)}."


def _magnified(finding: Finding) -> str:
    if not (magnifier := finding.magnifier):
        return ""
    if finding.cause == "cancellation":
        return f" That magnifies this node's rounding {_times(magnifier.gain)}."
    formula = _formula(magnifier.node, magnifier.operands)
    return f" {_named(magnifier.node)} magnifies that {_times(magnifier.gain)}{f', in {formula}' if formula else ''}."


def _grid(coarse: data.Coarse) -> str:
    fit = coarse.fit
    span = f"The {coarse.role} {fit.tensor} runs from {number(fit.true_low)} to {number(fit.true_high)}"
    step = f"is {number(fit.step)}, beside a median size of {number(coarse.typical)}"
    if coarse.is_requested:
        return f"accuracy_level=4 asks for int8 activations. {span}, and the step of its worst block {step}."
    if coarse.mask:
        return f"{span}. That mask constant stretches its grid, whose step {step} for the other values."
    if coarse.row is not None:
        return f"{span}. All rows share one scale, and row {coarse.row:,} stretches it: the step {step}."
    if fit.clipping_loss > 0.5:
        return f"{span}, and its grid clips {percent(fit.clipped)} of it, at {number(fit.low)} and {number(fit.high)}."
    return f"{span}, and its grid's step {step}."


def _named(node: Node) -> str:
    return f"{node.name} ({node.op})"


def _pair(a: Any, b: Any) -> tuple[str, str]:
    return told_apart(*(x if isinstance(x, float) else str(x) for x in (a, b)))


def _spacing(value: float, fmt: Format) -> str:
    return f"{fmt.name} values are {number(float(fmt.spacing(value)))} apart"


def _times(factor: float) -> str:
    return f"{number(float(f'{factor:.2g}'))} times" if factor < 1e30 else "without bound"


def _formula(node: Node, operands: Sequence[float]) -> str | None:
    shown = [told_apart(x, 1.0)[0] if 0 < abs(x - 1) < 1e-3 else number(x, 4) for x in operands]
    if node.op in _SYMBOLS and len(shown) == 2:
        return _SYMBOLS[node.op].join(f"({x})" if node.op == "Pow" and x[0] == "-" else x for x in shown)
    return (
        f"{node.op.lower()}({shown[0]})" if len(shown) == 1 and len(node.inputs) == 1 and not node.attributes else None
    )
