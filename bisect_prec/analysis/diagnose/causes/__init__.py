"""Why a node's rounding breaks the outputs. Each cause is one file, with its test, evidence, sentence and cure.

A mechanism is blamed only if taking it away takes away most of the node's effect. So an overflow that is
present but harmless does not lead.

To add a cause, write a file with `find(at: Inquiry) -> Finding | None` and a subclass of `Evidence`, and name it below.
"""

from importlib import import_module

import numpy as np

from ....graph.model import Node
from ...locate.bisect import Prober
from ..finding import Finding
from ..inquiry import Inquiry
from . import accumulation

# The first that finds something wins.
_ORDER = (
    "conversion",
    "segment",
    "quantization",
    "inner_cancellation",
    "kernel",
    "overflow",
    "underflow",
    "discontinuity",
    "cancellation",
    "absorption",
    "representation",
    "amplification",
)
_CAUSES = [import_module(f".{name}", __name__) for name in _ORDER]


@np.errstate(all="ignore")  # infinities and NaN are what the causes look at
def diagnose(prober: Prober, node: Node) -> Finding:
    at = Inquiry(prober, node)
    for cause in _CAUSES if at.ripple.origin else ():
        if finding := cause.find(at):
            return finding
    return accumulation.find(at)
