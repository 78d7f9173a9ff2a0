"""The float64 reference."""

from typing import NamedTuple

from ..graph.evaluate import Run
from ..graph.load import ModelSource, load_model
from ..graph.model import Values
from ..numerics.formats import widen
from ..runtime.kernels import Kernels
from .engine import Reference


class ReferenceRun(NamedTuple):
    outputs: Values
    unchecked: dict[str, str]


def run_reference(source: ModelSource, feeds: Values) -> ReferenceRun:
    model = load_model(source)
    reference = Reference(Kernels(model))
    outputs = Run(model, dict(feeds)).finish(lambda node: reference)
    return ReferenceRun({name: widen(value) for name, value in outputs.items()}, reference.unchecked)
