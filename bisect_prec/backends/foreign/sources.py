"""What --against names, opened as an implementation."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from ...errors import InputError
from ...graph.model import Model, Values
from .files import read_arrays, read_folder, read_polygraphy, read_protos
from .function import Function
from .implementation import Implementation, Shape
from .library import Library
from .recording import Recording

_LIBRARY = re.compile(r"(.+\.(?:so(?:\.\d+)*|dylib))(?::([^:]*))?(?::([^:]*))?")
_POLYGRAPHY = re.compile(r"(.+?\.json)(?::(.*))?")
_FUNCTION = re.compile(r"(.+\.py|[\w.]+):(\w+)")


def open_source(
    source: str, model: Model, feeds: Values, shapes: Callable[[], dict[str, Shape]], patience: float
) -> Implementation:
    """`feeds` and the tensors' `shapes` are those of the first batch."""
    path = Path(source)
    if os.path.isdir(source):
        return Recording(source, read_folder(path, model))
    if library := _LIBRARY.fullmatch(source):
        if not os.path.isfile(library[1]):
            raise InputError(f"There is no library {library[1]}. Check the path.")
        if not library[2]:
            raise InputError(f"Name the library's function: --against {library[1]}:SYMBOL.")
        return Library(Path(library[1]), library[2], library[3] or "", model, shapes(), patience)
    if polygraphy := _POLYGRAPHY.fullmatch(source):
        return Recording(source, read_polygraphy(Path(polygraphy[1]), polygraphy[2] or "", model))
    if path.suffix == ".py":
        raise InputError(f"Name the function to call: --against {source}:FUNCTION.")
    if path.suffix == ".onnx":
        raise InputError("--against takes no model. To compare two ONNX files, pass the original with --reference.")
    if os.path.exists(source):
        return Recording(source, [read_protos([path], model) if path.suffix == ".pb" else read_arrays(path, model)])
    if function := _FUNCTION.fullmatch(source):
        return Function(function[1], function[2], model, feeds)
    raise InputError(f"There is no file {source}. --against takes a recording, module:function or lib.so:symbol.")
