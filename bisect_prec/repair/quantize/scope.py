"""What one scheme can quantise of a model, on the given data."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...graph.model import Model
from .. import wording
from .grids import FLOAT
from .layers import Layer, layers_of
from .parts import Parts
from .recipe import Recipe


@dataclass(frozen=True)
class Scope:
    plain: Recipe
    layers: Sequence[Layer]
    """Those that the data reaches."""
    reach: int
    """The elements of all that the scheme could take."""
    notes: Sequence[str]

    @classmethod
    def of(cls, model: Model, plain: Recipe, parts: Parts) -> "Scope":
        layers = layers_of(model, plain, parts.seen[0].batch.feeds)
        taken, nodes, notes = parts.taken, [node for layer in layers for node in layer.nodes], []
        if untaken := [node for node in nodes if node not in taken]:
            notes.append(wording.on_untaken(untaken))
        if inside := [node for node in nodes if node.parent and node in taken and plain.scheme == "static"]:
            notes.append(wording.on_bodies(inside))
        reach = sum(layer.elements for layer in layers if set(inside).isdisjoint(layer.nodes))
        return cls(plain, [layer for layer in layers if {*untaken, *inside}.isdisjoint(layer.nodes)], reach, notes)

    def elements(self, *operators: str) -> int:
        """Of the layers with these operators, or of all."""
        return sum(layer.elements for layer in self.layers if not operators or layer.nodes[0].op in operators)

    def quantized_elements(self, recipe: Recipe) -> int:
        return sum(layer.elements for layer in self.layers if layer.grid_in(recipe) != FLOAT)
