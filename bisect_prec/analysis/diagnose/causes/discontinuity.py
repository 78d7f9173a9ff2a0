"""Discontinuity: the rounding flips a comparison, an index or a step, and holding that in place cures it."""

from dataclasses import dataclass, replace

import numpy as np

from ....base.phrases import told_apart
from ....base.search.boundary import find_boundary
from ....errors import NodeError
from ....graph.model import Node
from ...wording.causes import named, pair, wider_than
from ..finding import Changed, Evidence, Finding
from ..inquiry import Inquiry


@dataclass(frozen=True)
class Flipped(Evidence):
    flip: Changed | None
    raised: NodeError | None

    @property
    def shown_by(self) -> Node | None:
        return self.flip.node if self.flip else None

    def sentence(self, finding: Finding) -> str:
        flip, opening = self.flip, f"After rounding to {finding.format.name},"
        if flip is None:
            return f"{opening} {self.raised}."
        got, exact = pair(flip.got, flip.exact)
        text = f"{opening} {named(flip.node)} gives {got} instead of {exact}"
        if flip.position:
            text += f" at {list(flip.position)}"
        if moved := next(((a, b) for a, b in flip.operands if a != b), None):
            text += f", as it reads {' for '.join(told_apart(*moved))}"
        return f"{text}. Then {self.raised}." if self.raised else f"{text}."


def find(at: Inquiry) -> Finding | None:
    ripple, flips = at.ripple, list(at.ripple.flips)

    def is_cured_up_to(last: int) -> bool:
        return at.is_cured_by_pinning({key: x for key, x in ripple.unflipped.items() if key[0] in flips[: last + 1]})

    if not (at.effect.fails and (is_cured_up_to(len(flips)) if flips else ripple.raised)):
        return None
    # Of several flips, the one that matters is the one whose pinning brings the cure.
    flip = ripple.flips[flips[find_boundary(is_cured_up_to, -1, len(flips) - 1)[1]]] if flips else None
    if flip and flip.node is at.node:
        flip = flip._replace(operands=tuple((float(at.format.round(np.array(x))), x) for _, x in flip.operands))
    remedy = f"keep the values that decide this in {wider_than(at.format)} or in integers"
    found = at.found("discontinuity", Flipped(flip, ripple.raised), remedy, "accept ties going either way")
    return replace(found, is_fault=at.stands_out)
