"""A model in the precision under test, as a file would hold it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from ..base.numerics.formats import Format
from ..graph.convert import Precision, convert
from ..graph.forms import formless_nodes
from ..graph.model import Model
from ..graph.runtime.precision import AsStored, Mixed, Uniform


def _unchanged(model: Model, wide: frozenset[str]) -> Model:
    return model


@dataclass(frozen=True)
class Conversion:
    precision: Precision
    format: Format
    wide: Format
    is_needed: bool
    """False if the model is tested as it is stored."""
    as_stored: Callable[[Model, frozenset[str]], Model] = _unchanged
    """Takes out the nodes that stand for several."""

    def of(
        self,
        model: Model,
        keep: Collection[str] = (),
        narrow_io: Mapping[str, Format] | None = None,
        saturated: Mapping[str, float] | None = None,
    ) -> Model:
        """With the nodes to `keep` wide. `convert` explains the others."""
        stored = self.as_stored(model, frozenset(keep))
        if not (self.is_needed or keep or narrow_io):
            return stored
        # The nodes of an original model come back in their own types.
        has_originals = bool(keep) and stored.types is not model.types
        narrow = self.precision if self.is_needed and not has_originals else AsStored(stored)
        if self.is_needed:
            keep = [*keep, *(node.name for node in formless_nodes(stored, self.format))]
        return convert(stored, Mixed(narrow, Uniform(self.wide), keep), True, narrow_io, saturated)
