"""A file or a proto to a Model, or a message that says what is wrong with it."""

import os
from pathlib import Path

import onnx
import onnx.parser
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from ..errors import InputError
from .build import GraphBuilder
from .embedded import parse_lazily
from .export import Exported
from .limits import Limits
from .model import Model, Weight
from .roles import mark_roles
from .types import infer_types
from .weights import WeightReader

ModelSource = str | os.PathLike[str] | onnx.ModelProto

_BAD_TEXT = (UnicodeError, json_format.ParseError, text_format.ParseError, onnx.parser.ParseError)
# What an invalid but parseable file raises while its parts are read.
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, OverflowError, onnx.checker.ValidationError)


def load_model(source: ModelSource, limits: Limits | None = None) -> Model:
    proto = proto_of(source)
    return load_proto(proto, None if isinstance(source, onnx.ModelProto) else Path(source), limits or Limits())


def load_proto(proto: onnx.ModelProto, path: Path | None, limits: Limits) -> Model:
    """`path` is the file that holds its large weights."""
    label = path or "The model"
    if not proto.graph.output or not proto.opset_import:
        raise InputError(f"{label} has no graph outputs or no opset. It is cut short, or is not ONNX.")
    try:
        return _build(proto, path, limits, {})
    except _DAMAGE as error:
        raise InputError(f"{label} is not a valid model ({error}). Export it again.") from error


def proto_of(source: ModelSource) -> onnx.ModelProto:
    """Without the large weights of a file."""
    if not isinstance(source, str | os.PathLike | onnx.ModelProto):
        raise InputError(f"Give the model as a path or an onnx.ModelProto, not as {type(source).__name__}.")
    return source if isinstance(source, onnx.ModelProto) else _parse(Path(source))


def load_exported(exported: Exported, limits: Limits) -> Model:
    return _build(exported.proto, None, limits, exported.held)


def _build(proto: onnx.ModelProto, path: Path | None, limits: Limits, held: dict[str, Weight]) -> Model:
    builder = GraphBuilder(proto, WeightReader(path, limits, held), limits)
    header = onnx.ModelProto(
        ir_version=proto.ir_version, producer_name=proto.producer_name, metadata_props=proto.metadata_props
    )
    model = Model(builder.graph, builder.weights, builder.opsets, builder.declared, header, limits, path)
    # Protobuf hands back bytes where a string field is not UTF-8.
    names = (*model.declared, *model.weights, *model.producer, *model.by_name, *model.opsets)
    if not all(isinstance(name, str) for name in (*names, *(node.op for node in model.nodes))):
        raise ValueError("a name is not UTF-8")
    model.overridable = tuple(value.name for value in proto.graph.input if value.name in model.weights)
    model.types = infer_types(model)
    mark_roles(model)
    return model


def is_text(path: Path) -> bool:
    """As in onnx.load, the suffix says so."""
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix) not in (None, "protobuf")


def _parse(path: Path) -> onnx.ModelProto:
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is a pipe or a device. Save the model to a file first.")
        with path.open("rb") as stream:
            if problem := _other_format(stream.read(64), path):
                raise InputError(f"{path} {problem}")
        return onnx.load(path, load_external_data=False) if is_text(path) else parse_lazily(path)
    except OSError as error:
        raise InputError(f"Cannot read the model {path}: {error.strerror}. Check the path.") from error
    except (DecodeError, *_BAD_TEXT) as error:
        raise InputError(
            f"{path} cannot be parsed: it is cut short, or is not an ONNX model. Export or download it again."
        ) from error


def _other_format(start: bytes, path: Path) -> str | None:
    if not start:
        return "is empty. Export or download the model again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model. Run `git lfs pull`."
    if start[4:8] == b"ORTM":
        return "is in onnxruntime's .ort format. Pass the .onnx file that it was made from."
    if start.startswith(b"\x93NUMPY") or (start.startswith(b"PK") and path.suffix == ".npz"):
        return "is a data file, not a model. The model comes first: bisect-prec MODEL DATA."
    if start.startswith((b"PK", b"\x80")):
        return "is a zip file or a pickle, such as a PyTorch checkpoint. Export the model to ONNX first."
    return None
