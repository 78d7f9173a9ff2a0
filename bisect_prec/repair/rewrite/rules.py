"""The rules in the order that they are tried. A later one gets the faults that the earlier ones leave."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ...graph.model import Node
from ...report import Cause
from .exponentials import guarded_log, log_of_exponentials, log_of_probability, softmax
from .guards import guard, zero_guard
from .masks import mask
from .norms import norm_operator, rescaled_norm, rescaled_root
from .patch import Patch
from .products import scale_first
from .regions import scaled_region
from .statistics import folded_constants, stored_variance
from .variance import two_pass_variance
from .view import View


class Rule(NamedTuple):
    id: str
    match: Callable[[View, Node], Patch | None]
    causes: tuple[Cause, ...]
    is_identity: bool = False
    """It holds for any data. It is tried at every node, and so reaches the repeats that have no fault yet.

    The other rules are only tried at a fault's node.
    """


_RANGE: tuple[Cause, ...] = ("overflow", "underflow")
_ANY: tuple[Cause, ...] = (*_RANGE, "cancellation", "absorption", "amplification", "representation", "kernel")

RULES = (
    Rule("mask", partial(mask, levelled=True), ("overflow",)),
    Rule("mask", mask, ("overflow",)),
    Rule("two_pass_variance", two_pass_variance, _ANY, is_identity=True),
    Rule("log_of_probability", log_of_probability, _ANY, is_identity=True),
    Rule("log_of_exponentials", log_of_exponentials, _ANY, is_identity=True),
    Rule("softmax", softmax, _RANGE, is_identity=True),
    Rule("guarded_log", guarded_log, ("underflow",), is_identity=True),
    Rule("stored_variance", stored_variance, _RANGE, is_identity=True),
    Rule("folded_constants", folded_constants, _RANGE),
    Rule("guard", zero_guard, ("underflow",)),
    Rule("guard", guard, ("underflow",)),
    Rule("norm_operator", norm_operator, _ANY, is_identity=True),
    Rule("rescaled_norm", rescaled_norm, _RANGE, is_identity=True),
    Rule("rescaled_root", rescaled_root, _RANGE, is_identity=True),
    Rule("guard", partial(guard, subnormal=True), ("underflow",)),
    Rule("scale_first", scale_first, ("overflow",), is_identity=True),
    Rule("scaled_region", scaled_region, ("overflow",)),
)
