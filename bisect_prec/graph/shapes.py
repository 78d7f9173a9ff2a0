"""The shapes that hold for all data, as far as the file and ONNX's inference tell."""

from functools import cached_property

import onnx

from .export import export
from .model import Model, declared_shape

Shape = tuple[int | str | None, ...]


class Shapes:
    def __init__(self, model: Model) -> None:
        self._model = model

    def of(self, tensor: str) -> Shape | None:
        """None if even the rank is unknown."""
        if tensor in self._model.weights:
            return self._model.weights[tensor].shape
        declared = declared_shape(self._model.declared.get(tensor))
        return self._inferred.get(tensor) if declared is None else declared

    @cached_property
    def _inferred(self) -> dict[str, Shape | None]:
        try:
            graphs = [onnx.shape_inference.infer_shapes(export(self._model).proto, data_prop=True).graph]
        except onnx.shape_inference.InferenceError:
            return {}
        for graph in graphs:
            graphs += (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
        values = (value for graph in graphs for value in (*graph.value_info, *graph.output))
        return {value.name: declared_shape(value.type) for value in values}
