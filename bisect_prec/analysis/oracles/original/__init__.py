"""A converted model beside its original, which is the reference.

A node that is its original's twin stays itself, and the reference runs it on the original's weights. What
the converter replaced becomes a segment: one node, named after the original's, that each side runs from its
own graph. A guilty segment is opened to find the real node inside.
"""

from dataclasses import replace

from ....backends.backend import Backend
from ....base.phrases import listed
from ....graph.model import Model, Values
from ....graph.runtime.kernels import Kernels
from ....reference.engine import Reference
from .engine import Paired
from .match import match
from .oracle import Original


def beside(backend: Backend, original: Model, feeds: Values) -> tuple[Backend, Original]:
    ours = backend.emulation.reference
    theirs = Reference(Kernels(original, ours.kernels.libraries), ours.seed)
    theirs.unchecked = ours.unchecked
    pairing = match(ours, theirs, feeds)
    total = sum(bool(name) for node in original.nodes for name in node.outputs)
    matched = "all" if pairing.matched == total else f"{pairing.matched:,}"
    caveats = [f"This model has {matched} of the original's {total:,} tensors, and each was compared."]
    if pairing.segments:
        caveats[0] += " The converter's own nodes go by the name of the node that they replace."
    if missing := [name for name in backend.model.graph.outputs if name not in pairing.model.graph.outputs]:
        caveats.append(f"Not compared, as the reference model has no such output: {listed(missing)}.")
    emulation = Paired(backend.emulation, theirs, pairing)
    oracle = Original(engine=emulation.truth, model=original, weights=pairing.weights, pairing=pairing)
    facts, conversion = (
        replace(backend.facts, caveats=tuple(caveats)),
        replace(backend.conversion, as_stored=oracle.as_stored),
    )
    return replace(backend, model=pairing.model, emulation=emulation, facts=facts, conversion=conversion), oracle
