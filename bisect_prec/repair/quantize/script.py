"""The Python that writes a quantised model again: its text, its file, and what it calls."""

import hashlib
import itertools
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from ...analysis.analysis import Analysis
from ...base.files import new_file
from ...data.dataset import DataSource
from ...graph.export import EMBEDDED_BYTES, check_replaceable, data_file_of, export
from ...graph.limits import Limits
from ...graph.load import ModelSource, load_model
from ...graph.model import Model
from ...settings import Settings
from .calls import call_for, keyword_lines
from .grids import Grid
from .layers import Layer, layers_of
from .packing import packed
from .parts import parts_of
from .recipe import Recipe
from .rounding import Rounding
from .source import is_as_stored, opset_for, source_of
from .worker import Reader

# The settings that decide how the data is read and divided.
_DATA_SETTINGS = (
    "state",
    "steps",
    "decode",
    "prompt",
    "chat",
    "group",
    "seed",
    "input_shapes",
    "val_range",
    "batch_size",
    "plugins",
    "max_elements",
    "max_iterations",
    "max_depth",
)


def script_of(original: Model, analysis: Analysis, layers: Sequence[Layer], recipe: Recipe, output: Path) -> str:
    """A model or data in memory appears as the variable MODEL or DATA. All else goes through repr, and stays text."""
    model, arguments = analysis.model, analysis.dataset.arguments
    named = repr(os.fspath(original.path)) if original.path else "MODEL"
    changed = analysis.settings.changed()
    options = {name: changed[name] for name in _DATA_SETTINGS if name in changed}
    if "plugins" in options:
        options["plugins"] = [str(plugin) for plugin in options["plugins"]]
    data = [repr(list(arguments)) if arguments is not None else "DATA", *(f"{k}={v!r}" for k, v in options.items())]
    if recipe.scheme == "blocks":
        return _in_blocks(named, data, layers, recipe, output)

    call, helpers, words = call_for(model, layers, recipe), [], [named, repr(str(output))]
    if recipe.scheme == "static":
        helpers.append("calibration_data")
        words.append(f"calibration_data({', '.join([named, *data])})")
    if not is_as_stored(model):
        helpers.append("prepared")
        words[0] = f"prepared({named}, opset={model.opsets.get('', 13)})"
    lines = ["from onnxruntime import quantization as q"]
    if helpers:
        lines.append(f"from bisect_prec.quantizing import {', '.join(helpers)}")
    body = [*(f"{word}," for word in words), *(x for item in call.keywords.items() for x in keyword_lines(*item))]
    return "\n".join([*lines, "", f"q.{call.function}(", *(f"    {line}" for line in body), ")", ""])


def _in_blocks(model: str, data: list[str], layers: Sequence[Layer], recipe: Recipe, output: Path) -> str:
    words = [model, repr(str(output)), "grids", f"int8_inputs={recipe.int8_activations}"]
    if not recipe.tables:
        words.append("tables=False")
    if recipe.fitted:
        words += ["fitted=True", f"data={', '.join(data)}"]
    lines = [
        "from bisect_prec.quantizing import quantize_in_blocks",
        "",
        "# By weight: its bits, the size of its blocks, and whether they have a zero point. 32 bits is float.",
        "grids = {",
        *(f"    {layer.weight!r}: {tuple(layer.grid_in(recipe))}," for layer in layers),
        "}",
        f"quantize_in_blocks({', '.join(words)})",
    ]
    return "\n".join(lines) + "\n"


def save_script(script: str, model: Path) -> Path:
    """Beside the model, under the first name that is free, or that holds an earlier script which nobody has changed."""
    for count in itertools.count(1):
        path = model.with_name(f"{model.stem}_quantize{f'_{count}' if count > 1 else ''}.py")
        if path.is_file() and not path.is_symlink() and os.access(path, os.R_OK | os.W_OK):
            content = path.read_bytes()
            if content == _signed(content.partition(b"\n")[2]):
                break
        elif not os.path.lexists(path):
            break
    with new_file(path) as scratch:
        scratch.write_bytes(_signed(script.encode()))
    return path


def _signed(script: bytes) -> bytes:
    digest = hashlib.sha256(script).hexdigest()[:12]
    return f"# Written by bisect-prec fix ({digest}). Run it from the folder that fix ran in.\n".encode() + script


def prepared(model: ModelSource, opset: int) -> onnx.ModelProto:
    """The model at this opset, with every node named and every weight an initializer."""
    exported = export(source_of(load_model(model), opset))
    for tensor in exported.proto.graph.initializer:
        if weight := exported.held.get(tensor.name):
            tensor.CopyFrom(onnx.numpy_helper.from_array(weight.read(), tensor.name))
    return exported.proto


def calibration_data(model: ModelSource, data: DataSource, **options: Any) -> Reader:
    """The part of the data that `fix` calibrates on."""
    settings = Settings.of(options | {"deployed": True})
    return Reader(parts_of(Analysis(model, data, settings), settings).calibration)


def quantize_in_blocks(
    model: ModelSource,
    output: str,
    grids: Mapping[str, tuple[int, int, bool]],
    int8_inputs: bool = True,
    tables: bool = True,
    fitted: bool = False,
    data: DataSource = None,
    **options: Any,
) -> None:
    """With the rounding `fitted` to the data, or else to the nearest value."""
    own = frozenset((name, Grid(*grid)) for name, grid in grids.items())
    recipe = Recipe("blocks", tables=tables, int8_activations=int8_inputs, fitted=fitted, grids=own)
    settings = Settings.of(options | {"deployed": True})
    original = load_model(model, Limits(settings.max_elements, settings.max_iterations, settings.max_depth))
    source = source_of(original, opset_for(original, recipe))
    layers = [layer for layer in layers_of(source, recipe) if layer.weight in grids]
    check_replaceable(Path(output))
    with tempfile.TemporaryDirectory(prefix="bisect-prec-") as folder, new_file(Path(output)) as path:
        rounding = Rounding(source, layers, Path(folder))
        if fitted:
            rounding.watch(parts_of(Analysis(source, data, settings, origin=original.path), settings).seen)
        embedded = 0 if data_file_of(Path(output)).exists() else EMBEDDED_BYTES
        packed(source, layers, recipe, rounding).save(path, embedded)
