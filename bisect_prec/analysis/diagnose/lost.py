"""A value that its format cannot hold: the evidence that overflow, underflow and representation share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from ...backends.emulated.engine import Rounding
from ...base.numerics.error import distances
from ...base.numerics.formats import Array
from ...base.phrases import number, told_apart
from ...errors import NodeError
from ...graph.model import Model, Node
from ..wording.causes import formula, pair
from .finding import Changed, Evidence, Finding
from .inquiry import Inquiry
from .ripple import operands_at


@dataclass(frozen=True)
class Lost(Evidence):
    role: Literal["weight", "input", "result"]
    tensor: str
    value: float
    becomes: float
    operands: tuple[float, ...] = ()
    """For the result of an elementwise operator."""
    by_converter: bool = False
    then: Changed | NodeError | None = None

    @classmethod
    def of(cls, at: Inquiry, rounding: Rounding, index: tuple[int, ...], then: Changed | NodeError | None) -> Self:
        value, becomes = float(rounding.values[index]), float(rounding.rounded[index])
        operands = operands_at(at.origin, index, rounding.values.shape) if rounding.role == "result" else ()
        by_converter = becomes != float(rounding.format.round(np.array(value)))
        return cls(rounding.role, rounding.tensor, value, becomes, operands, by_converter, then)

    @property
    def shown_by(self) -> Node | None:
        return self.then.node if isinstance(self.then, Changed) else None

    def continues(self, finding: Finding, earlier: Finding, cured: set[Node], model: Model) -> bool:
        if self.role == "input" and self.tensor not in model.graph.inputs:
            # The cure has moved the rounding on to this reader.
            is_moved = model.producer.get(self.tensor, earlier.node) in cured or finding.node.top is earlier.node.top
            if is_moved and (finding.cause == earlier.cause or not (finding.is_of_range or earlier.is_of_range)):
                return True
        return super().continues(finding, earlier, cured, model)

    def described(self, node: Node) -> str:
        """Such as "300^2 = 90,000"."""
        worked_out = formula(node, self.operands)
        return f"{worked_out} = {number(self.value)}" if worked_out else f"The {self.role} value {number(self.value)}"

    def converter_s_change(self) -> str:
        before, after = told_apart(self.value, self.becomes)
        return f"The converter changed the weight {self.tensor} from {before} to {after}"

    @np.errstate(all="ignore")
    def consequence(self, finding: Finding) -> str:
        later = self.then
        if not isinstance(later, Changed):
            return f" Then {later}." if later else ""
        if later.node is finding.node:
            operands = [float(finding.format.round(np.array(got))) for got, _ in later.operands]
            return f" So {formula(finding.node, operands) or 'the result'} is NaN."
        got, exact = pair(later.got, later.exact)
        return f" {later.node.name} then gives {got} where {exact} is right."


def errors_of(rounding: Rounding) -> Array:
    return distances(rounding.rounded, rounding.values)


def most_harmful(
    at: Inquiry, roundings: list[Rounding], errors: Callable[[Rounding], Array]
) -> tuple[Rounding, tuple[int, ...]]:
    found = [(r, *at.element_that_matters(errors(r), r.slot, r.role == "result")) for r in roundings]
    rounding, index, _ = max(found, key=lambda each: each[2])
    return rounding, index
