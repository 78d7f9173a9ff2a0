"""Fitting a sample to the model's inputs. Whatever has to be assumed is exact, and is noted."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ..base.numerics.formats import Array, is_float
from ..base.phrases import listed, shape_text
from ..errors import InputError
from ..graph.model import Model, Values, declared_shape
from ..graph.types import FORMAT_OF_TYPE

Note = Callable[[str], None]
_MOST_SPARE_AXES = 12


def on_spare(names: Sequence[str]) -> str:
    return f"Left out, as the model has no such input: {listed(names)}."


def fit_sample(sample: Any, label: str, model: Model, note: Note) -> Values:
    """The first axis is not checked against a fixed batch size: batches are cut from it later."""
    feeds = {}
    for name, value in _by_input(sample, label, model, note).items():
        declared = model.declared.get(name)
        if declared is not None and not declared.HasField("tensor_type"):
            feeds[name] = _fit_container(name, value, declared)
        else:
            feeds[name] = _fit_shape(name, _fit_type(name, np.asarray(value), model, note), model, note)
    return feeds


def _by_input(sample: Any, label: str, model: Model, note: Note) -> dict[str, Any]:
    inputs = model.graph.inputs
    if not isinstance(sample, Mapping):
        if len(inputs) != 1:
            raise InputError(
                f"{label} is one array, and the model has {len(inputs)} inputs ({listed(inputs, 8)}). "
                "Give an .npz file with those names, or NAME=file.npy for each."
            )
        return {inputs[0]: sample}
    keys = list(sample)
    if len(inputs) == len(keys) == 1 and keys[0] not in (*inputs, *model.overridable):
        note(f"The only array, {keys[0]}, was taken as the input {inputs[0]}.")
        return {inputs[0]: sample[keys[0]]}
    if missing := [name for name in inputs if name not in sample]:
        raise InputError(
            f"{label} has no array for the input {listed(missing, 8)}. It has {listed(keys, 8) or 'none'}. "
            "Save them by name: numpy.savez(file, **{name: array})."
        )
    used = [name for name in (*inputs, *model.overridable) if name in sample]
    if extra := [key for key in keys if key not in used]:
        note(on_spare(extra))
    return {name: sample[name] for name in used}


def _fit_container(name: str, value: Any, declared: onnx.TypeProto) -> Any:
    if declared.HasField("sequence_type"):
        return [np.asarray(item) for item in value]
    if declared.HasField("map_type") and not isinstance(value, dict):
        raise InputError(f"The input {name} is a map. Give ONNX test data, or a dict to the Python API.")
    return value


def _fit_type(name: str, array: Array, model: Model, note: Note) -> Array:
    elem_type = model.types[name]
    if elem_type not in onnx.helper.get_all_tensor_dtypes():
        raise InputError(f"The model does not give its input {name} a type. Export it again.")
    wanted = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(elem_type))
    array = array.astype(array.dtype.newbyteorder("="), order="C", copy=False)
    if array.dtype.str[1] == "V" and not array.dtype.names and wanted.str[1:] == array.dtype.str[1:]:
        array = array.view(wanted)  # numpy saves bfloat16 as plain bytes
    if wanted.hasobject and array.dtype.kind in "USO":
        return (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array).astype(object)
    if array.dtype == wanted or (elem_type in FORMAT_OF_TYPE and is_float(array)):
        return array
    kind = "text" if wanted.hasobject else wanted.name
    if wanted.hasobject or not (array.dtype.kind in "biuf" or is_float(array)):
        raise InputError(f"The input {name} takes {kind}, and the data is {array.dtype}. Convert the data.")
    with np.errstate(all="ignore"):
        converted = array.astype(np.float64 if elem_type in FORMAT_OF_TYPE else wanted)
    if elem_type not in FORMAT_OF_TYPE and (converted != array).any():
        raise InputError(
            f"The input {name} takes {kind}, which cannot hold the value {array[converted != array].flat[0]} "
            f"of the {array.dtype} data. Convert the data."
        )
    note(f"The {array.dtype} data for {name} was read as {kind}.")
    return converted


def _fit_shape(name: str, array: Array, model: Model, note: Note) -> Array:
    wanted = declared_shape(model.declared.get(name))
    if wanted is None:
        return array

    def fits(shape: tuple[int, ...]) -> bool:
        rest = zip(shape[1:], wanted[1:], strict=False)
        return len(shape) == len(wanted) and all(a == b or not isinstance(b, int) for a, b in rest)

    if fits(array.shape):
        return array
    readings = [(1, *array.shape)]
    if wanted[-1:] == (1,):
        readings.append((*array.shape, 1))
    if array.ndim > len(wanted):
        ones = [axis for axis, size in enumerate(array.shape) if size == 1][:_MOST_SPARE_AXES]
        readings += (array.squeeze(axes).shape for axes in itertools.combinations(ones, array.ndim - len(wanted)))
    elif len(wanted) > 2 and array.ndim == 1 + sum(size != 1 for size in wanted[1:]):
        readings.append(np.expand_dims(array, [i for i, size in enumerate(wanted) if i and size == 1]).shape)
    if array.ndim and array.shape[1:2] == wanted[:1]:
        readings.append((array.shape[0] * array.shape[1], *array.shape[2:]) if wanted else ())
    fitting = list(dict.fromkeys(s for s in readings if fits(s) and np.prod(s) == array.size))
    if len(fitting) == 1:
        note(f"The data for {name} has the shape {shape_text(array.shape)}, and was read as {shape_text(fitting[0])}.")
        return array.reshape(fitting[0])
    advice = "Reshape the data."
    if fitting:
        advice = f"It could be {' or '.join(map(shape_text, fitting))}: reshape it to say which."
    for source, target, layouts in (
        (-1, 1, "last (NHWC) and the model first"),
        (1, -1, "first (NCHW) and the model last"),
    ):
        batch = array if array.ndim == len(wanted) else array[None]
        if batch.ndim > 2 and fits(np.moveaxis(batch, source, target).shape):
            subject = "data" if batch is array else "data[None]"
            advice = f"If the data has its channels {layouts}, save numpy.moveaxis({subject}, {source}, {target})."
    raise shape_error(name, array, model, advice)


def shape_error(name: str, array: Array, model: Model, advice: str) -> InputError:
    wanted = shape_text(declared_shape(model.declared.get(name)) or ())
    return InputError(f"The input {name} takes the shape {wanted}, and the data is {shape_text(array.shape)}. {advice}")
