"""The float64 reference."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..base.numerics.formats import widen
from ..graph.evaluate import Run
from ..graph.load import ModelSource, load_model
from ..graph.model import Model, Values
from ..graph.runtime.kernels import Kernels
from .engine import Reference


class ReferenceRun(NamedTuple):
    outputs: Values
    unchecked: dict[str, str]


def run_reference(source: ModelSource, feeds: Values) -> ReferenceRun:
    return evaluate_reference(load_model(source), feeds)


def evaluate_reference(model: Model, feeds: Values, libraries: Sequence[Path] = ()) -> ReferenceRun:
    reference = Reference(Kernels(model, libraries))
    outputs = Run(model, dict(feeds)).finish(lambda node: reference)
    return ReferenceRun({name: widen(value) for name, value in outputs.items()}, reference.unchecked)
