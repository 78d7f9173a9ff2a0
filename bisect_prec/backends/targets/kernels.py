"""Single nodes as a target computes them, and what the user must hear about that."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from ...base.numerics.formats import is_float
from ...base.phrases import listed
from ...errors import Unsupported
from ...graph.model import Node, Value
from ...reference.formulas import formula_of
from ...reference.registry import has_trait, operator_of
from ..emulated.inside import EXACT_UP_TO, Inner, Rounded, flushed
from .target import Gap, Target

Reader = Callable[[Node, list[Value]], list[Value]]
"""Gives a node's inputs as it reads them."""

# These have sums or several steps, and neither a formula nor a trait that says so.
_COMPOUND = frozenset(
    "AffineGrid CDist CausalConvWithState Col2Im CumProd DeformConv EmbedLayerNormalization GRU GlobalLpPool "
    "GridSample Inverse LRN LSTM LinearAttention LpPool NegativeLogLikelihoodLoss RNN ReduceProd RoiAlign "
    "SoftmaxCrossEntropyLoss".split()
)


def has_inside(node: Node) -> bool:
    """Whether a kernel for it holds values between steps, so that their format matters."""
    if formula_of(node) or node.op in _COMPOUND or operator_of(node) is None:
        return True
    if node.op in ("Resize", "Upsample"):
        return bool(node.attributes.get("mode", "nearest") != "nearest")
    if node.op.startswith("Scatter"):
        return node.attributes.get("reduction") in ("add", "mul")
    return has_trait(node, "squares") or (has_trait(node, "sums") and not has_trait(node, "adds"))


class TargetKernels:
    def __init__(self, target: Target) -> None:
        self.target, self.exact_up_to = target, EXACT_UP_TO
        self._unknown: dict[str, None] = {}
        self._without_formula: dict[str, None] = {}
        self._gaps: dict[str, tuple[Node, Gap]] = {}

    def arithmetic(self, node: Node, inputs: list[Value]) -> Rounded | None:
        """None unless the node's kernel is known to work in 16 bits."""
        gap, kernel = self.target.gap_for(node, inputs), self.target.kernel_for(node, inputs)
        if not (kernel and kernel.order) or (gap and gap.effect == "runs on the CPU"):
            return None
        return Rounded(self.target.format, kernel.order, self.target.flushes, self.exact_up_to)

    def run(
        self, node: Node, inputs: list[Value], read: Reader, in_float32: Callable[[list[Value]], list[Value]]
    ) -> list[Value]:
        """The results may still need rounding."""
        if gap := self.target.gap_for(node, inputs):
            self._gaps[node.name] = node, gap
            if gap.effect == "raises":
                raise ValueError(f"{self.target.name} cannot run it in {self.target.precision}. {gap.note}".strip())
            if gap.effect == "runs on the CPU":
                return in_float32(inputs)
        if self.target.flushes:
            inputs = self._flushed(read(node, inputs))
        if arithmetic := self.arithmetic(node, inputs):
            try:
                return arithmetic.run(node, read(node, inputs))
            except Unsupported:
                self._without_formula[node.op] = None
        elif has_inside(node) and not self.target.kernel_for(node, inputs):
            self._unknown[node.op] = None
        return self._flushed(in_float32(inputs))

    def beyond(self, node: Node, inputs: list[Value]) -> Inner | None:
        """The first value inside the node's kernel that leaves the format."""
        arithmetic = self.arithmetic(node, inputs) if inputs and is_float(inputs[0]) else None
        if not arithmetic:
            return None
        with contextlib.suppress(Unsupported):
            arithmetic.run(node, inputs)
        return arithmetic.beyond

    def _flushed(self, values: list[Value]) -> list[Value]:
        if not self.target.flushes:
            return values
        return [flushed(x, self.target.format) if is_float(x) and np.size(x) else x for x in values]

    def caveats(self) -> Iterator[str]:
        name, is_device = self.target.name, self.target.is_device
        if not is_device and (ops := [*self._unknown, *self._without_formula]):
            yield f"--accumulate has no formula for {listed(ops, 12)}, which still works in float32 inside."
        if is_device and self._unknown:
            yield f"What {name} does inside {listed(list(self._unknown), 12)} is not known. It ran in float32 here."
        if is_device and self._without_formula:
            yield (
                f"{name} works in {self.target.precision} inside {listed(list(self._without_formula), 12)}, and there "
                "is no formula to emulate that. It ran in float32 here."
            )
        if on_cpu := {node.op: None for node, gap in self._gaps.values() if gap.effect == "runs on the CPU"}:
            yield f"{name} has no kernel for {listed(list(on_cpu), 12)} in this form, and leaves it to the CPU."
        if wrong := [(node, gap) for node, gap in self._gaps.values() if gap.effect == "is wrong"]:
            yield on_wrong_kernel(name, [node.name for node, _ in wrong], wrong[0][1].note)


def on_wrong_kernel(target: str, nodes: list[str], note: str) -> str:
    text = f"{target}'s kernel for {listed(nodes, 1)} gave wrong results when it was measured."
    return " ".join(filter(None, [text, note, "That is not emulated, so test on the device with --provider."]))
