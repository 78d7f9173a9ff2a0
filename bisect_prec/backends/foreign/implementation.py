"""What a comparison asks of another implementation."""

from collections.abc import Callable, Collection
from weakref import WeakKeyDictionary

import numpy as np

from ...base.numerics.error import as_tensor
from ...base.numerics.formats import Array, is_float
from ...data.dataset import Batch
from ...errors import InputError
from ...graph.model import Model, Value, Values

Shape = tuple[int, ...]
Shown = Callable[[str, Shape], Array]
"""One batch's tensors, by name and by the shape that the reference has."""


class Implementation:
    """It shows values, and cannot be probed."""

    names: Collection[str]
    """The tensors that it shows, whether the model has them or not."""
    has_known_format = False
    """Whether a narrower format inside it can be ruled out."""

    is_recorded = False
    """Whether it ran earlier, on inputs that we did not give it."""

    def __init__(self, label: str) -> None:
        self.label = label
        self._shown: WeakKeyDictionary[Batch, Shown] = WeakKeyDictionary()
        self.notes: dict[str, None] = {}
        self.layers: dict[str, tuple[str, str]] = {}
        """For a tensor, its own name of the layer that makes it, and the layer's first node."""
        self.was_cut = False
        """Whether it saw the rows in other batches than the reference does."""

    def tensors_of(self, model: Model) -> list[str]:
        return [name for node in model.graph.nodes for name in node.outputs if name and name in self.names]

    def shown(self, batch: Batch, expected: Values) -> Shown:
        """The first call for each batch must come in their order."""
        if batch not in self._shown:
            output, value = next(iter(expected.items()))
            self._shown[batch] = self.show(batch, batch.rows_of(expected), output, as_tensor(value).shape)
        return self._shown[batch]

    def show(self, batch: Batch, rows: int | None, output: str, shape: Shape) -> Shown:
        """Called for each batch in order. If the batch has `rows`, they are the first axis of this output."""
        raise NotImplementedError

    def finish(self) -> None:
        """Called after the last batch."""

    def fitted(self, values: Array, shape: Shape) -> Array:
        """The values in the reference's shape, where theirs can only mean the same. Otherwise as they are."""
        if values.shape == shape or values.size != np.prod(shape):
            return values
        if _squeezed(values.shape) in (_squeezed(shape), (values.size,), (shape[0], values.size // (shape[0] or 1))):
            return values.reshape(shape)
        for source, target, layout in (-1, 1, "last"), (1, -1, "first"):
            if values.ndim > 3 and (moved := np.moveaxis(values, source, target)).shape == shape:
                self.notes[f"Tensors with their channels {layout} were read in the model's layout."] = None
                return moved
        return values


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def read_like(shown: Shown, name: str, reference: Value) -> Array:
    """One of its tensors, as the kind of value that the reference has."""
    reference = as_tensor(reference)
    got = as_tensor(shown(name, reference.shape))
    if reference.dtype.hasobject and got.dtype.kind in "OUS":
        return got.astype(str).astype(object)
    if reference.dtype.hasobject or not (got.dtype.kind in "biuf" or is_float(got)):
        kind = "text" if reference.dtype.hasobject else "numbers"
        raise InputError(f"The other implementation gives {name} as {got.dtype}, and the model has {kind} there.")
    if is_float(reference):
        return got if is_float(got) else got.astype(np.float64)
    with np.errstate(all="ignore"):
        converted = got.astype(reference.dtype)
    return converted if np.array_equal(converted, got) else got
