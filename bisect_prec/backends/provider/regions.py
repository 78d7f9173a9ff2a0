"""Some nodes of a model as a model that a provider can open."""

from collections.abc import Collection
from dataclasses import replace

from onnx import helper

from ...graph.export import Exported, export
from ...graph.model import Graph, Model, Values
from ..conversion import Conversion

Ranks = tuple[int | None, ...]
"""Of a region's inputs. None is for a value that is no tensor."""


def ranks_of(region: Graph, inputs: Values) -> Ranks:
    return tuple(getattr(inputs[name], "ndim", None) for name in region.inputs)


def exported(model: Model, region: Graph, ranks: Ranks, conversion: Conversion, keep: Collection[str]) -> Exported:
    """Its only outputs are the region's, so that the fusions inside it survive.

    A tensor at a cut has free sizes, so that one session serves every batch and step.
    """
    declared = dict(model.declared)
    for name, rank in zip(region.inputs, ranks, strict=True):
        if name not in model.graph.inputs or name not in declared:
            tensor = helper.make_tensor_type_proto(model.types[name], None if rank is None else [None] * rank)
            declared[name] = helper.make_sequence_type_proto(tensor) if rank is None else tensor
    weights = model.weights
    if not weights.keys().isdisjoint(region.inputs):
        weights = {name: weight for name, weight in weights.items() if name not in region.inputs}
    piece = replace(model, graph=region, weights=weights, declared=declared, path=None, overridable=())
    return export(conversion.of(piece, keep))
