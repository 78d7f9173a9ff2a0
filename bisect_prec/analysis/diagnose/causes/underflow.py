"""Underflow: a value is under the format's smallest normal one, and a format without that limit cures it."""

import numpy as np

from ....backends.emulated.engine import Rounding, Variant
from ....base.numerics.error import finite_magnitudes
from ....base.numerics.formats import Array
from ....base.phrases import number
from ....graph.model import Model
from ...wording.causes import keep_wide
from ..cure import Cure, Results, path_to
from ..finding import Finding
from ..inquiry import Inquiry
from ..lost import Lost, errors_of, most_harmful

_LOG_DOMAIN = "stay in the log domain: use LogSoftmax, Softplus or ReduceLogSumExp, not the Log of a tiny value"


class Underflowed(Lost):
    def sentence(self, finding: Finding) -> str:
        fmt = finding.format
        if self.by_converter:
            return f"{self.converter_s_change()}.{self.consequence(finding)}"
        return (
            f"{self.described(finding.node)} becomes {number(self.becomes)} in {fmt.name}, "
            f"whose smallest normal value is {number(fmt.smallest_normal)}.{self.consequence(finding)}"
        )

    def cure(self, finding: Finding, model: Model, results: Results) -> Cure:
        return {Variant.NO_UNDERFLOW: path_to(finding.shown_by, finding.node, model)}


def find(at: Inquiry) -> Finding | None:
    candidates = [rounding for rounding in at.roundings if _errors_below(rounding).any()]
    if not (candidates and at.effect.fails and at.is_cured_by(Variant.NO_OVERFLOW | Variant.NO_UNDERFLOW)):
        return None
    rounding, index = most_harmful(at, candidates, _errors_below)
    nan = at.ripple.first_nan
    lost = Underflowed.of(at, rounding, index, nan[0] if nan else None)
    if rounding.role == "weight" and rounding.values.size == 1:
        remedy = f"raise the constant to {number(at.format.smallest_normal * 1.001)} or more"
    elif any(reader.op == "Log" for reader in at.case.model.consumers.get(rounding.tensor, ())):
        return at.found("underflow", lost, _LOG_DOMAIN)
    else:
        remedy = "scale these values up"
    return at.found("underflow", lost, remedy, keep_wide(at.format))


def _errors_below(rounding: Rounding) -> Array:
    return np.where(finite_magnitudes(rounding.values) < rounding.format.smallest_normal, errors_of(rounding), 0)
