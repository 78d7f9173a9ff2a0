"""Seeded random inputs, for a run without data."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx

from ..base.numerics.formats import Array
from ..base.phrases import listed, number, shape_text
from ..errors import InputError
from ..graph.limits import check_elements
from ..graph.model import Model, Values, declared_shape
from ..graph.types import FORMAT_OF_TYPE

# Safe for logarithms, masks and indices alike.
_DEFAULT_RANGE = (0.0, 1.0)
_FREE_BATCH, _FREE_DIMENSION = 1, 16


class InputSpace:
    """The shape and the range of each input."""

    def __init__(
        self, model: Model, shapes: Mapping[str, Sequence[int]], ranges: Mapping[str, Sequence[float]]
    ) -> None:
        self.model = model
        inputs = model.graph.inputs
        if unknown := [name for name in (*shapes, *ranges) if name and name not in inputs]:
            raise InputError(f"The model has no input {unknown[0]}. It has {listed(inputs, 12)}.")
        if "" in shapes and len(inputs) != 1:
            raise InputError("Name the input that each shape is for, as in --input-shapes x:[1,3].")
        given = {name or inputs[0]: tuple(shape) for name, shape in shapes.items()}
        sizes = {
            dim: size
            for name, shape in given.items()
            for dim, size in zip(declared_shape(model.declared.get(name)) or (), shape, strict=False)
            if isinstance(dim, str)
        }
        self.shapes = {name: given[name] if name in given else self._shape(name, sizes) for name in inputs}
        self.ranges = {name: tuple(ranges.get(name) or ranges.get("") or _DEFAULT_RANGE) for name in inputs}
        for name in inputs:
            self._check(name)

    def _shape(self, name: str, sizes: Mapping[str, int]) -> tuple[int, ...]:
        shape = declared_shape(self.model.declared.get(name))
        if shape is None:
            raise InputError(f"The input {name} has no known shape. Give data, or --input-shapes {name}:[1,3].")
        return tuple(
            dim
            if isinstance(dim, int)
            else sizes.get(dim or "", _FREE_DIMENSION if axis or len(shape) == 1 else _FREE_BATCH)
            for axis, dim in enumerate(shape)
        )

    def _check(self, name: str) -> None:
        if self.model.types[name] not in set(onnx.helper.get_all_tensor_dtypes()) - {onnx.TensorProto.STRING}:
            raise InputError(f"The input {name} is not numeric, and cannot be generated. Give a data file.")
        if any(size < 0 for size in self.shapes[name]):
            raise InputError(f"The shape for {name} has a negative size. Write it as in {name}:[1,3].")
        check_elements(math.prod(self.shapes[name]), self.model.limits, f"The input {name}")
        bounds = self.ranges[name]
        usable = len(bounds) == 2 and 0 <= bounds[1] - bounds[0] < math.inf
        if not (usable and (self.is_real(name) or -(2**62) < math.ceil(bounds[0]) <= bounds[1] < 2**62)):
            raise InputError(f"The range for {name} holds no value. Write it as in --val-range {name}:[-1,1].")

    def is_real(self, name: str) -> bool:
        return self.model.types[name] in FORMAT_OF_TYPE

    def draw(self, seed: int) -> Values:
        rng = np.random.default_rng(seed)
        feeds = {}
        for name, shape in self.shapes.items():
            low, high = self.ranges[name]
            values: Array
            if self.is_real(name):
                values = rng.uniform(low, high, shape)
            else:
                values = rng.integers(math.ceil(low), math.floor(high), shape, endpoint=True)
            feeds[name] = np.asarray(values, onnx.helper.tensor_dtype_to_np_dtype(self.model.types[name]))
        return feeds

    def describe(self) -> str:
        parts = [
            f"{name} {shape_text(shape)} from {' to '.join(map(number, self.ranges[name]))}"
            for name, shape in self.shapes.items()
        ]
        return listed(parts)
