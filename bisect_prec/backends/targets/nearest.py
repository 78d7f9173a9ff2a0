"""Which 16-bit kernel would give a result that some device gave."""

import math
from typing import NamedTuple

import numpy as np

from ...base.numerics.error import distances
from ...base.numerics.formats import Array, Format, is_float
from ...errors import Unsupported
from ...graph.model import Node, Value
from ...reference.formulas import Order
from ..emulated.inside import Inner, Rounded
from .target import Target, shipped


class Nearest(NamedTuple):
    result: Array
    beyond: Inner | None


def nearest_kernel(node: Node, inputs: list[Value], got: Array, fmt: Format, target: Target | None) -> Nearest | None:
    """By the first output, from the inputs as read. Without a target, the known orders of sums are tried."""
    kernels = (each.kernel_for(node, inputs) for each in ([target] if target else shipped()))
    orders = [kernel.order for kernel in kernels if kernel and kernel.order]
    if not target:
        orders += [Order(block=None), Order()]
    found = []
    for order in dict.fromkeys(orders):
        arithmetic = Rounded(fmt, order)
        try:
            found.append(Nearest(arithmetic.run(node, inputs)[0], arithmetic.beyond))
        except Unsupported:
            return None
    return min(found, key=lambda each: apart(each.result, got), default=None)


@np.errstate(all="ignore")
def apart(a: Array, b: Array) -> float:
    """Their L2 distance, where two values that are not finite count as the same, and codes as the same or not."""
    if a.shape != b.shape:
        return math.inf
    if not is_float(a):
        return 0.0 if np.array_equal(a, b) else math.inf
    return float(np.linalg.norm(np.where(np.isfinite(a) | np.isfinite(b), distances(a, b), 0).astype(np.float64)))
