"""What a comparison asks of another implementation."""

from collections.abc import Callable, Collection

import numpy as np
import onnx

from ...data.dataset import Batch
from ...graph.model import Model, Values
from ...numerics.formats import Array, is_float

Shape = tuple[int, ...]
Shown = Callable[[str, Shape], Array]
"""One batch's tensors, by name and by the shape that the reference has."""


class Foreign:
    """It shows values, and cannot be probed."""

    names: Collection[str]
    """The tensors that it shows, whether the model has them or not."""
    has_known_format = False
    """Whether a narrower format inside it can be ruled out."""

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}
        self.layers: dict[str, tuple[str, str]] = {}
        """For a tensor, its own name of the layer that makes it, and the layer's first node."""
        self.was_cut = False
        """Whether it saw the rows in other batches than the reference does."""

    def show(self, batch: Batch, rows: int | None, output: str, shape: Shape) -> Shown:
        """Called for each batch in order. If the batch has `rows`, they are the first axis of this output."""
        raise NotImplementedError

    def check_finished(self) -> None:
        """Called after the last batch."""

    def close(self) -> None:
        """Release what it holds."""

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


def as_declared(feeds: Values, model: Model) -> Values:
    """Copies of the inputs, in the model's own float types."""

    def convert(name: str, value: Array) -> Array:
        with np.errstate(over="ignore"):
            return np.array(value, onnx.helper.tensor_dtype_to_np_dtype(model.types[name]) if is_float(value) else None)

    return {name: convert(name, x) if isinstance(x, np.ndarray) else x for name, x in feeds.items()}
