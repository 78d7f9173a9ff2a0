"""What is right, node by node."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...graph.evaluate import Engine
from ...graph.model import Model, Node, Weight


@dataclass(frozen=True)
class Oracle:
    """The model itself in float64. Another oracle may compute a stretch of nodes, a segment, in another way."""

    engine: Engine
    model: Model
    """The one whose float64 results are right."""
    weights: Mapping[str, Weight] = field(default_factory=dict)
    """Where it reads other weights than the model has."""

    def inside(self, node: Node) -> Model | None:
        """The model's real nodes, if this one is a segment."""
        return None

    def replaced(self, segment: Node) -> Model:
        """The oracle's own nodes for a segment."""
        raise NotImplementedError

    def opened(self, model: Model, segment: Node) -> Model:
        """The model with the real nodes in the place of a segment."""
        raise NotImplementedError

    def as_stored(self, model: Model, wide: frozenset[str] = frozenset()) -> Model:
        """The model, or a piece of it, as a file can hold it. The `wide` nodes are to keep all their digits."""
        return model
