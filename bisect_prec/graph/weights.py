"""Stored tensors to weights, with external data read lazily and only from the model's folder."""

import math
import os
import weakref
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, SparseTensorProto, TensorProto

from ..base.numerics.formats import Array
from ..errors import InputError
from .embedded import place_in_file
from .limits import Limits, check_tensor
from .mapping import array_in_file
from .model import Weight

# Types that ONNX packs several to a byte, by their width in bits.
_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}
# Opening the file again would cost far more than such a weight's arithmetic.
_HELD_BYTES = 8 << 10


class WeightReader:
    def __init__(self, model_path: Path | None, limits: Limits, held: Mapping[str, Weight]) -> None:
        """`held` has the weights that a proto in memory only has placeholders for."""
        self._held = held
        self._model_path = model_path
        self._limits = limits
        self._files: dict[str, Path] = {}

    def dense(self, tensor: TensorProto) -> Weight:
        if any(dim < 0 for dim in tensor.dims):
            raise ValueError(f"weight {tensor.name} has a negative dimension")
        if tensor.data_location == TensorProto.EXTERNAL:
            return self._held.get(tensor.name) or self._external(tensor)
        if self._model_path and (place := place_in_file(tensor)):
            if place[1] == _length_of(tensor):
                return _mapped(tensor, self._model_path, place[0])
            tensor.raw_data = _map(self._model_path, *place).tobytes()  # onnx decides what such bytes mean
        return Weight.of(onnx.numpy_helper.to_array(tensor))

    def sparse(self, tensor: SparseTensorProto) -> Weight:
        shape = tuple(tensor.dims)
        check_tensor(math.prod(shape), self._limits, f"The sparse weight {tensor.values.name}")
        values, indices = self.dense(tensor.values).read(), self.dense(tensor.indices).read()
        dense = np.zeros(shape, values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
        return Weight.of(dense)

    def constant(self, node: NodeProto) -> Weight:
        (attribute,) = node.attribute
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.name == "value":
            return self.dense(value)
        if attribute.name == "sparse_value":
            return self.sparse(value)
        if "string" in attribute.name:
            return Weight.of(np.array(np.char.decode(value, "utf-8"), dtype=object))
        return Weight.of(np.array(value, np.float32 if "float" in attribute.name else np.int64))

    def _external(self, tensor: TensorProto) -> Weight:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if location not in self._files:
            self._files[location] = self._locate(location, tensor.name)
        file, offset = self._files[location], int(entries.get("offset", 0))
        length = _length_of(tensor)
        if length is None or offset < 0:
            raise ValueError(f"the bytes of weight {tensor.name} do not fit its shape and type")
        if int(entries.get("length", length)) < length or offset + length > file.stat().st_size:
            raise InputError(
                f"The external data file {location} is too short: weight {tensor.name} needs {length:,} "
                f"bytes at offset {offset:,}. Copy or download it again."
            )
        return replace(_mapped(tensor, file, offset), file=file)

    def _locate(self, location: str, weight: str) -> Path:
        if self._model_path is None:
            raise InputError(
                f"Weight {weight} is stored in {location}, and a model in memory has no folder to find it "
                "in. Pass the model's path instead."
            )
        path = self._model_path.absolute()
        file = Path(os.path.realpath(path.parent / location))
        # In the Hugging Face cache the model and its data are links to files side by side in blobs/.
        inside = file.is_relative_to(path.parent.resolve()) or file.parent == path.resolve().parent
        if not inside or os.path.isabs(location) or os.path.normpath(location).split(os.sep)[0] == "..":
            raise InputError(
                f"Weight {weight} is stored in {location}, outside the model's folder, which is not read. "
                "Save the model with its data beside it."
            )
        if not file.is_file():
            raise InputError(f"The external data file {location} is missing. Put it beside {self._model_path.name}.")
        return file


def _bits_of(elem_type: int) -> int:
    whole = 8 * onnx.helper.tensor_dtype_to_np_dtype(elem_type).itemsize
    return _PACKED_BITS.get(TensorProto.DataType.Name(elem_type), whole)


def _length_of(tensor: TensorProto) -> int | None:
    """Of its raw data. Text has none."""
    is_text = tensor.data_type == TensorProto.STRING
    return None if is_text else (math.prod(tensor.dims) * _bits_of(tensor.data_type) + 7) // 8


def _mapped(tensor: TensorProto, file: Path, offset: int) -> Weight:
    elem_type, shape, length = tensor.data_type, tuple(tensor.dims), _length_of(tensor) or 0
    dtype = onnx.helper.tensor_dtype_to_np_dtype(elem_type)
    # While one run holds the array, another gets the very same, and knows it without comparing.
    mapped: weakref.WeakValueDictionary[None, Array] = weakref.WeakValueDictionary()

    def read() -> Array:
        array = mapped.get(None)
        return mapped.setdefault(None, decode()) if array is None else array

    def decode() -> Array:
        data = _map(file, offset, length)
        if _bits_of(elem_type) < 8:
            return onnx.numpy_helper.to_array(TensorProto(data_type=elem_type, dims=shape, raw_data=data.tobytes()))
        # Floats may stay unaligned, so that a Gather never copies its table: every kernel gets a rounded copy.
        return np.require(data.view(dtype), requirements=None if dtype.kind == "f" else "A").reshape(shape)

    return Weight(elem_type, shape, cache(decode) if length <= _HELD_BYTES else read)


def _map(file: Path, offset: int, length: int) -> Array:
    return array_in_file(file, offset, (length,), np.dtype(np.uint8))
