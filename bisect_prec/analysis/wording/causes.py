"""A Finding in words, and the phrases that several causes share. Each cause's own sentence is in its file."""

from collections.abc import Sequence
from typing import Any

from ...base.numerics.formats import FLOAT32, TF32, Format
from ...base.phrases import number, percent, told_apart
from ...graph.model import Node
from ..diagnose.finding import Finding, Magnifier

NO_TF32 = "turn TF32 off, with the CUDA provider's option use_tf32=0"
REPORT_IT = "report it to onnxruntime with --repro"
_SYMBOLS = {"Add": " + ", "Sub": " - ", "Mul": " * ", "Div": " / ", "Pow": "^"}


def evidence_of(finding: Finding, share: float | None = None) -> str:
    """`share` is the node's, where it leads the noise."""
    text = finding.evidence.sentence(finding)
    if finding.is_fault:
        return text
    if share is None:
        return f"{text} Many roundings add up, and this node is only the last straw."
    if share > 0.5:
        return f"{text} It makes {percent(share)} of the error."
    return f"{text} Many roundings add up, and it has the largest share of the error."


def remedy_of(finding: Finding) -> str:
    text = ", or ".join(finding.remedies)
    return f"{text[:1].upper()}{text[1:]}."


def wider_than(fmt: Format) -> str:
    return "float64" if fmt.fraction_bits >= FLOAT32.fraction_bits else "float32"


def keep_wide(fmt: Format, nodes: str = "this node, and those that read its result,") -> str:
    return NO_TF32 if fmt is TF32 else f"keep {nodes} in {wider_than(fmt)}"


def keep_path_wide(fmt: Format, node: Node, magnifier: Magnifier | None) -> str:
    there = magnifier.node.name if magnifier and magnifier.node is not node else "the outputs"
    return keep_wide(fmt, f"the nodes from here to {there}")


def magnified(magnifier: Magnifier | None) -> str:
    """A sentence to append."""
    if magnifier is None:
        return ""
    worked_out = formula(magnifier.node, magnifier.operands)
    return (
        f" {named(magnifier.node)} magnifies that {times(magnifier.gain)}{f', in {worked_out}' if worked_out else ''}."
    )


def cancelled(magnifier: Magnifier, fmt: Format | None = None) -> str:
    if len(magnifier.operands) != 2:
        return f"{named(magnifier.node)} sums terms that nearly cancel."
    a, b = map(abs, magnifier.operands)
    apart = f", where {spacing(a, fmt)}" if fmt else ""
    return f"{magnifier.node.name} takes the difference of {' and '.join(told_apart(a, b))}{apart}."


def named(node: Node) -> str:
    return f"{node.name} ({node.op})"


def pair(a: Any, b: Any) -> tuple[str, str]:
    return told_apart(*(x if isinstance(x, float) else str(x) for x in (a, b)))


def spacing(value: float, fmt: Format) -> str:
    return f"{fmt.name} values are {number(float(fmt.spacing(value)))} apart"


def times(factor: float) -> str:
    return f"{number(float(f'{factor:.2g}'))} times" if factor < 1e30 else "without bound"


def formula(node: Node, operands: Sequence[float]) -> str | None:
    """Such as "300^2" or "exp(12)", for an elementwise operator."""
    shown = [told_apart(x, 1.0)[0] if 0 < abs(x - 1) < 1e-3 else number(x, 4) for x in operands]
    if node.op in _SYMBOLS and len(shown) == 2:
        return _SYMBOLS[node.op].join(f"({x})" if node.op == "Pow" and x[0] == "-" else x for x in shown)
    if len(shown) == 1 and len(node.inputs) == 1 and not node.attributes:
        return f"{node.op.lower()}({shown[0]})"
    return None
