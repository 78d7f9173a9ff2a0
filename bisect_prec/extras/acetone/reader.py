"""ACETONE's debug_file.txt: its layers' values, as tensors of the model."""

import re
from pathlib import Path

import numpy as np
from onnx import TensorProto

from ...backends.foreign.implementation import Shape
from ...backends.foreign.recording import Recording
from ...base.numerics.formats import Array
from ...data.arrays import reading
from ...errors import InputError
from ...graph.model import Model, Node
from .alignment import Layer, align, data_input, last_of_layer

_HEADER = re.compile(r"(\w+) (\d{1,9}) (?:0|1 (\d+) (\d+) (\d+))")
_CHANNELS_FIRST = frozenset("Conv MaxPool AveragePool GlobalAveragePool BatchNormalization".split())
_LAYOUT_OF_PERM = {(0, 2, 3, 1): True, (0, 3, 1, 2): False}


def read_acetone(path: Path, model: Model, shapes: dict[str, Shape]) -> Recording:
    layers = _parse(path)
    heads = align(layers, model, shapes)
    take, labels = {}, {}
    for position, (layer, head) in enumerate(zip(layers, heads, strict=True)):
        tensor = last_of_layer(layer, head, heads, model).outputs[0]
        values = _in_model_layout(layer, tensor, model, shapes)
        if layer.kind == "Flatten" and position and layers[position - 1].planes:
            values = _flattened_as_in_model(layer, head, model, shapes)
        dtype = np.float64 if model.types[tensor] == TensorProto.DOUBLE else np.float32
        with np.errstate(over="ignore"):
            take[tensor] = values.reshape(shapes[tensor]).astype(dtype)
        labels[tensor] = str(layer), head.name
    recording = Recording(str(path), [take])
    recording.layers, recording.has_known_format = labels, True
    return recording


def _parse(path: Path) -> list[Layer]:
    """In the order of their indices, which is the model's. The file has them as they ran."""
    with reading(path):
        lines = path.read_text(errors="replace").splitlines()
    if not (lines and _HEADER.fullmatch(lines[0].strip())):
        raise InputError(f"{path} is not ACETONE's debug_file.txt. Save other tensors in an .npz file, by name.")
    layers: dict[int, Layer] = {}
    for number in range(0, len(lines), 2):
        try:
            header = _HEADER.fullmatch(lines[number].strip())
            if not header or int(header[2]) in layers:
                raise ValueError("not a new layer")
            values = np.array(lines[number + 1].split(), np.float64)
            planes = tuple(map(int, header.groups()[2:])) if header[3] else None
            layers[int(header[2])] = Layer(header[1], int(header[2]), values.reshape(planes or -1), planes)
        except (ValueError, IndexError) as error:
            raise InputError(
                f"{path} is corrupt at the layer on line {number + 1}. ACETONE garbles it when it runs more than "
                "one sample: generate the code with nb_tests=1."
            ) from error
    return [layers[index] for index in sorted(layers)]


def _in_model_layout(layer: Layer, tensor: str, model: Model, shapes: dict[str, Shape]) -> Array:
    """For a channels-last network ACETONE still stores planes, and the ONNX tensor can have either layout."""
    if layer.planes and _has_channels_last(tensor, model, shapes):
        return np.moveaxis(layer.values, 0, -1)
    return layer.values


def _flattened_as_in_model(layer: Layer, node: Node, model: Model, shapes: dict[str, Shape]) -> Array:
    """ACETONE's Flatten moves the channels last. A model that flattens planes has its next weights permuted."""
    source = node.inputs[0]
    if len(shapes[source]) != 4 or _has_channels_last(source, model, shapes):
        return layer.values
    _, channels, height, width = shapes[source]
    return np.moveaxis(layer.values.reshape(height, width, channels), -1, 0)


def _has_channels_last(tensor: str, model: Model, shapes: dict[str, Shape]) -> bool:
    """From the nodes before it, since a shape such as [1, 4, 4, 4] cannot tell."""
    while node := model.producer.get(tensor):
        if node.op in _CHANNELS_FIRST:
            return False
        if node.op == "Transpose" and (perm := tuple(node.attributes.get("perm", ()))) in _LAYOUT_OF_PERM:
            return _LAYOUT_OF_PERM[perm]
        source = data_input(node, model)
        if node.op == "Reshape" and len(shapes[tensor]) == len(shapes.get(source, ())) == 4:
            # Converters write a transposition of one channel, or of one pixel, as a Reshape.
            before, after = shapes[source], shapes[tensor]
            to_last, to_first = (tuple(before[axis] for axis in perm) == after for perm in _LAYOUT_OF_PERM)
            if to_last != to_first:
                return to_last
        tensor = source
    return all(reader.op not in _CHANNELS_FIRST for reader in model.consumers.get(tensor, ()))
