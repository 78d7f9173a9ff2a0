"""Overflow: a value is beyond the format's largest, and a format without that limit cures it."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ....backends.emulated.engine import Rounding, Variant
from ....base import thresholds
from ....base.numerics.error import finite_magnitudes, finite_range, unravel
from ....base.numerics.formats import is_float
from ....base.phrases import number
from ....graph.model import Model, Node
from ...wording.causes import keep_wide
from ..cure import Cure, Results, extreme_of, site_of, with_readers
from ..finding import Finding
from ..inquiry import Inquiry
from ..lost import Lost


class Overflowed(Lost):
    def sentence(self, finding: Finding) -> str:
        name, largest = finding.format.name, number(finding.format.largest)
        is_beyond = f"is beyond {name}'s largest value, {largest}."
        if self.by_converter:
            text = f"{self.converter_s_change()}, as {name} ends at {largest}."
        elif self.role == "weight":
            text = f"The weight {self.tensor} holds {number(self.value)}, which {is_beyond}"
        else:
            text = f"{self.described(finding.node)} {is_beyond}"
        return text + self.consequence(finding)

    def cure(self, finding: Finding, model: Model, results: Results) -> Cure:
        def is_beyond(node: Node) -> bool:
            return abs(extreme_of(results[node.name])) > finding.format.largest

        return {Variant.NO_OVERFLOW: with_readers(finding.node, model, is_beyond)}

    def repeats(self, finding: Finding, model: Model, results: Results) -> Iterator[Finding]:
        """Those whose result, or whose weight, is beyond the format in float64 too."""
        if self.role == "input":
            return
        site = site_of(results[finding.node.name])
        for node in model.nodes:
            result = results[node.name]
            if node is finding.node or site_of(result) != site:
                continue
            tensor, value = (
                _extreme_weight(node, model) if self.role == "weight" else (node.outputs[0], extreme_of(result))
            )
            if abs(value) > finding.format.largest:
                evidence = Overflowed(self.role, tensor, value, self.becomes)
                yield replace(finding, node=node, evidence=evidence, iteration=result.iteration)

    def suspects(self, finding: Finding, model: Model, results: Results) -> Iterator[Node]:
        """Those with a result or a constant beyond the format. A mask that is only handed on does no harm."""
        largest = finding.format.largest
        for node in (node for node in model.nodes if node.index > finding.node.index):
            value = extreme_of(results[node.name])
            has_constant = any(
                math.prod(model.weights[name].shape) == 1 for name in node.inputs if name in model.weights
            )
            is_beyond = abs(value) > largest and value > -thresholds.MASK_CONSTANT
            if is_beyond or (has_constant and abs(_extreme_weight(node, model)[1]) > largest):
                yield node


def find(at: Inquiry) -> Finding | None:
    rounding = next(filter(_overflows, at.roundings), None)
    if not (rounding and at.effect.fails and at.is_cured_by(Variant.NO_OVERFLOW)):
        return None
    ripple, index = at.ripple, unravel(int(finite_magnitudes(rounding.values).argmax()), rounding.values.shape)
    then = ripple.raised or (ripple.first_nan[0] if ripple.first_nan else ripple.first_swallow)
    lost = Overflowed.of(at, rounding, index, then)
    is_mask = lost.role == "weight" and lost.value <= -thresholds.MASK_CONSTANT
    remedy = "use a constant that fits, such as -10,000 for a mask" if is_mask else "scale these values down"
    return at.found("overflow", lost, remedy, keep_wide(at.format))


def _overflows(rounding: Rounding) -> bool:
    fmt = rounding.format
    return bool(np.any(finite_magnitudes(rounding.values) >= fmt.largest + fmt.spacing(fmt.largest) / 2))


def _extreme_weight(node: Node, model: Model) -> tuple[str, float]:
    weights = {name: model.weights[name].read() for name in node.inputs if name in model.weights}
    ends = ((name, end) for name, x in weights.items() if is_float(x) for end in finite_range(x))
    return max(ends, key=lambda pair: abs(pair[1]), default=("", 0.0))
